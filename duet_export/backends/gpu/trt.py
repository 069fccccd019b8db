"""Importing TensorRT 10, TensorRT 11 or TensorRT-RTX, and one code path through their builders."""

import importlib
import importlib.util
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from duet_core.errors import BackendError, ConfigError, OutputError
from duet_core.extras import require_extras
from duet_core.files import PathLike, write_whole
from duet_core.logs import export_log
from duet_core.messages import option
from duet_export.formats.metadata import MAX_BATCH
from duet_export.formats.signature import Signature

BuilderName = Literal["tensorrt", "rtx"]

# This is each builder's Python package, in the order of our preference.
MODULES: dict[BuilderName, str] = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}

# TensorRT-RTX targets Turing, but has only low-precision matrix products for it.
_TURING = 75

# It also targets these major compute capabilities: Ampere and Ada, and Blackwell's RTX cards.
_RTX_GENERATIONS = (8, 12)

_BYTES_PER_MIB = 2**20


def check_rtx_runs_on(gpu_name: str, compute_capability: int) -> None:
    """Refuse a GPU that TensorRT-RTX does not target, before an engine is built or loaded."""
    if compute_capability == _TURING:
        reason = f"has no float32 matrix product for the {gpu_name}, and our graphs need one"
    elif compute_capability // 10 not in _RTX_GENERATIONS:
        reason = f"does not target the {gpu_name}"
    else:
        return
    raise BackendError(
        f"TensorRT-RTX {reason}. Install the 'tensorrt' extra and build with "
        f"{option('builder', 'tensorrt')}, or use ONNX Runtime"
    )


def is_installed(module: str) -> bool:
    """Tell whether a module could be imported, without importing it."""
    return importlib.util.find_spec(module) is not None


def import_tensorrt(module: str) -> Any:
    """Import one of TensorRT's packages, or name the extra that has it."""
    with require_extras():
        return importlib.import_module(module)


@cache
def logger_for(trt: Any) -> Any:
    """Return the logger that keeps the errors of this TensorRT package.

    It is made once, since TensorRT holds on to its first logger for the life of the process.
    """

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
                self.errors.append(message)
            elif severity == trt.ILogger.Severity.WARNING:
                export_log.warning("TensorRT: %s", message)

        def drain(self) -> str:
            """Return every error since the last call. A failed call only gives None or False."""
            errors = self.errors
            self.errors = []
            return "\n".join(errors)

    return Logger()


def rtx_runtime_config(rtx: Any, engine: Any, allocation: Any) -> Any:
    """Return the options that make RTX compile each shape's kernels at once.

    By default it runs slow general kernels meanwhile, and a CUDA graph would keep those for good.
    """
    rtx_config = engine.create_runtime_config()
    eager = rtx.DynamicShapesKernelSpecializationStrategy.EAGER
    rtx_config.dynamic_shapes_kernel_specialization_strategy = eager
    rtx_config.set_execution_context_allocation_strategy(allocation)
    return rtx_config


class RuntimeCache:
    """The kernels that RTX compiled for this GPU, kept beside the engine for its next load."""

    def __init__(self, rtx_config: Any, engine_path: str | None) -> None:
        self._path = None if engine_path is None else Path(f"{engine_path}.cache")
        self._cache = rtx_config.create_runtime_cache()
        self._stored = b""
        if self._path is not None and self._path.is_file():
            self._stored = self._path.read_bytes()
            if not self._cache.deserialize(self._stored):
                export_log.info("%s is for another GPU or version; compiling afresh", self._path)
        rtx_config.set_runtime_cache(self._cache)

    def save(self) -> None:
        """Write the cache if it has changed and the folder allows it."""
        content = bytes(self._cache.serialize())
        if self._path is None or content == self._stored:
            return
        try:
            write_whole(self._path, content)
        except OutputError as error:
            # A container's image is often read-only, and the engine works without the cache.
            export_log.info("%s, so the next load compiles its kernels again", error)


