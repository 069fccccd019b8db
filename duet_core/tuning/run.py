"""From a table and a time limit to a checkpoint."""

import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace as replace_fields

from duet_core.config import Settings, as_settings, read_settings, resolve, spelled
from duet_core.data.splits import Shares, Split
from duet_core.errors import ConfigError
from duet_core.files import PathLike
from duet_core.model.devices import torch_device
from duet_core.scoring.leakage import note_seen_validation
from duet_core.scoring.predictor import Predictor
from duet_core.table_options import TableOptions, checked
from duet_core.tables import Source
from duet_core.training import refitting
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.fitting import note_uncalibrated
from duet_core.training.lookbacks import suited_lookbacks
from duet_core.training.run import check_not_refitted, checked_settings, holding_outputs
from duet_core.training.setup import DataOptions, Dataset, RunSetup, note_hazards, prepare
from duet_core.tuning import plan
from duet_core.tuning.jobs import JobResult, step_seconds
from duet_core.tuning.labels import labels_path
from duet_core.tuning.leaderboard import Leaderboard
from duet_core.tuning.report import Teaching, Tuning
from duet_core.tuning.search import FOR_CANDIDATES, Outcome, Search, after
from duet_core.tuning.teaching import OutsideTeacher, open_teacher

log = logging.getLogger(__name__)

_FOR_WORK = 0.95  # of the time; the rest measures intervals and writes the file
_BEFORE_REFIT = 0.5
_FOR_UNTAUGHT = 0.35  # of the candidates' time, where a teacher's students get the rest
_SECONDS_FOR_ENSEMBLE, _STEPS_FOR_ENSEMBLE, _WINDOWS_FOR_ENSEMBLE = 25, 2000, 64


