"""A teacher's forecasts, as something that a model can train on."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from duet_core.data.forecast import Forecast
from duet_core.data.windows import Windows
from duet_core.training.batches import Batch, Batches, scaled
from duet_core.training.checkpoint import Checkpoint


@dataclass(frozen=True)
class SoftTargets:
    """Raw windows, at least as long as a student reads, and a teacher's forecast of them."""

    windows: Windows
    forecast: Forecast
    weight: float = 1.0  # their share of the loss; the table's own outcomes have the rest


class SoftTargetBatches(Batches):
    """Batches whose outcomes are the teacher's forecasts, stacked as `Forecast.stacked` does."""

    def __init__(
        self, soft_targets: SoftTargets, student: Checkpoint, device: torch.device
    ) -> None:
        windows = soft_targets.windows.with_lookback(student.config.lookback).laid_out()
        targets = student.scaler.scale(soft_targets.forecast.stacked()).astype(np.float32)
        super().__init__(scaled(windows, student.scaler), device, targets.nbytes)
        self.weight = soft_targets.weight
        self._targets = torch.from_numpy(targets).to(self.home)

    def gather(self, which: Tensor) -> Batch:
        """Return the soft targets with these numbers."""
        batch = super().gather(which)
        targets = self._targets.index_select(0, which)
        return batch._replace(outcomes=targets.to(batch.outcomes.device))

    def draw(self, count: int) -> Batch:
        """Return so many soft targets at random."""
        return self.gather(torch.randint(len(self.windows), (count,)).to(self.home))
