"""The names and shapes of a model's inputs and outputs."""

import math
from dataclasses import dataclass

import numpy as np

from duet_core.data.arrays import FORECAST, Float32

Shapes = dict[str, tuple[int, ...]]  # Each tensor's shape for one window, by the tensor's name.


@dataclass(frozen=True)
class Signature:
    """The shapes of one window's inputs and outputs. A tensor has a batch axis before these."""

    inputs: Shapes
    outputs: Shapes

    @property
    def tensors(self) -> Shapes:
        """The inputs, and then the outputs."""
        return self.inputs | self.outputs

    @property
    def values(self) -> int:
        """How many numbers go in and come out for one window."""
        return sum(math.prod(shape) for shape in self.tensors.values())

    @property
    def stacked_outputs(self) -> dict[str, int | slice]:
        """Where each output lies along the second axis of a library's one array of outputs.

        The forecast comes first. Each other output takes a place for each quantile or level.
        """
        places: dict[str, int | slice] = {FORECAST: 0}
        start = 1
        for name, shape in self.outputs.items():
            if name != FORECAST:
                places[name] = slice(start, start + shape[0])
                start += shape[0]
        return places

    @property
    def stacked_shape(self) -> tuple[int, ...]:
        """The shape of one window in that array, `[arrays, horizon, channels]`."""
        others = sum(shape[0] for name, shape in self.outputs.items() if name != FORECAST)
        return (1 + others, *self.outputs[FORECAST])

    def empty_outputs(self, batch: int) -> dict[str, Float32]:
        """Allocate the outputs of a batch, for a runner to fill."""
        return {name: np.empty((batch, *shape), np.float32) for name, shape in self.outputs.items()}
