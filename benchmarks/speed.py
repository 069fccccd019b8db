"""Inference speed at every shape, against eager PyTorch, three peers and the machine's limit.

python -m benchmarks.speed [--device cuda] [--shape NAME]... [--no-peers]
python -m benchmarks.speed --rivals FOLDER   # other forecasters on ETTh1.csv; see rivals.py
"""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

from benchmarks import results
from benchmarks.shapes import NAMES, flops, make_checkpoint
from duet_core.devices import available_threads
from duet_core.model.devices import torch_device, without_tf32
from duet_core.training.checkpoint import Checkpoint
from duet_export import DuetError, Forecaster, build_engine, build_library, export_onnx
from duet_export.backends.gpu.cuda_runner import CudaRunner
from duet_export.backends.onnx_cpu import cpu_session
from duet_export.backends.pytorch import (
    TorchProgram,
    captured_model,
    cuda_seconds,
    eager_model,
    reference_model,
)
from duet_export.backends.runner import LoadedModel, TimedOnGpu
from duet_export.formats.metadata import Signature
from duet_export.graph.builder import Builder
from duet_export.reference.oracle import describe
from duet_export.runtime.forecaster import loaded_model
from duet_export.workflows.latency import Timer, measure, wall_clock

Makers = dict[str, Callable[[], Any]]
_SIDE = 1536
PRODUCT_FLOPS = 2 * _SIDE**3
_ROUNDS = 20
OPENVINO = (
    ("openvino", "fp32.onnx", "f32"),
    ("openvino bf16", "fp32.onnx", "bf16"),
    ("openvino int8", "int8.onnx", "f32"),
)
_WRONG = 0.1  # RMS in scaled units, far beyond int8's rounding


def product_timers(device: str, threads: int) -> dict[str, Timer]:
    """One large float32 matrix product in each library at hand; the best of them is the limit."""
    matrix = np.random.default_rng(0).normal(size=(_SIDE, _SIDE)).astype(np.float32)
    tensor = torch.from_numpy(matrix).to(device)
    if device != "cpu":
        return {"torch": partial(cuda_seconds, lambda: tensor @ tensor)}
    graph = Builder()
    signature = Signature({"a": (_SIDE,)}, {"b": (_SIDE,)})
    model = graph.model(signature, {"b": graph.input("a") @ matrix})
    session = cpu_session(model.SerializeToString(), threads)
    return {
        "torch": wall_clock(torch.mm, tensor, tensor),
        "numpy": wall_clock(np.matmul, matrix, matrix),
        "onnxruntime": wall_clock(session.run, None, {"a": matrix}),
    }


def openvino_runner(path: Path, threads: int, precision: str = "f32") -> Callable[[Any], Any]:
    sys.modules["openvino_telemetry"] = None  # or the import reports home
    import openvino

    # Left alone it would drop to bfloat16 on CPUs that have it.
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda **inputs: request.infer(inputs)[0]


def compiled_runner(checkpoint: Checkpoint, device: str) -> Any:
    torch.compiler.reset()
    module = checkpoint.module(reference=True)
    module.compile()
    return reference_model(checkpoint, device, module)


def aot_inductor_runner(checkpoint: Checkpoint, device: str, folder: Path) -> Callable[..., Any]:
    """The public module, exported with a dynamic batch and compiled ahead of time."""
    module = checkpoint.to_module().to(device).requires_grad_(False)
    example = checkpoint.validation.drawn(2).inputs().values()
    tensors = tuple(torch.from_numpy(one).to(device) for one in example)
    batch = [{0: torch.export.Dim.DYNAMIC} for _ in tensors]
    program = torch.export.export(module, tensors, dynamic_shapes=batch)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "aoti.pt2"))
    compiled = torch._inductor.aoti_load_package(path)

    def forecast(**inputs: Any) -> Any:
        outputs = compiled(*(torch.from_numpy(one).to(device) for one in inputs.values()))
        return (outputs if isinstance(outputs, torch.Tensor) else outputs[0]).cpu().numpy()

    return forecast


def compiled_cuda_graph(checkpoint: Checkpoint, device: str, batches: list[int]) -> LoadedModel:
    """The eager model through torch.compile, captured at these batch sizes."""
    metadata = describe(checkpoint)
    module = checkpoint.raw_module().requires_grad_(False)
    module.compile(dynamic=False)
    runner = CudaRunner(TorchProgram(module), device, metadata.signature, batches)
    return LoadedModel(runner, metadata, device)


def as_call(contender: Any, inputs: dict[str, Any]) -> Callable[[], Any]:
    if isinstance(contender, LoadedModel):
        return lambda: contender.run(inputs).point
    return partial(getattr(contender, "predict", contender), **inputs)


def batches_for(checkpoint: Checkpoint) -> list[int]:
    return [1, 64] if checkpoint.config.channels < 100 else [1]


