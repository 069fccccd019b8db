"""Running error sums, per horizon step and channel, in memory that no table can grow."""

from typing import Any

import numpy as np

from duet_core.data.arrays import Booleans, Floats


def ratio(total: Any, count: Any) -> Any:
    """`total / count` as plain numbers, with None where nothing was counted."""
    with np.errstate(invalid="ignore"):
        values = np.asarray(total / count)
    return np.where(np.isfinite(values), values, None).tolist()  # type: ignore[call-overload]


class Errors:
    def __init__(self, horizon: int, std: Floats) -> None:
        self._std = std
        self.squared, self.absolute, self.count = np.zeros((3, horizon, len(std)))

    def add(self, residual: Floats, observed: Booleans) -> Floats:
        """Count raw `[batch, horizon, channels]` residuals, and return them in scaled units."""
        scaled = np.where(observed, residual / self._std, 0)
        self.squared += np.square(scaled).sum(0)
        self.absolute += np.abs(scaled).sum(0)
        self.count += observed.sum(0)
        return scaled

    def scores(self, axis: int | None = None) -> dict[str, Any]:
        """Overall; or per channel with axis 0; or per step with axis 1."""
        count = self.count.sum(axis)
        return {
            "mse": ratio(self.squared.sum(axis), count),
            "mae": ratio(self.absolute.sum(axis), count),
            "raw_mse": ratio((self.squared * self._std**2).sum(axis), count),
            "raw_mae": ratio((self.absolute * self._std).sum(axis), count),
        }


class Coverage:
    """How often an interval held the outcome, and how wide it was."""

    def __init__(self, std: Floats) -> None:
        self._std = std
        self.held, self.width, self.count = np.zeros((3, len(std)))

    def add(self, residual: Floats, half_width: Floats, observed: Booleans) -> None:
        self.held += ((np.abs(residual) <= half_width) & observed).sum((0, 1))
        self.width += (2 * half_width * observed).sum((0, 1))
        self.count += observed.sum((0, 1))

    def scores(self, per_channel: bool = False) -> dict[str, Any]:
        sums = {
            "coverage": 100 * self.held,
            "width": self.width / self._std,
            "raw_width": self.width,
        }
        if per_channel:
            return {name: ratio(total, self.count) for name, total in sums.items()}
        return {name: ratio(total.sum(), self.count.sum()) for name, total in sums.items()}
