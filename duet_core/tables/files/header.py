"""Finding which of a text file's first lines holds the names, and where its data begins.

From the top, a file has any titles, then the names, then any descriptions, and then the data. A
description is a row of units or notes. The names and their descriptions are called the block.
"""

import re
import statistics
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise, takewhile

from duet_core.data.names import match_key
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import option
from duet_core.table_options import TableOptions
from duet_core.tables.files.lines import (
    LONGEST_PREAMBLE,
    TextRow,
    is_digits,
    is_value,
    is_value_or_date,
)
from duet_core.tables.values.date_text import looks_like_date
from duet_core.tables.values.number_text import is_missing
from duet_core.tables.values.time_names import TIME_NAMES, hints_at_time

# This is text that can be neither a date nor a mark for a missing one.
_WORDS = re.compile(r"(?i)(?!null$|none$)[^\d]{4,}")

# Statistics offices give "1000" as the unit of a column that counts thousands.
_SCALE = re.compile(r"1(?:[ ,.']?000)*")

# In a table without dates, further rows of words are more likely data with an unknown mark for
# missing values.
_MOST_DESCRIPTIONS_WITHOUT_DATES = 4

# So many columns, and so many of the sample's last rows, show what the data is like.
_COLUMNS_COMPARED = 50
_ROWS_COMPARED = 10


@dataclass(frozen=True)
class Header:
    """The column names, and where in the file they stand."""

    names: list[str]
    line: int
    last_line: int  # The data starts below this line.


def find_header(rows: list[TextRow], header_row: int | None, options: TableOptions) -> Header:
    """Find the names among a file's first rows. With a `header_row`, they are the first row.

    Raises `DataError` if the table has no names.
    """
    start = 0 if header_row else _start_of_block(rows)
    block = [rows[start], *_descriptions(rows[start], rows[start + 1 :], options)]
    body = rows[start + len(block) :]
    names_row = block[0] if header_row else _names_in_block(block)
    names = list(names_row.cells)
    last_line = block[-1].last_line
    if len(block) > 1:
        log.info(
            "took the names from line %d, and the data from line %d on; %s names another",
            names_row.line,
            last_line + 1,
            option("header_row"),
        )
        names[0] = _first_name(names_row, block[-1], body, options)
    if _has_row_names(names, body):
        names.insert(0, "")
    return Header(names, names_row.line, last_line)


