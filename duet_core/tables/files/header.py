"""Which of a text file's first lines holds the names, and where its data begins."""

import re
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from duet_core.data.names import match_key
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.table_options import TableOptions
from duet_core.tables.values.dates import TIME_NAMES, looks_like_date
from duet_core.tables.values.numbers import is_missing, looks_like_number

_NUMERIC = re.compile(r"[-+\u2212]?[.,]?\d[\d\s.,:/'+\-eETZ]*")  # a number or a numeric date
_WORDS = re.compile(r"(?i)(?!null$|none$)[^\d]{4,}")
_MOST_UNITS = 4  # rows under the names, where no date tells a note from a row of marks
_LONGEST_PREAMBLE = 30  # rows, above the names or below them


class TextRow(NamedTuple):
    """One of a text file's first rows, split into cells."""

    line: int
    last_line: int  # a quoted cell can hold a line break
    cells: list[str]
    quoted: bool  # whether it starts with a quote

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def values(self) -> int:
        """The number of cells that hold a number or a numeric date."""
        return sum(map(_is_value, self.cells))


class Header(NamedTuple):
    """The column names, and where in the file they stand."""

    names: list[str]
    line: int
    last_line: int  # the data starts below it


def _is_value(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(cell)) or looks_like_number(cell)


def find_header(rows: list[TextRow], options: TableOptions) -> Header:
    """Find the names among a file's first rows, past any titles and above any units."""
    start = 0 if options.header_row else _first_names(rows)
    block = [rows[start], *_descriptions(rows[start + 1 :], options)]
    body = rows[start + len(block) :]
    chosen = block[0] if options.header_row else _names_among(block)
    names = list(chosen.cells)
    if len(block) > 1:
        log.info(
            "took the names from line %d, and the data from line %d on; --header-row names another",
            *(chosen.line, block[-1].last_line + 1),
        )
        if block[-1].filled == 1 and block[-1].cells[0] and not _names_a_time(chosen):
            names[0] = block[-1].cells[0]  # the name of a saved index, on its own
    if _has_row_names(names, body):
        names.insert(0, "")
    return Header(names, chosen.line, block[-1].last_line)


def _first_names(rows: list[TextRow]) -> int:
    """Where the names start. Titles are narrower than the table, or mostly empty."""
    typical = Counter(row.filled for row in rows[len(rows) // 2 :]).most_common(1)[0][0]

    def is_wide(index: int) -> bool:
        # A saved index has no name: its cell in the header is empty, or not even there.
        cells = rows[index].cells
        unnamed = cells[0] == "" or _has_row_names(cells, rows[index + 1 :])
        return rows[index].filled + unnamed >= typical

    wide = [index for index in range(_after_preamble(rows), len(rows)) if is_wide(index)]
    chosen = wide[0]
    for below in wide[1:_LONGEST_PREAMBLE]:
        # A caption ("Exported,2024-01-31"), or any title over a single column, is as wide as
        # the table. Only words below it can be the names.
        is_words = not rows[below].values and not is_missing(rows[below].cells[-1])
        if not is_words or not (rows[chosen].values or typical == 1):
            break
        chosen = below

    names = [name for name in rows[chosen].cells if name]
    numbered = names == [str(number) for number in range(len(names))]
    kinds = [[_is_value(cell) for cell in row.cells[:50]] for row in rows[chosen : chosen + 3]]
    like_data = kinds[0][0] and kinds[1:] == [kinds[0]] * 2 and not _names_a_time(rows[chosen])
    is_data = like_data or rows[chosen].values == len(names)
    if is_data and not numbered and not _words_below(rows, chosen):
        line = rows[chosen].line
        raise DataError(
            f"line {line} holds values, not column names. Add a line above it that names every "
            f"column or, if these are the names, pass --header-row {line}"
        )
    return chosen


def _words_below(rows: list[TextRow], index: int) -> bool:
    """Whether an empty corner stands over labels, as where the times run across."""
    below = [row.cells[0] for row in rows[index + 1 :]]
    is_label = (cell and not _is_value(cell) and not looks_like_date(cell) for cell in below)
    return rows[index].cells[0] == "" and bool(below) and all(is_label)


def _after_preamble(rows: list[TextRow]) -> int:
    """The first row past any # comments, and past any small table that a blank line ends."""
    start = 0
    for index, (above, row) in enumerate(pairwise(rows[:_LONGEST_PREAMBLE]), 1):
        is_names = not row.values and not any(is_missing(cell) for cell in row.cells[1:])
        is_comment = above.cells[0].startswith("#") and not _names_a_time(above)
        after_comment = is_comment and index == start + 1
        if after_comment and (is_names or row.cells[0].startswith("#")):
            start = index
        is_new_table = row.line > above.last_line + 1 and row.cells != rows[start].cells
        spans_the_data = row.filled > 1 and len(row.cells) == len(rows[-1].cells)
        if is_new_table and is_names and spans_the_data and 2 * index < len(rows):
            if any(one.values for one in rows[start:index]):
                log.info("left out the lines above line %d, which holds the names", row.line)
            start = index
    return start


def _names_a_time(row: TextRow) -> bool:
    return row.filled > 1 and any(match_key(cell.lstrip("#")) in TIME_NAMES for cell in row.cells)


def _descriptions(below: list[TextRow], options: TableOptions) -> list[TextRow]:
    """The rows under the names that hold words where the data holds values: units and the like."""
    last = below[-10:]
    counts = Counter(
        column
        for row in last
        for column, cell in enumerate(row.cells[:50])
        if _is_value(cell) or looks_like_date(cell)
    )
    of_values = sorted(column for column, count in counts.items() if 2 * count > len(last))
    of_dates = [
        at for row in last[-1:] for at, cell in enumerate(row.cells) if looks_like_date(cell)
    ]
    found: list[TextRow] = []
    for row in below[:_LONGEST_PREAMBLE]:
        cells = [row.cells[column] for column in of_values if column < len(row.cells)]
        words = [
            c for c in cells if not (is_missing(c) or c in options.missing_texts or _is_value(c))
        ]
        is_data = not words or _is_value(cells[0]) or looks_like_date(cells[0])
        # A note may hold a number, if it has words where the data has its date.
        is_note = any(_WORDS.fullmatch(row.cells[at]) for at in of_dates[:1] if at < len(row.cells))
        if not is_note and (is_data or any(_NUMERIC.fullmatch(cell) for cell in cells)):
            break
        found.append(row)
    return found if of_dates else found[:_MOST_UNITS]


def _names_among(block: list[TextRow]) -> TextRow:
    """The first full row that names a time; a logger writes its station's line above that."""
    full = (row for row in block if row.filled >= block[-1].filled and _names_a_time(row))
    return next(full, block[0])


def _has_row_names(names: list[str], body: list[TextRow]) -> bool:
    """Whether each row starts with a name that the header has no cell for, as R writes them."""
    if len(body) < 2 or any(len(row.cells) != len(names) + 1 or not row.cells[-1] for row in body):
        return False
    labels = [row.cells[0] for row in body]
    first = int(labels[0] == "1")
    counts_rows = labels == [str(first + number) for number in range(len(body))]
    are_names = all(row.quoted for row in body) or all(map(looks_like_date, labels))
    return counts_rows or (are_names and len(set(labels)) == len(labels))
