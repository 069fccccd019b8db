"""Chronos-2, a pretrained forecaster, as a `Predictor`."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from duet_core.data.arrays import Booleans, Floats, Forecast
from duet_core.data.calendar import HOLIDAY_NAMES
from duet_core.data.known import Feature
from duet_core.data.windows import FEWEST_ROWS
from duet_core.errors import BackendError, ConfigError
from duet_core.extras import require_extras
from duet_core.files import PathLike
from duet_core.messages import option

# These two files are all that is read of a model. Neither can hold code.
_CONFIG_FILE = "config.json"
_WEIGHTS_FILE = "model.safetensors"

_ARCHITECTURE = "Chronos2Model"


@dataclass(frozen=True)
class Chronos:
    """A loaded Chronos-2. It reads all channels jointly, and the table's known columns."""

    pipeline: Any
    name: str
    revision: str
    lookback: int = 512  # It could read more, but its time grows with the rows.
    features: Sequence[Feature] = ()

    def forecast(
        self,
        history: Floats,
        horizon: int,
        *,
        known: Floats | None = None,
        observed: Booleans | None = None,
        quantiles: Sequence[float] = (),
        **_: object,
    ) -> Forecast:
        """Forecast with the median as the point. Filled and padded cells go in as missing."""
        if observed is not None:
            # With no value to go by it would forecast zero, so such a channel keeps its filling.
            is_unobserved = observed.sum(1, keepdims=True) < FEWEST_ROWS
            history = np.where(observed | is_unobserved, history, np.nan)
        _batch, lookback, channels = history.shape
        inputs: list[dict[str, Any]] = []
        for number, window in enumerate(history):
            inputs.append({"target": window.T.astype(np.float32)})
            if known is not None:
                inputs[-1] |= self._covariates(known[number], lookback, channels)

        quantile_levels = sorted({0.5, *quantiles})
        by_window, _means = self.pipeline.predict_quantiles(inputs, horizon, quantile_levels)
        # This is `[batch, channels, horizon, quantiles]`. Its quantiles may cross until sorted.
        stacked = np.sort(torch.stack(by_window).float().cpu().numpy())
        by_level = dict(zip(quantile_levels, stacked.transpose(3, 0, 2, 1), strict=True))
        return Forecast(by_level[0.5], {level: by_level[level] for level in quantiles})

    def _covariates(self, known: Floats, lookback: int, channels: int) -> dict[str, Any]:
        """Return one window's known values, `[rows, features]`, as Chronos-2 takes them."""
        past = {}
        future = {}
        for index, (feature, column) in enumerate(zip(self.features, known.T, strict=True)):
            # It finds cycles in the history, so of the calendar it needs only the holidays.
            if feature.kind == "calendar" and feature.name not in HOLIDAY_NAMES:
                continue
            # With several channels, it would number the categories by the whole batch's histories.
            if feature.categories and channels == 1:
                column = column.astype(str)
            key = str(index)
            past[key] = column[:lookback]
            future[key] = column[lookback:]
            if (past[key] == column[0]).all():
                # It would divide any change by the past's spread, which is zero.
                future[key] = np.full_like(future[key], column[0])
        return {"past_covariates": past, "future_covariates": future}


def load_chronos(source: PathLike, device: torch.device) -> Chronos:
    """Load a model from a folder or from the Hugging Face Hub: its safetensors, and no code."""
    with require_extras():
        from chronos import Chronos2Pipeline

    is_local = Path(source).is_dir()
    folder = Path(source) if is_local else _download(str(source))
    for name in (_CONFIG_FILE, _WEIGHTS_FILE):
        if not (folder / name).is_file():
            raise ConfigError(f"the teacher {source} has no {name}; only safetensors are loaded")
    try:
        _check_is_chronos(folder)
        pipeline = Chronos2Pipeline.from_pretrained(
            folder, use_safetensors=True, trust_remote_code=False
        )
    except Exception as error:  # Its libraries' exceptions share no other base.
        raise ConfigError(f"cannot load the teacher {source}: {error}") from error
    pipeline.model.to(device)
    if not is_local:
        return Chronos(pipeline, str(source), revision=folder.name)  # That is the commit's hash.
    with (folder / _WEIGHTS_FILE).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return Chronos(pipeline, folder.resolve().name, revision=digest)


def _check_is_chronos(folder: Path) -> None:
    config = json.loads((folder / _CONFIG_FILE).read_bytes())
    if config.get("architectures") != [_ARCHITECTURE]:
        raise ValueError("it is not a Chronos-2 model, such as amazon/chronos-2")
    if (folder / "adapter_config.json").exists():
        raise ValueError("it has an adapter, which would load another model; merge that first")


def _download(name: str) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=[_CONFIG_FILE, _WEIGHTS_FILE]))
    except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
        raise ConfigError(
            f"{option('teacher', name)} is neither a folder nor a public model on the Hugging Face "
            "Hub, such as amazon/chronos-2"
        ) from error
    except Exception as error:  # These differ with the HTTP library that it uses.
        raise BackendError(
            f"cannot download the teacher {name!r} ({type(error).__name__}). Check the name and "
            "the network, or copy the model here and name its folder"
        ) from error
