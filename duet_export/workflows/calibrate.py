"""`calibrate` fits a model's bands to recent rows, and leaves its point forecast as it is."""

import dataclasses
from typing import TypedDict, Unpack

import numpy as np
from msgspec.structs import replace

from duet_core.data.arrays import Forecast, Tensors
from duet_core.data.bands import LEVELS, stored_level, windows_needed
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError, ParityError
from duet_core.extras import require_extras
from duet_core.files import PathLike, claiming, permissions, write_model
from duet_core.keywords import public
from duet_core.messages import option
from duet_core.scoring import calibration
from duet_core.scoring.backtest import Selection, read_for
from duet_core.scoring.leakage import rows_to_calibrate_on, with_calibration_rows
from duet_core.scoring.predictor import Predictor, TensorPredictor
from duet_core.scoring.ranges import note_unusual_windows
from duet_core.scoring.scorer import Coverage, QuantileRequest, Scorer
from duet_core.table_options import TableKeywords, TableOptions, merge_options
from duet_core.tables import Source, windows_over
from duet_core.version import __version__
from duet_export.backends.onnx_session import cpu_session, fixed_batch, run_in_fixed_batches
from duet_export.backends.registry import open_model
from duet_export.backends.runner import LoadedModel
from duet_export.formats.file import ModelFile, ModelSource
from duet_export.formats.metadata import Metadata
from duet_export.runtime import bounds
from duet_export.runtime.arrays import ModelPredictor

with require_extras(onnx="calibrate"):
    from duet_export.graph.writer import as_learned, with_calibration

# A calibrated model must give at least this interval, and any that its graph has as an output.
_USUAL_LEVEL = 80
# Coverage on the rows that were fitted would flatter. So a trial is fitted to this share of the
# origins, and scored on the rest.
_SHARE_FOR_THE_TRIAL = 2 / 3


class Calibration(TypedDict):
    """The report of `calibrate`. Its intervals are keyed by their level."""

    output: str
    windows: int
    period: list[str]
    before: dict[str, Coverage]
    after: dict[str, Coverage]  # This is an estimate, and it is empty with too few rows.


@public
def calibrate(
    model: ModelSource,
    data: Source,
    output: PathLike,
    *,
    from_time: object = None,
    threads: int | None = None,
    force: bool = False,
    table: TableOptions | None = None,
    **table_keywords: Unpack[TableKeywords],
) -> Calibration:
    """Write a model anew, with its intervals or quantiles fitted to recent rows.

    The point forecast stays the same, bit for bit.

    Args:
        model: A checkpoint or an ONNX file.
        data: A frame, or the path of a table. It must hold rows that the model has not learned.
        output: Where to write the new model, which is of the same kind. A model of other channels
            that lies there is kept, as `NAME.previous.EXT`.
        from_time: The first time to fit to. The default is the first that the model has not seen.
        threads: The number of threads that the model runs on.
        force: Whether `output` may replace a file of another kind.
        table: The options for reading `data`.
        **table_keywords: The same options one by one, such as `fill=True`.

    Returns:
        The report that `duet-export calibrate --json` prints.

    Raises:
        ConfigError: The model is an engine or a library, or its unseen rows are not known.
        DataError: The table cannot be read, has too few new rows, or the model has learned them.
        ModelFileError: The model cannot be loaded.
        OutputError: `output` cannot be written, or is one of the inputs.
    """
    table_options = merge_options(table, table_keywords)
    file = ModelFile.read(model)
    _check_not_compiled(file)
    kind = "checkpoint" if file.kind == "checkpoint" else "ONNX file"
    with (
        claiming(output, model, data, kind=kind, force=force),
        open_model(file, threads=threads) as old,
    ):
        selection = _new_windows(old.metadata, data, table_options, from_time)
        uncalibrated = _as_learned(file) if old.metadata.model.quantiles else ModelPredictor(old)
        fitted = _fitted(old.metadata, uncalibrated, selection.windows)
        note_unusual_windows(selection.table, old.metadata.task, selection.windows)
        report = Calibration(
            output=str(output),
            windows=len(selection.windows),
            period=selection.period,
            before=_coverage(old, selection.windows, selection.channels),
            after=_trial_coverage(file, old.metadata, uncalibrated, selection, threads),
        )
        calibration.note_uncalibrated(fitted.bands, fitted.calibration)
        schema = with_calibration_rows(fitted.table, selection.table)
        metadata = replace(fitted, table=schema, written_by=__version__)
        write_model(output, _rewritten(file, metadata), permissions(model))
    return report


def _check_not_compiled(file: ModelFile) -> None:
    if file.kind not in ("engine", "library"):
        return
    suffix = "onnx" if file.kind == "engine" else "pt"
    command = "tensorrt" if file.kind == "engine" else "native"
    raise ConfigError(
        f"{file.name} is compiled, and cannot be changed. Calibrate what it was built "
        f"from, and build it again: duet-export calibrate MODEL.{suffix} DATA "
        f"-o NEW.{suffix} && duet-export {command} NEW.{suffix}"
    )


