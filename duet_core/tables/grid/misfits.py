"""What to tell the user about times that fit no grid: between its steps, or far from the rest."""

import numpy as np
import pandas as pd

from duet_core.data.arrays import Integers
from duet_core.errors import DataError
from duet_core.messages import option
from duet_core.table_options import TableOptions
from duet_core.tables.columns.rows import Rows
from duet_core.tables.grid.rule import Rule
from duet_core.tables.grid.timeaxis import DAY, HOUR, MINUTE, SECOND, WEEK, TimeAxis
from duet_core.tables.values.numeric_times import fit_a_spreadsheets_days
from duet_core.tables.values.zones import micros

_UNITS = {"W": WEEK, "D": DAY, "h": HOUR, "min": MINUTE, "s": SECOND}
_SHORTEST_MONTH = 28 * DAY

# A step is spelled in the largest unit of which it is a whole number, to within this share.
_ROUNDING = 0.05

# The phases of times that keep to a step bunch with a strength near 1. Drifting ones give 0.
_WEAKEST_BUNCH = 0.5

# A mistyped year gives one time or a few, with several times as many others.
_MOST_STRAYS = 3
_OTHERS_FOR_EACH_STRAY = 3

# A stray lies at least this many steps from the others. It also lies further than they span, or
# most of a year away.
_SHORTEST_JUMP = 30
_MOST_OF_A_YEAR = 200  # days

# A grid may hold ten times the cells that were read, and so many more, before it endangers memory.
_MOST_GROWTH = 10
_SPARE_CELLS = 10**7


def off_grid(rows: Rows, axis: TimeAxis, ticks: Integers) -> DataError:
    """Return the error that names a time which lies between the grid's steps."""
    phase = pd.Series(ticks % axis.step)
    # The rarest phase gets the blame, and it need not be the one that differs from the first row.
    rows_in_phase = phase.groupby([rows.entity, phase.to_numpy()]).transform("size")
    has_several_phases = phase.groupby(rows.entity).transform("nunique") > 1
    row = int(rows_in_phase.where(has_several_phases, len(ticks)).argmin())
    problem = (
        f"{axis.describe(ticks[row])} is off the regular grid of the other times "
        f"({rows.lines.name} {rows.lines[row]})"
    )
    as_steps = f"{option('ignore_time', True)} takes the rows as consecutive steps"
    if not isinstance(rows.times, pd.DatetimeIndex):
        if rows.times is not None and fit_a_spreadsheets_days(rows.times):
            as_days = option("time_format", "spreadsheet")
            return DataError(
                f"{problem}. If these are a spreadsheet's day numbers, pass {as_days}. Otherwise "
                f"correct it; or {as_steps}"
            )
        return DataError(f"{problem}. Correct it; or {as_steps}")

    advice = []
    if step := _step_to_snap_to(rows.times):
        advice.append(
            f"For readings that come a little early or late, {option('resample', step)} moves each "
            "to the nearest step"
        )
    if axis.unit != "time":
        advice.append(f"If a time without a row is worth 0, pass {option('fill_zero', True)}")
    advice.append(
        f"To gather rows into bins, pass a rule such as {option('resample', 'D:sum')}, or end it "
        "in :count or :mean"
    )
    return DataError(f"{problem}. {'. '.join(advice)}. Otherwise {as_steps}")


def _step_to_snap_to(times: pd.DatetimeIndex) -> str | None:
    """Return a round step that these times keep to, or None if they would drift from it."""
    instants = np.unique(micros(times))
    step = _round_step(float(np.median(np.diff(instants))))
    rule = Rule.parse(step)
    clock = rule.clock(times)
    start, end = rule.bins(clock)
    phase = (clock - start) / (end - start)
    bunching = np.abs(np.exp(2j * np.pi * phase).mean())
    return step if bunching >= _WEAKEST_BUNCH else None


def _round_step(span: float) -> str:
    """Spell a span of microseconds in the largest unit of which it is nearly a whole number."""
    if span >= _SHORTEST_MONTH:
        return "M"
    for unit, size in _UNITS.items():
        count = round(span / size)
        if abs(count * size - span) < _ROUNDING * span:
            return unit if count == 1 and size >= DAY else f"{count}{unit}"
    return f"{max(round(span / 1000), 1)}ms"


def check_span(
    rows: Rows, axis: TimeAxis, ticks: Integers, grid_rows: int, options: TableOptions
) -> str | None:
    """Refuse times that make the grid absurdly long.

    A stray first time harms only the windows that reach it, so its message is returned for those.
    """
    grid_cells = grid_rows * rows.width
    if grid_cells <= rows.values.size or axis.unit == "row":
        return None
    distinct = np.sort(pd.unique(ticks))
    jump = int(np.diff(distinct).argmax())
    is_too_empty = grid_cells > _MOST_GROWTH * rows.values.size + _SPARE_CELLS
    strays = _strays(axis, distinct, jump)
    if strays is None:
        if is_too_empty:
            raise DataError(
                "the times leave nearly all of their grid empty; the longest jump is from "
                f"{axis.describe(distinct[jump])} to {axis.describe(distinct[jump + 1])}. For "
                f"events, gather them into bins, as with {option('resample', '1h:sum')}; or take "
                f"the rows as consecutive steps with {option('ignore_time', True)}"
            )
        return None

    others = np.setdiff1d(distinct, strays)
    row = int(np.argmax(ticks == strays[0]))
    message = (
        f"{axis.describe(strays[0])} on {rows.lines.name} {rows.lines[row]} lies far from the "
        f"other times, which run from {axis.describe(others[0])} to {axis.describe(others[-1])}. "
        "Correct it, or remove that row"
    )
    is_latest = strays[0] > others[-1]
    if is_latest or is_too_empty or options.fill or options.fill_zero:
        raise DataError(message)
    return message


def _strays(axis: TimeAxis, distinct: Integers, jump: int) -> Integers | None:
    """Return the few times that the longest jump sets far apart from all others, if it does."""
    before = distinct[: jump + 1]
    after = distinct[jump + 1 :]
    strays, others = sorted((after, before), key=len)
    distance = after[0] - before[-1]
    are_few = len(strays) <= _MOST_STRAYS and len(others) >= _OTHERS_FOR_EACH_STRAY * len(strays)
    if not are_few or distance < _SHORTEST_JUMP * axis.step:
        return None
    if distance >= np.ptp(others):
        return strays
    if axis.frequency is None:
        return None
    earlier, later = axis.times(distinct[jump : jump + 2])
    return strays if (later - earlier).days > _MOST_OF_A_YEAR else None
