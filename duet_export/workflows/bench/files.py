"""Comparing model files, backends and batch sizes in one table."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from duet_core.data.tensors import Tensors, batch_size, select
from duet_core.devices import available_threads, gpu_index
from duet_core.errors import BackendError, ConfigError
from duet_core.files import PathLike
from duet_core.imports import require_extras
from duet_core.reports import Report
from duet_core.table_options import TableOptions
from duet_export.backends.registry import open_model
from duet_export.backends.runner import BASELINE, LoadedModel, TimedOnGpu
from duet_export.formats.file import ModelFile
from duet_export.formats.metadata import Metadata
from duet_export.reference import probes
from duet_export.runtime.arrays import predict
from duet_export.workflows import latency
from duet_export.workflows.bench.machine import Machine, machine


class Timing(Report, frozen=True, kw_only=True):
    """The latency of one model at one batch size."""

    model: str
    backend: str
    device: str
    precision: str
    batch: int
    runs: int
    p50_ms: float
    p95_ms: float
    p99_ms: float
    device_p50_ms: float | UnsetType = UNSET
    device_p95_ms: float | UnsetType = UNSET
    device_p99_ms: float | UnsetType = UNSET
    windows_per_second: float
    speedup: float | None
    bytes: int
    max_error: float


class Unavailable(Report, frozen=True):
    """A model that could not run on a device, and why."""

    model: str
    device: str
    reason: str


class Fastest(Report, frozen=True):
    """The fastest form at one batch size."""

    batch: int
    model: str
    p50_ms: float
    command: str  # makes that form


class Benchmark(Report, frozen=True):
    """The report of `bench`."""

    machine: Machine
    rows: list[Timing]
    unavailable: list[Unavailable]
    fastest: list[Fastest] | UnsetType = UNSET


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    """The flags of `bench`."""

    batches: Sequence[int]
    devices: Sequence[str]
    threads: int | None
    seconds: float
    data: Any = None
    table: TableOptions | None = None

    @property
    def cores(self) -> int:
        """The number of threads that every model gets."""
        return self.threads or available_threads()


@dataclass(frozen=True)
class Contender:
    """A loaded model that is ready to be timed."""

    name: str
    bytes: int
    model: LoadedModel


@dataclass(frozen=True)
class Form:
    """One way to run a model. Opening it may build a file, and may fail on this machine."""

    name: str
    device: str
    open: Callable[[], list[Contender]]
    command: str = ""  # that makes it
    batch: int | None = None  # the only size that it is timed at


def bench(models: Sequence[PathLike], options: BenchOptions) -> Benchmark:
    """Time every model on every device. A checkpoint brings the eager baseline with it."""
    with ExitStack() as stack:
        forms = [
            Form(file.name, device, partial(_contenders, file, device, options.cores, stack))
            for file in map(ModelFile.read, models)
            for device in _devices_for(file, options.devices)
        ]
        return replace(time_forms(forms, options, (RuntimeError,)), fastest=UNSET)


def time_forms(
    forms: Iterable[Form], options: BenchOptions, excused: tuple[type[Exception], ...]
) -> Benchmark:
    """Time the forms side by side. One that fails with an `excused` error is listed instead."""
    ready: list[tuple[Form, Contender]] = []
    unavailable = []
    for form in forms:
        try:
            opened = form.open()
            for one in opened:  # a first run compiles, captures and allocates, and so may fail
                one.model.run(probes.ordinary(one.model.metadata, 1, seed=0).inputs)
            ready += [(form, contender) for contender in opened]
        except excused as error:
            unavailable.append(Unavailable(form.name, form.device, str(error)))
    if not ready:
        reasons = dict.fromkeys(one.reason for one in unavailable)
        raise BackendError("nothing could run: " + "; ".join(reasons))
    first = ready[0][1]
    for _, other in ready:
        if _sizes(other.model.metadata) != _sizes(first.model.metadata):
            raise ConfigError(
                f"{other.name} and {first.name} differ in lookback, horizon, channels or known "
                "values, so they cannot be compared on one input. Bench them apart"
            )
    inputs, rows, fastest = _inputs(first.model.metadata, options), [], []
    for batch in options.batches:
        own, contenders = zip(*(one for one in ready if one[0].batch in (None, batch)), strict=True)
        timed = list(_timed_rows(contenders, select(inputs, slice(batch)), options.seconds))
        form, best = min(zip(own, timed, strict=True), key=lambda pair: pair[1].p50_ms)
        fastest.append(Fastest(batch, form.name, best.p50_ms, form.command))
        rows += timed
    gpu = next((index for index in map(gpu_index, options.devices) if index is not None), 0)
    return Benchmark(machine(options.cores, gpu), rows, unavailable, fastest)


def _devices_for(file: ModelFile, devices: Sequence[str]) -> list[str]:
    usable = [device for device in devices if file.kind != "engine" or device != "cpu"]
    usable = [] if file.kind == "library" else usable
    return usable or [file.default_device]


def _sizes(metadata: Metadata) -> object:
    return metadata.signature.inputs, metadata.model.horizon


def _contenders(file: ModelFile, device: str, threads: int, stack: ExitStack) -> list[Contender]:
    models = [stack.enter_context(open_model(file, device, threads))]
    if file.kind == "checkpoint":
        models.insert(0, open_baseline(file, device, threads, stack))
    return [Contender(file.name, len(file.content), model) for model in models]


def open_baseline(file: ModelFile, device: str, threads: int, stack: ExitStack) -> LoadedModel:
    """Load the literal eager model, and set PyTorch's threads until `stack` closes."""
    with require_extras():
        import torch

        from duet_export.backends.literal import literal_model
        from duet_export.formats.checkpoints import as_checkpoint
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(threads)
    return literal_model(as_checkpoint(file), device)


