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


class _Phases:
    """What is usual at each phase of the season, under one set of weights on the past rows.

    Its methods take `[series, kinds, rows]`, and go on through the horizon.
    """

    def __init__(self, owner: "Regression", weights: Tensor, day_type: Tensor | None) -> None:
        """Take `weights` as `[series, rows]`, and any day type as `[series, 1, rows + horizon]`."""
        self._cycle = owner.phases
        self._phase_of_row = owner.phase_of_row
        self._weights = weights[:, None]
        self._phase_weights = above_zero(self._sums(self._weights))
        self._has_day_types = day_type is not None
        if day_type is None:
            return
        past = day_type[..., : owner.rows]
        switches = self._changes(past)
        pair_weights = self._weights[..., self._cycle :].minimum(self._weights[..., : -self._cycle])
        self._weighted_switches = pair_weights * switches
        information = self._sums(self._weighted_switches * switches)
        self._information = information + owner.config.day_type_prior
        self._centred_type = day_type - self._means(past)

    def usual(self, series: Tensor) -> Tensor:
        """Return what is usual at each row's phase, on its type of day."""
        usual = self._means(series)
        return usual + self.of_day_type(series) if self._has_day_types else usual

    def of_day_type(self, series: Tensor) -> Tensor:
        """Return what each row's type of day adds to its phase, by one slope for each phase.

        A slope rests on the changes from one cycle to the next, which a trend cannot mislead.
        """
        slopes = self._sums(self._weighted_switches * self._changes(series)) / self._information
        return slopes[..., self._phase_of_row] * self._centred_type

    def _means(self, series: Tensor) -> Tensor:
        return (self._sums(self._weights * series) / self._phase_weights)[..., self._phase_of_row]

    def _changes(self, series: Tensor) -> Tensor:
        return series[..., self._cycle :] - series[..., : -self._cycle]

    def _sums(self, series: Tensor) -> Tensor:
        return reduce(series, "s kind (cycle phase) -> s kind phase", "sum", phase=self._cycle)


