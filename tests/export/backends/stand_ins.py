"""Stand-ins that exercise our side of the GPU code on a CPU. They prove nothing about a GPU."""

import ctypes
import hashlib
import re
from types import SimpleNamespace

import numpy as np
from msgspec.structs import replace

from duet_export.formats.file import ModelFile
from duet_export.formats.metadata import EngineInfo

PLAN = b"ftrt stands in for a plan"
INFO = EngineInfo(
    builder="tensorrt",
    version="10.0.1",
    gpu="Another GPU",
    min_batch=1,
    opt_batch=1,
    max_batch=8,
    version_compatible=False,
    hardware_compatible=False,
    sha256=hashlib.sha256(PLAN).hexdigest(),
)


def write_stand_in_engine(onnx, path, **changes):
    metadata = replace(ModelFile.read(onnx).metadata, engine=replace(INFO, **changes))
    path.write_bytes(PLAN)
    path.with_name(path.name + ".json").write_bytes(metadata.to_file())
    return path


class HostDriver:
    """The CUDA driver in host memory. Work waits on the stream until it is synchronised."""

    def __init__(self, real):
        self.real, self.failing, self.retained, self.calls = real, None, 0, []
        self.capability = 8  # both its major and its minor number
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
            self.calls.append(name)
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
            "cuDriverGetVersion": 13_020,
            "cuDeviceGetAttribute": self.capability,
            "cuDeviceGetName": b"Host\0 ",
            "cuDeviceGetPCIBusId": b"0000:3B:00.0\0 ",
            "cuThreadExchangeStreamCaptureMode": self.real.CUstreamCaptureMode(0),
        }
        if name in known:
            return known[name]
        if name.startswith("cuCtx"):
            self.depth += 1 if "Push" in name else -1
            return None
        if "PrimaryCtx" in name:
            self.retained += 1 if "Retain" in name else -1
            return 1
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
    """A TensorRT execution context whose work is `enqueue(addresses, input shapes, stream)`."""

    def __init__(self, enqueue):
        self.enqueue, self.addresses, self.shapes = enqueue, {}, {}

    def set_input_shape(self, name, shape):
        self.shapes[name] = shape
        return True

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def set_device_memory(self, address, size):
        self.scratch = address, size

    def execute_async_v3(self, stream):
        self.enqueue(self.addresses, self.shapes, stream)
        return True


def on_the_host(driver, runner):
    """An `enqueue` that computes with `runner`."""

    def array(address, shape):
        return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), shape)

    def enqueue(addresses, shapes, _):
        def work():
            inputs = {name: array(addresses[name], shape) for name, shape in shapes.items()}
            for name, result in runner(inputs).items():
                array(addresses[name], result.shape)[:] = result

        driver.enqueue(work)

    return enqueue


class Like:
    """A stand-in that refuses any attribute, or any call, that the `real` class would refuse."""

    def __init__(self, real, stand_in):
        vars(self).update(real=real, stand_in=stand_in)

    def __setattr__(self, name, value):
        assert getattr(self.real, name).fset, f"the real {name} cannot be set"

    def __getattr__(self, name):
        real, own = getattr(self.real, name), getattr(self.stand_in, name)
        assert callable(real) == callable(own), f"the real {name} is of another kind"
        if not callable(real):
            return own

        def method(*arguments):
            assert any(_accepts(one, arguments) for one in _overloads(real)), real.__doc__
            return own(*arguments)

        return method


def _overloads(method):
    """Each signature's parameters after self, from the docstring that pybind11 writes."""
    signatures = re.findall(rf"{method.__name__}\(self: [\w.]+(.*)\) ->", method.__doc__)
    return [re.split(r", (?=\w+: )", one)[1:] for one in signatures]


def _accepts(parameters, arguments):
    required = sum(" = " not in one for one in parameters)
    kinds = {str: "str", int: "(?i)int", tuple: "Dims|tuple", bytes: "(?i)buffer"}
    return required <= len(arguments) <= len(parameters) and all(
        re.search(kinds.get(type(argument), ""), parameter.partition(": ")[2])
        for argument, parameter in zip(arguments, parameters, strict=False)
    )


def stand_in_tensorrt(enqueue, loads=True, real=None):
    """A TensorRT module. With `real` bindings, it has only what they have."""

    def like(name, stand_in):
        return stand_in if real is None else Like(getattr(real, name), stand_in)

    def nothing(*_):
        return True

    cache = SimpleNamespace(deserialize=nothing, serialize=lambda: b"kernels")
    settings = SimpleNamespace(
        set_execution_context_allocation_strategy=nothing,
        create_runtime_cache=lambda: like("IRuntimeCache", cache),
        set_runtime_cache=nothing,
    )
    engine = SimpleNamespace(
        device_memory_size_v2=64,
        create_execution_context=lambda _: like("IExecutionContext", Context(enqueue)),
        create_runtime_config=lambda: like("IRuntimeConfig", settings),
    )
    runtime = SimpleNamespace(
        deserialize_cuda_engine=lambda _: like("ICudaEngine", engine) if loads else None
    )
    constants = real or SimpleNamespace(
        __version__="11.0.0",
        ILogger=type("ILogger", (), {"__init__": lambda _: None}),
        ExecutionContextAllocationStrategy=SimpleNamespace(USER_MANAGED=2),
    )

    class Module:
        def __getattr__(self, name):
            return getattr(constants, name)

        def Runtime(self, _):
            return like("Runtime", runtime)

    return Module()
