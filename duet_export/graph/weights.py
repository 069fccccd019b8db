"""The one table of a folded model's weights, and the work and the memory that follow from it.

The ONNX writer, the reader of ONNX files and the C writer all go by it. Matrices are
`[inputs, outputs]`, so every product reads left to right. Names are those in released ONNX files.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Float32, Floats
from duet_core.errors import ModelFileError
from duet_core.model.constants import STEP_WIDTH, WINDOW_WIDTH
from duet_core.model.lags import SCATTERS, STEP_EXPERTS, WINDOW_EXPERTS, tables_of

Weights = dict[str, Float32]

# ONNX Runtime cuts longer sums into blocks that can differ between columns. Copies of a channel
# would then no longer get the very same spectrum.
_LONGEST_SUM = 128
_WORTH_TWO_STAGES = 3  # times less arithmetic, to pay for two transposes


class Entry(NamedTuple):
    """One weight. In its name, `{}` stands for the number of a layer."""

    name: str
    shape: tuple[int, ...]
    rows: int = 0  # how many a window multiplies by it, if it is a dense layer
    biased: bool = False  # whether NAME.bias goes with NAME.weight
    copies: int = 1  # in this model: one for each layer, or none if it lacks the block

    @property
    def names(self) -> list[str]:
        return [self.name.format(index) for index in range(self.copies)]


def bias_of(name: str) -> str:
    return name.removesuffix(".weight") + ".bias"


def _block(copies: int, *entries: Entry) -> Iterator[Entry]:
    return (entry._replace(copies=int(copies)) for entry in entries)


def weight_table(config: ModelConfig) -> Iterator[Entry]:
    """List every weight that any model has."""
    channels, width, experts = config.channels, config.width, config.experts
    floor = (Entry(f"units.{name}", (channels, 1)) for name in ("zero", "share", "least"))
    yield from _block(config.window_units, *floor)
    yield from _block(config.has_mask, Entry("mask.metric", (config.bins, config.bins), channels))
    yield from _block(bool(config.cardinalities), *_of_known_values(config))
    bounds = (Entry(f"known.{name}", (len(config.cardinalities),)) for name in ("low", "high"))
    yield from _block(bool(config.cardinalities) and config.window_units, *bounds)
    routed = channels if config.channel_independent else 1
    yield from _block(
        config.body,
        Entry("router.hidden", (config.lookback, config.router_width), routed),
        Entry("router.logits", (config.router_width, experts), routed),
        Entry("revin.gain", (channels, 1)),
        Entry("revin.shift", (channels, 1)),
        Entry("experts.weight", (config.lookback, experts * width), channels),
        Entry("experts.offsets", (2 * experts, width)),  # their biases, then their column sums
        Entry("head.weight", (width, config.horizon), channels, biased=True),
    )
    yield from _of_layers(config)
    shape = width, config.increments * config.horizon
    head = Entry("quantile_head.weight", shape, channels, biased=True)
    yield from _block(bool(config.quantiles) and not config.is_seasonal, head)
    yield from _block(config.is_seasonal, *_of_seasonal_head(config))
    of_token = Entry("of_token.weight", (width, WINDOW_WIDTH), channels, biased=True)
    yield from _block(config.is_seasonal and config.body, of_token)


def _of_seasonal_head(config: ModelConfig) -> Iterator[Entry]:
    table, rows, cells = tables_of(config), config.channels, config.channels * config.horizon
    wide, narrow, experts = WINDOW_WIDTH, STEP_WIDTH, WINDOW_EXPERTS + 1
    yield Entry("reader.across_cycles", table.across_cycles.weights.shape)
    yield Entry("reader.within_cycle", table.within_cycle.weights.shape)
    yield Entry("reader.fading", table.fading.shape)
    yield Entry("reader.of_window", table.of_window.shape, rows)
    yield Entry("reader.of_levels", table.of_levels.shape, rows)
    yield Entry("reader.of_phases", table.of_phases.shape, rows * len(table.phase_rows))
    yield Entry("of_channel", (wide, rows))
    for name in ("read", "think", "settle"):
        yield Entry(f"seasonal.{name}.weight", (wide, wide), rows, biased=True)
    yield Entry("seasonal.steer.weight", (wide, 4 * narrow + experts), rows, biased=True)
    yield Entry("seasonal.carry.weight", (experts, narrow), rows)
    yield Entry("seasonal.step.weight", (STEP_EXPERTS + SCATTERS, narrow), cells, biased=True)
    yield Entry("seasonal.about_steps", (config.horizon, narrow))
    for block in range(2):
        yield Entry(f"seasonal.up.{block}.weight", (narrow, narrow), cells)
        yield Entry(f"seasonal.down.{block}.weight", (narrow, narrow), cells, biased=True)
    yield Entry("seasonal.weigh.weight", (narrow, STEP_EXPERTS + SCATTERS), cells, biased=True)
    yield Entry("seasonal.spread.weight", (narrow, config.increments), cells, biased=True)


def _of_layers(config: ModelConfig) -> Iterator[Entry]:
    width, attending = config.width, config.layers * config.has_mask

    def part(name: str, *shape: int, biased: bool = True) -> Entry:
        return Entry(f"layer{{}}.{name}.weight", shape, config.channels * (len(shape) > 1), biased)

    square = width, width
    yield from _block(
        attending, part("query", *square), part("out", *square), part("attention_norm", width)
    )
    # With one head the tokens are their own keys and values, and `row` lifts a row of scores.
    yield from _block(attending * (config.heads == 1), part("row", width, 1)._replace(rows=0))
    yield from _block(
        attending * (config.heads > 1), part("key", *square), part("value", *square, biased=False)
    )
    yield from _block(
        config.layers * config.has_layers,
        part("expand", width, config.ff_width),
        part("contract", config.ff_width, width),
        part("output_norm", width),
    )


def _of_known_values(config: ModelConfig) -> Iterator[Entry]:
    features, width, channels = len(config.cardinalities), config.known_width, config.channels
    steps, cells = config.lookback + config.horizon, config.horizon * channels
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


def picked(arrays: Mapping[str, Floats], config: ModelConfig) -> Weights:
    """Pick a model's weights out by name, without the idle units that a file may have added."""
    weights = {}
    for entry in weight_table(config):
        shapes = dict.fromkeys(entry.names, entry.shape)
        shapes |= {bias_of(name): entry.shape[-1:] for name in entry.names if entry.biased}
        for name, shape in shapes.items():
            stored = arrays.get(name, np.zeros(()))
            if stored.ndim != len(shape) or np.less(stored.shape, shape).any():
                raise ModelFileError(f"the weight {name!r} is absent, or its shape is not {shape}")
            weights[name] = np.ascontiguousarray(stored[tuple(map(slice, shape))], np.float32)
    return weights


