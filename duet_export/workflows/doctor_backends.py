"""Each backend as `doctor` sees it: what it needs installed, and how to export a model for it.

A backend's packages are imported only once they are known to be there.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from duet_core.errors import BackendError
from duet_core.extras import install_advice
from duet_export.formats.file import ModelFile
from duet_export.formats.framing import framed, this_machine
from duet_export.formats.metadata import LibraryInfo, Limits, Precision, Target
from duet_export.workflows.doctor_model import DoctorModel


@dataclass(frozen=True)
class Export:
    """What to export, and for where."""

    shipped: DoctorModel
    precision: Precision
    device: str | None  # This is None where an engine is built with no GPU to run it.
    folder: Path  # Files that a builder needs may be written here.


@dataclass(frozen=True, kw_only=True)
class Backend:
    """One way to run a model."""

    name: str
    on_gpu: bool
    # This returns what to install, or None if the backend is present.
    what_is_missing: Callable[[], str | None]
    export: Callable[[Export], ModelFile]
    precisions: tuple[Precision, ...] = ("fp32",)
    builds_without_gpu: bool = False
    # This returns why the backend does not support a GPU, or None if it does.
    why_unsupported: Callable[[str], str | None] = lambda _device: None


def _missing_packages(**extra_of_package: str) -> str | None:
    for package, extra in extra_of_package.items():
        if find_spec(package) is None:
            return f"{package} is not installed. {install_advice(extra)}"
    return None


def _missing_compiler() -> str | None:
    from duet_export.native.compiler import find_compiler

    try:
        find_compiler(this_machine())
    except BackendError:
        return f"there is no C compiler. Name GCC or Clang in CC. Or: {install_advice('native')}"
    return None


def _missing_cuda_provider() -> str | None:
    if missing := _missing_packages(onnxruntime="gpu", onnx="gpu"):
        return missing
    import onnxruntime

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        return f"this ONNX Runtime has no CUDA. Uninstall onnxruntime. {install_advice('gpu')}"
    return _missing_packages(cuda="gpu")


def _missing_cuda_pytorch() -> str | None:
    if missing := _missing_packages(torch="train"):
        return missing
    import torch

    if torch.version.cuda is None:
        return "this PyTorch has no CUDA. Install a build for CUDA, as pytorch.org describes"
    return _missing_packages(cuda="gpu")


def _why_rtx_is_unsupported(device: str) -> str | None:
    from duet_export.backends.gpu.cuda import Gpu
    from duet_export.backends.gpu.trt import check_rtx_runs_on

    gpu = Gpu(device)
    try:
        capability = gpu.compute_capability
    finally:
        gpu.close()
    try:
        check_rtx_runs_on(gpu.name, capability)
    except BackendError as error:
        return str(error)
    return None


def _onnx_file(export: Export, target: Target = "onnxruntime") -> ModelFile:
    from duet_export.graph.folding import fold
    from duet_export.graph.mask_form import for_target
    from duet_export.graph.writer import write_onnx

    metadata = for_target(export.shipped.metadata, target)
    if export.precision != "fp32":
        # A rounded file carries the limits of its gate, and the default ones do here.
        metadata = replace(metadata, precision=export.precision, limits=Limits())
    return ModelFile("onnx", write_onnx(fold(export.shipped.model), metadata))


def _library(export: Export) -> ModelFile:
    from duet_export.graph.folding import fold
    from duet_export.native.compiler import compile_library, find_compiler
    from duet_export.native.source import write_source

    target = this_machine()
    metadata = replace(export.shipped.metadata, library=LibraryInfo(target=target, prefix="duet"))
    weights = fold(export.shipped.model)
    # The assembler's lines that include a file are written for Linux alone.
    source = write_source(weights, metadata, rounded={}, blob_as_file=target.endswith("linux"))
    machine_code = compile_library(source, target, find_compiler(target))
    return ModelFile("library", metadata.to_file(partial(framed, machine_code)), trusted=True)


def _checkpoint(export: Export) -> ModelFile:
    from duet_core.training.checkpoint import Checkpoint

    return ModelFile.read(Checkpoint.from_arrays(export.shipped.model))


def _engine(builder: Literal["tensorrt", "rtx"], export: Export) -> ModelFile:
    from duet_export.workflows.engine import build_engine

    path = export.folder / f"{builder}.{export.precision}.engine"
    build_engine(_onnx_file(export, "tensorrt"), path, builder=builder, device=export.device)
    return ModelFile.read(path)


# fp16 is what a GPU is usually bought for, so those backends are checked in both precisions.
_GPU_PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16")

BACKENDS = (
    Backend(
        name="onnxruntime",
        on_gpu=False,
        what_is_missing=partial(_missing_packages, onnxruntime="cpu", onnx="cpu"),
        export=_onnx_file,
    ),
    Backend(name="native", on_gpu=False, what_is_missing=_missing_compiler, export=_library),
    Backend(
        name="pytorch",
        on_gpu=False,
        what_is_missing=partial(_missing_packages, torch="train", einops="train"),
        export=_checkpoint,
    ),
    Backend(
        name="onnxruntime-cuda",
        on_gpu=True,
        what_is_missing=_missing_cuda_provider,
        export=_onnx_file,
        precisions=_GPU_PRECISIONS,
    ),
    Backend(
        name="pytorch-cuda", on_gpu=True, what_is_missing=_missing_cuda_pytorch, export=_checkpoint
    ),
    # An engine's graph passes a gate in ONNX Runtime first, so both builders need that too.
    Backend(
        name="tensorrt",
        on_gpu=True,
        what_is_missing=partial(_missing_packages, tensorrt="tensorrt", onnxruntime="cpu"),
        export=partial(_engine, "tensorrt"),
        precisions=_GPU_PRECISIONS,
    ),
    Backend(
        name="tensorrt-rtx",
        on_gpu=True,
        what_is_missing=partial(_missing_packages, tensorrt_rtx="rtx", onnxruntime="cpu"),
        export=partial(_engine, "rtx"),
        precisions=_GPU_PRECISIONS,
        builds_without_gpu=True,
        why_unsupported=_why_rtx_is_unsupported,
    ),
)
