"""A raw window in its own units, with a weight for each row.

An absent cell weighs nothing, and an outlier weighs the less the further out it lies. Only the
bands of a window of zeros take their scale from the table, so scaling any other history scales its
forecast. Series are `[series, rows]`.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softsign

from duet_core.head_config import WindowConfig
from duet_core.model.lags import Layout, fading_means
from duet_core.model.readings import Bulk, Readings, above_zero, beyond
from duet_core.model.window_tables import LOG_SCALE, OUTLIER_GAIN, window_tables


class Window(NamedTuple):
    """Series in their own units. A raw value is `origin + offset + spread * value`."""

    values: Tensor  # [series, rows]; 0 wherever the weight is 0
    weights: Tensor  # [series, rows], from 0 to 1
    origin: Tensor  # [series, 1]: the bulk's low end, from which values are counted to keep digits
    offset: Tensor  # [series, 1]: the mean's distance from that low end
    spread: Tensor  # [series, 1]; it is 0 only in a window of zeros
    band_unit: Tensor  # [series, 1]: the spread, or what stands in for it in a window of zeros
    zero: Tensor  # [series, 1]: where a raw 0 lies among the values
    statistics: Tensor  # [series, features]: what the network is told of gaps and outliers


class WindowScaler(nn.Module):
    """Weighs each reading, and standardises the window by the readings that count."""

    fading: Tensor  # [scored rows, memories]: the weights of means that forget at different rates
    age_bands: Tensor  # [rows, bands]: the weights of means over stretches of the past

    def __init__(self, config: WindowConfig, layout: Layout) -> None:
        super().__init__()
        self.config = config
        self.scored = layout.scored  # Outliers are counted in so many of the newest rows.
        tables = window_tables(layout)
        self.excusing_lags = tables.excusing_lags
        for name, table in (("fading", fading_means(layout)), ("age_bands", tables.age_bands)):
            self.register_buffer(name, torch.tensor(table, dtype=torch.float32), persistent=False)

    def forward(self, values: Tensor, readings: Readings, bulk: Bulk, usual_size: Tensor) -> Window:
        """Standardise `values`, which are the readings less any known values' effects.

        `usual_size` is `[series, 1]`, and is the size of the table's readings that are not zero.
        """
        width = above_zero(bulk.width)
        distance = beyond(values, bulk) * readings.is_seen
        weights = self._weights(distance, readings, width)

        # A value that weighs nothing may be huge, so it goes before anything is squared.
        in_widths = torch.where(weights > 0, values - bulk.low, 0) / width
        count = above_zero(weights.sum(1, keepdim=True))
        mean = (weights * in_widths).sum(1, keepdim=True) / count
        centred = in_widths - mean
        variance = (weights * centred.square()).sum(1, keepdim=True) / count
        # Few readings say little of the spread, so it has a floor that fades with their number.
        if_few = self.config.lone_spread * bulk.size / width / count.clamp(min=1) ** 3
        floor = self.config.least_spread + if_few
        std = (variance + floor.square()).sqrt()
        spread = std * bulk.width
        # Zeros have no spread, so their bands get the one that one usual reading would give them.
        if_all_zero = usual_size / count.clamp(min=1).sqrt()

        side = (values - bulk.low).sign()
        return Window(
            values=torch.where(weights > 0, centred / std, 0),
            weights=weights,
            origin=bulk.low,
            offset=mean * bulk.width,
            spread=spread,
            band_unit=torch.where(spread > 0, spread, if_all_zero),
            zero=-(bulk.low / width + mean) / std,
            statistics=self._statistics(readings, weights, side, distance, width),
        )

    def _weights(self, distance: Tensor, readings: Readings, width: Tensor) -> Tensor:
        """Return each row's weight, which falls from 1 to 0 with its distance beyond the bulk."""
        config = self.config
        kept = readings.is_kept.to(distance.dtype)
        in_widths = self._less_what_recurs(distance * kept) / width
        ramp = config.ignored_distance - config.trusted_distance
        return kept * ((config.ignored_distance - in_widths) / ramp).clamp(0, 1)

    def _less_what_recurs(self, distance: Tensor) -> Tensor:
        """Shrink each distance by twice the larger of those a season before and after it.

        So a peak that recurs at half its size is no outlier. The result may be negative.
        """
        shrunk = distance
        for lag in self.excusing_lags:
            before = pad(distance[:, :-lag], (lag, 0))
            after = pad(distance[:, lag:], (0, lag))
            shrunk = shrunk.minimum(distance - 2 * before.maximum(after))
        return shrunk

    def _statistics(
        self, readings: Readings, weights: Tensor, side: Tensor, distance: Tensor, width: Tensor
    ) -> Tensor:
        """Describe the gaps and the outliers. `side` is 1 above the bulk, and -1 below it."""
        left_out = (readings.is_seen.to(weights.dtype) - weights)[:, -self.scored :]
        signed = left_out * side[:, -self.scored :]
        furthest = distance.amax(1, keepdim=True)

        seen_by_age = weights @ self.age_bands
        share_of_outliers = softsign(OUTLIER_GAIN * left_out @ self.fading)
        side_of_outliers = softsign(OUTLIER_GAIN * signed @ self.fading)
        log_furthest = ((furthest + width).log() - width.log()) / LOG_SCALE
        log_count = weights.sum(1, keepdim=True).clamp(min=1).log() / LOG_SCALE
        rests_on_zero = readings.rests_on_zero.to(weights.dtype)
        return torch.cat(
            [
                seen_by_age,
                share_of_outliers,
                side_of_outliers,
                log_furthest,
                log_count,
                rests_on_zero,
            ],
            1,
        )
