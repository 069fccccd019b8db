"""The names and shapes of a model's tensors. All are float32, with the batch as first axis."""

import math
from dataclasses import dataclass

import numpy as np

from duet_core.data.arrays import Float32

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

    def empty_outputs(self, batch: int) -> dict[str, Float32]:
        """Allocate the outputs of a batch."""
        return {name: np.empty((batch, *shape), np.float32) for name, shape in self.outputs.items()}
