"""The names and shapes of a model's tensors. All are float32, with the batch as first axis."""

import math
from dataclasses import dataclass

import numpy as np

from duet_core.data.arrays import Float32
from duet_core.data.tensors import FORECAST

Shapes = dict[str, tuple[int, ...]]  # of one window, by name


@dataclass(frozen=True)
class Signature:
    """The shapes of one window's inputs and outputs, by name."""

    inputs: Shapes
    outputs: Shapes

    @property
    def tensors(self) -> Shapes:
        """The inputs and the outputs together."""
        return self.inputs | self.outputs

    @property
    def values(self) -> int:
        """How many numbers go in and come out for one window."""
        return sum(math.prod(shape) for shape in self.tensors.values())

    @property
    def stacked_outputs(self) -> dict[str, int | slice]:
        """Where each output lies along the second axis of a library's one array of outputs."""
        places: dict[str, int | slice] = {FORECAST: 0}
        start = 1
        for name, shape in list(self.outputs.items())[1:]:
            places[name], start = slice(start, start + shape[0]), start + shape[0]
        return places

    @property
    def stacked_shape(self) -> tuple[int, ...]:
        """The shape of one window in that array."""
        others = sum(shape[0] for name, shape in self.outputs.items() if name != FORECAST)
        return (1 + others, *self.outputs[FORECAST])

    def empty_outputs(self, batch: int) -> dict[str, Float32]:
        """Allocate the outputs of a batch."""
        return {name: np.empty((batch, *shape), np.float32) for name, shape in self.outputs.items()}
