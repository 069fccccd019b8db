"""`to_module` under PyTorch's three tracers, and in a researcher's own loop."""

import copy
import io
from functools import partial

import numpy as np
import pytest
import torch

from duet_core import Checkpoint, train
from duet_export import ConfigError, DataError, Forecaster, evaluate, export_onnx
from duet_export.backends.onnx_cpu import cpu_session
from duet_export.backends.runner import LoadedModel
from duet_export.graph.writer import ungated_graph
from duet_export.parity.exact import ExactGate
from duet_export.parity.gate import pass_gate
from duet_export.reference import probes
from duet_export.reference.self_test import describe
from tests.support import (
    FEATURES,
    RAW,
    RAW_HEAD_ALONE,
    SEASONAL,
    TINY,
    calibrated,
    histories,
    load_case,
    random_checkpoint,
)

QUANTILES = {"quantiles": (0.1, 0.5, 0.9), "window_units": True, "windows": 60}
KINDS = {
    "imported": lambda: load_case("toy")[0],
    "joint channels": lambda: load_case("joint_channels")[0],
    "near copies": lambda: load_case("near_copies")[0],
    "large experts": lambda: random_checkpoint(lookback=600, width=64, heads=4),
    "known values": lambda: random_checkpoint(known=FEATURES, mean=1e4, std=50),
    "quantiles": lambda: calibrated(random_checkpoint(channels=1, experts=1, top_k=1, **QUANTILES)),
    "seasonal": lambda: calibrated(random_checkpoint(channels=1, windows=60, **RAW_HEAD_ALONE)),
    "seasonal, with body and known values": lambda: random_checkpoint(known=FEATURES, **RAW),
    "seasonal of format 4": lambda: random_checkpoint(
        known=FEATURES, non_negative=True, **SEASONAL
    ),
    "totals": lambda: calibrated(
        random_checkpoint(known=FEATURES, sums=True, non_negative=True, **QUANTILES)
    ),
}


def dynamic_batch(example):
    return [{0: torch.export.Dim.DYNAMIC} for _ in example]


def by_onnx_export(module, example, dynamo=True):
    names, file = ["history", "known"][: len(example)], io.BytesIO()
    if dynamo:
        program = torch.onnx.export(module, example, dynamic_shapes=dynamic_batch(example))
        content = program.model_proto.SerializeToString()
    else:
        axes = {name: {0: "batch"} for name in names}
        torch.onnx.export(module, example, file, input_names=names, dynamic_axes=axes, dynamo=False)
        content = file.getvalue()
    session = cpu_session(content)
    return lambda *given: session.run(None, dict(zip(names, map(np.asarray, given), strict=True)))


TRACERS = {
    "eager": lambda module, _: module,
    "export": lambda module, example: torch.export.export(
        module, example, dynamic_shapes=dynamic_batch(example)
    ).module(),
    "jit": torch.jit.trace,
    "onnx": by_onnx_export,
    "onnx by TorchScript": partial(by_onnx_export, dynamo=False),
}


def traced_model(checkpoint, tracer):
    """The traced program, as a gate takes it. Its example is a batch of two."""
    metadata = describe(checkpoint)
    example = tuple(map(torch.tensor, probes.ordinary(metadata, 2, seed=9).inputs.values()))
    program = tracer(checkpoint.to_module(), example)

    @torch.no_grad()
    def run(inputs):
        outputs = program(*map(torch.tensor, inputs.values()))
        arrays = [np.asarray(one) for one in ([outputs] if torch.is_tensor(outputs) else outputs)]
        assert {one.dtype for one in arrays} == {np.dtype("float32")}
        return dict(zip(metadata.signature.outputs, arrays, strict=True))

    return LoadedModel(run, metadata)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "tracer",
    [pytest.param(one, marks=[pytest.mark.slow] * (one in ("export", "onnx"))) for one in TRACERS],
)
def test_a_traced_program_passes_the_fp32_gate_at_any_batch(kind, tracer):
    checkpoint = KINDS[kind]()
    gate = ExactGate(checkpoint, checkpoint.validation)
    parity = pass_gate(traced_model(checkpoint, TRACERS[tracer]), gate)["parity"]
    assert parity["batch_sizes"][:2] == [1, 3]
    assert parity["tolerance_used"] <= 1


