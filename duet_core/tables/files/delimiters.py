"""Finding the character that separates a text file's cells."""

import re
import statistics

from duet_core.errors import DataError
from duet_core.tables.files.lines import SAMPLE_CHARACTERS, SAMPLE_ROWS, sample_rows
from duet_core.tables.values.number_text import looks_like_number

# These are tried before the comma, which also stands inside numbers.
_RARER_DELIMITERS = "\t;|"

# A comma is a delimiter unless it is a number's only comma, and stands between digits.
_DELIMITING_COMMA = re.compile(r"\D,|,\D|,$|,\S*,")


def find_delimiter(text: str) -> str:
    """Return the delimiter of a text table. A space stands for columns lined up with spaces."""
    start = text[:SAMPLE_CHARACTERS]
    for delimiter in _RARER_DELIMITERS:
        if delimiter in start and _splits_most_rows(text, delimiter):
            return delimiter
    return " " if _is_lined_up(start) else ","


def _splits_most_rows(text: str, delimiter: str) -> bool:
    try:
        rows = sample_rows(text, delimiter)
    except DataError:
        # The file's quotes make no sense under this delimiter.
        return False
    split_rows = [row for row in rows if len(row.cells) > 1]
    return len(split_rows) > len(rows) / 2 and not _commas_split_alike(text, split_rows[0].line)


def _commas_split_alike(text: str, first_line: int) -> bool:
    """Tell whether commas split every row from this line on as they split the line above it.

    The line above lacks the other delimiter. So that one then stands only inside cells.
    """
    rows = sample_rows(text, ",")
    usual_width = statistics.mode(len(row.cells) for row in rows)
    line_above = first_line - 1
    has_line_above = any(row.line == line_above for row in rows)
    widths = {len(row.cells) for row in rows if row.line >= line_above}
    return usual_width > 1 and has_line_above and widths == {usual_width}


def _is_lined_up(start: str) -> bool:
    """Tell whether spaces alone split the rows into values, under as many names."""
    rows = [line.split() for line in start.splitlines()[:SAMPLE_ROWS] if line.strip()]
    if not rows:
        return False
    width = statistics.mode(map(len, rows))
    full_rows = [row for row in rows if len(row) == width]
    if width < 2 or any(_DELIMITING_COMMA.search(" ".join(row)) for row in full_rows):
        return False
    has_names = any(not any(map(looks_like_number, row)) for row in full_rows)
    has_values = any(map(_is_row_of_values, full_rows))
    return has_names and has_values and not _is_one_spaced_number(full_rows[-1])


def _is_row_of_values(words: list[str]) -> bool:
    is_number = [looks_like_number(word.rstrip("*#")) for word in words]
    return is_number[-1] or statistics.mean(is_number) > 0.5


def _is_one_spaced_number(words: list[str]) -> bool:
    """Tell whether these are the groups of a number such as 1 234, under a name of two words."""
    first, *rest = words
    return len(first) <= 3 and all(re.match(r"\d{3}(\D|$)", word) for word in rest)
