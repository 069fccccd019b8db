"""Choosing a table's season: the calendar's, unless the history clearly prefers another.

Autocorrelation proposes a few periods. Each then meets the season in force in a backtest of a
simple rule: a row is its local level, plus the mean of what earlier cycles had at its phase. The
rule stands in for the model, so the choice needs NumPy alone and takes milliseconds.

Arrays of series are `[series, rows]`, end together, and have NaN where a row is absent.
"""

import math
from typing import NamedTuple

import numpy as np

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.scoring.autocorrelation import candidate_periods, deviations, tamed
from duet_core.scoring.paired import ratio_margin
from duet_core.tables import Table, local_clock

# These newest rows of a series hold the longest candidate period five times.
_MOST_ROWS = 8192
# A sample of so many cells keeps the choice quick, and still shows a pattern that series share.
_CELLS_SAMPLED = 2**15
# However long the series are, a single odd channel must not decide for the whole table.
_FEWEST_SERIES = 8
# Fewer rows than this cannot show a pattern three times and leave anything to score it on.
_FEWEST_ROWS = 12
# Each known column costs a pass over the sample, and the first few are usually the strongest.
_MOST_KNOWN = 16

# The rule averages this many earlier cycles, which is about as many as the head leans on.
_CYCLES_AVERAGED = 12
# A phase's mean stands out from noise if it is this many standard errors large.
_NOTABLE_EFFECT = 2.0
# A rule wins if its squared error is, with 95% confidence, under this share of the other's.
_CLEAR_GAIN = 0.97
# A period within this share of a calendar season is that season, with a leap day or a 53rd week.
_SAME_PERIOD = 0.03
# The head uses a season only where the history holds it twice.
_CYCLES_TO_USE = 2
# A period of at least so many seasons becomes the long season, as a week is to a day.
_SEASONS_IN_A_LONG_ONE = 5

_WEEK = 7  # days
_LONGEST_MONTH = 31  # days
# With fewer months, a few unrelated events could fall on the same day of the month by chance.
_FEWEST_MONTHS = 4


class Seasons(NamedTuple):
    """The cycles that a model of a table should follow."""

    season: int  # It is in rows, and 1 means none.
    long_season: int  # It is a multiple of the season, and 0 means none.
    follows_day_of_month: bool = False  # If so, the model needs the calendar's day as an input.


def choose_seasons(table: Table, horizon: int, rows: Booleans | None = None) -> Seasons:
    """Choose the seasons for forecasts of `horizon` steps, from the table's marked `rows`."""
    calendar = Seasons(*table.axis.seasons)
    sample = _Sample.of(table, rows)
    if sample.values.shape[1] < _FEWEST_ROWS:
        return calendar
    series = _without_known_effects(tamed(sample.values), sample.known)
    chosen = seasons_of_series(series, calendar, horizon)

    days = sample.days(table)
    if days is None:
        return chosen
    # A true cycle of about a month also looks like an effect of the day, so the two must meet.
    rival_days = _WEEK
    if chosen != calendar:
        days_in_a_row = np.ptp(days[0]) / (days.shape[1] - 1)
        rival_days = max(round(chosen.season * days_in_a_row), 1)
    if _follows_day_of_month(series, days, rival_days):
        return calendar._replace(follows_day_of_month=True)
    return chosen


def seasons_of_series(series: Floats, calendar: Seasons, horizon: int) -> Seasons:
    """Let each candidate period challenge the seasons in force, from the shortest upwards."""
    chosen = calendar
    for period in candidate_periods(series):
        if _is_covered(period, chosen, series.shape[1]):
            continue
        if _beats(series, period, chosen, horizon):
            chosen = _with_period(series, period, chosen)
    return chosen


