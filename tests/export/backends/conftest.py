import gc

import pytest

from duet_export.backends import engine
from duet_export.backends.gpu import cuda
from duet_export.backends.registry import open_model
from tests.export.backends.stand_ins import (
    HostDriver,
    on_the_host,
    stand_in_tensorrt,
    write_stand_in_engine,
)


@pytest.fixture
def driver(monkeypatch):
    stand_in = HostDriver(pytest.importorskip("cuda.bindings.driver"))
    monkeypatch.setattr(cuda, "_driver", lambda: stand_in)
    yield stand_in
    gc.collect()
    assert (stand_in.live, stand_in.depth, stand_in.retained) == ({}, 0, 0), (
        "GPU resources were leaked"
    )


@pytest.fixture
def load(trained, driver, tmp_path, monkeypatch):
    def loaded(runner=None, loads=True, **info):
        enqueue = on_the_host(driver, runner or open_model(trained.onnx).runner)
        monkeypatch.setattr(
            engine.plumbing, "import_tensorrt", lambda _: stand_in_tensorrt(enqueue, loads)
        )
        return open_model(write_stand_in_engine(trained.onnx, tmp_path / "m.engine", **info))

    return loaded
