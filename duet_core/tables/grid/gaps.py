"""What to tell the user about the gaps that windows touch. Only safe remedies are named."""

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans, Integers
from duet_core.data.names import match_key
from duet_core.data.windows import Windows, touching
from duet_core.messages import listing
from duet_core.tables.columns.rows import absent_ids
from duet_core.tables.grid.table import ABSENT, DUPLICATE, EMPTY, INFINITE, Table
from duet_core.tables.values.zones import local_times

_PHRASES = {
    EMPTY: "is empty",
    INFINITE: "is infinite or beyond float32",
    ABSENT: "has no row",
    DUPLICATE: "is given more than once",
}
_SKIP = "--skip-invalid leaves out the windows that touch a gap"
_AS_STEPS = "--ignore-time takes the rows as consecutive steps"
_MOSTLY = 0.5  # of the grid: with more absent, filling would make up the table


def _gaps(table: Table, starts: Integers, length: int) -> Booleans:
    """The unfilled cells that these windows touch."""
    used = Windows(table.cells, starts, length, 0).rows_used()
    return np.asarray(np.isnan(table.cells) & used[:, None])


def has_repeats(table: Table, starts: Integers, length: int) -> bool:
    """Tell whether these windows touch a time that is given more than once."""
    assert table.faults is not None
    return bool((table.faults[_gaps(table, starts, length)] == DUPLICATE).any())


def closed_times(table: Table) -> str | None:
    """Say which part of each day, week or year never has values, if there is one."""
    if table.faults is None or table.axis.frequency is None:
        return None
    faults = table.faults[:, : len(table.channels)]
    absent = ((faults == ABSENT) | (faults == EMPTY)).all(1)
    if not absent.any():
        return None
    ticks, tick_of_row = np.unique(table.ticks, return_inverse=True)
    has_row = pd.Series(np.bincount(tick_of_row, ~absent) > 0)
    times = pd.DatetimeIndex(local_times(pd.DatetimeIndex(table.axis.times(ticks))))
    # A long silence at either end repeats no pattern.
    between = (has_row.cummax() & has_row[::-1].cummax()[::-1]).to_numpy()
    days, years = times.normalize(), times.year
    cycles = (
        ("hours of the day", times.hour, days, 2),
        ("days of the week", times.day_of_week, days, 3),
        ("months of the year", times.month, years, 3),
    )
    for name, position, turn, often in cycles:
        turns = pd.Series(turn).where(between).groupby(position).nunique()
        if ((turns >= often) & ~has_row.groupby(position).any()).any():
            closed = ~has_row.groupby(position).transform("any").to_numpy()[tick_of_row]
            are_empty = (faults[closed] == EMPTY).any()
            return f"Some {name} never have {'values' if are_empty else 'rows'}"
    return None


def gap_message(table: Table, starts: Integers, length: int, all_broken: bool | None) -> str:
    """Name the first gap in these windows. `all_broken` is None for a forecast's own window."""
    assert table.faults is not None
    if table.stray and all_broken is not None:
        return table.stray
    gaps = _gaps(table, starts, length)
    repeated = gaps & (table.faults == DUPLICATE)
    shown = repeated if repeated.any() else gaps
    row, column = divmod(int(shown.argmax()), len(table.columns))
    what = "channel" if column < len(table.channels) else "known column"
    message = (
        f"{what} {table.columns[column]!r}{table.in_entities(table.entity_of_row[[row]])} "
        f"{_PHRASES[int(table.faults[row, column])]} at {table.axis.describe(table.ticks[row])}"
    )
    if shown.sum() > 1:
        affected = np.array(table.columns)[shown.any(0)]
        message += f" ({shown.sum():,} such cells, in {listing(affected)})"
    if repeated.any():
        return f"{message}. {_advice_on_repeats(table)}"
    if table.sentinel:
        message += f". {table.sentinel}"
    if all_broken:
        message = f"every window touches a gap: {message}"
    if closed := closed_times(table):
        first = "" if closed.endswith("rows") else "write 0 there, or remove those rows; then "
        return (
            f"{message}. {closed}, so they seem to be closed times and not gaps: {first}{_AS_STEPS}"
        )
    advice = _advice_on_gaps(table, gaps, starts, length, all_broken)
    return f"{message}. {'; '.join(advice) or 'No earlier value exists to fill it from'}"


def _advice_on_repeats(table: Table) -> str:
    if match_key(table.time_column or "") == "year":
        return (
            "If another column holds a finer part of the year, name it month, quarter, week or "
            f"day of year; or leave it out with --exclude, and then {_AS_STEPS}. If the rows are "
            "a panel's, name its id with --id-column"
        )
    ids = [] if table.entities is None else list(table.entities.keys)
    if advice := absent_ids(table.context.schema, ids):
        return advice
    if table.axis.zone is not None and table.axis.unit == "time" and _counts_to_24(table):
        return "The hours seem to run from 1 to 24; if hour 1 starts at 00:00, pass --hour-ending"
    panel = "name a panel's id with --id-column, " if table.ids is None else ""
    return (
        "Keep one with --duplicates first, last or mean. If the rows are not really repeats, "
        f"{panel}name a long table's columns with --series-column and --value-column, gather "
        "events with --resample STEP:sum, or pass --timezone where clocks went back"
    )


def _counts_to_24(table: Table) -> bool:
    source, saved = table.time_source, table.context.to_remember()
    if source is None or table.typed or (saved and saved.hour_ending):
        return False
    return bool(source.text.str.contains("[ T]24:00").any())


def _advice_on_gaps(
    table: Table, gaps: Booleans, starts: Integers, length: int, all_broken: bool | None
) -> list[str]:
    assert table.faults is not None
    absent = (table.faults == ABSENT).all(1)
    if absent.mean() > _MOSTLY:
        sparse = "Most of the grid has no rows: --resample gathers them, as in --resample D:sum"
        return [sparse, _AS_STEPS, *[_SKIP] * (all_broken is False)]
    # Filling needs an earlier value in the same entity.
    row_if_valued = np.where(np.isnan(table.cells), -1, np.arange(len(gaps))[:, None])
    last_value = np.maximum.accumulate(row_if_valued)
    hopeless = gaps & (last_value < table.offsets[table.entity_of_row, None])
    advice = []
    if not touching(np.asarray(hopeless.any(1)), starts, length).all():
        advice.append("--fill carries the last value forward")
    if all_broken is False:
        advice.append(_SKIP)
    per_channel = gaps[:, : len(table.channels)].sum(0)
    if all_broken is not None and per_channel.max() > per_channel.min():
        worst = table.channels[int(per_channel.argmax())]
        advice.append(f"when training, --exclude {worst!r} leaves out the emptiest channel")
    if all_broken is not False and (absent & gaps.any(1)).any():
        advice.append(f"if these times never have rows, {_AS_STEPS}")
    return advice
