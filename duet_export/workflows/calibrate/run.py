"""From a model and recent rows to a model whose bands fit them, with the same point forecast."""

from contextlib import suppress
from typing import Any

import numpy as np
from msgspec.structs import replace

from duet_core.data import intervals
from duet_core.data.windows import Windows
from duet_core.errors import DataError
from duet_core.files import PathLike, claiming
from duet_core.reports import Report
from duet_core.scoring import calibration, quantile_calibration
from duet_core.scoring.leakage import rows_to_calibrate_on, with_calibration_rows
from duet_core.scoring.ranges import note_unusual_windows
from duet_core.scoring.scorer import Asked, Coverage, Figure, Scorer
from duet_core.scoring.selection import Selection
from duet_core.table_options import TableOptions
from duet_core.tables import Source, read_table, windows_over
from duet_core.version import __version__
from duet_export.backends.registry import open_model
from duet_export.backends.runner import LoadedModel
from duet_export.formats.file import ModelFile
from duet_export.formats.metadata import Metadata
from duet_export.runtime import bounds
from duet_export.runtime.predictor import ModelPredictor
from duet_export.workflows.calibrate.models import Recalibrable, recalibrable

_LOWEST_LEVEL_KEPT = 80  # percent, beside any level that the graph gives
_FOR_FITTING = 2 / 3  # of the origins, when the coverage afterwards is estimated on the rest


class Calibration(Report, frozen=True):
    """The report of `calibrate`. Its intervals are keyed by their level."""

    output: str
    windows: int
    period: list[str]
    before: dict[str, Coverage[Figure]]
    after: dict[str, Coverage[Figure]]  # estimated; empty with too few rows


def calibrate(
    model: PathLike,
    data: Source,
    output: PathLike,
    *,
    from_time: object = None,
    threads: int | None = None,
    table: TableOptions | None = None,
) -> dict[str, Any]:
    """Write a checkpoint or an ONNX file anew, with its intervals or quantiles fitted to `data`.

    By default it takes the rows that the model has not seen. The point forecast keeps its bits.
    """
    with claiming(output, model, data):
        file = ModelFile.read(model)
        changing = recalibrable(file, threads)
        with open_model(file, threads=threads) as old:
            selection = _select(old.metadata, data, table, from_time)
            windows = selection.windows
            new = _fitted(old, changing, windows)
            before = _coverage(old, windows, selection.channels)
            after = _estimated(old, changing, selection)
        if new.intervals is not None:
            calibration.note_missing_levels(new.intervals, new.table.channels, new.model.horizon)
        seen = with_calibration_rows(new.table, selection.table)
        changing.write(replace(new, table=seen, written_by=__version__), output)
    return Calibration(str(output), len(windows), selection.period, before, after).as_dict()


def _select(
    metadata: Metadata, data: Source, options: TableOptions | None, from_time: object
) -> Selection:
    config = metadata.model
    table = read_table(data, options, metadata.table).for_lookback(config.lookback)
    inside = rows_to_calibrate_on(table, metadata.table, from_time)
    windows = windows_over(table, config.lookback, config.horizon, inside, "all")
    if len(windows):
        note_unusual_windows(table, metadata.task, windows)
    return Selection(table, windows, table.reported(None), "all")


def _fitted(old: LoadedModel, changing: Recalibrable, windows: Windows) -> Metadata:
    """Return the metadata with a new calibration, or raise DataError if the rows are too few."""
    metadata, config = old.metadata, old.metadata.model
    level = max((_LOWEST_LEVEL_KEPT, *metadata.levels))
    if config.quantiles:
        what = "its quantiles"
        needed = max(map(quantile_calibration.windows_needed, config.quantiles))
    else:
        what, needed = f"the {level:g}% interval", intervals.windows_needed(level)
    if len(windows) < needed:
        raise DataError(
            f"calibrating {what} needs {needed} windows, which is {needed + config.horizon - 1} "
            f"rows that are new to the model after {config.lookback} earlier ones, and there are "
            f"{len(windows)} windows. Wait for more rows, or name earlier ones with --from"
        )
    if config.quantiles:
        found = quantile_calibration.calibrate_quantiles(changing.as_learned(), windows, config)
        return replace(metadata, calibration=found)
    measured = calibration.calibrate(ModelPredictor(old), windows, metadata.scaling)
    if level > max(measured.levels, default=0):
        raise DataError(f"too many of these rows are filled in to calibrate {what}")
    return replace(metadata, intervals=measured)


def _coverage(
    model: LoadedModel, windows: Windows, channels: list[int]
) -> dict[str, Coverage[Figure]]:
    levels = bounds.what_to_score(model.metadata, None, channels).levels
    scorer = Scorer(windows, model.metadata.scaling.std, channels, ["mae"])
    return scorer.errors(ModelPredictor(model), Asked(levels)).coverages()


def _estimated(
    old: LoadedModel, changing: Recalibrable, selection: Selection
) -> dict[str, Coverage[Figure]]:
    """Calibrate on the earlier rows alone, and measure the coverage on the later ones."""
    windows = selection.windows
    origins = selection.table.step_of_row[windows.starts]
    cut = np.quantile(origins, _FOR_FITTING)
    earlier, later = map(np.flatnonzero, (origins + windows.horizon <= cut, origins >= cut))
    with suppress(DataError), changing.load(_fitted(old, changing, windows[earlier])) as trial:
        return _coverage(trial, windows[later], selection.channels)
    return {}
