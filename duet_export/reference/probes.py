"""Synthetic windows that stress a graph where real data seldom does."""

from dataclasses import dataclass

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Float32, Floats
from duet_core.data.scaler import Scaler
from duet_core.data.tensors import HISTORY, Tensors, join
from duet_export.formats.metadata import Metadata

HUGE_SPIKE = "a spike of 3,000"  # in the first channel


@dataclass(frozen=True)
class Probes:
    names: list[str]
    inputs: Tensors

    def __add__(self, other: "Probes") -> "Probes":
        return Probes(self.names + other.names, join([self.inputs, other.inputs]))


def raw_inputs(config: ModelConfig, scaler: Scaler, history: Floats) -> dict[str, Float32]:
    """Every input of a model, around this scaled history."""
    return {HISTORY: scaler.unscale(history).astype(np.float32)}


def ordinary(metadata: Metadata, count: int, seed: int) -> Probes:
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
    stuck, spike, huge, triples, pairs, shifted, _ = ordinary_history(config, 7, generator)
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
    }
    history = np.stack(list(scaled.values()))
    return Probes(list(scaled), raw_inputs(config, metadata.scaling, history))
