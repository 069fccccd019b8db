"""The engine runner's own logic, against stand-ins. tests/gpu runs the real things."""

import gc

import pytest

from duet_export import BackendError, ConfigError, Forecaster, ModelFileError, ParityError
from duet_export.runtime import cuda, engine_runner
from duet_export.runtime.buckets import batch_sizes
from tests.export.runner_contract import check_runner
from tests.export.stand_ins import HostDriver, host_tensorrt, write_stand_in_engine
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
    def loaded(runner=trained.forecaster.predict, loads=True, **info):
        module = host_tensorrt(driver, runner, loads)
        monkeypatch.setattr(engine_runner, "import_tensorrt", lambda _: module)
        return Forecaster.load(write_stand_in_engine(trained.onnx, tmp_path / "m.engine", **info))

    return loaded


@pytest.mark.parametrize("smallest", [1, 4])
def test_pads_splits_and_frees(load, trained, smallest):
    check_runner(load(min_batch=smallest, opt_batch=5)._live(), trained.checkpoint)


def test_the_number_of_graphs_is_bounded(load, trained):
    model = load()
    for size in range(1, 30):
        model.predict(histories(trained.checkpoint, size))
    assert sorted(model._live()._graphs) == [1, 2, 3, 4, 6, 8]
    assert model._live().device_seconds(20) == pytest.approx(3 * 0.002)
    assert len(batch_sizes(1, 65_536)) == 32


def test_loading_runs_the_self_test(load, trained):
    with pytest.raises(ParityError, match="self-test failed"):
        load(lambda history: trained.forecaster.predict(history) + 0.01)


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
