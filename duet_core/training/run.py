"""One run, from a table to a checkpoint. `train` is the case with one candidate and no deadline."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import json
from msgspec.structs import replace as replace_fields

from duet_core import files
from duet_core.config import (
    GRID,
    SettingsSource,
    as_settings,
    flags,
    read_settings,
    resolve,
    spelled,
)
from duet_core.data.known import Feature
from duet_core.data.schema import Origin, Split
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError, ModelFileError, OutputError
from duet_core.files import PathLike, before_refit, claiming, keeping_previous
from duet_core.logs import log
from duet_core.model.devices import torch_device
from duet_core.scoring.backtest import note_seen_validation
from duet_core.scoring.predictor import Predictor
from duet_core.scoring.scorer import Errors, QuantileRequest, Scorer
from duet_core.table_options import TableOptions, checked
from duet_core.tables import Source
from duet_core.training import setup
from duet_core.training.batches import SoftTargets
from duet_core.training.checkpoint import Checkpoint, keep_for_parity
from duet_core.training.dataset import DataOptions, Dataset
from duet_core.training.trainer import Job, luck

_OF_THE_TASK = ("horizon", "quantiles", "sums", "shows_quantiles", "loss")
_WORTH_A_BODY = 0.003  # of the validation loss
_HORIZONS_TO_TRUST = 150  # with so many to learn from, a model's errors on them are half trusted
_MOST_SCORED, _FEWEST_SCORED = 2**20, 200  # values, and the windows that a 99% interval needs


@dataclass(frozen=True, kw_only=True)
class RunOptions(DataOptions):
    """The keywords that `train` and `tune` take, beside the settings."""

    config: SettingsSource | None = None
    recipe: str = "default"
    device: str = "cpu"
    init: Any = None  # a path, a Checkpoint or a Forecaster
    resume: bool = False
    refit: bool = False
    progress: bool = False
    force: bool = False
    teacher: Any = None  # for `tune` alone


@dataclass(frozen=True)
class Candidate:
    """The settings of one model to try and, once it is trained, the model."""

    kind: str
    settings: dict[str, Any]
    soft_targets: SoftTargets | None = None
    origin: Origin | None = None  # which names the soft targets' teacher
    checkpoint: Any = None
    seconds: float | None = None

    @property
    def name(self) -> str:
        return f"{self.kind}, lookback {self.settings['lookback']}" if self.settings else self.kind


def train(data: Source, output: PathLike | None = None, **keywords: Any) -> Checkpoint:
    """Train DUET on `data` and return its best epoch, which is also kept in `output`.

    The keywords are the command's flags, such as `lookback=96`, `known=["price"]` or `fill=True`.
    Settings win over `config`, which wins over the recipe.
    """
    with Run.opened(data, output, keywords, alone=True) as run:
        run.train([Candidate("default", run.given | {"lookback": run.lookbacks[0]})])
        best = run.write()
        return (run.options.refit and run.refit(best)) or best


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
        of_table = {name: asked.pop(name) for name in flags(TableOptions) if name in asked}
        own["table"] = checked(own.get("table"), **of_table)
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
        if output and not options.refit and files.is_of_kind(before_refit(output), "checkpoint"):
            with suppress(OutputError):  # it is an earlier run's, and goes unless it is an input
                files.check_writable(before_refit(output), *inputs)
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
        split = before.schema.split if before else Split()
        split = split if resumed else Split(split.shares)
        self.is_seasonal = setup.is_seasonal(self.given, options.recipe)
        reading = checked(options.table, pad=self.is_seasonal, other_category=options.resume)
        schema = before.schema if before else None
        if schema and (reserved := resumed and (resumed.began_with or {}).get("known")):
            schema = replace_fields(schema, known=json.decode(reserved, type=tuple[Feature, ...]))
        horizon = self.given.get("horizon", 0) if self.is_seasonal and not before else 0
        dataset = Dataset.read(data, replace(options, table=reading), schema, split, horizon)
        if dataset.table.known and (schema is None or reserved):
            dataset = dataset.with_learned_categories(options.refit or schema is not None)
        self.dataset = dataset
        if schema and not resumed:
            note_seen_validation(dataset.table, dataset.schema.split, schema, "the earlier model")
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
        counted = "1 channel" if channels == 1 else f"{channels} channels"
        counts = [len(part) for part in dataset.windows_of(model.config)]
        log.info("%s; %s training and %s validation windows", counted, *map("{:,}".format, counts))
        if not all(counts):
            log.info("that is too few to learn from, so the pretrained head stays as it is")
        setup.note_hazards(longest)
        if options.refit:  # a gap in the newest rows fails now, before the time is spent
            dataset.all_windows(model.config)
        self.validation = self.few(dataset.windows_of(model.config)[1])
        self.trained: list[Candidate] = []
        if resumed is not None:
            self._check_resumable(resumed)
            self.trained = [] if alone else [Candidate("resumed", {}, checkpoint=resumed)]
        self.best: Any = next(iter(self.trained), None)  # of those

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
        has_work = resumed.resume is not None or (self.options.refit and resumed.epochs)
        if self._continued and not has_work:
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

    def few(self, windows: Windows) -> Windows:
        """Return so few of the windows that scoring a model on them takes a moment."""
        return windows.affordable(_MOST_SCORED, _FEWEST_SCORED)

    def errors(self, model: Checkpoint | Predictor, windows: Windows, even: bool = False) -> Errors:
        """Score a model before its calibration. `even` counts a panel's entities alike."""
        own = self.longest.checkpoint
        sizes = windows.entity_sizes() if even and own.training.window_loss else None
        if isinstance(model, Checkpoint):
            model = replace(model, calibration=None).predictor(self.device)
        metrics, channels = ("mse", "mae", "huber"), own.schema.target_channels
        scorer = Scorer(windows, own.scaler.std, channels, metrics, sizes=sizes)
        return scorer.errors(model, QuantileRequest(quantiles=own.config.quantiles))

    def loss(self, model: Checkpoint, windows: Windows | None = None) -> float:
        """Return what training minimises, by default on the validation part."""
        errors, own = self.errors(model, windows or self.validation, even=True), model.training
        return errors.objective(own.loss)

    def train(self, candidates: list[Candidate], deadline: float = math.inf) -> None:
        """Train candidates in turn, while there is time, and keep the best one in the output."""
        for number, candidate in enumerate(candidates):
            began, job = time.monotonic(), self._job(candidate.settings)
            if number and deadline - began < 0.5 * (self.trained[-1].seconds or 0):
                return
            untrained = replace(job.checkpoint, origin=candidate.origin)
            output = None if self.trained else self.output
            job = Job(untrained, job.training, job.validation, candidate.soft_targets, output)
            until = after(0.6 if number == 0 and candidates[1:] else 1, deadline)
            model = self._without_idle_body(job.run(self.device, until, self.options.progress))
            done = replace(candidate, checkpoint=model, seconds=round(time.monotonic() - began, 1))
            self.trained.append(done)
            margin = 1 - luck(self.validation) / 2
            if self.best is None:
                self.best = done
            elif self.loss(model) < margin * self.loss(self.best.checkpoint):
                self.best = done
                self.write(note=False)

    def _without_idle_body(self, model: Checkpoint) -> Checkpoint:
        is_open = not (self.earlier or "body" in self.given)
        if not (is_open and model.config.is_seasonal and model.config.body):
            return model
        bare = setup.without_body(model)
        if model.kept_epoch and self.loss(bare) > self.loss(model) * (1 + _WORTH_A_BODY):
            return model
        log.info("DUET's body adds nothing on the validation part, so it is left out")
        return bare

    def write(self, note: bool = True) -> Checkpoint:
        """Calibrate the best model's bands, and keep it in the output."""
        model: Checkpoint = self.best.checkpoint
        _, validation = self.dataset.windows_of(model.config)
        if note and model.schema.known and not model.weights["known.effect.weight"].any():
            log.warning(
                "the known values have no effect on this model, as it has learned none: that needs "
                "training, on enough rows for validation to show a gain"
            )
        model = model.calibrated(self.few(validation), self.device, note, self._doubt(model))
        began_with = (model.began_with or {}) | {"data": setup.fingerprint(self.dataset, model)}
        model = replace(model, validation=keep_for_parity(validation), began_with=began_with)
        if self.output is not None:
            model.save(self.output)
        return model

    def _doubt(self, model: Checkpoint) -> float:
        """Return how much wider the bands are, since a short validation part may be a calm one."""
        doubt = 1 if self.options.recipe == "authors" else 1 + 8 / self.validation.horizons**2
        return float(min(doubt, 1.5) ** (1 if model.kept_epoch else 0.5))  # pretraining knows more

    def refit(self, chosen: Checkpoint, deadline: float = math.inf) -> Checkpoint | None:
        """Train the chosen model afresh on all rows. It is None if the deadline left it worse."""
        if self.output is not None:
            chosen.save(before_refit(self.output))
            log.info("kept %s, which is the model to score and compare", before_refit(self.output))
        training, _ = self.dataset.windows_of(chosen.config)
        every = self.dataset.all_windows(chosen.config)
        newest = self.few(every[np.flatnonzero(~np.isin(every.starts, training.starts))])
        schema = self.dataset.refitted()
        clipped = setup.never_negative(chosen.config.clipped_channels, schema)
        if self.options.recipe == "default" and "non_negative" not in self.given:
            clipped = setup.resting_on_zero(self.dataset.table, self.dataset.all_rows)
        config = replace_fields(chosen.config, clipped_channels=clipped)
        model = replace(chosen, config=config, schema=schema, resume=None, began_with=None)
        if not chosen.kept_epoch:  # it has learned nothing, so its errors anywhere are honest
            later = self.few(every[len(every) // 2 :]) if every.entity is None else newest
            model = model.calibrated(later, self.device)
        else:
            log.info("refitting it on all rows")
            job = self._on_all_rows(chosen, training, every)
            trained = job.run(self.device, deadline, self.options.progress)
            model = replace(model, weights=trained.weights)
            if deadline < math.inf and self._is_worse(model, chosen, newest):
                return None
            model = self._recalibrated(model, chosen, newest, len(every))
        if self.output is not None:
            model.save(self.output)
        return model

    def _on_all_rows(self, model: Checkpoint, training: Windows, windows: Windows) -> Job:
        """From the weights that the first command began with, however often it was resumed."""
        config = replace_fields(model.training, epochs=model.kept_epoch)
        first = (model.began_with or {}).get("weights")
        first = first or setup.fresh_weights(model.config, config.seed, training, model.scaler)
        weights = setup.with_known_bounds(first, windows, model.scaler, widen=True)
        untrained = replace(model, weights=weights, training=config)
        return Job(untrained, windows, None, self.best.soft_targets)

    def _recalibrated(
        self, refitted: Checkpoint, chosen: Checkpoint, newest: Windows, learned: int
    ) -> Checkpoint:
        """Fit a refit's bands to the `newest` windows, which it has learned, and widen them.

        Its errors there are too small. The `chosen` model's on validation are honest, but stale
        too. The fewer windows were `learned`, the nearer the bands come to those.
        """
        held_out, own = (
            self.errors(one, self.validation).loss("mae") for one in (chosen, refitted)
        )
        distrust = _HORIZONS_TO_TRUST / (_HORIZONS_TO_TRUST + learned / newest.horizon)
        factor = max(held_out / own if own else 1, 1) ** distrust
        return refitted.calibrated(newest, self.device, wider=max(factor, self._doubt(chosen)))

    def _is_worse(self, refitted: Checkpoint, chosen: Checkpoint, newest: Windows) -> bool:
        """Compare the two on the windows that only the refit has learned from."""
        before, now = (self.loss(one, newest) for one in (chosen, refitted))
        if is_worse := not now <= before * (1.02 + luck(newest)):
            log.warning(
                "%s is not refitted: even on the newest rows, which it has learned, its loss is "
                "%.4f, against %.4f before. More --minutes may help",
                *(self.output, now, before),
            )
        return is_worse


def after(share: float, deadline: float) -> float:
    """Return the moment at which this share of the time up to a deadline will have passed."""
    now = time.monotonic()
    return now + share * max(deadline - now, 0)


def _left_behind(output: PathLike | None, alone: bool) -> Checkpoint:
    if output is None or not Path(output).exists():
        raise ConfigError(f"--resume continues the output checkpoint, and {output} is absent")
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
