"""Arrays on the GPU, with host memory standing in for it. tests/gpu runs the real thing."""

import gc
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from duet_export import DataError, Forecaster
from duet_export.backends.gpu import dlpack
from tests.support import histories


@pytest.fixture
def model(load, tmp_path, monkeypatch):
    load().runner.close()
    monkeypatch.setattr(dlpack, "_CUDA", 1)  # DLPack's number for the CPU
    export, streams = torch.Tensor.__dlpack__, []
    monkeypatch.setattr(
        torch.Tensor, "__dlpack__", lambda self, stream: streams.append(stream) or export(self)
    )
    with Forecaster.load(tmp_path / "m.engine") as forecaster:
        forecaster.streams = streams
        yield forecaster


@pytest.mark.parametrize("horizon", [None, 4, 15])
@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x,
        lambda x: x[0],
        lambda x: x.double().requires_grad_(),
        lambda x: x.to(torch.int16),
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.cat([x, x], 1),
    ],
)
def test_a_tensor_gives_a_tensor_and_nothing_crosses_to_the_host(
    model, trained, driver, arrange, horizon
):
    history = arrange(torch.from_numpy(histories(trained.checkpoint, 21)))
    driver.calls.clear()
    forecast = model.predict(history, horizon)
    assert not {"cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync"} & set(driver.calls)
    assert set(model.streams) < set(driver.live)  # the producer was told of our stream
    expected = trained.forecaster.predict(history.detach().numpy(), horizon)
    torch.testing.assert_close(forecast, torch.from_numpy(expected))


class Bare:
    def __init__(self, array):
        self.__dlpack_device__ = array.__dlpack_device__
        self.__dlpack__ = lambda stream: array.__dlpack__()


def test_any_dlpack_array_gets_one_back_that_outlives_the_model(model, trained, driver):
    history = histories(trained.checkpoint, 3)
    result = np.from_dlpack(model.predict(Bare(history)))
    model.close()
    gc.collect()
    assert len(driver.live) == 1
    np.testing.assert_allclose(result, trained.forecaster.predict(history), rtol=1e-6)


def test_what_cannot_be_read_as_it_lies_is_refused(model, trained):
    history = histories(trained.checkpoint, 3)
    for wrong, phrase in (
        (Bare(history.astype("f8")), "contiguous float32"),
        (Bare(np.asfortranarray(history)), "contiguous float32"),
        (Bare(history[:, 1:].copy()), r"must be \['batch', 24, 3\], got \[3, 23, 3\]"),
        (torch.ones(3, 23, 3), "at least 24 rows"),
        (torch.ones(24, 3, dtype=torch.bool), "floats or integers"),
        (torch.full((24, 3), torch.nan), "not finite"),
    ):
        with pytest.raises(DataError, match=phrase):
            model.predict(wrong)
    with pytest.raises(DataError, match="history is on cuda:0, and the model on cpu"):
        trained.forecaster.predict(torch.from_numpy(history))


def test_a_capsule_names_the_gpu():
    array = dlpack.DeviceArray(4096, (2, 3), 5, None)
    assert dlpack.DeviceArray.borrow(array, 1).index == dlpack.gpu_of(array) == 5
    capsule = array.__dlpack__(stream=1, max_version=(1, 0))
    assert (dlpack._tensor_in(capsule).device_type, dlpack._tensor_in(capsule).data) == (2, 4096)


def test_a_tensor_is_borrowed_with_its_own_gpu_current(model, trained, monkeypatch):
    entered = []
    monkeypatch.setattr(torch.cuda, "device_of", lambda one: nullcontext(entered.append(one.shape)))
    model.predict(torch.from_numpy(histories(trained.checkpoint, 2)))
    assert entered == [(2, 24, 3)]
