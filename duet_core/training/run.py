"""One run, from a table to a checkpoint. `train` is the case with one candidate and no deadline."""

import itertools
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import json
from msgspec.structs import replace as replace_fields

from duet_core.config import GRID, Settings, as_settings, read_settings, resolve, spelled
from duet_core.data.known import Feature
from duet_core.data.schema import Origin
from duet_core.data.splits import Split
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError, ModelFileError, OutputError
from duet_core.files import (
    PathLike,
    before_refit,
    check_writable,
    claiming,
    is_of_kind,
    keeping_previous,
)
from duet_core.model.devices import torch_device
from duet_core.scoring.calibration import widened
from duet_core.scoring.leakage import note_seen_validation
from duet_core.table_options import checked
from duet_core.tables import Source, windows_in
from duet_core.training import setup
from duet_core.training.batches import SoftTargets
from duet_core.training.checkpoint import Checkpoint, keep_for_parity
from duet_core.training.dataset import DataOptions, Dataset
from duet_core.training.distillation import after
from duet_core.training.fitting import Job
from duet_core.training.leaderboard import Judge, ModelRow, Trial, model_row
from duet_core.training.workers import JobResult, available_workers, run_jobs

log = logging.getLogger(__name__)

FOR_CANDIDATES = 0.72  # of the time; the rest is the student's
_OF_THE_TASK = ("horizon", "quantiles", "sums", "shows_quantiles", "loss")
_WORTH_A_BODY = 0.003  # of the validation loss
_HORIZONS_TO_TRUST = 150  # with so many to learn from, a model's errors on them are half trusted
_MOST_CALIBRATED, _FEWEST_CALIBRATED = 4096, 200  # windows, which a 99% interval needs


@dataclass(frozen=True, kw_only=True)
class RunOptions(DataOptions):
    """The keywords that `train` and `tune` take, beside the settings."""

    config: Settings | None = None
    recipe: str = "default"
    pad: bool = False
    device: str = "cpu"
    init: PathLike | None = None
    resume: bool = False
    refit: bool = False
    progress: bool = False
    force: bool = False
    teacher: Any = None  # for `tune` alone


@dataclass(frozen=True)
class Candidate:
    """The settings of one model to try."""

    kind: str
    settings: dict[str, Any]
    soft_targets: SoftTargets | None = None
    origin: Origin | None = None  # which names the soft targets' teacher

    @property
    def name(self) -> str:
        lookback, seed = self.settings["lookback"], self.settings.get("seed", 0)
        return f"{self.kind}, lookback {lookback}, seed {seed}"


def train(data: Source, output: PathLike | None = None, **keywords: Any) -> Checkpoint:
    """Train DUET on `data` and return its best epoch, which is also kept in `output`.

    The keywords are the command's flags: `split`, `rows`, `target`, `known`, `calendar`,
    `holidays`, `pad`, `table`, `config`, `recipe`, `device`, `init`, `resume`, `refit`, `progress`,
    `force`, and any setting such as `lookback=96`. Settings win over `config`, which wins over the
    recipe.
    """
    with Run.opened(data, output, keywords, alone=True) as run:
        run.train([Candidate("default", run.given | {"lookback": run.lookbacks[0]})])
        best = run.write(run.best.checkpoint)
        return (run.options.refit and run.refit(best, [run.best])) or best


