"""Which models `tune` tries, and in what order."""

from collections.abc import Iterator

from duet_core.config import Settings
from duet_core.logs import log
from duet_core.preparation.lookbacks import linear_lookbacks
from duet_core.tables import as_filled_and_padded
from duet_core.training.run import Candidate, Run

# With a time limit in place of a limit on epochs, the seasonal head may train for longer.
_PATIENT: Settings = {"epochs": 100, "patience": 8}
# This leaves the time to a later candidate that needs it more.
_SHORT_OF_TIME: Settings = {"patience": 3}

# On a long table, a shallow linear model with much dropout validates well after few epochs.
_STEADY: Settings = {"head": "linear", "layers": 1, "dropout": 0.4, "batch_size": 64, "epochs": 14}


def planned_candidates(run: Run) -> Iterator[Candidate]:
    """Yield the candidates, the likeliest first. What the user gave wins over their settings."""
    if run.earlier is not None or not run.default.training.epochs:
        yield Candidate("default")
    elif run.default.config.is_seasonal:
        yield from _beside_seasonal_head(run)
    else:
        yield from _of_linear_head(run)


def _beside_seasonal_head(run: Run) -> Iterator[Candidate]:
    """Yield the head alone and, on a long table, its variants and the linear head."""
    given = run.request.settings
    if not run.facts.is_long:
        yield Candidate("seasonal", _PATIENT)
        return
    alone = _PATIENT | {"body": False}
    has_second_turn = run.request.search is not None and run.request.search.candidates > 1
    if run.facts.cardinalities and has_second_turn and "known_regression" not in given:
        # The regression is at its best within a few epochs. The network alone needs many more, and
        # then often does better, since each window's own fit adds noise.
        yield Candidate("seasonal", alone | _SHORT_OF_TIME)
        yield Candidate("seasonal without regression", alone | {"known_regression": False})
    else:
        yield Candidate("seasonal", alone)
    if "body" in given:
        return
    yield Candidate("seasonal with body", _PATIENT | {"body": True})
    if "head" in given:
        return
    seasonal = run.default.config
    if not _has_no_gaps(run):
        log.info("the linear head is not tried, since it cannot read the table's empty cells")
        return
    longest = linear_lookbacks(run.facts, seasonal.horizon)[-1]
    like_seasonal: Settings = {
        "lookback": min(longest, seasonal.lookback),
        "quantiles": seasonal.quantiles,
        "sums": seasonal.sums,
        "shows_quantiles": seasonal.shows_quantiles,
    }
    yield Candidate("linear", _STEADY | like_seasonal)


def _has_no_gaps(run: Run) -> bool:
    """Tell whether the table is complete, or would be once its gaps are filled as asked."""
    return bool(as_filled_and_padded(run.dataset.sampled_table).complete.all())


def _of_linear_head(run: Run) -> Iterator[Candidate]:
    """Yield a candidate for each lookback that the table has windows for."""
    is_plain = run.request.recipe == "default" and not run.facts.has_known_columns
    steady = _STEADY if is_plain and run.facts.is_long else Settings()
    yield Candidate("linear", steady)
    if "lookback" in run.request.settings:
        return
    horizon = run.default.config.horizon
    for lookback in linear_lookbacks(run.facts, horizon)[1:]:
        if all(run.dataset.windows(lookback, horizon, needed=False)):
            yield Candidate("linear", steady | {"lookback": lookback})
