"""The report of bench."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from duet_export.cli.reports.layout import Fields, pick, table

if TYPE_CHECKING:
    from duet_export.workflows.bench import Benchmark


def bench_lines(report: "Benchmark") -> Iterator[str]:
    """Spell the machine, a row for each model and batch size, and what could not run."""
    machine = report["machine"]
    timings = report["rows"]
    yield f"{machine['cpu']}, {machine['threads']} threads; GPU: {machine['gpu'] or 'none'}"
    if clocks := report.get("gpu_clocks"):
        yield ", ".join(f"{name} {speed}" for name, speed in clocks.items())
    any_on_gpu = any("device_p50_ms" in timing for timing in timings)
    yield table([_row(timing, any_on_gpu) for timing in timings])
    if winners := report.get("fastest"):
        yield ""
        for winner in winners:
            form = f"{winner['model']} on {winner['device']}"
            yield f"fastest at batch {winner['batch']}: {form}, {winner['p50_ms']:.4g} ms"
            yield f"  {winner['command']}"
    yield "\nerror: the largest difference from the batch's first row, in scaled units"
    if timings[0]["speedup"] is None:
        yield "speed-up: name the checkpoint too, to time eager PyTorch"
    for failure in report["unavailable"]:
        yield f"not available: {failure['model']} on {failure['device']}: {failure['reason']}"


def _row(timing: Fields, with_device_time: bool) -> Fields:
    cells = pick(timing, "model", "backend", "device", "precision", "batch")
    for percentile in ("p50", "p95", "p99"):
        cells[f"{percentile} ms"] = timing[f"{percentile}_ms"]
    if with_device_time:
        cells["device ms"] = timing.get("device_p50_ms")
    cells["windows/s"] = round(timing["windows_per_second"])
    cells["speed-up"] = None if timing["speedup"] is None else round(timing["speedup"], 2)
    cells["MB"] = round(timing["bytes"] / 1e6, 2)
    cells["error"] = timing["max_error"]
    return cells
