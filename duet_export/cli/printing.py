"""Reports as lines of text. Results go to stdout, and notes to stderr."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

from duet_core.errors import OutputError, printable

if TYPE_CHECKING:
    from duet_core.tuning.run import Tuning
    from duet_export.parity.gate import GateReport
    from duet_export.workflows.bench import Benchmark
    from duet_export.workflows.compress import Compression
    from duet_export.workflows.engine import EngineReport
    from duet_export.workflows.library import LibraryReport
    from duet_export.workflows.onnx_file import ExportReport
    from duet_export.workflows.triton import TritonReport
    from duet_export.workflows.verify import VerifyReport


Report = TypeVar("Report", bound=Mapping[str, Any])  # a typed dict, which --json prints as it is
Fields = Mapping[str, Any]  # a row of a table, or a part of a report that is read by a varying key


def printable_lines(message: str) -> str:
    """Escape a message's control characters, apart from its line breaks."""
    return "\n".join(printable(message.split("\n")))


def note(message: str) -> None:
    click.echo(printable_lines(message), err=True)


def write_stdout(content: bytes) -> None:
    """Write all of `content` to stdout, or raise OutputError."""
    if sys.stdout is None:
        raise OutputError("cannot write to stdout, which is closed")
    # Past Python's buffer, which would keep what failed and fail again at exit.
    stream = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
    rest = memoryview(content)
    try:
        sys.stdout.flush()
        while rest:
            rest = rest[stream.write(rest) or 0 :]
    except BrokenPipeError:
        raise  # as in `| head`, which click ends quietly
    except OSError as error:
        raise OutputError(f"cannot write to stdout: {error.strerror}") from error


def emit(report: Report, as_json: bool, lines: Callable[[Report], Iterable[str]]) -> None:
    """Print a report as JSON, or as the text that `lines` makes of it."""
    text = (
        json.dumps(report, ensure_ascii=False) if as_json else "\n".join(lines(printable(report)))
    )
    write_stdout(f"{text}\n".encode(errors="replace"))


def megabytes(size: int) -> str:
    return f"{size / 1e6:.2f} MB"


def table(rows: Sequence[Fields], labels: int = 1) -> str:
    """Lay out rows as a text table. The first `labels` columns hold names."""
    from tabulate import tabulate

    # The first columns hold names, which stay as they are even when they look like numbers.
    text = tabulate(
        rows, "keys", floatfmt=".4g", missingval="-", disable_numparse=list(range(labels))
    )
    return f"\n{text}"


def pick(row: Fields, *keys: str) -> dict[str, Any]:
    return {key: row[key] for key in keys}


def _gate_lines(report: "GateReport") -> Iterator[str]:
    if parity := report.get("parity"):
        yield (
            f"parity: largest error {parity['max_error']:.1e} in scaled units "
            f"({parity['tolerance_used']:.0%} of the tolerance at worst) against the "
            f"{parity['oracle']} model, on {parity['real_windows']} real and "
            f"{parity['synthetic_windows']} synthetic windows in batches of {parity['batch_sizes']}"
        )
        reached = parity["experts_reached"]
        yield f"  experts reached: {len(reached)} of {parity['experts']} {reached}"
        yield f"  windows with a boundary decision flipped: {len(parity['boundary_windows'])}"
        for one in parity["boundary_windows"]:
            yield (
                f"    {one['window']}: off by {one['error']:.1e}; matches with "
                f"{one['routing_flips']} routing and {one['mask_flips']} mask decisions flipped, "
                f"each within {one['largest_margin']:.1e}"
            )
    if accuracy := report.get("accuracy"):
        yield (
            f"accuracy on {accuracy['windows']:,} real windows: MSE {accuracy['mse']:.4f}, "
            f"{accuracy['mse_increase']:+.3f}% from fp32 "
            f"(limit {accuracy['max_mse_increase']:g}%); "
            f"largest RMS distance {accuracy['rms']:.4f} (limit {accuracy['max_rms']:g})"
        )
        if "pinball_increase" in accuracy:
            yield f"  pinball loss: {accuracy['pinball_increase']:+.3f}% from fp32 (the same limit)"
    if agreement := report.get("agreement"):
        yield f"RMS from the ONNX file: {agreement['rms']:.1e} (limit {agreement['max_rms']:g})"
    test = report["self_test"]
    yield f"self-test: largest error {test['max_error']:.1e} on {test['windows']} windows"


