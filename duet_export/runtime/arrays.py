"""Running a loaded model on arrays: a block at a time, and rolling forward past its horizon."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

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
    as_float32,
    as_tensors,
    batch_size,
    named,
    select,
)
from duet_core.data.known import invalid
from duet_core.errors import DataError
from duet_core.logs import export_log
from duet_core.messages import option
from duet_export.backends.runner import LoadedModel
from duet_export.formats.metadata import Metadata
from duet_export.runtime.inputs import Inputs, padded

# A block has about this many numbers going in and coming out, so that memory stays bounded.
_VALUES_IN_A_BLOCK = 2**19

# A block has at least this many windows, to keep every core or a GPU busy.
_SMALLEST_BLOCK = 64


@dataclass(frozen=True)
class ModelPredictor:
    """A loaded model of any backend as a `Predictor`."""

    model: LoadedModel

    @property
    def lookback(self) -> int:
        """The number of rows of history that the model reads."""
        return self.model.metadata.model.lookback

    def forecast(
        self,
        history: Floats,
        horizon: int,
        *,
        known: Floats | None = None,
        observed: Booleans | None = None,
        real_rows: Integers | None = None,
        quantiles: Sequence[float] = (),
        **_: object,
    ) -> Forecast:
        """Forecast as `Predictor.forecast` says. Quantiles end at the model's horizon."""
        inputs = Inputs(named(history, known), observed, real_rows)
        return forecast(self.model, padded(self.model.metadata.model, inputs), horizon, quantiles)


def forecast(
    model: LoadedModel, inputs: Inputs, steps: int, quantile_levels: Sequence[float] = ()
) -> Forecast:
    """Forecast every window, in float32. With any quantile comes the median."""
    if not quantile_levels and fits_one_run(model.metadata, inputs, steps):
        return Forecast(one_output(model, inputs.arrays, FORECAST))
    blocks = [block for _, block in in_blocks(model, inputs, steps, quantile_levels)]
    if blocks:
        return Forecast.combine(blocks, partial(np.concatenate, dtype=np.float32))
    config = model.metadata.model
    empty = np.empty((0, steps, config.channels), np.float32)
    quantiles = dict.fromkeys(sorted({*quantile_levels, 0.5}), empty) if quantile_levels else {}
    return Forecast(empty, quantiles, quantiles if config.sums else {})


def fits_one_run(metadata: Metadata, inputs: Inputs, steps: int) -> bool:
    """Tell whether this is the usual call, whose result is an output of the model as it is."""
    return steps == metadata.model.horizon and 0 < len(inputs.arrays[HISTORY]) <= _SMALLEST_BLOCK


def in_blocks(
    model: LoadedModel, inputs: Inputs, steps: int, quantile_levels: Sequence[float] = ()
) -> Iterator[tuple[slice, Forecast]]:
    """Yield the forecast of a block of windows at a time, with its place in the batch."""
    metadata = model.metadata
    note_rolling(metadata, steps)
    windows = batch_size(inputs.arrays)
    size = _SMALLEST_BLOCK
    if windows > size:
        size = _block_size(metadata, len(quantile_levels))
    for start in range(0, windows, size):
        span = slice(start, start + size)
        block = select(inputs.arrays, span)
        if not quantile_levels:
            run = partial(one_output, model, name=FORECAST, first=start)
            yield span, Forecast(roll(metadata, run, block, steps, np.concatenate))
            continue
        outputs = run_once(model, whole_horizon(metadata, block), start)
        outputs = {name: array[..., :steps, :] for name, array in outputs.items()}
        learned = Forecast.from_tensors(outputs, metadata.model.quantiles)
        history = as_float32(block[HISTORY])
        observed = None if inputs.observed is None else inputs.observed[span]
        real_rows = None if inputs.real_rows is None else inputs.real_rows[span]
        yield span, metadata.bands.around(learned, history, quantile_levels, observed, real_rows)


