"""The checkpoint: one model with everything that is needed to use it, and to train it further."""

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final, Literal, NotRequired, TypedDict, Unpack

import msgspec
import numpy as np
import torch
from msgspec.structs import replace as replace_fields
from torch import Tensor

from duet_core.config import MAX_THRESHOLD, ModelConfig, TrainConfig
from duet_core.data.bands import Bands, Intervals, QuantileCalibration
from duet_core.data.known import cardinalities
from duet_core.data.schema import Origin, Scaler, Schema, Shares
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, ModelFileError
from duet_core.files import PathLike, permissions, write_model
from duet_core.keywords import check_number, public
from duet_core.messages import listing
from duet_core.migrate import FORMAT_VERSION, began_with, upgraded
from duet_core.model.devices import without_tf32
from duet_core.model.duet import Duet
from duet_core.model.module import DuetModule
from duet_core.preparation.array_model import ArrayModel, Reasons
from duet_core.scoring.calibration import calibrate, note_uncalibrated
from duet_core.scoring.predictor import Predictor, TensorPredictor
from duet_core.table_options import TableKeywords, TableOptions, merge_options
from duet_core.training.kept_windows import keep_for_parity, packed, unpacked
from duet_core.training.randomness import seeded
from duet_core.training.run_start import RunStart
from duet_core.training.torch_files import FORMAT
from duet_core.training.torch_files import is_ours as is_ours
from duet_core.training.torch_files import load_tensors as load_tensors
from duet_core.version import __version__

StateDict = dict[str, Tensor]


class Epoch(msgspec.Struct, frozen=True):
    """The losses of one finished epoch."""

    train_loss: float
    validation_loss: float


class TrainerState(TypedDict):
    """All that a run needs to go on after an epoch as if it had not stopped."""

    model: StateDict
    averaged: StateDict
    optimizer: dict[str, Any]
    first: NotRequired[list[Tensor]]  # These are the weights that an anchor pulls back to.


# This stands for the state of a run that can go on, but only from its weights with a new optimiser.
NEW_OPTIMIZER: Final = "new optimizer"


