"""One run, from a table to a checkpoint. It trains one candidate or several, and keeps the best."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from duet_core.config import ModelConfig, Settings, as_settings, spelled
from duet_core.data.arrays import checksum
from duet_core.data.schema import Origin
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError
from duet_core.files import PathLike
from duet_core.logs import log
from duet_core.messages import option
from duet_core.model.devices import suited_threads, torch_device, without_tf32
from duet_core.preparation import reading
from duet_core.preparation.choice import (
    Choice,
    check_compatible,
    choose_settings,
    without_epochs,
)
from duet_core.preparation.dataset import padding_season
from duet_core.preparation.notes import note_season
from duet_core.preparation.request import Request
from duet_core.scoring.calibration import small_sample_widening
from duet_core.tables import Source, Table
from duet_core.training.batches import SoftTargets, scaled
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.first_weights import (
    choice_of,
    first_model,
    head_alone,
    without_known_network,
)
from duet_core.training.hazards import note_choices, note_hazards, note_if_untrained
from duet_core.training.job import Job
from duet_core.training.kept_windows import keep_for_parity
from duet_core.training.outputs import claimed_outputs
from duet_core.training.progress import Progress
from duet_core.training.run_start import RunStart
from duet_core.training.validation import Losses, Validator, can_show_a_gain, thinned

# Scoring a model on about so many values takes a moment, and a 99% band needs so many windows.
_VALUES_SCORED = 2**20
_FEWEST_WINDOWS_SCORED = 200
# The head's bands need only one factor for all steps, which fewer values settle, and which more
# overlapping windows than these do not move.
_VALUES_CALIBRATED = 2**19
_WINDOWS_CALIBRATED_IN_A_HORIZON = 6

# The first of several candidates may take this share of their time, so that another gets a turn.
_TIME_FOR_THE_FIRST = 0.6
# A candidate is not begun with less than this share of the time that the one before it took.
_TIME_WORTH_BEGINNING = 0.5


@dataclass(frozen=True)
class Candidate:
    """One model to try."""

    kind: str  # It names the candidate in a report, as "seasonal with body" does.
    trial: Settings = field(default_factory=Settings)  # These set it apart from the others.
    soft_targets: SoftTargets | None = None
    origin: Origin | None = None  # It names the teacher who gave the soft targets.


@dataclass(frozen=True)
class Trained:
    """A candidate, and the model that it became."""

    candidate: Candidate
    model: Checkpoint
    seconds: float | None = None  # It is None for a model that an earlier run trained.


def few(windows: Windows) -> Windows:
    """Return so few of the windows that scoring a model on them takes a moment."""
    return windows.affordable(_VALUES_SCORED, _FEWEST_WINDOWS_SCORED)


def _to_calibrate_on(model: Checkpoint, windows: Windows) -> Windows:
    """Draw as many of the windows as this model's bands need."""
    if not model.config.reads_raw_windows:
        return few(windows)
    windows = windows.affordable(_VALUES_CALIBRATED, _FEWEST_WINDOWS_SCORED)
    return thinned(windows, _WINDOWS_CALIBRATED_IN_A_HORIZON)


def after(share: float, deadline: float) -> float:
    """Return the moment at which this share of the time up to a deadline will have passed."""
    now = time.monotonic()
    return now + share * max(deadline - now, 0)


@contextmanager
def opened_run(
    data: Source | Table, output: PathLike | None, request: Request, resumed: Checkpoint | None
) -> Iterator["Run"]:
    """Claim the outputs for the length of a `with` block, and then read the table."""
    inputs = (data, request.config_file, request.init)
    with claimed_outputs(output, request, *inputs), Progress(request.progress) as progress:
        yield Run(data, output, request, resumed, progress)


