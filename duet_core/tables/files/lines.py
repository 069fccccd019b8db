"""Looking at a few lines of a text file, to learn its shape before all of it is parsed."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from duet_core.errors import DataError
from duet_core.tables.values.date_text import looks_like_date
from duet_core.tables.values.number_text import looks_like_number

# So many rows reach well past any titles and notes, and into the data.
SAMPLE_ROWS = 100

# So many characters are enough to show a file's delimiter.
SAMPLE_CHARACTERS = 2**16

# A row of titles, names or units is at most this far from the top of its table.
LONGEST_PREAMBLE = 30

# An open quote would otherwise make one cell of the whole file.
_MOST_SAMPLE_LINES = 10_000

# This is a number, or a date or a time of day in digits.
_DIGITS_AND_MARKS = re.compile(r"[-+\u2212]?[.,]?\d[\d\s.,:/'+\-eETZ]*")


def is_digits(cell: str) -> bool:
    """Tell whether a cell holds only the digits and marks of a number, a date or a time."""
    return bool(_DIGITS_AND_MARKS.fullmatch(cell))


def is_value(cell: str) -> bool:
    """Tell whether a cell holds a number, however it is decorated, or a date in digits."""
    return is_digits(cell) or looks_like_number(cell)


def is_value_or_date(cell: str) -> bool:
    """Tell whether a cell holds a number, or a date in any spelling."""
    return is_value(cell) or looks_like_date(cell)


@dataclass(frozen=True)
class TextRow:
    """One row of a text file, split into stripped cells."""

    line: int
    last_line: int  # This differs from `line` where a quoted cell holds a line break.
    cells: list[str]
    starts_with_quote: bool

    @cached_property
    def filled(self) -> int:
        """The number of cells that are not empty."""
        return len(self.cells) - self.cells.count("")

    @cached_property
    def values(self) -> int:
        """The number of cells that hold a number or a date in digits."""
        return sum(map(is_value, self.cells))

    @property
    def is_comment(self) -> bool:
        """Whether the row starts with a #."""
        return self.cells[0].startswith("#")

    def cell(self, column: int) -> str:
        """Return a cell, which is empty past the end of the row."""
        return self.cells[column] if column < len(self.cells) else ""


def lines_from(text: str, offset: int) -> Iterator[str]:
    """Yield the lines from a character on, with their endings, and without copying the rest."""
    while offset < len(text):
        end = text.find("\n", offset) + 1 or len(text)
        yield text[offset:end]
        offset = end


def offset_of_line(text: str, line: int) -> int:
    """Return the position of a line's first character. Lines count from 1."""
    return sum(map(len, itertools.islice(lines_from(text, 0), line - 1)))


def rows_from(text: str, offset: int, first_line: int, delimiter: str) -> Iterator[TextRow]:
    """Yield the rows that are not blank, from the line that starts at `offset`.

    Raises `DataError` at a row that cannot be split.
    """
    lines, copies = itertools.tee(itertools.islice(lines_from(text, offset), _MOST_SAMPLE_LINES))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = first_line
    try:
        for cells in reader:
            last_line = first_line + reader.line_num - 1
            raw = "".join(itertools.islice(copies, last_line - line + 1))
            stripped = [cell.strip() for cell in cells]
            if any(stripped):
                yield TextRow(line, last_line, stripped, raw.startswith('"'))
            line = last_line + 1
    except csv.Error as error:
        raise DataError(f"line {line} is malformed, perhaps by an open quote: {error}") from error


def sample_rows(text: str, delimiter: str, first_line: int = 1) -> list[TextRow]:
    """Return the first rows that are not blank, from a line on."""
    rows = rows_from(text, offset_of_line(text, first_line), first_line, delimiter)
    return list(itertools.islice(rows, SAMPLE_ROWS))
