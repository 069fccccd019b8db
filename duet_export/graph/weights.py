"""The one table of a folded model's weights, and the work and the memory that follow from it.

Each block of the model lists its weights here, once. The ONNX writer, the reader of ONNX files and
the C writer all go by that list. Matrices are `[inputs, outputs]`, so every product reads left to
right. The names are those of the constants in an ONNX file.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Float32, Floats
from duet_core.errors import ModelFileError
from duet_core.model.lags import layout_of, tables_of

Weights = dict[str, Float32]
Shape = tuple[int, ...]

# ONNX Runtime cuts longer sums into blocks that can differ between columns. Copies of a channel
# would then no longer get the very same spectrum.
_LONGEST_SUM = 128

# A spectrum in two stages needs two transposes, so it must take this many times less arithmetic.
_WORTH_TWO_STAGES = 3


class Entry(NamedTuple):
    """One weight. In its name, `{}` stands for the number of a layer."""

    name: str
    shape: Shape
    rows: int = 0  # For a dense layer, this is how many rows one window multiplies by it.
    biased: bool = False  # If so, NAME.bias goes with NAME.weight.
    copies: int = 1  # The model has one for each layer, or none if it lacks the block.

    @property
    def names(self) -> list[str]:
        """The name of each copy."""
        return [self.name.format(index) for index in range(self.copies)]


def bias_of(name: str) -> str:
    """Return the name of the bias that goes with a weight."""
    return name.removesuffix(".weight") + ".bias"


def weight_table(config: ModelConfig) -> Iterator[Entry]:
    """List every weight that any model has. Those that this model lacks have no copies."""
    is_raw = config.reads_raw_windows
    reads_table_units = config.has_mask or config.has_known_network
    yield from _only_if(config.window_units and not is_raw, _window_units(config))
    yield from _only_if(is_raw, _raw_window(config))
    yield from _only_if(is_raw and reads_table_units, _table_units(config))
    yield from _only_if(config.has_regression, _regression(config))
    yield from _only_if(config.has_mask, _mask(config))
    yield from _only_if(config.has_known_network, _known_network(config))
    yield from _only_if(config.body, _router(config))
    yield from _only_if(config.body, _experts(config))
    yield from _only_if(config.body, _linear_head(config))
    yield from _only_if(config.has_mask, _attention(config))
    yield from _only_if(config.has_layers, _feed_forward(config))
    yield from _only_if(bool(config.quantiles) and not config.is_seasonal, _quantile_head(config))
    yield from _only_if(config.is_seasonal, _features(config))
    yield from _only_if(config.is_seasonal, _seasonal_head(config))


def _only_if(is_present: bool, entries: Iterable[Entry]) -> Iterator[Entry]:
    for entry in entries:
        yield entry if is_present else entry._replace(copies=0)


def _window_units(config: ModelConfig) -> Iterator[Entry]:
    yield Entry("units.zero", (config.channels, 1))
    yield Entry("units.share", (config.channels, 1))
    yield Entry("units.least", (config.channels, 1))


def _raw_window(config: ModelConfig) -> Iterator[Entry]:
    yield Entry("raw.usual_size", (config.channels, 1))


def _table_units(config: ModelConfig) -> Iterator[Entry]:
    yield Entry("raw.table_mean", (config.channels, 1))
    yield Entry("raw.table_std", (config.channels, 1))


def _regression(config: ModelConfig) -> Iterator[Entry]:
    columns = config.head_config.regression.columns
    yield Entry("raw.regression.low", (columns,))
    yield Entry("raw.regression.high", (columns,))
    yield Entry("raw.regression.stored", (config.channels, columns))
    yield Entry("raw.regression.proportional", (config.channels, 1))


def _mask(config: ModelConfig) -> Iterator[Entry]:
    yield Entry("mask.metric", (config.bins, config.bins), config.channels)


def _known_network(config: ModelConfig) -> Iterator[Entry]:
    features = len(config.cardinalities)
    width = config.known_width
    channels = config.channels
    steps = config.lookback + config.horizon
    cells = config.horizon * channels
    yield Entry("known.numbers.weight", (features, width), steps, biased=True)
    yield Entry("known.categories.weight", (sum(config.cardinalities) + 1, width), steps)
    yield Entry("known.mix.weight", (width, width), steps, biased=True)
    yield Entry("known.effect.weight", (width, 2 * channels), steps, biased=True)
    yield Entry("known.of_step.weight", (3, width), cells)
    yield Entry("known.of_window.weight", (4, width), channels)
    yield Entry("known.of_now.weight", (width, width), config.horizon)
    yield Entry("known.of_past.weight", (width, width), 1)
    yield Entry("known.step", (width, config.horizon))
    yield Entry("known.channel", (width, channels))
    yield Entry("known.deepen.weight", (width, width), cells, biased=True)
    yield Entry("known.correction.weight", (width, 1 + config.increments), cells, biased=True)
    bounds = [Entry("known.low", (features,)), Entry("known.high", (features,))]
    yield from _only_if(config.window_units, bounds)


def _router(config: ModelConfig) -> Iterator[Entry]:
    routed_rows = config.channels if config.channel_independent else 1
    yield Entry("router.hidden", (config.lookback, config.router_width), routed_rows)
    yield Entry("router.logits", (config.router_width, config.experts), routed_rows)


def _experts(config: ModelConfig) -> Iterator[Entry]:
    yield Entry("revin.gain", (config.channels, 1))
    yield Entry("revin.shift", (config.channels, 1))
    yield Entry("experts.weight", (config.lookback, config.experts * config.width), config.channels)
    # These are each expert's bias, and then each expert's column sums.
    yield Entry("experts.offsets", (2 * config.experts, config.width))


def _linear_head(config: ModelConfig) -> Iterator[Entry]:
    yield Entry("head.weight", (config.width, config.horizon), config.channels, biased=True)


def _in_each_layer(
    config: ModelConfig, name: str, shape: Shape, rows: int = 0, biased: bool = True
) -> Entry:
    return Entry(f"layer{{}}.{name}.weight", shape, rows, biased, copies=config.layers)


def _attention(config: ModelConfig) -> Iterator[Entry]:
    square = (config.width, config.width)
    yield _in_each_layer(config, "query", square, config.channels)
    yield _in_each_layer(config, "out", square, config.channels)
    yield _in_each_layer(config, "attention_norm", (config.width,))
    # With one head the tokens are their own keys and values, and `row` lifts a row of scores.
    row = _in_each_layer(config, "row", (config.width, 1))
    key = _in_each_layer(config, "key", square, config.channels)
    value = _in_each_layer(config, "value", square, config.channels, biased=False)
    yield from _only_if(config.heads == 1, [row])
    yield from _only_if(config.heads > 1, [key, value])


def _feed_forward(config: ModelConfig) -> Iterator[Entry]:
    yield _in_each_layer(config, "expand", (config.width, config.ff_width), config.channels)
    yield _in_each_layer(config, "contract", (config.ff_width, config.width), config.channels)
    yield _in_each_layer(config, "output_norm", (config.width,))


def _quantile_head(config: ModelConfig) -> Iterator[Entry]:
    shape = (config.width, config.increments * config.horizon)
    yield Entry("quantile_head.weight", shape, config.channels, biased=True)


def _features(config: ModelConfig) -> Iterator[Entry]:
    tables = tables_of(config)
    series = config.channels
    yield Entry("reader.across_cycles", tables.across_cycles.weights.shape)
    yield Entry("reader.within_cycle", tables.within_cycle.weights.shape)
    yield Entry("reader.fading", tables.fading.shape)
    yield Entry("reader.of_window", tables.of_window.shape, series)
    yield Entry("reader.of_levels", tables.of_levels.shape, series)
    yield Entry("reader.of_phases", tables.of_phases.shape, series * len(tables.phase_rows))


def _seasonal_head(config: ModelConfig) -> Iterator[Entry]:
    head = config.head_config
    wide = head.window_width
    narrow = head.step_width

    # These run once for each series.
    series = config.channels
    inputs = head.statistics + head.window_features
    yield Entry("of_channel", (wide, config.channels))
    of_token = Entry("of_token.weight", (config.width, wide), series, biased=True)
    yield from _only_if(config.body, [of_token])
    yield Entry("seasonal.read.weight", (inputs, wide), series, biased=True)
    yield Entry("seasonal.think.weight", (wide, wide), series, biased=True)
    yield Entry("seasonal.settle.weight", (wide, wide), series, biased=True)
    yield Entry("seasonal.steer.weight", (wide, head.steering), series, biased=True)
    yield Entry("seasonal.carry.weight", (head.window_features, narrow), series)

    # These run once for each step of each series.
    cells = config.channels * config.horizon
    yield Entry("seasonal.step.weight", (head.step_features, narrow), cells, biased=True)
    yield Entry("seasonal.about_steps", (config.horizon, narrow))
    for block in range(head.step_blocks):
        yield Entry(f"seasonal.up.{block}.weight", (narrow, narrow), cells)
        yield Entry(f"seasonal.down.{block}.weight", (narrow, narrow), cells, biased=True)
    yield Entry("seasonal.weigh.weight", (narrow, head.step_features), cells, biased=True)
    yield Entry("seasonal.spread.weight", (narrow, config.increments), cells, biased=True)


def shapes(config: ModelConfig) -> dict[str, Shape]:
    """Return the shape of each weight and each bias that this model has, by name."""
    found = {}
    for entry in weight_table(config):
        for name in entry.names:
            found[name] = entry.shape
            if entry.biased:
                found[bias_of(name)] = entry.shape[-1:]
    return found


def picked(arrays: Mapping[str, Floats], config: ModelConfig) -> Weights:
    """Pick a model's weights out by name, without the idle units that a file may have added."""
    weights = {}
    for name, shape in shapes(config).items():
        stored = arrays.get(name)
        if stored is None or stored.ndim != len(shape) or np.less(stored.shape, shape).any():
            raise ModelFileError(f"the weight {name!r} is absent, or its shape is not {shape}")
        used = tuple(slice(length) for length in shape)
        weights[name] = np.ascontiguousarray(stored[used], np.float32)
    return weights


