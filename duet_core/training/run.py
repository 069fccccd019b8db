"""One run, from a table to a checkpoint. `train` is the case with one candidate and no deadline."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace as replace_fields

from duet_core.config import Settings, as_settings, read_settings, resolve, spelled
from duet_core.data.schema import Origin
from duet_core.data.splits import Split
from duet_core.errors import ConfigError, DataError
from duet_core.files import PathLike, claiming, keeping_previous
from duet_core.model.devices import torch_device
from duet_core.scoring.leakage import note_seen_validation
from duet_core.table_options import checked
from duet_core.tables import Source
from duet_core.training.batches import SoftTargets
from duet_core.training.checkpoint import Checkpoint, keep_for_parity
from duet_core.training.dataset import DataOptions, Dataset
from duet_core.training.distillation import after
from duet_core.training.fitting import Job
from duet_core.training.leaderboard import Judge, ModelRow, Trial, model_row
from duet_core.training.setup import (
    fingerprint,
    fresh_weights,
    inherit,
    note_hazards,
    prepare,
    suited_lookbacks,
    with_known_bounds,
)
from duet_core.training.workers import JobResult, available_workers, run_jobs

log = logging.getLogger(__name__)

FOR_CANDIDATES = 0.72  # of the time; the rest is the student's
_FEWEST_CALIBRATED = 200  # windows, which a 99% interval needs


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
    and any setting such as `lookback=96`. Settings win over `config`, which wins over the recipe.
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
        settings, names = dict(keywords), [one.name for one in fields(RunOptions)]
        options = RunOptions(**{name: settings.pop(name) for name in names if name in settings})
        with ExitStack() as stack:
            for path in (
                [] if output is None else [output, before_refit(output)][: 1 + options.refit]
            ):
                stack.enter_context(claiming(path, data, options.config, options.init))
                if not options.resume:
                    stack.enter_context(keeping_previous(path))
            yield cls(data, output, options, settings, alone)

    def __init__(
        self,
        data: Source,
        output: PathLike | None,
        options: RunOptions,
        settings: dict[str, Any],
        alone: bool,
    ) -> None:
        """A run `alone` has one candidate, which continues from the output if it resumes."""
        self.output, self.options, self.device = output, options, torch_device(options.device)
        resumed = _left_behind(output) if options.resume else None
        self._continued = resumed if alone else None
        self.earlier = self._continued or (Checkpoint.load(options.init) if options.init else None)
        self.given = self._checked(read_settings(options.config) | read_settings(settings))

        before = resumed or self.earlier
        split = resumed.schema.split if resumed else Split()
        of_data = replace(options, table=checked(options.table, pad=options.pad))
        self.dataset = dataset = Dataset.read(
            data, of_data, before.schema if before else None, split
        )
        if self.earlier and not resumed:
            note_seen_validation(
                dataset.table, dataset.schema.split, self.earlier.schema, "--init's model"
            )
        if "lookback" in self.given:
            self.lookbacks = [self.given["lookback"]]
        else:
            self.lookbacks = suited_lookbacks(dataset, self.given, options.recipe)[
                : 1 if alone else None
            ]
            if alone:
                log.warning("took a lookback of %d rows; --lookback sets another", *self.lookbacks)

        self.longest = longest = self._job(self.given | {"lookback": self.lookbacks[-1]})
        model, channels = longest.checkpoint, len(dataset.schema.channels)
        assert longest.validation is not None
        counted = "1 channel" if channels == 1 else f"{channels} channels"
        windows = f"{len(longest.training):,}", f"{len(longest.validation):,}"
        log.info("%s; %s training and %s validation windows", counted, *windows)
        note_hazards(longest)
        if options.refit:  # a gap in the newest rows fails now, before the time is spent
            dataset.all_windows(model.config, model.training)
        self.judge = Judge.of(model, longest.validation, self.device)
        self.candidates: list[Candidate] = []
        self.failures: list[tuple[ModelRow, DataError]] = []
        self.trials: list[Trial] = []
        if resumed is not None:
            self._check_resumable(resumed)
            self.trials = [] if alone else [Trial("resumed", resumed, self.judge)]

    def _checked(self, given: dict[str, Any]) -> dict[str, Any]:
        """Add an earlier model's settings, and refuse bad ones before the table is read."""
        if self.earlier:
            given = inherit(self.earlier, given, self._continued is not None) | given
        asked = as_settings(*resolve({"channels": 1, "lookback": 1} | given, self.options.recipe))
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
        if (resumed.began_with or {}).get("data") != fingerprint(self.dataset, resumed):
            raise DataError(
                "--resume needs the rows and split that the run began with, and these differ. "
                "To fine-tune on new data, use --init"
            )

    def _job(self, settings: dict[str, Any]) -> Job:
        job = prepare(self.dataset, settings, self.options.recipe, self.earlier)
        if self._continued is None:
            return job
        return replace(job, checkpoint=replace(self._continued, training=job.checkpoint.training))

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
        if is_compared:
            log.info("%s: validation loss %.4f, in %.0f s", name, trial.loss, done.seconds)
        # In the plan's order, so that the result does not depend on which finished first.
        self.trials = sorted([*self.trials, trial], key=lambda one: one.number)

    def write(self, model: Checkpoint, note: bool = True) -> Checkpoint:
        """Calibrate a model's bands, and keep it in the output."""
        _, validation = self.dataset.windows(model.config.lookback, model.config.horizon)
        count = max(len(self.judge.scorer.windows), _FEWEST_CALIBRATED)
        model = model.calibrated(validation.drawn(count), self.device, note)
        began_with = (model.began_with or {}) | {"data": fingerprint(self.dataset, model)}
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

        It takes over the bands of the `chosen` model. It is None if the deadline left it worse.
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
        refitted = replace(chosen, weights=weights, schema=schema, resume=None, began_with=None)
        if deadline < math.inf and self._is_worse(refitted, chosen):
            return None
        if self.output is not None:
            refitted.save(self.output)
        return refitted

    def _on_all_rows(self, trial: Trial) -> Job:
        """From the weights that the first command began with, however often it was resumed."""
        model, config = trial.checkpoint, trial.checkpoint.training
        training, _ = self.dataset.windows_of(model.config, config)
        windows = self.dataset.all_windows(model.config, config)
        first = (model.began_with or {}).get("weights")
        first = first or fresh_weights(model.config, config.seed, training, model.scaler)
        weights = with_known_bounds(first, windows, model.scaler, widen=True)
        config = replace_fields(config, epochs=model.kept_epoch or config.epochs)
        return Job(
            replace(model, weights=weights, training=config), windows, None, trial.soft_targets
        )

    def _is_worse(self, refitted: Checkpoint, chosen: Checkpoint) -> bool:
        """Compare the two on the windows that only the refit has learned from."""
        plain = chosen.config, replace_fields(chosen.training, augment=0.0)
        every, (training, _) = self.dataset.all_windows(*plain), self.dataset.windows_of(*plain)
        judge = Judge.of(
            chosen, every[np.flatnonzero(~np.isin(every.starts, training.starts))], self.device
        )
        before, now = (judge.loss(one.predictor(self.device)) for one in (chosen, refitted))
        if is_worse := not now <= before * (1 + self.judge.slack):
            log.warning(
                "%s is not refitted: even on the newest rows, which it has learned, its loss is "
                "%.4f, against %.4f before. More --minutes may help",
                *(self.output, now, before),
            )
        return is_worse


def before_refit(output: PathLike) -> Path:
    path = Path(output)
    return path.with_name(f"{path.stem}.before-refit{path.suffix}")


def _left_behind(output: PathLike | None) -> Checkpoint:
    if output is None or not Path(output).exists():
        raise ConfigError(
            f"--resume continues the checkpoint at the output, and {output} is absent"
        )
    earlier = Checkpoint.load(output)
    if earlier.began_with is None:
        state = "finished, refit and all" if earlier.schema.refit else "finished or imported"
        raise ConfigError(
            f"{output} is {state}, so there is nothing to resume. To train on from its weights, "
            "use --init with another output"
        )
    return earlier
