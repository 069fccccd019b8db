"""The report of calibrate."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from duet_export.cli.reports.layout import BAND_COLUMNS, headed, table

if TYPE_CHECKING:
    from duet_export.workflows.calibrate import Calibration


def calibration_lines(report: "Calibration") -> Iterator[str]:
    """Spell how well each band covers, before and after."""
    start, end = report["period"]
    yield f"{report['windows']:,} windows, {start} to {end}"
    bands_at = {"before": report["before"], "after": report["after"]}
    rows = [
        {"": when, "interval": f"{level}%"} | headed(scores, BAND_COLUMNS)
        for when, bands in bands_at.items()
        for level, scores in bands.items()
    ]
    if rows:
        yield table(rows, name_columns=2)
    if report["after"]:
        yield '"after" is estimated on the last third of the rows, from the first two thirds alone.'
    else:
        yield "These are too few rows to estimate the coverage afterwards."
    yield f"wrote {report['output']}"
