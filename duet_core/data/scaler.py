"""The per-channel scaler between raw and scaled units."""

from dataclasses import dataclass

import numpy as np

from duet_core.data.arrays import Floats


@dataclass(frozen=True)
class Scaler:
    mean: Floats
    std: Floats

    @classmethod
    def fit(cls, rows: Floats) -> "Scaler":
        """Population statistics of complete `[rows, channels]`; a constant channel gets std 1."""
        constant = rows.min(0) == rows.max(0)
        # Models read float32, so a constant must scale to exactly zero from its float32 value.
        mean = np.where(constant, rows[0].astype(np.float32), rows.mean(0, dtype=np.float64))
        return cls(mean, np.where(constant, 1.0, rows.std(0, dtype=np.float64)))

    @classmethod
    def identity(cls, channels: int) -> "Scaler":
        return cls(np.zeros(channels), np.ones(channels))

    def scale(self, raw: Floats) -> Floats:
        return (raw - self.mean) / self.std

    def unscale(self, scaled: Floats) -> Floats:
        return scaled * self.std + self.mean
