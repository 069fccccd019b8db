"""The per-channel scaler between raw and scaled units."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from duet_core.data.arrays import Floats
from duet_core.data.features import Feature


@dataclass(frozen=True)
class Scaler:
    """Each channel's mean and standard deviation in the training part."""

    mean: Floats
    std: Floats
    known: "Scaler | None" = None  # of the values that are known ahead

    @classmethod
    def fit(cls, rows: Floats) -> "Scaler":
        """Population statistics of complete `[rows, channels]`; a constant channel gets std 1."""
        constant = rows.min(0) == rows.max(0)
        # Models read float32, so a constant must scale to exactly zero from its float32 value.
        mean = np.where(constant, rows[0].astype(np.float32), rows.mean(0, dtype=np.float64))
        return cls(mean, np.where(constant, 1.0, rows.std(0, dtype=np.float64)))

    @classmethod
    def identity(cls, channels: int) -> "Scaler":
        """Return the scaler that changes nothing."""
        return cls(np.zeros(channels), np.ones(channels))

    def with_known(self, features: Sequence[Feature]) -> "Scaler":
        """Return this scaler together with that of the covariates."""
        if not features:
            return self
        mean, std = np.array([(feature.mean, feature.std) for feature in features], np.float64).T
        return Scaler(self.mean, self.std, Scaler(mean, std))

    def scale(self, raw: Floats) -> Floats:
        """Convert raw values to scaled units."""
        return (raw - self.mean) / self.std

    def unscale(self, scaled: Floats) -> Floats:
        """Convert scaled values to raw units."""
        return scaled * self.std + self.mean
