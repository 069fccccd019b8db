"""The benchmark shapes, as untrained checkpoints over made-up series."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from msgspec.structs import replace

from duet_core import train
from duet_core.config import ModelConfig, resolve
from duet_core.data.known import Feature, cardinalities
from duet_core.data.schema import Scaler, Schema
from duet_core.data.windows import Windows
from duet_core.model.duet import Duet
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.setup import NO_ROUTER
from duet_export.graph.weights import multiplications

_NAMES = ("channels", "lookback", "width", "ff_width", "layers", "heads")
SHAPES = {
    "etth1": (7, 96, 512, 512, 2, 8),
    "weather": (21, 512, 256, 256, 2, 1),
    "electricity": (321, 512, 512, 1024, 4, 1),
    "traffic": (862, 336, 512, 1024, 4, 1),
    "default": (7, 96, 64, 128, 2, 1),
    "plain": (1, 168, 64, 128, 2, 1),
    "known": (1, 168, 64, 128, 2, 1),
    "compressed": (7, 96, 32, 32, 1, 1),
}
# What `train` makes of an hourly table by default: its channels, its horizon, and whether DUET's
# body stays, as it may where there are several channels.
SEASONAL = {"hourly": (1, 24, False), "hourly7": (7, 96, False), "hourly7-body": (7, 96, True)}
NAMES = [*SHAPES, *SEASONAL]
_DAY_AHEAD = {"router_width": 64, "horizon": 24}
_OTHER_SETTINGS = {
    "default": {"router_width": 64},
    "plain": _DAY_AHEAD,
    "known": _DAY_AHEAD,
    "compressed": NO_ROUTER,
}
# As for a table of bike hires: six numbers, the weather's kind, the hour and the weekday.
_KNOWN = (
    *(Feature(f"number {index}", "number") for index in range(6)),
    Feature("weather", "category", ("clear", "mist", "rain", "other")),
    Feature("hour", "calendar", tuple(range(24))),
    Feature("weekday", "calendar", tuple(range(7))),
)


def _hourly_rows(count: int, channels: int, generator: np.random.Generator) -> np.ndarray:
    time = np.arange(count)[:, None]
    rows = sum(
        generator.uniform(0.3, 1, channels) * np.sin(2 * np.pi * time / period + phase)
        for period in (24, 168)
        for phase in [generator.uniform(0, 7, channels)]
    ) + generator.normal(0, 0.3, (count, channels))
    return (50 + 10 * rows).astype(np.float32)


def _seasonal(channels: int, horizon: int, body: bool) -> Checkpoint:
    rows = _hourly_rows(6000, channels, np.random.default_rng(0))
    frame = pd.DataFrame(
        rows, pd.date_range("2024-01-01", periods=len(rows), freq="h", name="time")
    )
    return train(frame.add_prefix("y"), horizon=horizon, body=body, epochs=int(body))


def make_checkpoint(shape: str, **changes: Any) -> Checkpoint:
    """Speed does not depend on the weights' values, so a linear model's are random."""
    if shape in SEASONAL:
        return _seasonal(*SEASONAL[shape])
    settings = dict(zip(_NAMES, SHAPES[shape], strict=True)) | {"horizon": 96, "top_k": 2}
    features = _KNOWN if shape == "known" else ()
    settings |= _OTHER_SETTINGS.get(shape, {}) | {"cardinalities": cardinalities(features)}
    config, training = resolve(settings | changes, "authors")
    torch.manual_seed(0)
    model = Duet(config)
    for layer in model.experts.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.reset_parameters()  # fresh experts are all alike, which would flatter int8

    generator = np.random.default_rng(0)
    count, channels = 320, config.channels
    rows = _hourly_rows(config.lookback + config.horizon + count - 1, channels, generator)
    known = None
    if features:
        columns = [generator.integers(0, levels or 3, len(rows)) for levels in config.cardinalities]
        known = np.stack(columns, 1).astype(np.float32)
    return Checkpoint(
        config=config,
        training=training,
        weights=model.state_dict(),
        scaler=Scaler.fit(rows).with_known(features),
        schema=replace(Schema.unnamed(channels), known=features),
        validation=Windows(rows, np.arange(count), config.lookback, config.horizon, known=known),
    )


def flops(config: ModelConfig) -> int:
    """The matrix work that the graph does for one window."""
    return 2 * multiplications(config)
