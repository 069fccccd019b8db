"""Reading delimited text into columns of text."""

import io
import re
import statistics

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from duet_core.data.names import clean_name
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import option
from duet_core.tables.context import ReadContext
from duet_core.tables.files.delimiters import find_delimiter
from duet_core.tables.files.header import Header, find_header
from duet_core.tables.files.lines import SAMPLE_CHARACTERS, TextRow, offset_of_line, sample_rows
from duet_core.tables.files.sections import choose_section
from duet_core.tables.values.cells import Cells, Column, first_marked
from duet_core.tables.values.number_text import looks_like_number

# Weather archives write their names as a comment, as in "#YY MM DD" and "# year month".
_COMMENT_ON_YEAR_AND_MONTH = re.compile(
    r"(?im)^(?P<mark># *)(?:year|yr|yy|yyyy)[ ,\t]+(?:month|mon?|mm)\b"
)

# NumPy writes names with spaces between them as the last comment above the numbers.
_COMMENT_ABOVE_NUMBERS = re.compile(r"(?:#.*\n)*(?P<mark># +)[^,;|\t\n]*\n *-?\d")

# Where spaces line up the columns, a row may end in a remark of up to so many words.
_LONGEST_REMARK = 12


def decode(content: bytes, encoding: str | None) -> str:
    """Turn a file's bytes into text, in UTF-8 unless an encoding is named."""
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding or "utf-8").read()
    except LookupError as error:
        raise DataError(f"unknown encoding {encoding!r}") from error
    except UnicodeError as error:
        raise DataError(
            f"the table is not {encoding or 'UTF-8'} text ({error}). Name its encoding with "
            f"{option('encoding')}, such as cp1252 or utf-16. Compressed input needs a path that "
            "ends in .gz"
        ) from error
    if "\0" in text:
        raise DataError(
            f"the table holds NUL bytes. If it is UTF-16, pass {option('encoding', 'utf-16-le')}"
        )
    # Windows programs start a file with a byte-order mark, and old ones end it with Ctrl-Z.
    # Files that were joined bring a mark each.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").rstrip("\x1a")


def read_delimited(text: str, delimiter: str | None, context: ReadContext) -> Cells:
    """Find the delimiter and the header, and read the rows below it as columns of text."""
    text = _with_names_uncommented(text)
    delimiter = delimiter or find_delimiter(text)
    is_lined_up = delimiter == " "
    section = choose_section(text, delimiter, context)
    sample = sample_rows(section.text, delimiter, section.header_row or 1)
    if not sample:
        raise DataError("the table is empty")
    if is_lined_up:
        sample = _without_sentences(sample)
    header = find_header(sample, section.header_row, context.options)

    names = list(header.names)
    width = max(len(row.cells) for row in sample)
    if is_lined_up:
        width += _LONGEST_REMARK
        if names[-1] == "":
            # The line of names ended in spaces.
            names.pop()
    frame = _parse(section.text, header.last_line + 1, delimiter, width)
    if is_lined_up:
        _check_no_cell_is_absent(frame, len(names))
        _remove_remarks(frame, len(names))
    _check_no_spare_cells(frame, len(names), header, delimiter)
    frame = _without_repeated_names(frame, names)
    if delimiter != "," and names[-1].endswith(","):
        # A spreadsheet that took this for a comma file has padded its lines with commas.
        log.info("left out the commas at the ends of the lines")
        last = len(names) - 1
        names[last] = names[last].rstrip(",")
        frame[last] = frame[last].str.rstrip(",")
    lines = frame.index
    columns = [Column(clean_name(name), frame[place], lines) for place, name in enumerate(names)]
    return Cells(columns, lines, delimiter)


def _with_names_uncommented(text: str) -> str:
    start = text[:SAMPLE_CHARACTERS]
    match = _COMMENT_ON_YEAR_AND_MONTH.search(start) or _COMMENT_ABOVE_NUMBERS.match(start)
    if match is None:
        return text
    return text[: match.start("mark")] + text[match.end("mark") :]


