"""The real onnxruntime-gpu with no GPU. This checks placement and calls, and no number."""

import json
import os
import subprocess
from pathlib import Path

import onnx
import pytest
from msgspec.structs import replace

from duet_export import export_onnx
from duet_export.graph.folding import fold
from duet_export.graph.writer import write_onnx
from duet_export.reference.self_test import describe
from tests.export.graph.raw_models import BODY, raw_checkpoint
from tests.integration import cuda_stubs
from tests.support import FEATURES, HEAD_ALONE, ROOT, SEASONAL, python, random_checkpoint

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def packages(environment):
    (folder,) = environment("gpu").glob("lib/python*/site-packages")
    return folder


@pytest.fixture(scope="module")
def dry_run(environment, packages, tmp_path_factory):
    (headers,) = environment("cuda-headers").glob("nvidia/cu*/include")
    stubs = cuda_stubs.build(packages, headers, tmp_path_factory.mktemp("stubs"))
    variables = os.environ | {"LD_PRELOAD": " ".join(map(str, stubs)), "PYTHONPATH": str(ROOT)}

    def run(path):
        command = [
            environment("gpu") / "bin/python",
            cuda_stubs.SOURCE.with_name("dry_run.py"),
            path,
        ]
        return subprocess.run(command, capture_output=True, text=True, env=variables, timeout=300)

    return run


def check(done):
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout)
    loading, running = found["loading"], found["running"]
    assert (loading["captures"], loading["broken_captures"]) == (12, 0)
    assert loading["kernels_captured"] > 12 * 20
    # Batches of 1, 5 and 64 + 6: replays alone, on our stream, and no wait on the whole device.
    assert running == dict.fromkeys(running, 0) | {"replays": 4}
    assert found["own stream"]
    assert found["refused"]  # a stubbed run can never pass for a real one


GRAPHS = {
    "one channel": {"channels": 1},
    "direct": {},
    "many heads, joint routing, relu": {
        "heads": 2,
        "channel_independent": False,
        "activation": "relu",
    },
    "gram, two-stage spectrum": {"channels": 20, "lookback": 512},
    "float64 spectrum": {"channels": 401, "lookback": 8},
    "quantiles and totals": {"quantiles": (0.1, 0.5, 0.9), "sums": True, "clipped_channels": (1,)},
    "known values, clipped": {"known": FEATURES, "non_negative": True},
    "seasonal": HEAD_ALONE | {"channels": 1, "non_negative": True},
    "seasonal, with body and known values": SEASONAL | {"known": FEATURES},
}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("graph", GRAPHS)
def test_every_node_is_placed_on_the_gpu_and_captured(dry_run, graph, precision, tmp_path):
    checkpoint = random_checkpoint(windows=256, **GRAPHS[graph])
    export_onnx(checkpoint, tmp_path / "m.onnx", precision=precision)
    check(dry_run(tmp_path / "m.onnx"))


RAW_GRAPHS = {
    "untrained": {"channels": 1, "median": True, "non_negative": None},
    "a long season and a regression": {"long_season": 42, "lookback": 138, "known": FEATURES},
    "a body and a network": BODY | {"known": FEATURES, "network": True},
}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("graph", RAW_GRAPHS)
def test_so_is_a_model_that_reads_raw_windows(dry_run, graph, precision, tmp_path):
    checkpoint = raw_checkpoint(windows=300, **RAW_GRAPHS[graph])
    export_onnx(checkpoint, tmp_path / "m.onnx", precision=precision)
    check(dry_run(tmp_path / "m.onnx"))


def test_so_are_bounds(dry_run, park):
    check(dry_run(park.onnx))


@pytest.mark.parametrize("form", [{"distances": "float64"}, {"split_distances": True}])
def test_so_are_the_finer_masks(dry_run, form, tmp_path):
    checkpoint = random_checkpoint()
    content = write_onnx(fold(checkpoint), replace(describe(checkpoint), **form))
    (tmp_path / "m.onnx").write_bytes(content)
    check(dry_run(tmp_path / "m.onnx"))


def test_a_node_with_no_gpu_kernel_fails_the_dry_run(dry_run, trained, tmp_path):
    model = onnx.load(trained.onnx)
    next(node for node in model.graph.node if node.op_type == "Erf").op_type = "Atanh"
    onnx.save(model, tmp_path / "m.onnx")
    assert "fallback to CPU EP has been explicitly disabled" in dry_run(tmp_path / "m.onnx").stderr


def test_the_gpu_extra_brings_every_library_that_the_provider_loads(environment, packages):
    code = """if True:
        import onnxruntime
        onnxruntime.preload_dlls()
        print(open("/proc/self/maps").read())
    """
    loaded = python(code, executable=environment("gpu") / "bin/python", cwd="/").split()
    from_pip = {Path(path).name for path in loaded if path.startswith(str(packages))}
    needed = set(cuda_stubs.cuda_libraries_needed(packages)) - {"libcuda.so.1"}  # the driver's
    assert len(needed) >= 3
    assert needed | {"libcudnn.so.9"} <= from_pip
