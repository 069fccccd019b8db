"""Comparing model files, backends and batch sizes in one table."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from duet_core.data.arrays import Float32
from duet_core.data.options import TableOptions
from duet_core.errors import BackendError, ConfigError
from duet_core.files import PathLike
from duet_core.imports import naming_extras
from duet_export import latency
from duet_export.parity import probes
from duet_export.runtime.forecaster import Forecaster
from duet_export.runtime.loading import ModelFile
from duet_export.runtime.metadata import Metadata
from duet_export.runtime.runner import GpuRunner
from duet_export.runtime.threads import available_threads

BASELINE = "pytorch-literal"


@dataclass(frozen=True)
class Candidate:
    file: ModelFile
    backend: str
    device: str
    metadata: Metadata
    predict: Callable[[Float32], Float32]
    runner: object


def bench(
    models: Sequence[PathLike],
    batches: Sequence[int],
    devices: Sequence[str],
    threads: int | None,
    seconds: float,
    data: Any = None,
    table: TableOptions | None = None,
) -> dict[str, Any]:
    """Time every model on every device. A checkpoint brings the eager baseline with it."""
    threads = threads or available_threads()
    candidates: list[Candidate] = []
    unavailable = []
    with ExitStack() as stack:
        for file in map(ModelFile.read, models):
            for device in _devices_for(file, devices):
                try:
                    candidates += _candidates(file, device, threads, stack)
                except BackendError as error:
                    unavailable.append({"model": file.name, "device": device, "reason": str(error)})
        if not candidates:
            raise BackendError("nothing could run: " + "; ".join(u["reason"] for u in unavailable))
        first = candidates[0]
        for other in candidates:
            if _shape(other.metadata) != _shape(first.metadata):
                raise ConfigError(
                    f"{other.file.name} and {first.file.name} differ in lookback, horizon or "
                    "channels, so they cannot be compared on one input. Bench them apart"
                )
        history = _history(first.metadata, max(batches), data, table)
        rows = [row for size in batches for row in _rows(candidates, history[:size], seconds)]
    return {"machine": latency.machine(threads), "rows": rows, "unavailable": unavailable}


def _devices_for(file: ModelFile, devices: Sequence[str]) -> list[str]:
    usable = [device for device in devices if file.kind != "engine" or device != "cpu"]
    return usable or [file.default_device]


def _shape(metadata: Metadata) -> tuple[int, ...]:
    return metadata.model.lookback, metadata.model.horizon, metadata.model.channels


def _candidates(file: ModelFile, device: str, threads: int, stack: ExitStack) -> list[Candidate]:
    forecaster = stack.enter_context(Forecaster(file, device, threads))
    runner, metadata = forecaster._live(), forecaster._metadata
    own = Candidate(file, runner.backend, device, metadata, forecaster.predict, runner)
    if file.kind != "checkpoint":
        return [own]
    with naming_extras():
        import torch

        from duet_export.checkpoints import as_checkpoint
        from duet_export.torch_runners import literal_runner
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(threads)
    literal = literal_runner(as_checkpoint(file), device)
    return [Candidate(file, BASELINE, device, metadata, literal, literal), own]


def _history(metadata: Metadata, count: int, data: Any, table: TableOptions | None) -> Float32:
    if data is None:
        scaled = probes.ordinary(metadata.model, count, np.random.default_rng(0))
        return metadata.scaling.unscale(scaled).astype(np.float32)
    from duet_export.real_windows import read_windows

    windows = read_windows(data, table, metadata).spread_out(count)
    return windows[np.arange(count) % len(windows)].history()


def _rows(
    candidates: list[Candidate], history: Float32, seconds: float
) -> Iterator[dict[str, Any]]:
    batch = len(history)
    timers: dict[tuple[int, str], latency.Timer] = {}
    for index, candidate in enumerate(candidates):
        timers[index, "wall"] = latency.wall_clock(candidate.predict, history)
        if isinstance(candidate.runner, GpuRunner):
            timers[index, "device"] = partial(candidate.runner.device_seconds, batch)
    samples = latency.measure(timers, seconds)
    reference, std = candidates[0].predict(history), candidates[0].metadata.scaling.std
    eager = [index for index, one in enumerate(candidates) if one.backend == BASELINE]

    for index, candidate in enumerate(candidates):
        median = float(np.median(samples[index, "wall"]))
        # Against eager PyTorch on the same device where that was timed.
        baseline = min(eager, key=lambda i: candidates[i].device != candidate.device, default=None)
        yield {
            "model": candidate.file.name,
            "backend": candidate.backend,
            "device": candidate.device,
            "precision": candidate.metadata.precision,
            "batch": batch,
            "runs": len(samples[index, "wall"]),
            **latency.percentiles(samples[index, "wall"]),
            **(
                latency.percentiles(samples[index, "device"], "device_")
                if (index, "device") in samples
                else {}
            ),
            "windows_per_second": batch / median,
            "speedup": None if baseline is None else np.median(samples[baseline, "wall"]) / median,
            "bytes": len(candidate.file.content),
            "max_error": float((np.abs(candidate.predict(history) - reference) / std).max()),
        }
