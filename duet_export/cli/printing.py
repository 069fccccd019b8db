"""Reports as lines of text. Results go to stdout, and notes to stderr."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

from duet_core.errors import OutputError
from duet_core.messages import printable

if TYPE_CHECKING:
    from duet_core.tuning.run import Tuning
    from duet_export.parity.gate import GateReport
    from duet_export.workflows.bench import Benchmark
    from duet_export.workflows.calibrate import Calibration
    from duet_export.workflows.compare import Comparison
    from duet_export.workflows.compress import Compression
    from duet_export.workflows.engine import EngineReport
    from duet_export.workflows.evaluate import Evaluation
    from duet_export.workflows.library import LibraryReport
    from duet_export.workflows.onnx_file import ExportReport
    from duet_export.workflows.verify import VerifyReport


Report = TypeVar("Report", bound=Mapping[str, Any])  # a typed dict, which --json prints as it is
Fields = Mapping[str, Any]  # a row of a table, or a part of a report that is read by a varying key
_MOST_ROWS = 30
_FIGURES = {"mse": "mse", "mae": "mae", "raw_mse": "raw_mse", "raw_mae": "raw_mae", "mase": "mase"}
_FIGURES |= {"wape %": "wape", "bias %": "bias"}
_OF_INTERVALS = {f"{key} %": key for key in ("coverage", "below", "above")}
_OF_INTERVALS |= {key: key for key in ("width", "raw_width", "score")}
_OF_QUANTILES = {"pinball": "pinball", "at or under %": "under"}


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
    shown = [json.dumps(report, ensure_ascii=False)] if as_json else lines(printable(report))
    write_stdout("".join(f"{line}\n" for line in shown).encode(errors="replace"))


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
        for one in parity.get("rounded_windows", ()):
            yield (
                f"  {one['window']}: {one['tolerance_used']:.2g} times the tolerance, where eager "
                f"float32 itself needs {one['eager_tolerance_used']:.2g}; twice that is allowed"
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
    if earlier := report["before_refit"]:
        yield f"It was then refitted on all rows. The scores are those of {earlier}"


def compression_lines(report: "Compression") -> Iterator[str]:
    yield f"on {report['windows']:,} validation windows, in scaled units:"
    rows = []
    for role, group in (("teacher", report["teachers"]), ("student", report["tried"])):
        for one in group:
            more = {"% over the best teacher": one["mse_increase"], "weights": one["parameters"]}
            rows.append({"": role, "model": one["name"], "mse": one["mse"]} | more)
    yield table(rows, 2)
    yield ""
    for speed in report["speed"]:
        yield (
            f"batch {speed['batch']}: {speed['ms']:.3g} ms once exported, "
            f"{speed['over_eager']:.1f} times as fast as the reference eager teacher and "
            f"{speed['over_exported']:.1f} times its ONNX file"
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
    if (found := report.get("decisions")) and not found["expert_share"]:
        yield "\nThe seasonal head alone has no router and no attention."
    elif found:
        yield f"\non {found['windows']:,} windows:"
        experts = enumerate(zip(found["expert_share"], found["expert_weight"], strict=True))
        rows: Any = [{"expert": n, "share": s, "mean gate": w} for n, (s, w) in experts]
        yield table(rows)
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


def _pick(scores: Fields, headings: dict[str, str]) -> dict[str, Any]:
    return {heading: scores[key] for heading, key in headings.items()}


def _seen_line(seen: Fields | None) -> str:
    if seen is None:
        return "Whether the model has seen these rows is not known: it or the table has no dates."
    if not seen["windows"]:
        return f"None is in rows that the model has seen, which end at {seen['validation_end']}."
    return (
        f"{seen['windows']:,} are in rows that the model has seen: {seen['training_windows']:,} in "
        f"its training part (to {seen['training_end']}), and the rest in its validation part (to "
        f"{seen['validation_end']})."
    )


def evaluation_lines(report: "Evaluation", by: Sequence[str]) -> Iterator[str]:
    """Spell the report of `evaluate`, with the breakdowns in `by`."""
    start, end = report["period"]
    part = "" if report["part"] == "all" else f"{report['part']} "
    yield f"{report['windows']:,} {part}windows, {start} to {end} (mse, mae: scaled)"
    first, last = report["scored_steps"]
    if report["every"] > 1 or first > 1:
        yield f"An origin every {report['every']:,} rows; steps {first} to {last} are scored."
    yield _seen_line(report["seen"])
    contenders: Fields = {"model": report, **report["baselines"]}
    yield table(
        [{"": name.replace("_", " ")} | _pick(one, _FIGURES) for name, one in contenders.items()]
    )
    yield from _defeats(report)
    if intervals := report["intervals"]:
        yield table(
            [{"interval": f"{n}%"} | _pick(one, _OF_INTERVALS) for n, one in intervals.items()]
        )
    if report["pinball"] is not None:
        yield table([_quantile_row(report, share) for share in report["quantiles"]])
        yield f"mean pinball loss: {report['pinball']:.4g} (scaled)"

    yield from _breakdowns(report, by)
    if report["passed"] is not None:
        yield _coverage_verdict(report)


def _defeats(report: Fields) -> Iterator[str]:
    for metric, name in report["beaten_by"].items():
        if name is not None:
            yield (
                f"The {name.replace('_', ' ')} beats the model on {metric.upper()}: "
                f"{report['baselines'][name][metric]:.4g} against {report[metric]:.4g}."
            )


def _coverage_verdict(report: "Evaluation") -> str:
    limit, stock = report["min_coverage"], report["stock"]
    what = f"{stock:g} quantile of totals" if stock else f"{min(report['intervals'])}% interval"
    if report["passed"]:
        return f"\nThe {what} covers at least {limit:g}%."
    from duet_export.workflows.evaluate import held_in_each_period

    held = {name: one or 0 for name, one in held_in_each_period(report).items()}
    worst = min(held, key=held.__getitem__)
    return f"\nFAILED: the {what} covers {held[worst]:.1f}% in {worst}, under {limit:g}%"


def _quantile_row(report: "Evaluation", share: str) -> Fields:
    row = {"quantile": share} | _pick(report["quantiles"][share], _OF_QUANTILES)
    if of_total := report["sum_quantiles"].get(share):
        row |= {f"total: {name}": one for name, one in _pick(of_total, _OF_QUANTILES).items()}
    return row


def _by_step(columns: Fields, first: int) -> Fields:
    rows = zip(*columns.values(), strict=True)
    return {str(step): dict(zip(columns, row, strict=True)) for step, row in enumerate(rows, first)}


def _breakdowns(report: Fields, by: Sequence[str]) -> Iterator[str]:
    """Each stands beside the baseline that is best overall."""
    best = min(report["baselines"], key=lambda name: report["baselines"][name]["mae"])
    intervals, first = report["intervals"].items(), report["scored_steps"][0]
    stock = report["stock"]

    def breakdown(title: str, groups: Fields, coverages: Fields) -> str:
        rows = []
        for name, scores in groups.items():
            row = {title: name} | _pick(scores, _FIGURES)
            row[f"{best.replace('_', ' ')} raw_mae"] = scores["baselines"][best]["raw_mae"]
            row |= {f"% within {n}": held[name]["coverage"] for n, held in coverages.items()}
            for share, total in scores.get("sum_quantiles", {}).items():
                if float(share) == stock or (stock is None and float(share) > 0.5):
                    row[f"% totals under {share}"] = total["under"]
            rows.append(row | ({"windows": scores["windows"]} if "windows" in scores else {}))
        return table(rows)

    if "channel" in by or (not by and 1 < len(report["channels"]) <= _MOST_ROWS):
        yield breakdown("channel", report["channels"], {n: one["channels"] for n, one in intervals})
    if "step" in by:
        own, other = (_by_step(report["steps"][name], first) for name in ("model", best))
        groups = {n: one | {"baselines": {best: other[n]}} for n, one in own.items()}
        yield breakdown("step", groups, {n: _by_step(one["steps"], first) for n, one in intervals})
    if "entity" in by:
        yield breakdown("entity", report["entities"], {n: one["entities"] for n, one in intervals})
    for unit, periods in report["periods"].items():
        held = {
            n: {name: one["intervals"][n] for name, one in periods.items()} for n, _ in intervals
        }
        yield breakdown(unit, periods, held)


def _percent(change: Fields) -> dict[str, Any]:
    low, high = change["interval"] or (None, None)
    return {"change %": change["change"], "95% from": low, "to": high}


def comparison_lines(report: "Comparison") -> Iterator[str]:
    start, end = report["period"]
    windows = f"{report['windows']:,} windows of {report['horizon']} steps"
    yield f"{windows}, {start} to {end}, in OLD's scaled units"
    rows = []
    for name, one in (("OLD", report["old"]), ("NEW", report["new"])):
        row = {"": name} | pick(one, "model", "mse", "mae", "pinball")
        row |= {f"% within {level}": held["coverage"] for level, held in one["intervals"].items()}
        seen = one["seen"]["windows"] if one["seen"] else "not known"
        rows.append(row | {"ms": one["latency_ms"], "windows seen": seen})
    yield table(rows, 2)
    for title, groups in (("channel", report["channels"]), ("entity", report.get("entities", {}))):
        if len(groups) > 1:
            worst = sorted(groups, key=lambda name: -(groups[name]["change"] or 0))[:_MOST_ROWS]
            errors = {f"{side} {report['metric']}": f"{side}_error" for side in ("old", "new")}
            yield table(
                [{title: n} | _pick(groups[n], errors) | _percent(groups[n]) for n in worst]
            )
            if len(groups) > len(worst):
                yield f"the worst {len(worst)} of {len(groups):,}; --json has all"
    yield f"\n{_verdict(report)}"
    if report["passed"] is not None:
        outcome = "within" if report["passed"] else "FAILED: past"
        yield f"{outcome} the limit of {report['max_increase']:+g}%"


def _verdict(report: "Comparison") -> str:
    if report["change"] is None:
        return "OLD has no error on these rows, and NEW has"
    metric = "pinball loss" if report["metric"] == "pinball" else report["metric"].upper()
    change = f"NEW's {metric} is {report['change']:+.2f}% from OLD's"
    if report["interval"] is None:
        return f"{change}; these are too few rows to say how sure that is"
    low, high = report["interval"]
    meaning = "worse" if low > 0 else "better" if high < 0 else "no clear difference"
    return f"{change} (95% interval {low:+.2f}% to {high:+.2f}%): {meaning}"


def calibration_lines(report: "Calibration") -> Iterator[str]:
    start, end = report["period"]
    yield f"{report['windows']:,} windows, {start} to {end}"
    rows = [
        {"": when, "interval": f"{level}%"} | _pick(one, _OF_INTERVALS)
        for when, intervals in (("before", report["before"]), ("after", report["after"]))
        for level, one in intervals.items()
    ]
    if rows:
        yield table(rows, 2)
    if report["after"]:
        yield '"after" is estimated on the last third of the rows, from the first two thirds alone.'
    else:
        yield "These are too few rows to estimate the coverage afterwards."
    yield f"wrote {report['output']}"
