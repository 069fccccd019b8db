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

from duet_core.config import ModelConfig, TrainConfig
from duet_core.data.bands import Bands, Intervals, QuantileCalibration
from duet_core.data.known import cardinalities
from duet_core.data.schema import Origin, Scaler, Schema, Shares
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, ModelFileError
from duet_core.files import PathLike, permissions, write_whole
from duet_core.keywords import check_number
from duet_core.messages import listing
from duet_core.migrate import FORMAT_VERSION, began_with, upgraded
from duet_core.model.devices import without_tf32
from duet_core.model.duet import Duet
from duet_core.model.module import DuetModule
from duet_core.scoring.calibration import calibrate, note_uncalibrated
from duet_core.scoring.predictor import Predictor, TensorPredictor
from duet_core.table_options import TableOptions
from duet_core.version import __version__

FORMAT = "duet-export checkpoint"
_KEPT_WINDOWS = 4096
_KEPT_ENTITIES = 1024
_KEPT_VALUES = 2**22
_WINDOW_KEYS = {f"validation_{name}": name for name in ("starts", "known", "observed")}
_WINDOW_KEYS["validation_rows"] = "values"


class Epoch(msgspec.Struct, frozen=True):
    """The losses of one finished epoch."""

    train_loss: float
    validation_loss: float


