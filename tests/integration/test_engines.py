import json
import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest

from duet_export import BackendError, build_engine, engine, export_onnx, plan
from duet_export.runtime.cuda import gpu_name
from tests.support import CASES, ROOT, load_case, python, random_checkpoint

pytestmark = pytest.mark.integration
trt = pytest.importorskip("tensorrt_rtx")


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """Every graph that reaches TensorRT. None may hold float64."""
    seen = []

    def recording(content, *arguments):
        seen.append(onnx.shape_inference.infer_shapes(onnx.load_from_string(content)).graph)
        return plan.build_plan(content, *arguments)

    monkeypatch.setattr(engine, "build_plan", recording)
    yield seen
    for graph in seen:
        assert onnx.TensorProto.DOUBLE not in {
            v.type.tensor_type.elem_type for v in graph.value_info
        }


@pytest.fixture
def no_gpu():
    try:
        gpu_name(0)
    except BackendError:
        return
    pytest.skip("needs a machine without a GPU")


def with_windows(checkpoint):
    """The reference cases bring no rows, so make some in their units."""
    config = checkpoint.config
    sizes = {name: getattr(config, name) for name in ("lookback", "horizon", "channels")}
    donor = random_checkpoint(windows=300, **sizes)
    rows = checkpoint.scaler.unscale(donor.scaler.scale(donor.validation.values))
    return replace(checkpoint, validation=replace(donor.validation, values=rows))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("case", [*CASES, "lookback 512", "862 channels"])
def test_real_engines_build(case, precision, tmp_path, graphs):
    if case in CASES:
        checkpoint = with_windows(load_case(case)[0])
    elif case == "lookback 512":  # its spectrum comes in two stages
        checkpoint = random_checkpoint(lookback=512, windows=300)
    else:
        checkpoint = random_checkpoint(channels=862, lookback=48, windows=300)
    path = tmp_path / "m.engine"
    report = build_engine(checkpoint, path, precision=precision, builder="rtx", opt_batch=2)
    assert report["bytes"] == path.stat().st_size > 1000
    assert b"duet_export" not in path.read_bytes()[:4096]  # a plain plan
    beside = json.loads(Path(f"{path}.json").read_text())
    assert (beside["precision"], beside["engine"]["version"]) == (precision, trt.__version__)
    assert any(n.op_type == "DequantizeLinear" for n in graphs[0].node) == (precision == "int8")


def test_a_wide_onnx_file_is_rewritten_without_float64(cli, no_gpu, graphs):
    checkpoint = random_checkpoint(channels=40, windows=300)
    assert export_onnx(checkpoint, "m.onnx")["distances"] == "gram"
    assert "built but NOT RUN" in cli("tensorrt", "m.onnx", "--max-batch", 5).stdout
    assert len(graphs) == 1
    assert json.loads(cli("inspect", "m.engine", "--json").stdout)["engine"]["max_batch"] == 5
    cli("verify", "m.engine", fails="cannot use cuda:0")
    export_onnx(checkpoint, "half.onnx", precision="fp16")
    cli("tensorrt", "half.onnx", fails="--for tensorrt")
    export_onnx(checkpoint, "half.onnx", precision="fp16", target="tensorrt")
    cli("tensorrt", "half.onnx")


def test_an_fp32_file_converts_with_data_and_without_pytorch(trained, tmp_path):
    code = """if True:
        import sys
        from duet_export import build_engine
        report = build_engine(*sys.argv[1:3], precision="int8", data=sys.argv[3], builder="rtx")
        print(report["accuracy"]["windows"] >= 256, "torch" in sys.modules)
    """
    assert python(code, trained.onnx, tmp_path / "m.engine", trained.csv).endswith("True False\n")


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--version-compatible"], "does not support --version-compatible"),
        (["--hardware-compatible"], "does not support --hardware-compatible"),
        (["--timing-cache", "t.cache"], "does not support --timing-cache"),
        (["--opt-batch", 9, "--max-batch", 4], "min <= opt <= max"),
        (["--device", "cuda:99"], "cannot use cuda:99"),
    ],
)
def test_what_cannot_be_built_is_refused_by_name(cli, trained, flags, phrase):
    cli("tensorrt", trained.onnx, "-o", "m.engine", "--builder", "rtx", *flags, fails=phrase)
    assert list(Path().iterdir()) == []


