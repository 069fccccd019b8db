"""One code path through the builders of TensorRT 10, TensorRT 11 and TensorRT-RTX."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from duet_core.errors import BackendError, ConfigError
from duet_core.files import PathLike, write_whole
from duet_export.backends.gpu.trt import MODULES, import_tensorrt, is_installed, logger_for
from duet_export.formats.metadata import MAX_BATCH
from duet_export.formats.signature import Signature

BuilderName = Literal["tensorrt", "rtx"]


def choose_builder(asked: BuilderName | None) -> BuilderName:
    """Return the builder that was asked for, or else the first that is installed."""
    if asked not in (None, *MODULES):
        raise ConfigError(f"the builder must be tensorrt or rtx, got {asked!r}")
    for name in (asked,) if asked else ("tensorrt", "rtx"):
        if is_installed(MODULES[name]):
            return name
    raise BackendError(
        f"{MODULES[asked] if asked else 'TensorRT'} is not installed. Install the 'tensorrt' extra "
        "(any NVIDIA GPU) or the 'rtx' extra (RTX GPUs, and builds without one)"
    )


class BatchProfile(NamedTuple):
    """An engine's profile."""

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
                flag = "--" + name.replace("_", "-")
                raise ConfigError(f"TensorRT-RTX does not support {flag}; it needs full TensorRT")


def build_plan(
    onnx: bytes, signature: Signature, batches: BatchProfile, options: BuildOptions
) -> tuple[bytes, str]:
    """The serialised engine, and the version that built it."""
    if not 1 <= batches.smallest <= batches.tuned <= batches.largest <= MAX_BATCH:
        raise ConfigError(
            f"batch sizes need 1 <= min <= opt <= max <= {MAX_BATCH}, got {tuple(batches)}"
        )
    trt = import_tensorrt(MODULES[options.builder])
    logger = logger_for(trt)
    logger.drain()
    builder = trt.Builder(logger)
    # Strongly typed: precision is whatever the graph says. The flag's value differs by version.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(onnx):
        errors = "\n".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise BackendError(f"TensorRT could not parse the graph:\n{errors}\n{logger.drain()}")

    settings = builder.create_builder_config()
    profile = builder.create_optimization_profile()
    for name, shape in signature.inputs.items():
        profile.set_shape(name, *((batch, *shape) for batch in batches))
    settings.add_optimization_profile(profile)
    configure(trt, settings, options)
    cache = None
    if options.timing_cache is not None:
        path = Path(options.timing_cache)
        cache = settings.create_timing_cache(path.read_bytes() if path.exists() else b"")
        if cache is None or not settings.set_timing_cache(cache, False):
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
    settings.clear_flag(trt.BuilderFlag.TF32)  # it can flip routing and mask decisions
    settings.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace_mib << 20)
    if options.builder == "rtx":  # or its engines allocate while running, which capture forbids
        settings.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    if options.version_compatible:
        settings.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
    if options.hardware_compatible:
        settings.hardware_compatibility_level = trt.HardwareCompatibilityLevel.AMPERE_PLUS
