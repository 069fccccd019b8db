"""The algebra of learned quantiles, in NumPy alone.

A model gives positive gaps, and its quantiles are the point forecast plus sums of those gaps, so
they never cross. Calibration and interpolation are linear maps of the quantiles.
"""

from collections.abc import Mapping, Sequence
from statistics import NormalDist

import numpy as np
from msgspec import Struct

from duet_core.config import ModelConfig
from duet_core.data.arrays import Floats
from duet_core.data.forecast import Forecast
from duet_core.errors import ConfigError


def normal_scores(quantiles: Sequence[float]) -> Floats:
    """Return where these quantiles of a standard normal distribution lie."""
    return np.array([NormalDist().inv_cdf(share) for share in quantiles])


def _outwards(quantiles: Sequence[float]) -> Floats:
    """Return the matrix that adds up gaps from the median outwards, `[quantiles, quantiles]`."""
    median, (row, column) = quantiles.index(0.5), np.indices((len(quantiles),) * 2)
    above, below = (median < column) & (column <= row), (row <= column) & (column < median)
    return np.asarray(above * 1.0 - below)


def gap_matrix(config: ModelConfig) -> Floats:
    """Return the map from the head's gaps to each quantile's distance from the point forecast.

    It is `[kinds * quantiles, gap_rows]`, where the kinds are single steps and then running means.
    The median lies its own gap above the point forecast, less the kind's last gap.
    """
    count = len(config.quantiles)
    block = np.hstack([_outwards(config.quantiles), -np.ones((count, 1))])
    block[:, config.quantiles.index(0.5)] = 1
    return np.kron(np.eye(1 + config.sums), block)


class QuantileCalibration(Struct, frozen=True, kw_only=True):
    """How validation widened or narrowed each learned quantile.

    `factors` is `[kinds][quantiles][channels]`. Each multiplies its quantile's gap from the next
    one towards the median. The median's own entry shifts them all, in widths of the whole band.
    """

    windows: int
    factors: list[list[list[float]]]

    def fits(self, config: ModelConfig) -> bool:
        """Tell whether it has a factor for every kind, quantile and channel of a model."""
        sizes = [[len(row) for row in kind] for kind in self.factors]
        return sizes == [[config.channels] * len(config.quantiles)] * (1 + config.sums)


def calibration_matrix(config: ModelConfig, calibration: QuantileCalibration | None) -> Floats:
    """Return each channel's map from learned to calibrated quantiles, `[channels, rows, rows]`."""
    count, median = len(config.quantiles), config.quantiles.index(0.5)
    matrix = np.tile(np.eye(count * (1 + config.sums)), (config.channels, 1, 1))
    identity = np.eye(count)
    sides = np.sign(np.arange(count) - median)
    gaps = sides[:, None] * (identity - identity[np.arange(count) - sides])
    for kind, factors in enumerate(np.array(calibration.factors) if calibration else []):
        centre = identity[median] + factors[median][:, None] * (identity[-1] - identity[0])
        own = slice(kind * count, (kind + 1) * count)
        widened = _outwards(config.quantiles) @ (factors.T[:, :, None] * gaps)
        matrix[:, own, own] = centre[:, None] + widened
    return matrix


def interpolation(learned: Sequence[float], wanted: Sequence[float]) -> Floats:
    """Return the weights of the `learned` quantiles in each `wanted` one, `[wanted, learned]`.

    They are linear in the normal score, and so exact for a normal distribution.
    """
    if beyond := [share for share in wanted if not learned[0] <= share <= learned[-1]]:
        listed = ",".join(f"{share:g}" for share in sorted({*learned, *beyond}))
        raise ConfigError(
            f"this model's quantiles run from {learned[0]:g} to {learned[-1]:g}, and this needs "
            f"{' and '.join(f'{share:g}' for share in beyond)}. Train with --quantiles {listed}"
        )
    scores, at = normal_scores(learned), normal_scores(wanted)
    return np.stack([np.interp(at, scores, unit) for unit in np.eye(len(learned))], 1)


def between(forecast: Forecast, wanted: Sequence[float]) -> Forecast:
    """Return a forecast with the `wanted` quantiles and the median, from its learned ones."""
    learned, shares = list(forecast.quantiles), sorted({*wanted, 0.5})
    if shares == learned:
        return forecast
    weights = interpolation(learned, shares)

    def mixed(kind: Mapping[float, Floats]) -> dict[float, Floats]:
        stack = np.stack(list(kind.values()))
        return dict(zip(shares, np.tensordot(weights, stack, 1), strict=True))

    sums = mixed(forecast.sums) if forecast.sums else {}
    return Forecast(forecast.point, mixed(forecast.quantiles), sums)
