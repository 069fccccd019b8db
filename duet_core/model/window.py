"""A raw window in its own units, with a weight for each row.

An absent cell weighs nothing, and an outlier weighs the less the further out it lies. Nothing here
knows the table's scale, so scaling a history scales its forecast. Series are `[series, rows]`.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softsign

from duet_core.head_config import WindowConfig
from duet_core.model.lags import Layout, fading_means
from duet_core.model.readings import Bulk, Readings, beyond
from duet_core.model.window_tables import LOG_SCALE, OUTLIER_GAIN, TINY, window_tables


class Window(NamedTuple):
    """Series in their own units. A raw value is `origin + offset + spread * value`."""

    values: Tensor  # [series, rows]; it is 0 where the weight is
    weights: Tensor  # [series, rows], from 0 to 1
    origin: Tensor  # [series, 1]: a value in the bulk, from which the rest are counted
    offset: Tensor  # [series, 1]: the mean's distance from the origin
    spread: Tensor  # [series, 1]; it is 0 only in a window of zeros
    zero: Tensor  # [series, 1]: where a raw 0 lies among the values
    statistics: Tensor  # [series, features]: what the network is told of gaps and outliers


class WindowScaler(nn.Module):
    """Weighs each reading, and standardises the window by the readings that count."""

    fading: Tensor
    age_bands: Tensor

    def __init__(self, config: WindowConfig, layout: Layout) -> None:
        super().__init__()
        self.config = config
        self.scored = layout.scored
        tables = window_tables(layout)
        self.excusing_lags = tables.excusing_lags
        for name, table in (("fading", fading_means(layout)), ("age_bands", tables.age_bands)):
            self.register_buffer(name, torch.tensor(table, dtype=torch.float32), persistent=False)

    def forward(self, values: Tensor, readings: Readings, bulk: Bulk) -> Window:
        """Standardise `values`, which are the readings less any known values' effects."""
        config = self.config
        seen = readings.is_seen.to(values.dtype)
        kept = readings.is_kept.to(values.dtype)
        width = bulk.width + TINY
        distance = beyond(values, bulk) * seen
        unexcused = self._unexcused(distance * kept) / width
        ramp = config.ignored_distance - config.trusted_distance
        weights = kept * ((config.ignored_distance - unexcused) / ramp).clamp(0, 1)

        # A value that weighs nothing may be huge, so it goes before anything is squared.
        in_widths = torch.where(weights > 0, values - bulk.low, 0) / width
        count = weights.sum(1, keepdim=True) + TINY
        mean = (weights * in_widths).sum(1, keepdim=True) / count
        centred = in_widths - mean
        variance = (weights * centred.square()).sum(1, keepdim=True) / count
        floor = (
            config.least_spread + config.lone_spread * bulk.size / width / count.clamp(min=1) ** 3
        )
        std = (variance + floor.square()).sqrt()

        left_out = (seen - weights)[:, -self.scored :]
        side = (values - bulk.low).sign()[:, -self.scored :]
        furthest = distance.amax(1, keepdim=True)
        statistics = [
            weights @ self.age_bands,
            softsign(OUTLIER_GAIN * left_out @ self.fading),
            softsign(OUTLIER_GAIN * (left_out * side) @ self.fading),
            ((furthest + width).log() - width.log()) / LOG_SCALE,
            count.clamp(min=1).log() / LOG_SCALE,
            readings.rests_on_zero.to(values.dtype),
        ]
        return Window(
            values=torch.where(weights > 0, centred / std, 0),
            weights=weights,
            origin=bulk.low,
            offset=mean * bulk.width,
            spread=std * bulk.width,
            zero=-(bulk.low / width + mean) / std,
            statistics=torch.cat(statistics, 1),
        )

    def _unexcused(self, distance: Tensor) -> Tensor:
        """Excuse each distance by twice the largest one at the same phase, a season away."""
        unexcused = distance
        for lag in self.excusing_lags:
            before = pad(distance[:, :-lag], (lag, 0))
            after = pad(distance[:, lag:], (0, lag))
            unexcused = unexcused.minimum(distance - 2 * before.maximum(after))
        return unexcused