def _block_size(metadata: Metadata, quantiles: int) -> int:
    """Return how many windows to run at a time, when so many quantiles are asked for."""
    config = metadata.model
    # Each quantile is worked out in float64, for the steps and their totals, with a copy or two.
    float32_arrays_for_a_quantile = 8
    for_quantiles = quantiles * float32_arrays_for_a_quantile * config.horizon * config.channels
    return max(_VALUES_IN_A_BLOCK // (metadata.signature.values + for_quantiles), _SMALLEST_BLOCK)


def one_output(model: LoadedModel, inputs: Tensors, name: str, first: int = 0) -> Float32:
    """Run a batch, and return the output of this name, which is checked and contiguous.

    `first` is the number that a message gives to the batch's first window.
    """
    tensors = as_tensors(inputs[HISTORY], inputs.get(KNOWN))
    output = np.ascontiguousarray(model.runner(tensors)[name])
    _check_finite(model.metadata, tensors, output, first)
    return output


def run_once(model: LoadedModel, inputs: Tensors, first: int = 0) -> Tensors:
    """Run a batch as `one_output` does, and return every output."""
    tensors = as_tensors(inputs[HISTORY], inputs.get(KNOWN))
    outputs = model.runner(tensors)
    for name, output in outputs.items():
        # A bound may be NaN, where a point model has no interval for a channel.
        if name not in (LOWER, UPPER):
            _check_finite(model.metadata, tensors, output, first)
    return outputs


def _check_finite(metadata: Metadata, inputs: Tensors, output: Float32, first: int) -> None:
    """Refuse an output that is not finite, but for a raw window's channels that have no reading.

    This covers the input too, since a value that a model cannot read spoils its forecast.
    """
    is_finite = np.isfinite(output)
    if np.count_nonzero(is_finite) == output.size:
        return
    batch, _, channels = inputs[HISTORY].shape
    is_sound = np.asarray(is_finite.reshape(batch, -1, channels).all(axis=1))
    if metadata.model.reads_raw_windows:
        is_sound |= np.isnan(inputs[HISTORY]).all(axis=1)
    if is_sound.all():
        return
    window = int(is_sound.all(axis=1).argmin())
    history = inputs[HISTORY][window]
    reason = None
    if KNOWN in inputs:
        reason = _fault_in_known(metadata, inputs[KNOWN][window], history, first + window)
    raise DataError(reason or _fault_in_history(metadata, history, first + window))


def _fault_in_known(metadata: Metadata, known: Floats, history: Floats, window: int) -> str | None:
    """Describe the first of one window's known values that the model cannot read, if any is."""
    lookback = len(history)
    is_wrong = invalid(known, metadata.table.known)
    if metadata.model.reads_raw_windows:
        is_ignored = np.isnan(known[:lookback]).any(axis=1) | np.isnan(history).all(axis=1)
        is_wrong[:lookback][is_ignored] = False
    if not is_wrong.any():
        return None
    row, column = np.argwhere(is_wrong)[0]
    feature = metadata.table.known[column]
    need = "finite, and of a usual size"
    if feature.categories:
        last = feature.mean + len(feature.categories) - 1
        need = f"a whole number from {feature.mean:g} to {last:g}"
    return (
        f"known holds {known[row, column]:g} for {feature.name!r}, which must be {need} "
        f"(window {window}, step {row - lookback + 1})"
    )


def _fault_in_history(metadata: Metadata, history: Floats, window: int) -> str:
    """Describe the cell of one window's history that most likely spoiled its forecast."""
    # A NaN is the worst cell for a model that needs complete windows, and no fault for another.
    size_of_nan = -1 if metadata.model.reads_raw_windows else np.inf
    sizes = np.nan_to_num(np.abs(metadata.scaling.scale(history)), nan=size_of_nan)
    row, channel = np.unravel_index(sizes.argmax(), sizes.shape)
    value = history[row, channel]
    name = metadata.table.channels[channel]
    place = f"channel {name!r}, window {window}, row {row - len(history)}"
    if np.isfinite(value):
        return f"the forecast is not finite; the largest input is {value:g} ({place})"
    advice = "Fill or drop it first"
    if np.isnan(value):
        advice += f"; {option('fill', True)} carries an earlier reading over it, if there is one"
    return f"history holds {value} as float32 ({place}). {advice}"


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
    """Forecast `[batch, steps, channels]`, feeding earlier steps back in past the model's horizon.

    `run` gives the point forecast of one horizon. The arrays may be of any library that has this
    `concatenate`.
    """
    lookback = metadata.model.lookback
    horizon = metadata.model.horizon
    history = inputs[HISTORY]
    pieces: list[Any] = []
    for step in range(0, steps, horizon):
        if pieces:
            history = concatenate([history, pieces[-1]], axis=1)[:, -lookback:, :]
        piece = {HISTORY: history}
        if KNOWN in inputs:
            piece[KNOWN] = inputs[KNOWN][:, step : step + lookback + horizon, :]
        pieces.append(run(whole_horizon(metadata, piece, concatenate)))
    joined = concatenate(pieces, axis=1) if len(pieces) > 1 else pieces[0]
    return joined[:, :steps, :]


def whole_horizon(
    metadata: Metadata, inputs: Tensors, concatenate: Callable[..., Any] = np.concatenate
) -> Tensors:
    """Extend known values that stop short of the model's horizon."""
    if KNOWN not in inputs:
        return inputs
    known = inputs[KNOWN]
    missing_rows = metadata.model.lookback + metadata.model.horizon - known.shape[1]
    if not missing_rows:
        return inputs
    # No step reads a later one's values, so those past the last may be any valid ones.
    repeats = [known[:, -1:, :]] * missing_rows
    return {**inputs, KNOWN: concatenate([known, *repeats], axis=1)}
