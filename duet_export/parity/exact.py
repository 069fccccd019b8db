"""The fp32 gate: every value within tolerance of the reference model, at several batch sizes."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from duet_core.data.arrays import HISTORY, Floats, Tensors, chunks, select
from duet_core.data.windows import Windows
from duet_core.errors import ParityError
from duet_core.training.checkpoint import Checkpoint
from duet_export.backends.runner import LoadedModel
from duet_export.formats.metadata import allowed_error
from duet_export.parity.gate import BoundaryWindow, GateReport, Parity
from duet_export.reference import probes
from duet_export.reference.oracle import MARGIN, Oracle, explain
from duet_export.reference.probes import Probes

_WORK = 4e11  # multiply-adds of the oracle to spend on real and ordinary windows
_MAX_WINDOWS = 256
_CHEAP_WORK, _MAX_CHEAP_WINDOWS = 2e10, 4096  # small models get this many real windows
_EXCUSED_SHARE, _ALWAYS_EXCUSED = 0.02, 2
_GROUP_VALUES = 2**23  # of inputs and outputs, held at a time
# A forecast is a float32 number times its window's spread, so rounding grows with the spread.
_WIDE_SPREAD = 30  # in scaled units


@dataclass(frozen=True)
class ExactGate:
    """Holds an fp32 model to its checkpoint, on the `real` windows and on synthetic ones."""

    checkpoint: Checkpoint
    real: Windows | None

    def __call__(self, model: LoadedModel) -> GateReport:
        metadata, oracle = model.metadata, Oracle(self.checkpoint)
        comparison = _Comparison(model, oracle)
        count = int(np.clip(_WORK / oracle.work, 4, _MAX_WINDOWS))
        group = max(_GROUP_VALUES // metadata.signature.values, 3)
        cheap = min(int(_CHEAP_WORK / oracle.work), _MAX_CHEAP_WINDOWS)

        if self.real is not None:
            comparison.add_real(self.real.drawn(max(count, cheap)), group)
        real_windows = comparison.windows
        _limit_excuses(list(comparison.flipped.values()), real_windows)
        synthetic = probes.ordinary(metadata, max(count // 8, 2), seed=1)
        comparison.add_probes(synthetic + probes.degenerate(metadata), group)
        if not comparison.reached.all():
            idle = np.flatnonzero(~comparison.reached).tolist()
            comparison.add_probes(oracle.probes_for(idle), group)

        parity = Parity(
            real_windows=real_windows,
            synthetic_windows=comparison.windows - real_windows,
            batch_sizes=sorted({1, 3, comparison.largest_batch}),
            oracle="literal" if oracle.reference else "float64 Gram",
            max_error=comparison.max_error,
            tolerance_used=comparison.tolerance_used,
            experts=oracle.config.experts,
            experts_reached=np.flatnonzero(comparison.reached).tolist(),
            boundary_windows=list(comparison.flipped.values()),
        )
        return GateReport(parity=parity)


def _limit_excuses(flipped: list[BoundaryWindow], windows: int) -> None:
    """One near-tie is chance. Many mean that rounding decides what this model forecasts."""
    allowed = max(int(_EXCUSED_SHARE * windows), _ALWAYS_EXCUSED)
    if len(flipped) > allowed:
        raise ParityError(
            f"parity failed: rounding flips a decision in {len(flipped):,} of {windows:,} real "
            f"windows, and at most {allowed} are excused. The first is {flipped[0]['window']}"
        )


class _Case(NamedTuple):
    """One window that missed the tolerance."""

    name: str
    inputs: Tensors
    compared: Floats  # 1 or 0 for each channel
    real: Windows | None


class _Comparison:
    """Compares groups of windows with the oracle, and keeps the figures."""

    def __init__(self, model: LoadedModel, oracle: Oracle) -> None:
        self._model, self._oracle, self._scaler = model, oracle, oracle.scaler
        self.windows = self.largest_batch = 0
        self.max_error = self.tolerance_used = 0.0
        self.reached = np.zeros(oracle.config.experts, bool)
        self.flipped: dict[str, BoundaryWindow] = {}

    def add_real(self, windows: Windows, group: int) -> None:
        for start in range(0, len(windows), group):
            part = windows[start : start + group]
            names = [f"real window {start + index}" for index in range(len(part))]
            if part.places is not None:
                ends = part.places[part.starts + part.lookback - 1]
                names = [f"{name} (ending at {end})" for name, end in zip(names, ends, strict=True)]
            self._add(names, part.inputs(), part)

    def add_probes(self, windows: Probes, group: int) -> None:
        for start in range(0, len(windows.names), group):
            span = slice(start, start + group)
            self._add(windows.names[span], select(windows.inputs, span))

    def _add(self, names: list[str], inputs: Tensors, real: Windows | None = None) -> None:
        expected, reached = self._oracle.forecasts(inputs)
        self.reached |= reached
        self.windows += len(names)
        self.largest_batch = max(self.largest_batch, len(names))
        # Eager float32 often misses the tolerance on the huge spike's own channel. That probe
        # shows that the spike overflows nothing and spoils no other channel.
        compared = np.ones((len(names), 1, expected.shape[2]))
        compared[np.equal(names, probes.HUGE_SPIKE), :, 0] = 0
        allowed = allowed_error(expected, self._scaler)

        for size in sorted({1, min(3, len(names)), len(names)}):
            parts = [self._model.checked_run(one).stacked() for one in chunks(inputs, size)]
            actual = np.concatenate(parts)
            if actual.shape != expected.shape or not np.isfinite(actual).all():
                name = names[int(np.isfinite(actual).all((1, 2)).argmin())]
                raise ParityError(f"parity failed on {name}: the forecast is not finite")
            errors = np.abs(actual - expected) / self._scaler.std * compared
            used, errors = (errors / allowed).max((1, 2)), errors.max((1, 2))
            passed = used <= 1
            self.tolerance_used = max(self.tolerance_used, float(used[passed].max(initial=0)))
            self.max_error = max(self.max_error, float(errors[passed].max(initial=0)))
            for index in np.flatnonzero(~passed).tolist():
                one = slice(index, index + 1)
                case = _Case(names[index], select(inputs, one), compared[index], real and real[one])
                self._explain_by_flips(case, size, actual[index])

    def _used(self, actual: Floats, compared: Floats, expected: Floats) -> Floats:
        errors = np.abs(actual - expected) / self._scaler.std * compared
        return np.asarray(errors / allowed_error(expected, self._scaler))

    def _explain_by_flips(self, case: _Case, size: int, actual: Floats) -> None:
        """Record the flipped decisions that explain a window's error, or raise ParityError."""
        name, compared, truth = case.name, case.compared, self._oracle.truth(case.inputs)
        tolerance_used = partial(self._used, actual, compared)
        errors = np.abs(actual - truth.forecast) / self._scaler.std * compared
        flips = explain(self._oracle, truth, tolerance_used)
        if flips is None:
            used = tolerance_used(truth.forecast)
            row, channel = divmod(int(used.argmax()), used.shape[1])
            array, step = divmod(row, self._oracle.config.horizon)
            place = f"step {step + 1}" + (" of a quantile" if array else "")
            raise ParityError(
                f"parity failed on {name} at batch size {size}: channel "
                f"{self._model.metadata.table.channels[channel]!r}, {place} is off by "
                f"{errors[row, channel]:.3g} in scaled units, {used.max():.3g} times the "
                f"tolerance, and no decision within {MARGIN:g} of its boundary explains it"
                + self._outlier_advice(case, channel)
            )
        self.flipped[name] = BoundaryWindow(
            window=name,
            error=float(errors.max()),
            routing_flips=sum(not flip.in_mask for flip in flips),
            mask_flips=sum(flip.in_mask for flip in flips),
            largest_margin=max((flip.margin for flip in flips), default=0.0),
        )

    def _outlier_advice(self, case: _Case, channel: int) -> str:
        history = case.inputs[HISTORY][0]
        scaled = self._scaler.scale(history)
        if scaled[:, channel].std() <= _WIDE_SPREAD:
            return ""
        row = int(np.abs(scaled[:, channel]).argmax())
        place = f"row {row + 1} of the window"
        if case.real is not None and case.real.places is not None:
            (place,) = case.real.places[case.real.starts + row]
        return (
            f". That channel has the outlier {history[row, channel]:g} at {place}, so it varies "
            f"{scaled[:, channel].std():,.0f} times as much as in training, where float32 rounding "
            "alone can pass the tolerance. Mend that value, or name other rows with --data"
        )
