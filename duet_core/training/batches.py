"""Batches of scaled windows, gathered where the model runs."""

import logging

import numpy as np
import torch
from torch import Tensor

from duet_core.data.arrays import Integers
from duet_core.data.tensors import HISTORY, KNOWN
from duet_core.data.windows import Windows

log = logging.getLogger(__name__)

_SHARE_OF_FREE_MEMORY = 0.25


class Batches:
    """Keeps the table on `device` if it fits, so that a step copies nothing from the host."""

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

    def split(self, order: Integers, size: int) -> tuple[Tensor, ...]:
        """These window numbers, as the arguments of `gather`."""
        return torch.split(torch.from_numpy(np.asarray(order)).to(self.home), size)

    def gather(self, which: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The model's inputs, and the outcomes with NaN at filled cells."""
        lookback, horizon = self.windows.lookback, self.windows.horizon
        starts = self._starts.index_select(0, which)
        inputs = {HISTORY: self._stretches(self._values, starts, lookback)}
        if self._known is not None:
            rows = self._known.unfold(0, lookback + horizon, 1).mT
            inputs[KNOWN] = rows[starts].contiguous().to(self._device)
        return inputs, self._stretches(self._outcomes, starts + lookback, horizon)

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
