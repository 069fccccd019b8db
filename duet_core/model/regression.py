"""The effects of known values, by a robust ridge regression within each window.

The model stores coefficients from the table's whole history, which `duet_core.data.regression`
fits. A window corrects them as far as its own rows give reason to, so an offer or a holiday that
the window lacks still has its stored effect. A step's effect reads no later step's known values.
"""

import torch
from einops import einsum, rearrange, reduce
from torch import Tensor, nn
from torch.nn.functional import pad

from duet_core.config import ModelConfig
from duet_core.model.lags import layout_of
from duet_core.model.readings import Bulk, Readings, above_zero, beyond
from duet_core.model.window_tables import LOWEST, NO_INFORMATION, window_tables


class Regression(nn.Module):
    """Gives what the known values add to each series, at each past row and each future step."""

    selector: Tensor  # [features, columns]: a 1 marks the known value that each column reads
    low: Tensor  # [columns]: a column is its known value, clamped between these bounds
    high: Tensor  # [columns]: where both are equal, the column is 1 at that category, and else 0
    stored: Tensor  # [channels, columns]: the whole history's coefficients, as shares of the level
    proportional: Tensor  # [channels, 1]: 1 where effects follow the season's shape, and else 0
    phase_of_row: Tensor  # [rows + horizon]
    pair_weights: Tensor  # [rows - 1]: how much each row and the one before it count
    identity: Tensor  # [columns, columns]

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config.head_config.regression
        columns = self.config.columns
        layout = layout_of(config)
        self.channels = config.channels
        self.rows = layout.rows
        self.phases = layout.cycle if layout.has_season else 1
        self.register_buffer("selector", torch.zeros(len(config.cardinalities), columns))
        self.register_buffer("low", torch.zeros(columns))
        self.register_buffer("high", torch.zeros(columns))
        self.register_buffer("stored", torch.zeros(config.channels, columns))
        self.register_buffer("proportional", torch.zeros(config.channels, 1))
        phase_of_row = torch.arange(layout.rows + config.horizon) % self.phases
        self.register_buffer("phase_of_row", phase_of_row, persistent=False)
        pair_weights = torch.tensor(window_tables(layout).regression_weights, dtype=torch.float32)
        self.register_buffer("pair_weights", pair_weights, persistent=False)
        self.register_buffer("identity", torch.eye(columns), persistent=False)

    def forward(self, known: Tensor, readings: Readings, bulk: Bulk) -> Tensor:
        """Return the effects in raw units, `[batch * channels, rows + horizon]`.

        `known` is scaled, finite and `[batch, rows + horizon, features]`. The effects average to
        zero over the past, so that they leave the window's level alone.
        """
        config = self.config
        columns, stored = self._columns(known)
        kept = readings.is_kept.to(known.dtype)
        width = above_zero(bulk.width)
        # A far reading counts little, yet a column that marks only such readings is fitted to them.
        distance = (beyond(readings.values, bulk) / width).clamp(max=config.furthest)
        weights = kept / (1 + distance)
        shares = weights / above_zero(weights.sum(1, keepdim=True))
        # From here on, values are in widths of the bulk, and counted from its low end.
        target = ((readings.values - bulk.low) / width).clamp(-config.furthest, config.furthest)

        sizes = (target + bulk.low / width).abs()
        level = (shares * sizes).sum(1, keepdim=True)
        shape = self._shape(sizes, shares, level)
        past_shape = shape[:, : self.rows]

        # The window's own fit explains only what the stored coefficients leave.
        stored_effect = level * stored
        in_range = self._in_window_range(columns, readings.is_kept)
        unexplained = target - past_shape * stored_effect[:, : self.rows]
        shaped_columns = past_shape[:, None] * in_range[..., : self.rows]
        correction = self._fit(shaped_columns, unexplained, weights, kept)
        effect = stored_effect + einsum(correction, in_range, "s column, s column row -> s row")
        usual_effect = (shares * effect[:, : self.rows]).sum(1, keepdim=True)
        return shape * (effect - usual_effect) * bulk.width

    def _shape(self, sizes: Tensor, shares: Tensor, level: Tensor) -> Tensor:
        """Return the factor on each row's effects, `[series, rows + horizon]`.

        Rain takes a share of a park's visitors, and so nothing at night. For such a channel the
        factor is the phase's usual size over the level. For one whose effects add, it is 1.
        """
        by_phase = "series (cycle phase) -> series phase"
        excess = reduce(shares * (sizes - level), by_phase, "sum", phase=self.phases)
        phase_shares = reduce(shares, by_phase, "sum", phase=self.phases)
        relative = excess / (_padded(phase_shares) * _padded(level))
        by_channel = rearrange(relative, "(batch c) phase -> batch c phase", c=self.channels)
        return (1 + self.proportional * by_channel).flatten(0, 1)[:, self.phase_of_row]

    def _columns(self, known: Tensor) -> tuple[Tensor, Tensor]:
        """Return each series' columns, `[series, columns, rows]`, and their stored effect."""
        values = known @ self.selector
        bounded = values.clamp(self.low, self.high)
        columns = torch.where(self.low == self.high, (bounded == values).to(known.dtype), bounded)
        columns = rearrange(columns, "batch row column -> batch column row")
        stored = self.stored @ columns
        by_channel = columns[:, None].expand(-1, self.channels, -1, -1)
        return by_channel.flatten(0, 1), stored.flatten(0, 1)

    def _in_window_range(self, columns: Tensor, is_kept: Tensor) -> Tensor:
        """Scale each column so that its readings run from 0 to 1. A constant one becomes 0."""
        past = columns[..., : self.rows]
        lowest = torch.where(is_kept[:, None], past, -LOWEST).amin(2, keepdim=True)
        highest = torch.where(is_kept[:, None], past, LOWEST).amax(2, keepdim=True)
        scaled = (columns - lowest) / (highest - lowest + self.config.least_range)
        return scaled.clamp(-self.config.margin, 1 + self.config.margin)

    def _fit(self, columns: Tensor, target: Tensor, weights: Tensor, kept: Tensor) -> Tensor:
        """Return the ridge regression's coefficients, `[series, columns]`.

        The `columns` are `[series, columns, rows]`, and the other three are `[series, rows]`.
        """
        both = torch.cat([columns, target[:, None]], 1)
        # The first row has no row before it, so it gets a weight of zero.
        changes = pad(both[..., 1:] - self.config.persistence * both[..., :-1], (1, 0))
        weights = pad(weights[:, 1:].minimum(weights[:, :-1]) * self.pair_weights, (1, 0))
        is_pair = pad(kept[:, 1:] * kept[:, :-1], (1, 0))
        changes = self._less_phase_means(changes, weights)

        column_changes = changes[:, :-1]
        products = (column_changes * weights[:, None]) @ changes.transpose(1, 2)
        gram = products[..., :-1]
        # A column that seldom moves in the window is held nearer to its stored coefficient.
        swings = (column_changes.square() * is_pair[:, None]).sum(2)
        ridge = self.config.ridge + self.config.prior_swings / _padded(swings)
        diagonal = _padded((gram * self.identity).sum(2) * (1 + ridge))

        # The solver needs a diagonal of ones.
        scale = diagonal.rsqrt()
        correlations = gram * (1 - self.identity) * scale[:, None] * scale[..., None]
        return scale * self._solve(correlations + self.identity, scale * products[..., -1])

    def _less_phase_means(self, series: Tensor, weights: Tensor) -> Tensor:
        """Take out each phase's weighted mean, since the head forecasts the season anyway."""
        series = rearrange(series, "s kind (cycle phase) -> s kind cycle phase", phase=self.phases)
        weights = rearrange(weights, "s (cycle phase) -> s 1 cycle phase", phase=self.phases)
        shares = weights / above_zero(weights.sum(2, keepdim=True))
        centred = series - (shares * series).sum(2, keepdim=True)
        return rearrange(centred, "s kind cycle phase -> s kind (cycle phase)")

    def _solve(self, matrix: Tensor, right: Tensor) -> Tensor:
        """Solve positive definite systems with a unit diagonal, by products alone.

        With n columns and `step = 1 - matrix / n`, the solution is the sum of all powers of
        `step`, times `right / n`. Each squaring doubles the number of terms in that sum.
        """
        count = self.config.columns
        step = self.identity - matrix / count
        solution = right[..., None] / count
        for _ in range(self.config.squarings):
            solution = solution + step @ solution
            step = step @ step
        return solution[..., 0]


def _padded(amounts: Tensor) -> Tensor:
    """Add `NO_INFORMATION`, as a factor, since graph optimisers delete so small an addition."""
    return NO_INFORMATION * (1 + amounts / NO_INFORMATION)
