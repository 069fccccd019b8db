"""Forecasts of whole sets of windows, by one model or a weighted mean of several."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from duet_core.data.arrays import Float32
from duet_core.data.windows import Windows
from duet_core.model import eager
from duet_core.scoring.baselines import naive
from duet_core.training.checkpoint import Checkpoint


def forecasts(checkpoint: Checkpoint, windows: Windows, device: torch.device) -> Float32:
    """Raw `[windows, horizon, channels]`. The windows may be longer than the model reads."""
    model, own = checkpoint.module().to(device), windows.with_lookback(checkpoint.config.lookback)
    parts = [eager.forecast(model, checkpoint.scaler, batch.inputs()) for batch in own.batches()]
    return np.concatenate(parts, dtype=np.float32)


@dataclass(frozen=True)
class Blend:
    """The models' mean, moved towards the last value by `naive_share`."""

    models: Sequence[Checkpoint]
    naive_share: float = 0.0

    @property
    def longest(self) -> Checkpoint:
        """The first of those with the longest lookback."""
        return max(self.models, key=lambda model: model.config.lookback)

    @property
    def model_share(self) -> float:
        return (1 - self.naive_share) / len(self.models)

    def forecasts(self, windows: Windows, device: torch.device) -> Float32:
        total = self.naive_share * naive(windows, 1).astype(np.float32)
        for model in self.models:
            total += self.model_share * forecasts(model, windows, device)
        return total
