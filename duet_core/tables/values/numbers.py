"""Converting cells to numbers, whichever way their decimals and thousands are marked."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from duet_core.data.arrays import Booleans, Floats
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import listing, option
from duet_core.table_options import TableOptions
from duet_core.tables.context import ReadContext
from duet_core.tables.values.cells import SAMPLE_SIZE, Column, first_marked
from duet_core.tables.values.decimal_mark import find_decimal_mark
from duet_core.tables.values.number_text import (
    FOOTNOTE,
    THOUSANDS_MARK,
    number_pattern,
    undecorated,
)

# So many rows of a column of plain numbers are enough to vote for the point as the decimal mark.
_VOTING_ROWS = 50

_WORD_FOR_TOTALS = re.compile(r"total|\bsum|gesamt|average|\bmean\b", re.IGNORECASE)
_NUMBER_WITH_UNIT = re.compile(r"[-+]?[\d.,]+ ?[^\d\s.,:/-]{1,5}")
_PLAIN_NUMBER = re.compile(r"[-+]?\d*\.?\d+([eE][-+]?\d+)?")


def holds_words(column: Column, options: TableOptions, beside_one_number: bool = False) -> bool:
    """Tell whether most of a column's filled cells are not numbers, under either decimal mark.

    With `beside_one_number`, a few words are enough where all other cells hold the same number.
    A column of events is like that, with 0 on ordinary days.
    """
    if column.is_numeric or _as_plain_numbers(column) is not None:
        return False
    # Each spelling is examined once, since a column of words has few of them.
    counts = column.text.value_counts()
    text = undecorated(pd.Series(counts.index), options).dropna()
    is_number = text.str.fullmatch(f"{number_pattern('.')}|{number_pattern(',')}").to_numpy(bool)
    if beside_one_number and not is_number.all() and text[is_number].nunique() == 1:
        return True
    cells = counts.to_numpy()[text.index]
    return bool(cells[is_number].sum() < cells[~is_number].sum())


def to_numbers(columns: Sequence[Column], context: ReadContext, delimiter: str | None) -> Floats:
    """Return the cells as a new `[rows, columns]` array of float64, with NaN for each missing one.

    `delimiter` is that of the text file, or None. Raises `DataError` for a cell that is not a
    number, and where the decimal mark is in doubt.
    """
    # Each column is contiguous, which is the faster way to fill the array.
    values = np.empty((len(columns[0].lines), len(columns)), order="F")
    text_places = []
    for place, column in enumerate(columns):
        if column.is_numeric or column.is_duration:
            values[:, place] = _typed_numbers(column)
        else:
            text_places.append(place)

    mark: str = context.options.decimal or "."
    if text_places:
        mark = _read_text({at: columns[at] for at in text_places}, values, context, delimiter)
    for number in numbers_among(context.options.missing_texts, mark):
        values[equals_as_stored(values, number)] = np.nan
    return values


def numbers_among(texts: Sequence[str], decimal: str) -> list[float]:
    """Return those of an option's values that are numbers, so that -9999 matches -9999.0 too."""
    spellings = (text.replace(decimal, ".") for text in texts)
    return [float(text) for text in spellings if _PLAIN_NUMBER.fullmatch(text)]


def equals_as_stored(values: Floats, number: float) -> Booleans:
    """Mark the values that equal a number, also where their source rounded it to float32."""
    return np.asarray((values == number) | (values == np.float32(number)))


def _typed_numbers(column: Column) -> Floats:
    if column.is_duration:
        return np.asarray(pd.TimedeltaIndex(column.values).total_seconds())
    if isinstance(column.values, np.ndarray):
        return column.values
    return np.asarray(column.values.to_numpy(np.float64, na_value=np.nan))


def _as_plain_numbers(column: Column) -> Floats | None:
    """Return the column's numbers if each cell is empty or spelled as a program would print it."""
    if column.is_duration:
        return _typed_numbers(column)
    text = column.arrow_text
    is_empty = pc.equal(text, "")
    if pc.any(is_empty).as_py():
        text = pc.if_else(is_empty, None, text)
    try:
        # A cast that fails is slow, so the first cells are tried alone.
        text[:SAMPLE_SIZE].cast(pa.float64())
        return np.asarray(text.cast(pa.float64()).fill_null(np.nan))
    except pa.ArrowInvalid:
        return None


