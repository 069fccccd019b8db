"""The engine runner's own logic, against stand-ins. tests/gpu runs the real things."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest

from duet_export import (
    BackendError,
    ConfigError,
    Forecaster,
    ModelFileError,
    ParityError,
    export_onnx,
)
from duet_export.backends import engine, onnx_cuda
from duet_export.backends.gpu import cuda, trt
from duet_export.backends.gpu.cuda_runner import CudaRunner, batch_sizes
from duet_export.backends.gpu.trt import RuntimeCache
from duet_export.backends.onnx_session import cpu_session
from duet_export.backends.registry import open_model
from duet_export.formats.file import ModelFile
from duet_export.workflows import engine as building
from duet_export.workflows import machine
from tests.export.backends.runner_contract import TOY, check_model, check_toy_runner, toy
from tests.export.backends.stand_ins import (
    INFO,
    PLAN,
    on_the_host,
    stand_in_tensorrt,
    write_stand_in_engine,
)
from tests.support import histories, random_checkpoint


@pytest.mark.parametrize("smallest", [1, 4])
def test_pads_splits_and_frees(load, trained, smallest):
    check_model(load(min_batch=smallest, opt_batch=5), trained.checkpoint)


def test_two_inputs_and_two_outputs_meet_the_contract(driver, monkeypatch):
    module = stand_in_tensorrt(on_the_host(driver, lambda inputs: toy(**inputs)))
    monkeypatch.setattr(engine.plumbing, "import_tensorrt", lambda _: module)
    program = engine.EngineProgram(ModelFile("engine", PLAN), INFO)
    check_toy_runner(CudaRunner(program, "cuda", TOY, batch_sizes(1, 8)))


def test_every_graph_is_captured_at_load_and_a_batch_takes_the_smallest(load, trained, driver):
    plain, sizes = open_model(trained.onnx).runner, []
    model = load(lambda inputs: sizes.append(len(inputs["history"])) or plain(inputs))
    assert sizes == [8, 6, 4, 3, 2, 1, 4]  # a run before each capture, then the self-test
    driver.failing = "cuStreamBeginCapture"
    model.run({"history": histories(trained.checkpoint, 21)})
    assert sizes[7:] == [8, 8, 6]
    assert model.runner.device_seconds(20) == pytest.approx(3 * 0.002)
    assert len(batch_sizes(1, 65_536)) == 32


def test_loading_runs_the_self_test(load, trained):
    plain = open_model(trained.onnx)
    with pytest.raises(ParityError, match="self-test failed"):
        load(lambda inputs: {"forecast": plain.run(inputs).point + 0.01})


def test_an_engine_from_elsewhere_says_how_to_rebuild(load):
    with pytest.raises(ModelFileError, match="10.0.1 on Another GPU.*11.0.0 on Host. Rebuild it"):
        load(loads=False)


@pytest.mark.parametrize(
    "call", ["cuStreamCreate", "cuMemAlloc", "cuMemHostAlloc", "cuGraphLaunch"]
)
def test_a_failed_cuda_call_is_named_and_leaks_nothing(load, driver, call):
    driver.failing = call
    with pytest.raises(BackendError, match=f"{call} failed with CUDA_ERROR_OUT_OF_MEMORY"):
        load()


def test_an_engine_needs_a_gpu_and_its_own_metadata(trained, tmp_path):
    path = write_stand_in_engine(trained.onnx, tmp_path / "m.engine")
    with pytest.raises(BackendError, match="cannot use cuda:99"):
        Forecaster.load(path, device="cuda:99")
    with pytest.raises(ConfigError, match="only on a GPU"):
        Forecaster.load(path, device="cpu")
    with pytest.raises(ModelFileError, match="needs the .json file"):
        Forecaster.load(path.read_bytes())
    with pytest.raises(ModelFileError, match="does not match"):
        Forecaster.load(path.read_bytes()[:-1], metadata=tmp_path / "m.engine.json")


def test_no_two_runners_capture_at_once_and_none_waits_on_the_whole_device(load, trained, driver):
    plain, held = open_model(trained.onnx).runner, []

    def run(inputs):
        with ThreadPoolExecutor(1) as other_thread:
            held.append(other_thread.submit(_is_held).result())
        return plain(inputs)

    load(run)
    assert held == [True] * 6 + [False]  # while capturing, and not while forecasting
    assert "cuCtxSynchronize" not in driver.calls


def test_no_forgotten_runner_is_collected_during_a_capture(load, trained, driver):
    plain = open_model(trained.onnx).runner
    collecting = []

    def run(inputs):
        collecting.append(gc.isenabled())
        return plain(inputs)

    load(run)
    assert collecting == [False] * 6 + [True]  # Only the self-test runs outside the captures.
    driver.failing = "cuMemHostAlloc"
    with pytest.raises(BackendError):
        load()
    assert gc.isenabled()


def test_device_time_starts_behind_an_untimed_launch(load, driver):
    runner = load().runner
    driver.calls.clear()
    runner.device_seconds(1)
    timed = [name for name in driver.calls if name in ("cuGraphLaunch", "cuEventRecord")]
    assert timed == ["cuGraphLaunch", "cuEventRecord", "cuGraphLaunch", "cuEventRecord"]


def test_an_engine_of_other_channels_is_kept_with_its_metadata(
    trained, driver, tmp_path, monkeypatch
):
    other = tmp_path / "other.onnx"
    export_onnx(random_checkpoint(channels=2), other)
    path = write_stand_in_engine(other, tmp_path / "m.engine")
    earlier = ModelFile.read(path)
    module = stand_in_tensorrt(on_the_host(driver, open_model(trained.onnx).runner))
    monkeypatch.setattr(engine.plumbing, "import_tensorrt", lambda _: module)
    monkeypatch.setattr(building.trt, "choose_builder", lambda _: "tensorrt")
    monkeypatch.setattr(building.trt, "build_plan", lambda *_: (PLAN + b" anew", "11"))
    building.build_engine(trained.onnx, path, max_batch=2)
    kept = ModelFile.read(tmp_path / "m.previous.engine")
    assert (kept.content, kept.sidecar) == (earlier.content, earlier.sidecar)
    assert ModelFile.read(path).metadata.table.channels == ("a", "b", "c")


def _is_held():
    if free := cuda.CAPTURING.acquire(blocking=False):
        cuda.CAPTURING.release()
    return not free


def test_rtx_kernels_are_kept_beside_the_engine_and_offered_to_the_next_load(tmp_path, caplog):
    offered = []
    cache = SimpleNamespace(deserialize=offered.append, serialize=lambda: b"kernels")
    settings = SimpleNamespace(create_runtime_cache=lambda: cache, set_runtime_cache=offered.append)
    for _ in range(2):
        RuntimeCache(settings, tmp_path / "m.engine").save()
    assert offered == [cache, b"kernels", cache]
    caplog.set_level("INFO")
    RuntimeCache(settings, tmp_path / "absent" / "m.engine").save()
    assert "compiles its kernels again" in caplog.text


@pytest.mark.slow
def test_bench_all_builds_an_engine_for_each_batch(cli, trained, driver, monkeypatch):
    runner, built = open_model(trained.onnx).runner, []
    module = stand_in_tensorrt(on_the_host(driver, runner))
    monkeypatch.setattr(engine.plumbing, "import_tensorrt", lambda _: module)
    monkeypatch.setattr(building.trt, "choose_builder", lambda _: "tensorrt")
    monkeypatch.setattr(
        building.trt, "build_plan", lambda *given: built.append(given[2]) or (PLAN, "11")
    )
    clocks = "1755 MHz, 1980 MHz, 2619 MHz, 2619 MHz\n"
    monkeypatch.setattr(
        machine, "subprocess", SimpleNamespace(check_output=lambda *_, **__: clocks)
    )
    flags = ("--all", "--device", "cuda", "--batch", 1, "--batch", 3, "--seconds", 0, "--json")
    report = json.loads(cli("bench", trained.pt, *flags).stdout)
    assert built == [(1, 1, 1), (1, 3, 3)] * 3
    precisions = ("fp32", "fp16", "int8")
    timed = [(row["model"], row["batch"]) for row in report["rows"] if "engine" in row["model"]]
    assert timed == [(f"engine {p} for batch {n}", n) for n in (1, 3) for p in precisions]
    assert {"device_p50_ms", "device_p95_ms", "device_p99_ms"} <= report["rows"][-1].keys()
    assert len(report["rows"]) / 2 + len(report["unavailable"]) == 7
    assert (report["machine"]["gpu"], report["machine"]["driver_cuda"]) == ("Host", "13.2")
    assert report["gpu_clocks"]["clocks.sm"] == "1755 MHz"


def test_an_rtx_engine_on_a_data_centre_gpu_names_the_other_builder(load, driver):
    driver.capability = 9
    with pytest.raises(BackendError, match="does not target the Host.*builder='tensorrt'"):
        load(builder="rtx")


@pytest.mark.parametrize(
    ("capability", "runs"), [(70, False), (89, True), (100, False), (120, True)]
)
def test_rtx_goes_by_compute_capability_and_not_by_name(capability, runs):
    with nullcontext() if runs else pytest.raises(BackendError):
        trt.check_rtx_runs_on("L4", capability)


def test_a_broken_capture_keeps_its_own_error_and_runs_without_a_graph(driver, caplog):
    runs = []

    def enqueue():
        if driver.capture is not None:
            driver.failing = "cuStreamEndCapture"
            raise BackendError("TensorRT's own error")
        runs.append(1)

    with closing(cuda.Gpu("cuda")) as gpu, gpu.current():
        launch = gpu.capture(enqueue)
        driver.capture = None
        launch()
    assert len(runs) == 2
    assert "whose capture failed: TensorRT's own error" in caplog.text


@pytest.mark.parametrize(
    ("version", "graphs"), [("1.22.0", False), ("1.29.1", False), ("1.30.0", True)]
)
def test_onnx_runtime_gets_cuda_graphs_only_from_1_30(
    version, graphs, trained, driver, monkeypatch, caplog
):
    asked, file = [], ModelFile.read(trained.onnx)
    session = cpu_session(file.content)
    monkeypatch.setattr(onnx_cuda.onnxruntime, "__version__", version)
    monkeypatch.setattr(onnx_cuda, "cuda_session", lambda *given: asked.append(given[3]) or session)
    with closing(cuda.Gpu("cuda")) as gpu, gpu.current():
        onnx_cuda.OnnxProgram(file).load(gpu, file.metadata.signature, 1)
    assert asked == [graphs]
    assert ("without CUDA graphs" in caplog.text) != graphs
