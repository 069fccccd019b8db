"""Comparing the latency of model files, or of every form of one checkpoint, in one table."""

import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

import numpy as np

import duet_export
from duet_core.data.arrays import Tensors, batch_size, select
from duet_core.devices import gpu_index
from duet_core.errors import BackendError, ConfigError, DuetError
from duet_core.files import PathLike, command_line
from duet_core.logs import export_log
from duet_core.table_options import TableOptions
from duet_export.backends.gpu.cuda import gpu_name
from duet_export.backends.registry import open_model
from duet_export.backends.runner import LoadedModel, TimedOnGpu
from duet_export.formats.file import ModelFile
from duet_export.formats.framing import suffix_for, this_machine
from duet_export.reference import probes
from duet_export.runtime.arrays import run_once
from duet_export.workflows import latency
from duet_export.workflows.latency import Machine, machine

_BUILDERS = {"onnx": "export_onnx", "native": "build_library", "tensorrt": "build_engine"}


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
    device_p50_ms: NotRequired[float]  # on a GPU, without the transfers
    device_p95_ms: NotRequired[float]
    device_p99_ms: NotRequired[float]
    windows_per_second: float
    speedup: float | None
    bytes: int
    max_error: float


class Benchmark(TypedDict):
    """The report of `bench`."""

    machine: Machine
    rows: list[Timing]
    unavailable: list[dict[str, str]]  # each has a model, a device and the reason
    fastest: NotRequired[list[dict[str, Any]]]  # each has a batch, a model, p50_ms and a command


@dataclass(frozen=True)
class Form:
    """One way to run a model. Getting its file may build it, and may fail on this machine."""

    name: str
    device: str
    file: Callable[[], ModelFile]
    command: str = ""  # that makes it
    batch: int | None = None  # the only size that it is timed at
    is_baseline: bool = False  # whether it is a checkpoint's reference eager model