def multiplications(config: ModelConfig) -> int:
    """Count the multiplications in the matrix products that the graph runs for one window."""
    total = 0
    for entry in weight_table(config):
        total += entry.copies * entry.rows * math.prod(entry.shape)
    if config.has_regression:
        # It multiplies each pair of its columns and its target, in every row.
        kinds = config.head_config.regression.unknowns + 1
        total += config.channels * layout_of(config).rows * kinds**2
    if config.body:
        total += config.channels * config.experts * config.width  # The gates mix the experts.
    if config.has_mask:
        pairs = config.channels**2
        total += config.channels * _spectrum_work(config)
        total += pairs * config.bins  # The mask takes the distances.
        total += pairs * 2 * config.layers * config.width  # Attention scores pairs, and mixes them.
    return total


def largest_tensor(config: ModelConfig, values_per_pair: int = 0) -> int:
    """Count the values that one window has in the graph's largest tensor.

    `values_per_pair` is how many the mask holds for each pair of channels.
    """
    sizes = [entry.rows * max(entry.shape) for entry in weight_table(config) if entry.copies]
    if config.is_seasonal:
        tables = tables_of(config)
        rules = len(tables.across_cycles.weights) * len(tables.within_cycle.weights)
        sizes.append(config.channels * rules * tables.within_cycle.rows)
        sizes.append(config.channels * 2 * tables.layout.rows)  # The bulk reads both sides.
    if config.has_regression:
        kinds = config.head_config.regression.unknowns + 1
        sizes.append(config.channels * kinds * (layout_of(config).rows + config.horizon))
    if config.has_mask:
        # A Gram matrix in float64 takes the room of two float32 values for each pair.
        sizes.append(config.channels**2 * max(config.heads, 2, values_per_pair))
    return max(sizes)


def _spectrum_work(config: ModelConfig) -> int:
    segments = count_segments(config.lookback)
    if segments is None:
        return config.lookback * config.bins
    return two_stage_work(config.lookback, segments)


def count_segments(steps: int) -> int | None:
    """Return how many equal segments make a window's spectrum cheapest, if two stages pay."""
    work = {
        segments: two_stage_work(steps, segments)
        for segments in range(2, _LONGEST_SUM + 1)
        if steps % segments == 0 and 2 * steps // segments <= _LONGEST_SUM
    }
    if not work:
        return None
    best = min(work, key=work.__getitem__)
    one_stage_work = steps**2 / 2
    return best if _WORTH_TWO_STAGES * work[best] <= one_stage_work else None


def two_stage_work(steps: int, segments: int) -> int:
    """Count the multiplications of one spectrum, across its segments and then along them."""
    coarse_frequencies = segments // 2 + 1
    across = 2 * steps
    along = 4 * (steps // segments) ** 2
    return coarse_frequencies * (across + along)
