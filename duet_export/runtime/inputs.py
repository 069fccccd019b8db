"""From a user's arrays to a model's inputs: their shapes, short histories, gaps and refusals."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from duet_core.config import MAX_STEPS, ModelConfig
from duet_core.data import padding
from duet_core.data.arrays import HISTORY, KNOWN, Booleans, Floats, Integers
from duet_core.data.limits import InputCheck
from duet_core.errors import ConfigError, DataError
from duet_core.logs import export_log
from duet_core.messages import listing, option
from duet_export.formats.metadata import Metadata

# So many windows are checked at a time, so that the checks take no memory that grows.
_WINDOWS_CHECKED_AT_ONCE = 256

# A note names so many series with no reading, and counts the rest.
_MOST_SERIES_NAMED = 8

# These are the types of True and False. Writing the union in place would build it at every call.
_SWITCH_TYPES = (bool, np.bool_)

# Arrays by a model's names for its inputs. They are NumPy's, or another library's on a GPU.
Arrays = dict[str, Any]


@dataclass(slots=True)
class Inputs:
    """A batch of windows that a model can take, though not yet in float32.

    `history` is `[batch, lookback, channels]`, and `known` is
    `[batch, lookback + steps, features]`. The last two fields are only for a model that needs
    complete windows.
    """

    arrays: Arrays
    observed: Booleans | None = None  # False at each cell of the history that was filled in.
    real_rows: Integers | None = None  # The rows of each history that follow its padding.


def count_steps(metadata: Metadata, horizon: int | None) -> int:
    """Return the number of steps to forecast, and refuse a horizon that is not one."""
    if horizon is None:
        return metadata.model.horizon
    is_whole = isinstance(horizon, int | np.integer) and not isinstance(horizon, bool)
    if not (is_whole and 1 <= horizon <= MAX_STEPS):
        raise ConfigError(f"horizon must be a whole number from 1 to {MAX_STEPS}, got {horizon!r}")
    return int(horizon)


def prepare(
    metadata: Metadata,
    check: InputCheck,
    history: ArrayLike,
    known: ArrayLike | None,
    steps: int,
    fill: bool,
) -> tuple[Inputs, bool]:
    """Check a user's arrays, and return them as inputs. Also tell if they had no batch axis."""
    if not isinstance(fill, _SWITCH_TYPES):
        raise ConfigError(f"{option('fill')} is True or False, got {fill!r}")
    config = metadata.model
    arrays = {HISTORY: _as_numbers(history, HISTORY)}
    if known is not None:
        arrays[KNOWN] = _as_numbers(known, KNOWN)
    fewest_rows = 1 if config.is_seasonal else config.lookback
    check_shapes(metadata, arrays, steps, fewest_rows)
    is_single = arrays[HISTORY].ndim == 2
    if is_single:
        arrays = {name: array[None] for name, array in arrays.items()}

    if config.reads_raw_windows:
        inputs = _raw_inputs(metadata, check, arrays, steps)
    else:
        inputs = _complete_inputs(config, check, arrays, steps, fill)
    if known is not None:
        for _, piece in _pieces(inputs.arrays[KNOWN]):
            check.refuse_far_known(piece)
    return inputs, is_single


def _as_numbers(given: Any, name: str) -> Any:
    array = given if type(given) is np.ndarray else _as_array(given, name)
    if array.dtype.kind not in "fiu":
        raise DataError(f"{name} must hold floats or integers, got dtype {array.dtype}")
    return array


def _as_array(given: Any, name: str) -> Any:
    if hasattr(given, "columns"):
        raise DataError("predict takes an array; pass a frame to predict_df, which matches names")
    if isinstance(given, np.ma.MaskedArray):
        return np.ma.filled(given.astype(np.float64), np.nan)
    try:
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"{name} is not a rectangular array of numbers: {error}") from error


