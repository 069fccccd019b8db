"""A whole model as plain data, from which a graph can be written without PyTorch."""

from dataclasses import dataclass, field

from duet_core.config import ModelConfig, TrainConfig
from duet_core.data.arrays import Float32
from duet_core.data.bands import Intervals, QuantileCalibration
from duet_core.data.schema import Origin, Scaler, Schema

# Each setting that training chose has a short phrase that says why it has its value.
Reasons = dict[str, str]

# The arrays have the names and shapes of the PyTorch model's state dict.
ArrayWeights = dict[str, Float32]


@dataclass(frozen=True, kw_only=True)
class ArrayModel:
    """A model whose weights are NumPy arrays. Its fields mean what a `Checkpoint`'s do."""

    config: ModelConfig
    training: TrainConfig
    schema: Schema
    scaler: Scaler = field(repr=False)
    weights: ArrayWeights = field(repr=False)
    reasons: Reasons = field(default_factory=dict, repr=False)
    intervals: Intervals | None = field(default=None, repr=False)
    calibration: QuantileCalibration | None = field(default=None, repr=False)
    origin: Origin | None = field(default=None, repr=False)