def choose_builder(asked: BuilderName | None) -> BuilderName:
    """Return the builder that was asked for, or else the first that is installed."""
    if asked not in (None, *MODULES):
        raise ConfigError(f"{option('builder')} must be tensorrt or rtx, got {asked!r}")
    candidates = [asked] if asked else list(MODULES)
    for name in candidates:
        if is_installed(MODULES[name]):
            return name
    raise BackendError(
        f"{MODULES[asked] if asked else 'TensorRT'} is not installed. Install the 'tensorrt' extra "
        "(any NVIDIA GPU) or the 'rtx' extra (RTX GPUs, and builds without one)"
    )


class BatchProfile(NamedTuple):
    """The batch sizes that an engine takes, and the size that its kernels are chosen for."""

    smallest: int
    tuned: int
    largest: int


@dataclass(frozen=True)
class BuildOptions:
    """The flags of `tensorrt` that go to the builder."""

    builder: BuilderName
    workspace_mib: int = 4096
    timing_cache: PathLike | None = None
    version_compatible: bool = False
    hardware_compatible: bool = False

    def __post_init__(self) -> None:
        if self.workspace_mib < 1:
            raise ConfigError(f"the workspace must be at least 1 MiB, got {self.workspace_mib}")
        for name in ("timing_cache", "version_compatible", "hardware_compatible"):
            if self.builder == "rtx" and getattr(self, name):
                raise ConfigError(
                    f"TensorRT-RTX does not support {option(name)}; it needs full TensorRT"
                )


def build_plan(
    onnx: bytes, signature: Signature, batches: BatchProfile, options: BuildOptions
) -> tuple[bytes, str]:
    """Return the serialised engine, and the version that built it."""
    if not 1 <= batches.smallest <= batches.tuned <= batches.largest <= MAX_BATCH:
        raise ConfigError(
            f"batch sizes need 1 <= min <= opt <= max <= {MAX_BATCH}, got {tuple(batches)}"
        )
    trt = import_tensorrt(MODULES[options.builder])
    logger = logger_for(trt)
    logger.drain()  # Errors of an earlier build must not be reported as this one's.
    builder = trt.Builder(logger)
    # In a strongly typed network the graph decides every precision. The bit differs by version.
    strongly_typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = builder.create_network(strongly_typed)
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(onnx):
        errors = "\n".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise BackendError(f"TensorRT could not parse the graph:\n{errors}\n{logger.drain()}")

    settings = builder.create_builder_config()
    profile = builder.create_optimization_profile()
    for name, shape in signature.inputs.items():
        smallest = (batches.smallest, *shape)
        tuned = (batches.tuned, *shape)
        largest = (batches.largest, *shape)
        profile.set_shape(name, smallest, tuned, largest)
    settings.add_optimization_profile(profile)
    configure(trt, settings, options)
    if options.timing_cache is not None:
        path = Path(options.timing_cache)
        # TensorRT keeps no reference to the cache, so this name must hold it through the build.
        timings = settings.create_timing_cache(path.read_bytes() if path.exists() else b"")
        ignore_mismatch = False
        if timings is None or not settings.set_timing_cache(timings, ignore_mismatch):
            raise BackendError(
                f"the timing cache {path} is from another GPU or version; delete it, or name "
                f"another\n{logger.drain()}"
            )

    plan = builder.build_serialized_network(network, settings)
    if plan is None:
        raise BackendError(f"TensorRT could not build the engine:\n{logger.drain()}")
    if options.timing_cache is not None:
        write_whole(options.timing_cache, bytes(settings.get_timing_cache().serialize()))
    return bytes(plan), str(trt.__version__)


def configure(trt: Any, settings: Any, options: BuildOptions) -> None:
    """Set the builder's flags and its memory limit."""
    # TF32 can flip the decisions of the router and of the mask.
    settings.clear_flag(trt.BuilderFlag.TF32)
    workspace_bytes = options.workspace_mib * _BYTES_PER_MIB
    settings.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_bytes)
    if options.builder == "rtx":
        # Its engines would otherwise allocate while they run, which a capture forbids.
        settings.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    if options.version_compatible:
        settings.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
    if options.hardware_compatible:
        settings.hardware_compatibility_level = trt.HardwareCompatibilityLevel.AMPERE_PLUS
