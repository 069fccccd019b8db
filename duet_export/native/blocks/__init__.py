"""What each block of the C needs: its macros, its buffers, and any weights in a form of its own.

Each module here goes with the header of its name in `c/`. A buffer's description starts with its
axes. A series is one channel of one window, and a step is one time.
"""

from collections.abc import Mapping

from duet_export.formats.metadata import Metadata
from duet_export.graph.weights import Weights
from duet_export.native.blob import DenseLayer
from duet_export.native.blocks import (
    calendar,
    experts,
    forecast,
    interface,
    known,
    mask,
    outputs,
    reader,
    revin,
    router,
    seasonal,
    transformer,
)
from duet_export.native.declarations import Declarations


def declare_model(
    weights: Weights, metadata: Metadata, rounded: Mapping[str, DenseLayer]
) -> Declarations:
    """Collect the declarations of every block that this model has."""
    c = Declarations(weights, metadata, rounded)
    config = metadata.model
    forecast.declare(c)
    revin.declare(c)
    if config.body:
        router.declare(c)
        experts.declare(c)
    if config.has_mask:
        mask.declare(c)
    if config.has_layers:
        transformer.declare(c)
    if config.is_seasonal:
        reader.declare(c)
        seasonal.declare(c)
    if forecast.has_known_network(config):
        known.declare(c)
    outputs.declare(c)
    calendar.declare(c)
    interface.declare(c)
    c.add_table_of_weights()
    return c
