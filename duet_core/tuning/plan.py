"""Which candidates to train on a table, in the order of their promise."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from duet_core.errors import DataError
from duet_core.training.distillation import NO_ROUTER
from duet_core.training.setup import Dataset

log = logging.getLogger(__name__)

MOST_CANDIDATES = 18  # a mean of more is hardly better
_LONGEST, _LONGEST_WEEK = 512, 1024
_LOOKBACK_SHARES = (0.19, 0.37, 0.67, 1.0)  # of the longest lookback
_MANY_WINDOWS = 2048

# Each kind is a change to the default recipe. Their errors differ, which is what a mean needs.
_KINDS: dict[str, dict[str, Any]] = {
    "default": {},
    "steady": {"layers": 1, "dropout": 0.4, "batch_size": 64, "learning_rate": 0.0015}
    | {"epochs": 14, "patience": 3},
    "broad": {"width": 128, "ff_width": 256},
    "wide": {"width": 256, "ff_width": 512, "layers": 1, "dropout": 0.15, "learning_rate": 0.0005},
}


@dataclass(frozen=True)
class Candidate:
    """The settings of one model to try."""

    kind: str
    settings: dict[str, Any]

    @property
    def name(self) -> str:
        """The candidate's name in notes and in the report."""
        return f"{self.kind}, lookback {self.settings['lookback']}, seed {self.settings['seed']}"


def lookbacks(dataset: Dataset, horizon: int) -> list[int]:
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


def candidates(
    dataset: Dataset, lookbacks: list[int], given: dict[str, Any], recipe: str, windows: int
) -> Iterator[Candidate]:
    """Yield every lookback of one kind, then of the next. What is `given` never changes."""
    if recipe != "default":
        kinds = ["default"]
    elif dataset.table.known:  # their effects take many epochs to learn
        kinds = ["default", "default", "broad"]
    elif windows >= _MANY_WINDOWS:
        kinds = ["steady", "default", "steady"]
    else:
        kinds = ["wide", "broad"]
    first_seed = int(given.get("seed", 0)) * MOST_CANDIDATES
    rounds = min(MOST_CANDIDATES // len(lookbacks), 8)
    for number in range(rounds * len(lookbacks)):
        turn, which = divmod(number, len(lookbacks))
        kind, seed = kinds[turn % len(kinds)], (first_seed + number) % 2**32
        settings = _KINDS[kind] | given | {"lookback": lookbacks[which], "seed": seed}
        if settings.get("width", 64) % int(given.get("heads", 1)):
            kind, settings = "default", given | {"lookback": lookbacks[which], "seed": seed}
        yield Candidate(kind, settings)


def student_sizes(horizon: int, given: dict[str, Any]) -> dict[str, Any]:
    """Return the student's settings. A token far narrower than the horizon would lose detail."""
    heads = given.get("heads", 1)
    width = math.ceil((128 if horizon <= 192 else 256) / heads) * heads
    routing = {} if given.keys() & NO_ROUTER.keys() else NO_ROUTER
    return {"width": width, "ff_width": 2 * width, "layers": 2} | routing | given
