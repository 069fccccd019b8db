"""The sizes at which a graph changes form, and the largest batch that it takes at once."""

from duet_export.formats.metadata import Metadata
from duet_export.graph.mask_form import mask_form

DIFFERENCES_AT_ONCE = 2**25  # of one window; the direct form writes more of them in blocks
_LARGEST_TENSOR = 2**28  # float32 values: 1 GiB


def default_max_batch(metadata: Metadata) -> int:
    """The largest power of two, up to 64, whose biggest tensor stays under 1 GiB."""
    config = metadata.model
    pairs = config.channels**2
    per_row = max(config.lookback, config.experts * config.width, config.ff_width)
    per_row = max(per_row, config.gap_rows * config.horizon)
    if config.known_levels:
        steps = config.lookback + config.horizon
        one_hot = steps * max(sum(config.known_levels), config.known_width)
        per_row = max(per_row, config.horizon * config.known_width, one_hot // config.channels)
    tensors = [config.channels * per_row, pairs * max(config.heads, 2)]
    if mask_form(metadata).by_differences:
        tensors.append(min(pairs * config.bins, DIFFERENCES_AT_ONCE))
    fitting = min(max(_LARGEST_TENSOR // max(tensors), 1), 64)
    return 1 << (fitting.bit_length() - 1)