def export_lines(report: "ExportReport") -> Iterator[str]:
    yield from _gate_lines(report)
    yield f"wrote {report['output']} ({report['precision']}, {megabytes(report['bytes'])})"


def engine_lines(report: "EngineReport") -> Iterator[str]:
    yield from _gate_lines(report)
    output, (smallest, _, largest) = report["output"], report["batch"]
    yield (
        f"wrote {output} and {output}.json ({report['precision']}, {megabytes(report['bytes'])}, "
        f"{report['builder']} {report['version']}, batch {smallest} to {largest})"
    )
    tool = "trtexec" if report["builder"] == "tensorrt" else "RTX's trtexec"
    yield f"To time it with {tool}: {report['trtexec']}"
    if report["ran"]:
        yield f"The figures above are the engine's, on {report['gpu']}."
    else:
        yield (
            "The engine was built but NOT RUN: there is no GPU here, and the figures above are its "
            f"graph's, in ONNX Runtime. On the GPU, run: duet-export verify {output}"
        )


def library_lines(report: "LibraryReport") -> Iterator[str]:
    if gated := "self_test" in report:
        yield from _gate_lines(report)
    if report["output"]:
        yield f"wrote {report['output']} ({report['target']}, {megabytes(report['bytes'] or 0)})"
    yield f"wrote {', '.join(report['files'])}"
    if not report["ran"]:
        why = "the figures above are of the same source, built for this machine"
        yield (
            f"It was NOT RUN: {why if gated else 'there is no compiler here'}. Call its "
            "self-test where it is used."
        )


def verify_lines(report: "VerifyReport") -> Iterator[str]:
    yield from _gate_lines(report)
    yield f"{report['model']} passes"


def triton_lines(report: "TritonReport") -> Iterator[str]:
    yield f"wrote version {report['version']} of {report['folder']} ({report['backend']} backend)"


def training_lines(report: Fields) -> Iterator[str]:
    epoch = report["kept_epoch"]
    kept = f"epoch {epoch} of {report['epochs']}" if epoch else "the pretrained head"
    loss = report["validation_loss"]
    yield f"wrote {report['output']}: {kept}" + (f", validation loss {loss:.4f}" if loss else "")


def tuning_lines(report: "Tuning") -> Iterator[str]:
    yield f"on {report['validation_windows']:,} validation windows, in scaled units:"
    rows = [*report["candidates"], *report["baselines"]]
    if report["held_out"]:
        rows.append(report["held_out"] | {"name": "the result, on the test part"})
    errors = ("mse", "mae", "pinball") if report["model"]["pinball"] else ("mse", "mae")
    shown = (*errors, "epochs", "seconds")
    yield table([{"": row["name"].replace("_", " ")} | pick(row, *shown) for row in rows])
    if teacher := report["teacher"]:
        yield (
            f"\n{teacher['name']} forecast {teacher['labelled_windows']:,} training windows, and "
            f"validation gave it {teacher['weight']:.0%} of the result. On "
            f"{teacher['validation_windows']:,} validation windows:"
        )
        columns = (*errors, "lookback", "latency_ms")
        yield table([{"": row["name"]} | pick(row, *columns) for row in teacher["models"]])
    name, minutes = report["model"]["name"], report["seconds"] / 60
    yield f"\nwrote {report['output']} in {minutes:.1f} minutes: {name}"
    if report["before_refit"]:
        yield (
            f"It was then refitted on all rows. The scores are those of {report['before_refit']}"
        )