def _start_of_block(rows: list[TextRow]) -> int:
    """Return the first row that is as wide as the table. Titles are narrower, or mostly empty."""
    usual_width = statistics.mode(row.filled for row in rows[len(rows) // 2 :])
    first = _after_preamble(rows)
    wide = [index for index in range(first, len(rows)) if _width(rows, index) >= usual_width]
    wide = wide or [first]
    start = wide[0]
    for below in wide[1:LONGEST_PREAMBLE]:
        # A caption such as "Exported,2024-01-31" is as wide as a table of two columns, and any
        # title is as wide as a table of one. Only a row of words below them can be the names.
        may_be_title = rows[start].values > 0 or usual_width == 1
        is_words = not rows[below].values and not is_missing(rows[below].cells[-1])
        if not (may_be_title and is_words):
            break
        start = below
    if not _is_data(rows[start], rows[start + 1 :]):
        return start

    # Statistics offices leave all the columns of the time unnamed, such as a year and a month.
    for index in range(first, start):
        row = rows[index]
        unnamed = len(list(takewhile(lambda cell: not cell, row.cells)))
        if unnamed and not row.values and unnamed + row.filled >= usual_width:
            return index
    line = rows[start].line
    raise DataError(
        f"line {line} holds values, not column names. Add a line above it that names every "
        f"column or, if these are the names, pass {option('header_row', line)}"
    )


def _width(rows: list[TextRow], index: int) -> int:
    """Count a row's filled cells, and also a saved index, whose name is empty or not there."""
    row = rows[index]
    if row.cells[0] == "" or _has_row_names(row.cells, rows[index + 1 :]):
        return row.filled + 1
    return row.filled


def _is_data(row: TextRow, below: list[TextRow]) -> bool:
    """Tell whether the row that should hold the names is a row of data."""
    names = [cell for cell in row.cells if cell]
    is_numbered = names == [str(number) for number in range(len(names))]
    if is_numbered or _stands_over_labels(row, below):
        # pandas names the columns 0, 1 and so on, and times that run across are numbers too.
        return False
    if row.values == len(names):
        return True
    if len(below) < 2 or _names_a_time(row):
        return False
    has_time = is_value(row.cells[0]) or any(map(looks_like_date, row.cells))
    return has_time and all(_is_alike(row, other) for other in below[:2])


def _is_alike(row: TextRow, other: TextRow) -> bool:
    """Tell whether two rows have their dates and numbers in the same columns, apart from gaps."""
    pairs = zip(row.cells[:_COLUMNS_COMPARED], other.cells, strict=False)
    return all(
        is_value(ours) == is_value(theirs) and looks_like_date(ours) == looks_like_date(theirs)
        for ours, theirs in pairs
        if not is_missing(ours) and not is_missing(theirs)
    )


def _stands_over_labels(row: TextRow, below: list[TextRow]) -> bool:
    """Tell whether an empty corner stands over a column of labels."""
    first_cells = [other.cells[0] for other in below]
    are_labels = all(cell and not is_value_or_date(cell) for cell in first_cells)
    return row.cells[0] == "" and bool(below) and are_labels


def _after_preamble(rows: list[TextRow]) -> int:
    """Return the first row past any # comments, and past any small table above a blank line."""
    start = 0
    for index, (above, row) in enumerate(pairwise(rows[:LONGEST_PREAMBLE]), start=1):
        could_be_names = not row.values and not any(map(is_missing, row.cells[1:]))
        follows_comments = index == start + 1 and above.is_comment and not _names_a_time(above)
        if follows_comments and (could_be_names or row.is_comment):
            start = index
        follows_blank_line = row.line > above.last_line + 1
        spans_the_data = row.filled > 1 and len(row.cells) == len(rows[-1].cells)
        has_most_rows_below = index < len(rows) / 2
        is_new_table = follows_blank_line and could_be_names and row.cells != rows[start].cells
        if is_new_table and spans_the_data and has_most_rows_below:
            if any(skipped.values for skipped in rows[start:index]):
                log.info("left out the lines above line %d, which holds the names", row.line)
            start = index
    return start


def _time_column(row: TextRow) -> int | None:
    """Return the first column to which this row gives a time's name."""
    keys = (match_key(cell.lstrip("#")) for cell in row.cells)
    return next((column for column, key in enumerate(keys) if key in TIME_NAMES), None)


def _names_a_time(row: TextRow) -> bool:
    return row.filled > 1 and _time_column(row) is not None


def _descriptions(names: TextRow, below: list[TextRow], options: TableOptions) -> list[TextRow]:
    """Return the rows under the names that describe the columns, such as a row of units."""
    if not below:
        return []
    data = below[-_ROWS_COMPARED:]
    counts = Counter(
        column
        for row in data
        for column, cell in enumerate(row.cells[:_COLUMNS_COMPARED])
        if is_value_or_date(cell)
    )
    value_columns = sorted(column for column, count in counts.items() if count > len(data) / 2)
    date_columns = (column for column, cell in enumerate(data[-1].cells) if looks_like_date(cell))
    time_column = next(date_columns, None)
    most_rows = _MOST_DESCRIPTIONS_WITHOUT_DATES if time_column is None else LONGEST_PREAMBLE
    if time_column is None and _time_column(names) in value_columns:
        time_column = _time_column(names)

    starts_with_label = all(row.cells[0] and not is_value_or_date(row.cells[0]) for row in data)

    def is_description(row: TextRow) -> bool:
        if time_column is not None and _lacks_a_time(row, time_column):
            return True
        if starts_with_label and _lacks_id_and_time(row, time_column):
            return True
        cells = [row.cells[column] for column in value_columns if column < len(row.cells)]
        has_words = any(
            not (is_missing(cell) or cell in options.missing_texts or is_value(cell))
            for cell in cells
        )
        return has_words and not is_value_or_date(cells[0]) and not any(map(is_digits, cells))

    return list(takewhile(is_description, below[:most_rows]))


def _lacks_a_time(row: TextRow, time_column: int) -> bool:
    """Tell whether a row has words in place of its time, or neither a time nor a reading."""
    cell = row.cell(time_column)
    if is_value_or_date(cell):
        return False
    if _WORDS.fullmatch(cell):
        return True
    return all(_SCALE.fullmatch(cell) for cell in row.cells if is_value_or_date(cell))


def _lacks_id_and_time(row: TextRow, time_column: int | None) -> bool:
    """Tell whether a panel's row has no id and no time. Without times, it must hold no value."""
    if row.cells[0]:
        return False
    return row.values == 0 if time_column is None else row.cell(time_column) == ""


def _names_in_block(block: list[TextRow]) -> TextRow:
    """Return the first full row that names a time. A logger writes its station above that."""
    candidates = (row for row in block if row.filled >= block[-1].filled and _names_a_time(row))
    return next(candidates, block[0])


def _first_name(names: TextRow, last: TextRow, body: list[TextRow], options: TableOptions) -> str:
    """Name the first column of a block of several rows.

    pandas writes the name of a saved index alone on the block's last row. A statistics office may
    end the block with the label of an empty note instead, which names nothing.
    """
    label = last.cells[0]
    if last.filled > 1 or not label or _names_a_time(names):
        return names.cells[0]
    key = match_key(label)
    holds_times = bool(body) and looks_like_date(body[-1].cells[0])
    holds_years = bool(body) and re.fullmatch(r"(19|20)\d\d", body[-1].cells[0]) is not None
    is_asked_for = key == match_key(options.time_column or "")
    if (holds_times or holds_years) and not hints_at_time(key) and not is_asked_for:
        return ""
    return label


def _has_row_names(names: list[str], body: list[TextRow]) -> bool:
    """Tell whether each row starts with a name that the header has no cell for, as R writes."""
    if len(body) < 2 or any(len(row.cells) != len(names) + 1 or not row.cells[-1] for row in body):
        return False
    labels = [row.cells[0] for row in body]
    first_number = 1 if labels[0] == "1" else 0
    if labels == [str(first_number + index) for index in range(len(body))]:
        return True
    are_names = all(row.starts_with_quote for row in body) or all(map(looks_like_date, labels))
    return are_names and len(set(labels)) == len(labels)
