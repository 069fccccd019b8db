"""Comparing an fp32 model with the oracle window by window, and the two excuses for a miss.

Forecasts here are raw and stacked, `[..., arrays * horizon, channels]`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from duet_core.data.arrays import HISTORY, Floats, Tensors, chunks, select
from duet_core.data.schema import Scaler
from duet_core.data.windows import Windows
from duet_core.errors import ParityError
from duet_core.messages import option
from duet_export.backends.runner import LoadedModel
from duet_export.formats.metadata import MAX_BATCH
from duet_export.formats.self_test import allowed_error, tail_rows
from duet_export.parity.gate import BoundaryWindow, Parity, RoundedWindow
from duet_export.reference import probes
from duet_export.reference.near_ties import MARGIN, explain
from duet_export.reference.oracle import Oracle
from duet_export.reference.probes import Probes

# Windows are compared in groups with about this many values of input and output, to bound memory.
_VALUES_PER_GROUP = 2**23

# A runtime may take another path for one window, or for a batch that no vector's width divides.
# That does not depend on the values, so only the first windows of a group run at these sizes too.
_SMALL_BATCHES = (1, 3)
_WINDOWS_IN_SMALL_BATCHES = 24

# Where eager float32 misses the tolerance on a degenerate window, the export may err this many
# times as much. Two orders of the same sums round differently, and neither is the better one.
_TIMES_EAGER_ERROR = 2

# A forecast is a float32 number times its window's spread, so rounding grows with the spread. A
# refusal names a spread above this, in scaled units, as its likely cause.
_WIDE_SPREAD = 30


@dataclass(frozen=True)
class Group:
    """Windows that are compared together."""

    names: list[str]
    inputs: Tensors
    real: Windows | None = None  # These are the same windows, if they come from a table.
    are_degenerate: bool = False

    def __getitem__(self, which: slice) -> "Group":
        real = None if self.real is None else self.real[which]
        return Group(self.names[which], select(self.inputs, which), real, self.are_degenerate)


class Comparison(ABC):
    """Compares windows with a float64 model and keeps the figures. A miss raises ParityError."""

    def __init__(self, model: LoadedModel, scaler: Scaler, most_at_once: int = MAX_BATCH) -> None:
        self._model = model
        self._scaler = scaler
        affordable = _VALUES_PER_GROUP // model.metadata.signature.values
        # Even the widest model is shown the small batches.
        self._group_size = max(min(affordable, most_at_once), *_SMALL_BATCHES)
        self._largest_batch = 0
        self.windows = 0
        self.real_windows = 0
        self.max_error = 0.0  # It is in scaled units, and leaves out the tails, which may be huge.
        self.tolerance_used = 0.0
        self.flipped: dict[str, BoundaryWindow] = {}  # Both are keyed by the window's name.
        self.rounded: dict[str, RoundedWindow] = {}

    @abstractmethod
    def _expected(self, inputs: Tensors) -> Floats:
        """Return the float64 model's forecasts of a batch."""

    @abstractmethod
    def _excuse(self, window: Group, actual: Floats, batch_size: int) -> None:
        """Record why one window may miss the tolerance, or raise ParityError."""

    def figures(self, oracle: str, experts_reached: Sequence[bool] = ()) -> Parity:
        """Report all that was compared, with the kind of `oracle` and a flag for each expert."""
        return Parity(
            real_windows=self.real_windows,
            synthetic_windows=self.windows - self.real_windows,
            batch_sizes=sorted({*_SMALL_BATCHES, self._largest_batch}),
            oracle=oracle,
            max_error=self.max_error,
            tolerance_used=self.tolerance_used,
            experts=len(experts_reached),
            experts_reached=np.flatnonzero(experts_reached).tolist(),
            boundary_windows=list(self.flipped.values()),
            rounded_windows=list(self.rounded.values()),
        )

    def add_real(self, windows: Windows) -> None:
        """Compare windows of the user's table."""
        self.real_windows += len(windows)
        for start in range(0, len(windows), self._group_size):
            part = windows[start : start + self._group_size]
            names = [f"real window {start + index}" for index in range(len(part))]
            if part.places is not None:
                ends = part.places[part.last_rows]
                names = [f"{name} (ending at {end})" for name, end in zip(names, ends, strict=True)]
            self._add(Group(names, part.inputs(), part))

    def add_probes(self, windows: Probes, are_degenerate: bool = False) -> None:
        """Compare synthetic windows. Only degenerate ones may be excused by eager's rounding."""
        for start in range(0, len(windows), self._group_size):
            part = windows[start : start + self._group_size]
            self._add(Group(part.names, part.inputs, are_degenerate=are_degenerate))

    def _add(self, group: Group) -> None:
        expected = self._expected(group.inputs)
        allowed = self._allowed(group, expected)
        count = len(group.names)
        self.windows += count
        self._largest_batch = max(self._largest_batch, count)
        first = slice(_WINDOWS_IN_SMALL_BATCHES)
        for batch_size in _SMALL_BATCHES:
            if batch_size < count:
                self._compare(group[first], expected[first], allowed[first], batch_size)
        self._compare(group, expected, allowed, count)

    def _compare(self, group: Group, expected: Floats, allowed: Floats, batch_size: int) -> None:
        batches = chunks(group.inputs, batch_size)
        actual = np.concatenate([self._model.checked_run(batch).stacked() for batch in batches])
        _check_finite(group, actual, expected)
        errors = self._errors(group, actual, expected)
        used = (errors / allowed).max(axis=(1, 2))
        passed = used <= 1
        self.tolerance_used = max(self.tolerance_used, float(used[passed].max(initial=0)))
        is_usual = ~tail_rows(self._model.metadata.model)
        usual_errors = errors[:, is_usual].max(axis=(1, 2))
        self.max_error = max(self.max_error, float(usual_errors[passed].max(initial=0)))
        for index in np.flatnonzero(~passed).tolist():
            self._excuse(group[index : index + 1], actual[index], batch_size)

    def _errors(self, group: Group, actual: Floats, expected: Floats) -> Floats:
        """Return each value's error in scaled units. Where the oracle gives NaN there is none."""
        errors = np.where(np.isnan(expected), 0, np.abs(actual - expected) / self._scaler.std)
        # Eager float32 often misses the tolerance on the huge spike's channel. That probe shows
        # that the spike overflows nothing and spoils no other channel.
        errors[np.equal(group.names, probes.HUGE_SPIKE), :, 0] = 0
        return errors

    def _allowed(self, group: Group, expected: Floats) -> Floats:
        """Return each value's tolerance in scaled units."""
        expected = np.nan_to_num(expected)
        allowed = allowed_error(expected, self._scaler)
        for index, name in enumerate(group.names):
            if name == probes.RAW_ZEROS:
                from_zero = Scaler(np.zeros_like(self._scaler.mean), self._scaler.std)
                allowed[index] = allowed_error(expected[index], from_zero)
            if name in probes.TINY_SCALES:
                history = group.inputs[HISTORY][index].astype(np.float64)
                # One reading has no spread, so its size stands in.
                spread = history.std(axis=0) if len(history) > 1 else np.abs(history[0])
                window_units = Scaler(history.mean(axis=0), spread)
                in_raw_units = allowed_error(expected[index], window_units) * spread
                allowed[index] = np.minimum(allowed[index], in_raw_units / self._scaler.std)
        return allowed

    def _tolerance_used(self, window: Group, actual: Floats, expected: Floats) -> Floats:
        """Return the error of each value of one window, as a multiple of its tolerance."""
        errors = self._errors(window, actual[None], expected[None])
        return np.asarray((errors / self._allowed(window, expected[None]))[0])

    def _refusal(self, window: Group, errors: Floats, used: Floats, batch_size: int) -> ParityError:
        row, channel = divmod(int(used.argmax()), used.shape[1])
        array, step = divmod(row, self._model.metadata.model.horizon)
        place = f"step {step + 1} of a quantile" if array else f"step {step + 1}"
        return ParityError(
            f"parity failed on {window.names[0]} at batch size {batch_size}: channel "
            f"{self._model.metadata.table.channels[channel]!r}, {place} is off by "
            f"{errors[row, channel]:.3g} in scaled units, {used.max():.3g} times the "
            f"tolerance, and no decision within {MARGIN:g} of its boundary explains it"
            + self._outlier_advice(window, channel)
        )

    def _outlier_advice(self, window: Group, channel: int) -> str:
        """Name the value that makes a channel's spread so wide, if it is."""
        history = window.inputs[HISTORY][0]
        scaled = self._scaler.scale(history)[:, channel]
        spread = np.nanstd(scaled)
        if spread <= _WIDE_SPREAD:
            return ""
        row = int(np.nanargmax(np.abs(scaled)))
        place = f"row {row + 1} of the window"
        if window.real is not None and window.real.places is not None:
            (place,) = window.real.places[window.real.starts + row]
        return (
            f". That channel has the outlier {history[row, channel]:g} at {place}, so it varies "
            f"{spread:,.0f} times as much as in training, where float32 rounding alone can pass "
            f"the tolerance. Mend that value, or name other rows with {option('data')}"
        )


