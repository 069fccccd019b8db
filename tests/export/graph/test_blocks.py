"""Each block's output in ONNX Runtime against the same block's in float64 PyTorch.

When the gate fails after a change to the model, the first block that fails here is the cause.
"""

import numpy as np
import pytest
import torch

from duet_export.backends.onnx_session import cpu_session
from duet_export.formats.framing import with_outputs
from duet_export.graph import features, heads, known, network, raw_window
from duet_export.graph.builder import concat
from duet_export.graph.description import metadata_for
from duet_export.graph.folding import fold
from duet_export.graph.precision import Float32Layers
from duet_export.reference import probes
from tests.export.graph.raw_models import BODY, raw_checkpoint
from tests.support import FEATURES

# Each is where the graph's writer is called from, and its name there.
WRITERS = {
    "readings": (raw_window, "find_readings"),
    "bulk": (raw_window, "find_bulk"),
    "regression": (raw_window, "known_effects"),
    "window": (raw_window, "scale_window"),
    "known": (known.KnownNetwork, "_write_effects"),
    "filling": (raw_window, "fill"),
    "router": (raw_window, "route"),
    "mask": (raw_window, "channel_mask"),
    "experts": (heads, "mix_experts"),
    "transformer": (heads, "transform"),
    "features": (heads, "read_features"),
    "head": (heads, "seasonal_head"),
}
MODULES = {
    "readings": "raw.readings",
    "bulk": "raw.bulk",
    "regression": "raw.regression",
    "window": "raw.scaler",
    "filling": "filler",
    "router": "router",
    "mask": "mask",
    "experts": "experts",
    "transformer": "transformer",
    "features": "reader",
    "head": "seasonal",
}


def pairs(ours, theirs, model):
    """Yield each block's name, one of its ONNX values, and the PyTorch tensor of that meaning."""
    readings = theirs["readings"]
    yield "readings", ours["readings"].kept, readings.is_kept
    yield "readings", ours["readings"].voters, readings.voters
    yield "readings", ours["readings"].rests_on_zero, readings.rests_on_zero
    yield "bulk", ours["bulk"].low, theirs["bulk"].low
    yield "bulk", ours["bulk"].width, theirs["bulk"].width
    yield "regression", ours["regression"][1], theirs["regression"][:, -model.config.horizon :]
    for field in ("values", "weights", "spread", "zero"):
        yield "window", getattr(ours["window"], field), getattr(theirs["window"], field)
    yield "window", concat(ours["window"].statistics, 1), theirs["window"].statistics
    yield "known", ours["known"].shift, theirs["known"].shift
    yield "known", ours["known"].factor, theirs["known"].factor
    yield "filling", ours["filling"], theirs["filling"]
    yield "router", ours["router"], theirs["router"].gates
    yield "mask", ours["mask"], theirs["mask"] > model.config.threshold
    yield "experts", ours["experts"], theirs["experts"]
    norm = model.transformer.norm  # Its gain and shift are folded into the heads.
    yield "transformer", ours["transformer"], (theirs["transformer"] - norm.bias) / norm.weight

    read, reach = theirs["features"], model.config.head_config.reach
    yield "features", concat(ours["features"].statistics, 1), read.statistics
    yield "features", ours["features"].window_experts, read.window_experts / reach
    yield "features", ours["features"].step_experts, read.step_experts.transpose(0, 1) / reach
    point, log_increments = theirs["head"]
    yield "head", ours["head"].point, point
    yield "head", ours["head"].log_increments, log_increments - read.unit.log()[..., None]


@pytest.fixture(scope="module")
def compared():
    """The ONNX and the PyTorch values of each block, for a model that has every block."""
    settings = BODY | {"channels": 3, "long_season": 18, "mean": 2.0}
    checkpoint = raw_checkpoint(FEATURES, network=True, **settings)
    metadata = metadata_for(checkpoint)
    inputs = probes.ordinary(metadata, 4, seed=0).inputs
    inputs["history"][1, 20:45] = np.nan
    inputs["history"][2, 60, 0] += 40
    inputs["history"][3, 50, 1] = 1e6

    ours, theirs = {}, {}

    def recording(results, block, function):
        def record(*arguments):
            result = function(*arguments)
            results.setdefault(block, result)
            return result

        return record

    with pytest.MonkeyPatch.context() as patch:
        for block, (home, name) in WRITERS.items():
            patch.setattr(home, name, recording(ours, block, getattr(home, name)))
        layers = Float32Layers(fold(checkpoint))
        network.write_network(layers, metadata)

    model = checkpoint.module(reference=True).double()
    for block, name in MODULES.items():
        module = model.get_submodule(name)
        module.forward = recording(theirs, block, module.forward)
    model.known.effects = recording(theirs, "known", model.known.effects)
    checkpoint.raw_module(model).outputs(inputs)
    with torch.no_grad():
        found = list(pairs(ours, theirs, model))

    values = {f"value{index}": value.op("Identity") for index, (_, value, _) in enumerate(found)}
    signature = type(metadata.signature)(metadata.signature.inputs, dict.fromkeys(values, ()))
    graph = layers.graph.model(signature, values)
    del graph.graph.output[:]  # Their shapes are left to the runtime.
    actual = cpu_session(with_outputs(graph.SerializeToString(), values)).run(list(values), inputs)
    return [
        (block, value.ravel(), tensor.double().numpy().ravel())
        for (block, _, tensor), value in zip(found, actual, strict=True)
    ]


def test_the_seasonal_rules_of_an_exactly_periodic_series_have_no_rounding_error(monkeypatch):
    checkpoint = raw_checkpoint(lookback=138)
    rules, write = [], features._rules
    monkeypatch.setattr(features, "_rules", lambda *given: rules.append(write(*given)) or rules[0])
    graph = network.write_network(Float32Layers(fold(checkpoint)), metadata_for(checkpoint))
    name = rules[0][0].name
    history = np.tile(np.random.default_rng(0).normal(size=(20, 6, 2)), (1, 23, 1)).astype("f4")
    session = cpu_session(with_outputs(graph.SerializeToString(), [name]))
    (residuals,) = session.run([name], {"history": history})
    assert residuals[:, 0].all()
    assert not residuals[:, 1:].any()


@pytest.mark.parametrize("block", WRITERS)
def test_a_block_gives_what_pytorch_gives(compared, block):
    of_block = [(actual, expected) for name, actual, expected in compared if name == block]
    assert of_block
    for actual, expected in of_block:
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
