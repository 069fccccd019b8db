"""Which candidates to train on a table, in the order of their promise."""

import math
from collections.abc import Iterator
from typing import Any

from duet_core.data.features import from_columns
from duet_core.training.defaults import NO_ROUTER
from duet_core.training.fitting import Job
from duet_core.training.run import Candidate

MOST_CANDIDATES = 18  # a mean of more is hardly better
_MANY_WINDOWS = 2048

# Each kind is a change to the default recipe. Their errors differ, which is what a mean needs.
_KINDS: dict[str, dict[str, Any]] = {
    "default": {},
    "steady": {"layers": 1, "dropout": 0.4, "batch_size": 64, "learning_rate": 0.0015}
    | {"epochs": 14, "patience": 3},
    "broad": {"width": 128, "ff_width": 256},
    "wide": {"width": 256, "ff_width": 512, "layers": 1, "dropout": 0.15, "learning_rate": 0.0005},
}


def candidates(
    lookbacks: list[int], given: dict[str, Any], recipe: str, example: Job
) -> Iterator[Candidate]:
    """Yield every lookback of one kind, then of the next. What is `given` never changes.

    `example` is the default model of the table, which shows what kind of table it is.
    """
    model = example.checkpoint
    if recipe != "default" or model.training.schedule == "cosine":
        kinds = ["default"]
    elif from_columns(model.schema.known):  # their effects take many epochs to learn
        kinds = ["default", "default", "broad"]
    elif len(example.training) >= _MANY_WINDOWS:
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