class OracleComparison(Comparison):
    """Compares a model with its checkpoint's oracle, which knows DUET's decisions."""

    def __init__(self, model: LoadedModel, oracle: Oracle) -> None:
        super().__init__(model, oracle.scaler)
        self._oracle = oracle
        self.experts_reached = np.zeros(oracle.config.experts, bool)

    def _expected(self, inputs: Tensors) -> Floats:
        expected, reached = self._oracle.forecasts(inputs)
        self.experts_reached |= reached
        return expected

    def _excuse(self, window: Group, actual: Floats, batch_size: int) -> None:
        (name,) = window.names
        truth = self._oracle.truth(window.inputs)
        used_against = partial(self._tolerance_used, window, actual)
        used = used_against(truth.forecast)
        (errors,) = self._errors(window, actual[None], truth.forecast[None])

        flips = explain(self._oracle, truth, used_against)
        if flips is not None:
            mask_flips = [flip for flip in flips if flip.in_mask]
            self.flipped[name] = BoundaryWindow(
                window=name,
                error=float(errors.max()),
                routing_flips=len(flips) - len(mask_flips),
                mask_flips=len(mask_flips),
                largest_margin=max((flip.margin for flip in flips), default=0.0),
            )
            return

        if window.are_degenerate:
            eager = self._oracle.forecast_in_float32(truth)
            eager_used = float(self._tolerance_used(window, eager, truth.forecast).max())
            if 1 < eager_used < np.inf and used.max() <= _TIMES_EAGER_ERROR * eager_used:
                self.rounded[name] = RoundedWindow(
                    window=name, tolerance_used=float(used.max()), eager_tolerance_used=eager_used
                )
                return
        raise self._refusal(window, errors, used, batch_size)


def _check_finite(group: Group, actual: Floats, expected: Floats) -> None:
    """Require NaN where absent inputs make the oracle give it, and finite values elsewhere."""
    if actual.shape != expected.shape:
        raise ParityError(f"parity failed: forecasts are {actual.shape}, and not {expected.shape}")
    has_absent_input = np.zeros(len(actual), bool)
    for tensor in group.inputs.values():
        has_absent_input |= np.isnan(tensor).any(axis=(1, 2))
    must_be_nan = np.isnan(expected) & has_absent_input[:, None, None]
    is_finite = np.isfinite(actual) & np.isfinite(expected)
    problems = {
        "the forecast is not finite": ~must_be_nan & ~is_finite,
        "the forecast is a number where it must be NaN": must_be_nan & ~np.isnan(actual),
    }
    for problem, cells in problems.items():
        if cells.any():
            name = group.names[int(cells.any(axis=(1, 2)).argmax())]
            raise ParityError(f"parity failed on {name}: {problem}")
