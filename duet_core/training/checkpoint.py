"""The checkpoint file: one trained model with everything needed to use it."""

import io
import pickle
import re
import warnings
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from msgspec.structs import replace as replace_fields
from torch import Tensor

from duet_core.config import ModelConfig, TrainConfig, with_threshold
from duet_core.data.features import cardinalities
from duet_core.data.intervals import Intervals
from duet_core.data.provenance import Provenance
from duet_core.data.quantiles import QuantileCalibration
from duet_core.data.scaler import Scaler
from duet_core.data.schema import Schema
from duet_core.data.windows import Windows
from duet_core.errors import ModelFileError, listing
from duet_core.files import PathLike, write_whole
from duet_core.model.constants import DISTANCE_FLOOR
from duet_core.model.duet import Duet
from duet_core.model.eager import RawDuet
from duet_core.scoring.predictor import Predictor, TensorPredictor
from duet_core.version import __version__

FORMAT = "duet-export checkpoint"
FORMAT_VERSIONS = (1, 2, 3)
_KEPT_WINDOWS = 4096
_KEPT_ENTITIES = 1024
_KEPT_VALUES = 2**22


class Epoch(msgspec.Struct, frozen=True):
    """The losses of one finished epoch."""

    train_loss: float
    validation_loss: float


class _Header(msgspec.Struct, kw_only=True):
    """The part of a checkpoint that is stored as JSON."""

    model: ModelConfig
    training: TrainConfig
    schema: Schema
    intervals: Intervals | None
    epochs: list[Epoch]
    origin: Provenance | None = None
    calibration: QuantileCalibration | None = None


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A trained model. `load` and `save` are public; the fields are not."""

    config: ModelConfig
    training: TrainConfig
    weights: dict[str, Tensor] = field(repr=False)
    scaler: Scaler = field(repr=False)
    schema: Schema
    validation: Windows | None = field(default=None, repr=False)
    intervals: Intervals | None = field(default=None, repr=False)
    calibration: QuantileCalibration | None = field(default=None, repr=False)
    epochs: list[Epoch] = field(default_factory=list, repr=False)
    resume: dict[str, Any] | None = field(default=None, repr=False)
    origin: Provenance | None = field(default=None, repr=False)
    # What a refit needs after the run has ended: a checksum of its rows, and --init's weights.
    began_with: dict[str, Any] | None = field(default=None, repr=False)
    distance_floor: float = DISTANCE_FLOOR  # not saved; 0 is the rule of files that record none

    def module(self, literal: bool = False) -> Duet:
        """A fresh copy of the model on the CPU, in evaluation mode."""
        model = _skeleton(self.config, literal)
        model.load_state_dict({k: v.clone() for k, v in self.weights.items()}, assign=True)
        model.mask.floor = self.distance_floor
        return model.eval()

    def raw_module(self, module: Duet | None = None) -> RawDuet:
        """Return the model between raw units. `module` is its model in another form or place."""
        return RawDuet(module or self.module(), self.scaler, self.calibration)

    def predictor(self, device: torch.device | str = "cpu") -> Predictor:
        """Return a fresh copy of the model on `device`, as a predictor of raw arrays."""
        model = self.raw_module(self.module().to(device))
        return TensorPredictor(self.config.lookback, model.forecast)

    def as_learned(self) -> "Checkpoint":
        """Return the model without its clip and its calibration, as a student must learn it."""
        return replace(
            self, config=replace_fields(self.config, non_negative=False), calibration=None
        )

    @property
    def kept_epoch(self) -> int:
        """The epoch that the weights are from: the last to tie with the best. 0 if it ran none."""
        kept, lowest = 0, np.inf
        for number, epoch in enumerate(self.epochs, 1):
            lowest = min(lowest, epoch.validation_loss)
            if epoch.validation_loss <= lowest * (1 + self.training.tie_tolerance):
                kept = number
        return kept

    @property
    def validation_loss(self) -> float | None:
        """The validation loss of the kept epoch, if any epoch ran."""
        return self.epochs[self.kept_epoch - 1].validation_loss if self.epochs else None

    def at_threshold(self, threshold: float | None) -> "Checkpoint":
        """Return the model with another threshold for its mask, if one is given."""
        if threshold is None:
            return self
        return replace(self, config=with_threshold(self.config, threshold))

    def save(self, path: PathLike) -> None:
        """Write the checkpoint, whole or not at all."""
        header = _Header(
            model=self.config,
            training=self.training,
            schema=self.schema,
            intervals=self.intervals,
            epochs=self.epochs,
            origin=self.origin,
            calibration=self.calibration,
        )
        needs_2 = self.config.needs_format_2 or self.schema.needs_format_2
        needs_3 = self.config.has_new_arithmetic or self.schema.holidays
        content = {
            "format": FORMAT,
            "format_version": 3 if needs_3 else 2 if needs_2 else 1,
            "written_by": __version__,
            "header": msgspec.json.encode(header).decode(),
            "weights": self.weights,
            "scaler": torch.from_numpy(np.stack([self.scaler.mean, self.scaler.std])),
            "resume": self.resume,
            "began_with": self.began_with,
        }
        if self.validation is not None:
            content |= _pack(self.validation)
        buffer = io.BytesIO()
        torch.save(content, buffer)
        write_whole(path, buffer.getbuffer())

    @classmethod
    def load(cls, source: PathLike | bytes, name: str = "the checkpoint") -> "Checkpoint":
        """Read a path, or bytes that messages will call `name`."""
        name = name if isinstance(source, bytes) else str(source)
        content = load_tensors(source, name)
        if not is_ours(content):
            raise ModelFileError(
                f"{name} was not written by duet-export. If it holds weights from the DUET "
                "authors' code, import it: duet-export onnx FILE --config CONFIG.json"
            )
        if (version := content.get("format_version")) not in FORMAT_VERSIONS:
            raise ModelFileError(
                f"{name} has checkpoint format {version}, and this release reads up to "
                f"format {FORMAT_VERSIONS[-1]}. Upgrade duet-export"
            )
        try:
            return cls._from_content(content)
        except (KeyError, TypeError, ValueError, AttributeError, msgspec.MsgspecError) as error:
            raise ModelFileError(f"{name} is damaged: {error}") from error

    @classmethod
    def _from_content(cls, content: dict[str, Any]) -> "Checkpoint":
        header = msgspec.json.decode(content["header"], type=_Header)
        config = header.model
        check_weights(content["weights"], config)
        mean, std = content["scaler"].numpy()
        if not len(mean) == len(header.schema.channels) == config.channels:
            raise ValueError("its scaler, names and sizes disagree on the number of channels")
        if cardinalities(header.schema.known) != config.known_levels:
            raise ValueError("its known values and its sizes disagree")
        if header.calibration is not None and not header.calibration.fits(config):
            raise ValueError("its calibration and its sizes disagree")
        return cls(
            config=config,
            training=header.training,
            weights=content["weights"],
            scaler=Scaler(mean, std).with_known(header.schema.known),
            schema=header.schema,
            validation=_unpack(content, config) if "validation_rows" in content else None,
            intervals=header.intervals,
            epochs=header.epochs,
            origin=header.origin,
            calibration=header.calibration,
            resume=content["resume"],
            began_with=content.get("began_with"),
        )


def longest_lookback(models: Sequence[Checkpoint]) -> Checkpoint:
    """Return the first of the models that read the most history."""
    return max(models, key=lambda model: model.config.lookback)


def _pack(windows: Windows) -> dict[str, Any]:
    content: dict[str, Any] = {
        "validation_rows": torch.tensor(windows.values, dtype=torch.float32),
        "validation_starts": torch.tensor(windows.starts),
    }
    if windows.known is not None:
        content["validation_known"] = torch.tensor(windows.known)
    if windows.observed is not None:
        content["validation_observed"] = torch.tensor(windows.observed)
    if windows.places is not None:
        places = windows.places[np.arange(len(windows.values))]
        content["validation_places"] = msgspec.json.encode(places.tolist()).decode()
    return content


def _unpack(content: dict[str, Any], config: ModelConfig) -> Windows:
    rows, starts = content["validation_rows"].numpy(), content["validation_starts"].numpy()
    windows = Windows(rows, starts, config.lookback, config.horizon)
    if "validation_known" in content:
        windows = replace(windows, known=content["validation_known"].numpy())
    if "validation_observed" in content:
        windows = replace(windows, observed=content["validation_observed"].numpy())
    if "validation_places" in content:
        places = msgspec.json.decode(content["validation_places"], type=list[str])
        windows = replace(windows, places=np.array(places, object))
    return windows


def _skeleton(config: ModelConfig, literal: bool = False) -> Duet:
    with torch.random.fork_rng([]):
        return Duet(config, literal)


def check_weights(weights: dict[str, Tensor], config: ModelConfig) -> None:
    """Refuse weights that do not fit the config, or are not finite."""
    # Before building anything, so that absurd sizes in a small file allocate nothing.
    if (count := sum(tensor.numel() for tensor in weights.values())) < config.parameters:
        raise ModelFileError(
            f"the settings need {config.parameters:,} weights, and the file has {count:,}"
        )
    expected = {key: value.shape for key, value in _skeleton(config).state_dict().items()}
    found = {key: value.shape for key, value in weights.items()}
    if wrong := [key for key in expected | found if expected.get(key) != found.get(key)]:
        raise ModelFileError(f"these weights are absent, extra or misshapen: {listing(wrong)}")
    if wrong := [key for key, value in weights.items() if not value.isfinite().all()]:
        raise ModelFileError(f"these weights are not finite: {listing(wrong)}")


def is_ours(content: object) -> bool:
    """Tell whether a PyTorch file's content is one of our checkpoints."""
    return isinstance(content, dict) and content.get("format") == FORMAT