class Run:
    """A request, its table, and the candidates that have been trained on that."""

    def __init__(
        self,
        data: Source | Table,
        output: PathLike | None,
        request: Request,
        resumed: Checkpoint | None,
        progress: Progress,
    ) -> None:
        """Read the table, and refuse whatever would fail later. `resumed` is the output's model."""
        self.request = request
        self.output = output
        self.progress = progress
        self.device = torch_device(request.device)
        if request.settings.get("mixed_precision") and self.device.type != "cuda":
            raise ConfigError(f"mixed precision needs {option('device', 'cuda')}")

        # This is the model whose weights every candidate starts from, if there is one.
        self.earlier = resumed if request.continues_training else None
        if self.earlier is None and request.init is not None:
            self.earlier = Checkpoint.load(request.init)
        if self.earlier is not None:
            check_compatible(request, choice_of(self.earlier))

        self.dataset, self.facts = self._read(data, resumed)
        self.default = self.choose(Settings())
        if self.earlier is None:
            note_season(request, self.facts)
            note_choices(request, self.default)
        note_hazards(self.dataset.read_by(self.default.config), self.default)
        note_if_untrained(request, self.default)
        if request.refit:
            # A gap in the newest rows fails now, and not once the time is spent.
            self.dataset.read_by(self.default.config).all_windows(self.default.config)

        self.trained: list[Trained] = []
        if resumed is not None:
            self._check_resumable(resumed)
            if not request.continues_training:
                self.trained.append(Trained(Candidate("resumed"), resumed))
        self.best_number = 0

    @property
    def best(self) -> Trained:
        """The best of the trained candidates."""
        return self.trained[self.best_number]

    def _read(self, data: Source | Table, resumed: Checkpoint | None) -> reading.MeasuredTable:
        """Read the table for a resumed run, for fine-tuning, or for a new model."""
        request = self.request
        if resumed is not None:
            known = resumed.began_with.known_for_refit if resumed.began_with else None
            return reading.read_for_resuming(data, request, resumed.config, resumed.schema, known)
        if self.earlier is not None:
            earlier = self.earlier
            return reading.read_for_fine_tuning(data, request, earlier.config, earlier.schema)
        return reading.read_for_new_model(data, request)

    def _check_resumable(self, resumed: Checkpoint) -> None:
        """Refuse to resume a finished run, or one that had other settings or other rows."""
        recorded = as_settings(resumed.config)
        for name, value in self.request.settings.items():
            if recorded.get(name, value) != value:
                raise ConfigError(
                    f"{spelled(name)} is {recorded[name]} in {self.output}, not {value}"
                )
        has_work_left = resumed.resume is not None or (self.request.refit and resumed.epochs)
        if self.request.continues_training and not has_work_left:
            raise ConfigError(
                f"{self.output} is finished (it stopped early, or was tuned), so it has no "
                f"optimiser state. {option('resume', True)} {option('refit', True)} runs a refit "
                f"that is left; to train on from its weights, use {option('init')} with another "
                "output"
            )
        if resumed.began_with is None or resumed.began_with.checksum != self._checksum(resumed):
            raise DataError(
                f"{option('resume', True)} needs the rows and split that the run began with, and "
                f"these differ. To fine-tune on new data, use {option('init')}"
            )

    def _checksum(self, model: Checkpoint) -> int:
        """Return a number that tells whether a resumed run has the rows that a model was given."""
        arrays = []
        for windows in self.dataset.read_by(model.config).windows_of(model.config):
            in_scale = scaled(windows, model.input_scaler)
            arrays += [in_scale.values, in_scale.known]
        return checksum(*arrays)

    def choose(self, trial: Settings) -> Choice:
        """Return a candidate's settings. Without windows to learn from, it has no epochs."""
        earlier = None if self.earlier is None else choice_of(self.earlier)
        choice = choose_settings(self.request, self.facts, earlier, trial)
        if not choice.training.epochs:
            return choice
        training, validation = self.dataset.read_by(choice.config).windows_of(choice.config)
        if not (len(training) and len(validation)):
            return without_epochs(choice, earlier, "the table has too few windows to learn from")
        is_optional = choice.config.is_seasonal and "epochs" not in self.request.settings
        if is_optional and not (self.request.resume or can_show_a_gain(validation)):
            return without_epochs(choice, earlier, "the validation part could not show a gain")
        return choice

    def train(self, candidates: list[Candidate], deadline: float = math.inf) -> None:
        """Train candidates in turn, while there is time, and keep the best one in the output."""
        for number, candidate in enumerate(candidates):
            began = time.monotonic()
            if number == 0:
                until = after(_TIME_FOR_THE_FIRST, deadline) if len(candidates) > 1 else deadline
            elif deadline - began >= _TIME_WORTH_BEGINNING * (self.trained[-1].seconds or 0):
                until = deadline
            else:
                return
            model = self._job(candidate).run(self.device, until, self.progress)
            model = self._without_idle_parts(model)
            self.trained.append(Trained(candidate, model, round(time.monotonic() - began, 1)))
            if len(self.trained) > 1 and self.is_better(model, self.best.model):
                self.best_number = len(self.trained) - 1
                self.write(note=False)

    def _job(self, candidate: Candidate) -> Job:
        """Return the job that trains a candidate, from its start or from where it stopped."""
        choice = self.choose(candidate.trial)
        dataset = self.dataset.read_by(choice.config)
        if self.request.continues_training:
            assert self.earlier is not None
            model = replace(self.earlier, training=choice.training)
        else:
            model = first_model(dataset, choice, self.earlier)
            model = replace(model, origin=candidate.origin, began_with=self._start_of(model))
        training, validation = dataset.windows_of(choice.config)
        # Once a candidate is in the output, only a better one may take its place.
        output = None if self.trained else self.output
        title = candidate.kind if self.request.search else "training"
        return Job(model, training, validation, candidate.soft_targets, output, title)

    def _start_of(self, model: Checkpoint) -> RunStart:
        """Record what a later run will need to resume or to refit this model."""
        request = self.request
        teacher = request.search.teacher if request.search else None
        if teacher is not None:
            teacher = os.fspath(teacher) if isinstance(teacher, str | os.PathLike) else ""
        for_refit = self.dataset.for_refit
        return RunStart(
            checksum=self._checksum(model),
            settings=request.settings,
            recipe=request.recipe,
            refit=request.refit,
            teacher=teacher,
            known_for_refit=for_refit.schema.known if for_refit else None,
            weights=self.earlier.weights if self.earlier else None,
        )

    def _without_idle_parts(self, model: Checkpoint) -> Checkpoint:
        """Drop a network that has learned nothing, and an idle body that nobody asked for."""
        config = model.config
        has_network = config.reads_raw_windows and config.has_known_network
        # This layer starts at zero, so it is still zero if no epoch was kept.
        if has_network and not model.weights["known.effect.weight"].any():
            model = without_known_network(model)
        start = model.began_with
        assert start is not None
        # A body must stay if the user asked for it, or if it came with a fine-tuned model.
        is_optional = start.weights is None and "body" not in start.settings
        if not (is_optional and model.config.is_seasonal and model.config.body):
            return model
        bare = head_alone(model, "it added nothing on the validation part")
        if model.kept_epoch and self.is_better(model, bare):
            return model
        log.info("DUET's body adds nothing on the validation part, so it is left out")
        return bare

    def validation_windows(self, config: ModelConfig, lookback: int) -> Windows:
        """Return some of a model's validation windows. Those for one `lookback` share futures."""
        return few(self._validation_at(config, lookback)).with_lookback(config.lookback)

    def _validation_at(self, config: ModelConfig, lookback: int) -> Windows:
        """Return all validation windows of this lookback, in the form that a model reads."""
        dataset = self.dataset.read_by(config)
        season = padding_season(config)
        return dataset.windows(lookback, config.horizon, needed=False, season=season).validation

    def losses(self, model: Checkpoint, windows: Windows) -> Losses:
        """Return a model's validation loss in each of these windows, alike for all candidates."""
        judged = replace(model, training=self.default.training)
        with without_tf32(), suited_threads(model.config):
            return Validator(windows, judged, self.device).losses(model.module().to(self.device))

    def is_better(self, model: Checkpoint, simpler: Checkpoint) -> bool:
        """Tell whether a model is clearly better on the validation part than a simpler one."""
        lookback = max(model.config.lookback, simpler.config.lookback)
        pair = (model, simpler)
        available = [self._validation_at(rival.config, lookback) for rival in pair]
        # Around a gap, a model that takes absent cells has other windows than one that does not.
        shared_starts = np.intersect1d(available[0].starts, available[1].starts)
        if not len(shared_starts):
            return False
        losses = []
        for rival, windows in zip(pair, available, strict=True):
            shared = few(replace(windows, starts=shared_starts))
            losses.append(self.losses(rival, shared.with_lookback(rival.config.lookback)))
        return losses[0].is_clearly_below(losses[1])

    def calibrated(self, model: Checkpoint, unlearned: Windows, note: bool = False) -> Checkpoint:
        """Fit a model's bands to windows that it has not learned, and keep some for the gates."""
        is_untrained = not model.kept_epoch and model.calibration is None
        # Pretraining has seen far more series than a validation part holds, so its bands stand.
        if not (model.config.reads_raw_windows and is_untrained):
            is_widened = model.kept_epoch and self.request.recipe != "authors"
            wider = small_sample_widening(unlearned.horizons) if is_widened else 1.0
            model = model.calibrated(_to_calibrate_on(model, unlearned), self.device, note, wider)
        return replace(model, validation=keep_for_parity(unlearned))

    def write(self, note: bool = True) -> Checkpoint:
        """Calibrate the best model's bands, keep it in the output, and return it."""
        model = self.best.model
        validation = self.dataset.read_by(model.config).windows_of(model.config).validation
        model = self.calibrated(model, validation, note)
        if self.output is not None:
            model.save(self.output)
        return model
