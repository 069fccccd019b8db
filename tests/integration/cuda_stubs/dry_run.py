"""Run inside the gpu environment, with the stubs preloaded: prints what each ONNX file did."""

import ctypes
import json
import sys

import numpy as np

from duet_export import Forecaster, ParityError
from duet_export.backends import onnx_cuda
from duet_export.formats.file import ModelFile

RUNTIME = ctypes.CDLL(None)
COUNTERS = ("captures", "replays", "kernels_captured", "device_waits", "broken_captures")
usual_options = onnx_cuda.session_options


def without_cpu_nodes(threads):
    options = usual_options(threads)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return options


def take_counts():
    counts = {}
    for name in COUNTERS:
        counter = ctypes.c_long.in_dll(RUNTIME, f"stub_{name}")
        counts[name], counter.value = counter.value, 0
    return counts


def dry_run(path):
    take_counts()
    # Not through open_model, whose self-test must fail, as no kernel runs.
    model = onnx_cuda.load(ModelFile.read(path), "cuda", 1)
    loading, signature = take_counts(), model.metadata.signature
    for batch in (1, 5, 70):
        model.runner({n: np.ones((batch, *shape), "f4") for n, shape in signature.inputs.items()})
    running = take_counts()
    stream = ctypes.c_void_p.in_dll(RUNTIME, "stub_replay_stream").value
    own_stream = stream == int(model.runner._gpu.stream)
    model.runner.close()
    try:
        Forecaster.load(path, device="cuda")
        refused = False
    except ParityError:
        refused = True
    return {"loading": loading, "running": running, "own stream": own_stream, "refused": refused}


if __name__ == "__main__":
    onnx_cuda.session_options = without_cpu_nodes
    print(json.dumps(dry_run(sys.argv[1])))
