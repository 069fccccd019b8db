"""The fp32 gate for a traced file, whose oracle is the user's own module in float64."""

from dataclasses import dataclass

import numpy as np
import torch

from duet_core.data.arrays import HISTORY, Floats, Tensors, select
from duet_core.data.windows import Windows
from duet_core.errors import ParityError
from duet_core.logs import export_log
from duet_core.messages import listing
from duet_export.backends.runner import LoadedModel
from duet_export.parity.comparison import Comparison, Group
from duet_export.parity.exact import PART_EXCUSED
from duet_export.parity.gate import BoundaryWindow, GateReport, RoundedWindow
from duet_export.parity.real_windows import telling_windows
from duet_export.reference import probes
from duet_export.reference.probes import Probes
from duet_export.tracing.decisions import Decisions, NearTie
from duet_export.tracing.eager import SERIES_PER_BATCH, EagerModule

# The gate takes as many real windows as this many multiply-adds pay for. With the fewest, two
# windows can be excused.
_WORK = 5e10
_FEWEST_REAL_WINDOWS = 100
_MOST_REAL_WINDOWS = 1024

_ORDINARY_PROBES = 16
_ORDINARY_SEED = 1

# The search for swaps gives up after this many in a row that do not help, as each costs a forecast.
_MOST_MISSES = 32

# On a degenerate window, one float32 run may round luckily. So it is also run this many times with
# each value moved by at most one float32 step.
_NUDGED_RUNS = 8


@dataclass(frozen=True)
class ModuleGate:
    """Holds a traced file to its module, on the `real` windows and on synthetic ones."""

    module: EagerModule
    real: Windows

    def __call__(self, model: LoadedModel) -> GateReport:
        metadata = model.metadata
        assert metadata.module is not None
        work = metadata.module.multiplications(metadata.model.channels)
        count = int(np.clip(_WORK / work, _FEWEST_REAL_WINDOWS, _MOST_REAL_WINDOWS))
        real = telling_windows(self.real, count, metadata.scaling)

        comparison = _ModuleComparison(model, self.module, int(PART_EXCUSED * len(real)))
        comparison.add_real(real)
        comparison.add_probes(probes.ordinary(metadata, _ORDINARY_PROBES, _ORDINARY_SEED))
        degenerate = comparison.with_a_forecast(probes.degenerate(metadata))
        comparison.add_probes(degenerate, are_degenerate=True)
        # Any experts are the module's own, and are not counted.
        return GateReport(parity=comparison.figures("eager"))


class _ModuleComparison(Comparison):
    """Excuses a near-tie that went the other way, and a module that disagrees with itself."""

    def __init__(self, model: LoadedModel, module: EagerModule, most_excused: int) -> None:
        most_at_once = SERIES_PER_BATCH // module.config.channels
        super().__init__(model, model.metadata.scaling, most_at_once)
        self._module = module
        self._most_excused = most_excused  # This counts real windows only.
        self._excused_real: list[str] = []

    def _expected(self, inputs: Tensors) -> Floats:
        return self._module.forecasts(inputs[HISTORY])

    def with_a_forecast(self, degenerate: Probes) -> Probes:
        """Leave out the windows for which the module itself has no sound forecast, and name them.

        A module that divides by a window's spread has none for a stuck channel.
        """
        kept = []
        undefined = []
        for index, name in enumerate(degenerate.names):
            window = Group([name], degenerate[index : index + 1].inputs, are_degenerate=True)
            (expected,) = self._expected(window.inputs)
            is_defined = bool(np.isfinite(expected).all())
            if is_defined and not np.isfinite(self._model.run(window.inputs).point).all():
                is_defined = self._used_in_float32(window, expected) <= 1
            if is_defined:
                kept.append(index)
            else:
                undefined.append(name)
        if undefined:
            export_log.warning(
                "%s has no finite forecast for windows with %s, and neither has its file",
                self._module.name,
                listing(undefined),
            )
        names = [degenerate.names[index] for index in kept]
        return Probes(names, select(degenerate.inputs, np.array(kept, np.int64)))

    def _excuse(self, window: Group, actual: Floats, batch_size: int) -> None:
        (name,) = window.names
        (expected,) = self._expected(window.inputs)
        used = self._tolerance_used(window, actual, expected)
        (errors,) = self._errors(window, actual[None], expected[None])

        if (swaps := self._explaining_swaps(window, actual)) is not None:
            sampled = [swap for swap in swaps if swap.is_sampled]
            self.flipped[name] = BoundaryWindow(
                window=name,
                error=float(errors.max()),
                routing_flips=len(swaps) - len(sampled),
                mask_flips=len(sampled),
                largest_margin=max((swap.margin for swap in swaps), default=0.0),
            )
        elif (eager_used := self._used_in_float32(window, expected)) > 1:
            self.rounded[name] = RoundedWindow(
                window=name, tolerance_used=float(used.max()), eager_tolerance_used=eager_used
            )
        else:
            raise self._refusal(window, errors, used, batch_size)
        if window.real is not None and name not in self._excused_real:
            self._excused_real.append(name)
            self._limit_excuses()

    def _limit_excuses(self) -> None:
        if len(self._excused_real) <= self._most_excused:
            return
        rounded = sum(name in self.rounded for name in self._excused_real)
        raise ParityError(
            f"parity failed: rounding decides what {self._module.name} forecasts in more than "
            f"{PART_EXCUSED:.0%} of the real windows. In {len(self._excused_real) - rounded} a "
            f"near-tie goes the other way, and in {rounded} the module disagrees with itself "
            f"between float32 and float64. The first is {self._excused_real[0]}"
        )

    def _explaining_swaps(self, window: Group, actual: Floats) -> list[NearTie] | None:
        """Return swaps of near-ties under which the module meets the whole tolerance, or None.

        It tries the narrowest first, and keeps each that brings the two forecasts closer.
        """

        def used_under(decisions: Decisions) -> Floats:
            (forecast,) = self._module.run(window.inputs[HISTORY], decisions)
            return self._tolerance_used(window, actual, forecast)

        unswapped = Decisions()
        used = used_under(unswapped)
        kept: list[NearTie] = []
        misses = 0
        for tie in sorted(unswapped.near_ties):
            if used.max() <= 1 or misses == _MOST_MISSES:
                break
            trial = used_under(Decisions([*kept, tie]))
            if np.square(trial).sum() < np.square(used).sum():
                kept.append(tie)
                used = trial
                misses = 0
            else:
                misses += 1
        return kept if used.max() <= 1 else None

    def _used_in_float32(self, window: Group, expected: Floats) -> float:
        """Return how far eager float32 is from float64, as a multiple of the tolerance."""
        history = window.inputs[HISTORY]
        if window.are_degenerate:
            shape = (_NUDGED_RUNS, *history.shape[1:])
            steps = np.random.default_rng(0).uniform(-1, 1, shape)
            nudged = history + steps * self._module.float32_steps(history)
            history = np.concatenate([history, nudged])
        forecasts = self._module.forecasts(history, torch.float32)
        used = [self._tolerance_used(window, forecast, expected) for forecast in forecasts]
        return float(np.nan_to_num(used, nan=np.inf).max())
