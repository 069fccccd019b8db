"""What to tell the user about the gaps that windows touch. Only safe remedies are named."""

from typing import Literal

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans, Integers
from duet_core.data.names import match_key
from duet_core.data.windows import Windows, touching
from duet_core.messages import listing, option
from duet_core.tables.columns.entities import absent_ids
from duet_core.tables.grid.table import ABSENT, DUPLICATE, EMPTY, INFINITE, Table
from duet_core.tables.values.zones import local_times

# This says which windows touch a gap: a forecast's own, or some or all of those to learn or score.
Touched = Literal["latest", "some", "all"]

_PHRASES = {
    EMPTY: "is empty",
    INFINITE: "is infinite or beyond float32",
    ABSENT: "has no row",
    DUPLICATE: "is given more than once",
}

# With more of the grid absent than this, filling would make up the table.
_MOSTLY_ABSENT = 0.5


def _gaps_in(table: Table, starts: Integers, length: int) -> Booleans:
    """Mark the gaps that these windows touch."""
    assert table.gaps is not None
    is_used = Windows(table.cells, starts, length, 0).rows_used()
    return np.asarray(table.gaps & is_used[:, None])


def has_repeats(table: Table, starts: Integers, length: int) -> bool:
    """Tell whether these windows touch a time that is given more than once."""
    if table.faults is None or table.gaps is None:
        return False
    return bool((table.faults[_gaps_in(table, starts, length)] == DUPLICATE).any())


def closed_times(table: Table) -> str | None:
    """Say which part of each day, week or year never has values, if there is one."""
    if table.faults is None or table.axis.frequency is None:
        return None
    faults = table.faults[:, : len(table.channels)]
    is_blank = ((faults == ABSENT) | (faults == EMPTY)).all(1)
    if not is_blank.any():
        return None
    has_value = ~is_blank if table.is_padding is None else ~is_blank & ~table.is_padding
    tick_of_row, ticks = pd.factorize(table.ticks, sort=True)
    is_open = pd.Series(np.bincount(tick_of_row, has_value) > 0)
    times = pd.DatetimeIndex(local_times(pd.DatetimeIndex(table.axis.times(ticks))))
    # A long silence at either end repeats no pattern.
    is_within = (is_open.cummax() & is_open[::-1].cummax()[::-1]).to_numpy()
    # Each cycle has its name, each time's place in it, each time's turn of it, and how many turns
    # a place must have been closed. Two nights are telling, but two Sundays may be chance.
    cycles = (
        ("hours of the day", times.hour, times.normalize(), 2),
        ("days of the week", times.day_of_week, times.normalize(), 3),
        ("months of the year", times.month, times.year, 3),
    )
    for name, place, turn, fewest_turns in cycles:
        turns = pd.Series(turn).where(is_within).groupby(place).nunique()
        if ((turns >= fewest_turns) & ~is_open.groupby(place).any()).any():
            is_closed = ~is_open.groupby(place).transform("any").to_numpy()[tick_of_row]
            has_empty_rows = (faults[is_closed] == EMPTY).any()
            return f"Some {name} never have {'values' if has_empty_rows else 'rows'}"
    return None


def gap_message(table: Table, starts: Integers, length: int, touched: Touched) -> str:
    """Name the first gap in these windows, and the ways past it."""
    assert table.faults is not None
    if table.stray and touched != "latest":
        return table.stray
    gaps = _gaps_in(table, starts, length)
    repeats = gaps & (table.faults == DUPLICATE)
    if repeats.any():
        return f"{_describe(table, repeats)}. {_advice_on_repeats(table)}"

    message = _describe(table, gaps)
    if table.sentinel and (table.faults[gaps] == EMPTY).any():
        message += f". {table.sentinel}"
    if touched == "all":
        message = f"every window touches a gap: {message}"
    if closed := closed_times(table):
        first = "" if closed.endswith("rows") else "write 0 there, or remove those rows; then "
        advice = f"{first}{_as_steps()}"
        return f"{message}. {closed}, so they seem to be closed times and not gaps: {advice}"
    remedies = _remedies(table, gaps, starts, length, touched)
    advice = "; ".join(remedies) or "no earlier value exists to fill it from"
    return f"{message}. {advice[0].upper()}{advice[1:]}"


def _describe(table: Table, cells: Booleans) -> str:
    """Say what is wrong with the first of these cells, and count the others."""
    assert table.faults is not None
    row, column = divmod(int(cells.argmax()), len(table.columns))
    role = "channel" if column < len(table.channels) else "known column"
    message = (
        f"{role} {table.columns[column]!r}{table.in_entities(table.entity_of_row[[row]])} "
        f"{_PHRASES[int(table.faults[row, column])]} at {table.axis.describe(table.ticks[row])}"
    )
    if (count := np.count_nonzero(cells)) > 1:
        affected = np.array(table.columns)[cells.any(0)]
        message += f" ({count:,} such cells, in {listing(affected)})"
    return message


def _as_steps() -> str:
    return f"{option('ignore_time', True)} takes the rows as consecutive steps"


