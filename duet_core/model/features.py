"""What the seasonal head reads of a window: how naive rules have done in it, and its experts."""

from typing import NamedTuple

import torch
from einops import rearrange, reduce
from torch import Tensor, nn
from torch.nn.functional import softsign

from duet_core.head_config import SCATTERS, STEP_EXPERTS, WINDOW_EXPERTS, HeadConfig
from duet_core.model.lags import Filter, Tables, nearest_lags
from duet_core.model.window import Window


class Features(NamedTuple):
    """The network's inputs. Experts are in each series' `unit`, and counted from its `level`."""

    level: Tensor  # [series, 1]: the mean of the newest cycle
    unit: Tensor  # [series, 1]: the naive rules' mean error
    statistics: Tensor  # [series, statistics]
    window_experts: Tensor  # [series, window features]
    step_experts: Tensor  # [series, steps, step features]
    about_window: Tensor  # [WINDOW_FACTS]
    about_steps: Tensor  # [steps, STEP_FACTS]


class _Scores(NamedTuple):
    errors: Tensor  # [series, RULE_ERRORS]
    shape: Tensor  # [series, 2 * MEMORIES]: the skew, and the share of rows that are off zero
    coverage: Tensor | None  # [series, RESIDUAL_KINDS * MEMORIES]: how much each error rests on


def squashed(values: Tensor, reach: float) -> Tensor:
    """Leave small values nearly as they are, and bend large ones towards `reach`."""
    return reach * softsign(values / reach)


class Reader(nn.Module):
    """Computes the features. `Tables` describes its buffers, of which a checkpoint keeps most."""

    whole_cycles: Tensor
    phase_rows: Tensor
    across_cycles: Tensor
    within_cycle: Tensor
    fading: Tensor
    of_window: Tensor
    of_phases: Tensor
    of_levels: Tensor
    about_window: Tensor
    about_steps: Tensor

    def __init__(self, config: HeadConfig, tables: Tables) -> None:
        super().__init__()
        self.config = config
        self.layout = tables.layout
        self.horizon = len(tables.about_steps)
        self.across = tables.across_cycles
        self.within = tables.within_cycle
        for name, table in tables.stored().items():
            self.register_buffer(name, torch.tensor(table, dtype=torch.float32))
        self.register_buffer("whole_cycles", torch.tensor(tables.whole_cycles), persistent=False)
        self.register_buffer("phase_rows", torch.tensor(tables.phase_rows), persistent=False)

    def forward(self, series: Tensor, zero: Tensor, window: Window | None = None) -> Features:
        """Read standardised `[series, rows]`, in whose units a raw 0 lies at `zero`.

        For a head that reads raw windows, `series` is `window` with its absent cells filled.
        """
        config = self.config
        cycles = series if window is not None else _rows(series, self.whole_cycles)
        scores = self._score_rules(cycles.detach(), zero.detach(), window)
        unit = scores.errors[:, : config.unit_errors].mean(1, keepdim=True)

        level, changes = (series @ self.of_window).split([1, WINDOW_EXPERTS - 1], 1)
        to_mean = -level / unit
        to_zero = (zero - level) / unit
        window_experts = torch.cat([changes / unit, to_mean, squashed(to_zero, config.reach)], 1)

        from_zero = 1 + to_zero.abs().clamp(max=config.far_from_zero)
        statistics = [torch.cat([scores.errors / unit, unit, from_zero], 1).log(), scores.shape]
        if window is not None and scores.coverage is not None:
            statistics += [scores.coverage, window.statistics]
        return Features(
            level=level,
            unit=unit,
            statistics=torch.cat(statistics, 1),
            window_experts=window_experts,
            step_experts=self._step_experts(series, cycles) / unit[..., None],
            about_window=self.about_window,
            about_steps=self.about_steps,
        )

    def _score_rules(self, cycles: Tensor, zero: Tensor, window: Window | None) -> _Scores:
        """Average the naive rules' errors over the newest rows, and describe those rows."""
        residuals = _filtered(cycles, self.across, self.across_cycles)
        errors = _filtered(residuals, self.within, self.within_cycle).abs()
        recent = cycles[:, -self.within.rows :]
        off_zero = ((recent - zero).abs() / self.config.near_zero).clamp(max=1)
        shape = torch.stack([recent * recent.abs(), off_zero], 1)

        if window is None:
            coverage = None
            errors = errors @ self.fading
            shape = shape @ self.fading
        else:
            means = self._counted(window.weights)[..., None] * self.fading
            coverage = means.sum(2, keepdim=True)  # [series, kinds, 1, memories]
            errors = errors @ means / coverage
            shape = shape @ means[:, 0] / coverage[:, 0]
            coverage = coverage.flatten(1)
        errors = rearrange(errors, "series kind rule memory -> series (kind rule memory)")
        skew, share_off_zero = shape.unbind(1)
        shape = torch.cat([softsign(skew), share_off_zero], 1)
        return _Scores(errors + self.config.error_floor, shape, coverage)

    def _counted(self, weights: Tensor) -> Tensor:
        """Return how much each scored row counts for each kind of rule, `[series, kinds, rows]`.

        An error counts if both its row and the row that predicts it were seen.
        """
        assert self.config.window is not None
        least = self.config.window.filled_weight
        present = least + (1 - least) * weights
        lagged = [_newest(present, self.within.rows, lag) for lag in nearest_lags(self.layout)]
        itself, *earlier = lagged
        return torch.stack([itself, *(itself * predictor for predictor in earlier)], 1)

    def _step_experts(self, series: Tensor, cycles: Tensor) -> Tensor:
        """Return `[series, steps, step features]`, in the window's standard deviations."""
        cycle = self.layout.cycle
        levels = reduce(cycles, "series (cycle phase) -> series cycle", "mean", phase=cycle)
        by_phase = _rows(series, self.phase_rows) @ self.of_phases
        by_step = rearrange(
            by_phase + (levels @ self.of_levels)[:, None],
            "series phase (ahead feature) -> series (ahead phase) feature",
            feature=self.config.step_features,
        )
        experts, surprises = by_step[:, : self.horizon].split([STEP_EXPERTS, SCATTERS], 2)
        return torch.cat([experts, surprises.abs()], 2)


def _rows(series: Tensor, which: Tensor) -> Tensor:
    """Gather rows of `[series, rows]`, in a way whose gradient repeats on the series' device."""
    if series.is_cuda:
        return series[:, which]
    return series.index_select(1, which.flatten()).view(-1, *which.shape)


def _newest(series: Tensor, rows: int, lag: int) -> Tensor:
    """Return the newest so many rows of `[..., rows]`, as they were `lag` rows ago."""
    return series.narrow(-1, series.shape[-1] - rows - lag, rows)


def _filtered(series: Tensor, table: Filter, weights: Tensor) -> Tensor:
    """Apply a filter to `[..., rows]`, which gives `[..., outputs, the filter's rows]`."""
    return weights @ torch.stack([_newest(series, table.rows, lag) for lag in table.lags], -2)