class _Sample(NamedTuple):
    """The newest rows of some of a table's series. A series is one channel of one entity."""

    values: Floats  # [series, rows]
    known: Floats  # [series, rows, known columns]
    last_ticks: Integers  # [series]: the time of each one's last row

    @classmethod
    def of(cls, table: Table, rows: Booleans | None) -> "_Sample":
        """Draw from the longer half of the entities, since short ones cannot show a period."""
        lengths = table.lengths
        usual_length = np.median(lengths)
        entities = np.flatnonzero(lengths >= usual_length)
        channels = table.reported(None)
        available = len(entities) * len(channels)
        rows_read = int(np.clip(usual_length, 1, _MOST_ROWS))
        wanted = max(_CELLS_SAMPLED // rows_read, _FEWEST_SERIES)
        drawn = np.random.default_rng(0).choice(available, min(wanted, available), replace=False)
        entity = entities[drawn // len(channels)]
        channel = np.array(channels)[drawn % len(channels), None]

        starts = table.offsets[entity]
        stops = table.offsets[entity + 1]
        if rows is not None:
            stops = np.array([_end_of(rows, *span) for span in zip(starts, stops, strict=True)])
        width = min((stops - starts).max(), _MOST_ROWS)
        places = stops[:, None] + np.arange(-width, 0)
        is_present = places >= starts[:, None]
        places = np.maximum(places, 0)
        if rows is not None:
            is_present &= rows[places]
        if table.observed is not None:
            is_present &= table.observed[places, channel]

        values = table.cells[places, channel].astype(np.float64)
        known = table.known_cells[places, :_MOST_KNOWN]
        return cls(
            values=np.where(is_present, values, np.nan),
            known=known.astype(np.float64),
            last_ticks=table.first_ticks[entity] + (stops - starts - 1) * table.axis.step,
        )

    def days(self, table: Table) -> Integers | None:
        """Return each cell's day since 1970, or None unless the rows are days or shorter."""
        if table.axis.frequency is None:
            return None
        # Most series end together, so each distinct run of times is converted only once.
        last_ticks, run_of_series = np.unique(self.last_ticks, return_inverse=True)
        ticks = last_ticks[:, None] + np.arange(1 - self.values.shape[1], 1) * table.axis.step
        times = local_clock(table, ticks, None)
        days = times.astype("datetime64[D]").astype(np.int64)
        if np.median(np.diff(days[0])) > 1:
            return None
        return np.asarray(days[run_of_series])


def _end_of(rows: Booleans, start: int, stop: int) -> int:
    """Return the place after the last marked row from `start` to `stop`, or else `start`."""
    marked = np.flatnonzero(rows[start:stop])
    return start + int(marked[-1]) + 1 if len(marked) else start


def _without_known_effects(series: Floats, known: Floats) -> Floats:
    """Take out what the known columns explain, so that a regular offer is not taken for a season.

    The regression is on changes from row to row, which a trend cannot mislead.
    """
    if known.shape[2] == 0:
        return series
    changes = np.diff(series, axis=1)[..., None]
    known_changes = np.diff(known, axis=1)
    is_usable = ~np.isnan(changes + known_changes.sum(2, keepdims=True))
    changes = np.where(is_usable, changes, 0)
    known_changes = np.where(is_usable, known_changes, 0)
    effects = np.linalg.pinv(known_changes) @ changes
    return np.asarray(series - (known @ effects)[..., 0])


def _is_covered(period: int, seasons: Seasons, rows: int) -> bool:
    """Tell whether the seasons in force already give the model this period."""
    for length in (seasons.season, seasons.long_season):
        if abs(period - length) <= _SAME_PERIOD * length:
            return True
    return seasons.season % period == 0 and rows > _CYCLES_TO_USE * seasons.season


def _beats(series: Floats, period: int, seasons: Seasons, horizon: int) -> bool:
    """Tell whether a period forecasts clearly better than each of the seasons in force."""
    # What changes more slowly than this is level. Over a long horizon, the level must not hide a
    # slow season that the forecast would need.
    width = max(period, min(2 * horizon, seasons.season, series.shape[1] // 3))
    around_level = deviations(series, width)

    rival_periods = [seasons.season] if seasons.season > 1 else []
    if period * _SEASONS_IN_A_LONG_ONE > seasons.long_season > 0:
        # A much shorter period is not left to the long season, of which the head sees only three.
        rival_periods.append(seasons.long_season)
    rivals = [around_level]  # These are the errors of the level alone.
    for rival in rival_periods:
        rivals.append(_errors_of_period(around_level, rival, width))
    errors = _errors_of_period(around_level, period, width)
    return all(_is_clearly_lower(errors, other, width) for other in rivals)


def _with_period(series: Floats, period: int, seasons: Seasons) -> Seasons:
    """Make a winning period the season, or the long season above one that is real too."""
    season = seasons.season
    is_long = season > 1 and period % season == 0 and period >= _SEASONS_IN_A_LONG_ONE * season
    if is_long and _beats(series, season, Seasons(1, 0), horizon=1):
        return Seasons(season, period)
    long_season = seasons.long_season
    if long_season % period == 0 and long_season >= _SEASONS_IN_A_LONG_ONE * period:
        return Seasons(period, long_season)
    return Seasons(period, 0)


def _errors_of_period(around_level: Floats, period: int, width: int) -> Floats:
    """Forecast each row by earlier cycles at its phase, from at least `width` rows before it.

    Nearer rows share the row's level, and would make any short period look good.
    """
    count, rows = around_level.shape
    cycles = math.ceil(rows / period)
    whole_cycles = np.full((count, cycles * period), np.nan)
    whole_cycles[:, :rows] = around_level
    by_cycle = whole_cycles.reshape(count, cycles, period)
    errors = _errors_of_profile(by_cycle, nearest=math.ceil(width / period))
    return errors.reshape(count, -1)[:, :rows]


def _errors_of_profile(by_cycle: Floats, nearest: int) -> Floats:
    """Forecast `[series, cycles, phases]` by the mean of the cycles from `nearest` before each."""

    def earlier_totals(cells: Floats | Booleans) -> Floats:
        totals = np.zeros(cells.shape)
        totals[:, nearest:] = cells[:, :-nearest].cumsum(1)
        totals[:, _CYCLES_AVERAGED:] -= totals[:, :-_CYCLES_AVERAGED].copy()
        return totals

    is_present = ~np.isnan(by_cycle)
    readings = np.where(is_present, by_cycle, 0)
    # One more reading of zero shrinks a mean of few cycles, which is mostly noise.
    counts = earlier_totals(is_present) + 1
    profile = earlier_totals(readings) / counts

    # Where a pattern is a spike at one phase, the means of all the other phases only add noise.
    variance = np.square(readings).sum((1, 2)) / np.maximum(is_present.sum((1, 2)), 1)
    is_notable = np.square(profile) * counts > _NOTABLE_EFFECT**2 * variance[:, None, None]
    both = [by_cycle - profile, by_cycle - np.where(is_notable, profile, 0)]
    return min(both, key=lambda errors: float(np.nansum(np.square(errors))))


def _is_clearly_lower(errors: Floats, other_errors: Floats, width: int) -> bool:
    """Compare two rules' squared errors, after the first `width` rows, which neither can know."""
    new = np.nansum(np.square(errors[:, width:]), axis=0)
    old = np.nansum(np.square(other_errors[:, width:]), axis=0)
    if not new.sum() < _CLEAR_GAIN * old.sum():
        return False
    # Rows around one level are correlated for about a third of its width.
    margin = ratio_margin(new, old, overlapping=math.ceil(width / 3))
    return margin is not None and new.sum() / old.sum() + margin < _CLEAR_GAIN


def _follows_day_of_month(series: Floats, days: Integers, rival_days: int) -> bool:
    """Tell whether the week and the day of the month forecast better than the week alone.

    They must also beat a cycle of `rival_days`.
    """
    if np.ptp(days[0]) < _FEWEST_MONTHS * _LONGEST_MONTH:
        return False
    daily, dates = _daily_means(series, days)
    width = max(_LONGEST_MONTH, rival_days)
    around_level = deviations(daily, width)
    weekly_errors = _errors_of_period(around_level, _WEEK, width)
    errors = _errors_of_months(weekly_errors, dates)
    rival_errors = _errors_of_period(around_level, rival_days, width)
    rivals = (around_level, weekly_errors, rival_errors)
    return all(_is_clearly_lower(errors, other, width) for other in rivals)


def _daily_means(series: Floats, days: Integers) -> tuple[Floats, Integers]:
    """Return each series' mean on each day up to its last, and those days, as `[series, days]`."""
    count = len(series)
    span = int(np.ptp(days, axis=1).max()) + 1
    first_day = days[:, -1:] - (span - 1)
    is_present = ~np.isnan(series)
    cell = (np.arange(count)[:, None] * span + days - first_day)[is_present]
    totals = np.bincount(cell, series[is_present], count * span)
    readings = np.bincount(cell, minlength=count * span)
    means = totals / np.where(readings > 0, readings, np.nan)
    return means.reshape(count, span), first_day + np.arange(span)


def _errors_of_months(daily: Floats, days: Integers) -> Floats:
    """Forecast each day by the same day of earlier months."""
    dates = days.astype("datetime64[D]")
    months = dates.astype("datetime64[M]")
    day_of_month = (dates - months).astype(np.int64)
    month = (months - months[:, :1]).astype(np.int64)
    series = np.arange(len(daily))[:, None]

    by_month = np.full((len(daily), month.max() + 1, _LONGEST_MONTH), np.nan)
    by_month[series, month, day_of_month] = daily
    return np.asarray(_errors_of_profile(by_month, nearest=1)[series, month, day_of_month])
