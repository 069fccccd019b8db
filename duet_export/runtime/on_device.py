"""Forecasting arrays that are on the GPU already. Their own library does any conversion there."""

from typing import Any

from duet_core.data.arrays import FORECAST, HISTORY
from duet_core.devices import gpu_index
from duet_core.errors import DataError
from duet_core.extras import require_extras
from duet_export.backends.gpu.cuda_runner import CudaRunner
from duet_export.backends.gpu.dlpack import gpu_of
from duet_export.backends.runner import LoadedModel
from duet_export.runtime import arrays


def predict(model: LoadedModel, given: dict[str, Any], horizon: int | None) -> Any:
    """The forecast on the same GPU, in the history's library."""
    runner, metadata = model.runner, model.metadata
    for name, array in given.items():
        if not isinstance(runner, CudaRunner) or gpu_of(array) != gpu_index(model.device):
            where = "the host" if gpu_of(array) is None else f"cuda:{gpu_of(array)}"
            raise DataError(f"{name} is on {where}, and the model on {model.device}; move one")
    assert isinstance(runner, CudaRunner)
    steps, xp = arrays.count_steps(metadata, horizon), _library(given[HISTORY])
    if xp is None:
        return _predict_bare(runner, given, steps, metadata.model.horizon)

    def run(inputs: Any) -> Any:
        packed = {name: _packed(xp, array) for name, array in inputs.items()}
        return {FORECAST: xp.from_dlpack(runner.on_device(packed, FORECAST))}

    for name, array in given.items():
        if not xp.isdtype(array.dtype, ("integral", "real floating")):
            raise DataError(f"{name} must hold floats or integers, got dtype {array.dtype}")
    # PyTorch does not share a tensor that records gradients.
    given = {k: v.detach() if getattr(v, "requires_grad", False) else v for k, v in given.items()}
    inputs, single = arrays.latest_rows(metadata, given, steps)
    inputs = {name: xp.astype(array, xp.float32, copy=False) for name, array in inputs.items()}
    arrays.note_rolling(metadata, steps)
    forecast = arrays.roll(metadata, run, inputs, steps, xp.concat)
    if not bool(xp.all(xp.isfinite(forecast))):  # one flag comes back to the host
        raise DataError(
            "the forecast is not finite: the input holds a NaN, an infinity or a huge value"
        )
    return forecast[0, ...] if single else forecast


def _predict_bare(runner: CudaRunner, given: dict[str, Any], steps: int, horizon: int) -> Any:
    """An array with DLPack and no more cannot be cut, joined or checked."""
    if steps != horizon:
        raise DataError(f"another horizon than {horizon} needs an array of PyTorch, CuPy or JAX")
    return runner.on_device(given, FORECAST)


def _library(array: Any) -> Any:
    with require_extras():
        from array_api_compat import array_namespace, is_array_api_obj
    return array_namespace(array) if is_array_api_obj(array) else None


def _packed(xp: Any, array: Any) -> Any:
    """The array API has no word for contiguous, and joining flat pieces always gives it."""
    return xp.reshape(xp.concat([xp.reshape(array, (-1,))]), array.shape)