def multiplications(config: ModelConfig) -> int:
    """Count those in the matrix products that the graph runs for one window."""
    total = sum(one.copies * one.rows * math.prod(one.shape) for one in weight_table(config))
    a_channel = config.experts * config.width * config.body  # the gates' mixing
    if config.has_mask:
        segments, steps = count_segments(config.lookback), config.lookback
        a_channel += _two_stage_work(steps, segments) if segments else steps * config.bins
        a_channel += config.channels * (config.bins + 2 * config.layers * config.width)
    return total + config.channels * a_channel


def largest_tensor(config: ModelConfig, a_pair: int = 0) -> int:
    """Count a window's values in it. `a_pair` is how many the mask holds for two channels."""
    of_layers = max(one.rows * max(one.shape) for one in weight_table(config) if one.copies)
    lagged = 24 * len(tables_of(config).fading) * config.channels if config.is_seasonal else 0
    return max(
        of_layers, lagged, config.has_mask * config.channels**2 * max(config.heads, 2, a_pair)
    )


def count_segments(steps: int) -> int | None:
    """The cheapest way to cut a window into equal segments, if any way is worth it."""
    work = {
        count: _two_stage_work(steps, count)
        for count in range(2, _LONGEST_SUM + 1)
        if steps % count == 0 and 2 * steps // count <= _LONGEST_SUM
    }
    best = min(work, key=work.__getitem__, default=None)
    return best if best and _WORTH_TWO_STAGES * work[best] <= steps**2 / 2 else None


def _two_stage_work(steps: int, segments: int) -> int:
    return (segments // 2 + 1) * (2 * steps + 4 * (steps // segments) ** 2)
