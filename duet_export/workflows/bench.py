"""Comparing the latency of model files, or of every form of one checkpoint, in one table."""

import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from duet_core.data.arrays import Tensors, batch_size, select
from duet_core.devices import gpu_index
from duet_core.errors import BackendError, ConfigError, DuetError, ParityError
from duet_core.extras import require_extras
from duet_core.messages import option
from duet_core.table_options import TableOptions
from duet_export.backends.registry import open_model
from duet_export.backends.runner import LoadedModel, TimedOnGpu
from duet_export.formats.file import ModelFile, ModelSource
from duet_export.reference import probes
from duet_export.runtime.arrays import run_once
from duet_export.workflows import latency
from duet_export.workflows.bench_forms import Exports, Form, forms_of_file
from duet_export.workflows.machine import Machine, gpu_clocks, machine


class Timing(TypedDict):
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
    # A GPU also reports its time without the transfers.
    device_p50_ms: NotRequired[float]
    device_p95_ms: NotRequired[float]
    device_p99_ms: NotRequired[float]
    windows_per_second: float
    speedup: float | None  # This is the baseline's median time over this row's.
    bytes: int
    max_error: float  # This is the furthest from the batch's first row, in scaled units.


class Unavailable(TypedDict):
    """A form that could not be built or loaded on this machine."""

    model: str
    device: str
    reason: str


class Fastest(TypedDict):
    """The fastest form at one batch size, and the command that makes it."""

    batch: int
    model: str
    device: str
    p50_ms: float
    command: str


class Benchmark(TypedDict):
    """The report of `bench`."""

    machine: Machine
    rows: list[Timing]
    unavailable: list[Unavailable]
    fastest: NotRequired[list[Fastest]]
    gpu_clocks: NotRequired[dict[str, str]]  # They are read as the last timing ends.


class _Contender(NamedTuple):
    """A form that has loaded, and has run once."""

    form: Form
    bytes: int
    model: LoadedModel


@dataclass(frozen=True, kw_only=True)
class Bench:
    """The flags of `bench`, and the runs that they describe."""

    batches: Sequence[int]
    devices: Sequence[str]
    threads: int
    seconds: float
    data: Any = None
    table: TableOptions | None = None
    trust: bool = False

    def files(self, models: Sequence[ModelSource]) -> Benchmark:
        """Time every model on every device. A checkpoint brings the eager baseline with it."""
        forms: list[Form] = []
        for model in models:
            forms += forms_of_file(ModelFile.read(model, trust=self.trust), self.devices)
        # A missing backend raises BackendError, which is a RuntimeError, and so is only listed. A
        # damaged file raises ModelFileError, which ends the command.
        report = self._time_forms(forms, excused=(RuntimeError,))
        # These files may be different models, so the quickest of them is no advice.
        del report["fastest"]
        return report

    def every_form(self, models: Sequence[ModelSource]) -> Benchmark:
        """Build each form of one checkpoint through its gate, time them, and name the fastest."""
        file = ModelFile.read(models[0])
        if file.kind == "onnx" and file.metadata.module:
            raise ConfigError(
                f"{option('all', True)} builds forms of a DUET checkpoint, and a traced module has "
                "only its ONNX file and engines of it. Name those files instead"
            )
        if len(models) > 1 or file.kind != "checkpoint":
            raise ConfigError(
                f"{option('all', True)} builds every form of one checkpoint, so name just that"
            )
        with tempfile.TemporaryDirectory() as folder:
            forms: list[Form] = []
            for device in self.devices or ["cpu"]:
                exports = Exports(file, device, Path(folder), self.data, self.table)
                forms += exports.forms(self.batches)
            # A form may fail its gate, and PyTorch reports its own failures as RuntimeError.
            return self._time_forms(forms, excused=(DuetError, RuntimeError))

    def _time_forms(self, forms: Iterable[Form], excused: tuple[type[Exception], ...]) -> Benchmark:
        """Time the forms side by side. One that fails with an `excused` error is listed instead."""
        gpus = [index for index in map(gpu_index, self.devices) if index is not None]
        rows: list[Timing] = []
        fastest = []
        with ExitStack() as stack:
            contenders, unavailable = self._open_all(forms, excused, stack)
            inputs = self._inputs(contenders)
            for batch in self.batches:
                suited = [
                    contender for contender in contenders if contender.form.batch in (None, batch)
                ]
                if not suited:
                    # Only engines for other batches could be built, and `unavailable` says why.
                    continue
                timings = _time_side_by_side(suited, select(inputs, slice(batch)), self.seconds)
                rows += timings
                fastest.append(_fastest(suited, timings))
            clocks = gpu_clocks(gpus[0]) if gpus else None

        here = machine(self.threads, gpus[0] if gpus else 0)
        report = Benchmark(machine=here, rows=rows, unavailable=unavailable, fastest=fastest)
        if clocks:
            report["gpu_clocks"] = clocks
        return report

    def _open_all(
        self, forms: Iterable[Form], excused: tuple[type[Exception], ...], stack: ExitStack
    ) -> tuple[list[_Contender], list[Unavailable]]:
        contenders = []
        unavailable = []
        for form in forms:
            try:
                with require_extras():
                    contenders.append(self._open(form, stack))
            except excused as error:
                failure = Unavailable(model=form.name, device=form.device, reason=str(error))
                # A checkpoint and its baseline have one name, and often fail for one reason.
                if failure not in unavailable:
                    unavailable.append(failure)
        if not contenders:
            distinct_reasons = dict.fromkeys(failure["reason"] for failure in unavailable)
            raise BackendError("nothing could run: " + "; ".join(distinct_reasons))
        return contenders, unavailable

    def _open(self, form: Form, stack: ExitStack) -> _Contender:
        file = form.file()
        if form.is_baseline:
            model = self._open_baseline(file, form.device, stack)
        else:
            model = stack.enter_context(open_model(file, form.device, self.threads))
        # A first run compiles, captures and allocates, and so may fail.
        model.run(probes.ordinary(model.metadata, 1, seed=0).inputs)
        return _Contender(form, len(file.content), model)

    def _open_baseline(self, file: ModelFile, device: str, stack: ExitStack) -> LoadedModel:
        # Exported files are timed without PyTorch, so it is imported only here.
        import torch

        from duet_export.backends.pytorch import reference_model

        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(self.threads)
        return reference_model(file.checkpoint(), device)

    def _inputs(self, contenders: Sequence[_Contender]) -> Tensors:
        """Return enough windows for the largest batch, from the table or else made up."""
        first = contenders[0]
        metadata = first.model.metadata
        for other in contenders[1:]:
            same_inputs = other.model.metadata.signature.inputs == metadata.signature.inputs
            same_horizon = other.model.metadata.model.horizon == metadata.model.horizon
            if not (same_inputs and same_horizon):
                raise ConfigError(
                    f"{other.form.name} and {first.form.name} differ in lookback, horizon, "
                    "channels or known values, so they cannot be compared on one input. Bench "
                    "them apart"
                )
        count = max(self.batches)
        if self.data is None:
            return probes.ordinary(metadata, count, seed=0).inputs
        # The pipeline needs the onnx package, which timing a file does not.
        from duet_export.workflows.pipeline import read_windows

        return read_windows(self.data, self.table, metadata).exactly(count).inputs()


