import pytest
import torch

from duet_export import BackendError
from duet_export.backends.gpu.cuda import gpu_name
from duet_export.backends.gpu.trt import MODULES, is_installed


@pytest.fixture
def gpu():
    try:
        return gpu_name(0)
    except BackendError as error:
        pytest.skip(str(error).partition(": ")[2][:60])


@pytest.fixture
def torch_cuda():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")


@pytest.fixture
def onnxruntime_cuda(gpu):
    if "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("onnxruntime-gpu is not installed")


@pytest.fixture(params=MODULES)
def builder(request, gpu):
    if not is_installed(MODULES[request.param]):
        pytest.skip(f"{MODULES[request.param]} is not installed")
    if request.param == "rtx" and "RTX" not in gpu:
        pytest.skip(f"TensorRT-RTX does not target the {gpu}")
    return request.param
