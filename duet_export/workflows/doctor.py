"""Whether this machine can serve: each backend that is installed is tried on a small model."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, NotRequired, TypedDict

from duet_core.devices import available_threads, gpu_index
from duet_core.errors import BackendError, DuetError
from duet_core.logs import export_log
from duet_export.backends.gpu.cuda import gpu_name
from duet_export.backends.registry import open_model
from duet_export.formats.metadata import Precision
from duet_export.formats.self_test import SelfTestResult
from duet_export.reference import probes
from duet_export.workflows import latency
from duet_export.workflows.doctor_backends import BACKENDS, Backend, Export
from duet_export.workflows.doctor_model import DoctorModel, load_doctor_model
from duet_export.workflows.machine import Machine, machine

# One window shows a backend's overhead, and a batch its arithmetic. `bench` uses the same two.
_BATCHES = (1, 64)

# This is long enough for a steady median, and keeps the whole report to seconds.
_SECONDS_TIMED = 0.1

Status = Literal["ok", "wrong", "absent", "not run"]


class Check(TypedDict):
    """What became of one backend at one precision."""

    backend: str
    precision: Precision | None  # This is None for a backend that could not be tried at all.
    status: Status
    detail: str | None  # This says what failed, what to install, or why nothing ran.
    self_test: NotRequired[SelfTestResult]
    p50_ms: NotRequired[dict[str, float]]  # The key is the batch size.


class Diagnosis(TypedDict):
    """The report of `doctor`."""

    machine: Machine
    no_gpu_because: str | None
    checks: list[Check]
    problems: list[str]
    passed: bool


class _GpuSearch(NamedTuple):
    """The GPU to use, or else the reason why there is none."""

    device: str | None
    failure: str | None


def doctor(device: str | None = None) -> Diagnosis:
    """Export a small model for each backend that is present, run its self-test, and time it.

    By default a GPU is used if there is one. "cpu" leaves the GPU's backends out, and "cuda" or
    "cuda:N" makes it a problem if none of them works.
    """
    index = gpu_index(device or "cuda")
    gpu = _find_gpu(index or 0)
    backends = [backend for backend in BACKENDS if index is not None or not backend.on_gpu]
    shipped = load_doctor_model()
    checks: list[Check] = []
    with tempfile.TemporaryDirectory(prefix="duet-export-") as folder:
        for backend in backends:
            checks += _checks_of(backend, shipped, gpu, Path(folder))
    needs_gpu = device is not None and index is not None
    problems = _problems(checks, gpu, needs_gpu)
    return Diagnosis(
        machine=machine(available_threads(), index or 0),
        no_gpu_because=gpu.failure,
        checks=checks,
        problems=problems,
        passed=not problems,
    )


def _find_gpu(index: int) -> _GpuSearch:
    try:
        gpu_name(index)
    except BackendError as error:
        return _GpuSearch(device=None, failure=str(error))
    return _GpuSearch(device=f"cuda:{index}", failure=None)


def _checks_of(
    backend: Backend, shipped: DoctorModel, gpu: _GpuSearch, folder: Path
) -> Iterator[Check]:
    """Yield a check for each of a backend's precisions, or one that says why it was not tried."""
    device = gpu.device if backend.on_gpu else "cpu"
    try:
        obstacle = _obstacle(backend, device)
    except Exception as error:  # A package that is installed and broken can raise anything.
        obstacle = _failure(backend, None, error)
    if obstacle is not None:
        yield obstacle
        return
    for precision in backend.precisions:
        # A driver can also end the whole process. This note then shows which backend it was.
        export_log.info("checking %s in %s", backend.name, precision)
        try:
            yield _tried(backend, Export(shipped, precision, device, folder))
        except Exception as error:  # One backend's failure must not hide the others' results.
            yield _failure(backend, precision, error)


def _obstacle(backend: Backend, device: str | None) -> Check | None:
    """Return the check of a backend that cannot be tried here, or None if it can."""
    if missing := backend.what_is_missing():
        return Check(backend=backend.name, precision=None, status="absent", detail=missing)
    if device is None:
        reason = None if backend.builds_without_gpu else "it is installed, and there is no GPU"
    else:
        reason = backend.why_unsupported(device)
    if reason is None:
        return None
    return Check(backend=backend.name, precision=None, status="not run", detail=reason)


def _failure(backend: Backend, precision: Precision | None, error: Exception) -> Check:
    detail = str(error) if isinstance(error, DuetError) else f"{type(error).__name__}: {error}"
    return Check(backend=backend.name, precision=precision, status="wrong", detail=detail)


def _tried(backend: Backend, export: Export) -> Check:
    """Export the model, and test and time it if there is a device to run it on."""
    file = backend.export(export)
    if export.device is None:
        detail = "an engine was built, and there is no GPU to run it"
        return Check(
            backend=backend.name, precision=export.precision, status="not run", detail=detail
        )
    with open_model(file, export.device) as model:
        self_test = model.self_test()
        batches = [probes.ordinary(model.metadata, size, seed=0).inputs for size in _BATCHES]
        calls = [partial(model.run, inputs) for inputs in batches]
        milliseconds = latency.median_ms(calls, _SECONDS_TIMED)
    return Check(
        backend=backend.name,
        precision=export.precision,
        status="ok",
        detail=None,
        self_test=self_test,
        p50_ms=dict(zip(map(str, _BATCHES), milliseconds, strict=True)),
    )


def _problems(checks: list[Check], gpu: _GpuSearch, needs_gpu: bool) -> list[str]:
    """Say what keeps this machine from serving as it was asked to."""
    wrong = dict.fromkeys(check["backend"] for check in checks if check["status"] == "wrong")
    problems = [f"{name} is installed, and does not work" for name in wrong]
    working = {check["backend"] for check in checks if check["status"] == "ok"}
    working_on_gpu = working & {backend.name for backend in BACKENDS if backend.on_gpu}
    if needs_gpu and gpu.failure is not None:
        problems.append(gpu.failure)
    elif needs_gpu and not working_on_gpu:
        problems.append(f"no backend works on {gpu.device}")
    elif not working:
        problems.append("no backend works")
    return problems