def load_tensors(source: PathLike | bytes, name: str) -> Any:
    """Unpickle a PyTorch file onto the CPU without running any code from it."""
    try:
        content = source if isinstance(source, bytes) else Path(source).read_bytes()
    except OSError as error:
        raise ModelFileError(f"cannot read {name}: {error.strerror}") from error
    try:
        # torch.load ignores the archive's checksums, and would take altered weights.
        if content.startswith(b"PK") and (bad := zipfile.ZipFile(io.BytesIO(content)).testzip()):
            raise ValueError(f"wrong checksum for {bad}")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # advice on pickle protocols
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise nearly anything
        needed = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and needed:
            raise ModelFileError(
                f"{name} is a pickle that needs code to load ({needed[1]}), which is never run "
                "here. Where that code is trusted, save the weights alone: "
                "torch.save(model.state_dict(), 'weights.pt')"
            ) from error
        raise ModelFileError(
            f"{name} is truncated, damaged or not a PyTorch file ({type(error).__name__})"
        ) from error


def keep_for_parity(windows: Windows) -> Windows:
    """A bounded stretch of the validation windows, to travel in the checkpoint."""
    budget = _KEPT_VALUES // windows.columns
    length, windows = windows.lookback + windows.horizon, replace(windows, padding=None)
    if windows.entity is not None:
        return _across_entities(windows, budget).interleaved().compact()
    latest = windows[-_KEPT_WINDOWS:]
    # Going back from the newest window, each adds the rows that the next one does not cover.
    rows_added = np.diff(latest.starts, append=latest.starts[-1] + length).clip(max=length)
    rows_so_far = rows_added[::-1].cumsum()
    count = max(int(np.count_nonzero(rows_so_far <= budget)), 1)
    return latest[-count:].compact()


def _across_entities(windows: Windows, most_rows: int) -> Windows:
    """Return the latest windows of each entity or, if there are too many, of some of every size."""
    entity, length = windows.entities(), windows.lookback + windows.horizon
    lasts = np.flatnonzero(np.diff(entity, append=-1))
    sizes = [np.abs(batch.past()).mean((1, 2)) for batch in windows[lasts].batches()]
    count = int(np.clip(most_rows // (2 * length), 1, min(len(lasts), _KEPT_ENTITIES)))
    ranks = np.linspace(0, len(lasts) - 1, count).round().astype(int)
    chosen = np.sort(lasts[np.concatenate(sizes).argsort()[ranks]])
    each = max(min(_KEPT_WINDOWS // count, most_rows // count - length + 1), 1)
    which = chosen[:, None] - np.arange(each)[::-1]
    return windows[which[(which >= 0) & (entity[which.clip(0)] == entity[chosen, None])]]