def contenders(checkpoint: Checkpoint, folder: Path, device: str, threads: int) -> Makers:
    def onnx(precision: Any) -> Any:
        export_onnx(checkpoint, folder / f"{precision}.onnx", precision=precision)
        return Forecaster.load(folder / f"{precision}.onnx", device=device, threads=threads)

    def native(precision: Any) -> Any:
        build_library(checkpoint, folder / "model.so", precision=precision)
        return Forecaster.load(folder / "model.so", threads=threads, trust=True)

    def engine(precision: Any, batch: int) -> Any:
        sizes = {"opt_batch": batch, "max_batch": batch}
        build_engine(
            checkpoint, folder / "model.engine", precision=precision, device=device, **sizes
        )
        return Forecaster.load(folder / "model.engine", device=device)

    makers: Makers = {"baseline": partial(reference_model, checkpoint, device)}
    if device == "cpu":
        makers["our eager"] = partial(eager_model, checkpoint)
        makers |= {f"native {p}": partial(native, p) for p in ("fp32", "fp16", "int8")}
        return makers | {precision: partial(onnx, precision) for precision in ("fp32", "int8")}
    makers["cuda graph"] = partial(captured_model, checkpoint, device)
    makers["cuda graph, compiled"] = partial(
        compiled_cuda_graph, checkpoint, device, batches_for(checkpoint)
    )
    makers |= {f"onnxruntime {p}": partial(onnx, p) for p in ("fp32", "fp16")}
    for precision, batch in product(("fp32", "fp16", "int8"), batches_for(checkpoint)):
        makers[f"tensorrt {precision} for {batch}"] = partial(engine, precision, batch)
    return makers


def time_shape(shape: str, device: str, peers: bool, seconds: float) -> list[dict[str, Any]]:
    threads, checkpoint = available_threads(), make_checkpoint(shape)
    made = {}
    with tempfile.TemporaryDirectory() as folder:
        makers = contenders(checkpoint, Path(folder), device, threads)
        if peers:
            makers["torch.compile"] = partial(compiled_runner, checkpoint, device)
            makers["aotinductor"] = partial(aot_inductor_runner, checkpoint, device, Path(folder))
        if peers and device == "cpu":
            for name, file, hint in OPENVINO:
                makers[name] = partial(openvino_runner, Path(folder) / file, threads, hint)
        for name, make in makers.items():
            try:
                made[name] = make()
            except (DuetError, RuntimeError, ImportError) as error:
                click.echo(f"{shape}: no {name}: {error}", err=True)

    rows = []
    for batch in batches_for(checkpoint):
        # An engine is timed only at the batch that it was tuned for.
        runners = {n: r for n, r in made.items() if " for " not in n or n.endswith(f" {batch}")}
        inputs = checkpoint.validation.drawn(batch).inputs()
        calls = {name: as_call(runner, inputs) for name, runner in runners.items()}
        timers = {name: wall_clock(call) for name, call in calls.items()}
        for name, runner in runners.items():
            inner = loaded_model(runner) if isinstance(runner, Forecaster) else runner
            if isinstance(inner, LoadedModel) and isinstance(inner.runner, TimedOnGpu):
                timers[f"{name} device"] = partial(inner.runner.device_seconds, batch)
        products = product_timers(device, threads)
        times = {
            key: float(np.median(v))
            for key, v in measure(timers | products, seconds, _ROUNDS).items()
        }
        rate = PRODUCT_FLOPS / min(times[name] for name in products)
        expected = calls["baseline"]()
        for name, call in calls.items():
            on_device = times.get(f"{name} device")
            gap = (call() - expected) / checkpoint.scaler.std
            rms = float(np.sqrt(np.square(gap).mean()))
            if not rms < _WRONG:
                click.echo(f"{shape}: {name} is off by {rms:.3g} RMS, so it has no row", err=True)
                continue
            rows.append(
                {"shape": shape, "batch": batch, "runner": name, "ms": 1e3 * times[name]}
                | ({"device ms": 1e3 * on_device} if on_device else {})
                | {
                    "speed-up": times["baseline"] / times[name],
                    "of limit": batch * flops(checkpoint.config) / rate / times[name],
                    "limit GFLOP/s": rate / 1e9,
                    "rms error": rms,
                }
            )
    return rows


@click.command()
@click.option("--device", default="cpu")
@click.option("--shape", type=click.Choice(NAMES), multiple=True, default=NAMES)
@click.option("--peers/--no-peers", default=True)
@click.option("--seconds", default=2.0, help="For each row.")
@click.option("--rivals", type=click.Path(exists=True, path_type=Path), metavar="FOLDER")
@click.option("--models", type=Path, default="build/rivals", help="Where rivals are kept.")
def main(
    device: str,
    shape: tuple[str, ...],
    peers: bool,
    seconds: float,
    rivals: Path | None,
    models: Path,
) -> None:
    if rivals is not None:
        from benchmarks.rivals import race

        rows = race(rivals / "ETTh1.csv", models, seconds)
        results.show(rows)
        results.save("rivals", rows, available_threads(), ("model",))
        return
    kind = torch_device(device).type
    torch.set_num_threads(available_threads())
    with without_tf32(), tempfile.TemporaryDirectory() as cache:
        # torch.compile would reuse kernels cached on another CPU, and return garbage.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        for name in shape:
            rows = time_shape(name, device, peers, seconds)
            results.show(rows)
            results.save(f"speed-{kind}", rows, available_threads(), ("shape", "batch", "runner"))


if __name__ == "__main__":
    main()
