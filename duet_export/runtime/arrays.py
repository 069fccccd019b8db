"""Forecasting users' arrays: checks, blocks, and rolling forward."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from duet_core.config import MAX_STEPS
from duet_core.data.arrays import (
    FORECAST,
    HISTORY,
    KNOWN,
    LOWER,
    UPPER,
    Booleans,
    Float32,
    Floats,
    Forecast,
    Integers,
    Tensors,
    batch_size,
    named,
    select,
)
from duet_core.data.known import invalid
from duet_core.data.limits import InputCheck
from duet_core.data.windows import carry_forward, pad_start
from duet_core.errors import ConfigError, DataError
from duet_core.logs import export_log
from duet_core.messages import listing
from duet_export.backends.runner import LoadedModel
from duet_export.formats.metadata import Metadata

_FLOAT32 = np.dtype(np.float32)
_BLOCK_VALUES = 2**19  # of input or output, converted and checked at a time
_CHECKED = 256  # windows at a time
BLOCK = 64  # but at least this many windows, to keep every core or a GPU busy


def as_inputs(
    metadata: Metadata, check: InputCheck, given: dict[str, Any], steps: int, fill: bool
) -> tuple[dict[str, Any], bool, Booleans | None, Integers | None]:
    """Return what `latest_rows` does, the cells that were not filled, and any real rows."""
    arrays = {name: _numeric(one, name) for name, one in given.items()}
    config, real = metadata.model, None
    rows = arrays[HISTORY].shape[-2] if arrays[HISTORY].ndim > 1 else 0
    if is_short := 0 < rows < config.lookback and config.is_seasonal:
        before = np.arange(rows - config.lookback, 0) % min(config.season, rows)
        for name, array in arrays.items():
            if array.ndim > 1:
                arrays[name] = np.concatenate([array[..., before, :], array], -2)
    (inputs, single), observed = latest_rows(metadata, arrays, steps), None
    if fill:
        arrays[HISTORY] = np.where(check.find_sentinels(arrays[HISTORY]), np.nan, arrays[HISTORY])
        observed = ~np.isnan(latest_rows(metadata, arrays, steps)[0][HISTORY])
        for name, array in arrays.items():  # a known value that lies ahead is never made up
            past, ahead = np.split(array, [arrays[HISTORY].shape[-2]], axis=-2)
            arrays[name] = np.concatenate([carry_forward(past), ahead], axis=-2)
        inputs, _ = latest_rows(metadata, arrays, steps)
    count = len(inputs[HISTORY])
    if is_short:
        real = np.full(count, rows)
        inputs[HISTORY] = pad_start(inputs[HISTORY], real, config.season)
    for first in range(0, count, _CHECKED):
        block = inputs if count <= _CHECKED else select(inputs, slice(first, first + _CHECKED))
        if not check.is_usual(block[HISTORY]):
            check.refuse_sentinels(block[HISTORY], first)
            check.check_history(block[HISTORY])
        if KNOWN in block and np.count_nonzero(beyond := check.beyond_range(block[KNOWN])):
            raise DataError(check.describe_beyond(block[KNOWN], beyond))
    return inputs, single, observed, real


def latest_rows(
    metadata: Metadata, given: dict[str, Any], steps: int
) -> tuple[dict[str, Any], bool]:
    """Views of the rows that matter, with a batch axis, and whether that axis was added."""
    lookback, channels = metadata.model.lookback, metadata.model.channels
    array = given[HISTORY]
    if array.ndim not in (2, 3) or array.shape[-1] != channels or array.shape[-2] < lookback:
        raise DataError(
            f"history must be [batch, rows, {channels}] or [rows, {channels}] with at least "
            f"{lookback} rows, got {list(array.shape)}"
        )
    single = array.ndim == 2
    inputs = {HISTORY: array[..., -lookback:, :] if array.shape[-2] > lookback else array}
    if KNOWN in given or metadata.table.known:
        _check_known(metadata, given, steps)
        rows = array.shape[-2]
        inputs[KNOWN] = given[KNOWN][..., rows - lookback : rows + steps, :]
    return {name: one[None, ...] for name, one in inputs.items()} if single else inputs, single


def _check_known(metadata: Metadata, given: dict[str, Any], steps: int) -> None:
    names = [feature.name for feature in metadata.table.known]
    if not names:
        raise DataError("this model has no known values, so it takes no known=")
    *batch, rows, _ = given[HISTORY].shape
    # Any other number of rows would leave in doubt which of them go with the history.
    aheads = steps, max(steps, metadata.model.horizon)
    allowed = [(*batch, rows + ahead, len(names)) for ahead in aheads]
    if KNOWN not in given or tuple(given[KNOWN].shape) not in allowed:
        got = list(given[KNOWN].shape) if KNOWN in given else "none"
        raise DataError(
            f"known= must be {list(allowed[0])}: {listing(names)} for the history's {rows} rows, "
            f"then for the {steps} steps to forecast; got {got}"
        )


def _numeric(given: Any, name: str) -> Any:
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


def count_steps(metadata: Metadata, horizon: int | None) -> int:
    """Return the number of steps to forecast, and refuse a horizon that is not one."""
    if horizon is None:
        return metadata.model.horizon
    if not (isinstance(horizon, int | np.integer) and 1 <= horizon <= MAX_STEPS):
        raise ConfigError(f"horizon must be a whole number from 1 to {MAX_STEPS}, got {horizon!r}")
    return int(horizon)


@dataclass(frozen=True)
class ModelPredictor:
    """A loaded model of any backend as a `Predictor`."""

    model: LoadedModel

    @property
    def lookback(self) -> int:
        """The number of rows of history that the model reads."""
        return self.model.metadata.model.lookback

    def forecast(self, history: Floats, horizon: int, known: Any = None, **asked: Any) -> Forecast:
        """Forecast `horizon` steps. Past the model's own it rolls forward, with no quantiles."""
        blocks = in_blocks(self.model, named(history, known), horizon, **asked)
        join = partial(np.concatenate, dtype=np.float32)
        return Forecast.combine([one for _, one in blocks], join)