class _Header(msgspec.Struct, kw_only=True):
    """The part of a checkpoint that is stored as JSON. Its `model` is the checkpoint's `config`."""

    model: ModelConfig
    training: TrainConfig
    schema: Schema
    intervals: Intervals | None
    epochs: list[Epoch]
    origin: Origin | None = None
    calibration: QuantileCalibration | None = None
    kept_epoch: int = 0
    validation_loss: float | None = None
    reasons: Reasons = {}


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A trained model. `load`, `save`, `to_module` and `from_module` are its public members."""

    config: ModelConfig
    training: TrainConfig
    weights: StateDict = field(repr=False)
    scaler: Scaler = field(repr=False)
    schema: Schema
    reasons: Reasons = field(default_factory=dict, repr=False)
    origin: Origin | None = field(default=None, repr=False)  # It names any teachers.

    # A point model's bands come from `intervals`, and a quantile model's from `calibration`.
    intervals: Intervals | None = field(default=None, repr=False)
    calibration: QuantileCalibration | None = field(default=None, repr=False)

    epochs: list[Epoch] = field(default_factory=list, repr=False)
    kept_epoch: int = 0  # The weights are this epoch's, and 0 means those that the run began with.
    validation_loss: float | None = None  # It is that of the kept epoch.
    # It is None once the run has finished.
    resume: TrainerState | Literal["new optimizer"] | None = field(default=None, repr=False)
    began_with: RunStart | None = field(default=None, repr=False)

    validation: Windows | None = field(default=None, repr=False)  # The gates test exports on these.
    # Those windows are rows of a table, so the file allows no more than the table's did.
    permissions: int = field(default=0o666, repr=False)

    @classmethod
    def from_arrays(cls, model: ArrayModel) -> "Checkpoint":
        """Return the checkpoint of a model that was made without PyTorch."""
        return cls(
            config=model.config,
            training=model.training,
            weights={name: torch.tensor(array) for name, array in model.weights.items()},
            scaler=model.scaler,
            schema=model.schema,
            reasons=model.reasons,
        )

    @property
    def input_scaler(self) -> Scaler:
        """The scaler into the units that the model itself reads, which may be the raw ones."""
        if not self.config.reads_raw_windows:
            return self.scaler
        return Scaler.identity(self.config.channels).with_known(self.schema.known)

    def module(self, reference: bool = False) -> Duet:
        """Return a fresh copy of the model on the CPU, in evaluation mode."""
        model = random_model(self.config, reference=reference)
        copies = {name: weight.clone() for name, weight in self.weights.items()}
        model.load_state_dict(copies, assign=True)
        return model.eval()

    def raw_module(self, module: Duet | None = None) -> DuetModule:
        """Return the model between raw units. `module` is its model in another form or place."""
        return DuetModule(module or self.module(), self.scaler, self.calibration)

    @public
    def to_module(self) -> DuetModule:
        """Return the model as a PyTorch module from raw units to raw units, in evaluation mode.

        It takes `history`, `[batch, lookback, channels]`, and any `known`,
        `[batch, lookback + horizon, features]`, and gives the outputs of the model's ONNX file. It
        can be traced with a dynamic batch, or trained in a loop of your own.
        """
        module = self.raw_module()
        module.make_traceable()
        module.source = replace(self, weights={}, validation=None, resume=None, began_with=None)
        return module

    @classmethod
    @public
    def from_module(
        cls,
        module: torch.nn.Module,
        *,
        data: Any,
        split: Shares | None = None,
        rows: int | None = None,
        table: TableOptions | None = None,
        **table_keywords: Unpack[TableKeywords],
    ) -> "Checkpoint":
        """Return a checkpoint of what `to_module` gave, with the weights that it has now.

        Its bands are calibrated on the validation part of `data`, and it is recorded as having
        learned the training part. The split defaults to the model's own.

        Raises:
            ConfigError: The module is not one that `to_module` gave.
            DataError: The table does not suit the model, or is too short for one window.
            ModelFileError: A weight is not finite.
        """
        # Reading a table needs pandas, which loading a checkpoint does not.
        from duet_core.preparation.dataset import Dataset
        from duet_core.preparation.request import DataOptions

        source = getattr(module, "source", None)
        if not isinstance(source, cls):
            kind = type(module).__name__
            raise ConfigError(
                f"from_module takes a module that to_module gave, untraced; got {kind}"
            )
        config = source.config
        state = module.get_submodule("model").state_dict()
        weights = {name: value.to("cpu", torch.float32, copy=True) for name, value in state.items()}
        check_weights(weights, config)

        options = DataOptions(table=merge_options(table, table_keywords), split=split, rows=rows)
        schema = source.schema
        dataset = Dataset.read(
            data, options, earlier=schema, split=schema.split, raw_windows=config.reads_raw_windows
        )
        validation = dataset.windows_of(config, needed=True).validation
        trained = replace(
            source.without_history(),
            weights=weights,
            schema=dataset.schema,
            permissions=dataset.permissions,
        )
        return trained.calibrated(validation, note=True)

    def calibrated(
        self,
        windows: Windows,
        device: torch.device | str = "cpu",
        note: bool = False,
        wider: float = 1,
    ) -> "Checkpoint":
        """Return the model with its bands fitted to these windows, and some kept for the gates.

        The bands are then made so many times `wider`. With `note`, a warning names any bands that
        the windows were too few for.
        """
        if not len(windows):
            return self  # Its quantiles stay as they were pretrained.
        model = self.as_learned() if self.config.quantiles else self
        with without_tf32():
            predictor = model.predictor(device)
            intervals, calibration = calibrate(predictor, windows, self.config, self.scaler, wider)
        if note:
            bands = Bands(self.config, self.schema, self.scaler.std, intervals)
            note_uncalibrated(bands, calibration)
        kept = keep_for_parity(windows)
        return replace(self, intervals=intervals, calibration=calibration, validation=kept)

    def predictor(self, device: torch.device | str = "cpu") -> Predictor:
        """Return a fresh copy of the model on `device`, as a predictor of raw arrays."""
        model = self.raw_module(self.module().to(device))
        return TensorPredictor(self.config.lookback, model.forecast)

    def as_learned(self) -> "Checkpoint":
        """Return the model without its clip and its calibration, as a student must learn it."""
        config = replace_fields(
            self.config, non_negative=False, clipped_channels=(), consistent_sums=False
        )
        return replace(self, config=config, calibration=None)

    def without_history(self) -> "Checkpoint":
        """Return the model with no record of its epochs."""
        return replace(self, epochs=[], kept_epoch=0, validation_loss=None, resume=None)

    def at_threshold(self, threshold: float | None) -> "Checkpoint":
        """Return the model with another threshold for its channel mask, if one is given."""
        if threshold is None:
            return self
        check_number("the threshold", threshold)
        if not 0 < threshold < MAX_THRESHOLD:
            raise ConfigError(
                f"the threshold lies strictly between 0 and {MAX_THRESHOLD}, got {threshold}"
            )
        config = replace_fields(self.config, threshold=float(threshold))
        return replace(self, config=config, reasons=self.reasons | {"threshold": "given at export"})

    @public
    def save(self, path: PathLike) -> None:
        """Write the checkpoint, whole or not at all.

        A model of other channels that was at `path` stays beside it, as `NAME.previous.pt`.

        Raises:
            OutputError: The file cannot be written.
        """
        write_model(path, self.to_bytes(), self.permissions)

    def to_bytes(self) -> bytes:
        """Return the checkpoint's file."""
        header = _Header(
            model=self.config,
            training=self.training,
            schema=self.schema,
            intervals=self.intervals,
            epochs=self.epochs,
            origin=self.origin,
            calibration=self.calibration,
            kept_epoch=self.kept_epoch,
            validation_loss=self.validation_loss,
            reasons=self.reasons,
        )
        content = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "written_by": __version__,
            "header": msgspec.json.encode(header).decode(),
            "weights": self.weights,
            "scaler": torch.from_numpy(np.stack([self.scaler.mean, self.scaler.std])),
            "resume": self.resume,
            "began_with": self.began_with.stored() if self.began_with else None,
        }
        if self.validation is not None:
            content |= packed(self.validation)
        buffer = io.BytesIO()
        torch.save(content, buffer)
        return buffer.getvalue()

    @classmethod
    @public
    def load(cls, source: Any, name: str = "the checkpoint") -> "Checkpoint":
        """Read a path, bytes that messages will call `name`, a `Checkpoint` or a `Forecaster`.

        No code in the file is ever run.

        Raises:
            ConfigError: `source` is none of those.
            ModelFileError: The file is absent, damaged, of another kind or of a newer format.
        """
        if isinstance(source, cls):
            return source
        if hasattr(source, "_file"):  # It is a Forecaster, whose class lies in a higher layer.
            loaded: Checkpoint = source._file.checkpoint()
            return loaded
        if isinstance(source, str | os.PathLike):
            name = str(source)
        elif not isinstance(source, bytes):
            kind = type(source).__name__
            raise ConfigError(f"a model is a path, bytes, a Checkpoint or a Forecaster, got {kind}")
        content = load_tensors(source, name)
        if not is_ours(content):
            raise ModelFileError(
                f"{name} was not written by duet-export. If it holds weights from the DUET "
                "authors' code, read it with duet_core.import_checkpoint"
            )
        try:
            return replace(cls._from_content(content, name), permissions=permissions(source))
        except (KeyError, TypeError, ValueError, AttributeError, msgspec.MsgspecError) as error:
            raise ModelFileError(f"{name} is damaged: {error}") from error

    @classmethod
    def _from_content(cls, content: dict[str, Any], name: str) -> "Checkpoint":
        stored = upgraded(msgspec.json.decode(content["header"]), content["format_version"], name)
        header = msgspec.convert(stored, _Header)
        config = header.model
        check_weights(content["weights"], config)
        mean, std = content["scaler"].numpy()
        if not len(mean) == len(header.schema.channels) == config.channels:
            raise ValueError("its scaler, names and sizes disagree on the number of channels")
        if cardinalities(header.schema.known) != config.cardinalities:
            raise ValueError("its known values and its sizes disagree")
        if header.calibration is not None and not header.calibration.fits(config):
            raise ValueError("its calibration and its sizes disagree")
        start = began_with(content)
        return cls(
            config=config,
            training=header.training,
            weights=content["weights"],
            scaler=Scaler(mean, std).with_known(header.schema.known),
            schema=header.schema,
            reasons=header.reasons,
            origin=header.origin,
            intervals=header.intervals,
            calibration=header.calibration,
            epochs=header.epochs,
            kept_epoch=header.kept_epoch,
            validation_loss=header.validation_loss,
            resume=content["resume"],
            began_with=RunStart.from_stored(start) if start else None,
            validation=unpacked(content, config),
        )


def longest_lookback(models: Sequence[Checkpoint]) -> Checkpoint:
    """Return the first of the models that read the most history."""
    return max(models, key=lambda model: model.config.lookback)


def random_model(config: ModelConfig, seed: int = 0, reference: bool = False) -> Duet:
    """Return a model with random weights, and leave the caller's generator as it was."""
    with seeded(seed):
        return Duet(config, reference)


def check_weights(weights: StateDict, config: ModelConfig) -> None:
    """Refuse weights that do not fit the config, or are not finite."""
    # This comes before any model is built, so that absurd sizes in a small file allocate nothing.
    count = sum(weight.numel() for weight in weights.values())
    if count < config.parameters:
        raise ModelFileError(
            f"the settings need {config.parameters:,} weights, and the file has {count:,}"
        )
    expected = {name: weight.shape for name, weight in random_model(config).state_dict().items()}
    found = {name: weight.shape for name, weight in weights.items()}
    if wrong := [name for name in expected | found if expected.get(name) != found.get(name)]:
        raise ModelFileError(f"these weights are absent, extra or misshapen: {listing(wrong)}")
    if wrong := [name for name, weight in weights.items() if not weight.isfinite().all()]:
        raise ModelFileError(f"these weights are not finite: {listing(wrong)}")
