"""The report of doctor."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from duet_export.cli.reports.layout import Fields, pick, table

if TYPE_CHECKING:
    from duet_export.workflows.doctor import Check, Diagnosis


def diagnosis_lines(report: "Diagnosis") -> Iterator[str]:
    """Spell the machine, a row for each backend, what to do about any, and the verdict."""
    machine = report["machine"]
    yield f"CPU: {machine['cpu']}, {machine['threads']} threads, {machine['system']}"
    if machine["gpu"]:
        driver = machine["driver"] or "of unknown version"
        yield f"GPU: {machine['gpu']}, driver {driver}, up to CUDA {machine['driver_cuda']}"
    else:
        yield f"GPU: none; {report['no_gpu_because']}"
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    yield f"versions: {versions}"

    yield table([_row(check) for check in report["checks"]], name_columns=3)
    yield "\nerror: the self-test's largest, in scaled units; ms: the median time of a call"
    # Both precisions of a backend often have the same thing to say.
    details = [(check["backend"], check["detail"]) for check in report["checks"] if check["detail"]]
    for backend, detail in dict.fromkeys(details):
        yield f"{backend}: {detail}"

    if report["passed"]:
        working = [check["backend"] for check in report["checks"] if check["status"] == "ok"]
        yield f"\nThis machine can serve with: {', '.join(dict.fromkeys(working))}"
    else:
        yield f"\nFAILED: {'; '.join(report['problems'])}"


def _row(check: "Check") -> Fields:
    row = pick(check, "backend", "precision", "status")
    if "self_test" in check:
        row["error"] = float(f"{check['self_test']['max_error']:.1e}")
    for batch, milliseconds in check.get("p50_ms", {}).items():
        row[f"ms at batch {batch}"] = milliseconds
    return row
