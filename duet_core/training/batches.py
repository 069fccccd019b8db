"""Batches of windows in a model's units, which are gathered and padded on its device."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from duet_core.data.arrays import HISTORY, KNOWN, Float32, Floats, Integers
from duet_core.data.schema import Scaler
from duet_core.data.windows import FEWEST_ROWS, Windows
from duet_core.logs import log
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.units import spreads_for_training

# The table may take this share of a GPU's free memory. The model and its steps need the rest.
_SHARE_OF_FREE_MEMORY = 0.25

# This share of the histories is cut short, so that a model also learns to forecast young entities.
SHARE_CUT_SHORT = 0.15


def scaled(windows: Windows, scaler: Scaler) -> Windows:
    """Return the windows in a scaler's units, rounded to float32 first as a model's input is."""
    compact = replace(windows, places=None).compact()
    with np.errstate(over="ignore"):  # Training reports an infinite value, with its likely cause.
        values = scaler.scale(compact.values.astype(np.float32)).astype(np.float32, order="C")
    if scaler.known is None or compact.known is None:
        return replace(compact, values=values)
    known = scaler.known.scale(compact.known).astype(np.float32)
    return replace(compact, values=values, known=known)


class Batch(NamedTuple):
    """What one step learns from."""

    inputs: dict[str, Tensor]
    outcomes: Tensor  # It is `[batch, horizon, channels]`, and NaN where there is none to learn.
    entity_spreads: Tensor  # It is `[batch, 1, channels]`.


class Batches:
    """Keeps the table on `device` if it fits, so that a step copies nothing from the host."""

    def __init__(
        self,
        windows: Windows,
        device: torch.device,
        *,
        entity_spreads: Floats | None = None,
        share_cut_short: float = 0.0,
        takes_absent_rows: bool = False,
        more_bytes: int = 0,
    ) -> None:
        """Take windows in the model's units.

        A history is cut short by padding or, if the model `takes_absent_rows`, by NaN. `more_bytes`
        is what a subclass will keep beside the table.
        """
        self._takes_absent_rows = takes_absent_rows
        self.windows = windows
        self._device = device
        self._home = device if _fits(windows, device, more_bytes) else torch.device("cpu")
        self._share_cut_short = share_cut_short

        self._values = self._at_home(windows.values)
        self._outcomes = self._values
        if windows.observed is not None:
            self._outcomes = self._values.masked_fill(self._at_home(~windows.observed), torch.nan)
        self._known = None if windows.known is None else self._at_home(windows.known)

        self._starts = self._at_home(windows.starts)
        self._real_rows = None if windows.padding is None else self._at_home(windows.real_rows())
        self._entities = self._at_home(windows.entities())
        if entity_spreads is None:
            entity_spreads = windows.entity_sizes()
        self._entity_spreads = self._at_home(entity_spreads[:, None]).float()

    def _at_home(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._home)

    def split(self, order: Integers, size: int) -> tuple[Tensor, ...]:
        """Cut these window numbers into batches, each of which `gather` takes."""
        return torch.split(self._at_home(np.asarray(order)), size)

    def gather(self, numbers: Tensor) -> Batch:
        """Return the batch of the windows with these numbers."""
        lookback = self.windows.lookback
        horizon = self.windows.horizon
        starts = self._starts[numbers]
        history = _rows_from(self._values, starts, lookback)
        if self._real_rows is not None:
            real_rows = self._cut_short(self._real_rows[numbers])
            history = _padded(history, real_rows, self.windows.season)
        elif self._takes_absent_rows and self._share_cut_short:
            real_rows = self._cut_short(torch.full_like(starts, lookback))
            history = history.masked_fill(_is_before(real_rows, lookback), torch.nan)
        inputs = {HISTORY: history}
        if self._known is not None:
            inputs[KNOWN] = _rows_from(self._known, starts, lookback + horizon).contiguous()
        outcomes = _rows_from(self._outcomes, starts + lookback, horizon)
        return Batch(
            inputs={name: tensor.to(self._device) for name, tensor in inputs.items()},
            outcomes=outcomes.to(self._device),
            entity_spreads=self._entity_spreads[self._entities[numbers]].to(self._device),
        )

    def _cut_short(self, real_rows: Tensor) -> Tensor:
        """Give a few of the histories fewer rows, spread evenly over the orders of magnitude."""
        if not self._share_cut_short:
            return real_rows
        chance, exponent = torch.rand(2, len(real_rows), device=real_rows.device)
        fewer = (FEWEST_ROWS * (real_rows / FEWEST_ROWS) ** exponent).long().minimum(real_rows)
        return torch.where(chance < self._share_cut_short, fewer, real_rows)


def _rows_from(rows: Tensor, starts: Tensor, length: int) -> Tensor:
    """Return `[batch, length, columns]`, laid out with time last, as the model works on it."""
    return rows.unfold(0, length, 1)[starts].contiguous().mT


def _is_before(real_rows: Tensor, lookback: int) -> Tensor:
    """Mark the rows before each history's last `real_rows`, `[batch, lookback, 1]`."""
    step = torch.arange(lookback, device=real_rows.device)[:, None]
    return step < lookback - real_rows[:, None, None]