def _advice_on_repeats(table: Table) -> str:
    if match_key(table.time_column or "") == "year":
        return (
            "If another column holds a finer part of the year, name it month, quarter, week or "
            f"day of year; or leave it out with {option('exclude')}, and then {_as_steps()}. If "
            f"the rows are a panel's, name its id with {option('id_column')}"
        )
    ids = [] if table.entities is None else list(table.entities.keys)
    if advice := absent_ids(table.context.schema, ids):
        return advice
    if table.axis.zone is not None and table.axis.unit == "time" and _counts_to_24(table):
        return (
            "The hours seem to run from 1 to 24; if hour 1 starts at 00:00, pass "
            f"{option('hour_ending', True)}"
        )
    as_panel = f"name a panel's id with {option('id_column')}, " if table.ids is None else ""
    return (
        f"Keep one with {option('duplicates')}, which takes first, last or mean. If the rows are "
        f"not really repeats, {as_panel}name a long table's columns with {option('series_column')} "
        f"and {option('value_column')}, gather events with {option('resample', _sums(table))}, or "
        f"pass {option('timezone')} where clocks went back"
    )


def _sums(table: Table) -> str:
    """Return the rule that sums rows at the table's own step, or else by the day."""
    if table.axis.unit in ("day", "month") or table.axis.frequency == "h":
        return f"{table.axis.frequency}:sum"
    return "D:sum"


def _counts_to_24(table: Table) -> bool:
    """Tell whether the times have an hour 24 that was read as the next day's hour 0."""
    reading = table.context.to_remember()
    if table.time_source is None or table.typed or (reading and reading.hour_ending):
        return False
    return bool(table.time_source.text.str.contains("[ T]24:00").any())


def _remedies(
    table: Table, gaps: Booleans, starts: Integers, length: int, touched: Touched
) -> list[str]:
    """List the options that get past these gaps, with the likeliest first."""
    assert table.faults is not None
    options = table.options
    is_absent_row = np.asarray((table.faults == ABSENT).all(1))
    lacks_rows = (table.faults[gaps] == ABSENT).any() and table.axis.unit != "row"
    skip = f"{option('skip_invalid', True)} leaves out the windows that touch a gap"
    padding = 0 if table.padding is None else table.padding.sum()
    is_sparse = np.count_nonzero(is_absent_row) > _MOSTLY_ABSENT * (len(table.cells) - padding)
    zeros = f"{option('fill_zero', True)} counts absent rows as 0"
    sums = option("resample", _sums(table))
    remedies = []
    if lacks_rows and _lists_sales(table):
        remedies.append(f"the values are counts that are never 0: {zeros}, as {sums} does")
    elif lacks_rows:
        remedies.append(f"if no row means none, {zeros}")

    if is_sparse:
        if not _lists_sales(table):
            remedies.insert(0, f"most of the grid has no rows: a rule such as {sums} gathers them")
        if table.raw_windows:
            remedies.append(_advice_on_filling(table))
        remedies.append(_as_steps())
        return [*remedies, skip] if touched == "some" else remedies

    # Carrying forward needs an earlier value in the same entity.
    is_unfillable = np.asarray((gaps & ~table.has_begun()).any(1))
    if table.raw_windows and options.skip_invalid and (table.faults[gaps] == EMPTY).all():
        remedies.append(f"without {option('skip_invalid', True)}, the model takes empty cells")
    elif table.raw_windows or not touching(is_unfillable, starts, length).all():
        remedies.append(_advice_on_filling(table))
    if touched == "some":
        remedies.append(skip)
    gaps_in_channel = gaps[:, : len(table.channels)].sum(0)
    if touched != "latest" and gaps_in_channel.max() > gaps_in_channel.min():
        emptiest = option("exclude", table.channels[int(gaps_in_channel.argmax())])
        remedies.append(f"when training, {emptiest} leaves out the emptiest channel")
    if touched != "some" and (is_absent_row & gaps.any(1)).any():
        remedies.append(f"if these times never have rows, {_as_steps()}")
    return remedies


def advice_on_skipping(table: Table) -> str:
    """Say how to forecast a panel's other entities, when some of them are refused."""
    advice = f"To forecast the other entities, pass {option('skip_invalid', True)}"
    if table.faults is None:
        return advice
    # By itself, that option also skips the entities whose gaps have passed so far.
    takes_empty_cells = table.raw_windows and (table.faults == EMPTY).any()
    if table.options.fill or takes_empty_cells:
        advice += f", with {option('fill', True)} to keep those that have a gap"
    return advice


def _advice_on_filling(table: Table) -> str:
    how = "forecasts without it" if table.raw_windows else "carries the last one forward"
    return f"if the value is unknown, {option('fill', True)} {how}"


def _lists_sales(table: Table) -> bool:
    """Tell whether the values count from 1, as where a day without a sale has no row."""
    if table.options.resample or table.axis.frequency is None:
        return False
    readings = table.measured[:, : len(table.channels)]
    if table.is_padding is not None:
        readings = readings[~table.is_padding]
    readings = readings[~np.isnan(readings)]
    return bool(len(readings) and readings.min() == 1 and (readings % 1 == 0).all())