class _Header(msgspec.Struct):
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


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A trained model. `load`, `save`, `to_module` and `from_module` are its public members."""

    config: ModelConfig
    training: TrainConfig
    weights: dict[str, Tensor] = field(repr=False)
    scaler: Scaler = field(repr=False)
    schema: Schema
    validation: Windows | None = field(default=None, repr=False)
    intervals: Intervals | None = field(default=None, repr=False)
    calibration: QuantileCalibration | None = field(default=None, repr=False)
    epochs: list[Epoch] = field(default_factory=list, repr=False)
    kept_epoch: int = 0  # that the weights are from, and whose loss is the next
    validation_loss: float | None = None
    resume: dict[str, Any] | None = field(default=None, repr=False)
    origin: Origin | None = field(default=None, repr=False)
    # What resuming and refitting need: a checksum of the run's rows, and --init's weights.
    began_with: dict[str, Any] | None = field(default=None, repr=False)
    permissions: int = field(default=0o666, repr=False)  # at most, as it holds rows of its table

    def module(self, reference: bool = False) -> Duet:
        """A fresh copy of the model on the CPU, in evaluation mode."""
        model = _skeleton(self.config, reference)
        model.load_state_dict({k: v.clone() for k, v in self.weights.items()}, assign=True)
        return model.eval()

    def raw_module(self, module: Duet | None = None) -> DuetModule:
        """Return the model between raw units. `module` is its model in another form or place."""
        return DuetModule(module or self.module(), self.scaler, self.calibration)

    def to_module(self) -> DuetModule:
        """Return the model as a PyTorch module from raw units to raw units, in eval mode.

        It can be traced with a dynamic batch, or trained in a loop of your own.
        """
        module = self.raw_module()
        module.make_traceable()
        module.source = replace(self, weights={}, validation=None, resume=None, began_with=None)
        return module

    @classmethod
    def from_module(
        cls,
        module: torch.nn.Module,
        *,
        data: Any,
        split: Shares | None = None,
        rows: int | None = None,
        table: TableOptions | None = None,
    ) -> "Checkpoint":
        """Return a checkpoint of what `to_module` gave, with the weights that it has now.

        Its bands are calibrated on the validation part of `data`, and it is recorded as having
        learned the training part. The split defaults to the model's own.
        """
        from duet_core.training.dataset import DataOptions, Dataset  # which needs pandas

        source = getattr(module, "source", None)
        if not isinstance(source, cls):
            kind = type(module).__name__
            raise ConfigError(
                f"from_module takes a module that to_module gave, untraced; got {kind}"
            )
        state = module.get_submodule("model").state_dict()
        weights = {name: one.to("cpu", torch.float32, copy=True) for name, one in state.items()}
        check_weights(weights, source.config)
        options = DataOptions(split=split, rows=rows, table=table)
        dataset = Dataset.read(data, options, source.schema, source.schema.split)
        _, validation = dataset.windows(source.config.lookback, source.config.horizon)
        trained = source.afresh(
            weights=weights, schema=dataset.schema, permissions=dataset.permissions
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

        With `note`, say what they were too few for.
        """
        if not len(windows):  # which leaves the pretrained quantiles as they are
            return self
        with without_tf32():
            predictor = (self.as_learned() if self.config.quantiles else self).predictor(device)
            both = calibrate(predictor, windows, self.config, self.scaler, wider)
        intervals, calibration = both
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
        config = replace_fields(self.config, non_negative=False, clipped_channels=())
        return replace(self, config=replace_fields(config, consistent_sums=False), calibration=None)

    def afresh(self, **changes: Any) -> "Checkpoint":
        """Return the model with these changes, and with no record of its epochs."""
        return replace(self, epochs=[], kept_epoch=0, validation_loss=None, resume=None, **changes)

    def at_threshold(self, threshold: float | None) -> "Checkpoint":
        if threshold is None:
            return self
        check_number("the threshold", threshold)
        if not 0 < threshold < 0.99:
            raise ConfigError(f"the threshold lies strictly between 0 and 0.99, got {threshold}")
        return replace(self, config=replace_fields(self.config, threshold=float(threshold)))

    def save(self, path: PathLike) -> None:
        """Write the checkpoint, whole or not at all."""
        write_whole(path, self.to_bytes(), self.permissions)

    def to_bytes(self) -> bytes:
        header = _Header(
            self.config, *(getattr(self, name) for name in _Header.__struct_fields__[1:])
        )
        content = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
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
        return buffer.getvalue()

    @classmethod
    def load(cls, source: Any, name: str = "the checkpoint") -> "Checkpoint":
        """Read a path, bytes that messages will call `name`, a `Checkpoint` or a `Forecaster`."""
        if isinstance(source, cls) or hasattr(source, "_file"):
            return source if isinstance(source, cls) else source._file.checkpoint()
        name = name if isinstance(source, bytes) else str(source)
        content = load_tensors(source, name)
        if not is_ours(content):
            raise ModelFileError(
                f"{name} was not written by duet-export. If it holds weights from the DUET "
                "authors' code, import it: duet-export onnx FILE --config CONFIG.json "
                "--save-checkpoint ckpt.pt"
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
        fields = msgspec.structs.asdict(header)
        return cls(
            config=fields.pop("model"),
            weights=content["weights"],
            scaler=Scaler(mean, std).with_known(header.schema.known),
            validation=_unpack(content, config) if "validation_rows" in content else None,
            resume=content["resume"],
            began_with=began_with(content),
            **fields,
        )


def longest_lookback(models: Sequence[Checkpoint]) -> Checkpoint:
    """Return the first of the models that read the most history."""
    return max(models, key=lambda model: model.config.lookback)


def _pack(windows: Windows) -> dict[str, Any]:
    arrays = {key: getattr(windows, name) for key, name in _WINDOW_KEYS.items()}
    arrays["validation_rows"] = windows.values.astype(np.float32)
    content: dict[str, Any] = {k: torch.tensor(v) for k, v in arrays.items() if v is not None}
    if windows.places is not None:
        places = windows.places[np.arange(len(windows.values))]
        content["validation_places"] = msgspec.json.encode(places.tolist()).decode()
    return content


def _unpack(content: dict[str, Any], config: ModelConfig) -> Windows:
    arrays = {name: content[key].numpy() for key, name in _WINDOW_KEYS.items() if key in content}
    if places := content.get("validation_places"):
        arrays["places"] = np.array(msgspec.json.decode(places, type=list[str]), object)
    return Windows(lookback=config.lookback, horizon=config.horizon, **arrays)


def _skeleton(config: ModelConfig, reference: bool = False) -> Duet:
    with torch.random.fork_rng([]):
        return Duet(config, reference)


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


def keep_for_parity(windows: Windows) -> Windows | None:
    """A bounded stretch of the validation windows, to travel in the checkpoint."""
    if not len(windows):
        return None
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
