"""The reports of onnx, tensorrt, native, verify and triton. All but the last start with a gate."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from duet_export.cli.reports.layout import Fields, megabytes

if TYPE_CHECKING:
    from duet_export.parity.gate import GateReport
    from duet_export.workflows.engine import EngineReport
    from duet_export.workflows.library import LibraryReport
    from duet_export.workflows.onnx_file import ExportReport
    from duet_export.workflows.triton import TritonReport
    from duet_export.workflows.verify import VerifyReport


def export_lines(report: "ExportReport") -> Iterator[str]:
    """Spell the report of `onnx`."""
    yield from _gate_lines(report)
    yield f"wrote {report['output']} ({report['precision']}, {megabytes(report['bytes'])})"


def engine_lines(report: "EngineReport") -> Iterator[str]:
    """Spell the report of `tensorrt`, which says whether the engine has run."""
    yield from _gate_lines(report)
    output = report["output"]
    smallest_batch, _, largest_batch = report["batch"]
    yield (
        f"wrote {output} and {output}.json ({report['precision']}, {megabytes(report['bytes'])}, "
        f"{report['builder']} {report['version']}, batch {smallest_batch} to {largest_batch})"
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
    """Spell the report of `native`, which says whether the code has run."""
    was_gated = "self_test" in report
    if was_gated:
        yield from _gate_lines(report)
    if report["output"]:
        yield f"wrote {report['output']} ({report['target']}, {megabytes(report['bytes'] or 0)})"
    yield f"wrote {', '.join(report['files'])}"
    if report["ran"]:
        return
    if was_gated:
        reason = "the figures above are of the same source, built for this machine"
    else:
        reason = "there is no compiler here"
    yield f"It was NOT RUN: {reason}. Call its self-test where it is used."


def verify_lines(report: "VerifyReport") -> Iterator[str]:
    """Spell the report of `verify`."""
    yield from _gate_lines(report)
    yield f"{report['model']} passes"


def triton_lines(report: "TritonReport") -> Iterator[str]:
    """Spell the report of `triton`."""
    yield f"wrote version {report['version']} of {report['folder']} ({report['backend']} backend)"


def _gate_lines(report: "GateReport") -> Iterator[str]:
    if parity := report.get("parity"):
        yield from _parity_lines(parity)
    if accuracy := report.get("accuracy"):
        yield from _accuracy_lines(accuracy)
    if agreement := report.get("agreement"):
        yield f"RMS from the ONNX file: {agreement['rms']:.1e} (limit {agreement['max_rms']:g})"
    test = report["self_test"]
    yield f"self-test: largest error {test['max_error']:.1e} on {test['windows']} windows"


def _parity_lines(parity: Fields) -> Iterator[str]:
    """Spell the figures of the fp32 gate, with each window that it excused."""
    yield (
        f"parity: largest error {parity['max_error']:.1e} in scaled units "
        f"({parity['tolerance_used']:.0%} of the tolerance at worst) against the "
        f"{parity['oracle']} model, on {parity['real_windows']} real and "
        f"{parity['synthetic_windows']} synthetic windows in batches of {parity['batch_sizes']}"
    )
    # The seasonal head alone counts as one expert, and takes no decision that could flip.
    if parity["experts"] > 1 or parity["boundary_windows"]:
        reached = parity["experts_reached"]
        yield f"  experts reached: {len(reached)} of {parity['experts']} {reached}"
        yield f"  windows with a boundary decision flipped: {len(parity['boundary_windows'])}"
    for window in parity["boundary_windows"]:
        yield (
            f"    {window['window']}: off by {window['error']:.1e}; matches with "
            f"{window['routing_flips']} routing and {window['mask_flips']} mask decisions flipped, "
            f"each within {window['largest_margin']:.1e}"
        )
    for window in parity.get("rounded_windows", ()):
        yield (
            f"  {window['window']}: {window['tolerance_used']:.2g} times the tolerance, where "
            f"eager float32 itself needs {window['eager_tolerance_used']:.2g}; twice that is "
            "allowed"
        )


def _accuracy_lines(accuracy: Fields) -> Iterator[str]:
    """Spell the figures of the gate for fp16 and int8."""
    yield (
        f"accuracy on {accuracy['windows']:,} real windows: MSE {accuracy['mse']:.4f}, "
        f"{accuracy['mse_increase']:+.3f}% from fp32 (limit {accuracy['max_mse_increase']:g}%); "
        f"largest RMS distance {accuracy['rms']:.4f} (limit {accuracy['max_rms']:g})"
    )
    if "pinball_increase" in accuracy:
        yield f"  pinball loss: {accuracy['pinball_increase']:+.3f}% from fp32 (the same limit)"
