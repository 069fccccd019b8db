"""The shapes that the speed benchmarks time, as checkpoints over made-up series."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from msgspec.structs import replace

from duet_core import Checkpoint, train
from duet_core.config import ModelConfig, resolve
from duet_core.data.known import Feature, cardinalities
from duet_core.data.schema import Scaler, Schema
from duet_core.data.windows import Windows
from duet_core.model.duet import Duet
from duet_export.graph.weights import multiplications


class LinearShape(NamedTuple):
    """The settings of a model with the linear head. The defaults are those of `--head linear`."""

    channels: int
    lookback: int
    horizon: int = 96
    width: int = 64
    ff_width: int = 128
    layers: int = 2
    heads: int = 1
    router_width: int = 64
    experts: int = 4
    top_k: int = 2


class SeasonalShape(NamedTuple):
    """What `train` is given for an hourly table. It chooses everything else."""

    channels: int
    horizon: int
    body: bool


# The first four are the paper's, for the tables of those names.
LINEAR = {
    "etth1": LinearShape(7, 96, width=512, ff_width=512, heads=8, router_width=256),
    "weather": LinearShape(21, 512, width=256, ff_width=256, router_width=256),
    "electricity": LinearShape(321, 512, width=512, ff_width=1024, layers=4, router_width=256),
    "traffic": LinearShape(862, 336, width=512, ff_width=1024, layers=4, router_width=256),
    "default": LinearShape(7, 96),
    "plain": LinearShape(1, 168, horizon=24),
    "known": LinearShape(1, 168, horizon=24),
    "compressed": LinearShape(
        7, 96, width=32, ff_width=32, layers=1, router_width=1, experts=1, top_k=1
    ),
}
SEASONAL = {
    "hourly": SeasonalShape(channels=1, horizon=24, body=False),
    "hourly7": SeasonalShape(channels=7, horizon=96, body=False),
    "hourly7-body": SeasonalShape(channels=7, horizon=96, body=True),
}
NAMES = [*LINEAR, *SEASONAL]

# These are the known values of the shape `known`, as a table of bike hires has them.
_BIKE_FEATURES = (
    *(Feature(f"number {index}", "number") for index in range(6)),
    Feature("weather", "category", ("clear", "mist", "rain", "other")),
    Feature("hour", "calendar", tuple(range(24))),
    Feature("weekday", "calendar", tuple(range(7))),
)

# The gate of int8 needs 288 real windows.
_WINDOWS = 320

# This is enough for the seasonal head's whole lookback, in each part of the table.
_SEASONAL_ROWS = 6000


def make_checkpoint(shape: str, **changes: Any) -> Checkpoint:
    """Make a model of a named shape. `changes` replace settings of a linear one."""
    if shape in SEASONAL:
        return _seasonal_checkpoint(SEASONAL[shape])
    features = _BIKE_FEATURES if shape == "known" else ()
    return _linear_checkpoint(LINEAR[shape]._replace(**changes), features)


def flops(config: ModelConfig) -> int:
    """Count the graph's matrix work for one window. Each multiplication has its addition."""
    return 2 * multiplications(config)


def _hourly_rows(count: int, channels: int, generator: np.random.Generator) -> np.ndarray:
    """Return `[count, channels]` of a daily and a weekly wave with noise, around a level of 50."""
    hours = np.arange(count)[:, None]
    waves = np.zeros((count, channels))
    for period in (24, 168):
        phase = generator.uniform(0, 7, channels)
        amplitude = generator.uniform(0.3, 1, channels)
        waves += amplitude * np.sin(2 * np.pi * hours / period + phase)
    noise = generator.normal(0, 0.3, (count, channels))
    return (50 + 10 * (waves + noise)).astype(np.float32)


def _seasonal_checkpoint(shape: SeasonalShape) -> Checkpoint:
    rows = _hourly_rows(_SEASONAL_ROWS, shape.channels, np.random.default_rng(0))
    times = pd.date_range("2024-01-01", periods=len(rows), freq="h", name="time")
    frame = pd.DataFrame(rows, times).add_prefix("y")
    # Only a trained model has a body.
    epochs = 1 if shape.body else 0
    return train(frame, horizon=shape.horizon, body=shape.body, epochs=epochs)


def _linear_checkpoint(shape: LinearShape, features: tuple[Feature, ...]) -> Checkpoint:
    """Speed does not depend on the weights' values, so they are random."""
    settings = {**shape._asdict(), "cardinalities": cardinalities(features)}
    config, training = resolve(settings, "authors")
    torch.manual_seed(0)
    model = Duet(config)
    # Fresh experts are all alike, which would flatter int8.
    for layer in model.experts.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.reset_parameters()

    generator = np.random.default_rng(0)
    count = config.lookback + config.horizon + _WINDOWS - 1
    rows = _hourly_rows(count, config.channels, generator)
    known = None
    if features:
        # A category takes each of its codes, and a number takes three values.
        columns = [generator.integers(0, codes or 3, count) for codes in config.cardinalities]
        known = np.stack(columns, axis=1).astype(np.float32)
    starts = np.arange(_WINDOWS)
    return Checkpoint(
        config=config,
        training=training,
        weights=model.state_dict(),
        scaler=Scaler.fit(rows).with_known(features),
        schema=replace(Schema.unnamed(config.channels), known=features),
        validation=Windows(rows, starts, config.lookback, config.horizon, known=known),
    )
