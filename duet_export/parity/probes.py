"""Synthetic windows that stress a graph where real data seldom does."""

from collections.abc import Callable

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Float32, Floats
from duet_core.data.scaler import Scaler
from duet_core.errors import ParityError
from duet_export.runtime.metadata import Metadata

HUGE_SPIKE = "a spike of 3,000"  # in the first channel


def ordinary(config: ModelConfig, count: int, generator: np.random.Generator) -> Floats:
    """Scaled windows of seasons, drift and noise."""
    shape = (count, 1, config.channels)
    time = np.linspace(0, 2 * np.pi, config.lookback)[:, None]
    cycles, phase = generator.uniform(0.5, 8, shape), generator.uniform(0, 7, shape)
    season = generator.uniform(0.2, 1.2, shape) * np.sin(cycles * time + phase)
    noise = generator.normal(size=season.shape)
    drift = noise.cumsum(1) / np.sqrt(config.lookback)
    return np.asarray(season + 0.2 * noise + 0.5 * drift + generator.normal(0, 0.5, shape))


def degenerate(config: ModelConfig, scaler: Scaler) -> dict[str, Float32]:
    """Raw windows, by what is odd about them."""
    generator = np.random.default_rng(0)
    channels, middle = config.channels, config.lookback // 2
    base = iter(ordinary(config, 7, generator))
    index = np.arange(channels)
    stuck, spike, huge = next(base), next(base), next(base)
    stuck[:, 0] = 0.7
    spike[middle, -1] += 30
    huge[middle, 0] += 3000
    threes = next(base)[:, index // 3 * 3]
    scaled = {
        "zeros": np.zeros_like(stuck),
        "a stuck channel": stuck,
        # In pairs: scaled back to raw, three copies would differ by rounding alone.
        "copied channels": next(base)[:, index // 2 * 2],
        "near copies": threes + 1e-3 * generator.normal(size=threes.shape),
        "a spike of 30": spike,
        HUGE_SPIKE: huge,
        "a level shift": next(base) + 10 * (np.arange(config.lookback) > middle)[:, None],
    }
    return {name: scaler.unscale(window).astype(np.float32) for name, window in scaled.items()}


def check_finite(runner: Callable[[Float32], Float32], metadata: Metadata) -> None:
    for name, window in degenerate(metadata.model, metadata.scaling).items():
        if not np.isfinite(runner(window[None])).all():
            raise ParityError(f"{metadata.precision} gives a value that is not finite on {name}")
