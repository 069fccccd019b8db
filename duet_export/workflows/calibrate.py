"""From a model and recent rows to a model whose bands fit them, with the same point forecast."""

import dataclasses
from contextlib import suppress
from typing import Any, TypedDict

import numpy as np
from msgspec.structs import replace

from duet_core.data.arrays import Forecast, Tensors
from duet_core.data.bands import stored_level, windows_needed
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError, ParityError
from duet_core.extras import require_extras
from duet_core.files import PathLike, claiming, permissions, write_whole
from duet_core.scoring import calibration
from duet_core.scoring.backtest import Selection, rows_to_calibrate_on, with_calibration_rows
from duet_core.scoring.predictor import Predictor, TensorPredictor
from duet_core.scoring.ranges import note_unusual_windows
from duet_core.scoring.scorer import Coverage, QuantileRequest, Scorer
from duet_core.table_options import TableOptions
from duet_core.tables import Source, read_table, windows_over
from duet_core.version import __version__
from duet_export.backends.onnx_cpu import cpu_session
from duet_export.backends.registry import open_model
from duet_export.backends.runner import LoadedModel
from duet_export.formats.file import ModelFile, ModelSource
from duet_export.formats.metadata import Metadata
from duet_export.runtime import bounds
from duet_export.runtime.arrays import ModelPredictor

with require_extras(onnx="calibrate"):
    from duet_export.graph.writer import as_learned, with_calibration

_LOWEST_LEVEL_KEPT = 80  # percent, beside any level that the graph gives
_FOR_FITTING = 2 / 3  # of the origins, when the coverage afterwards is estimated on the rest


class Calibration(TypedDict):
    """The report of `calibrate`. Its intervals are keyed by their level."""

    output: str
    windows: int
    period: list[str]
    before: dict[str, Coverage]
    after: dict[str, Coverage]  # estimated; empty with too few rows


def calibrate(
    model: ModelSource,
    data: Source,
    output: PathLike,
    *,
    from_time: object = None,
    threads: int | None = None,
    table: TableOptions | None = None,
    force: bool = False,
) -> Calibration:
    """Write a checkpoint or an ONNX file anew, with its intervals or quantiles fitted to `data`.

    By default it takes the rows that the model has not seen. The point forecast keeps its bits.
    """
    file = ModelFile.read(model)
    kind = "checkpoint" if file.kind == "checkpoint" else "ONNX file"
    with claiming(output, model, data, kind=kind, force=force):
        if file.kind in ("engine", "library"):
            source, command = ("onnx", "tensorrt") if file.kind == "engine" else ("pt", "native")
            raise ConfigError(
                f"{file.name} is compiled, and cannot be changed. Calibrate what it was built "
                f"from, and build it again: duet-export calibrate MODEL.{source} DATA "
                f"-o NEW.{source} && duet-export {command} NEW.{source}"
            )
        with open_model(file, threads=threads) as old:
            metadata, config = old.metadata, old.metadata.model
            read = read_table(data, table, metadata.table).for_lookback(config.lookback)
            inside = rows_to_calibrate_on(read, metadata.table, from_time)
            windows = windows_over(read, config.lookback, config.horizon, inside, "all")
            selection = Selection(read, windows, read.reported(None), slice(0, config.horizon))
            learned = _as_learned(file) if config.quantiles else ModelPredictor(old)
            new = _fitted(metadata, learned, windows)
            note_unusual_windows(read, metadata.task, windows)
            before, after = _coverage(old, windows, selection.channels), {}

            # The estimate calibrates on the earlier rows alone, and scores the later ones.
            origins = read.step_of_row[windows.starts]
            cut = np.quantile(origins, _FOR_FITTING)
            earlier, later = map(np.flatnonzero, (origins + config.horizon <= cut, origins >= cut))
            with suppress(DataError):
                trial = _changed(file, _fitted(metadata, learned, windows[earlier]))
                with open_model(trial, threads=threads) as estimating:
                    after = _coverage(estimating, windows[later], selection.channels)
            calibration.note_uncalibrated(new.bands, new.calibration)
            new = replace(new, table=with_calibration_rows(new.table, read), written_by=__version__)
            write_whole(output, _changed(file, new), permissions(model))
    period = selection.period
    return Calibration(
        output=str(output), windows=len(windows), period=period, before=before, after=after
    )


def _as_learned(file: ModelFile) -> Predictor:
    """Return a predictor of a model's quantiles before their calibration and any clip."""
    if file.kind == "checkpoint":
        return file.checkpoint().as_learned().predictor()
    config, (content, tensors) = file.metadata.model, as_learned(file.content, file.metadata)
    session = cpu_session(content)

    def run(inputs: Tensors) -> Forecast:
        outputs = dict(zip(tensors, session.run([*tensors.values()], inputs), strict=True))
        return Forecast.from_tensors(outputs, config.quantiles)

    return TensorPredictor(config.lookback, run)


def _fitted(metadata: Metadata, learned: Predictor, windows: Windows) -> Metadata:
    """Return the metadata with a new calibration, or raise DataError if the rows are too few."""
    config, level = metadata.model, max((_LOWEST_LEVEL_KEPT, *metadata.levels))
    what = "its quantiles" if config.shown_quantiles else f"the {level:g}% interval"
    needed = max(map(windows_needed, config.shown_quantiles or [stored_level(level) / 100]))
    if len(windows) < needed:
        raise DataError(
            f"calibrating {what} needs {needed} windows, which is {needed + config.horizon - 1} "
            f"rows that are new to the model after {config.lookback} earlier ones, and there are "
            f"{len(windows)} windows. Wait for more rows, or name earlier ones with --from"
        )
    intervals, factors = calibration.calibrate(learned, windows, config, metadata.scaling)
    if intervals and level > max(intervals.levels, default=0):
        raise DataError(f"too many of these rows are filled in to calibrate {what}")
    return replace(metadata, intervals=intervals, calibration=factors)


def _coverage(model: LoadedModel, windows: Windows, channels: list[int]) -> dict[str, Coverage]:
    levels = bounds.what_to_score(model.metadata, None, channels).levels
    scorer = Scorer(windows, model.metadata.scaling.std, channels, ["mae"])
    return scorer.errors(ModelPredictor(model), QuantileRequest(levels)).overall_coverage()


def _changed(file: ModelFile, new: Metadata) -> bytes:
    """Return the file with the calibration and the schema of `new`."""
    if file.kind == "checkpoint":
        bands: dict[str, Any] = {"intervals": new.intervals, "calibration": new.calibration}
        return dataclasses.replace(file.checkpoint(), schema=new.table, **bands).to_bytes()
    test = new.self_test
    with (
        open_model(file, threads=1) as old,
        open_model(with_calibration(file.content, new), threads=1) as changed,
    ):
        old.self_test()
        before, after = (one.checked_run(test.inputs()) for one in (old, changed))
    if not np.array_equal(before.point, after.point):
        raise ParityError("calibration changed the point forecast, which it never may")
    # The stored point forecasts stay PyTorch's. Only the graph can give the new quantiles.
    is_point = np.less(test.steps, new.model.horizon)[:, None]
    expected = np.where(is_point, test.expected, after.stacked()[:, test.steps])
    test = replace(test, forecast=expected.astype("<f4").tobytes())
    return with_calibration(file.content, replace(new, self_test=test))
