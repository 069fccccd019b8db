import json
import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest

from duet_core.files import is_of_kind
from duet_export import BackendError, build_engine, export_onnx
from duet_export.backends.gpu import trt as plan
from duet_export.backends.gpu.cuda import gpu_name
from duet_export.formats.signature import Signature
from duet_export.workflows import engine
from tests.export.backends.runner_contract import TOY, toy_onnx
from tests.export.graph.raw_models import raw_checkpoint
from tests.export.graph.test_raw_windows import TRAINED, UNTRAINED
from tests.support import CASES, FIXTURES, ROOT, load_case, metadata_of, python, random_checkpoint

pytestmark = pytest.mark.integration
trt = pytest.importorskip("tensorrt_rtx")


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """Every graph that reaches TensorRT. None may hold float64."""
    seen, build_plan = [], plan.build_plan

    def recording(content, *arguments):
        seen.append(onnx.shape_inference.infer_shapes(onnx.load_from_string(content)).graph)
        return build_plan(content, *arguments)

    monkeypatch.setattr(plan, "build_plan", recording)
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


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_engines_take_known_values_and_give_bounds(park, precision, tmp_path, graphs):
    report = build_engine(
        park.pt, tmp_path / "m.engine", precision=precision, level=80, builder="rtx"
    )
    tensors = [tensor.name for tensor in (*graphs[0].input, *graphs[0].output)]
    assert tensors == ["history", "known", "forecast", "lower", "upper"]
    assert "known:1x30x5" in report["trtexec"]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("kind", ["shops", "seasonal"])
def test_engines_give_quantiles_and_totals(kind, request, precision, tmp_path, graphs):
    build_engine(
        request.getfixturevalue(kind).pt, tmp_path / "m.engine", precision=precision, builder="rtx"
    )
    assert [tensor.name for tensor in graphs[0].output] == [
        "forecast",
        "quantiles",
        "sum_quantiles",
    ]
    assert "CumSum" in {node.op_type for node in graphs[0].node}
    assert is_of_kind(tmp_path / "m.engine", "engine")


@pytest.mark.parametrize(
    ("shape", "precision"),
    [
        *(("everything", precision) for precision in ("fp32", "fp16", "int8")),
        *((shape, "fp32") for shape in ("hours", "one row", "known values without a season")),
    ],
)
def test_engines_read_raw_windows(shape, precision, tmp_path, graphs):
    checkpoint = raw_checkpoint(windows=300, **(TRAINED | UNTRAINED)[shape])
    path = tmp_path / "m.engine"
    report = build_engine(checkpoint, path, precision=precision, level=80, builder="rtx")
    assert report["bytes"] == path.stat().st_size > 1000
    assert "TopK" in {node.op_type for node in graphs[0].node}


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
    model, signature = onnx.load(trained.onnx), metadata_of(trained.onnx).signature
    wrong = Signature({"history": (5, 3)}, {})
    with pytest.raises(BackendError, match=r"could not build the engine:\n.+"):
        plan.build_plan(
            model.SerializeToString(), wrong, plan.BatchProfile(1, 1, 1), plan.BuildOptions("rtx")
        )
    model.graph.node[3].op_type = "NoSuchOperator"
    with pytest.raises(BackendError, match="(?s)could not parse.*NoSuchOperator"):
        plan.build_plan(
            model.SerializeToString(),
            signature,
            plan.BatchProfile(1, 1, 1),
            plan.BuildOptions("rtx"),
        )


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
        plan.build_plan(
            trained.onnx.read_bytes(),
            metadata_of(trained.onnx).signature,
            plan.BatchProfile(1, 1, 1),
            options,
        )
        assert (tmp_path / "t.cache").stat().st_size > 0


RUN_AGAINST_THE_BINDINGS = """
import importlib, sys
from cuda.bindings import driver
from msgspec.structs import replace
from duet_export.backends.gpu import cuda
from duet_export.backends import engine
from duet_export.backends.gpu import trt
from duet_export.backends.gpu.cuda_runner import CudaRunner
from duet_export.formats.file import ModelFile
from tests.export.backends import runner_contract as contract, stand_ins

real, host = importlib.import_module(sys.argv[1]), stand_ins.HostDriver(driver)
enqueue = stand_ins.on_the_host(host, lambda inputs: contract.toy(**inputs))
module = stand_ins.stand_in_tensorrt(enqueue, real=real)
cuda._driver, engine.plumbing.import_tensorrt = lambda: host, lambda _: module
info = replace(stand_ins.INFO, builder="rtx" if "rtx" in sys.argv[1] else "tensorrt")
program = engine.EngineProgram(ModelFile("engine", stand_ins.PLAN), info)
contract.check_toy_runner(CudaRunner(program, "cuda", contract.TOY, [1, 4]))

context = stand_ins.Like(real.IExecutionContext, stand_ins.Context(None))
for wrong in (lambda: context.set_input_shape((1,), "x"), lambda: context.execute_async_v3()):
    try:
        wrong()
    except AssertionError:
        continue
    sys.exit("a call that the bindings would refuse was taken")
assert real.BuilderFlag.TF32 != real.BuilderFlag.VERSION_COMPATIBLE
assert real.HardwareCompatibilityLevel.AMPERE_PLUS and real.MemoryPoolType.WORKSPACE is not None
logger = trt.logger_for(real)
logger.log(real.ILogger.Severity.ERROR, "kept")
print(real.__version__.split(".")[0], logger.drain())
"""


