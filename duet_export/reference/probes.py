"""Probes: synthetic windows that stress a graph where real data seldom does."""

from dataclasses import dataclass

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import HISTORY, KNOWN, Float32, Floats, Tensors, select
from duet_core.data.schema import Scaler
from duet_export.formats.metadata import Metadata

# The spike is in the first channel, which then need only stay finite.
HUGE_SPIKE = "a spike of 3,000"

# These are compared in their own units too, since the table's would hide any error. Each has the
# factor by which it is smaller than the table's values.
TINY_SCALES = {"a thousandth of the table's scale": 1e-3, "a billionth of the table's scale": 1e-9}

# This one is measured from zero, where its forecast lies, and not from the table's mean.
RAW_ZEROS = "raw zeros"

# A flag's mean lies within this many of its standard deviations from zero.
_HIGHEST_LEVEL_OF_A_FLAG = 10

_DEGENERATE_SEED = 0
_KNOWN_SEED = 6


@dataclass(frozen=True)
class Probes:
    """Synthetic windows, each with a name for messages."""

    names: list[str]
    inputs: dict[str, Float32]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, which: slice) -> "Probes":
        return Probes(self.names[which], select(self.inputs, which))


def raw_inputs(config: ModelConfig, scaler: Scaler, history: Floats) -> dict[str, Float32]:
    """Return every input of a model, for a scaled history `[windows, lookback, channels]`."""
    inputs = {HISTORY: scaler.unscale(history).astype(np.float32)}
    if scaler.known is not None:
        known = ordinary_known(config, len(history), np.random.default_rng(_KNOWN_SEED))
        inputs[KNOWN] = scaler.known.unscale(known).astype(np.float32)
    return inputs


def ordinary_known(config: ModelConfig, count: int, generator: np.random.Generator) -> Floats:
    """Draw scaled known values: numbers of the usual size, and valid categories."""
    cardinalities = np.array(config.cardinalities)
    shape = (count, config.lookback + config.horizon, len(cardinalities))
    categories = generator.integers(np.maximum(cardinalities, 1), size=shape)
    numbers = generator.normal(size=shape).round(2)
    return np.where(cardinalities > 0, categories, numbers)


def ordinary(metadata: Metadata, count: int, seed: int) -> Probes:
    """Return windows that look like real data."""
    history = ordinary_history(metadata.model, count, np.random.default_rng(seed))
    names = [f"synthetic window {index}" for index in range(count)]
    return Probes(names, raw_inputs(metadata.model, metadata.scaling, history))


def ordinary_history(config: ModelConfig, count: int, generator: np.random.Generator) -> Floats:
    """Draw scaled histories of a season, noise, a drift and a level, with a spread of about 1.

    The numbers are chosen only to look like data. The seasons and their phases differ by channel.
    """
    per_channel = (count, 1, config.channels)
    angles = np.linspace(0, 2 * np.pi, config.lookback)[:, None]
    cycles = generator.uniform(0.5, 8, per_channel)
    phase = generator.uniform(0, 7, per_channel)
    amplitude = generator.uniform(0.2, 1.2, per_channel)
    season = amplitude * np.sin(cycles * angles + phase)
    noise = generator.normal(size=season.shape)
    drift = noise.cumsum(axis=1) / np.sqrt(config.lookback)
    level = generator.normal(0, 0.5, per_channel)
    return np.asarray(season + 0.2 * noise + 0.5 * drift + level)


