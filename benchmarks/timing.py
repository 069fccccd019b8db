"""What the speed benchmarks share: medians of calls that take turns, and the machine's limit."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from duet_export.backends.onnx_session import cpu_session
from duet_export.backends.pytorch import cuda_seconds
from duet_export.formats.signature import Signature
from duet_export.graph.builder import Builder
from duet_export.workflows.latency import Timer, measure, wall_clock

# A product of two square matrices of this side is large enough to run at the machine's best rate.
_SIDE = 1536
_PRODUCT_FLOPS = 2 * _SIDE**3

# OpenVINO runs in each of these ways: from an ONNX file of one precision, with a hint of its own.
OPENVINO = {
    "openvino": ("fp32", "f32"),
    "openvino bf16": ("fp32", "bf16"),
    "openvino int8": ("int8", "f32"),
}


def median_seconds(
    timers: Mapping[str, Timer], seconds: float, rounds: int = 5
) -> dict[str, float]:
    """Return each timer's median, from about `seconds` of samples that were taken in turns."""
    samples = measure(timers, seconds, rounds)
    return {name: float(np.median(values)) for name, values in samples.items()}


def medians_and_limit(
    timers: Mapping[str, Timer], device: str, threads: int, seconds: float, rounds: int = 5
) -> tuple[dict[str, float], float]:
    """Return each timer's median, and the best float32 rate in the same run, in FLOP/s."""
    products = _product_timers(device, threads)
    medians = median_seconds({**timers, **products}, seconds, rounds)
    quickest_product = min(medians.pop(name) for name in products)
    return medians, _PRODUCT_FLOPS / quickest_product


def _product_timers(device: str, threads: int) -> dict[str, Timer]:
    """Time one large matrix product in each library at hand."""
    matrix = np.random.default_rng(0).normal(size=(_SIDE, _SIDE)).astype(np.float32)
    tensor = torch.from_numpy(matrix).to(device)
    if device != "cpu":
        return {"product in PyTorch": partial(cuda_seconds, lambda: tensor @ tensor)}
    graph = Builder()
    signature = Signature({"left": (_SIDE,)}, {"product": (_SIDE,)})
    model = graph.model(signature, {"product": graph.input("left") @ matrix})
    session = cpu_session(model.SerializeToString(), threads)
    return {
        "product in PyTorch": wall_clock(torch.mm, tensor, tensor),
        "product in NumPy": wall_clock(np.matmul, matrix, matrix),
        "product in ONNX Runtime": wall_clock(session.run, None, {"left": matrix}),
    }


def openvino_runner(path: Path, threads: int, hint: str) -> Callable[..., Any]:
    """Compile an ONNX file with OpenVINO, and return the function from inputs to its forecast."""
    # Importing OpenVINO would otherwise send telemetry.
    sys.modules["openvino_telemetry"] = None
    import openvino

    # Without a hint it would drop to bfloat16 on the CPUs that have it.
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": hint}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda **inputs: request.infer(inputs)[0]
