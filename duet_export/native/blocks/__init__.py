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
    features,
    filling,
    forecast,
    full_window,
    interface,
    known,
    known_values,
    mask,
    outputs,
    raw_window,
    readings,
    regression,
    revin,
    router,
    seasonal,
    transformer,
    window,
)
from duet_export.native.declarations import Declarations


def declare_model(
    weights: Weights, metadata: Metadata, rounded: Mapping[str, DenseLayer]
) -> Declarations:
    """Collect the declarations of every block that this model has."""
    c = Declarations(weights, metadata, rounded)
    config = metadata.model
    forecast.declare(c)
    if config.cardinalities:
        known_values.declare(c)
    if config.reads_raw_windows:
        raw_window.declare(c)
        readings.declare(c)
        window.declare(c)
        filling.declare(c)
    else:
        full_window.declare(c)
    if config.has_regression:
        regression.declare(c)
    if config.has_known_network:
        known.declare(c)
    if config.body:
        router.declare(c)
        revin.declare(c)
        experts.declare(c)
    if config.has_mask:
        mask.declare(c)
    if config.has_layers:
        transformer.declare(c)
    if config.is_seasonal:
        features.declare(c)
        seasonal.declare(c)
    outputs.declare(c)
    calendar.declare(c)
    interface.declare(c)
    c.add_table_of_weights()
    return c