class _Contender(NamedTuple):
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

    def files(self, models: Sequence[PathLike]) -> Benchmark:
        """Time every model on every device. A checkpoint brings the eager baseline with it."""
        forms = []
        for file in (ModelFile.read(one, trust=self.trust) for one in models):
            usable = [one for one in self.devices if file.kind != "engine" or one != "cpu"]
            for device in (usable if file.kind != "library" else []) or [file.default_device]:
                form = Form(file.name, device, partial(replace, file))
                forms += [replace(form, is_baseline=True)] * (file.kind == "checkpoint") + [form]
        report = self._timed(forms, (RuntimeError,))
        del report["fastest"]
        return report

    def every_form(self, models: Sequence[PathLike]) -> Benchmark:
        """Build each form of one checkpoint through its gate, time them, and name the fastest."""
        file = ModelFile.read(models[0])
        if len(models) > 1 or file.kind != "checkpoint":
            raise ConfigError("--all builds every form of one checkpoint, so name just that")
        with tempfile.TemporaryDirectory() as folder:
            devices = self.devices or ["cpu"]
            forms = [one for device in devices for one in self._forms(file, device, Path(folder))]
            return self._timed(forms, (DuetError, RuntimeError))  # PyTorch raises the second

    def _forms(self, file: ModelFile, device: str, folder: Path) -> Iterator[Form]:
        index = gpu_index(device)

        def built(name: str, command: str, suffix: str, **flags: Any) -> Form:
            def build() -> ModelFile:
                export_log.info("preparing %s on %s", name, device)
                if index is not None:
                    gpu_name(index)  # a missing GPU fails before the slow part
                path, builder = folder / f"{name}{suffix}", getattr(duet_export, _BUILDERS[command])
                builder(file.name, path, data=self.data, table=self.table, **flags)
                return ModelFile.read(path, trust=True)

            given = (flags | {"data": self.data}).items()
            pairs = [(f"--{key.replace('_', '-')}", str(value)) for key, value in given if value]
            words = [word for pair in pairs for word in pair]
            line = command_line(["duet-export", command, file.name, *words])
            return Form(name, device, build, line, flags.get("opt_batch"))

        as_it_is = partial(replace, file), f"Forecaster.load({file.name!r}, device={device!r})"
        yield Form("eager", device, *as_it_is, is_baseline=True)
        yield Form("checkpoint" if index is None else "CUDA graph", device, *as_it_is)
        for precision in ("fp32", "int8" if index is None else "fp16"):
            yield built(f"ONNX {precision}", "onnx", ".onnx", precision=precision)
        if index is None:
            for one in ("fp32", "fp16", "int8"):
                yield built(f"native {one}", "native", suffix_for(this_machine()), precision=one)
            return
        for precision, batch in itertools.product(("fp32", "fp16", "int8"), self.batches):
            name = f"engine {precision} for batch {batch}"
            sizes = {"opt_batch": batch, "max_batch": batch}
            yield built(name, "tensorrt", ".engine", precision=precision, **sizes, device=device)

    def _opened(self, form: Form, stack: ExitStack) -> _Contender:
        file = form.file()
        if form.is_baseline:
            checkpoint = file.checkpoint()
            import torch

            from duet_export.backends.pytorch import reference_model

            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.threads)
            model = reference_model(checkpoint, form.device)
        else:
            model = stack.enter_context(open_model(file, form.device, self.threads))
        # A first run compiles, captures and allocates, and so may fail.
        model.run(probes.ordinary(model.metadata, 1, seed=0).inputs)
        return _Contender(form, len(file.content), model)

    def _timed(self, forms: Iterable[Form], excused: tuple[type[Exception], ...]) -> Benchmark:
        """Time the forms side by side. One that fails with an `excused` error is listed instead."""
        ready, unavailable, rows, fastest = [], [], [], []
        with ExitStack() as stack:
            for form in forms:
                try:
                    ready.append(self._opened(form, stack))
                except excused as error:
                    failure = {"model": form.name, "device": form.device, "reason": str(error)}
                    unavailable += [failure] * (failure not in unavailable)
            if not ready:
                reasons = dict.fromkeys(one["reason"] for one in unavailable)
                raise BackendError("nothing could run: " + "; ".join(reasons))
            inputs = self._inputs(ready)
            for batch in self.batches:
                own = [one for one in ready if one.form.batch in (None, batch)]
                rows += (timed := list(_rows(own, select(inputs, slice(batch)), self.seconds)))
                best, row = min(zip(own, timed, strict=True), key=lambda pair: pair[1]["p50_ms"])
                named = {"batch": batch, "model": row["model"], "p50_ms": row["p50_ms"]}
                fastest.append(named | {"command": best.form.command})
        gpu = next((index for index in map(gpu_index, self.devices) if index is not None), 0)
        return Benchmark(
            machine=machine(self.threads, gpu), rows=rows, unavailable=unavailable, fastest=fastest
        )

    def _inputs(self, ready: Sequence[_Contender]) -> Tensors:
        first = ready[0].model.metadata
        for form, _, model in ready:
            own, inputs = model.metadata, first.signature.inputs
            if own.signature.inputs != inputs or own.model.horizon != first.model.horizon:
                raise ConfigError(
                    f"{form.name} and {ready[0].form.name} differ in lookback, horizon, channels "
                    "or known values, so they cannot be compared on one input. Bench them apart"
                )
        if self.data is None:
            return probes.ordinary(first, max(self.batches), seed=0).inputs
        from duet_export.workflows.pipeline import read_windows

        return read_windows(self.data, self.table, first).exactly(max(self.batches)).inputs()


def _rows(contenders: Sequence[_Contender], inputs: Tensors, seconds: float) -> Iterator[Timing]:
    batch, first = batch_size(inputs), contenders[0].model
    timers: dict[tuple[int, str], latency.Timer] = {}
    for index, (_, _, model) in enumerate(contenders):
        timers[index, ""] = latency.wall_clock(run_once, model, inputs)
        if isinstance(model.runner, TimedOnGpu):
            timers[index, "device_"] = partial(model.runner.device_seconds, batch)
    samples = latency.measure(timers, seconds)
    times: list[dict[str, Any]] = [{} for _ in contenders]
    for (index, prefix), values in samples.items():
        ranks = zip((50, 95, 99), latency.percentiles(values), strict=True)
        times[index] |= {f"{prefix}p{rank}_ms": milliseconds for rank, milliseconds in ranks}
    pairs = list(zip(contenders, times, strict=True))
    eager_ms = {one.model.device: own["p50_ms"] for one, own in pairs[::-1] if one.form.is_baseline}
    reference = first.run(inputs).point
    for index, ((form, size, model), own) in enumerate(pairs):
        # Against eager PyTorch on the same device, where that was timed.
        baseline = eager_ms.get(model.device) or next(reversed(eager_ms.values()), None)
        error = np.abs(model.run(inputs).point - reference) / first.metadata.scaling.std
        own |= {"model": form.name, "backend": model.runner.backend, "device": model.device}
        own |= {"precision": model.metadata.precision, "batch": batch, "bytes": size}
        own |= {"runs": len(samples[index, ""]), "windows_per_second": 1000 * batch / own["p50_ms"]}
        own |= {"speedup": baseline and baseline / own["p50_ms"], "max_error": float(error.max())}
        yield cast(Timing, own)
