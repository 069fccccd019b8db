"""How much arithmetic a graph does. Needs no onnx."""

from duet_core.config import ModelConfig

# ONNX Runtime cuts longer sums into blocks that can differ between columns. Copies of a channel
# would then no longer get the very same spectrum.
_LONGEST_SUM = 128
_WORTH_TWO_STAGES = 3  # times less arithmetic, to pay for two transposes


def multiplications(config: ModelConfig) -> int:
    """In the matrix products that the graph runs for one window."""
    routing = config.router_width * (config.lookback + config.experts)
    outputs = config.horizon * (1 + config.gap_rows)
    a_row = config.width * (config.experts * (config.lookback + 1) + outputs)
    a_row += routing if config.channel_independent else routing // config.channels
    if config.has_layers:
        a_row += 2 * config.layers * config.width * config.ff_width
    if config.channels > 1:
        projections = 2 if config.heads == 1 else 4
        layer = projections * config.width + 2 * config.channels
        a_row += config.layers * config.width * layer
        a_row += spectrum_work(config.lookback) + config.bins * (config.bins + config.channels)
    total = config.channels * a_row
    if levels := config.known_levels:
        width = config.known_width
        a_step = (len(levels) + width) * (sum(levels) + width) + 2 * width * config.channels
        total += (config.lookback + config.horizon) * a_step
        total += config.horizon * width * (width + config.channels * (width + 4 + config.gap_rows))
    return total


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


def spectrum_work(steps: int) -> int:
    """The multiplications for one row, in float32."""
    segments = count_segments(steps)
    return _two_stage_work(steps, segments) if segments else steps * (steps // 2 + 1)
