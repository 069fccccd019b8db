"""What every runner must do, on any device and with any tensors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from duet_core.data.arrays import select
from duet_export.formats.file import ModelFile
from duet_export.formats.signature import Signature
from duet_export.graph.builder import Builder
from duet_export.parity.exact import ExactGate
from duet_export.reference import probes
from tests.support import assert_parity, forecast

# No model has these names, and no two of the tensors are alike in shape.
TOY = Signature({"left": (3, 2), "right": (2, 5)}, {"product": (3, 5), "turned": (5, 2)})


def toy(left, right):
    return {"product": left @ right, "turned": right.swapaxes(1, 2) * 2}


class ToyModule(torch.nn.Module):
    def forward(self, **inputs):
        return tuple(toy(**inputs).values())


def toy_onnx():
    graph = Builder()
    left, right = graph.input("left"), graph.input("right")
    outputs = {"product": left @ right, "turned": right.transpose(0, 2, 1) * 2}
    return ModelFile("onnx", graph.model(TOY, outputs).SerializeToString())


def check_toy_runner(runner):
    generator = np.random.default_rng(0)
    inputs = {  # whole numbers, so that every runner's sums are exact
        name: generator.integers(-9, 9, (150, *shape)).astype(np.float32)
        for name, shape in reversed(TOY.inputs.items())
    }
    np.testing.assert_equal(runner(inputs), toy(**inputs))
    _check_ownership_and_threads(runner, inputs)


def check_against_float64(model, checkpoint):
    """The gate raises on a fault. The comparison after it does not trust the gate."""
    ExactGate(checkpoint, checkpoint.validation)(model)
    inputs = probes.ordinary(model.metadata, 4, seed=11).inputs
    expected = forecast(checkpoint.module(reference=True).double(), checkpoint.scaler, **inputs)
    assert_parity(model.runner(inputs)["forecast"], expected, checkpoint.scaler)


def check_model(model, checkpoint):
    check_against_float64(model, checkpoint)
    _check_ownership_and_threads(model.runner, probes.ordinary(model.metadata, 150, 5).inputs)


def _check_ownership_and_threads(runner, inputs):
    def copied(tensors):
        return {name: array.copy() for name, array in tensors.items()}

    untouched, first = copied(inputs), runner(select(inputs, slice(5)))
    kept = copied(first)
    assert {(one.dtype, one.flags.writeable) for one in first.values()} == {(np.dtype("f4"), True)}
    runner(select(inputs, slice(5, 10)))
    np.testing.assert_equal(first, kept)  # the caller owns what it was given
    np.testing.assert_equal(inputs, untouched)

    batches = [select(inputs, slice(size)) for size in (1, 2, 5, 7, 64, 150)] * 3
    expected = [runner(batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(runner, batches)), expected)
    runner.close()
    runner.close()
