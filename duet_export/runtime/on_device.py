"""Forecasting arrays that are on the GPU already. Their own library does any conversion there.

As in the array API standard, `xp` is that library's namespace.
"""

import math
from typing import Any

from duet_core.data.arrays import FORECAST, HISTORY
from duet_core.devices import gpu_index
from duet_core.errors import DataError
from duet_core.extras import require_extras
from duet_core.logs import export_log
from duet_core.messages import listing
from duet_export.backends.gpu.cuda_runner import CudaRunner
from duet_export.backends.gpu.dlpack import gpu_of
from duet_export.backends.runner import LoadedModel
from duet_export.formats.metadata import Metadata
from duet_export.runtime.arrays import note_rolling, roll
from duet_export.runtime.inputs import Arrays, check_shapes, count_steps, latest_rows


def predict(model: LoadedModel, given: Arrays, horizon: int | None) -> Any:
    """Return the forecast on the same GPU as the history, and in the history's library."""
    metadata = model.metadata
    runner = _runner_beside(model, given)
    steps = count_steps(metadata, horizon)
    xp = _library(given[HISTORY])
    if xp is None:
        # An array with DLPack and no more cannot be cut, joined or checked.
        if steps != metadata.model.horizon:
            raise DataError(
                f"another horizon than {metadata.model.horizon} needs an array of PyTorch, CuPy "
                "or JAX"
            )
        return runner.on_device(given, FORECAST)

    def run(inputs: Any) -> Any:
        packed = {name: _packed(xp, array) for name, array in inputs.items()}
        return xp.from_dlpack(runner.on_device(packed, FORECAST))

    inputs = _as_inputs(xp, metadata, given, steps)
    note_rolling(metadata, steps)
    forecast = roll(metadata, run, inputs, steps, xp.concat)
    _check_finite(xp, metadata, inputs[HISTORY], forecast)
    return forecast[0, ...] if len(given[HISTORY].shape) == 2 else forecast


def _runner_beside(model: LoadedModel, given: Arrays) -> CudaRunner:
    """Return the model's runner, and refuse any array that is not on its GPU."""
    runner = model.runner
    for name, array in given.items():
        gpu = gpu_of(array)
        if not isinstance(runner, CudaRunner) or gpu != gpu_index(model.device):
            place = "the host" if gpu is None else f"cuda:{gpu}"
            raise DataError(f"{name} is on {place}, and the model on {model.device}; move one")
    assert isinstance(runner, CudaRunner)
    return runner


def _library(array: Any) -> Any:
    """Return an array's namespace, or None if it does not follow the array API standard."""
    with require_extras():
        from array_api_compat import array_namespace, is_array_api_obj
    return array_namespace(array) if is_array_api_obj(array) else None


def _as_inputs(xp: Any, metadata: Metadata, given: Arrays, steps: int) -> Arrays:
    """Check the arrays, and return the rows that the model reads as batches of float32."""
    config = metadata.model
    arrays = {}
    for name, array in given.items():
        if not xp.isdtype(array.dtype, ("integral", "real floating")):
            raise DataError(f"{name} must hold floats or integers, got dtype {array.dtype}")
        # PyTorch does not share a tensor that records gradients.
        arrays[name] = array.detach() if getattr(array, "requires_grad", False) else array
    check_shapes(metadata, arrays, steps, 1 if config.reads_raw_windows else config.lookback)
    if arrays[HISTORY].ndim == 2:
        arrays = {name: array[None, ...] for name, array in arrays.items()}

    rows = min(arrays[HISTORY].shape[1], config.lookback)
    inputs = {}
    for name, array in latest_rows(arrays, rows, steps).items():
        array = xp.astype(array, xp.float32, copy=False)
        if rows < config.lookback:
            batch, _, columns = array.shape
            # A product with NaN makes the absent rows on the array's own GPU.
            absent_row = array[:, :1, :] * math.nan
            absent = xp.broadcast_to(absent_row, (batch, config.lookback - rows, columns))
            array = xp.concat([absent, array], axis=1)
        inputs[name] = array
    return inputs


def _check_finite(xp: Any, metadata: Metadata, history: Any, forecast: Any) -> None:
    """Refuse a forecast that is not finite. In the usual case, one flag comes back to the host."""
    is_finite = xp.isfinite(forecast)
    if bool(xp.all(is_finite)):
        return
    if metadata.model.reads_raw_windows:
        is_dead = xp.all(xp.isnan(history), axis=1, keepdims=True)
        if bool(xp.all(is_finite | is_dead)):
            channels = enumerate(metadata.table.channels)
            dead = [name for index, name in channels if bool(xp.any(is_dead[..., index]))]
            export_log.warning("some windows have no reading of %s, which is NaN", listing(dead))
            return
    raise DataError(
        "the forecast is not finite: the input holds a NaN, an infinity or a huge value"
    )


def _packed(xp: Any, array: Any) -> Any:
    """Return a contiguous array. The array API has no word for that, but joining gives one."""
    flat = xp.reshape(array, (-1,))
    return xp.reshape(xp.concat([flat]), array.shape)