def compression_lines(report: "Compression") -> Iterator[str]:
    yield f"on {report['windows']:,} validation windows, in scaled units:"
    rows = []
    for role, group in (("teacher", report["teachers"]), ("student", report["tried"])):
        for one in group:
            more = {"% over the best teacher": one["mse_increase"], "weights": one["parameters"]}
            rows.append({"": role, "model": one["name"], "mse": one["mse"]} | more)
    yield table(rows, 2)
    yield ""
    for one in report["speed"]:
        yield (
            f"batch {one['batch']}: {one['ms']:.3g} ms once exported, "
            f"{one['over_eager']:.1f} times as fast as the reference eager teacher and "
            f"{one['over_exported']:.1f} times its ONNX file"
        )
    yield (
        f"wrote {report['output']}: {report['student']['name']}; as ONNX, "
        f"{megabytes(report['bytes'])} for the teacher's {megabytes(report['teacher_bytes'])}"
    )


def inspection_lines(report: Fields) -> Iterator[str]:

    def shown(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(
                f"{key} {shown(one)}" for key, one in value.items() if one not in (None, [])
            )
        if isinstance(value, list | tuple):
            rest = f" and {len(value) - 30:,} more" if len(value) > 30 else ""
            if value and isinstance(value[0], dict):  # known values and ranges, one to a line
                return "".join(f"\n    {shown(one)}" for one in value[:30]) + rest
            return ", ".join(map(shown, value[:30])) + rest
        return f"{value:.6g}" if isinstance(value, float) else str(value)

    for key, value in report.items():
        if key in ("decisions", "importance"):
            continue
        if isinstance(value, dict):
            yield f"{key}:"
            yield from (f"  {k}: {shown(one)}" for k, one in value.items() if one not in (None, []))
        elif value not in (None, []):
            yield f"{key}: {shown(value)}"
    if found := report.get("decisions"):
        yield f"\non {found['windows']:,} windows:"
        experts = enumerate(zip(found["expert_share"], found["expert_weight"], strict=True))
        rows: Any = [{"expert": n, "share": s, "mean gate": w} for n, (s, w) in experts]
        yield table(rows) if rows else "The seasonal head alone has no router and no attention."
        names, rows = found["channels"], []
        for index, shares in enumerate(found["attention"][:30]):
            ranked = sorted(set(range(len(names))) - {index}, key=lambda other: -shares[other])
            most = [f"{names[other]} {shares[other]:.0%}" for other in ranked if shares[other]]
            rest = f" and {len(most) - 3} more" if most[3:] else ""
            rows.append({"channel": names[index], "attends most to": ", ".join(most[:3]) + rest})
        yield table(rows, 2)
    if found := report.get("importance"):
        whose = {True: "that it learned", False: "new to it", None: "it may have learned"}
        yield (
            f"\nthe MAE on {found['windows']:,} windows {whose[found['learned']]}, when a known "
            "value is another window's:"
        )
        yield table([{"known": name, "rises by %": n} for name, n in found["mae_increase"].items()])


def bench_lines(report: "Benchmark") -> Iterator[str]:
    machine, rows = report["machine"], report["rows"]
    yield f"{machine['cpu']}, {machine['threads']} threads; GPU: {machine['gpu'] or 'none'}"
    on_gpu = any("device_p50_ms" in row for row in rows)

    def line(row: Fields) -> Fields:
        cells = pick(row, "model", "backend", "device", "precision", "batch")
        cells |= {f"p{n} ms": row.get(f"p{n}_ms") for n in (50, 95, 99)}
        cells |= {"device ms": row.get("device_p50_ms")} if on_gpu else {}
        cells["windows/s"] = round(row["windows_per_second"])
        cells["speed-up"] = row["speedup"] and round(row["speedup"], 2)
        return cells | {"MB": round(row["bytes"] / 1e6, 2), "error": row["max_error"]}

    yield table([line(row) for row in rows])
    if fastest := report.get("fastest"):
        yield ""
        for one in fastest:
            yield f"fastest at batch {one['batch']}: {one['model']}, {one['p50_ms']:.4g} ms"
            yield f"  {one['command']}"
    yield "\nerror: the largest difference from the batch's first row, in scaled units"
    if rows[0]["speedup"] is None:
        yield "speed-up: name the checkpoint too, to time eager PyTorch"
    for one in report["unavailable"]:
        yield f"not available: {one['model']} on {one['device']}: {one['reason']}"
