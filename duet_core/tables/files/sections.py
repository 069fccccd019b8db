"""Finding where a table ends, in a text file that holds further tables or a footer."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from duet_core.data.names import match_key
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import listing, option
from duet_core.tables.context import ReadContext
from duet_core.tables.files.lines import (
    SAMPLE_ROWS,
    TextRow,
    is_value_or_date,
    offset_of_line,
    rows_from,
)
from duet_core.tables.values.date_text import looks_like_date

# A table can end above a blank line, a # title or a ruled line. A digit after the blank line is
# more data, which is tested here because some files have a blank line under every row.
_SEPARATOR = re.compile(r'\n(?=[\W_])(?:[ \t,;|]*\n(?!\d)|"?#|"?_{5})')

# A table with fewer rows of times above another one only describes it, as a site's coordinates do.
_FEWEST_ROWS_OF_A_SERIES = 5

# A message names so many tables at most.
_MOST_TABLES_NAMED = 6


@dataclass(frozen=True)
class _Boundary:
    """The end of a table, and what follows it."""

    offset: int  # This is the position of the first character past the table.
    first_line: int  # This is the first line below that is not blank.
    names: TextRow | None  # These are the next table's names, or None if only notes follow.


@dataclass(frozen=True)
class Section:
    """The part of a file that holds the table to read."""

    text: str  # This starts where the file does, so that lines keep their numbers.
    header_row: int | None  # This is the line of the names, if it is settled.


def choose_section(text: str, delimiter: str, context: ReadContext) -> Section:
    """Cut off whatever follows the table that is to be read.

    Of several tables, that is the one at the `header_row` option, or else the only one that has
    the model's channels. Raises `DataError` if neither settles it.
    """
    header_row = context.options.header_row
    boundaries = _find_boundaries(text, delimiter, header_row)
    if not boundaries:
        return Section(text, header_row)
    if header_row is None and boundaries[0].names is not None:
        first_names = _names_above_data(_rows_above_data(text, 0, 1, delimiter))
        tables = [first_names, *(boundary.names for boundary in boundaries)]
        chosen = _choose_table([names for names in tables if names], boundaries[0], context)
        log.info("read the table under the names on line %d, and left out the others", chosen.line)
        header_row = chosen.line
        boundaries = [boundary for boundary in boundaries if boundary.first_line > chosen.line]
        if not boundaries:
            return Section(text, header_row)
    end = boundaries[0]
    if end.names is None:
        log.info("left out the notes under the table, from line %d on", end.first_line)
    elif context.options.header_row:
        log.info("left out the next table, and all else from line %d on", end.first_line)
    return Section(text[: end.offset], header_row)


def _find_boundaries(text: str, delimiter: str, header_row: int | None) -> list[_Boundary]:
    boundaries: list[_Boundary] = []
    for offset, line in _possible_ends(text, delimiter, header_row or 1):
        boundary = _boundary_at(text, offset, line, delimiter)
        if boundary is None:
            continue
        # Only the first table can be a mere description of the one below it.
        if not boundaries and header_row is None and boundary.names is not None:
            # One more row is looked at, since the last may hold totals.
            above = _rows_above(text, offset, delimiter, _FEWEST_ROWS_OF_A_SERIES + 1)
            ends_a_table = sum(map(_has_time, above)) >= _FEWEST_ROWS_OF_A_SERIES
        else:
            above = _rows_above(text, offset, delimiter, 1)
            ends_a_table = any(map(_is_data, above))
        if ends_a_table and len(above[-1].cells) > 1:
            boundaries.append(boundary)
    return boundaries


def _possible_ends(text: str, delimiter: str, first_line: int) -> Iterator[tuple[int, int]]:
    """Yield the position and the number of each line above which a table might end."""
    start = offset_of_line(text, first_line)
    offsets = {match.start() + 1 for match in _SEPARATOR.finditer(text, start)}
    names = _names_above_data(_rows_above_data(text, start, first_line, delimiter))
    if names and names.cells[0]:
        # With nothing between two tables, the second still tends to have the same first name.
        same_first_name = re.compile(re.escape(f"\n{names.cells[0]}{delimiter}"))
        for match in same_first_name.finditer(text, start):
            title_start = text.rfind("\n", 0, match.start()) + 1
            has_title = delimiter not in text[title_start : match.start()].rstrip(delimiter)
            offsets.add(max(title_start, start) if has_title else match.start() + 1)

    line = first_line
    quotes = 0
    for previous, offset in itertools.pairwise([start, *sorted(offsets)]):
        line += text.count("\n", previous, offset)
        quotes += text.count('"', previous, offset)
        is_inside_a_cell = quotes % 2 == 1
        if not is_inside_a_cell:
            yield offset, line


def _boundary_at(text: str, offset: int, line: int, delimiter: str) -> _Boundary | None:
    """Return the boundary at this line, or None if more rows of the same table follow it."""
    rows = _rows_above_data(text, offset, line, delimiter)
    if not rows or len(rows) == SAMPLE_ROWS:
        return None
    if not _is_data(rows[-1]):
        return _Boundary(offset, rows[0].line, None)
    names = _names_above_data(rows)
    if names is None:
        return None
    if names is rows[0]:
        # Exports that were pasted together repeat their names, with no title. They are one table.
        first_rows = itertools.islice(rows_from(text, 0, 1, delimiter), SAMPLE_ROWS)
        if any(row.cells == names.cells and row.line < line for row in first_rows):
            return None
    return _Boundary(offset, rows[0].line, names)


def _rows_above_data(text: str, offset: int, line: int, delimiter: str) -> list[TextRow]:
    """Return the rows from a line on, up to and including the first one that holds data."""
    rows = []
    for row in itertools.islice(rows_from(text, offset, line, delimiter), SAMPLE_ROWS):
        rows.append(row)
        if _is_data(row) and (row.filled > 1 or len(rows) == 1):
            break
    return rows


def _names_above_data(rows: list[TextRow]) -> TextRow | None:
    """Return the first row that could name the cells of the last one."""
    for row in rows[:-1]:
        # One name may be empty, as that of a saved index is.
        if not row.is_comment and row.filled >= max(rows[-1].filled - 1, 2):
            return row
    return None


def _rows_above(text: str, offset: int, delimiter: str, count: int) -> list[TextRow]:
    start = offset - 1
    for _ in range(count):
        start = text.rfind("\n", 0, max(start, 0))
    return list(rows_from(text[start + 1 : offset], 0, 1, delimiter))


def _is_data(row: TextRow) -> bool:
    if row.cells[0] == "#" or row.cells[0].startswith("# "):
        return False
    return row.values > 0 or (row.filled > 1 and any(map(looks_like_date, row.cells)))


def _has_time(row: TextRow) -> bool:
    """Tell whether a row holds a date, or starts with a number that may count steps."""
    return is_value_or_date(row.cells[0]) or any(map(looks_like_date, row.cells))


def _choose_table(tables: list[TextRow], first_end: _Boundary, context: ReadContext) -> TextRow:
    schema = context.schema
    wanted = schema.channels if schema and schema.named else context.options.columns
    if wanted:
        keys = set(map(match_key, wanted))
        fitting = [names for names in tables if keys <= set(map(match_key, names.cells))]
        if len(fitting) == 1:
            return fitting[0]
    choices = "; ".join(
        f"{option('header_row', names.line)} reads {listing(filter(None, names.cells), 3)}"
        for names in tables[:_MOST_TABLES_NAMED]
    )
    raise DataError(
        f"another table starts on line {first_end.first_line}. Choose one by the line of its "
        f"names: {choices}. If they are parts of one table, remove the lines between them"
    )
