"""A checkpoint's metadata, with a self-test that is made from none of the user's rows."""

import numpy as np

from duet_core.data.arrays import Floats
from duet_core.training.checkpoint import Checkpoint
from duet_core.version import __version__
from duet_export.formats.metadata import Metadata, ScalerValues
from duet_export.formats.selftest import Factors, SelfTest
from duet_export.reference.flips import near_boundary
from duet_export.reference.oracle import Oracle
from duet_export.reference.probes import ordinary_known
from duet_export.reference.worked_case import worked_case

_PATTERNS = 4
_VALUES = 100_000  # of stored forecasts
_ATTEMPTS = 12


def describe(checkpoint: Checkpoint) -> Metadata:
    """Return the metadata that a checkpoint's fp32 file would have."""
    return Metadata(
        written_by=__version__,
        model=checkpoint.config,
        table=checkpoint.schema,
        scaler=ScalerValues(checkpoint.scaler.mean.tolist(), checkpoint.scaler.std.tolist()),
        distance_floor=checkpoint.distance_floor or None,
        intervals=checkpoint.intervals,
        calibration=checkpoint.calibration,
        origin=checkpoint.origin,
        self_test=_make_self_test(checkpoint),
    )


def _make_self_test(checkpoint: Checkpoint) -> SelfTest:
    config = checkpoint.config
    oracle, generator = Oracle(checkpoint, literal=False), np.random.default_rng(2)
    count = 4 if config.channels <= 64 else 2
    rows = config.horizon * config.arrays
    kept = int(np.clip(_VALUES // (count * config.channels), config.arrays, rows))
    steps = np.linspace(0, rows - 1, kept).round().astype(int).tolist()
    windows, forecasts = zip(*(_safe_window(oracle, generator) for _ in range(count)), strict=True)
    raw = np.stack(forecasts)[:, steps]
    return SelfTest(
        windows=list(windows),
        steps=steps,
        forecast=raw.astype("<f4").tobytes(),
        worked_case=worked_case(checkpoint.schema),
    )


def _safe_window(oracle: Oracle, generator: np.random.Generator) -> tuple[Factors, Floats]:
    """A window whose decisions lie far from their boundaries, so that no hardware flips one."""
    config, scaler = oracle.config, oracle.scaler
    angles = np.linspace(0, 2 * np.pi, config.lookback)
    waves = np.sin(generator.uniform(0.3, 6, (_PATTERNS, 1)) * angles + generator.uniform(0, 7))
    patterns = waves + 0.3 * generator.normal(size=waves.shape)
    time = np.vstack([np.ones(config.lookback), patterns]).round(3)
    loadings = generator.normal(0, 0.35, (len(time), config.channels))

    known = None
    if scaler.known is not None:
        known = scaler.known.unscale(ordinary_known(config, 1, generator)[0]).tolist()

    attempts = []
    for _ in range(_ATTEMPTS):
        raw = loadings * scaler.std
        raw[0] += scaler.mean
        factors = Factors(time.tolist(), raw.tolist(), known)
        truth = oracle.truth(factors.inputs())
        close = list(near_boundary(truth, config.threshold))
        attempts.append((min((flip.margin for flip in close), default=1), factors, truth.forecast))
        if not close:
            break
        rows = sorted({flip.row for flip in close})
        loadings[:, rows] = generator.normal(0, 0.35, (len(time), len(rows)))
    _, factors, forecast = max(attempts, key=lambda attempt: attempt[0])
    return factors, forecast
