"""The self-test of a traced file: synthetic windows, and the module's float64 forecasts of them."""

from typing import NamedTuple

import numpy as np
import torch

from duet_core.data.arrays import HISTORY, Floats
from duet_core.data.schema import Scaler
from duet_export.formats.self_test import Factors, SelfTest, allowed_error
from duet_export.reference.near_ties import MARGIN
from duet_export.reference.self_test import drawn_window, stored_steps
from duet_export.tracing.decisions import Decisions
from duet_export.tracing.eager import EagerModule

_SEED = 2
_WINDOWS = 4

# The windows are the steadiest of at most this many.
_MOST_CANDIDATES = 24

# Where eager float32 uses more than this part of the tolerance, other hardware may use all of it.
_MOST_TOLERANCE_USED = 0.5


class _Candidate(NamedTuple):
    """A window, and how safe it is from rounding."""

    window: Factors
    forecast: Floats
    # This is the margin of its narrowest decision, up to `MARGIN`. It is -1 if float32 errs anyway.
    steadiness: float


def self_test_of(module: EagerModule, scaler: Scaler) -> SelfTest:
    """Make a self-test from windows whose decisions lie far from a tie, so that none flips."""
    generator = np.random.default_rng(_SEED)
    candidates: list[_Candidate] = []
    for _ in range(_MOST_CANDIDATES):
        window = drawn_window(module.config, scaler, generator)
        candidates.append(_candidate(module, scaler, window))
        if sum(candidate.steadiness == MARGIN for candidate in candidates) == _WINDOWS:
            break
    candidates.sort(key=lambda candidate: candidate.steadiness, reverse=True)
    chosen = candidates[:_WINDOWS]
    steps = stored_steps(module.config, _WINDOWS)
    forecasts = np.stack([candidate.forecast[steps] for candidate in chosen])
    return SelfTest(
        windows=[candidate.window for candidate in chosen],
        steps=steps,
        forecast=forecasts.astype("<f4").tobytes(),
    )


def _candidate(module: EagerModule, scaler: Scaler, window: Factors) -> _Candidate:
    history = window.inputs()[HISTORY]
    decisions = Decisions()
    (forecast,) = module.run(history, decisions)
    (in_float32,) = module.forecasts(history, torch.float32)
    errors = np.abs(in_float32 - forecast) / scaler.std
    if not (errors <= _MOST_TOLERANCE_USED * allowed_error(forecast, scaler)).all():
        return _Candidate(window, forecast, steadiness=-1)
    margin = min((tie.margin for tie in decisions.near_ties), default=MARGIN)
    return _Candidate(window, forecast, margin)