def test_one_output_is_a_bare_tensor_and_several_are_the_files_in_order(trained, shops):
    history = histories(trained.checkpoint, 2)
    forecast = trained.checkpoint.to_module()(torch.tensor(history)).detach()
    np.testing.assert_allclose(forecast, trained.forecaster.predict(history), rtol=1e-5)
    history = shops.history[:, -28:].astype(np.float32)
    expected = cpu_session(shops.onnx.read_bytes()).run(None, {"history": history})[:3]
    for own, theirs in zip(
        shops.checkpoint.to_module()(torch.tensor(history)), expected, strict=True
    ):
        np.testing.assert_allclose(own.detach(), theirs, rtol=1e-3, atol=0.05)


def test_a_module_still_runs_after_its_buffers_are_cast(seasonal):
    history = histories(seasonal.checkpoint, 2)
    point, *_ = seasonal.checkpoint.to_module().float()(torch.tensor(history))
    np.testing.assert_allclose(point.detach(), seasonal.forecaster.predict(history), atol=1e-3)


def test_a_failed_trace_leaves_no_state_behind():
    checkpoint = random_checkpoint(lookback=31)  # a size that no other test has run
    module, history = checkpoint.to_module(), torch.tensor(histories(checkpoint, 2))

    class Branching(torch.nn.Sequential):
        def forward(self, history):
            return 1 if super().forward(history).sum() > 0 else 0

    with pytest.raises(Exception, match="data-dependent"):
        torch.export.export(Branching(module), (history,))
    expected = Forecaster.load(ungated_graph(checkpoint)).predict(history.numpy())
    for forecast in (
        module(history).detach(),
        Forecaster.load(checkpoint.to_bytes()).predict(history),
    ):
        np.testing.assert_allclose(forecast, expected, atol=1e-4)


def test_a_loop_of_ones_own_leads_back_to_a_verified_file(trained, tmp_path):
    start = train(trained.csv, epochs=1, **TINY | {"learning_rate": 1e-6})
    module = start.to_module().train()
    optimiser = torch.optim.Adam(module.parameters(), 0.01)
    windows = torch.tensor(trained.history[:1000], dtype=torch.float32).unfold(0, 30, 1).mT
    torch.manual_seed(0)
    for _ in range(60):
        batch = windows[torch.randint(len(windows), (32,))]
        forecast, balance_loss = module(batch[:, :24])
        optimiser.zero_grad()
        ((forecast - batch[:, 24:]).abs().mean() + balance_loss).backward()
        optimiser.step()
    assert module.model.mask.metric.grad.any()  # through the sampled mask

    checkpoint = Checkpoint.from_module(copy.deepcopy(module), data=trained.frame)
    export_onnx(checkpoint, tmp_path / "m.onnx")
    before = evaluate(Forecaster.load(start.to_bytes()), trained.csv, level=[80])
    after = evaluate(tmp_path / "m.onnx", trained.csv, level=[80])
    assert after["mse"] < 0.1 * before["mse"]
    assert after["intervals"]["80"]["coverage"] == pytest.approx(80, abs=8)
    assert after["seen"]["windows"] == 0


def test_a_module_holds_none_of_the_tables_rows_and_shares_no_weight(trained):
    module = trained.checkpoint.to_module()
    assert module.source.validation is None
    module.model.head.weight.data.zero_()
    assert trained.checkpoint.weights["head.weight"].any()


def test_mistakes_are_named(trained, park):
    with pytest.raises(DataError, match=r"must be \[\[24, 3\]\]"):
        trained.checkpoint.to_module()(torch.zeros(2, 3, 24))
    with pytest.raises(DataError, match=r"\[30, 5\]"):
        park.checkpoint.to_module()(torch.zeros(2, 24, 1))
    with pytest.raises(ConfigError, match="that to_module gave"):
        Checkpoint.from_module(torch.nn.Linear(1, 1), data=trained.frame)
