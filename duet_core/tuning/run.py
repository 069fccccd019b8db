"""From a table and a time limit to a checkpoint."""

import logging
import math
import time
from functools import partial
from typing import Any, Literal, TypedDict

from duet_core.errors import ConfigError
from duet_core.files import PathLike, before_refit
from duet_core.scoring.baselines import Naive, naive_periods
from duet_core.scoring.predictor import Predictor
from duet_core.tables import Source
from duet_core.training.distillation import after
from duet_core.training.leaderboard import ModelRow, Trial
from duet_core.training.run import FOR_CANDIDATES, Candidate, Run
from duet_core.tuning.blend import MOST_CANDIDATES, Blend, planned_candidates
from duet_core.tuning.teaching import OutsideTeacher, Teaching, labels_path

log = logging.getLogger(__name__)

_FOR_WORK = 0.95  # of the time; the rest calibrates the bands and writes the file
_BEFORE_REFIT = 0.5
_FOR_UNTAUGHT = 0.35  # of the candidates' time, where a teacher's students get the rest
_SECONDS_FOR_BLEND, _STEPS_FOR_BLEND, _WINDOWS_FOR_BLEND = 25, 2000, 64


class Tuning(TypedDict):
    """The report of `tune`."""

    output: str
    before_refit: str | None
    result: Literal["student", "single"]
    reason: str | None  # why it is a single model
    model: ModelRow
    held_out: ModelRow | None  # its scores on the test part, before a refit learned that
    blend: ModelRow | None
    candidates: list[ModelRow]
    baselines: list[ModelRow]  # the first is the last value's
    validation_windows: int
    seconds: float
    teacher: Teaching | None


def tune(
    data: Source,
    output: PathLike,
    *,
    minutes: float = 10,
    candidates: int = MOST_CANDIDATES,
    teacher: Predictor | PathLike | None = None,
    **keywords: Any,
) -> Tuning:
    """Write the best model that `minutes` and so many `candidates` allow to `output`.

    The other keywords are those of `train`. Only `horizon` is needed, and other settings stay
    fixed. Without a `split`, it is refitted on all rows. With `resume`, the model in `output` is a
    candidate. A `teacher` is a predictor, or the name or the folder of a Chronos-2 model.
    """
    began = time.monotonic()
    if not (isinstance(minutes, int | float) and 0 <= minutes < math.inf):
        raise ConfigError(f"--minutes must be a number from 0 up, got {minutes!r}")
    if not (isinstance(candidates, int) and candidates > 0):
        raise ConfigError(f"--candidates must be a whole number above 0, got {candidates!r}")
    keywords |= {"teacher": teacher} | ({} if minutes else {"epochs": 0})
    with Run.opened(data, output, keywords, alone=False) as run:
        if (teacher := run.options.teacher) == "":
            raise ConfigError("this run had a teacher; pass that object again as teacher=")
        end, share = began + _FOR_WORK * 60 * minutes, _BEFORE_REFIT if run.options.refit else 1
        deadline, lookbacks = began + share * (end - began), run.lookbacks
        outside = None if teacher is None else OutsideTeacher(teacher, run, end)
        if outside is not None:  # a refit labels nothing again, so this comes off both halves
            deadline -= share * (outside.seconds_to_label + outside.seconds_to_report)
            lookbacks = lookbacks[1:3] or lookbacks  # each is tried twice, so try fewer

        reason = _why_no_blend(run, candidates, deadline - time.monotonic())
        if reason is None:
            planned = list(planned_candidates(run, lookbacks))
            log.info("up to %d candidates, at lookbacks %s", len(planned[:candidates]), lookbacks)
        else:
            middle = {"lookback": lookbacks[(len(lookbacks) - 1) // 2], "seed": 0}
            planned = [Candidate("default", middle | run.given)]
        until = deadline if reason else after(FOR_CANDIDATES, deadline)
        run.train(planned[:candidates], after(_FOR_UNTAUGHT, until) if outside else until)
        if outside is not None:
            outside.teach(until)
            deadline += outside.seconds_labelled

        blend, result = Blend([run.best]), run.best
        if reason is None:
            blend, result, reason = _distilled(run, deadline)
        if reason:
            log.info("this is a single model: %s", reason)
        best = run.write(result.checkpoint)
        teaching = outside.report(best) if outside else None
        student = None if reason else partial(blend.student, run, end)
        refitted = run.options.refit and run.refit(best, blend.members, end, student)
        labels_path(output).unlink(missing_ok=True)

    windows = run.judge.scorer.windows
    periods = naive_periods(run.dataset.table.for_lookback(windows.lookback), windows)
    baselines = [run.judge.row(name, Naive(period)) for name, period in periods.items()]
    baselines[0]["weight"] = blend.naive_weight
    return Tuning(
        output=str(output),
        before_refit=str(before_refit(output)) if refitted else None,
        result="single" if reason else "student",
        reason=reason,
        model=result.row(),
        held_out=run.test_scores(best) if refitted else None,
        blend=None if reason else run.judge.row("blend", blend.forecast),
        candidates=[one.row(blend.weight_of(one)) for one in run.trials]
        + [row for row, _ in run.failures],
        baselines=baselines,
        validation_windows=len(windows),
        seconds=round(time.monotonic() - began, 1),
        teacher=teaching,
    )


def _why_no_blend(run: Run, candidates: int, seconds: float) -> str | None:
    job = run.longest
    if candidates == 1:
        return "only one candidate was asked for"
    if not job.checkpoint.training.epochs:
        return "the pretrained head was not trained"
    if len(job.training) < _WINDOWS_FOR_BLEND:
        return f"{len(job.training)} training windows are too little data for a blend"
    steps = _STEPS_FOR_BLEND / (4 if run.is_seasonal else 1)
    if seconds < max(_SECONDS_FOR_BLEND, steps * job.step_seconds(run.device)):
        return "there is too little time for a blend on this table; give more --minutes"
    return None


def _distilled(run: Run, deadline: float) -> tuple[Blend, Trial, str | None]:
    """Return the blend and its student, or else the best candidate alone and the reason."""
    blend, best, began = Blend.chosen(run), run.best, time.monotonic()
    if not best.checkpoint.epochs_to_repeat:
        return Blend([best]), best, "no training was clearly better than the pretrained head"
    if len(blend.members) == 1 and not blend.naive_weight:
        return Blend([best]), best, "no other candidate came close to the best one"
    log.info("teaching one model the blend of %d candidates", len(blend.members))
    trial = Trial("student", blend.student(run, deadline), run.judge, time.monotonic() - began)
    if trial.loss <= max(best.loss, run.judge.loss(blend.forecast)) * (1 + run.judge.slack):
        return blend, trial, None
    reason = f"the student's validation loss, {trial.loss:.4f}, is clearly worse than its teachers'"
    return Blend([best]), best, f"{reason}. More --minutes may help"