def in_blocks(
    model: LoadedModel,
    inputs: Tensors,
    steps: int,
    quantiles: Sequence[float] = (),
    observed: Booleans | None = None,
    real_rows: Integers | None = None,
) -> Iterator[tuple[slice, Forecast]]:
    """Forecast a block at a time, so that converting and checking take no memory that grows."""
    metadata = model.metadata
    note_rolling(metadata, steps)
    size = max(_BLOCK_VALUES // (metadata.signature.values * (1 + 2 * len(quantiles))), BLOCK)
    for start in range(0, batch_size(inputs), size):
        span = slice(start, start + size)
        block, run = select(inputs, span), partial(run_once, model, first=start)
        if not quantiles:
            points = roll(metadata, partial(run, only=FORECAST), block, steps, np.concatenate)
            yield span, Forecast(points)
            continue
        made = Forecast.from_tensors(run(whole_horizon(metadata, block)), metadata.model.quantiles)
        made = made.apply(lambda one: one[:, :steps])
        marks: Any = (None if one is None else one[span] for one in (observed, real_rows))
        yield span, metadata.bands.around(made, _float32(block[HISTORY]), quantiles, *marks)


def run_once(model: LoadedModel, inputs: Tensors, first: int = 0, only: str = "") -> Tensors:
    """Run the windows from number `first` on, and see that all outputs or `only` one are finite."""
    inputs = {name: _float32(array) for name, array in inputs.items()}
    outputs = model.runner(inputs)
    # Any NaN or infinity reaches its channel's forecast through RevIN's mean, so checking the
    # output covers the input too. A bound may be NaN where a channel has none.
    for name in [only] if only else outputs.keys() - {LOWER, UPPER}:
        if np.count_nonzero(finite := np.isfinite(outputs[name])) < finite.size:
            window = int(finite.reshape(len(finite), -1).all(1).argmin())
            raise _not_finite(model.metadata, select(inputs, slice(window, None)), first + window)
    return outputs


def note_rolling(metadata: Metadata, steps: int) -> None:
    """Warn if some steps will be forecast from earlier forecasts."""
    if steps > metadata.model.horizon:
        message = "steps past %d are forecast from earlier forecasts, and are less reliable"
        export_log.warning(message, metadata.model.horizon)


def roll(
    metadata: Metadata,
    run: Callable[[Tensors], Any],
    inputs: Tensors,
    steps: int,
    concatenate: Callable[..., Any],
) -> Any:
    """Forecast `steps`, feeding earlier ones back in past the model's horizon."""
    lookback, horizon = metadata.model.lookback, metadata.model.horizon
    history = inputs[HISTORY]
    pieces: list[Any] = []
    for step in range(0, steps, horizon):
        if pieces:
            history = concatenate([history, pieces[-1]], axis=1)[:, -lookback:, :]
        piece = {HISTORY: history}
        if KNOWN in inputs:
            piece[KNOWN] = inputs[KNOWN][:, step : step + lookback + horizon, :]
        pieces.append(run(whole_horizon(metadata, piece, concatenate))[FORECAST])
    return (concatenate(pieces, axis=1) if len(pieces) > 1 else pieces[0])[:, :steps, :]


def whole_horizon(
    metadata: Metadata, inputs: Tensors, concatenate: Callable[..., Any] = np.concatenate
) -> Tensors:
    """Extend known values that stop short of the model's horizon."""
    config, known = metadata.model, inputs.get(KNOWN)
    if known is None or not (missing := config.lookback + config.horizon - known.shape[1]):
        return inputs
    # No step reads a later one's values, so those past the last may be any valid ones.
    return {**inputs, KNOWN: concatenate([known, *[known[:, -1:, :]] * missing], axis=1)}


def _float32(array: Any) -> Float32:
    if array.dtype == _FLOAT32:
        return np.ascontiguousarray(array)
    with np.errstate(over="ignore"):  # reported after the run, by name
        converted: Float32 = array.astype(np.float32, order="C")
    return converted


def _not_finite(metadata: Metadata, inputs: Tensors, number: int) -> DataError:
    """Why the first window of `inputs` has no finite forecast."""
    history = inputs[HISTORY][0]
    if KNOWN in inputs and (wrong := invalid(inputs[KNOWN][0], metadata.table.known)).any():
        row, column = np.unravel_index(wrong.argmax(), wrong.shape)
        feature = metadata.table.known[column]
        last = feature.mean + len(feature.categories) - 1
        whole_number = f"a whole number from {feature.mean:g} to {last:g}"
        need = whole_number if feature.categories else "finite, and of a usual size"
        return DataError(
            f"known holds {inputs[KNOWN][0, row, column]:g} for {feature.name!r}, which must be "
            f"{need} (window {number}, step {row - len(history) + 1})"
        )
    size = np.nan_to_num(np.abs(metadata.scaling.scale(history)), nan=np.inf)
    row, channel = np.unravel_index(size.argmax(), size.shape)
    value, from_the_end = history[row, channel], row - len(history)
    where = f"channel {metadata.table.channels[channel]!r}, window {number}, row {from_the_end}"
    if np.isfinite(value):
        return DataError(f"the forecast is not finite; the largest input is {value:g} ({where})")
    advice = "Fill or drop it first"
    if np.isnan(value):
        advice += "; fill=True carries an earlier reading over it, if there is one"
    return DataError(f"history holds {value} as float32 ({where}). {advice}")
