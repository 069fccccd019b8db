"""Running copies of a user's module eagerly, in float32 or float64, on raw NumPy windows."""

import copy
import random
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from duet_core.config import ModelConfig
from duet_core.data.arrays import Floats
from duet_core.data.schema import Scaler
from duet_core.errors import ConfigError, DuetError
from duet_export.tracing.decisions import FixedSampling
from duet_export.tracing.rewrites import Function, Interceptor

# It takes a module and a history, `[batch, lookback, channels]`, and runs the one on the other.
Call = Callable[[Any, Tensor], Any]

# A module's inner tensors have unknown sizes, so it reads only about this many series at a time.
SERIES_PER_BATCH = 512

# What a module names as float32 becomes this, in its float64 run.
_WIDER: dict[Any, Any] = {torch.float32: torch.float64, torch.complex64: torch.complex128}

# Frames in these packages are not the user's, so a message does not point at them.
_LIBRARIES = ("torch", "onnxscript", "onnx_ir", "einops", "duet_export", "contextlib")


class Forecasting(nn.Module):
    """A copy of a user's module, as a function from a history to a forecast and nothing else."""

    def __init__(self, module: nn.Module, call: Call | None, config: ModelConfig) -> None:
        super().__init__()
        self.module = _copy_of(module).cpu().eval().requires_grad_(False)
        # A `call` that is itself a module must not become a part of this one.
        self._call = [call]
        self._shape = (config.horizon, config.channels)
        self.training = False

    def forward(self, history: Tensor) -> Tensor:
        (call,) = self._call
        result = self.module(history) if call is None else call(self.module, history)
        # Research code often returns a loss or attention weights beside the forecast.
        if isinstance(result, Mapping):
            result = list(result.values())
        parts = result if isinstance(result, tuple | list) else [result]
        tensors = [part for part in parts if isinstance(part, Tensor)]
        shape = (history.shape[0], *self._shape)
        forecasts = [tensor for tensor in tensors if tuple(tensor.shape) == shape]
        if len(forecasts) != 1:
            found = " and ".join(str(list(tensor.shape)) for tensor in tensors) or "no tensor"
            raise ConfigError(
                f"{type(self.module).__name__} returns {found} for a history of "
                f"{list(history.shape)}, and must return one forecast of {list(shape)}: batch, "
                "horizon and channels. Check horizon= and the table's columns, or pick the "
                "forecast with call=lambda module, history: ..."
            )
        return forecasts[0].to(history.dtype)


class EagerModule:
    """A user's module with its scaler. The module itself is never run or changed."""

    def __init__(
        self, module: nn.Module, call: Call | None, config: ModelConfig, scaler: Scaler | None
    ) -> None:
        """With no `scaler`, the module reads and writes raw values."""
        self.name = type(module).__name__
        self.config = config
        self._original = module
        self._call = call
        self._scaler = scaler or Scaler.identity(config.channels)
        self._in_float32 = self.new_copy()
        self.in_float64 = Forecasting(module, call, config).double()

    def new_copy(self) -> Forecasting:
        """Return a float32 copy that has never run."""
        return Forecasting(self._original, self._call, self.config).float()

    def module_input(self, history: Floats) -> Tensor:
        """Return raw windows as the module reads them, in float64."""
        return torch.from_numpy(self._scaler.scale(history.astype(np.float64))).contiguous()

    def float32_steps(self, history: Floats) -> Floats:
        """Return the raw size of one float32 step of each value, as the module reads it."""
        sizes = np.abs(self._scaler.scale(history)).astype(np.float32)
        return np.asarray(np.spacing(sizes) * self._scaler.std)

    def forecasts(self, history: Floats, dtype: torch.dtype = torch.float64) -> Floats:
        """Forecast any number of raw windows, with the sampling fixed."""
        size = max(SERIES_PER_BATCH // self.config.channels, 1)
        batches = (history[start : start + size] for start in range(0, len(history), size))
        return np.concatenate([self.run(batch, FixedSampling(), dtype) for batch in batches])

    def run(
        self,
        history: Floats,
        within: AbstractContextManager[Any],
        dtype: torch.dtype = torch.float64,
    ) -> Floats:
        """Forecast one batch of raw windows, `within` something that deals with the sampling."""
        is_wide = dtype == torch.float64
        module = self.in_float64 if is_wide else self._in_float32
        scaled = self.module_input(history).to(dtype)
        with ExitStack() as stack:
            stack.enter_context(computing_in(dtype))
            stack.enter_context(within)
            if is_wide:
                stack.enter_context(_Widening(self._original))
            try:
                forecast = module(scaled)
            except DuetError:
                raise
            except Exception as error:  # The user's code may raise anything.
                raise ConfigError(
                    f"{self.name} fails on the CPU, for a {'float64' if is_wide else 'float32'} "
                    f"history of {list(scaled.shape)}: {cause_of(error)}. Check lookback= and the "
                    "table's columns. If it takes other arguments, pass them with "
                    "call=lambda module, history: module(history, ...)"
                ) from error
        return self._scaler.unscale(forecast.double().numpy())


class _Widening(Interceptor):
    """Keeps a run in float64, where the module's code names float32 or holds such a tensor.

    It sees every operand, so it also notices a call that reaches the user's own module.
    """

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self._of_original = set(map(id, chain(original.parameters(), original.buffers())))

    def intercept(self, function: Function, arguments: Any, keywords: Any) -> Any:
        if function is Tensor.float:
            function = Tensor.double
        widened = [self._widened(argument) for argument in arguments]
        if arguments and _writes_in_place(function):
            widened[0] = arguments[0]  # A wider copy would take the write in its place.
        return function(*widened, **{name: self._widened(keywords[name]) for name in keywords})

    def _widened(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) in self._of_original:
                raise ConfigError(
                    "the export runs a copy of the module, and that reaches the original's "
                    "weights. call= must use the module that it is given, as in "
                    "call=lambda module, history: module(history)"
                )
            return value.to(_WIDER[value.dtype]) if value.dtype in _WIDER else value
        if isinstance(value, torch.dtype):
            return _WIDER.get(value, value)
        if type(value) in (list, tuple):
            return type(value)(map(self._widened, value))
        return value


def _writes_in_place(function: Function) -> bool:
    name = getattr(function, "__name__", "")
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _copy_of(module: nn.Module) -> nn.Module:
    # Layers such as RevIN keep results of their last call, which `deepcopy` refuses in a graph.
    detached = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in chain(vars(layer).values(), layer.buffers(recurse=False))
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        return copy.deepcopy(module, detached)
    except Exception as error:  # Any object that the module holds may refuse.
        raise ConfigError(
            f"{type(module).__name__} cannot be copied, and the export works on a copy so that "
            f"yours stays as it is: {cause_of(error)}. Remove what it holds beside its layers"
        ) from error


@contextmanager
def computing_in(dtype: torch.dtype) -> Iterator[None]:
    """Make new tensors of this type and on the CPU, with no gradients and no mixed precision."""
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        yield


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """Leave the generators of PyTorch, NumPy and Python as they were, whatever a module draws."""
    with ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        stack.callback(random.setstate, random.getstate())
        yield


def cause_of(error: BaseException) -> str:
    """Spell an error in one line, with the last line of the user's code that led to it."""
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line}{place_of(error)}"


def place_of(error: BaseException) -> str:
    """Say where in the user's code an error arose, or nothing if it arose elsewhere."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "torch").partition(".")[0]
        if package not in _LIBRARIES:
            file = Path(frame.f_code.co_filename).name
            place = f" (in {frame.f_code.co_qualname}, at line {line} of {file})"
    return place
