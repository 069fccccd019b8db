"""The making of a file's self-test: synthetic windows, with what the oracle forecasts for them."""

from typing import NamedTuple

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Floats
from duet_core.data.schema import Scaler
from duet_core.training.checkpoint import Checkpoint
from duet_export.formats.metadata import Metadata
from duet_export.formats.self_test import Factors, SelfTest
from duet_export.graph.description import metadata_for
from duet_export.reference.near_ties import near_ties
from duet_export.reference.oracle import Oracle
from duet_export.reference.probes import ordinary_known
from duet_export.reference.worked_case import worked_case

_SEED = 2

# A wide model gets fewer windows, since each is slow and has many channels to show a fault.
_WINDOWS = 4
_WINDOWS_OF_A_WIDE_MODEL = 2
_MOST_CHANNELS_OF_A_NARROW_MODEL = 64

# Only some steps are stored where the forecasts have more values than this, to keep the file small.
_MOST_STORED_VALUES = 100_000

# A channel is a level and a mix of these noisy waves, so a window is stored as a few short lists.
_PATTERNS = 4
_CYCLES_PER_WINDOW = (0.3, 6)
_PATTERN_NOISE = 0.3
_PATTERN_DECIMALS = 3

# With this spread of each pattern's weight, a window varies about as much as scaled data does.
_LOADING_SPREAD = 0.35

# A window with a near-tie is drawn again, at most so many times.
_ATTEMPTS = 12

# The window with absent cells lacks this part of its start, and so many later cells.
_ABSENT_START = 0.2
_MOST_ABSENT_AT_THE_START = 32
_ABSENT_LATER = 4


class _Attempt(NamedTuple):
    """A candidate window, and how far its narrowest decision is from a tie."""

    margin: float
    window: Factors
    forecast: Floats


def describe(checkpoint: Checkpoint) -> Metadata:
    """Return the metadata that a checkpoint's fp32 file would have, with its self-test."""
    return metadata_for(checkpoint, _self_test(checkpoint))


def _self_test(checkpoint: Checkpoint) -> SelfTest:
    config = checkpoint.config
    oracle = Oracle(checkpoint, reference=False)
    generator = np.random.default_rng(_SEED)
    is_wide = config.channels > _MOST_CHANNELS_OF_A_NARROW_MODEL
    count = _WINDOWS_OF_A_WIDE_MODEL if is_wide else _WINDOWS
    attempts = []
    for index in range(count):
        # A runtime that mishandles NaN, as one with fast maths does, then fails on the last window.
        has_gaps = config.reads_raw_windows and index == count - 1
        absent = _absent_cells(config, generator) if has_gaps else []
        attempts.append(_window_without_near_ties(oracle, absent, generator))
    steps = stored_steps(config, count)
    forecasts = np.stack([attempt.forecast[steps] for attempt in attempts])
    return SelfTest(
        windows=[attempt.window for attempt in attempts],
        steps=steps,
        forecast=forecasts.astype("<f4").tobytes(),
        worked_case=worked_case(checkpoint.schema),
    )


def stored_steps(config: ModelConfig, windows: int) -> list[int]:
    """Choose rows of the stacked forecast, evenly, and at least as many as it has arrays."""
    rows = config.horizon * config.arrays
    affordable = _MOST_STORED_VALUES // (windows * config.channels)
    count = min(max(affordable, config.arrays), rows)
    return [round(row) for row in np.linspace(0, rows - 1, count)]


def _absent_cells(config: ModelConfig, generator: np.random.Generator) -> list[tuple[int, int]]:
    """Choose a late start and a few gaps for the first channel. Its last reading always stays."""
    start = min(int(_ABSENT_START * config.lookback), _MOST_ABSENT_AT_THE_START)
    later = generator.permutation(np.arange(start, config.lookback - 1))[:_ABSENT_LATER]
    return [(row, 0) for row in [*range(start), *sorted(later.tolist())]]


def _window_without_near_ties(
    oracle: Oracle, absent: list[tuple[int, int]], generator: np.random.Generator
) -> _Attempt:
    """Draw a window whose decisions lie far from a tie, so that no hardware flips one."""
    config = oracle.config
    scaler = oracle.scaler
    patterns = _patterns(config.lookback, generator)
    loadings = generator.normal(0, _LOADING_SPREAD, (len(patterns), config.channels))
    known = None
    if scaler.known is not None:
        known = scaler.known.unscale(ordinary_known(config, 1, generator)[0]).tolist()

    attempts = []
    for _ in range(_ATTEMPTS):
        window = Factors(patterns.tolist(), _raw_loadings(loadings, scaler), known, absent)
        truth = oracle.truth(window.inputs())
        ties = list(near_ties(truth, config.threshold))
        margin = min((tie.margin for tie in ties), default=1)
        attempts.append(_Attempt(margin, window, truth.forecast))
        if not ties:
            break
        # Only the channels with a near-tie are drawn again, or a wide model would always have one.
        channels = sorted({tie.row for tie in ties})
        loadings[:, channels] = generator.normal(0, _LOADING_SPREAD, (len(patterns), len(channels)))
    return max(attempts, key=lambda attempt: attempt.margin)


def drawn_window(config: ModelConfig, scaler: Scaler, generator: np.random.Generator) -> Factors:
    """Draw a window with no known value and no absent cell."""
    patterns = _patterns(config.lookback, generator)
    loadings = generator.normal(0, _LOADING_SPREAD, (len(patterns), config.channels))
    return Factors(patterns.tolist(), _raw_loadings(loadings, scaler))


def _raw_loadings(loadings: Floats, scaler: Scaler) -> list[list[float]]:
    raw = loadings * scaler.std
    raw[0] += scaler.mean  # The first pattern is the level.
    as_lists: list[list[float]] = raw.tolist()
    return as_lists


def _patterns(lookback: int, generator: np.random.Generator) -> Floats:
    """Return a row of ones and then the noisy waves, `[1 + patterns, lookback]`."""
    angles = np.linspace(0, 2 * np.pi, lookback)
    cycles = generator.uniform(*_CYCLES_PER_WINDOW, (_PATTERNS, 1))
    waves = np.sin(cycles * angles + generator.uniform(0, 2 * np.pi))
    noisy = waves + _PATTERN_NOISE * generator.normal(size=waves.shape)
    return np.vstack([np.ones(lookback), noisy]).round(_PATTERN_DECIMALS)