def check_shapes(metadata: Metadata, arrays: Arrays, steps: int, fewest_rows: int) -> None:
    """Refuse arrays whose shapes do not fit the model, or each other."""
    channels = metadata.model.channels
    shape = arrays[HISTORY].shape
    if len(shape) not in (2, 3) or shape[-1] != channels or shape[-2] < fewest_rows:
        raise DataError(
            f"history must be [batch, rows, {channels}] or [rows, {channels}] with at least "
            f"{fewest_rows} {'row' if fewest_rows == 1 else 'rows'}, got {list(shape)}"
        )
    if KNOWN in arrays or metadata.table.known:
        _check_known_shape(metadata, arrays, steps)


def _check_known_shape(metadata: Metadata, arrays: Arrays, steps: int) -> None:
    features = metadata.table.known
    if not features:
        raise DataError(f"this model has no known values, so it takes no {option('known')}")
    *batch, rows, _ = arrays[HISTORY].shape
    # Any other number of rows would leave in doubt which of them go with the history.
    for_the_steps = (*batch, rows + steps, len(features))
    for_the_whole_horizon = (*batch, rows + max(steps, metadata.model.horizon), len(features))
    shape = tuple(arrays[KNOWN].shape) if KNOWN in arrays else None
    if shape not in (for_the_steps, for_the_whole_horizon):
        names = [feature.name for feature in features]
        raise DataError(
            f"{option('known')} must be {list(for_the_steps)}: {listing(names)} for the history's "
            f"{rows} rows, then for the {steps} steps to forecast; got "
            f"{'none' if shape is None else list(shape)}"
        )


def latest_rows(arrays: Arrays, lookback: int, steps: int) -> Arrays:
    """Return the rows that a model reads, uncopied, from batches of at least `lookback` rows."""
    history = arrays[HISTORY]
    rows = history.shape[1]
    if rows == lookback and (KNOWN not in arrays or arrays[KNOWN].shape[1] == rows + steps):
        return arrays
    latest = {HISTORY: history[:, rows - lookback :, :]}
    if KNOWN in arrays:
        latest[KNOWN] = arrays[KNOWN][:, rows - lookback : rows + steps, :]
    return latest


def _with_leading_nans(arrays: Arrays, rows: int) -> Arrays:
    """Put so many rows of NaN before each batch."""
    longer = {}
    for name, array in arrays.items():
        batch, _, columns = array.shape
        absent = np.full((batch, rows, columns), np.nan, np.float32)
        longer[name] = np.concatenate([absent, array], axis=1)
    return longer


def _pieces(batch: Floats) -> list[tuple[int, Floats]]:
    """Cut a batch into views that are cheap to check, each with the number of its first window."""
    if len(batch) <= _WINDOWS_CHECKED_AT_ONCE:
        return [(0, batch)]
    starts = range(0, len(batch), _WINDOWS_CHECKED_AT_ONCE)
    return [(start, batch[start : start + _WINDOWS_CHECKED_AT_ONCE]) for start in starts]


def _raw_inputs(metadata: Metadata, check: InputCheck, arrays: Arrays, steps: int) -> Inputs:
    """Return inputs for a model that reads raw windows, in which every absent cell is NaN."""
    lookback = metadata.model.lookback
    missing_rows = lookback - arrays[HISTORY].shape[1]
    if missing_rows > 0:
        arrays = _with_leading_nans(arrays, missing_rows)
    arrays = latest_rows(arrays, lookback, steps)
    arrays[HISTORY] = _without_sentinels(check, arrays[HISTORY])
    _note_dead_series(metadata, arrays[HISTORY])
    return Inputs(arrays)