def _new_windows(
    metadata: Metadata, data: Source, table_options: TableOptions | None, from_time: object
) -> Selection:
    task = metadata.task
    table = read_for(task, data, table_options)
    rows = rows_to_calibrate_on(table, task.schema, from_time)
    windows = windows_over(table, task.lookback, task.horizon, rows, "all")
    return Selection(table, windows, table.reported(None), slice(0, task.horizon))


def _as_learned(file: ModelFile) -> Predictor:
    """Return a predictor of a model's quantiles before their calibration and any clip."""
    if file.kind == "checkpoint":
        return file.checkpoint().as_learned().predictor()
    config = file.metadata.model
    graph, tensor_of_output = as_learned(file.content, file.metadata)
    session = cpu_session(graph)
    tensors = list(tensor_of_output.values())
    batch_size = fixed_batch(session)

    def run(inputs: Tensors) -> Forecast:
        if batch_size is None:
            arrays = session.run(tensors, inputs)
        else:
            arrays = run_in_fixed_batches(session, tensors, inputs, batch_size)
        outputs = dict(zip(tensor_of_output, arrays, strict=True))
        return Forecast.from_tensors(outputs, config.quantiles)

    return TensorPredictor(config.lookback, run)


def _fitted(metadata: Metadata, uncalibrated: Predictor, windows: Windows) -> Metadata:
    """Return the metadata with a new calibration, or raise DataError if the rows are too few."""
    config = metadata.model
    level = max((_USUAL_LEVEL, *metadata.levels))
    if config.shown_quantiles and not config.reads_raw_windows:
        what = "its quantiles"
        needed = max(map(windows_needed, config.shown_quantiles))
    else:
        # The far quantiles of a head that reads raw windows follow their neighbours.
        what = f"the {level:g}% interval"
        needed = windows_needed(stored_level(min(level, LEVELS[-1])) / 100)
    if len(windows) < needed:
        raise DataError(
            f"calibrating {what} needs {needed} windows, which is {needed + config.horizon - 1} "
            f"rows that are new to the model, and there are {len(windows)} windows. Wait for more "
            f"rows, or name earlier ones with {option('from_time')}"
        )
    intervals, factors = calibration.calibrate(uncalibrated, windows, config, metadata.scaling)
    if intervals and level > max(intervals.levels, default=0):
        raise DataError(f"too many of these rows are filled in to calibrate {what}")
    return replace(metadata, intervals=intervals, calibration=factors)


def _coverage(model: LoadedModel, windows: Windows, channels: list[int]) -> dict[str, Coverage]:
    levels = bounds.what_to_score(model.metadata, None, channels).levels
    scorer = Scorer(windows, model.metadata.scaling.std, channels, ["mae"])
    return scorer.errors(ModelPredictor(model), QuantileRequest(levels)).overall_coverage()


def _trial_coverage(
    file: ModelFile,
    metadata: Metadata,
    uncalibrated: Predictor,
    selection: Selection,
    threads: int | None,
) -> dict[str, Coverage]:
    """Calibrate on the earlier windows alone, and return the coverage on the later ones."""
    windows = selection.windows
    origins = selection.table.step_of_row[selection.origins]
    cut = np.quantile(origins, _SHARE_FOR_THE_TRIAL)
    earlier = windows[np.flatnonzero(origins + windows.horizon <= cut)]
    later = windows[np.flatnonzero(origins >= cut)]
    try:
        trial = _fitted(metadata, uncalibrated, earlier)
    except DataError:
        return {}  # All the rows were enough to calibrate on, and this part of them is not.
    with open_model(_rewritten(file, trial), threads=threads) as model:
        return _coverage(model, later, selection.channels)


def _rewritten(file: ModelFile, metadata: Metadata) -> bytes:
    """Return the file's content with the calibration and the schema of `metadata`."""
    if file.kind == "checkpoint":
        checkpoint = dataclasses.replace(
            file.checkpoint(),
            schema=metadata.table,
            intervals=metadata.intervals,
            calibration=metadata.calibration,
        )
        return checkpoint.to_bytes()

    test = metadata.required_self_test
    with (
        open_model(file, threads=1) as old,
        open_model(with_calibration(file.content, metadata), threads=1) as new,
    ):
        old.self_test()
        before = old.checked_run(test.inputs())
        after = new.checked_run(test.inputs())
    if not np.array_equal(before.point, after.point, equal_nan=True):
        raise ParityError("calibration changed the point forecast, which it never may")
    # The self-test keeps PyTorch's point forecasts. Only the graph can give the new quantiles.
    is_point = np.less(test.steps, metadata.model.horizon)[:, None]
    expected = np.where(is_point, test.expected, after.stacked()[:, test.steps])
    test = replace(test, forecast=expected.astype("<f4").tobytes())
    return with_calibration(file.content, replace(metadata, self_test=test))