def test_parser_and_builder_errors_are_passed_on(trained):
    model, config = onnx.load(trained.onnx), trained.checkpoint.config
    wrong = SimpleNamespace(lookback=5, channels=config.channels)
    with pytest.raises(BackendError, match=r"could not build the engine:\n.+"):
        plan.build_plan(model.SerializeToString(), wrong, (1, 1, 1), plan.BuildOptions("rtx"))
    model.graph.node[3].op_type = "NoSuchOperator"
    with pytest.raises(BackendError, match="(?s)could not parse.*NoSuchOperator"):
        plan.build_plan(model.SerializeToString(), config, (1, 1, 1), plan.BuildOptions("rtx"))


def test_the_builder_settings_reach_a_real_configuration():
    builder = trt.Builder(plan.logger_for(trt))
    settings = builder.create_builder_config()
    settings.set_flag(trt.BuilderFlag.TF32)
    plan.configure(trt, settings, plan.BuildOptions("tensorrt", 64, version_compatible=True))
    assert not settings.get_flag(trt.BuilderFlag.TF32)
    assert settings.get_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
    assert settings.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE) == 64 << 20


def test_a_timing_cache_is_written_and_read_again(trained, tmp_path, monkeypatch):
    # RTX has the same calls, though its cache does nothing: this runs them for real.
    monkeypatch.setitem(plan.MODULES, "tensorrt", "tensorrt_rtx")
    options = plan.BuildOptions("tensorrt", timing_cache=tmp_path / "t.cache")
    for _ in range(2):
        plan.build_plan(trained.onnx.read_bytes(), trained.checkpoint.config, (1, 1, 1), options)
        assert (tmp_path / "t.cache").stat().st_size > 0


NAMES_EXIST = r"""
import functools, importlib, re, sys
from pathlib import Path
from duet_export.runtime.trt import logger_for

trt = importlib.import_module(sys.argv[1])
owners = {"trt": trt, "_runtime": trt.Runtime, "_engine": trt.ICudaEngine}
owners["context"] = trt.IExecutionContext
source = "".join(Path(path).read_text() for path in sys.argv[2:])
used = set(re.findall(r"(?<![.\w])(?:self\.)?_?(trt)\.([\w.]+)", source))
used |= set(re.findall(r"(_runtime|_engine|context)\.(\w+)", source))
if sys.argv[1] == "tensorrt_rtx":
    owners |= {"rtx": trt, "rtx_config": trt.IRuntimeConfig, "engine": trt.ICudaEngine}
    used |= set(re.findall(r"(?<![.\w])(rtx|rtx_config|engine)\.(\w[\w.]*)", source))
used -= {("_engine", "create"), ("_engine", "errors")}  # our own
for owner, path in used:
    functools.reduce(getattr, path.split("."), owners[owner])
assert "size" in trt.IExecutionContext.set_device_memory.__doc__
assert trt.BuilderFlag.TF32 != trt.BuilderFlag.VERSION_COMPATIBLE
assert trt.HardwareCompatibilityLevel.AMPERE_PLUS and trt.MemoryPoolType.WORKSPACE is not None
logger = logger_for(trt)
logger.log(trt.ILogger.Severity.ERROR, "kept")
print(trt.__version__.split(".")[0], logger.drain(), len(used))
"""


@pytest.mark.parametrize(
    ("module", "major"), [("tensorrt_lean", 10), ("tensorrt_lean", 11), ("tensorrt_rtx", 1)]
)
def test_every_runtime_name_that_we_call_is_in_the_real_bindings(environment, module, major):
    variables = os.environ | ({"PYTHONPATH": str(environment(f"lean{major}"))} if major > 1 else {})
    sources = [ROOT / "duet_export/runtime" / name for name in ("engine_runner.py", "trt.py")]
    version, logged, count = python(NAMES_EXIST, module, *sources, env=variables).split()
    assert (int(version), logged) == (major, "kept")
    assert int(count) >= 12


def test_real_onnxruntime_gpu_refuses_a_missing_gpu(environment, trained, no_gpu):
    code = """if True:
        import sys, onnxruntime
        from duet_export import BackendError, Forecaster
        from duet_export.runtime.onnx_cuda import cuda_session
        assert "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        content = open(sys.argv[1], "rb").read()
        # The second skips our look for a device, and meets ONNX Runtime's silent fallback.
        ours = lambda: Forecaster.load(content, device="cuda")
        for load in (ours, lambda: cuda_session(content, 0, True)):
            try:
                load()
            except BackendError as error:
                print("refused:", error)
        Forecaster.load(content).self_test()
    """
    output = python(code, trained.onnx, executable=environment("gpu") / "bin/python", cwd="/")
    assert "refused: cannot use cuda:0: no NVIDIA driver" in output
    assert "refused: ONNX Runtime cannot run on cuda:0" in output