@pytest.mark.parametrize(
    ("module", "major"), [("tensorrt_lean", 10), ("tensorrt_lean", 11), ("tensorrt_rtx", 1)]
)
def test_the_runner_makes_only_calls_that_the_real_bindings_take(environment, module, major):
    variables = os.environ | ({"PYTHONPATH": str(environment(f"lean{major}"))} if major > 1 else {})
    assert python(RUN_AGAINST_THE_BINDINGS, module, env=variables, cwd=ROOT) == f"{major} kept\n"


def test_a_profile_covers_every_input():
    batches, options = plan.BatchProfile(1, 2, 4), plan.BuildOptions("rtx")
    assert len(plan.build_plan(toy_onnx().content, TOY, batches, options)[0]) > 1000
    with pytest.raises(BackendError, match="right"):
        plan.build_plan(toy_onnx().content, Signature({"left": (3, 2)}, {}), batches, options)


def test_real_onnxruntime_gpu_refuses_a_missing_gpu(environment, trained, no_gpu):
    code = """if True:
        import sys, onnxruntime
        from duet_export import BackendError, Forecaster
        from duet_export.backends.onnx_cuda import cuda_session
        assert "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        content = open(sys.argv[1], "rb").read()
        # The second skips our look for a device, and meets ONNX Runtime's silent fallback.
        ours = lambda: Forecaster.load(content, device="cuda")
        for load in (ours, lambda: cuda_session(content, 0, 0, True)):
            try:
                load()
            except BackendError as error:
                print("refused:", error)
        Forecaster.load(content).self_test()
    """
    output = python(code, trained.onnx, executable=environment("gpu") / "bin/python", cwd="/")
    assert "refused: cannot use cuda:0: no NVIDIA driver" in output
    assert "refused: ONNX Runtime cannot run on cuda:0" in output


@pytest.mark.parametrize("channels", [4, 70])
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_tensorrt_types_the_router_and_the_mask_float32(precision, channels, tmp_path):
    """The engine inspector needs a GPU. These are the types that bind a strongly typed build."""
    checkpoint, path = random_checkpoint(channels=channels, windows=300), tmp_path / "m.onnx"
    export_onnx(checkpoint, path, precision=precision, target="tensorrt")
    logger = plan.logger_for(trt)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(path.read_bytes())
    types = defaultdict(set)
    for layer in network:
        types[layer.name.partition("/")[0]].add(layer.get_output(0).dtype)
    for scope in ("scaler", "revin", "router", "mask"):
        assert trt.float32 in types[scope]
        assert not types[scope] & {trt.float16, trt.int8}
    assert trt.float16 in types["layer0"]
    assert (trt.int8 in types["layer0"]) == (precision == "int8")


def test_a_build_prints_how_to_time_the_engine(cli, trained):
    printed = cli("tensorrt", trained.onnx, "-o", "m.engine", "--builder", "rtx", "--opt-batch", 4)
    assert "--loadEngine=m.engine --shapes=history:4x24x3 --useCudaGraph" in printed.stdout


def test_rtx_cannot_build_for_turing_so_that_gpu_is_refused(cli, trained, monkeypatch):
    def for_turing(trt, settings, options):
        settings.num_compute_capabilities = 1
        settings.set_compute_capability(trt.ComputeCapability.SM75, 0)

    flags = ("tensorrt", trained.onnx, "-o", "m.engine", "--builder", "rtx")
    monkeypatch.setattr(plan, "configure", for_turing)
    cli(*flags, fails="FP32 GEMM is not supported")
    turing = SimpleNamespace(name="RTX 2080", compute_capability=75, close=lambda: None)
    monkeypatch.setattr(engine, "Gpu", lambda _: turing)
    cli(*flags, fails="no float32 matrix product for the RTX 2080")


def test_an_engine_of_the_oldest_format_gets_the_floor_under_its_distances(tmp_path):
    build_engine(FIXTURES / "format-1/fp32.onnx", tmp_path / "m.engine", builder="rtx")
    assert metadata_of(tmp_path / "m.engine").distance_floor > 0
