"""The one validation loss, and the one rule for whether a model is better than another."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from duet_core.config import ModelConfig
from duet_core.data.arrays import Floats
from duet_core.data.windows import Windows
from duet_core.model.duet import Duet, Output
from duet_core.scoring.paired import paired_ratio
from duet_core.training.batches import Batches, scaled
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.losses import PINBALL_WEIGHT, POINT_LOSSES, masked_losses, pinball_loss
from duet_core.training.objective import (
    on_pinball_scale,
    outcomes_to_count,
    point_losses,
    where_clipped,
)
from duet_core.training.units import spreads_for_validation

# A gain counts if it exceeds this share of its 95% margin, which is about one standard error. A
# wrong choice between two models so close costs little, and the full margin would miss real gains.
_SHARE_OF_MARGIN = 0.5

# So many windows cost too little to be worth thinning, and are enough for a 99% band.
_FEW_WINDOWS = 400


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


def thinned(windows: Windows, in_a_horizon: int) -> Windows:
    """Draw about so many windows for each horizon that they span, unless they are few anyway."""
    return windows.drawn(max(in_a_horizon * windows.horizons, _FEW_WINDOWS))


def can_show_a_gain(windows: Windows) -> bool:
    """Tell whether there are so many windows that one model could be clearly better on them."""
    perfect = Losses(np.zeros(len(windows)), len(windows), windows)
    flawed = Losses(np.ones(len(windows)), len(windows), windows)
    return perfect.is_clearly_below(flawed)


class Validator:
    """Scores models on fixed windows, by the point's loss plus the quantiles' pinball loss."""

    def __init__(self, windows: Windows, like: Checkpoint, device: torch.device) -> None:
        """Take raw windows. The model `like` has the scaler, the targets and the kind of loss."""
        self.windows = scaled(windows, like.input_scaler)
        self._raw_windows = windows
        self._device = device
        self._targets = like.schema.target_channels
        self._point_loss = POINT_LOSSES[like.training.loss]
        self._zero = torch.tensor(like.input_scaler.scale(np.zeros(1)), device=device).float()
        spreads = spreads_for_validation(self.windows, like)
        self._batches = Batches(self.windows, device, entity_spreads=spreads)

    @torch.inference_mode()
    def losses(self, model: Duet) -> Losses:
        """Score a model that lies on the device, as it is before calibration."""
        model.eval()
        totals = []
        counts = []
        for numbers in self._batches.split(np.arange(len(self.windows)), self.windows.batch_size):
            batch = self._batches.gather(numbers)
            output = model(**batch.inputs)
            outcomes = outcomes_to_count(output, batch.outcomes)
            cells = self._cells(model.config, output, outcomes, batch.entity_spreads)
            totals.append(cells[..., self._targets].sum((1, 2)))
            counts.append((~outcomes[..., self._targets].isnan()).sum())
        by_window = torch.cat(totals).cpu().numpy().astype(np.float64)
        return Losses(by_window, int(torch.stack(counts).sum()), self._raw_windows)

    def _cells(self, config: ModelConfig, output: Output, outcomes: Tensor, unit: Tensor) -> Tensor:
        """Return the loss of each outcome, `[batch, horizon, channels]`."""
        always_clipped = torch.tensor(config.clipped, device=self._device)
        is_clipped = where_clipped(config, output, always_clipped)
        floor = torch.where(is_clipped, self._zero, -torch.inf)
        output = output._replace(forecast=output.forecast.maximum(floor))
        cells = point_losses(self._point_loss, output, outcomes, unit)
        if output.quantiles is None:
            return cells
        of_steps = output.quantiles[:, : len(config.quantiles)].maximum(floor[:, None])
        quantile_levels = torch.tensor(config.quantiles, device=self._device).view(-1, 1, 1)
        of_quantiles = masked_losses(
            partial(pinball_loss, quantile_levels=quantile_levels),
            on_pinball_scale(of_steps, output, unit),
            on_pinball_scale(outcomes[:, None], output, unit),
        )
        return cells + PINBALL_WEIGHT * of_quantiles.mean(1)
