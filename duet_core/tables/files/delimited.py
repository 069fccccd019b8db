"""Delimited text to columns of text."""

import csv
import io
import itertools
import re
import statistics

import pandas as pd

from duet_core.data.names import clean_name
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.tables.context import ReadContext
from duet_core.tables.files.header import TextRow, find_header
from duet_core.tables.values.cells import Cells, Column
from duet_core.tables.values.numbers import looks_like_number

_DELIMITERS = "\t;|"  # before a comma, which also stands inside numbers
_MARK_OF_NAMES = re.compile(r"(?im)^# *(?=(year|yr|yyyy)[ ,\t]+(month|mon?|mm)\b)")
_SAMPLE_ROWS = 100
_LONGEST_REMARK = 12  # words


def decode(content: bytes, encoding: str | None) -> str:
    """Turn a file's bytes into text, in UTF-8 unless an encoding is named."""
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding or "utf-8").read()
    except LookupError as error:
        raise DataError(f"unknown encoding {encoding!r}") from error
    except UnicodeError as error:
        raise DataError(
            f"the table is not {encoding or 'UTF-8'} text ({error}). Name its encoding with "
            "--encoding, such as cp1252 or utf-16. Compressed input needs a path that ends in .gz"
        ) from error
    if "\0" in text:
        raise DataError("the table holds NUL bytes. If it is UTF-16, pass --encoding utf-16-le")
    return text.lstrip("\ufeff").rstrip("\x1a")


def read_delimited(text: str, delimiter: str | None, context: ReadContext) -> Cells:
    """Find the delimiter and the header, and read the rest as columns of text."""
    text = _MARK_OF_NAMES.sub("", text[: 2**16], 1) + text[2**16 :]
    delimiter = delimiter or _find_delimiter(text)
    rows = _sample(text, delimiter, context.options.header_row or 1)
    if not rows:
        raise DataError("the table is empty")
    if delimiter == " ":  # a sentence above the names has more words than they have
        usual = statistics.mode(row.filled for row in rows)
        rows = [row for row in rows if row.filled <= max(usual, 2 * row.values)]
    header = find_header(rows, context.options)
    names, width = header.names, max(len(row.cells) for row in rows)
    if delimiter == " ":  # a line may end in spaces, or far down in a remark of several words
        names, width = names[: len(names) - (names[-1] == "")], width + _LONGEST_REMARK

    stream = io.StringIO(text)
    for _ in range(header.last_line):
        stream.readline()
    first = header.last_line + 1
    try:
        frame = pd.read_csv(
            io.BytesIO(stream.read().encode()),
            sep=delimiter,
            header=None,
            names=range(width + 1),  # a spare column shows up rows that are too long
            dtype="string[pyarrow]",
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        reason = re.sub(r"(?<=line )\d+", lambda n: str(int(n[0]) + first - 1), str(error))
        raise DataError(f"the table is malformed: {reason.rpartition(': ')[2].strip()}") from error
    lines = pd.RangeIndex(first, first + len(frame), name="line")

    if delimiter == " ":
        _check_aligned(frame, len(names), lines)
    for spare in frame.columns[len(names) :]:
        if (used := frame[spare].str.strip() != "").any():
            line, cell = lines[int(used.argmax())], frame[spare][used].iloc[0]
            raise DataError(
                f"line {line} has more cells than the {len(names)} names on line {header.line}, "
                f"such as {cell!r}. Remove it; or, as cells are split at {delimiter!r}, quote any "
                "that contain that, or set --delimiter or --header-row"
            )
    if delimiter != "," and names[-1].endswith(","):
        # A spreadsheet that took the file for a comma file pads its lines with commas.
        log.info("left out the commas at the ends of the lines")
        names = [*names[:-1], names[-1].rstrip(",")]
        frame[len(names) - 1] = frame[len(names) - 1].str.rstrip(",")
    columns = [Column(clean_name(name), frame[index], lines) for index, name in enumerate(names)]
    return Cells(columns, lines, delimiter)


def _check_aligned(frame: pd.DataFrame, width: int, lines: pd.RangeIndex) -> None:
    """Refuse an empty cell, which spaces cannot place. Remove remarks after a row's last number."""
    if (short := (frame[0] != "") & (frame[width - 1] == "")).any():
        raise DataError(
            f"line {lines[int(short.argmax())]} has too few cells, and spaces do not show which is "
            "empty. Write NA there, or remove the line"
        )
    spare = frame.columns[width:]
    is_remark = (frame[width] != "") & frame[width - 1].str.contains(r"\d|^-+$")
    is_remark &= ~frame[spare].map(looks_like_number).any(axis=1)
    if is_remark.any():
        log.info("left out remarks after the cells, such as %r", frame[width][is_remark].iloc[0])
        frame.loc[is_remark, spare] = ""


def _sample(text: str, delimiter: str, first_line: int = 1) -> list[TextRow]:
    """The first rows that are not blank."""
    raw = list(itertools.islice(io.StringIO(text[: 2**24]), first_line - 1, first_line + 10_000))
    reader = csv.reader(raw, delimiter=delimiter, skipinitialspace=True)
    rows: list[TextRow] = []
    line = first_line
    try:
        for cells in reader:
            last_line = first_line + reader.line_num - 1
            if any(cell.strip() for cell in cells):
                quoted = raw[line - first_line].startswith('"')
                rows.append(TextRow(line, last_line, [cell.strip() for cell in cells], quoted))
            line = last_line + 1
            if len(rows) == _SAMPLE_ROWS:
                break
    except csv.Error as error:
        if not rows:
            return []
        raise DataError(f"line {line} is malformed, perhaps by an open quote: {error}") from error
    return rows


def _find_delimiter(text: str) -> str:
    for delimiter in _DELIMITERS:
        if delimiter not in text[: 2**16]:
            continue
        try:
            rows = _sample(text, delimiter)
        except DataError:  # its quotes make no sense under this delimiter
            continue
        split = [row for row in rows if len(row.cells) > 1]
        if 2 * len(split) > len(rows) and not _only_inside_cells(text, split[0].line):
            return delimiter
    return " " if _is_aligned(text) else ","


def _is_aligned(text: str) -> bool:
    """Whether spaces alone split the rows into values, under as many names."""
    rows = [line.split() for line in text[: 2**16].splitlines()[:_SAMPLE_ROWS] if line.strip()]
    width = statistics.mode(map(len, rows)) if rows else 0
    full = [row for row in rows if len(row) == width]
    if width < 2 or any(re.search(r"\D,|,\D|,$|,\S*,", " ".join(row)) for row in full):
        return False
    # One column of numbers such as 1 234 can have a name of two words.
    first, *rest = full[-1]
    is_grouped = len(first) < 4 and all(re.match(r"\d{3}(\D|$)", cell) for cell in rest)
    has_names = any(not any(map(looks_like_number, row)) for row in full)
    return (
        has_names
        and any(looks_like_number(row[-1].rstrip("*#")) for row in full)
        and not is_grouped
    )


def _only_inside_cells(text: str, first_line: int) -> bool:
    """Whether commas split the first line that has another delimiter just like the line above."""
    rows = _sample(text, ",")
    usual = statistics.mode(len(row.cells) for row in rows)
    widths = {row.line: len(row.cells) for row in rows}
    later = [width for line, width in widths.items() if line >= first_line - 1]
    return usual > 1 and first_line - 1 in widths and set(later) == {usual}
