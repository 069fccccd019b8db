"""From a table and a time limit to a checkpoint: a few candidates, of which the best is kept."""

import math
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any, TypedDict

from duet_core.data.known import from_columns
from duet_core.errors import ConfigError
from duet_core.files import PathLike, before_refit
from duet_core.scoring.baselines import Naive, naive_periods
from duet_core.scoring.predictor import Predictor
from duet_core.tables import Source, windows_in
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.run import Candidate, Run, after
from duet_core.training.setup import suited_lookbacks
from duet_core.training.trainer import MANY_WINDOWS
from duet_core.tuning.teaching import ModelRow, OutsideTeacher, Teaching, model_row

_FOR_WORK = 0.9  # of the time; the rest calibrates the bands and writes the report
_BEFORE_REFIT = 0.65
_FOR_UNTAUGHT = 0.45  # of the candidates' time, where a teacher's students get the rest
_BANDS = ("quantiles", "sums", "shows_quantiles")
_PATIENT = {"epochs": 100, "patience": 8}
_STEADY = {"head": "linear", "layers": 1, "dropout": 0.4, "batch_size": 64, "epochs": 14}


class Tuning(TypedDict):
    """The report of `tune`."""

    output: str
    before_refit: str | None
    model: ModelRow
    held_out: ModelRow | None  # its scores on the test part, before a refit learned that
    candidates: list[ModelRow]
    baselines: list[ModelRow]  # the first is the last value's
    validation_windows: int
    seconds: float
    teacher: Teaching | None


def tune(data: Source, output: PathLike, **keywords: Any) -> Tuning:
    """Write the best model that `minutes` (10) and so many `candidates` (8) allow to `output`.

    The other keywords are those of `train`. Only `horizon` is needed, and other settings stay
    fixed. Without a `split`, it is refitted on all rows. With `resume`, the model in `output` is a
    candidate. A `teacher` is a predictor, or the name or the folder of a Chronos-2 model.
    """
    return search(data, output, **keywords)[1]


def search(
    data: Source, output: Any, *, minutes: float = 10, candidates: int = 8, **keywords: Any
) -> tuple[Checkpoint, Tuning]:
    """Return what `tune` writes, and its report. The `output` may be None."""
    began = time.monotonic()
    if not (isinstance(minutes, int | float) and 0 <= minutes < math.inf):
        raise ConfigError(f"--minutes must be a number from 0 up, got {minutes!r}")
    if not (isinstance(candidates, int) and candidates > 0):
        raise ConfigError(f"--candidates must be a whole number above 0, got {candidates!r}")
    with Run.opened(data, output, keywords | ({} if minutes else {"epochs": 0}), False) as run:
        if (teacher := run.options.teacher) == "":
            raise ConfigError("this run had a teacher; pass that object again as teacher=")
        end = began + _FOR_WORK * 60 * minutes
        outside = None if teacher is None else OutsideTeacher(teacher, run, end)
        labelling = outside.seconds_to_label if outside else 0  # which a refit does not repeat
        until = after(_BEFORE_REFIT if run.options.refit else 1, end - labelling)
        planned = list(islice(_planned(run), candidates))
        run.train(planned, after(_FOR_UNTAUGHT, until) if outside else until)
        if outside is not None:
            outside.teach(until)
        best = run.write()
        teaching = outside.report() if outside else None
        refitted = run.refit(best, end) if run.options.refit else None

    lookback, horizon = run.validation.lookback, best.config.horizon
    table = run.dataset.table.for_lookback(lookback)
    test = windows_in(table, lookback, horizon, best.schema.split, "test") if refitted else None
    baselines: dict[str, Predictor] = {
        name: Naive(period) for name, period in naive_periods(table, run.validation).items()
    }
    rows = [model_row(run, one.name, one.checkpoint, seconds=one.seconds) for one in run.trained]
    return refitted or best, Tuning(
        output=str(output),
        before_refit=str(before_refit(output)) if refitted and output else None,
        model=next(row for row, one in zip(rows, run.trained, strict=True) if one is run.best),
        held_out=model_row(run, "test part", best, run.few(test)) if test else None,
        candidates=rows,
        baselines=[model_row(run, name, one) for name, one in baselines.items()],
        validation_windows=len(run.validation),
        seconds=round(time.monotonic() - began, 1),
        teacher=teaching,
    )


def _planned(run: Run) -> Iterator[Candidate]:
    """Yield the candidates, the likeliest first. What the user gave never changes."""
    given, model, lookback = run.given, run.longest.checkpoint, run.lookbacks[-1]

    def candidate(kind: str, **settings: Any) -> Candidate:
        return Candidate(kind, {"lookback": lookback} | settings | given)

    is_long = len(run.longest.training) >= MANY_WINDOWS
    if run.earlier or not model.training.epochs:
        yield candidate("default")
    elif not run.is_seasonal:
        is_plain = run.options.recipe == "default" and not from_columns(model.schema.known)
        steady = _STEADY if is_long and is_plain else {}
        yield from (candidate("linear", lookback=one, **steady) for one in run.lookbacks)
    else:
        yield candidate("seasonal", body=False, **_PATIENT)
        if is_long and "body" not in given:
            yield candidate("seasonal with body", body=True, **_PATIENT)
        if is_long and not given.keys() & {"head", "body"}:
            shorter = min(suited_lookbacks(run.dataset, given)[-1], lookback)
            bands = {name: getattr(model.config, name) for name in _BANDS}
            yield candidate("linear", lookback=shorter, **_STEADY, **bands)
