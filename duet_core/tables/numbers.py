"""Cells to numbers, whichever way their decimals and thousands are marked."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa

from duet_core.data.arrays import Floats
from duet_core.errors import DataError

MISSING = frozenset(
    {"", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "nat", "null", "none", "-", "?", "\\n"}
    | {"#div/0!", "#value!", "#num!", "#ref!"}
)
_MARKS = {".": ",", ",": "."}  # decimal mark: thousands mark
_CURRENCIES = "$€£¥₹"
_UNSURE = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # 1.234 may be about one, or about a thousand


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def as_text(column: pd.Series) -> pd.Series:
    return column.astype("string[pyarrow]").fillna("").str.strip()


def _pattern(decimal: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{_MARKS[decimal]}]\d{{2,3}})*[{_MARKS[decimal]}]\d{{3}}"
    digits = rf"(?:(?:{grouped}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+)"
    return rf"[-+]?(?:{digits}(?:e[-+]?\d+)?|inf|infinity)"


def _clean(column: pd.Series) -> pd.Series:
    text = as_text(column).str.normalize("NFKC").str.lower().str.replace("\u2212", "-")
    text = text.mask(text.isin(MISSING))
    symbols = [symbol for symbol in _CURRENCIES if text.str.contains(symbol, regex=False).any()]
    if len(symbols) == 1:  # two currencies in one column are not one series
        text = text.str.replace(f" ?[{symbols[0]}] ?", "", regex=True)
    for _ in range(2):  # the matches of one pass cannot overlap
        text = text.str.replace("(\\d)[ '\u2019](\\d{3})", r"\1\2", regex=True)
    for accountants_minus in (r"^\(([\d.,]+)\)$", r"^([\d.,]+)-$"):
        text = text.str.replace(accountants_minus, r"-\1", regex=True)
    return text


def _find_decimal(columns: list[pd.Series], delimiter: str | None) -> str:
    """The mark that most cells show beyond doubt."""
    votes = dict.fromkeys(_MARKS, 0)
    unsure: dict[str, pd.Series] = {}
    for column in columns:
        text = column.dropna()
        doubtful = text.str.fullmatch(_UNSURE)
        marked = text[~doubtful & text.str.contains("[.,]")]
        for mark in _MARKS:
            votes[mark] += int(marked.str.fullmatch(_pattern(mark)).sum())
            if len(found := text[doubtful & text.str.contains(mark, regex=False)]):
                unsure.setdefault(mark, found)
    if any(votes.values()):
        return max(votes, key=votes.__getitem__)
    usual = "," if delimiter == ";" else "."
    if (cells := unsure.get(_MARKS[usual])) is not None:
        raise DataError(
            f"{cells.iloc[0]!r} in column {cells.name!r}, {cells.index.name} {cells.index[0]}, "
            "could hold a decimal mark or a thousands mark. Say which mark is the decimal one "
            "with --decimal . or --decimal ,"
        )
    return usual


def _plain(column: pd.Series) -> Floats | None:
    """The column, if it is numeric already or needs no more than a cast."""
    if pd.api.types.is_complex_dtype(column):
        return None
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(np.float64, na_value=np.nan)
    try:
        return np.asarray(pa.array(as_text(column)).cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


def to_numbers(frame: pd.DataFrame, decimal: str | None, delimiter: str | None) -> Floats:
    """`[rows, columns]` in float64, NaN where a cell is empty. Text is an error."""
    values = np.empty(frame.shape)
    points = decimal == "." or (decimal is None and delimiter != ";")
    pending = {}
    for index, (_, column) in enumerate(frame.items()):
        plain = _plain(column) if points or pd.api.types.is_numeric_dtype(column) else None
        if plain is None:
            pending[index] = _clean(column)
        else:
            values[:, index] = plain
    if pending and decimal is None:
        # Columns read above are evidence too, and a few of their rows are enough.
        rest = [_clean(column.head(50)) for _, column in frame.items()] if points else []
        decimal = _find_decimal([*pending.values(), *rest], delimiter)
        if points and decimal == "," and delimiter is not None:
            return to_numbers(frame, decimal, delimiter)
    for index, text in pending.items():
        values[:, index] = _parse(text, frame.iloc[:, index], decimal or ".")
    return values


def _parse(text: pd.Series, original: pd.Series, decimal: str) -> Floats:
    wrong = ~text.str.fullmatch(_pattern(decimal)).fillna(True).astype(bool)
    if wrong.any():
        at = int(wrong.argmax())
        where = f"{str(original.iloc[at])[:60]!r} on {text.index.name} {text.index[at]}"
        if wrong.sum() < text.notna().sum() / 2:
            raise DataError(
                f"column {text.name!r} has {where}, which is not a number with {decimal!r} as its "
                "decimal mark. Correct it, empty the cell, or remove the row"
            )
        if re.fullmatch(r"[-+]?[\d.,]+ ?[^\d\s.,:/-]{1,5}", str(text.iloc[at])):
            raise DataError(
                f"column {text.name!r} has a unit in its cells ({where}). Save plain numbers, or "
                "leave the column out with --exclude"
            )
        raise DataError(
            f"column {text.name!r} holds text ({where}). Leave it out with --exclude or "
            "--columns; if it tells entities apart, name it with --id-column; if it names the "
            "channels, with --series-column and --value-column; if it is the time, with "
            "--time-column"
        )
    text = text.str.replace(_MARKS[decimal], "", regex=False).str.replace(",", ".", regex=False)
    return np.asarray(pa.array(text).cast(pa.float64()).fill_null(np.nan))
