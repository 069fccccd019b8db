"""Stand-ins that exercise our side of the GPU code on a CPU. They prove nothing about a GPU."""

import ctypes
import hashlib
from types import SimpleNamespace

import numpy as np
from msgspec.structs import replace

from duet_export import Forecaster
from duet_export.runtime.metadata import EngineInfo


def write_stand_in_engine(onnx, path, **changes):
    plan = b"ftrt stands in for a plan"
    info = EngineInfo(
        builder="tensorrt",
        version="10.0.1",
        gpu="Another GPU",
        min_batch=1,
        opt_batch=1,
        max_batch=8,
        version_compatible=False,
        hardware_compatible=False,
        sha256=hashlib.sha256(plan).hexdigest(),
    )
    metadata = replace(Forecaster.load(onnx)._metadata, engine=replace(info, **changes))
    path.write_bytes(plan)
    path.with_name(path.name + ".json").write_text(metadata.to_json())
    return path


class HostDriver:
    """The CUDA driver in host memory. Work waits on the stream until it is synchronised."""

    def __init__(self, real):
        self.real, self.failing = real, None
        self.live, self.depth, self.queue, self.capture = {}, 0, [], None

    def __getattr__(self, name):
        real = getattr(self.real, name)
        if not name.startswith("cu"):
            return real
        arity = len(
            [part for part in real.__doc__.partition("(")[2].partition(")")[0].split(",") if part]
        )

        def function(*arguments):
            assert len(arguments) == arity, f"the real {name} takes {arity} arguments"
            if name == self.failing:
                return (self.real.CUresult.CUDA_ERROR_OUT_OF_MEMORY,)
            return self.real.CUresult.CUDA_SUCCESS, self._do(name, *arguments)

        return function

    def enqueue(self, work):
        (self.queue if self.capture is None else self.capture).append(work)

    def _keep(self, thing):
        handle = ctypes.addressof(thing) if isinstance(thing, ctypes.Array) else id(thing)
        self.live[handle] = thing
        return handle

    def _do(self, name, *arguments):
        known = {
            "cuInit": None,
            "cuDeviceGetCount": 1,
            "cuDeviceGet": 0,
            "cuDeviceGetName": b"Host\0 ",
        }
        if name in known:
            return known[name]
        if name.startswith("cuCtx"):
            self.depth += 1 if "Push" in name else -1
            return None
        if "PrimaryCtx" in name:
            return (
                self.live.setdefault("context", 1) if "Retain" in name else self.live.pop("context")
            )
        assert self.depth > 0, f"{name} was called with no current context"
        if name in ("cuMemAlloc", "cuMemHostAlloc"):
            return self._keep(ctypes.create_string_buffer(arguments[0]))
        if name.endswith("Create"):
            return self._keep(object())
        if "Destroy" in name or "Free" in name:
            return self.live.pop(arguments[0])
        if name == "cuStreamEndCapture":
            graph, self.capture = self.capture, None
            return self._keep(graph)
        if name == "cuGraphInstantiate":
            return self._keep(list(self.live[arguments[0]]))
        if name == "cuStreamBeginCapture":
            self.capture = []
        elif name.startswith("cuMemcpy"):
            self.enqueue(lambda: ctypes.memmove(*arguments[:3]))
        elif name == "cuGraphLaunch":
            self.queue += self.live[arguments[0]]
        elif name == "cuStreamSynchronize":
            while self.queue:
                self.queue.pop(0)()
        return 2.0 if name == "cuEventElapsedTime" else None


class Context:
    """A TensorRT execution context whose work is `enqueue(input, output, shape, stream)`."""

    def __init__(self, enqueue):
        self.enqueue, self.addresses = enqueue, {}

    def set_input_shape(self, name, shape):
        self.shape = shape
        return name == "history"

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def set_device_memory(self, address, size):
        self.scratch = address, size

    def execute_async_v3(self, stream):
        self.enqueue(self.addresses["history"], self.addresses["forecast"], self.shape, stream)
        return True


def host_tensorrt(driver, runner, loads=True):
    """A TensorRT module whose engines compute with `runner`."""

    def enqueue(source, target, shape, _):
        def work():
            history = np.ctypeslib.as_array(
                ctypes.cast(source, ctypes.POINTER(ctypes.c_float)), shape
            )
            forecast = runner(history)
            ctypes.memmove(target, forecast.ctypes.data, forecast.nbytes)

        driver.enqueue(work)

    class Module:
        __version__ = "11.0.0"
        ILogger = type("ILogger", (), {"__init__": lambda _: None})
        ExecutionContextAllocationStrategy = SimpleNamespace(USER_MANAGED=2)

        def Runtime(self, _):
            engine = SimpleNamespace(
                device_memory_size_v2=64, create_execution_context=lambda _: Context(enqueue)
            )
            return SimpleNamespace(deserialize_cuda_engine=lambda _: engine if loads else None)

    return Module()