def degenerate(metadata: Metadata) -> Probes:
    """Return windows that are named by what is odd about them. Sizes are in scaled units."""
    config = metadata.model
    scaler = metadata.scaling
    generator = np.random.default_rng(_DEGENERATE_SEED)
    channels = np.arange(config.channels)
    middle = config.lookback // 2
    stuck, spike, huge, triples, pairs, shifted, rest = ordinary_history(config, 7, generator)
    stuck[:, 0] = 0.7
    spike[middle, -1] += 30
    huge[middle, 0] += 3000
    shifted[middle + 1 :] += 10
    windows = {
        "zeros": np.zeros_like(stuck),
        "a stuck channel": stuck,
        # They come in pairs, since three copies would differ in raw units by rounding alone.
        "copied channels": pairs[:, channels // 2 * 2],
        "near copies": triples[:, channels // 3 * 3] + 1e-3 * generator.normal(size=triples.shape),
        "a spike of 30": spike,
        HUGE_SPIKE: huge,
        "a level shift": shifted,
    }
    windows |= _equal_spectra(config, scaler, rest)
    if config.reads_raw_windows:
        windows |= _with_absent_cells(config, generator)
    probes = Probes(list(windows), raw_inputs(config, scaler, np.stack(list(windows.values()))))
    return _with_raw_oddities(probes, config, scaler) if config.reads_raw_windows else probes


def _equal_spectra(config: ModelConfig, scaler: Scaler, rest: Floats) -> dict[str, Floats]:
    """Return windows in which a few channels have one amplitude spectrum, as flags do."""
    # At a high level, rounding to raw float32 would make the spectra differ.
    could_be_flags = np.flatnonzero(np.abs(scaler.mean) <= _HIGHEST_LEVEL_OF_A_FLAG * scaler.std)
    time = np.arange(config.lookback)[:, None]

    def with_flags(count: int, period: int, length: int, height: float) -> Floats:
        """Raise `count` channels for `length` steps of each period, each at its own time."""
        channels = could_be_flags[:count]
        delays = np.arange(len(channels)) * max(period // (count + 1), 1)
        is_raised = (time - delays) % period < length
        window = rest.copy()
        window[:, channels] = np.where(is_raised, height, 0) - 0.25  # A flag rests below its mean.
        return window

    lookback = config.lookback
    return {
        "three equal spikes": with_flags(count=3, period=lookback, length=1, height=30),
        "three equal pulses": with_flags(count=3, period=lookback, length=lookback // 5, height=2),
        "one-hot columns": with_flags(count=6, period=6, length=1, height=2.5),
        "three stuck channels": with_flags(count=3, period=1, length=1, height=1),
    }


def _with_absent_cells(config: ModelConfig, generator: np.random.Generator) -> dict[str, Floats]:
    """Return scaled windows with NaN where a cell is absent."""
    lookback = config.lookback
    last_eighth = lookback * 7 // 8
    gaps, outage, stale, short, single, dead = ordinary_history(config, 6, generator)
    gaps[generator.random(gaps.shape) < 0.3] = np.nan
    outage[lookback // 2 : last_eighth] = np.nan
    stale[last_eighth:, 0] = np.nan
    short[:last_eighth] = np.nan
    single[:-1] = np.nan
    dead[:, -1] = np.nan
    return {
        "scattered gaps": gaps,
        "a long outage": outage,
        "a channel without its latest readings": stale,
        "a short history": short,
        "a single reading": single,
        "a dead channel": dead,
    }


def _with_raw_oddities(probes: Probes, config: ModelConfig, scaler: Scaler) -> Probes:
    """Add the windows that are odd in raw units: tiny scales, and values that rest on zero."""
    generator = np.random.default_rng(_DEGENERATE_SEED + 1)
    *patterns, sales, unknown_past = ordinary_history(config, len(TINY_SCALES) + 2, generator)
    histories = {
        name: (pattern + 3) * scaler.std * factor  # The level keeps most values above zero.
        for pattern, (name, factor) in zip(patterns, TINY_SCALES.items(), strict=True)
    }
    histories[RAW_ZEROS] = np.zeros_like(sales)
    histories["sales that are often zero"] = np.maximum(sales, 0) * scaler.std
    if scaler.known is not None:
        histories["absent known values in the past"] = scaler.unscale(unknown_past)

    added: Tensors = {HISTORY: np.stack(list(histories.values())).astype(np.float32)}
    if scaler.known is not None:
        known = scaler.known.unscale(ordinary_known(config, len(histories), generator))
        known[-1, : config.lookback : 3, 0] = np.nan
        added = {**added, KNOWN: known.astype(np.float32)}
    inputs = {name: np.concatenate([probes.inputs[name], added[name]]) for name in added}
    return Probes(probes.names + list(histories), inputs)
