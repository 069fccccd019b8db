"""Running a module before its trace, to find what to rewrite and to refuse what no graph can do."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from duet_core.data.arrays import Floats
from duet_core.data.schema import Scaler
from duet_core.errors import ConfigError
from duet_export.formats.self_test import TOLERANCE
from duet_export.tracing.decisions import FixedSampling
from duet_export.tracing.eager import EagerModule
from duet_export.tracing.rewrites import FOURIER_TRANSFORMS, Function, Rewrites

# Two float64 runs of one function differ by far less than this, in scaled units.
_SAME_IN_FLOAT64 = TOLERANCE / 100


class _Survey(FixedSampling):
    """Notes what a forward pass calls."""

    def __init__(self) -> None:
        super().__init__()
        self.samples = False
        self.transforms: set[str] = set()
        self.dispatchers: dict[type, None] = {}  # This is a set that keeps its order.
        self.random_functions: set[str] = set()

    def intercept(self, function: Function, arguments: Any, keywords: Any) -> Any:
        if function is functional.gumbel_softmax:
            self.samples = True
        if function in FOURIER_TRANSFORMS:
            self.transforms.add(FOURIER_TRANSFORMS[function].__name__)
        self.dispatchers.update(dict.fromkeys(_running_dispatchers()))
        state = torch.get_rng_state()
        result = super().intercept(function, arguments, keywords)
        if not torch.equal(state, torch.get_rng_state()):
            self.random_functions.add(function.__name__)
        return result


def _running_dispatchers() -> Iterator[type]:
    """Yield the class of any dispatcher whose `combine` is on the stack.

    A dispatcher lives only within a forward pass, so it cannot be found among a module's layers.
    """
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == "combine" and code.co_argcount:
            owner = frame.f_locals.get(code.co_varnames[0])
            if hasattr(owner, "dispatch") and not isinstance(owner, nn.Module):
                yield type(owner)
        frame = frame.f_back


def surveyed(module: EagerModule, history: Floats, scaler: Scaler) -> Rewrites:
    """Return the rewrites that a module needs, from its runs on a few raw and unlike windows.

    Raises:
        ConfigError: The module fails, is random, mixes windows, or has an unusual dispatcher.
    """
    survey = _Survey()
    expected = module.run(history, survey)
    if not np.isfinite(expected).all():
        raise ConfigError(
            f"{module.name} gives a forecast that is not finite, on ordinary windows. Check its "
            "weights, and that scaler= gives it values in the units that it was trained on"
        )

    def agrees(forecast: Floats) -> bool:
        allowed = _SAME_IN_FLOAT64 * np.maximum(1, np.abs(scaler.scale(expected)))
        return bool((np.abs(forecast - expected) / scaler.std <= allowed).all())

    if not agrees(module.run(history, FixedSampling())):
        raise random_module(module.name, survey.random_functions)
    alone = [module.run(window[None], FixedSampling()) for window in history]
    if not agrees(np.concatenate(alone)):
        raise ConfigError(
            f"{module.name} mixes the windows of a batch{_mixing_layer(module, history)}: a "
            "window's forecast changes with the windows beside it, so no file could serve "
            "batches. Look for a mean, a norm or an attention over the batch's axis, such as "
            "BatchNorm without running statistics, or a missing batch_first=True"
        )

    rewrites = Rewrites(survey.samples, tuple(sorted(survey.transforms)), tuple(survey.dispatchers))
    if not rewrites.dispatchers:
        return rewrites
    for candidate in (rewrites, replace(rewrites, combines_logarithms=True)):
        with suppress(ConfigError):  # A dispatcher with other methods fails in its dense form.
            if agrees(module.run(history, candidate.applied())):
                return candidate
    names = " and ".join(dispatcher.__name__ for dispatcher in rewrites.dispatchers)
    raise ConfigError(
        f"{module.name} cannot be traced: its {names} does not give what dense masked experts do. "
        "A dispatcher must be made from gates of [rows, experts], send each row to every expert "
        "whose gate is not zero, and combine the results as a sum that the gates weigh"
    )


def random_module(name: str, functions: set[str]) -> ConfigError:
    """Return the error for a module whose forecast is not a function of its window."""
    cause = "it keeps state between calls, or draws from NumPy, Python or its own generator"
    if functions:
        cause = f"it draws random numbers in {' and '.join(sorted(functions))}, even after eval()"
    return ConfigError(
        f"{name} gives different forecasts for one window: {cause}. Only gumbel_softmax is fixed "
        "for you. Make the rest depend on self.training, or replace each draw with its mean"
    )


class _LayerCall(NamedTuple):
    """What one layer read and wrote."""

    name: str
    inputs: list[Tensor]
    outputs: list[Tensor]


def _mixing_layer(module: EagerModule, history: Floats) -> str:
    """Name the first layer through which other windows reach the first one, if that shows.

    Which axis of an inner tensor is the batch is not known. But until windows mix, some of its
    values stay the same when every window but the first is changed.
    """
    other_neighbours = history.copy()
    other_neighbours[1:] = history[1:, ::-1] + history[1:].std(axis=1, keepdims=True)
    calls = zip(_layer_calls(module, history), _layer_calls(module, other_neighbours), strict=False)
    for before, after in calls:
        reads_the_same = _share_values(before.inputs, after.inputs)
        if before.outputs and reads_the_same and not _share_values(before.outputs, after.outputs):
            return f", in its layer {before.name}"
    return ""


def _layer_calls(module: EagerModule, history: Floats) -> list[_LayerCall]:
    """Run the module, and return its layers' calls in the order in which they end."""
    calls = []

    def record(name: str, layer: nn.Module, inputs: Any, outputs: Any) -> None:
        label = f"{name!r} ({type(layer).__name__})"
        calls.append(_LayerCall(label, _floats_in(inputs), _floats_in(outputs)))

    with ExitStack() as stack:
        for name, layer in module.in_float64.module.named_modules():
            if name:
                stack.enter_context(layer.register_forward_hook(partial(record, name)))
        module.run(history, FixedSampling())
    return calls


def _floats_in(values: Any) -> list[Tensor]:
    parts = values if isinstance(values, tuple | list) else [values]
    return [part.clone() for part in parts if isinstance(part, Tensor) and part.is_floating_point()]


def _share_values(first: list[Tensor], second: list[Tensor]) -> bool:
    """Tell whether two runs' tensors may have a cell in common, other than a zero."""
    for before, after in zip(first, second, strict=False):
        if before.shape != after.shape or not before.any():
            return True  # Rows that a dispatcher chose cannot be compared cell by cell.
        if ((before == after) & (before != 0)).any():
            return True
    return False
