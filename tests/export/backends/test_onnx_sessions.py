"""A user's providers and options, and files that another tool has fixed to one batch size."""

import warnings
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.tools.onnx_model_utils import fix_output_shapes, make_dim_param_fixed

from duet_export import Forecaster, ParityError, verify
from duet_export.backends import onnx_cuda, onnx_session
from duet_export.backends.onnx_session import CPU_PROVIDER, CUDA_PROVIDER
from duet_export.backends.registry import open_model
from duet_export.formats.file import ModelFile

TENSORRT_PROVIDER = "TensorrtExecutionProvider"


def with_fixed_batch(source, target, size):
    """Edit a file as ONNX Runtime's make_dynamic_shape_fixed does."""
    model = onnx.load(source)
    make_dim_param_fixed(model.graph, "batch", size)
    fix_output_shapes(model)
    onnx.save(model, target)
    return target


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("kind", ["seasonal", "park"])
def test_a_file_with_a_fixed_batch_takes_any_batch(kind, size, request, tmp_path):
    files = request.getfixturevalue(kind)
    path = with_fixed_batch(files.onnx, tmp_path / "fixed.onnx", size)
    assert verify(path)["self_test"]["tolerance_used"] < 1
    inputs = files.checkpoint.validation.exactly(7).inputs()
    actual = open_model(path).runner(inputs)
    for name, expected in open_model(files.onnx).runner(inputs).items():
        np.testing.assert_allclose(actual[name], expected, rtol=1e-5, atol=1e-4)
    assert onnx_cuda._batch_sizes(ModelFile.read(path)) == [size]


def test_providers_that_were_added_to_the_options_are_kept(trained):
    options = onnxruntime.SessionOptions()
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == CPU_PROVIDER]
    options.add_provider_for_devices(devices, {})
    # ONNX Runtime warns if a list of providers overrides them.
    with warnings.catch_warnings(record=True, action="always") as caught:
        Forecaster.load(trained.onnx, session_options=options)
    assert [str(warning.message) for warning in caught] == []


@pytest.fixture
def nvidia(monkeypatch):
    """Make ONNX Runtime seem to have NVIDIA's providers. Its sessions still run on the CPU."""
    seen = SimpleNamespace(providers=None, preloaded=False, error=0.0)

    class Session(onnxruntime.InferenceSession):
        def __init__(self, content, options, providers, **_):
            seen.providers = providers
            super().__init__(content, options, providers=[CPU_PROVIDER])

        def get_providers(self):
            return [CUDA_PROVIDER, TENSORRT_PROVIDER]

        def run(self, *arguments):
            return [array + np.float32(seen.error) for array in super().run(*arguments)]

    def preload():
        seen.preloaded = True

    runtime = onnx_session.onnxruntime
    monkeypatch.setattr(runtime, "InferenceSession", Session)
    monkeypatch.setattr(runtime, "preload_dlls", preload)
    monkeypatch.setattr(runtime, "get_available_providers", lambda: Session.get_providers(None))
    return seen


@pytest.mark.parametrize(
    ("given", "settings"),
    [
        (CUDA_PROVIDER, {"use_tf32": "0"}),
        ([(CUDA_PROVIDER, {"device_id": 1})], {"use_tf32": "0", "device_id": 1}),
        ([(CUDA_PROVIDER, {"use_tf32": 1})], {"use_tf32": 1}),
    ],
)
def test_the_cuda_provider_gets_its_libraries_and_no_tf32(trained, nvidia, given, settings):
    Forecaster.load(trained.onnx, providers=given)
    assert nvidia.providers == [(CUDA_PROVIDER, settings)]
    assert nvidia.preloaded


def test_a_failed_self_test_on_a_gpu_provider_names_tf32(trained, nvidia):
    nvidia.error = 0.01
    with pytest.raises(ParityError, match="self-test failed.*NVIDIA_TF32_OVERRIDE=0.*--noTF32"):
        Forecaster.load(trained.onnx, providers=[TENSORRT_PROVIDER])