def tune(
    data: Source,
    output: PathLike,
    *,
    minutes: float = 10,
    config: Settings | None = None,
    recipe: str = "default",
    split: Shares | None = None,
    rows: int | None = None,
    target: Sequence[str] | None = None,
    known: Sequence[str] | None = None,
    calendar: bool = False,
    holidays: str | None = None,
    pad: bool = False,
    table: TableOptions | None = None,
    device: str = "cpu",
    init: PathLike | None = None,
    resume: bool = False,
    refit: bool = False,
    teacher: Predictor | PathLike | None = None,
    progress: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Write the best model that `minutes` allow to `output`, and return the table of candidates.

    Only `horizon` is needed. Other `settings` stay fixed. With `resume`, the model that an
    interrupted run left in `output` is one of the candidates. A `teacher` is a predictor, or the
    name or the folder of a Chronos-2 model, whose forecasts the result may also learn from.
    """
    began, where = time.monotonic(), torch_device(device)
    if not (isinstance(minutes, int | float) and 0 < minutes < math.inf):
        raise ConfigError(f"--minutes must be a number above 0, got {minutes!r}")
    with holding_outputs(output, refit, resume, data, config, init):
        earlier = None if init is None else Checkpoint.load(init)
        given = read_settings(config) | read_settings(settings)
        is_free = earlier is None and "lookback" not in given
        given = checked_settings(given, recipe, where, earlier)
        asked = as_settings(*resolve({"channels": 1, "lookback": 1} | given, recipe))
        given = {name: asked[name] if name != "channels" else given[name] for name in given}

        predictor = None if teacher is None else open_teacher(teacher, where)
        options = DataOptions(
            split=split,
            rows=rows,
            target=target,
            known=known,
            calendar=calendar,
            holidays=holidays,
            table=checked(table, pad=pad),
        )
        dataset = Dataset.read(data, options, earlier, Split())
        lookbacks = suited_lookbacks(dataset, given, recipe) if is_free else [given["lookback"]]
        longest = prepare(dataset, given | {"lookback": lookbacks[-1]}, recipe)
        note_hazards(longest)
        if earlier:
            note_seen_validation(
                dataset.table, dataset.schema.split, earlier.schema, "--init's model"
            )
        if refit:  # a gap in the newest rows fails now, before the time is spent
            dataset.all_windows(lookbacks[-1], given["horizon"])
        end = began + _FOR_WORK * 60 * minutes
        deadline = began + _BEFORE_REFIT * (end - began) if refit else end

        outside = None
        if predictor is not None:
            outside = OutsideTeacher.plan(predictor, dataset, longest.checkpoint, output, end)
            # A refit labels nothing again, so the teacher's time comes off both halves.
            seconds = outside.seconds_to_label + outside.seconds_to_report
            deadline -= seconds * (_BEFORE_REFIT if refit else 1)
            lookbacks = lookbacks[1:3] or lookbacks  # each is tried twice, so try fewer

        reason = _why_no_ensemble(longest, deadline - time.monotonic(), where)
        if reason is None:
            candidates = list(plan.candidates(lookbacks, given, recipe, longest))
            log.info("up to %d candidates, at lookbacks %s", len(candidates), lookbacks)
        else:
            middle = {"lookback": lookbacks[(len(lookbacks) - 1) // 2], "seed": asked["seed"]}
            candidates = [plan.Candidate("default", given | middle)]
        board = Leaderboard.for_run(longest, where)
        if resume:
            left = _left_behind(output, longest.checkpoint, given)
            board.add("resumed", JobResult(-1, left, 0.0))
        search = Search(
            dataset=dataset,
            given=given,
            recipe=recipe,
            board=board,
            output=output,
            progress=progress,
        )

        until = deadline if reason else after(FOR_CANDIDATES, deadline)
        search.train(candidates, after(_FOR_UNTAUGHT, until) if outside else until)
        if outside is not None:
            soft_targets, labelling = outside.label(resume)
            outside.teach(search, soft_targets, until + labelling)
            deadline += labelling
        outcome = search.single(reason) if reason else search.blend(deadline)
        best = _write(search, outcome)
        teaching = outside.report(search, best, soft_targets, labelling) if outside else None
        refitted = refit and _refit(search, outcome, best, end)
        labels_path(output).unlink(missing_ok=True)
        return _report(search, outcome, teaching, refitted, time.monotonic() - began).as_dict()


def _why_no_ensemble(longest: RunSetup, seconds: float, device: torch.device) -> str | None:
    if len(longest.training) < _WINDOWS_FOR_ENSEMBLE and not longest.checkpoint.training.augment:
        return f"{len(longest.training)} training windows are too little data for a blend"
    if seconds < max(_SECONDS_FOR_ENSEMBLE, _STEPS_FOR_ENSEMBLE * step_seconds(longest, device)):
        return "there is too little time for a blend on this table; give more --minutes"
    return None


def _left_behind(output: PathLike, untrained: Checkpoint, given: dict[str, Any]) -> Checkpoint:
    if not Path(output).exists():
        raise ConfigError(
            f"--resume continues from the model at the output, and {output} is absent"
        )
    earlier = Checkpoint.load(output)
    check_not_refitted(earlier, output)
    same_scale = earlier.scaler.mean.tolist() == untrained.scaler.mean.tolist()
    # A file of release 0.2 has no ranges, and remembers less of how its table was read.
    newer = {"ranges": earlier.schema.ranges, "reading": earlier.schema.reading}
    if earlier.schema != replace_fields(untrained.schema, **newer) or not same_scale:
        raise ConfigError(
            f"--resume needs the rows and split that {output} was trained on, and these differ. "
            "To fine-tune on new data, use --init"
        )
    recorded = as_settings(earlier.config)
    for name in given.keys() & recorded.keys():
        if given[name] != recorded[name]:
            raise ConfigError(f"{spelled(name)} is {recorded[name]} in {output}, not {given[name]}")
    if earlier.config.lookback > untrained.config.lookback:
        raise ConfigError(f"to resume from {output}, pass --lookback {earlier.config.lookback}")
    return earlier


def _write(search: Search, outcome: Outcome) -> Checkpoint:
    if outcome.reason:
        log.warning("this is a single model: %s", outcome.reason)
    best = search.finished(outcome.model.checkpoint)
    note_uncalibrated(best)
    best.save(search.output)
    return best


def _refit(search: Search, outcome: Outcome, best: Checkpoint, deadline: float) -> bool:
    """Whether the output is now the refit. One that the deadline cut short may be untrained."""
    refitting.keep_before_refit(best, search.output)
    weights = search.refitted_weights(outcome, deadline)
    refitted = refitting.as_refitted(best, weights, search.dataset)
    before, now = search.loss_on_newest(best), search.loss_on_newest(refitted)
    if not now <= before * (1 + search.board.slack):
        log.warning(
            "%s is not refitted: even on the newest rows, which it has learned, its loss is %.4f, "
            "against %.4f before. More --minutes may help",
            *(search.output, now, before),
        )
        return False
    refitted.save(search.output)
    return True


def _report(
    search: Search, outcome: Outcome, teaching: Teaching | None, refit: bool, seconds: float
) -> Tuning:
    board, ensemble = search.board, outcome.ensemble
    return Tuning(
        output=str(search.output),
        before_refit=str(refitting.before_refit(search.output)) if refit else None,
        result="student" if ensemble else "single",
        reason=outcome.reason,
        model=outcome.model.row,
        blend=board.row("blend", ensemble.forecast) if ensemble else None,
        candidates=search.candidate_rows(outcome),
        baselines=board.baselines(
            search.dataset.table.for_lookback(board.scorer.windows.lookback), outcome.naive_weight
        ),
        validation_windows=len(board.scorer.windows),
        seconds=round(seconds, 1),
        teacher=teaching,
    )
