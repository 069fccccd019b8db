"""The periods at which series seem to repeat, by their autocorrelation. `seasons.py` tests them.

Arrays of series are `[series, rows]`, and have NaN where a row is absent.
"""

import numpy as np

from duet_core.data.arrays import Floats

# This is a day of minutes, and the longest season that the head has been taught.
LONGEST_PERIOD = 1440
# A period must fit into the history this many times: to be seen, to recur, and to be tested.
_FEWEST_CYCLES = 3

# Short periods show best around a level that follows the series closely, over this many rows.
_CLOSE_LEVEL = 15
# A lower peak explains too little of a series to win a backtest, however many rows there are.
_LOWEST_PEAK = 0.1
# The autocorrelation of noise stays within about this many of its standard errors.
_NOISE_PEAK = 2.5
# A period repeats at its multiples. The first peak of this share of the highest is the period.
_NEARLY_HIGHEST = 0.7
# A peak under this many times another's lag is the same broad peak, and no multiple of it.
_SAME_PEAK = 1.5
# A peak is placed by so many of its multiples, since a smooth cycle has a broad one.
_MULTIPLES_USED = 6
# Noise moves the top of a broad peak by up to this share of its period.
_PEAK_DOUBT = 0.08

# This share of a series is its bulk, which is left nearly as it is.
_BULK = 0.9
# Nothing counts as further out than this many bulks, which is about eight standard deviations.
_FURTHEST = 5
# Differences under this share of a series' size are only the rounding of float32.
_ROUNDING = 1e-6


def tamed(series: Floats) -> Floats:
    """Put each series in units of its bulk, and draw in what lies far outside it.

    An outlier then cannot outweigh all other rows, while a spike that recurs still stands out.
    A flat series gives zeros.
    """
    median = _quantile(series, 0.5)
    distance = np.abs(series - median)
    rounding = _ROUNDING * np.abs(median)
    unit = _quantile(distance, _BULK)
    if (unit <= rounding).any():
        # Rare pulses on a flat line have no bulk, so the usual pulse is their unit.
        pulse = _quantile(np.where(distance > rounding, distance, np.nan), 0.5)
        unit = np.where(unit > rounding, unit, np.nan_to_num(pulse, nan=np.inf))
    # The inverse hyperbolic sine is a line near zero, and a logarithm further out.
    return np.asarray(np.arcsinh(np.clip((series - median) / unit, -_FURTHEST, _FURTHEST)))


def deviations(series: Floats, width: int) -> Floats:
    """Return each row of `tamed` series less the mean of the `width` rows around it.

    Each series then has a mean square of 1, so that all count alike, or of 0 if it is flat.
    """
    rows = series.shape[1]
    width = min(width // 2 * 2 + 1, rows)  # Only an odd width has a middle row.
    starts = np.clip(np.arange(rows) - width // 2, 0, rows - width)

    def moving_total(cells: Floats) -> Floats:
        running = np.zeros((len(cells), rows + 1))
        np.cumsum(cells, axis=1, out=running[:, 1:])
        return np.asarray(running[:, starts + width] - running[:, starts])

    is_present = ~np.isnan(series)
    readings = np.maximum(moving_total(is_present.astype(np.float64)), 1)
    around_level: Floats = series - moving_total(np.where(is_present, series, 0)) / readings
    around_level[np.abs(around_level) < _ROUNDING] = 0
    # An outlier that a trend had hidden shows only now.
    around_level = tamed(around_level)
    around_level -= _mean(around_level)
    size = np.sqrt(_mean(np.square(around_level)))
    return np.asarray(around_level / np.where(size > 0, size, 1))


def candidate_periods(series: Floats) -> list[int]:
    """Return a few periods, in rising order, at which `tamed` series seem to repeat."""
    longest = min(series.shape[1] // _FEWEST_CYCLES, LONGEST_PERIOD)
    periods: set[int] = set()
    for width in {min(_CLOSE_LEVEL, longest), longest}:
        around_level = deviations(series, width)
        readings = np.count_nonzero(~np.isnan(around_level))
        if readings:
            lowest = max(_LOWEST_PEAK, _NOISE_PEAK / np.sqrt(readings))
            periods.update(_peaks(_autocorrelation(around_level), longest, lowest))
    return sorted(periods)


def _autocorrelation(around_level: Floats) -> Floats:
    """Return the series' joint autocorrelation at each lag. It fades as fewer rows overlap."""
    rows = around_level.shape[1]
    # Padding to twice the rows keeps the ends from wrapping round, and a power of two is quick.
    padded_rows = 1 << (2 * rows - 1).bit_length()
    spectrum = np.fft.rfft(np.nan_to_num(around_level), padded_rows)
    covariance = np.fft.irfft(np.square(np.abs(spectrum)).sum(0))[:rows]
    return np.asarray(covariance / covariance[0] if covariance[0] > 0 else covariance)


def _peaks(correlation: Floats, longest: int, lowest: float) -> set[int]:
    """Return the lags of the highest peak, of the first nearly as high, and of a divisor."""
    # A peak counts only by as much as it rises from the trough before it.
    rise = np.minimum(correlation, correlation - np.minimum.accumulate(correlation))
    lags = np.arange(2, longest + 1)
    is_peak = (rise[lags] >= rise[lags - 1]) & (rise[lags] >= rise[lags + 1])
    peaks = lags[is_peak & (rise[lags] >= lowest)]
    if len(peaks) == 0:
        return set()
    highest = peaks[rise[peaks].argmax()]
    first = peaks[rise[peaks] >= _NEARLY_HIGHEST * rise[highest]][0]
    # Noise puts small peaks on the flank of a broad one, whose top lies a little further on.
    flank = peaks[(peaks >= first) & (peaks < _SAME_PEAK * first)]
    first = flank[rise[flank].argmax()]
    periods = {_placed(correlation, int(lag), longest) for lag in (first, highest)}

    # A week's peak can be far higher than that of its days, which are the better season.
    divisors = lags[(max(periods) % lags == 0) & (lags < max(periods))]
    if len(divisors) and rise[divisors].max() >= lowest:
        periods.add(int(divisors[rise[divisors].argmax()]))
    return periods


def _placed(correlation: Floats, lag: int, longest: int) -> int:
    """Return the period near `lag` whose multiples have the highest autocorrelation."""
    rows = len(correlation)
    doubt = round(_PEAK_DOUBT * lag)
    periods = np.arange(max(lag - doubt, 2), min(lag + doubt, longest) + 1)
    # The last third of the lags rests on too few pairs of rows.
    multiples = np.clip(rows * 2 // 3 // periods[-1], 1, _MULTIPLES_USED)
    lags = periods[:, None] * np.arange(1, multiples + 1)
    # The fading is undone, as it would favour the shorter periods.
    return int(periods[(correlation[lags] / (rows - lags)).sum(1).argmax()])


def _quantile(series: Floats, level: float) -> Floats:
    """Return a quantile of each series' readings, `[series, 1]`, quicker than `nanquantile`."""
    readings = np.count_nonzero(~np.isnan(series), axis=1, keepdims=True)
    rank = (level * np.maximum(readings - 1, 0)).astype(np.int64)
    return np.take_along_axis(np.sort(series, axis=1), rank, axis=1)  # NaN is sorted last.


def _mean(series: Floats) -> Floats:
    """Return the mean of each series' readings, `[series, 1]`, or 0 where it has none."""
    readings = np.count_nonzero(~np.isnan(series), axis=1, keepdims=True)
    return np.asarray(np.nansum(series, axis=1, keepdims=True) / np.maximum(readings, 1))
