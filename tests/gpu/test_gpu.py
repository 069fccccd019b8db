"""These need an NVIDIA GPU. Run them as `pytest tests/gpu`, which imports no other test file."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from duet_core import Checkpoint, train, tune
from duet_core.training.trainer import Trainer
from duet_export import Forecaster, build_engine, evaluate, export_onnx, verify
from duet_export.backends import engine
from duet_export.backends.gpu import cuda
from duet_export.backends.gpu.cuda_runner import CudaRunner, batch_sizes
from duet_export.backends.onnx_cuda import OnnxProgram
from duet_export.backends.pytorch import TorchProgram, captured_model
from duet_export.backends.registry import open_model
from duet_export.formats.file import ModelFile
from duet_export.formats.signature import Signature
from duet_export.workflows.sample import known_sample
from tests.export.backends.runner_contract import (
    TOY,
    ToyModule,
    check_model,
    check_toy_runner,
    toy_onnx,
)
from tests.export.backends.stand_ins import INFO, PLAN, stand_in_tensorrt
from tests.export.graph.raw_models import BODY, raw_checkpoint
from tests.support import (
    FEATURES,
    SYNTHETIC_CASES,
    TINY,
    histories,
    load_case,
    make_frame,
    random_checkpoint,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(params=[*SYNTHETIC_CASES, "wide", "seasonal", "regression", "network"])
def checkpoint(request):
    if request.param == "wide":
        return random_checkpoint(channels=321, lookback=96, mean=1e6, std=100)
    if request.param == "seasonal":
        return request.getfixturevalue("seasonal").checkpoint
    if request.param == "regression":
        return raw_checkpoint(known=FEATURES, median=True, non_negative=None, windows=100)
    if request.param == "network":
        return raw_checkpoint(known=FEATURES, network=True, windows=100, **BODY)
    return load_case(request.param)[0]


def test_pytorch_under_a_cuda_graph_matches_eager(torch_cuda, host_tf32, checkpoint, tmp_path):
    checkpoint.save(tmp_path / "m.pt")
    check_model(open_model(tmp_path / "m.pt", device="cuda"), checkpoint)


def test_the_compiled_module_matches_eager(torch_cuda, trained):
    from benchmarks.speed import compiled_cuda_graph

    model = compiled_cuda_graph(trained.checkpoint, "cuda", [1])
    history = histories(trained.checkpoint, 1)
    actual = model.run({"history": history}).point
    np.testing.assert_allclose(actual, trained.forecaster.predict(history), rtol=1e-5)
    assert model.runner.device_seconds(1) > 0


def test_onnxruntime_matches_eager(onnxruntime_cuda, checkpoint, tmp_path):
    export_onnx(checkpoint, tmp_path / "m.onnx")
    check_model(open_model(tmp_path / "m.onnx", device="cuda"), checkpoint)


def test_onnxruntime_keeps_fp16_within_its_limits(onnxruntime_cuda, trained, tmp_path):
    export_onnx(trained.pt, tmp_path / "m.onnx", precision="fp16")
    assert verify(tmp_path / "m.onnx", against=trained.pt, device="cuda")["accuracy"]["rms"] <= 0.03


def test_an_engine_matches_eager(builder, checkpoint, tmp_path):
    assert build_engine(checkpoint, tmp_path / "m.engine", builder=builder, max_batch=8)["ran"]
    check_model(open_model(tmp_path / "m.engine"), checkpoint)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("model", ["trained", "shops"])
def test_a_reduced_engine_stays_within_its_limits(builder, precision, model, request, tmp_path):
    trained = request.getfixturevalue(model)
    build_engine(trained.pt, tmp_path / "m.engine", builder=builder, precision=precision)
    assert verify(tmp_path / "m.engine", against=trained.pt)["accuracy"]["rms"] <= 0.03


@pytest.mark.parametrize("kind", ["pt", "onnx"])
@pytest.mark.parametrize("model", ["park", "shops"])
def test_known_values_quantiles_and_totals_reach_the_gpu(request, model, kind):
    request.getfixturevalue("torch_cuda" if kind == "pt" else "onnxruntime_cuda")
    files = request.getfixturevalue(model)
    assert verify(getattr(files, kind), against=files.pt, device="cuda")["parity"]


def test_an_engine_takes_known_values_and_gives_bounds(builder, park, tmp_path):
    assert build_engine(park.pt, tmp_path / "m.engine", builder=builder, level=80)["ran"]


def test_tuning_on_the_gpu_beats_the_baseline(torch_cuda, trained, tmp_path):
    report = tune(trained.csv, tmp_path / "m.pt", horizon=6, minutes=1, device="cuda")
    assert report["model"]["mae"] < min(one["mae"] for one in report["baselines"])


def test_pytorch_takes_two_inputs_and_two_outputs(torch_cuda):
    check_toy_runner(CudaRunner(TorchProgram(ToyModule()), "cuda", TOY, batch_sizes(1, 8)))


def test_onnxruntime_takes_two_inputs_and_two_outputs(onnxruntime_cuda):
    check_toy_runner(CudaRunner(OnnxProgram(toy_onnx()), "cuda", TOY, batch_sizes(1, 8)))


def test_real_buffers_stream_and_graphs_with_a_stand_in_context(gpu, monkeypatch):
    enqueued = []

    def copy_on_the_gpu(addresses, shapes, stream):
        enqueued.append(shapes["x"][0])
        size = 4 * int(np.prod(shapes["x"]))
        cuda.call("cuMemcpyDtoDAsync", addresses["y"], addresses["x"], size, stream)

    monkeypatch.setattr(
        engine.plumbing, "import_tensorrt", lambda _: stand_in_tensorrt(copy_on_the_gpu)
    )
    program = engine.EngineProgram(ModelFile("engine", PLAN), INFO)
    runner = CudaRunner(program, "cuda", Signature({"x": (8,)}, {"y": (8,)}), batch_sizes(1, 4))
    generator = np.random.default_rng(0)
    batches = [generator.random((size, 8), np.float32) for size in (1, 3, 10) * 20]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(lambda x: runner({"x": x})["y"], batches)), batches)
    # Once to warm up and once to capture. Every later run replays the graph.
    assert sorted(enqueued) == [1, 1, 2, 2, 3, 3, 4, 4]
    assert runner.device_seconds(4) > 0
    runner.close()


@pytest.mark.parametrize("mixed_precision", [False, True])
def test_training_repeats_and_its_checkpoint_loads_on_a_cpu(
    torch_cuda, trained, mixed_precision, tmp_path
):
    options = TINY | {"device": "cuda", "epochs": 4, "mixed_precision": mixed_precision}
    first = train(trained.csv, tmp_path / "m.pt", **options)
    torch.testing.assert_close(first.weights, train(trained.csv, **options).weights, rtol=0, atol=0)
    assert all(value.is_cpu for value in Checkpoint.load(tmp_path / "m.pt").weights.values())
    report = evaluate(tmp_path / "m.pt", trained.csv)
    assert report["mse"] < report["baselines"]["seasonal_naive"]["mse"]


def test_a_tensor_on_the_gpu_gets_its_forecast_there(torch_cuda, trained):
    pytest.importorskip("array_api_compat")
    history = histories(trained.checkpoint, 70)
    with Forecaster.load(trained.pt, device="cuda") as model:
        forecast = model.predict(torch.from_numpy(history).cuda().double(), horizon=9)
    assert forecast.is_cuda
    np.testing.assert_allclose(forecast.cpu(), trained.forecaster.predict(history, 9), rtol=1e-5)


def training_job(name):
    """Return a table and the settings that train one kind of model on it, on the GPU."""
    options = {"horizon": 6, "device": "cuda", "epochs": 2}
    if name == "linear":
        return make_frame(1500), options | TINY
    if name == "default":
        return make_frame(1500), options
    frame, _ = known_sample(1500)
    return frame, options | {"known": ["temperature", "weather", "holiday"], "calendar": True}


TRAINING_JOBS = ["linear", "default", "default with known values"]


@pytest.mark.parametrize("job", TRAINING_JOBS[1:])
def test_the_default_model_trains_to_the_same_weights_twice(torch_cuda, job, monkeypatch):
    # The saved weights may be the first ones, if training gained nothing. So each step is compared.
    step = Trainer.step
    runs = []

    def recorded_step(trainer, *arguments, **keywords):
        loss = step(trainer, *arguments, **keywords)
        weights = torch.nn.utils.parameters_to_vector(trainer.model.parameters())
        runs[-1].append(weights.detach().view(torch.int32).sum())
        return loss

    monkeypatch.setattr(Trainer, "step", recorded_step)
    frame, options = training_job(job)
    weights = []
    for _ in range(2):
        runs.append([])
        weights.append(train(frame, **options).weights)
    first_run, second_run = (torch.stack(run).tolist() for run in runs)
    assert len(set(first_run)) > 5
    assert first_run == second_run
    torch.testing.assert_close(weights[0], weights[1], rtol=0, atol=0)


@pytest.mark.parametrize("job", TRAINING_JOBS)
def test_neither_a_training_step_nor_its_batch_waits_for_the_gpu(torch_cuda, job, monkeypatch):
    step = Trainer.step
    losses = []

    def watched_step(trainer, *arguments, **keywords):
        losses.append(step(trainer, *arguments, **keywords))
        # The first step sets up the optimiser. The next three, and their batches, may not wait.
        torch.cuda.set_sync_debug_mode("error" if len(losses) < 4 else "default")
        return losses[-1]

    monkeypatch.setattr(Trainer, "step", watched_step)
    frame, options = training_job(job)
    try:
        train(frame, **options | {"epochs": 1})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(losses) >= 4
    assert torch.stack(losses).isfinite().all()


def test_loading_again_takes_no_new_workspace_for_each_batch_size(torch_cuda, trained):
    captured_model(trained.checkpoint, "cuda").runner.close()
    before = torch.cuda.memory_allocated()
    captured_model(trained.checkpoint, "cuda").runner.close()
    # The runner's new stream takes one workspace, or two with cuBLASLt. Its 12 sizes take none.
    largest_workspace = 32 * 2**20
    assert torch.cuda.memory_allocated() - before < 3 * largest_workspace


def test_bench_times_what_is_there_and_lists_the_rest(torch_cuda, cli, seasonal):
    flags = ("--device", "cuda", "--seconds", 0.05, "--json")
    report = json.loads(cli("bench", seasonal.pt, seasonal.onnx, *flags).stdout)
    assert {"pytorch-literal", "pytorch-cuda-graph"} <= {row["backend"] for row in report["rows"]}
    assert len(report["rows"]) / 2 + len(report["unavailable"]) == 3
    for row in report["rows"]:
        assert row["device_p50_ms"] > 0
        assert row["max_error"] < 1e-3


def test_the_cuda_provider_passes_the_self_test_when_a_user_names_it(onnxruntime_cuda, seasonal):
    with Forecaster.load(seasonal.onnx, providers=["CUDAExecutionProvider"]) as model:
        assert model.self_test()["tolerance_used"] < 1