def _without_sentences(rows: list[TextRow]) -> list[TextRow]:
    """Leave out the rows that have more words than the table has columns, and few numbers."""
    usual_width = statistics.mode(row.filled for row in rows)
    return [row for row in rows if row.filled <= usual_width or row.values >= row.filled / 2]


def _parse(text: str, first_line: int, delimiter: str, width: int) -> pd.DataFrame:
    """Split the text from a line on into at least `width` columns, indexed by their lines."""
    body = text[offset_of_line(text, first_line) :].encode()
    frame = _split_rectangle(body, delimiter, width)
    if frame is None:
        frame = _split_any_rows(body, first_line, delimiter, width)
    frame.index = pd.RangeIndex(first_line, first_line + len(frame), name="line")
    return frame


def _split_rectangle(body: bytes, delimiter: str, width: int) -> pd.DataFrame | None:
    """Split rows that all have `width` cells and no quotes, or return None for any others.

    Arrow does that several times as fast as pandas, but it takes no short rows, and it would not
    notice an open quote.
    """
    if delimiter == " " or not delimiter.isascii() or b'"' in body:
        return None
    names = [str(place) for place in range(width)]
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(body),
            arrow_csv.ReadOptions(column_names=names),
            arrow_csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid:
        return None
    columns = map(pd.arrays.ArrowStringArray, table.columns)
    return pd.DataFrame(dict(enumerate(columns)), copy=False)


def _split_any_rows(body: bytes, first_line: int, delimiter: str, width: int) -> pd.DataFrame:
    try:
        return pd.read_csv(
            io.BytesIO(body),
            sep=delimiter,
            header=None,
            # A spare column shows up the rows that are too long.
            names=range(width + 1),
            dtype="string[pyarrow]",
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        # pandas counts lines from the first one that it was given.
        reason = str(error).rpartition(": ")[2].strip()
        reason = re.sub(r"(?<=line )\d+", lambda line: str(int(line[0]) + first_line - 1), reason)
        raise DataError(f"the table is malformed: {reason}") from error


def _check_no_cell_is_absent(frame: pd.DataFrame, width: int) -> None:
    is_short = (frame[0] != "") & (frame[width - 1] == "")
    if is_short.any():
        raise DataError(
            f"line {frame.index[first_marked(is_short)]} has too few cells, and spaces do not show "
            "which is empty. Write NA there, or remove the line"
        )


def _remove_remarks(frame: pd.DataFrame, width: int) -> None:
    """Empty the words that follow a row's last number."""
    spare = frame.columns[width:]
    longer_rows = frame[frame[width] != ""]
    if longer_rows.empty:
        return
    follows_a_number = longer_rows[width - 1].str.contains(r"\d|^-+$")
    has_a_number = longer_rows[spare].map(looks_like_number).any(axis=1)
    remarks = longer_rows[follows_a_number & ~has_a_number]
    if len(remarks):
        log.info("left out remarks after the cells, such as %r", remarks[width].iloc[0])
        frame.loc[remarks.index, spare] = ""


def _check_no_spare_cells(frame: pd.DataFrame, width: int, header: Header, delimiter: str) -> None:
    for spare in frame.columns[width:]:
        cells = frame[spare][frame[spare] != ""]
        cells = cells[cells.str.strip() != ""]
        if len(cells):
            raise DataError(
                f"line {cells.index[0]} has more cells than the {width} names on line "
                f"{header.line}, such as {cells.iloc[0]!r}. Remove it; or, as cells are split at "
                f"{delimiter!r}, quote any that contain that, or set {option('delimiter')} or "
                f"{option('header_row')}"
            )


def _without_repeated_names(frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Leave out each row that repeats the names, as where exports were pasted together."""
    if any(map(looks_like_number, names)) or not any(names):
        # A row of data could equal such names.
        return frame
    is_repeat = np.ones(len(frame), bool)
    for place, name in reversed(list(enumerate(names))):
        is_repeat &= (frame[place].str.strip() == name).to_numpy(bool)
        if not is_repeat.any():
            return frame
    log.info("left out the repeated names, as on line %d", frame.index[first_marked(is_repeat)])
    return frame[~is_repeat]