def _without_sentinels(check: InputCheck, given: Floats) -> Floats:
    """Check a batch of raw histories, and return it with NaN for each sentinel or infinity."""
    history = given
    blanked = 0
    for start, piece in _pieces(given):
        if check.is_usual(piece):
            continue
        span = slice(start, start + len(piece))
        # The model itself takes an infinity as absent, but it cannot tell the user so.
        is_infinite = np.abs(piece) > np.finfo(np.float32).max
        found = check.find_sentinels(piece) | is_infinite
        if found.any():
            if history is given:
                # This makes a copy, so that the user's array stays as it is.
                history = given.astype(np.result_type(given, np.float32))
                example = piece[found][0]
            history[span][found] = np.nan
            blanked += int(found.sum())
        check.check_history(history[span])
    if blanked:
        export_log.warning(
            "history holds %.7g, which seems to stand for a missing value; such cells are taken "
            "as absent (%s in all)",
            example,
            f"{blanked:,}",
        )
    return history


def _note_dead_series(metadata: Metadata, history: Floats) -> None:
    """Name each channel of a window that has no reading, and so gets NaN."""
    ends_in_gap = np.isnan(history[:, -1])
    if not np.count_nonzero(ends_in_gap):
        return
    windows, channels = np.nonzero(ends_in_gap)
    is_dead = np.isnan(history[windows, :, channels]).all(axis=1)
    dead = np.column_stack([windows, channels])[is_dead]
    if not len(dead):
        return
    names = [
        f"channel {metadata.table.channels[channel]!r} of window {window}"
        for window, channel in dead[:_MOST_SERIES_NAMED]
    ]
    if len(dead) > len(names):
        names.append(f"{len(dead) - len(names):,} more")
    export_log.warning("there is no reading in %s, so that forecast is NaN", ", ".join(names))


def _complete_inputs(
    config: ModelConfig, check: InputCheck, arrays: Arrays, steps: int, fill: bool
) -> Inputs:
    """Return inputs for a model that needs complete windows, filled and padded as it learned."""
    lookback = config.lookback
    batch, rows, _ = arrays[HISTORY].shape
    real_rows = None
    if rows < lookback:
        real_rows = np.full(batch, rows)
        arrays = _with_leading_nans(arrays, lookback - rows)
        # Real rows stand in until the padding is made, so that filling has something to carry.
        for name, array in arrays.items():
            arrays[name] = padding.repeat_start(array, lookback, real_rows, config.season)
    observed = None
    if fill:
        arrays, observed = _filled(check, arrays, lookback)
    inputs = Inputs(latest_rows(arrays, lookback, steps), observed, real_rows)
    if real_rows is not None:
        inputs = padded(config, inputs)

    for start, piece in _pieces(inputs.arrays[HISTORY]):
        if not check.is_usual(piece):
            check.refuse_sentinels(piece, start)
            check.check_history(piece)
    return inputs


def _filled(check: InputCheck, arrays: Arrays, lookback: int) -> tuple[Arrays, Booleans]:
    """Carry readings over each gap and sentinel. Also mark the latest cells that were observed."""
    history = np.where(check.find_sentinels(arrays[HISTORY]), np.nan, arrays[HISTORY])
    observed = ~np.isnan(history[:, -lookback:])
    filled = {HISTORY: padding.carry_forward(history)}
    if KNOWN in arrays:
        # A known value that lies ahead is never made up.
        past, ahead = np.split(arrays[KNOWN], [history.shape[1]], axis=1)
        filled[KNOWN] = np.concatenate([padding.carry_forward(past), ahead], axis=1)
    return filled, observed


def padded(config: ModelConfig, inputs: Inputs) -> Inputs:
    """Make up the rows before each history's real ones, by the season of a seasonal model.

    Arrays, tables and backtests all pass through here, so a short history has one forecast. The
    linear head has no season, and keeps the padding that its table gave it.
    """
    real_rows = inputs.real_rows
    if real_rows is None or not config.is_seasonal:
        return inputs
    arrays = {HISTORY: padding.pad_start(inputs.arrays[HISTORY], real_rows, config.season)}
    if KNOWN in inputs.arrays:
        known = inputs.arrays[KNOWN]
        arrays[KNOWN] = padding.repeat_start(known, config.lookback, real_rows, config.season)
    return replace(inputs, arrays=arrays)
