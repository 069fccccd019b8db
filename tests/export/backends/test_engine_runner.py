"""The engine runner's own logic, against stand-ins. tests/gpu runs the real things."""

import gc

import pytest

from duet_export import BackendError, ConfigError, Forecaster, ModelFileError, ParityError
from duet_export.backends import cuda, engine
from duet_export.backends.cuda_runner import CudaRunner, batch_sizes
from duet_export.backends.registry import open_model
from duet_export.formats.file import ModelFile
from tests.export.backends.runner_contract import TOY, check_model, check_toy_runner, toy
from tests.export.backends.stand_ins import (
    INFO,
    PLAN,
    HostDriver,
    on_the_host,
    stand_in_tensorrt,
    write_stand_in_engine,
)
from tests.support import histories


@pytest.fixture
def driver(monkeypatch):
    stand_in = HostDriver(pytest.importorskip("cuda.bindings.driver"))
    monkeypatch.setattr(cuda, "_driver", lambda: stand_in)
    yield stand_in
    gc.collect()
    assert (stand_in.live, stand_in.depth) == ({}, 0), "GPU resources were leaked"


@pytest.fixture
def load(trained, driver, tmp_path, monkeypatch):
    def loaded(runner=None, loads=True, **info):
        enqueue = on_the_host(driver, runner or open_model(trained.onnx).runner)
        monkeypatch.setattr(engine, "import_tensorrt", lambda _: stand_in_tensorrt(enqueue, loads))
        return open_model(write_stand_in_engine(trained.onnx, tmp_path / "m.engine", **info))

    return loaded


@pytest.mark.parametrize("smallest", [1, 4])
def test_pads_splits_and_frees(load, trained, smallest):
    check_model(load(min_batch=smallest, opt_batch=5), trained.checkpoint)


def test_two_inputs_and_two_outputs_meet_the_contract(driver, monkeypatch):
    module = stand_in_tensorrt(on_the_host(driver, lambda inputs: toy(**inputs)))
    monkeypatch.setattr(engine, "import_tensorrt", lambda _: module)
    program = engine.EngineProgram(ModelFile("engine", PLAN), INFO)
    check_toy_runner(CudaRunner(program, "cuda", TOY, batch_sizes(1, 8)))


def test_every_graph_is_captured_at_load_and_a_batch_takes_the_smallest(load, trained, driver):
    plain, sizes = open_model(trained.onnx).runner, []
    model = load(lambda inputs: sizes.append(len(inputs["history"])) or plain(inputs))
    assert sizes == [8, 6, 4, 3, 2, 1, 4]  # a run before each capture, then the self-test
    driver.failing = "cuStreamBeginCapture"
    model.forecast({"history": histories(trained.checkpoint, 21)})
    assert sizes[7:] == [8, 8, 6]
    assert model.runner.device_seconds(20) == pytest.approx(3 * 0.002)
    assert len(batch_sizes(1, 65_536)) == 32


def test_loading_runs_the_self_test(load, trained):
    plain = open_model(trained.onnx)
    with pytest.raises(ParityError, match="self-test failed"):
        load(lambda inputs: {"forecast": plain.forecast(inputs) + 0.01})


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
