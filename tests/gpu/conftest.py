from contextlib import closing
from pathlib import Path

import pytest
import torch

from duet_export import BackendError
from duet_export.backends.gpu.cuda import Gpu, gpu_name
from duet_export.backends.gpu.trt import MODULES, check_rtx_runs_on, is_installed


def pytest_collection_modifyitems(items):
    """A GPU machine is often offline, and may lack what writing a file needs."""
    missing = [package for package in ("boltons", "filelock") if not is_installed(package)]
    for item in items:
        is_here = item.path.parent == Path(__file__).parent
        if missing and is_here and "tmp_path_factory" in item.fixturenames:
            item.add_marker(pytest.mark.skip(f"writing a file needs {' and '.join(missing)}"))


# These last for the session, so that a test skips before any model is trained for it.
@pytest.fixture(scope="session")
def gpu():
    try:
        return gpu_name(0)
    except BackendError as error:
        pytest.skip(str(error).partition(": ")[2][:60])


@pytest.fixture(scope="session")
def torch_cuda():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")


@pytest.fixture
def host_tf32():
    """Turn TF32 on, as a host program might. PyTorch refuses the deletion that monkeypatch uses."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    yield
    matmul.fp32_precision = before


@pytest.fixture(scope="session")
def onnxruntime_cuda(gpu):
    if "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("onnxruntime-gpu is not installed")


@pytest.fixture(scope="session", params=list(MODULES))
def builder(request, gpu):
    if not is_installed(MODULES[request.param]):
        pytest.skip(f"{MODULES[request.param]} is not installed")
    if request.param == "rtx":
        with closing(Gpu("cuda")) as device:
            try:
                check_rtx_runs_on(device.name, device.compute_capability)
            except BackendError as error:
                pytest.skip(str(error))
    return request.param
