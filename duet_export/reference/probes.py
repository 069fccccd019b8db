"""Synthetic windows that stress a graph where real data seldom does."""

from dataclasses import dataclass

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import HISTORY, KNOWN, Float32, Floats, Tensors, join
from duet_core.data.schema import Scaler
from duet_export.formats.metadata import Metadata

HUGE_SPIKE = "a spike of 3,000"  # in the first channel
_FLAG_LEVEL = 10  # in standard deviations


@dataclass(frozen=True)
class Probes:
    """Synthetic windows, each with a name for messages."""

    names: list[str]
    inputs: Tensors

    def __add__(self, other: "Probes") -> "Probes":
        return Probes(self.names + other.names, join([self.inputs, other.inputs]))


def raw_inputs(config: ModelConfig, scaler: Scaler, history: Floats) -> dict[str, Float32]:
    """Every input of a model, around this scaled history."""
    inputs = {HISTORY: scaler.unscale(history).astype(np.float32)}
    if scaler.known is not None:
        known = ordinary_known(config, len(history), np.random.default_rng(6))
        inputs[KNOWN] = scaler.known.unscale(known).astype(np.float32)
    return inputs


def ordinary_known(config: ModelConfig, count: int, generator: np.random.Generator) -> Floats:
    """Scaled known values: numbers of the usual size, and valid categories."""
    levels = np.array(config.cardinalities)
    shape = (count, config.lookback + config.horizon, len(levels))
    categories = generator.integers(np.maximum(levels, 1), size=shape)
    return np.where(levels > 0, categories, generator.normal(size=shape).round(2))


def ordinary(metadata: Metadata, count: int, seed: int) -> Probes:
    """Return windows that look like real data."""
    history = ordinary_history(metadata.model, count, np.random.default_rng(seed))
    names = [f"synthetic window {index}" for index in range(count)]
    return Probes(names, raw_inputs(metadata.model, metadata.scaling, history))


def ordinary_history(config: ModelConfig, count: int, generator: np.random.Generator) -> Floats:
    """Scaled windows of seasons, drift and noise."""
    shape = (count, 1, config.channels)
    time = np.linspace(0, 2 * np.pi, config.lookback)[:, None]
    cycles, phase = generator.uniform(0.5, 8, shape), generator.uniform(0, 7, shape)
    season = generator.uniform(0.2, 1.2, shape) * np.sin(cycles * time + phase)
    noise = generator.normal(size=season.shape)
    drift = noise.cumsum(1) / np.sqrt(config.lookback)
    return np.asarray(season + 0.2 * noise + 0.5 * drift + generator.normal(0, 0.5, shape))


def degenerate(metadata: Metadata) -> Probes:
    """Windows named by what is odd about them."""
    config, generator = metadata.model, np.random.default_rng(0)
    index, middle = np.arange(config.channels), config.lookback // 2
    stuck, spike, huge, triples, pairs, shifted, last = ordinary_history(config, 7, generator)
    stuck[:, 0] = 0.7
    spike[middle, -1] += 30
    huge[middle, 0] += 3000
    shifted[middle + 1 :] += 10
    scaled = {
        "zeros": np.zeros_like(stuck),
        "a stuck channel": stuck,
        # In pairs: scaled back to raw, three copies would differ by rounding alone.
        "copied channels": pairs[:, index // 2 * 2],
        "near copies": triples[:, index // 3 * 3] + 1e-3 * generator.normal(size=triples.shape),
        "a spike of 30": spike,
        HUGE_SPIKE: huge,
        "a level shift": shifted,
        **_equal_spectra(config, metadata.scaling, last),
    }
    history = np.stack(list(scaled.values()))
    return Probes(list(scaled), raw_inputs(config, metadata.scaling, history))


def _equal_spectra(config: ModelConfig, scaler: Scaler, rest: Floats) -> dict[str, Floats]:
    """Windows in which a few channels have one amplitude spectrum, as flags do."""
    # At a high level, rounding to raw float32 would make the spectra differ. No flag has one.
    finest = np.flatnonzero(np.abs(scaler.mean) <= _FLAG_LEVEL * scaler.std)
    time = np.arange(config.lookback)[:, None]

    def with_flags(count: int, period: int, length: int, height: float) -> Floats:
        """`count` channels, each raised for `length` steps of a period, at its own time."""
        channels, window = finest[:count], rest.copy()
        delays = np.arange(len(channels)) * max(period // (count + 1), 1)
        window[:, channels] = np.where((time - delays) % period < length, height, 0) - 0.25
        return window

    return {
        "three equal spikes": with_flags(3, config.lookback, 1, 30),
        "three equal pulses": with_flags(3, config.lookback, config.lookback // 5, 2),
        "one-hot columns": with_flags(6, 6, 1, 2.5),
        "three stuck channels": with_flags(3, 1, 1, 1),
    }