def _padded(history: Tensor, real_rows: Tensor, season: int) -> Tensor:
    """Make up all but the last `real_rows` of each history, as `pad_start` does in NumPy."""
    lookback = history.shape[1]
    is_real = ~_is_before(real_rows, lookback)
    real_rows = real_rows[:, None, None]
    filling = history.masked_fill(~is_real, 0).sum(1, keepdim=True) / real_rows
    if season > 1:
        step = torch.arange(lookback, device=history.device)[:, None]
        first_real = lookback - real_rows
        same_phase = (first_real + (step - first_real) % season).clamp(max=lookback - 1)
        first_season = history.take_along_dim(same_phase, 1)
        filling = torch.where(real_rows >= 2 * season, first_season, filling)
    return torch.where(is_real, history, filling)


def _fits(windows: Windows, device: torch.device, more_bytes: int) -> bool:
    """Tell whether the table may stay on the device, and say so if it may not."""
    if device.type != "cuda":
        return True
    size = more_bytes + 2 * windows.values.nbytes  # The outcomes may be a second copy.
    if windows.known is not None:
        size += windows.known.nbytes
    free_bytes, _ = torch.cuda.mem_get_info(device)
    if size <= _SHARE_OF_FREE_MEMORY * free_bytes:
        return True
    log.info("the table is too large to keep on the GPU, so each batch is copied to it")
    return False


@dataclass(frozen=True)
class SoftTargets:
    """Raw windows, at least as long as a student reads, and a teacher's forecast of them."""

    windows: Windows
    targets: Float32  # They are stacked as by `Forecast.stacked`.
    weight: float = 1.0  # This is their share of the loss. The table's outcomes have the rest.


class SoftTargetBatches(Batches):
    """Batches whose outcomes are a teacher's forecasts."""

    def __init__(
        self, soft_targets: SoftTargets, student: Checkpoint, device: torch.device
    ) -> None:
        windows = soft_targets.windows.with_lookback(student.config.lookback)
        targets = student.input_scaler.scale(soft_targets.targets).astype(np.float32)
        in_scale = scaled(replace(windows, observed=None), student.input_scaler)
        spreads = spreads_for_training(in_scale, student)
        super().__init__(in_scale, device, entity_spreads=spreads, more_bytes=targets.nbytes)
        self.weight = soft_targets.weight
        self._targets = self._at_home(targets)

    def gather(self, numbers: Tensor) -> Batch:
        """Return these windows, with the teacher's stacked forecasts as their outcomes."""
        targets = self._targets[numbers].to(self._device)
        return super().gather(numbers)._replace(outcomes=targets)

    def draw(self, count: int) -> Batch:
        """Return a batch of windows that are drawn at random."""
        return self.gather(torch.randint(len(self.windows), (count,), device=self._home))