class Regression(nn.Module):
    """Gives what the known values add to each series, at each past row and each future step."""

    features: Tensor  # [columns]: the known value that each reads
    low: Tensor  # [columns]: a column is its known value, clamped between these bounds
    high: Tensor  # [columns]: where both are equal, the column is 1 at that category, and else 0
    stored: Tensor  # [channels, columns]: the whole history's coefficients, as shares of the level
    proportional: Tensor  # [channels, 1]: 1 where effects follow the season's shape, and else 0
    phase_of_row: Tensor  # [rows + horizon]
    pair_weights: Tensor  # [rows - 1]: how much each row and the one before it count
    identity: Tensor  # [unknowns, unknowns]

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config.head_config.regression
        columns = self.config.columns
        layout = layout_of(config)
        self.channels = config.channels
        self.rows = layout.rows
        self.phases = layout.cycle if layout.has_season else 1
        self.register_buffer("features", torch.tensor(self.config.features), persistent=False)
        self.register_buffer("low", torch.zeros(columns))
        self.register_buffer("high", torch.zeros(columns))
        self.register_buffer("stored", torch.zeros(config.channels, columns))
        self.register_buffer("proportional", torch.zeros(config.channels, 1))
        phase_of_row = torch.arange(layout.rows + config.horizon) % self.phases
        self.register_buffer("phase_of_row", phase_of_row, persistent=False)
        pair_weights = torch.tensor(window_tables(layout).regression_weights, dtype=torch.float32)
        self.register_buffer("pair_weights", pair_weights, persistent=False)
        self.register_buffer("identity", torch.eye(self.config.unknowns), persistent=False)

    def forward(self, known: Tensor, is_read: Tensor, readings: Readings, bulk: Bulk) -> Tensor:
        """Return the effects in raw units, `[batch * channels, rows + horizon]`.

        `known` is scaled and `[batch, rows + horizon, features]`, with 0 in each row that `is_read`
        does not mark. The effects average to zero over the past, so they leave its level alone.
        """
        config = self.config
        columns, stored = self._columns(known, is_read)
        kept = readings.is_kept.to(known.dtype)
        width = above_zero(bulk.width)
        # A far reading counts little, yet a column that marks only such readings is fitted to them.
        distance = (beyond(readings.values, bulk) / width).clamp(max=config.furthest)
        weights = kept / (1 + distance)
        shares = weights / above_zero(weights.sum(1, keepdim=True))
        # From here on, values are in widths of the bulk, and counted from its low end.
        target = ((readings.values - bulk.low) / width).clamp(-config.furthest, config.furthest)

        in_range = self._in_window_range(columns, readings.is_kept)
        day_type = in_range[:, :1] if config.has_day_types else None
        if config.has_tails:
            in_range = torch.cat([in_range, self._tails(stored, readings.is_kept)], 1)
        sizes = (target + bulk.low / width).abs()
        level = (shares * sizes).sum(1, keepdim=True)
        phases = _Phases(self, weights, day_type)
        shape = self._shape(sizes, level, phases)
        past_shape = shape[:, : self.rows]

        # The window's own fit explains only what the stored coefficients leave.
        stored_effect = level * stored
        unexplained = target - past_shape * stored_effect[:, : self.rows]
        shaped_columns = past_shape[:, None] * in_range[..., : self.rows]
        correction = self._fit(shaped_columns, unexplained, weights, kept, day_type)
        effect = stored_effect + einsum(correction, in_range, "s column, s column row -> s row")
        usual_effect = (shares * effect[:, : self.rows]).sum(1, keepdim=True)
        effect = shape * (effect - usual_effect)
        if day_type is not None:
            rest = target - effect[:, : self.rows]
            effect = effect + phases.of_day_type(rest[:, None])[:, 0]
        return effect * bulk.width

    def _shape(self, sizes: Tensor, level: Tensor, phases: _Phases) -> Tensor:
        """Return the factor on each row's effects, `[series, rows + horizon]`.

        Rain takes a share of a park's visitors, and so nothing at night. For such a channel the
        factor is the row's usual size over the level. For one whose effects add, it is 1.
        """
        excess = phases.usual((sizes - level)[:, None])
        relative = excess[:, 0] / _padded(level)
        by_channel = rearrange(relative, "(batch c) row -> batch c row", c=self.channels)
        return (1 + self.proportional * by_channel).flatten(0, 1)

    def _columns(self, known: Tensor, is_read: Tensor) -> tuple[Tensor, Tensor]:
        """Return each series' columns, `[series, columns, rows]`, and their stored effect."""
        values = known.index_select(2, self.features)
        if count := self.config.lingering_columns:
            lingering = self._lingering(values[..., -count:], is_read[..., None].to(known.dtype))
            values = torch.cat([values[..., :-count], lingering], 2)
        bounded = values.clamp(self.low, self.high)
        columns = torch.where(self.low == self.high, (bounded == values).to(known.dtype), bounded)
        columns = rearrange(columns, "batch row column -> batch column row")
        stored = self.stored @ columns
        by_channel = columns[:, None].expand(-1, self.channels, -1, -1)
        return by_channel.flatten(0, 1), stored.flatten(0, 1)

    def _lingering(self, values: Tensor, is_read: Tensor) -> Tensor:
        """Average each row of `[batch, rows, columns]` with the rows at its lags that are read."""
        total = values
        count = torch.ones_like(is_read)
        for lag in self.config.lingering_lags:
            total = total + pad(values[:, :-lag], (0, 0, lag, 0))
            count = count + pad(is_read[:, :-lag], (0, 0, lag, 0))
        return total / count

    def _tails(self, stored: Tensor, is_kept: Tensor) -> Tensor:
        """Return two columns, which rise from 0 to 1 towards each end of the stored effect."""
        place = self._in_window_range(stored[:, None], is_kept)
        from_ends = torch.cat([place, 1 - place], 1)
        return (1 - from_ends / self.config.tail).relu()

    def _in_window_range(self, columns: Tensor, is_kept: Tensor) -> Tensor:
        """Scale each column so that its readings run from 0 to 1. A constant one becomes 0."""
        past = columns[..., : self.rows]
        lowest = torch.where(is_kept[:, None], past, -LOWEST).amin(2, keepdim=True)
        highest = torch.where(is_kept[:, None], past, LOWEST).amax(2, keepdim=True)
        scaled = (columns - lowest) / (highest - lowest + self.config.least_range)
        return scaled.clamp(-self.config.margin, 1 + self.config.margin)

    def _fit(
        self,
        columns: Tensor,
        target: Tensor,
        weights: Tensor,
        kept: Tensor,
        day_type: Tensor | None,
    ) -> Tensor:
        """Return the ridge regression's coefficients, `[series, columns]`.

        The `columns` are `[series, columns, rows]`, and the next three are `[series, rows]`.
        """
        both = torch.cat([columns, target[:, None]], 1)
        # The first row has no row before it, so it gets a weight of zero.
        changes = pad(both[..., 1:] - self.config.persistence * both[..., :-1], (1, 0))
        weights = pad(weights[:, 1:].minimum(weights[:, :-1]) * self.pair_weights, (1, 0))
        is_pair = pad(kept[:, 1:] * kept[:, :-1], (1, 0))
        # The head forecasts the season anyway, so what is usual at a phase is no evidence.
        changes = changes - _Phases(self, weights, day_type).usual(changes)[..., : self.rows]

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

    def _solve(self, matrix: Tensor, right: Tensor) -> Tensor:
        """Solve positive definite systems with a unit diagonal, by products alone.

        With n columns and `step = 1 - matrix / n`, the solution is the sum of all powers of
        `step`, times `right / n`. Each squaring doubles the number of terms in that sum.
        """
        count = self.config.unknowns
        step = self.identity - matrix / count
        solution = right[..., None] / count
        for _ in range(self.config.squarings):
            solution = solution + step @ solution
            step = step @ step
        return solution[..., 0]


def _padded(amounts: Tensor) -> Tensor:
    """Add `NO_INFORMATION`, as a factor, since graph optimisers delete so small an addition."""
    return NO_INFORMATION * (1 + amounts / NO_INFORMATION)
