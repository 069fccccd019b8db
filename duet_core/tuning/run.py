"""The public `tune`: from a table and a time limit to the best of a few candidates."""

import time
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, Unpack

from duet_core.config import Settings
from duet_core.errors import ConfigError
from duet_core.files import PathLike, before_refit
from duet_core.keywords import public
from duet_core.messages import option
from duet_core.preparation.notes import note_idle_known
from duet_core.preparation.request import (
    DEFAULT_MINUTES,
    Request,
    TrainKeywords,
    parse_request,
    with_search,
)
from duet_core.scoring.baselines import naive_baselines
from duet_core.tables import Source, Table
from duet_core.training.checkpoint import Checkpoint, longest_lookback
from duet_core.training.outputs import left_behind
from duet_core.training.refit import refit
from duet_core.training.run import Run, Trained, after, few, opened_run
from duet_core.tuning.candidates import planned_candidates
from duet_core.tuning.report import Teaching, model_row, predictor_row
from duet_core.tuning.report import Tuning as Tuning
from duet_core.tuning.teaching import OutsideTeacher

# Training gets this share of the time. The rest calibrates the bands and scores the report.
_TIME_FOR_TRAINING = 0.9
# Where a refit follows, the candidates get this share of the time for training.
_TIME_BEFORE_REFIT = 0.65
# Beside a teacher, the untaught candidates get this share of the candidates' time.
_TIME_FOR_UNTAUGHT = 0.45


class Searched(NamedTuple):
    """What a search leaves."""

    run: Run
    chosen: Checkpoint  # It is the best candidate, with its bands calibrated.
    refitted: Checkpoint | None
    teaching: Teaching | None


@public
def tune(
    data: Source,
    output: PathLike,
    *,
    horizon: int | None = None,
    minutes: float = DEFAULT_MINUTES,
    candidates: int | None = None,
    teacher: Any = None,
    resume: bool = False,
    force: bool = False,
    **keywords: Unpack[TrainKeywords],
) -> Tuning:
    """Write the best model that the time allows to `output`, and return the candidates' scores.

    The model forecasts `[horizon, channels]`. The other keywords are those of `train`, and any
    setting that is given stays fixed. Without a `split`, the model is refitted on all rows.

    Args:
        data: A path, or a pandas or Polars frame.
        output: Where the best model so far is kept.
        horizon: The steps to forecast. It may also come from `config`, `init` or a resumed run.
        minutes: The time limit. With 0, nothing is trained.
        candidates: The most models to train, which is 8 unless given.
        teacher: A `Predictor`, or the name or the folder of a Chronos-2 model, to learn from too.
        resume: Take the model in `output` as a candidate, and go on as that run was asked to.
        force: Replace an `output` that is no checkpoint.

    Raises:
        ConfigError: A keyword is unknown or invalid, or would have no effect on these models.
        DataError: The table cannot be read as it is, or the teacher's forecasts are unusable.
        ModelFileError: `init`, or the run to resume, cannot be read.
        OutputError: `output` cannot be written, or another run is writing it.
        BackendError: The `device`, or the teacher's library, is not there.
    """
    began = time.monotonic()
    request = parse_request(horizon, keywords, resume=resume, force=force)
    resumed = left_behind(output, as_candidate=True) if request.resume else None
    if resumed is not None:
        request, teacher = _as_first_asked(request, keywords, teacher, resumed)
    elif keywords.get("refit") is None:
        # A user who names a split wants its test part kept for scoring.
        request = replace(request, refit=request.data.split is None)
    searched = search(data, output, with_search(request, minutes, candidates, teacher), resumed)
    return _report(searched, output, began)


def _as_first_asked(
    request: Request, keywords: TrainKeywords, teacher: Any, resumed: Checkpoint
) -> tuple[Request, Any]:
    """Take whatever a resuming call leaves out from the call that began the run."""
    start = resumed.began_with
    assert start is not None
    # Every candidate must do the resumed one's task, or their losses could not be compared.
    task: Settings = {
        "horizon": resumed.config.horizon,
        "quantiles": resumed.config.quantiles,
        "sums": resumed.config.sums,
        "shows_quantiles": resumed.config.shows_quantiles,
        "loss": resumed.training.loss,
    }
    settings = task | start.settings | request.settings
    if settings.get("epochs") == 0 and "epochs" not in request.settings:
        del settings["epochs"]  # The first call trained nothing, and this one has its own minutes.
    request = replace(
        request,
        settings=settings,
        recipe=keywords.get("recipe") or start.recipe,
        refit=start.refit if keywords.get("refit") is None else request.refit,
    )
    if teacher is None and start.teacher == "":
        raise ConfigError(f"this run had a teacher; pass that object again as {option('teacher')}")
    return request, start.teacher if teacher is None else teacher


def search(
    data: Source | Table,
    output: PathLike | None,
    request: Request,
    resumed: Checkpoint | None = None,
) -> Searched:
    """Train the candidates of a request that has a time limit, and refit the best if it asks."""
    limits = request.search
    assert limits is not None
    end = time.monotonic() + _TIME_FOR_TRAINING * 60 * limits.minutes
    with opened_run(data, output, request, resumed) as run:
        planned = list(islice(planned_candidates(run), limits.candidates))
        teacher = None
        seconds_to_label = 0.0
        if limits.teacher is not None:
            teacher = OutsideTeacher(limits.teacher, run, planned, end)
            seconds_to_label = teacher.seconds_to_label
        # A refit takes about as long as a candidate, but does not label again.
        until = after(_TIME_BEFORE_REFIT if request.refit else 1, end - seconds_to_label)
        run.train(planned, after(_TIME_FOR_UNTAUGHT, until) if teacher else until)
        if teacher is not None:
            teacher.teach(until)
        chosen = run.write()
        teaching = teacher.report() if teacher else None
        refitted = refit(run, chosen, end) if request.refit else None
    note_idle_known((refitted or chosen).config)
    return Searched(run, chosen, refitted, teaching)


def _report(searched: Searched, output: PathLike, began: float) -> Tuning:
    run, chosen, refitted, teaching = searched
    longest = longest_lookback([trained.model for trained in run.trained]).config
    rows = []
    for trained in run.trained:
        windows = run.validation_windows(trained.model.config, longest.lookback)
        rows.append(model_row(run, _name(trained), trained.model, windows, trained.seconds))

    validation = run.validation_windows(longest, longest.lookback)
    table = run.dataset.read_by(longest).table
    baselines = [
        predictor_row(run, name, baseline, validation)
        for name, baseline in naive_baselines(table, validation).items()
    ]
    held_out = None
    if refitted and (test := run.dataset.read_by(chosen.config).test_windows(chosen.config)):
        held_out = model_row(run, "test part", chosen, few(test))
    return Tuning(
        output=str(output),
        before_refit=str(before_refit(output)) if refitted else None,
        model=rows[run.best_number],
        held_out=held_out,
        candidates=rows,
        baselines=baselines,
        validation_windows=len(validation),
        seconds=round(time.monotonic() - began, 1),
        teacher=teaching,
    )


def _name(trained: Trained) -> str:
    if trained.seconds is None:
        return trained.candidate.kind
    return f"{trained.candidate.kind}, lookback {trained.model.config.lookback}"
