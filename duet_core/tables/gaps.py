"""What to tell the user about the gaps that windows touch."""

import numpy as np

from duet_core.data.arrays import Booleans, Integers
from duet_core.data.windows import Windows, touching
from duet_core.errors import listing
from duet_core.tables.faults import ABSENT, DUPLICATE, PHRASES
from duet_core.tables.table import Table


def _gaps(table: Table, starts: Integers, length: int) -> Booleans:
    """The unfilled cells that these windows touch."""
    used = Windows(table.values, starts, length, 0).rows_used()
    return np.asarray(np.isnan(table.values) & used[:, None])


def has_repeats(table: Table, starts: Integers, length: int) -> bool:
    return bool((table.faults[_gaps(table, starts, length)] == DUPLICATE).any())


def in_entities(table: Table, entities: Integers) -> str:
    return "" if table.ids is None else f" in {listing(table.ids[entities], 20)}"


def gap_message(table: Table, starts: Integers, length: int, all_broken: bool | None) -> str:
    """Name the first gap in these windows. `all_broken` is None for a forecast's own window."""
    gaps = _gaps(table, starts, length)
    repeated = gaps & (table.faults == DUPLICATE)
    shown = repeated if repeated.any() else gaps
    row, channel = divmod(int(shown.argmax()), len(table.channels))
    entity = table.entity_of_row[row : row + 1]
    message = (
        f"channel {table.channels[channel]!r}{in_entities(table, entity)} "
        f"{PHRASES[int(table.faults[row, channel])]} at {table.axis.describe(table.ticks[row])}"
    )
    affected = [table.channels[index] for index in np.flatnonzero(shown.any(0))]
    if shown.sum() > 1:
        message += f" ({shown.sum():,} such cells, in {listing(affected)})"
    if repeated.any():
        panel = "name a panel's id with --id-column, " if table.ids is None else ""
        return (
            f"{message}. Keep one with --duplicates first, last or mean. If the rows are not "
            f"really repeats, {panel}name a long table's columns with --series-column and "
            "--value-column, or pass --timezone where clocks went back"
        )
    # Offer only what would help: filling needs an earlier value in the same entity.
    known = np.where(np.isnan(table.values), -1, np.arange(len(gaps))[:, None])
    hopeless = gaps & (np.maximum.accumulate(known) < table.bounds[table.entity_of_row, None])
    advice = []
    if not touching(np.asarray(hopeless.any(1)), starts, length).all():
        advice.append("--fill carries the last value forward")
    if all_broken is False:
        advice.append("--skip-invalid leaves out the windows that touch a gap")
    if all_broken is not None and (gaps.sum(0) > gaps.sum(0).min()).any():
        worst = table.channels[int(gaps.sum(0).argmax())]
        advice.append(f"when training, --exclude {worst!r} leaves out the emptiest channel")
    if table.faults[row, channel] == ABSENT and all_broken is not False:
        advice.append("if these times never have rows, --ignore-time takes rows as they come")
    if all_broken:
        message = f"every window touches a gap: {message}"
    return f"{message}. {'; '.join(advice) or 'No earlier value exists to fill it from'}"
