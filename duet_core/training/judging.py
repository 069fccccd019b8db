"""Scoring forecasts of one set of validation windows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from duet_core.data.arrays import Floats
from duet_core.data.windows import Windows
from duet_core.errors import DataError
from duet_core.training.trainer import TASK_LOSSES

_MOST_VALUES = 2**23  # of one model's forecasts
_MOST_WINDOWS = 16_384  # so that judging a large panel takes seconds


@dataclass(frozen=True)
class Judge:
    """In units of `std`, on the watched `channels`, and never on a filled cell."""

    windows: Windows
    std: Floats
    channels: list[int]

    @classmethod
    def of(cls, windows: Windows, std: Floats, channels: list[int]) -> "Judge":
        fitting = max(_MOST_VALUES // (windows.horizon * len(std)), 1)
        return cls(windows.drawn(min(fitting, _MOST_WINDOWS)), std, channels)

    @cached_property
    def _outcomes(self) -> Floats:
        outcomes = self.windows.outcomes()[..., self.channels]
        if np.isnan(outcomes).all():
            raise DataError("every value of the validation part is a filled gap")
        return outcomes

    def loss(self, forecast: Floats, kind: str) -> float:
        errors = (forecast[..., self.channels] - self._outcomes) / self.std[self.channels]
        scored = torch.from_numpy(errors[~np.isnan(self._outcomes)])
        return float(TASK_LOSSES[kind](scored, torch.zeros_like(scored)))