class Run:
    """A table, the settings that the user fixed, and the candidates that have been trained."""

    @classmethod
    @contextmanager
    def opened(
        cls, data: Source, output: PathLike | None, keywords: dict[str, Any], alone: bool
    ) -> Iterator["Run"]:
        """Claim the outputs, keep the files that they replace until the end, and read the table."""
        resumed = _left_behind(output, alone) if keywords.get("resume") else None
        asked = {name: one for name, one in keywords.items() if one is not None}
        names = [one.name for one in fields(RunOptions)]
        own = {name: asked.pop(name) for name in names if name in asked}
        settings = read_settings(own.get("config")) | read_settings(asked)
        if alone and "teacher" in own:
            raise ConfigError("only tune takes a teacher")
        if resumed and not alone:  # a tuning run goes on as it was asked
            earlier, task = resumed.began_with or {}, as_settings(resumed.config, resumed.training)
            settings = {n: task[n] for n in _OF_THE_TASK} | earlier.get("settings", {}) | settings
            own = earlier.get("options", {}) | own
        own.setdefault("refit", not (alone or resumed or "split" in own))
        options = RunOptions(**own)
        inputs = data, options.config, options.init
        outputs = [output, before_refit(output)][: 1 + options.refit] if output else []
        with ExitStack() as stack:
            for path in outputs:
                stack.enter_context(claiming(path, *inputs, kind="checkpoint", force=options.force))
                if not options.resume:
                    stack.enter_context(keeping_previous(path, lambda copy: run.supersedes(copy)))
            run = cls(data, output, options, settings, resumed, alone)
            yield run
        if output and not options.refit and is_of_kind(before_refit(output), "checkpoint"):
            with suppress(OutputError):  # it is an earlier run's, and goes unless it is an input
                check_writable(before_refit(output), *inputs)
                before_refit(output).unlink()

    def __init__(
        self,
        data: Source,
        output: PathLike | None,
        options: RunOptions,
        settings: dict[str, Any],
        resumed: Checkpoint | None,
        alone: bool,
    ) -> None:
        """A run `alone` has one candidate, which continues from the output if it resumes."""
        self.output, self.options, self.device = output, options, torch_device(options.device)
        self._continued = resumed if alone else None
        self.earlier = self._continued or (Checkpoint.load(options.init) if options.init else None)
        self.given = self._checked(settings)

        before = resumed or self.earlier
        split = resumed.schema.split if resumed else Split()
        self.is_seasonal = setup.is_seasonal(self.given, options.recipe)
        pad = options.pad or self.is_seasonal
        reading = checked(options.table, pad=pad, other_category=options.resume)
        schema = before.schema if before else None
        if schema and (reserved := resumed and (resumed.began_with or {}).get("known")):
            schema = replace_fields(schema, known=json.decode(reserved, type=tuple[Feature, ...]))
        dataset = Dataset.read(data, replace(options, table=reading), schema, split)
        if dataset.table.known and (schema is None or reserved):
            dataset = dataset.with_learned_categories(options.refit or schema is not None)
        self.dataset = dataset
        if self.earlier and not resumed:
            note_seen_validation(
                dataset.table, dataset.schema.split, self.earlier.schema, "--init's model"
            )
        is_open = options.recipe == "default" and not ("loss" in self.given or self.earlier)
        if is_open and setup.skewed_channels(dataset):
            log.info("medians would add up to too little, so the loss is mse; --loss sets another")
            self.given["loss"] = "mse"
        if "lookback" in self.given:
            self.lookbacks = [self.given["lookback"]]
        elif self.is_seasonal:
            self.lookbacks = [setup.seasonal_lookback(dataset, self.given)]
        else:
            self.lookbacks = setup.suited_lookbacks(dataset, self.given)[: 1 if alone else None]
        if alone and "lookback" not in self.given:
            log.info("took a lookback of %d rows; --lookback sets another", *self.lookbacks)

        self.longest = longest = self._job(self.given | {"lookback": self.lookbacks[-1]})
        model, channels = longest.checkpoint, len(dataset.schema.channels)
        assert longest.validation is not None
        counted = "1 channel" if channels == 1 else f"{channels} channels"
        counts = [len(part) for part in dataset.windows_of(model.config)]
        log.info("%s; %s training and %s validation windows", counted, *map("{:,}".format, counts))
        if not all(counts):
            log.info("that is too few to learn from, so the pretrained head stays as it is")
        setup.note_hazards(longest)
        if options.refit:  # a gap in the newest rows fails now, before the time is spent
            dataset.all_windows(model.config)
        self.judge = Judge.of(model, longest.validation, self.device)
        self.candidates: list[Candidate] = []
        self.failures: list[tuple[ModelRow, DataError]] = []
        self.trials: list[Trial] = []
        if resumed is not None:
            self._check_resumable(resumed)
            self.trials = [] if alone else [Trial("resumed", resumed, self.judge)]

    def _checked(self, given: dict[str, Any]) -> dict[str, Any]:
        """Add an earlier model's settings, and refuse bad ones before the table is read."""
        if given.get("non_negative") is False:
            given = {"clipped_channels": ()} | given
        if self.earlier:
            given = setup.inherit(self.earlier, given, self._continued is not None) | given
        to_come: dict[str, Any] = {"channels": 1, "lookback": 1}  # the table decides these
        if setup.is_seasonal(given, self.options.recipe):
            to_come |= {"window_units": True, "quantiles": GRID}
        asked = as_settings(*resolve(to_come | given, self.options.recipe))
        if asked["mixed_precision"] and self.device.type != "cuda":
            raise ConfigError("mixed precision needs --device cuda")
        return {name: asked[name] for name in given}

    def _check_resumable(self, resumed: Checkpoint) -> None:
        recorded, output = as_settings(resumed.config), self.output
        for name in self.given.keys() & recorded.keys():
            if self.given[name] != recorded[name]:
                raise ConfigError(
                    f"{spelled(name)} is {recorded[name]} in {output}, not {self.given[name]}"
                )
        if resumed.config.lookback > self.lookbacks[-1]:
            raise ConfigError(f"to resume from {output}, pass --lookback {resumed.config.lookback}")
        if (
            self._continued
            and resumed.resume is None
            and not (self.options.refit and resumed.epochs)
        ):
            raise ConfigError(
                f"{output} is finished (it stopped early, or was tuned), so it has no optimiser "
                "state. --resume --refit runs a refit that is left; to train on from its weights, "
                "use --init with another output"
            )
        if (resumed.began_with or {}).get("data") != setup.fingerprint(self.dataset, resumed):
            raise DataError(
                "--resume needs the rows and split that the run began with, and these differ. "
                "To fine-tune on new data, use --init"
            )

    def _job(self, settings: dict[str, Any]) -> Job:
        job = setup.prepare(self.dataset, settings, self.options.recipe, self.earlier)
        if self._continued is None:
            options = {name: getattr(self.options, name) for name in ("refit", "recipe", "teacher")}
            if (teacher := self.options.teacher) is not None:  # only a name can be kept
                options["teacher"] = str(teacher) if isinstance(teacher, str | os.PathLike) else ""
            asked: dict[str, Any] = {"settings": self.given, "options": options}
            if whole := self.dataset.whole:  # a resumed refit needs the names of its categories
                asked["known"] = json.encode(whole.schema.known).decode()
            began_with = (job.checkpoint.began_with or {}) | asked
            return replace(job, checkpoint=replace(job.checkpoint, began_with=began_with))
        return replace(job, checkpoint=replace(self._continued, training=job.checkpoint.training))

    def supersedes(self, path: Path) -> bool:
        """Tell whether a file that the output replaced is no model of other channels."""
        with suppress(ModelFileError):
            is_alike = Checkpoint.load(path).schema.channels == self.dataset.schema.channels
            return is_alike or ".before-refit." in path.name
        return True

    @property
    def best(self) -> Trial:
        """The trial with the lowest loss. If every job failed, the first failure is raised."""
        if not self.trials:
            raise self.failures[0][1]
        return min(self.trials, key=lambda one: one.loss) if self.trials[1:] else self.trials[0]

    def train(self, candidates: list[Candidate], deadline: float = math.inf) -> None:
        """Train these candidates, keeping the best model so far in the output."""
        first, saved = len(self.candidates), None
        self.candidates += candidates
        first_writes = writing = not self.trials

        def job(number: int, candidate: Candidate) -> Job:
            own = self._job(candidate.settings)
            untrained = replace(own.checkpoint, origin=candidate.origin)
            output = self.output if number == 0 and first_writes else None
            return Job(untrained, own.training, own.validation, candidate.soft_targets, output)

        lookbacks = {one.settings["lookback"] for one in candidates}
        needed = min(max(len(lookbacks), 2, available_workers(self.device)), len(candidates))
        jobs = itertools.starmap(job, enumerate(candidates))
        for done in run_jobs(jobs, needed, self.device, deadline, self.options.progress):
            self._record(candidates[done.number], replace(done, number=first + done.number))
            writing = writing and done.number != 0
            if self.trials and candidates[1:] and not writing and self.best is not saved:
                saved = self.best
                self.write(saved.checkpoint, note=False)

    def _record(self, candidate: Candidate, done: JobResult) -> None:
        name, is_compared = candidate.name, len(self.candidates) > 1
        if isinstance(done.result, DataError):
            self.failures.append((model_row(name, seconds=round(done.seconds, 1)), done.result))
            log.log(
                logging.WARNING if is_compared else logging.DEBUG,
                "%s failed: %s",
                name,
                done.result,
            )
            return
        trial = Trial(
            name, done.result, self.judge, done.seconds, done.number, candidate.soft_targets
        )
        if self.is_seasonal and not (self.earlier or "body" in self.given):
            trial = self._without_idle_body(trial)
        if is_compared:
            log.info("%s: validation loss %.4f, in %.0f s", name, trial.loss, done.seconds)
        # In the plan's order, so that the result does not depend on which finished first.
        self.trials = sorted([*self.trials, trial], key=lambda one: one.number)

    def _without_idle_body(self, trial: Trial) -> Trial:
        model = trial.checkpoint
        if not (model.config.is_seasonal and model.config.body):
            return trial
        bare = replace(trial, checkpoint=setup.without_body(model))
        if model.kept_epoch and bare.loss > trial.loss * (1 + _WORTH_A_BODY):
            return trial
        log.info("DUET's body adds nothing on the validation part, so it is left out")
        return bare

    def write(self, model: Checkpoint, note: bool = True) -> Checkpoint:
        """Calibrate a model's bands, and keep it in the output."""
        _, validation = self.dataset.windows_of(model.config)
        if note and model.schema.known and not model.weights["known.effect.weight"].any():
            log.warning(
                "the known values have no effect on this model, as it has learned none: that needs "
                "training, on enough rows for validation to show a gain"
            )
        count = max(len(self.judge.scorer.windows), _FEWEST_CALIBRATED)
        model = model.calibrated(validation.drawn(count), self.device, note)
        began_with = (model.began_with or {}) | {"data": setup.fingerprint(self.dataset, model)}
        model = replace(model, validation=keep_for_parity(validation), began_with=began_with)
        if self.output is not None:
            model.save(self.output)
        return model

    def refit(
        self,
        chosen: Checkpoint,
        members: Sequence[Trial],
        deadline: float = math.inf,
        blend: Callable[[list[Checkpoint]], Checkpoint] | None = None,
    ) -> Checkpoint | None:
        """Train the members afresh on all rows, `blend` them, and keep the result in the output.

        It is None if the deadline left it worse.
        """
        if self.output is not None:
            chosen.save(before_refit(self.output))
            log.info("kept %s, which is the model to score and compare", before_refit(self.output))
        # The quickest go first, so that the time that they leave goes to the slowest.
        members = sorted(members, key=lambda one: one.seconds)
        log.info("refitting %s on all rows", f"{len(members)} candidates" if blend else "it")
        models, jobs = [one.checkpoint for one in members], map(self._on_all_rows, members)
        until = after(FOR_CANDIDATES, deadline) if blend else deadline
        for done in run_jobs(jobs, len(members), self.device, until, self.options.progress):
            if isinstance(done.result, DataError):
                raise done.result
            models[done.number] = done.result
        weights, schema = (blend(models) if blend else models[0]).weights, self.dataset.refitted()
        clipped = setup.never_negative(chosen.config.clipped_channels, schema)
        config = replace_fields(chosen.config, clipped_channels=clipped)
        refitted = replace(
            chosen, config=config, weights=weights, schema=schema, resume=None, began_with=None
        )
        every, (training, _) = self.dataset.all_windows(config), self.dataset.windows_of(config)
        newest = every[np.flatnonzero(~np.isin(every.starts, training.starts))]
        if not chosen.epochs_to_repeat:  # it has learned nothing, so its errors are honest
            refitted = refitted.calibrated(newest.drawn(_MOST_CALIBRATED), self.device)
        elif deadline < math.inf and self._is_worse(refitted, chosen, newest):
            return None
        else:
            refitted = self._recalibrated(refitted, chosen, newest, len(every))
        if self.output is not None:
            refitted.save(self.output)
        return refitted

    def test_scores(self, model: Checkpoint) -> ModelRow | None:
        """Score a model on the test part, if that has windows."""
        sizes, split = (model.config.lookback, model.config.horizon), self.dataset.schema.split
        windows = windows_in(self.dataset.table.for_lookback(sizes[0]), *sizes, split, "test")
        judge = Judge.of(model, windows, self.device)
        return judge.row("test part", model.predictor(self.device)) if len(windows) else None

    def _on_all_rows(self, trial: Trial) -> Job:
        """From the weights that the first command began with, however often it was resumed."""
        model, config = trial.checkpoint, trial.checkpoint.training
        training, _ = self.dataset.windows_of(model.config)
        windows = self.dataset.all_windows(model.config)
        config = replace_fields(config, epochs=model.epochs_to_repeat)
        if not config.epochs:
            return Job(replace(model, training=config), windows)
        first = (model.began_with or {}).get("weights")
        first = first or setup.fresh_weights(model.config, config.seed, training, model.scaler)
        weights = setup.with_known_bounds(first, windows, model.scaler, widen=True)
        untrained = replace(model, weights=weights, training=config)
        return Job(untrained, windows, None, trial.soft_targets)

    def _recalibrated(
        self, refitted: Checkpoint, chosen: Checkpoint, newest: Windows, learned: int
    ) -> Checkpoint:
        """Fit a refit's bands to the `newest` windows, which it has learned, and widen them.

        Its errors there are too small. The `chosen` model's on validation are honest, but stale
        too. The fewer windows were `learned`, the nearer the bands come to those.
        """
        models = (one.predictor(self.device) for one in (chosen, refitted))
        held_out, own = (self.judge.scorer.errors(one).loss("mae") for one in models)
        distrust = _HORIZONS_TO_TRUST / (_HORIZONS_TO_TRUST + learned / newest.horizon)
        factor = max(held_out / own if own else 1, 1) ** distrust
        count = max(len(self.judge.scorer.windows), _FEWEST_CALIBRATED)
        model = refitted.calibrated(newest.drawn(count), self.device)
        intervals, calibration = widened(model.intervals, model.calibration, model.config, factor)
        return replace(refitted, intervals=intervals, calibration=calibration)

    def _is_worse(self, refitted: Checkpoint, chosen: Checkpoint, newest: Windows) -> bool:
        """Compare the two on the windows that only the refit has learned from."""
        judge = Judge.of(chosen, newest, self.device)
        before, now = (judge.loss(one.predictor(self.device)) for one in (chosen, refitted))
        if is_worse := not now <= before * (1 + self.judge.slack):
            log.warning(
                "%s is not refitted: even on the newest rows, which it has learned, its loss is "
                "%.4f, against %.4f before. More --minutes may help",
                *(self.output, now, before),
            )
        return is_worse


def _left_behind(output: PathLike | None, alone: bool) -> Checkpoint:
    if output is None or not Path(output).exists():
        raise ConfigError(
            f"--resume continues the checkpoint at the output, and {output} is absent"
        )
    earlier = Checkpoint.load(output)
    if earlier.schema.refit and not (alone or earlier.began_with) and before_refit(output).exists():
        earlier = Checkpoint.load(before_refit(output))  # which can be validated beside new ones
    if earlier.began_with is None:
        state = "finished, refit and all" if earlier.schema.refit else "finished or imported"
        raise ConfigError(
            f"{output} is {state}, so there is nothing to resume. To train on from its weights, "
            "use --init with another output"
        )
    return earlier
