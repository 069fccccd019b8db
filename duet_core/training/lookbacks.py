"""The lookbacks that suit a table, where the user names none."""

import logging

import numpy as np

from duet_core.errors import DataError
from duet_core.training.setup import Dataset

log = logging.getLogger(__name__)

_LONGEST, _LONGEST_WEEK = 512, 1024
_LOOKBACK_SHARES = (0.19, 0.37, 0.67, 1.0)  # of the longest lookback


def suited_lookbacks(dataset: Dataset, horizon: int) -> list[int]:
    """Return up to four lookbacks, in whole seasons, that leave most training rows as windows."""
    table = dataset.table
    in_training = np.bincount(table.entity_of_row, table.rows_in(dataset.schema.split, "train"))
    rows = int(np.median(in_training[in_training > 0])) if in_training.any() else 0
    season = table.axis.season or 1
    week = 7 * season if table.axis.unit == "time" else season
    wanted = max(_LONGEST, week if week <= _LONGEST_WEEK else 0, min(horizon, _LONGEST_WEEK))
    longest = min(wanted, rows // 4)
    # A lookback past an entity's length would leave it with no forecast.
    lengths = np.diff(table.offsets)
    limit = min(rows - horizon, lengths[lengths >= _LOOKBACK_SHARES[0] * longest].min(initial=rows))
    longest = min(longest, limit)

    def in_seasons(steps: float) -> int:
        unit = week if steps >= week else season if longest >= 0.75 * season else 1
        whole = max(round(steps / unit), 1) * unit
        return int(max(whole if whole <= limit else steps, 2))

    shortest, *longer = sorted({in_seasons(share * longest) for share in _LOOKBACK_SHARES})
    return [shortest, *(one for one in longer if _has_windows(dataset, one, horizon))]


def _has_windows(dataset: Dataset, lookback: int, horizon: int) -> bool:
    try:
        dataset.windows(lookback, horizon)
    except DataError:
        if not dataset.table.options.skip_invalid:
            raise
        log.info("left out lookback %d, which no stretch between the gaps holds", lookback)
        return False
    return True
