"""The fp32 gate: every value within tolerance of the oracle's, on real and synthetic windows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from duet_core.data.windows import Windows
from duet_core.errors import ParityError
from duet_core.training.checkpoint import Checkpoint
from duet_export.backends.runner import LoadedModel
from duet_export.parity.comparison import OracleComparison
from duet_export.parity.gate import BoundaryWindow, GateReport
from duet_export.parity.real_windows import telling_windows
from duet_export.reference import probes
from duet_export.reference.oracle import Oracle


class _Budget(NamedTuple):
    """How many windows to take: as many as so many multiply-adds pay for, within two bounds."""

    work: float
    fewest: int
    most: int

    def windows(self, oracle: Oracle) -> int:
        return int(np.clip(self.work / oracle.work, self.fewest, self.most))


# With DUET's body, the gate may take about half a minute on one core.
_WITH_A_BODY = _Budget(work=4e11, fewest=4, most=256)

# Rounding flips the body's decisions only now and then, so a small one gets thousands of windows.
_TO_COUNT_FLIPS = _Budget(work=2e10, fewest=0, most=4096)

# The head alone decides nothing. It is continuous, so its extremes and a small draw show any fault.
_WITHOUT_A_BODY = _Budget(work=2e9, fewest=16, most=96)

# There is one ordinary synthetic window for so many of the budget's, and never fewer than two.
_WINDOWS_PER_ORDINARY_PROBE = 8
_FEWEST_ORDINARY_PROBES = 2
_ORDINARY_SEED = 1

# A few near-ties are chance. More than this part of the real windows, and more than this number,
# mean that rounding decides what the model forecasts.
PART_EXCUSED = 0.02
_ALWAYS_EXCUSED = 2


@dataclass(frozen=True)
class ExactGate:
    """Holds an fp32 model to its checkpoint, on the `real` windows and on synthetic ones."""

    checkpoint: Checkpoint
    real: Windows | None

    def __call__(self, model: LoadedModel) -> GateReport:
        metadata = model.metadata
        oracle = Oracle(self.checkpoint)
        comparison = OracleComparison(model, oracle)
        has_body = oracle.config.body
        count = (_WITH_A_BODY if has_body else _WITHOUT_A_BODY).windows(oracle)

        if self.real is not None:
            real_count = max(count, _TO_COUNT_FLIPS.windows(oracle)) if has_body else count
            comparison.add_real(telling_windows(self.real, real_count, oracle.scaler))
        limit_excuses(list(comparison.flipped.values()), comparison.real_windows)

        ordinary_count = max(count // _WINDOWS_PER_ORDINARY_PROBE, _FEWEST_ORDINARY_PROBES)
        comparison.add_probes(probes.ordinary(metadata, ordinary_count, _ORDINARY_SEED))
        comparison.add_probes(probes.degenerate(metadata), are_degenerate=True)
        if has_body and not comparison.experts_reached.all():
            idle_experts = np.flatnonzero(~comparison.experts_reached).tolist()
            comparison.add_probes(oracle.probes_for(idle_experts))

        return GateReport(parity=comparison.figures("literal", comparison.experts_reached.tolist()))


def limit_excuses(flipped: list[BoundaryWindow], real_windows: int) -> None:
    """Raise ParityError if too many real windows passed only with a flipped decision."""
    allowed = max(int(PART_EXCUSED * real_windows), _ALWAYS_EXCUSED)
    if len(flipped) > allowed:
        raise ParityError(
            f"parity failed: rounding flips a decision in {len(flipped):,} of {real_windows:,} "
            f"real windows, and at most {allowed} are excused. The first is {flipped[0]['window']}"
        )
