"""The one validation loss, and the one rule for whether a model is better than another."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from duet_core.data.arrays import Floats
from duet_core.data.windows import Windows
from duet_core.model.duet import Duet
from duet_core.scoring.paired import paired_ratio
from duet_core.training.batches import Batch, Batches, scaled
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.losses import PINBALL_WEIGHT, POINT_LOSSES, masked_losses, pinball_loss

# A gain counts if it exceeds this share of its 95% margin, which is about one standard error. A
# wrong choice between two models so close costs little, and the full margin would miss real gains.
_SHARE_OF_MARGIN = 0.5

# An entity's spread is measured on so many of its rows, evenly spaced.
_ROWS_FOR_A_SPREAD = 128
# In a normal distribution, the 10% and the 90% quantile lie this many standard deviations apart.
_DECILE_RANGE = 2.563


@dataclass(frozen=True)
class Losses:
    """A model's validation loss in each of some windows."""

    totals: Floats  # It is `[windows]`, and each is summed over the window's outcomes.
    count: int  # So many outcomes were scored.
    windows: Windows

    @property
    def mean(self) -> float:
        """The loss for each outcome, which is 0 if there is none."""
        return float(self.totals.sum() / max(self.count, 1))

    def is_clearly_below(self, other: "Losses") -> bool:
        """Tell whether this model is better than the `other`, which was scored on the same windows.

        The other should be the simpler one, since it wins if the windows are too few to tell.
        """
        windows = other.windows
        # A panel's entities lie one after another, so each counts as more time.
        ratio, margin = paired_ratio(self.totals, other.totals, windows.starts, windows.horizon)
        return margin is not None and ratio + _SHARE_OF_MARGIN * margin < 1


def can_show_a_gain(windows: Windows) -> bool:
    """Tell whether there are so many windows that one model could be clearly better on them."""
    perfect = Losses(np.zeros(len(windows)), len(windows), windows)
    flawed = Losses(np.ones(len(windows)), len(windows), windows)
    return perfect.is_clearly_below(flawed)


class Validator:
    """Scores models on fixed windows, by the point's loss plus the quantiles' pinball loss."""

    def __init__(self, windows: Windows, like: Checkpoint, device: torch.device) -> None:
        """Take raw windows. The model `like` has the scaler, the targets and the kind of loss."""
        self.windows = scaled(windows, like.scaler)
        self._raw_windows = windows
        self._device = device
        self._targets = like.schema.target_channels
        self._point_loss = POINT_LOSSES[like.training.loss]
        self._zero = torch.tensor(like.scaler.scale(np.zeros(1)), device=device).float()
        if like.training.window_loss:
            spreads = robust_spreads(self.windows)
        else:
            spreads = np.ones((self.windows.entities().max() + 1, like.config.channels))
        self._batches = Batches(self.windows, device, entity_spreads=spreads)

    @torch.inference_mode()
    def losses(self, model: Duet) -> Losses:
        """Score a model that lies on the device, as it is before calibration."""
        model.eval()
        totals = []
        counts = []
        for numbers in self._batches.split(np.arange(len(self.windows)), self.windows.batch_size):
            batch = self._batches.gather(numbers)
            totals.append(self._cells(model, batch)[..., self._targets].sum((1, 2)))
            counts.append((~batch.outcomes[..., self._targets].isnan()).sum())
        by_window = torch.cat(totals).cpu().numpy().astype(np.float64)
        return Losses(by_window, int(torch.stack(counts).sum()), self._raw_windows)

    def _cells(self, model: Duet, batch: Batch) -> Tensor:
        """Return the loss of each outcome, `[batch, horizon, channels]`."""
        config = model.config
        output = model(**batch.inputs)
        is_clipped = torch.tensor(config.clipped, device=self._device)
        floor = torch.where(is_clipped, self._zero, -torch.inf)
        unit = batch.entity_spreads
        outcomes = batch.outcomes / unit
        cells = masked_losses(self._point_loss, output.forecast.maximum(floor) / unit, outcomes)
        if output.quantiles is None:
            return cells
        of_steps = output.quantiles[:, : len(config.quantiles)].maximum(floor) / unit[:, None]
        quantile_levels = torch.tensor(config.quantiles, device=self._device).view(-1, 1, 1)
        pinball = partial(pinball_loss, quantile_levels=quantile_levels)
        return cells + PINBALL_WEIGHT * masked_losses(pinball, of_steps, outcomes[:, None]).mean(1)


def robust_spreads(windows: Windows) -> Floats:
    """Return each entity's spread in these compact windows, `[entities, channels]`.

    It comes from the range between the outer deciles, which a few outliers do not move. A series
    that is nearly always at one value has no such range, and gets its standard deviation.
    """
    values = windows.values
    entity = np.zeros(len(values), np.int64) if windows.entity is None else windows.entity
    if windows.padding is not None:
        values = values[~windows.padding]
        entity = entity[~windows.padding]
    present, first_rows, lengths = np.unique(entity, return_index=True, return_counts=True)
    shares = (np.arange(_ROWS_FOR_A_SPREAD) + 0.5) / _ROWS_FOR_A_SPREAD
    rows = first_rows[:, None] + (shares * lengths[:, None]).astype(np.int64)

    ordered = np.sort(values[rows], axis=1)  # Absent cells go last.
    readings = np.count_nonzero(~np.isnan(ordered), axis=1, keepdims=True)
    low = np.take_along_axis(ordered, readings // 10, axis=1)[:, 0]
    high = np.take_along_axis(ordered, (readings - 1 - readings // 10).clip(0), axis=1)[:, 0]
    spreads = windows.entity_sizes()
    spreads[present] = np.where(high > low, (high - low) / _DECILE_RANGE, spreads[present])
    return spreads