def _time_side_by_side(
    contenders: Sequence[_Contender], inputs: Tensors, seconds: float
) -> list[Timing]:
    """Time each contender on one batch, and compare its forecast with the first contender's."""
    batch = batch_size(inputs)
    timers: dict[tuple[int, str], latency.Timer] = {}
    for index, contender in enumerate(contenders):
        runner = contender.model.runner
        timers[index, "whole call"] = latency.wall_clock(run_once, contender.model, inputs)
        if isinstance(runner, TimedOnGpu):
            timers[index, "device"] = partial(runner.device_seconds, batch)
    samples = latency.measure(timers, seconds)

    first_model = contenders[0].model
    first_forecast = first_model.run(inputs).point
    timings = []
    for index, contender in enumerate(contenders):
        forecast = contender.model.run(inputs).point
        # A channel with no reading is NaN in every form, and so has no error.
        if (np.isnan(forecast) != np.isnan(first_forecast)).any():
            raise ParityError(
                f"{contender.form.name} on {contender.form.device} and {contenders[0].form.name} "
                "give NaN in different places, so their times cannot be compared"
            )
        difference = np.abs(forecast - first_forecast)
        max_error = float(np.nanmax(difference / first_model.metadata.scaling.std, initial=0))
        whole_call = samples[index, "whole call"]
        on_device = samples.get((index, "device"))
        timings.append(_timing(contender, batch, whole_call, on_device, max_error))
    _add_speedups(contenders, timings)
    return timings


def _timing(
    contender: _Contender,
    batch: int,
    whole_call: Sequence[float],
    on_device: Sequence[float] | None,
    max_error: float,
) -> Timing:
    """Make a row of the report from the samples, which are in seconds."""
    model = contender.model
    milliseconds = latency.percentiles(whole_call)
    timing = Timing(
        model=contender.form.name,
        backend=model.runner.backend,
        device=model.device,
        precision=model.metadata.precision,
        batch=batch,
        runs=len(whole_call),
        p50_ms=milliseconds.p50,
        p95_ms=milliseconds.p95,
        p99_ms=milliseconds.p99,
        windows_per_second=1000 * batch / milliseconds.p50,
        speedup=None,
        bytes=contender.bytes,
        max_error=max_error,
    )
    if on_device is not None:
        device_milliseconds = latency.percentiles(on_device)
        timing["device_p50_ms"] = device_milliseconds.p50
        timing["device_p95_ms"] = device_milliseconds.p95
        timing["device_p99_ms"] = device_milliseconds.p99
    return timing


def _add_speedups(contenders: Sequence[_Contender], timings: Sequence[Timing]) -> None:
    """Compare each row with the baseline on its device or, failing that, on any device."""
    baselines = [
        timing
        for contender, timing in zip(contenders, timings, strict=True)
        if contender.form.is_baseline
    ]
    if not baselines:
        return
    for timing in timings:
        on_same_device = [row for row in baselines if row["device"] == timing["device"]]
        baseline = (on_same_device or baselines)[0]
        timing["speedup"] = baseline["p50_ms"] / timing["p50_ms"]


def _fastest(contenders: Sequence[_Contender], timings: Sequence[Timing]) -> Fastest:
    best = int(np.argmin([timing["p50_ms"] for timing in timings]))
    return Fastest(
        batch=timings[best]["batch"],
        model=timings[best]["model"],
        device=timings[best]["device"],
        p50_ms=timings[best]["p50_ms"],
        command=contenders[best].form.command,
    )