def _inputs(metadata: Metadata, options: BenchOptions) -> Tensors:
    count = max(options.batches)
    if options.data is None:
        return probes.ordinary(metadata, count, seed=0).inputs
    from duet_export.workflows.real_windows import read_windows

    return read_windows(options.data, options.table, metadata).exactly(count).inputs()


def _timed_rows(
    contenders: Sequence[Contender], inputs: Tensors, seconds: float
) -> Iterator[Timing]:
    batch, models = batch_size(inputs), [contender.model for contender in contenders]
    timers: dict[tuple[int, str], latency.Timer] = {}
    for index, model in enumerate(models):
        timers[index, "wall"] = latency.wall_clock(predict, model, inputs)
        if isinstance(model.runner, TimedOnGpu):
            timers[index, "device"] = partial(model.runner.device_seconds, batch)
    samples = latency.measure(timers, seconds)
    times = {key: latency.percentiles(values) for key, values in samples.items()}
    reference, std = predict(models[0], inputs), models[0].metadata.scaling.std
    eager_ms: dict[str, float] = {}  # by device
    for index, model in enumerate(models):
        if model.runner.backend == BASELINE:
            eager_ms.setdefault(model.device, times[index, "wall"][0])

    for index, (contender, model) in enumerate(zip(contenders, models, strict=True)):
        median, p95, p99 = times[index, "wall"]
        on_device: Sequence[float | UnsetType] = times.get((index, "device")) or [UNSET] * 3
        # Against eager PyTorch on the same device, where that was timed.
        baseline = eager_ms.get(model.device) or next(iter(eager_ms.values()), None)
        yield Timing(
            model=contender.name,
            backend=model.runner.backend,
            device=model.device,
            precision=model.metadata.precision,
            batch=batch,
            runs=len(samples[index, "wall"]),
            p50_ms=median,
            p95_ms=p95,
            p99_ms=p99,
            device_p50_ms=on_device[0],
            device_p95_ms=on_device[1],
            device_p99_ms=on_device[2],
            windows_per_second=1000 * batch / median,
            speedup=None if baseline is None else baseline / median,
            bytes=contender.bytes,
            max_error=float((np.abs(predict(model, inputs) - reference) / std).max()),
        )
