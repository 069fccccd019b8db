"""The sizes at which a graph changes form, and the largest batch that it takes at once."""

from duet_core.config import ModelConfig
from duet_export.formats.metadata import Metadata
from duet_export.graph.spectrum import spectrum_work

# With more channels, over 2% of windows hold a pair within float32's rounding of the threshold.
FLOAT32_CHANNELS = 400
DIFFERENCES_AT_ONCE = 2**25  # of one window; the direct form writes more of them in blocks
_LARGEST_TENSOR = 2**28  # float32 values: 1 GiB


def default_max_batch(metadata: Metadata) -> int:
    """The largest power of two, up to 64, whose biggest tensor stays under 1 GiB."""
    config = metadata.model
    pairs = config.channels**2
    per_row = max(config.lookback, config.experts * config.width, config.ff_width)
    if config.known_levels:
        one_hot = (config.lookback + config.horizon) * max(
            sum(config.known_levels), config.known_width
        )
        per_row = max(per_row, config.horizon * config.known_width, one_hot // config.channels)
    tensors = [config.channels * per_row, pairs * max(config.heads, 2)]
    if metadata.distances != "gram" and not metadata.split_distances:
        tensors.append(min(pairs * config.bins, DIFFERENCES_AT_ONCE))
    fitting = min(max(_LARGEST_TENSOR // max(tensors), 1), 64)
    return 1 << (fitting.bit_length() - 1)


def multiplications(config: ModelConfig) -> int:
    """In the matrix products that the graph runs for one window."""
    routing = config.router_width * (config.lookback + config.experts)
    a_row = config.width * (config.experts * (config.lookback + 1) + config.horizon)
    a_row += routing if config.channel_independent else routing // config.channels
    if config.channels > 1:
        projections = 2 if config.heads == 1 else 4
        layer = projections * config.width + 2 * config.ff_width + 2 * config.channels
        a_row += config.layers * config.width * layer
        a_row += spectrum_work(config.lookback) + config.bins * (config.bins + config.channels)
    total = config.channels * a_row
    if levels := config.known_levels:
        width = config.known_width
        a_step = (len(levels) + width) * (sum(levels) + width) + 2 * width * config.channels
        total += (config.lookback + config.horizon) * a_step
        total += config.horizon * width * (width + config.channels * (width + 4))
    return total
