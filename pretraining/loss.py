"""The loss of pretraining: the pinball loss of steps and of totals, and a loss for the mean."""

import torch
from torch import Tensor, nn
from torch.nn.functional import huber_loss

from duet_core.data.bands import grid_offsets, normal_scores
from duet_core.head_config import PRETRAINED
from duet_core.model.seasonal import SeasonalHead
from duet_core.training.losses import pinball_loss
from pretraining.examples import Examples

# A normal distribution's quartiles lie so many standard deviations apart.
_QUARTILES_APART = 1.35
# These are in units of a window's spread. They keep an exact series from taking all the weight.
_LEAST_WIDTH = 0.003
_LEAST_NAIVE_ERROR = 0.03
# A window with this share of zeros is sparse. After a run of zeros its band is narrow, yet a sale
# must not count as wild there, or the head would expect none. So its width has this floor.
_SPARSE = 0.3
_WIDTH_IF_SPARSE = 0.5
# A quantile that is truly zero is taught as lying so many units below it, and is then clipped.
_BELOW_ZERO = 0.3
# The mean's loss is quadratic up to so many widths, so that one outlier does not steer a batch.
_HUBER_WIDTHS = 12.0
# These weigh the other two losses against the pinball loss of single steps.
_WEIGHT_OF_THE_MEAN = 0.1
_WEIGHT_OF_TOTALS = 0.2
# A loss is counted in units of at least a third of the band's width, or of a quantile's distance.
_MOST_UNITS_IN_A_WIDTH = 3
# This scales the pinball losses alone, so it also sets their weight against the mean's loss.
_WEIGHT_OF_PINBALL = 3
# A quantile's weight grows with this power of its rarity, or the tails would hardly be learned.
_TAIL_POWER = 0.45
# An increment is at most the exponential of this many spreads, which float32 can add up.
_LARGEST_LOG_INCREMENT = 14.0
# The pinball loss cannot see beyond that bound, so any excess is a loss of its own, at this weight.
_WEIGHT_OF_EXCESS = 0.05


class Loss(nn.Module):
    """Scores a head on examples."""

    levels: Tensor  # [quantiles, 1]
    weights: Tensor  # [quantiles, 1]
    scores: Tensor  # [quantiles, 1]: how many standard deviations out each lies, and at least 1
    offsets: Tensor  # [quantiles, increments]

    def __init__(self) -> None:
        super().__init__()
        grid = PRETRAINED.grid
        self._median = grid.index(0.5)
        self._quartiles = (grid.index(0.25), grid.index(0.75))
        levels = torch.tensor(grid)[:, None]
        self.register_buffer("levels", levels)
        self.register_buffer("weights", (4 * levels * (1 - levels)) ** -_TAIL_POWER)
        scores = torch.tensor(normal_scores(grid), dtype=torch.float32)
        self.register_buffer("scores", scores.abs().clamp(min=1)[:, None])
        self.register_buffer("offsets", torch.tensor(grid_offsets(grid), dtype=torch.float32))

    def forward(self, head: SeasonalHead, examples: Examples) -> tuple[Tensor, Tensor]:
        """Return the loss to descend, and a score to watch.

        The score is the pinball loss in naive errors, with each step's bounded. The loss is no
        good for that, since its units move with the head's own bands.
        """
        mean, log_increments = head(examples.features)
        increments = log_increments.clamp(max=_LARGEST_LOG_INCREMENT).exp()
        of_steps, of_totals = (self.offsets @ part for part in increments.chunk(2, 1))
        quantiles = mean[:, None] + of_steps

        # A window of nothing but zeros starts from a tiny band, which this floor would keep tiny.
        is_sparse = (examples.share_of_zeros > _SPARSE) & (examples.share_of_zeros < 1)
        floor = torch.where(is_sparse, _WIDTH_IF_SPARSE, 0)
        # The width is the quartiles', so that the median still counts where a burst may follow.
        low, high = self._quartiles
        width = (of_steps[:, high] - of_steps[:, low]).detach() / _QUARTILES_APART
        width = (width + _LEAST_WIDTH).maximum(floor)
        naive_error = examples.naive_error.maximum(floor) + _LEAST_NAIVE_ERROR
        # The unit lies between the one that users score in and the band's own, so that easy series
        # count too. It is never far below the band's, so that no window's gradient is huge.
        usual_width = width.mean(1, keepdim=True)
        unit = (usual_width * naive_error).sqrt().maximum(usual_width / _MOST_UNITS_IN_A_WIDTH)

        targets = examples.outcomes - _BELOW_ZERO * unit * examples.is_at_floor
        loss = self._pinball(quantiles, targets, unit)
        loss = loss + _WEIGHT_OF_TOTALS * self._pinball(of_totals, examples.total_errors, unit)
        in_widths = (mean / width, examples.outcomes / width)
        of_mean = huber_loss(*in_widths, reduction="none", delta=_HUBER_WIDTHS) * width / unit
        loss = loss + _WEIGHT_OF_THE_MEAN * of_mean.mean(1, keepdim=True)
        excess = (log_increments - _LARGEST_LOG_INCREMENT).relu().sum(1).mean(1, keepdim=True)
        loss = loss + _WEIGHT_OF_EXCESS * excess

        plain = pinball_loss(quantiles.detach(), examples.outcomes[:, None], self.levels).mean(1)
        score = (plain / naive_error).log1p().mean(1, keepdim=True)
        return (loss * examples.is_usable).mean(), (score * examples.is_usable).mean()

    def _pinball(self, quantiles: Tensor, outcomes: Tensor, unit: Tensor) -> Tensor:
        """Return each window's loss, `[windows, 1]`.

        A unit depends on the history alone, so the loss is still least at the true quantiles.
        """
        distance = (quantiles - quantiles[:, self._median, None]).detach().abs() / self.scores
        # A quantile that outliers have pushed far out is scored in units of its own distance.
        units = unit[..., None].maximum(distance / _MOST_UNITS_IN_A_WIDTH)
        losses = pinball_loss(quantiles, outcomes[:, None], self.levels) * self.weights / units
        return _WEIGHT_OF_PINBALL * losses.mean((1, 2))[:, None]
