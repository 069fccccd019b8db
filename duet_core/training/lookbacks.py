"""The lookbacks that suit a table, where the user names none."""

import logging
from typing import Any

import numpy as np

from duet_core.errors import DataError
from duet_core.training.defaults import is_varied, training_rows
from duet_core.training.setup import Dataset

log = logging.getLogger(__name__)

_LONGEST, _LONGEST_WEEK = 512, 1024
_LOOKBACK_SHARES = (0.19, 0.37, 0.67, 1.0)  # of the longest lookback
_SHARES_OF_SHORT, _MOST_OF_SHORT = (0.5, 0.75, 1.0), 0.6


def suited_lookbacks(dataset: Dataset, given: dict[str, Any], recipe: str = "default") -> list[int]:
    """Return up to four lookbacks, in whole seasons, that leave most training rows as windows."""
    table, horizon = dataset.table, given["horizon"]
    rows = training_rows(table, dataset.schema)
    short = recipe == "default" and is_varied(table, dataset.schema, given)
    short = short and not table.known  # which simulated windows lack
    season = table.axis.season or 1
    week = 7 * season if table.axis.unit == "time" else season
    wanted = max(_LONGEST, week if week <= _LONGEST_WEEK else 0, min(horizon, _LONGEST_WEEK))
    longest = min(wanted, rows // 4)
    if short:  # its windows are made up for, and it needs several seasons to see a pattern
        longest = min(wanted, max(longest, min(max(6 * season, 24), int(_MOST_OF_SHORT * rows))))
    limit = rows - horizon
    if not table.options.pad:  # a lookback past an entity's length would leave it no forecast
        lengths = np.diff(table.offsets)
        limit = min(limit, lengths[lengths >= _LOOKBACK_SHARES[0] * longest].min(initial=rows))
    longest = min(longest, rows if table.options.pad else limit)
    limit = max(limit, longest)

    def in_seasons(steps: float) -> int:
        unit = week if steps >= week else season if longest >= 0.75 * season else 1
        whole = max(round(steps / unit), 1) * unit
        return int(max(whole if whole <= limit else steps, 2))

    shares = _SHARES_OF_SHORT if short else _LOOKBACK_SHARES
    shortest, *longer = sorted({in_seasons(share * longest) for share in shares})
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
