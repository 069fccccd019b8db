"""Batches of scaled windows, gathered where the model runs."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from duet_core.data.arrays import HISTORY, KNOWN, Float32, Integers
from duet_core.data.schema import Scaler
from duet_core.data.windows import FEWEST_ROWS, Windows, pad_start
from duet_core.logs import log
from duet_core.training.checkpoint import Checkpoint

_SHARE_OF_FREE_MEMORY = 0.25


def scaled(windows: Windows, scaler: Scaler) -> Windows:
    """Return the windows in scaled units, rounded to float32 first as a forecast's input is."""
    own = replace(windows, places=None).compact()
    with np.errstate(over="ignore"):
        values = scaler.scale(own.values.astype(np.float32)).astype(np.float32, order="C")
    if scaler.known is None or own.known is None:
        return replace(own, values=values)
    return replace(own, values=values, known=scaler.known.scale(own.known).astype(np.float32))


class Batch(NamedTuple):
    """What one step learns from."""

    inputs: dict[str, Tensor]
    outcomes: Tensor  # NaN at filled cells
    sizes: Tensor  # the spread of each window's entity, [batch, 1, channels]


class Batches:
    """Keeps the table on `device` if it fits, so that a step copies nothing from the host."""

    cropped = 0.15  # the share of padded histories that are cut short

    def __init__(self, windows: Windows, device: torch.device, more_bytes: int = 0) -> None:
        """`more_bytes` is what a subclass will keep beside the table."""
        self.windows, self._device = windows, device
        self.home = device if _fits(windows, device, more_bytes) else torch.device("cpu")
        self._values = self._outcomes = torch.from_numpy(windows.values).to(self.home)
        if windows.observed is not None:
            filled = torch.from_numpy(~windows.observed).to(self.home)
            self._outcomes = self._values.masked_fill(filled, torch.nan)
        self._known = None
        if windows.known is not None:
            self._known = torch.from_numpy(windows.known).to(self.home)
        self._starts = torch.from_numpy(windows.starts).to(self.home)
        self._entities = torch.from_numpy(windows.entities()).to(self.home)
        self._sizes = torch.from_numpy(windows.entity_sizes()[:, None]).float().to(self.home)

    def split(self, order: Integers, size: int) -> tuple[Tensor, ...]:
        """These window numbers, as the arguments of `gather`."""
        return torch.split(torch.from_numpy(np.asarray(order)).to(self.home), size)

    def gather(self, which: Tensor) -> Batch:
        lookback, horizon = self.windows.lookback, self.windows.horizon
        starts = self._starts.index_select(0, which)
        if self.windows.padding is None:
            inputs = {HISTORY: self._stretches(self._values, starts, lookback)}
        else:
            inputs = {HISTORY: self._padded(which)}
        if self._known is not None:
            rows = self._known.unfold(0, lookback + horizon, 1).mT
            inputs[KNOWN] = rows[starts].contiguous().to(self._device)
        sizes = self._sizes[self._entities.index_select(0, which)].to(self._device)
        return Batch(inputs, self._stretches(self._outcomes, starts + lookback, horizon), sizes)

    def _padded(self, which: Tensor) -> Tensor:
        """Pad histories on the host. Some are cut short first, as a young entity's are."""
        own = self.windows[which.cpu().numpy()]
        # Drawn by PyTorch, which each epoch seeds, so that a resumed run draws the same.
        real, (chance, share) = own.real_rows(), torch.rand(2, len(own)).numpy()
        shorter = np.minimum(FEWEST_ROWS * (real / FEWEST_ROWS) ** share, real).astype(np.int64)
        history = pad_start(own.past(), np.where(chance < self.cropped, shorter, real), own.season)
        return torch.tensor(history, device=self._device)

    def _stretches(self, rows: Tensor, starts: Tensor, length: int) -> Tensor:
        """`[batch, length, columns]`, laid out with time last, as the model works on it."""
        return rows.unfold(0, length, 1)[starts].contiguous().to(self._device).mT


def _fits(windows: Windows, device: torch.device, more_bytes: int) -> bool:
    if device.type != "cuda":
        return True
    size = 2 * windows.values.nbytes + (0 if windows.known is None else windows.known.nbytes)
    fits = size + more_bytes <= _SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0]
    if not fits:
        log.info("the table is too large to keep on the GPU, so each batch is copied to it")
    return bool(fits)


@dataclass(frozen=True)
class SoftTargets:
    """Raw windows, at least as long as a student reads, and a teacher's forecast of them."""

    windows: Windows
    targets: Float32  # stacked, as by `Forecast.stacked`
    weight: float = 1.0  # their share of the loss; the table's own outcomes have the rest


class SoftTargetBatches(Batches):
    """Batches whose outcomes are a teacher's forecasts."""

    cropped = 0.0

    def __init__(
        self, soft_targets: SoftTargets, student: Checkpoint, device: torch.device
    ) -> None:
        windows = soft_targets.windows.with_lookback(student.config.lookback)
        targets = student.scaler.scale(soft_targets.targets).astype(np.float32)
        in_scale = scaled(replace(windows, observed=None), student.scaler)
        super().__init__(in_scale, device, targets.nbytes)
        self.weight = soft_targets.weight
        self._targets = torch.from_numpy(targets).to(self.home)

    def gather(self, which: Tensor) -> Batch:
        batch = super().gather(which)
        targets = self._targets.index_select(0, which)
        return batch._replace(outcomes=targets.to(batch.outcomes.device))

    def draw(self, count: int) -> Batch:
        return self.gather(torch.randint(len(self.windows), (count,), device=self.home))
