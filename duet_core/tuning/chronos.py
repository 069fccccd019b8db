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

_CONFIG, _WEIGHTS = "config.json", "model.safetensors"
_ARCHITECTURE = "Chronos2Model"


@dataclass(frozen=True)
class Chronos:
    """A loaded Chronos-2. It reads all channels jointly, and the table's own known columns."""

    pipeline: Any
    name: str
    revision: str
    lookback: int = 512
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
        inputs = [{"target": window.T.astype(np.float32)} for window in history]
        for window, values in zip(inputs, () if known is None else known, strict=False):
            window |= self._covariates(values, *history.shape[1:])
        quantile_levels = sorted({0.5, *quantiles})
        made, _ = self.pipeline.predict_quantiles(inputs, horizon, quantile_levels)
        by_quantile = np.sort(torch.stack(made).float().cpu().numpy()).transpose(3, 0, 2, 1)
        found = dict(zip(quantile_levels, by_quantile, strict=True))
        return Forecast(found[0.5], {share: found[share] for share in quantiles})

    def _covariates(self, values: Floats, lookback: int, channels: int) -> dict[str, Any]:
        # It finds cycles in the history, so of the calendar it needs only the holidays.
        past, future = {}, {}
        for index, (feature, column) in enumerate(zip(self.features, values.T, strict=True)):
            if feature.kind == "calendar" and feature.name not in HOLIDAY_NAMES:
                continue
            # With several channels, it would number the categories by the whole batch's histories.
            column = column.astype(str) if feature.categories and channels == 1 else column
            past[str(index)], future[str(index)] = column[:lookback], column[lookback:]
            if (column[:lookback] == column[0]).all():  # it would divide a change by no spread
                future[str(index)] = np.full_like(column[lookback:], column[0])
        return {"past_covariates": past, "future_covariates": future}


def load_chronos(source: PathLike, device: torch.device) -> Chronos:
    """Load a model from a folder or from the Hugging Face Hub: its safetensors, and no code."""
    with require_extras():
        from chronos import Chronos2Pipeline

    is_local = Path(source).is_dir()
    folder = Path(source) if is_local else _download(str(source))
    if absent := [name for name in (_CONFIG, _WEIGHTS) if not (folder / name).is_file()]:
        raise ConfigError(f"--teacher: {source} has no {absent[0]}; only safetensors are loaded")
    try:
        if json.loads((folder / _CONFIG).read_bytes()).get("architectures") != [_ARCHITECTURE]:
            raise ValueError("it is not a Chronos-2 model, such as amazon/chronos-2")
        if (folder / "adapter_config.json").exists():
            raise ValueError("it has an adapter, which would load another model; merge that first")
        pipeline = Chronos2Pipeline.from_pretrained(
            folder, use_safetensors=True, trust_remote_code=False
        )
    except Exception as error:  # its libraries' exceptions share no other base
        raise ConfigError(f"--teacher: cannot load {source}: {error}") from error
    pipeline.model.to(device)
    if not is_local:
        return Chronos(pipeline, str(source), folder.name)  # which the Hub names after the commit
    with (folder / _WEIGHTS).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return Chronos(pipeline, folder.resolve().name, digest)


def _download(name: str) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=[_CONFIG, _WEIGHTS]))
    except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
        raise ConfigError(
            f"--teacher: {name!r} is neither a folder nor a public model on the Hugging Face Hub, "
            "such as amazon/chronos-2"
        ) from error
    except Exception as error:  # whichever HTTP library it uses
        raise BackendError(
            f"--teacher: cannot download {name!r} ({type(error).__name__}). Check the name and the "
            "network, or copy the model here and name its folder"
        ) from error
