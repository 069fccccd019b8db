"""A raw window in its own units, `duet_core.model.window`, as ONNX nodes.

Series are `[series, cycles, phases]`, and what describes a whole series is `[series, 1, 1]`.
"""

from typing import NamedTuple

import numpy as np

from duet_core.config import ModelConfig
from duet_core.model.lags import Layout, fading_means, layout_of
from duet_core.model.window_tables import LOG_SCALE, OUTLIER_GAIN, TINY, window_tables
from duet_export.graph.builder import Value, concat, greatest
from duet_export.graph.readings import WHOLE_SERIES, Bulk, Readings

# A value that weighs nothing may be huge. Clipped to this many widths, its square is still finite.
_FURTHEST_IN_WIDTHS = 1e15

# A ramp this steep is a step. It takes an eighth of the time of ONNX Runtime's Sign.
_STEEP = 1e20


class Window(NamedTuple):
    """Series in their own units. A raw value is `bulk.low + offset + spread * value`."""

    values: Value  # They are 0 where the weight is.
    weighted: Value  # These are the values times their weights.
    weights: Value  # They run from 0 to 1.
    offset: Value
    spread: Value  # This and the next are `[batch, channels, 1]`.
    band_unit: Value  # It is the spread, or what stands in for it in a window of zeros.
    zero: Value  # It says where a raw 0 lies among the values.
    statistics: list[Value]  # Each is [series, some], and tells the network of gaps or outliers.


def scale_window(
    model: ModelConfig,
    readings: Readings,
    bulk: Bulk,
    raw_low: Value,
    usual_size: Value,
) -> Window:
    """Weigh each reading, and standardise the window by the readings that count.

    `raw_low` is the bulk's low end in raw units, whatever the bulk itself is counted from.
    `usual_size` is `[channels, 1]`, and sizes the bands of a window of zeros.
    """
    config = model.head_config.window
    assert config is not None
    layout = layout_of(model)
    width = bulk.width.at_least(TINY)
    unexcused = _unexcused(layout, bulk.beyond * readings.kept) / width
    ramp_length = config.ignored_distance - config.trusted_distance
    trust = (config.ignored_distance - unexcused).ramp(slope=1 / ramp_length)
    weights = readings.kept * trust

    in_widths = (bulk.from_low / width).clip(-_FURTHEST_IN_WIDTHS, _FURTHEST_IN_WIDTHS)
    count = weights.reduce("Sum", WHOLE_SERIES).at_least(TINY)
    mean = (weights * in_widths).reduce("Sum", WHOLE_SERIES) / count
    centred = in_widths - mean
    weighted = weights * centred
    variance = (weighted * centred).reduce("Sum", WHOLE_SERIES) / count
    whole_count = count.at_least(1)
    lone_spread = bulk.size / width * whole_count.op("Pow", -3) * config.lone_spread
    floor = lone_spread + config.least_spread
    std = (variance + floor * floor).sqrt()
    if_all_zero = usual_size / per_channel(model, whole_count.sqrt())
    spread = per_channel(model, std * bulk.width)

    furthest = (bulk.beyond * readings.seen).reduce("Max", WHOLE_SERIES)
    log_furthest = (furthest + width).log() - width.log()
    of_whole_series = concat([log_furthest, whole_count.log(), readings.rests_on_zero], axis=2)
    statistics = [
        weights.reshape(-1, layout.rows) @ window_tables(layout).age_bands,
        _outlier_shares(layout, readings.seen - weights, in_widths),
        (of_whole_series * [1 / LOG_SCALE, 1 / LOG_SCALE, 1]).reshape(-1, 3),
    ]
    return Window(
        values=centred * weights.ramp(slope=_STEEP) / std,
        weighted=weighted / std,
        weights=weights,
        offset=mean * bulk.width,
        spread=spread,
        band_unit=(spread > 0).where(spread, if_all_zero),
        zero=-(raw_low / width + mean) / std,
        statistics=statistics,
    )


def per_channel(config: ModelConfig, value: Value) -> Value:
    """Turn one value for each series into `[batch, channels, 1]`."""
    return value if config.channels == 1 else value.reshape(-1, config.channels, 1)


def _unexcused(layout: Layout, distance: Value) -> Value:
    """Excuse each distance by twice the largest one at the same phase, a season away."""
    cycles_away = [lag // layout.cycle for lag in window_tables(layout).excusing_lags]
    if not cycles_away:
        return distance
    margin = max(cycles_away)
    padded = (distance * 2).pad(axis=1, rank=3, before=margin, after=margin)
    starts = [margin + side * away for away in cycles_away for side in (-1, 1)]
    return distance - greatest([padded.slice(1, start, start + layout.cycles) for start in starts])


def _outlier_shares(layout: Layout, left_out: Value, from_low: Value) -> Value:
    """Write how much was left out of late, and on which side, `[series, 2 * memories]`."""
    # The rows that are not scored get a weight of zero, which spares a slice.
    fading = np.pad(fading_means(layout), [(layout.rows - layout.scored, 0), (0, 0)])
    above = left_out * from_low.ramp(slope=_STEEP, offset=0.5)
    both = concat([left_out, above], axis=1).reshape(-1, 2 * layout.rows)
    # The side is what lay above less what lay below, which is twice the former less the whole.
    means = np.block([[fading, -fading], [np.zeros_like(fading), 2 * fading]])
    return (both @ both.like(OUTLIER_GAIN * means)).softsign()