def _read_text(
    columns: dict[int, Column], values: Floats, context: ReadContext, delimiter: str | None
) -> str:
    """Write columns of text into `values` at their places, and return their decimal mark."""
    options = context.options
    learned = _learned_mark(context, delimiter)
    # Spreadsheets write semicolons between cells where the comma is the decimal mark.
    usual = learned or ("," if delimiter == ";" else ".")
    expects_points = (
        options.decimal == "." if options.decimal else usual == "." and delimiter != ";"
    )

    plain_places = []
    decorated: dict[int, pd.Series] = {}
    for place, column in columns.items():
        numbers = _as_plain_numbers(column) if expects_points else None
        if numbers is None:
            decorated[place] = undecorated(column.text, options)
        else:
            values[:, place] = numbers
            plain_places.append(place)
    mark: str = options.decimal or "."
    if not decorated:
        return mark

    if options.decimal is None:
        heads = [undecorated(columns[at].head(_VOTING_ROWS).text, options) for at in plain_places]
        mark = find_decimal_mark([*decorated.values(), *heads], usual, learned)
        if mark == "," and delimiter is not None:
            # One file has one decimal mark, so the points that were read above mark thousands.
            for place in plain_places:
                decorated[place] = undecorated(columns[place].text, options)
    for place, text in decorated.items():
        values[:, place] = _parse(text, columns[place], mark)
    _record_spelling(context, [columns[place] for place in decorated], mark, delimiter)
    return mark


def _learned_mark(context: ReadContext, delimiter: str | None) -> str | None:
    """Return the training table's decimal mark, if it should settle a doubt in this table."""
    remembered = context.remembered
    if delimiter == remembered.delimiter or remembered.thousands:
        return remembered.decimal
    return None


def _record_spelling(
    context: ReadContext, columns: list[Column], mark: str, delimiter: str | None
) -> None:
    """Note how these columns spell their numbers, for a model to remember."""

    def names_with(pattern: str) -> list[str]:
        return [column.name for column in columns if column.has_match(pattern)]

    found = context.found
    has_thousands = found.thousands or bool(names_with(rf"\d[{THOUSANDS_MARK[mark]}]\d"))
    needs_no_memory = mark == "." and delimiter != ";"
    if has_thousands or (not needs_no_memory and names_with(rf"\d[{mark}]\d")):
        found.decimal = mark
        found.delimiter = delimiter
        found.thousands = has_thousands
    if with_footnotes := names_with(rf"\d{FOOTNOTE}"):
        log.info("left out the footnote marks after the numbers of %s", listing(with_footnotes))
    if with_percent := names_with(r"\d\s?%"):
        found.percent = (*(found.percent or ()), *with_percent)


def _parse(text: pd.Series, column: Column, decimal: str) -> Floats:
    is_wrong = ~text.str.fullmatch(number_pattern(decimal)).fillna(True).to_numpy(bool)
    if is_wrong.any():
        raise _not_a_number(text, is_wrong, column, decimal)
    text = text.str.replace(THOUSANDS_MARK[decimal], "", regex=False)
    text = text.str.replace(",", ".", regex=False)
    return np.asarray(pa.array(text).cast(pa.float64()).fill_null(np.nan))


def _not_a_number(text: pd.Series, is_wrong: Booleans, column: Column, decimal: str) -> DataError:
    """Return the error for a column with cells that are not numbers, with advice for its kind."""
    row = first_marked(is_wrong)
    filled_cells = text.notna().sum()
    wrong_cells = is_wrong.sum()
    is_one_word_among_numbers = text[is_wrong].nunique() == 1 and wrong_cells < filled_cells
    if wrong_cells < filled_cells / 2 or is_one_word_among_numbers:
        is_footer = bool(is_wrong[row:].all()) and text[is_wrong].is_unique
        return DataError(
            f"column {column.name!r} has {column.quote(row)}, which is not a number with "
            f"{decimal!r} as its decimal mark. Correct it, or empty the cell"
            + _advice_on_stray_cell(column.text.iloc[row], is_footer)
        )
    if _NUMBER_WITH_UNIT.fullmatch(str(text.iloc[row])):
        return DataError(
            f"column {column.name!r} has a unit in its cells ({column.quote(row)}). Save plain "
            f"numbers, or leave the column out with {option('exclude')}"
        )
    return DataError(
        f"column {column.name!r} holds text ({column.quote(row)}). If it tells entities apart, "
        f"name it with {option('id_column')}; if it names the channels, with "
        f"{option('series_column')} and {option('value_column')}; if it is the time, with "
        f"{option('time_column')} and {option('time_format')}; if it is known ahead, with "
        f"{option('known')}. Otherwise leave it out with {option('exclude')}"
    )


def _advice_on_stray_cell(cell: str, is_footer: bool) -> str:
    if re.search(r"\d", cell):
        return ""
    if is_footer or _WORD_FOR_TOTALS.search(cell):
        return ". If that row holds totals or a footnote, remove the row"
    return f". If it means missing, pass {option('missing', cell)}"
