"""Cells to numbers, whichever way their decimals and thousands are marked."""

import re
import shlex
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from duet_core.data.arrays import Booleans, Floats
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import listing
from duet_core.table_options import TableOptions
from duet_core.tables.context import ReadContext
from duet_core.tables.values.cells import Column

MISSING = frozenset(
    {"", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "nat", "null", "none", "?", "\\n"}
    | {"#div/0!", "#value!", "#num!", "#ref!", "-", "--", "\u2013", "\u2014", ".", "..", "..."}
    | {"---", ":", "[x]", "[z]", "[c]", "(na)", "n.a.", "n/d"}  # as statistics offices write it
)
_TRUTHS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_MARKS = {".": ",", ",": "."}  # decimal mark: thousands mark
_CURRENCIES = "$€£¥₹"
_UNSURE = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # 1.234 may be about one, or about a thousand
_SPACED = "[-+(]?\\d{1,3}(?:[ '\u2019]\\d{2,3})*[ '\u2019]\\d{3}(?:[.,][\\d ]*)?[-)]?"
_NUMBER = re.compile(
    rf"[-+(\u2212]?[{_CURRENCIES}]? ?-?[.,]?\d[\d.,']*(e[-+]?\d+)? ?[%{_CURRENCIES}]?[-)]?"
    "|true|false",
    re.IGNORECASE,
)
_FOOTNOTE = "(?: ?[*#\u2020]+| [bcdepuz]{1,3}| ?[(\\[][a-z][)\\]])$"  # as after an estimate
_TOTALS = re.compile(r"total|\bsum|gesamt|average|\bmean\b", re.IGNORECASE)
_FEW = 0.1  # of a column's cells: too few to say how another column is written


def is_missing(cell: str) -> bool:
    """Tell whether a cell is one of the usual spellings of no value."""
    return cell.strip().lower() in MISSING


def looks_like_number(cell: str) -> bool:
    """Tell whether a cell is a number, with any marks, currency or percent sign."""
    return bool(_NUMBER.fullmatch(cell))


def holds_words(column: Column, options: TableOptions, beside_one_number: bool = False) -> bool:
    """Whether most of what its cells hold is no number, however that is marked.

    With `beside_one_number`, a few words will do where all other cells are alike, as in 0, a, b.
    """
    if _plain(column) is not None:
        return False
    text = _clean(column.text, options).dropna()
    numeric = text.str.fullmatch(f"{_pattern('.')}|{_pattern(',')}")
    if beside_one_number and not numeric.all() and text[numeric].nunique() == 1:
        return True
    return bool(2 * numeric.sum() < len(text))


def to_numbers(columns: Sequence[Column], context: ReadContext, delimiter: str | None) -> Floats:
    """`[rows, columns]` in float64, NaN where a cell is empty. Text is an error."""
    values = np.empty((len(columns), len(columns[0].lines))).T
    options, saved = context.options, context.remembered
    # The mark of training applies where a file of its kind leaves doubt.
    learned = saved.decimal if delimiter == saved.delimiter or saved.thousands else None
    decimal, usual = options.decimal, learned or ("," if delimiter == ";" else ".")
    points = (decimal or usual) == "." and (decimal is not None or delimiter != ";")
    pending, as_plain = {}, []
    for index, column in enumerate(columns):
        plain = _plain(column) if points or column.is_numeric else None
        if plain is None:
            pending[index] = _clean(column.text, options)
        else:
            values[:, index] = plain
            as_plain.append(index)
    mark: str = decimal or "."
    if pending and decimal is None:
        # Columns read above are evidence too, and a few of their rows are enough.
        rest = [_clean(columns[index].text.head(50), options) for index in as_plain if points]
        mark = _find_decimal([*pending.values(), *rest], usual, learned)
        if mark == "," and delimiter is not None:
            pending |= {index: _clean(columns[index].text, options) for index in as_plain}
    for index, text in pending.items():
        values[:, index] = _parse(text, columns[index], mark)
    if pending:
        _record_marks(context, [columns[index] for index in pending], mark, delimiter)
    for sentinel in _sentinels(options, mark):
        values[(values == sentinel) | (values == np.float32(sentinel))] = np.nan
    return values


def _record_marks(
    context: ReadContext, columns: list[Column], mark: str, delimiter: str | None
) -> None:
    """Note how these columns spell numbers, for a model to remember."""

    def having(pattern: str) -> list[str]:
        return [one.name for one in columns if one.text.str.contains(pattern).any()]

    grouped = bool(having(rf"\d[{_MARKS[mark]}]\d")) or context.found.get("thousands", False)
    is_plain = mark == "." and delimiter != ";"
    if grouped or (not is_plain and having(rf"\d[{mark}]\d")):
        context.found.update(decimal=mark, delimiter=delimiter, thousands=grouped)
    if marked := having(rf"\d{_FOOTNOTE}"):
        log.info("left out the footnote marks after the numbers of %s", listing(marked))
    if percent := having("%$"):
        context.found["percent"] = (*context.found.get("percent", ()), *percent)


def _sentinels(options: TableOptions, decimal: str) -> list[float]:
    """The --missing values that are numbers, so that -9999 also matches -9999.0."""
    spelled = (text.replace(decimal, ".") for text in options.missing_texts)
    return [float(text) for text in spelled if re.fullmatch(r"[-+]?\d*\.?\d+([eE][-+]?\d+)?", text)]


def _plain(column: Column) -> Floats | None:
    """The column, if it is numeric already or needs no more than a cast."""
    values = column.values
    if column.is_numeric:
        if isinstance(values, np.ndarray):
            return values
        return np.asarray(values.to_numpy(np.float64, na_value=np.nan))
    if column.kind == "m":
        return np.asarray(pd.TimedeltaIndex(values).total_seconds())
    try:
        return np.asarray(column.arrow_text.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


def _pattern(decimal: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{_MARKS[decimal]}]\d{{2,3}})*[{_MARKS[decimal]}]\d{{3}}"
    digits = rf"(?:(?:{grouped}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+)"
    return rf"[-+]?(?:{digits}(?:e[-+]?\d+)?|inf|infinity)"


def _clean(cells: pd.Series, options: TableOptions) -> pd.Series:
    text = cells.mask(cells.isin(options.missing_texts))
    text = text.str.normalize("NFKC").str.lower().str.replace("\u2212", "-")
    text = text.str.replace(rf"([\d:]){_FOOTNOTE}", r"\1", regex=True)
    text = text.mask(text.isin(MISSING))
    if (text.isin(list(_TRUTHS)) | text.isna()).all():
        return text.replace(_TRUTHS)
    symbols = [symbol for symbol in _CURRENCIES if text.str.contains(symbol, regex=False).any()]
    if len(symbols) == 1:  # two currencies in one column are not one series
        text = text.str.replace(f" ?[{symbols[0]}] ?", "", regex=True)
    if text.str.fullmatch(".*%|0").all():  # beside plain numbers, 50% might be 0.5
        text = text.str.replace(" ?%$", "", regex=True)
    spaced = text.str.fullmatch(_SPACED).fillna(False)
    text = text.mask(spaced, text.str.replace("[ '\u2019]", "", regex=True))
    for accountants_minus in (r"^\(([\d.,]+)\)$", r"^([\d.,]+)-$"):
        text = text.str.replace(accountants_minus, r"-\1", regex=True)
    return text


def _find_decimal(columns: list[pd.Series], usual: str, learned: str | None) -> str:
    """Return the mark that most cells show beyond doubt, or else the `learned` or `usual` one."""
    proofs: dict[str, list[pd.Series]] = {mark: [] for mark in _MARKS}
    unsure: dict[str, pd.Series] = {}
    for column in columns:
        text = column.dropna()
        doubtful = text.str.fullmatch(_UNSURE)
        marked = text[~doubtful & text.str.contains("[.,]")]
        for mark in _MARKS:
            proofs[mark].append(marked[marked.str.fullmatch(_pattern(mark))])
            if len(found := text[doubtful & text.str.contains(mark, regex=False)]):
                unsure.setdefault(mark, found)
    votes = {mark: sum(map(len, cells)) for mark, cells in proofs.items()}
    advice = "Say which mark is the decimal one with --decimal . or --decimal ,"
    if not any(votes.values()):
        if not learned and (cells := unsure.get(_MARKS[usual])) is not None:
            raise DataError(
                f"{_first(cells)} could hold a decimal mark or a thousands mark. {advice}"
            )
        return usual
    mark = max(votes, key=votes.__getitem__)
    if mark == learned or (thousands := unsure.get(_MARKS[mark])) is None:
        return mark
    stray = next(cells for cells in proofs[mark] if len(cells))
    few_and_unusual = mark != usual and votes[mark] < max(_FEW * len(columns[0]), 2)
    one_comma_elsewhere = mark == "," and votes[mark] == 1 and stray.name != thousands.name
    if few_and_unusual or one_comma_elsewhere:
        raise DataError(
            f"{_first(stray)} has {mark!r} as its decimal mark, which would make thousands of "
            f"{_first(thousands).rstrip(',')}. Correct the cell. {advice}"
        )
    return mark


def _first(cells: pd.Series) -> str:
    return f"{cells.iloc[0]!r} in column {cells.name!r}, {cells.index.name} {cells.index[0]},"


def _parse(text: pd.Series, column: Column, decimal: str) -> Floats:
    wrong = ~text.str.fullmatch(_pattern(decimal)).fillna(True).to_numpy(bool)
    if wrong.any():
        raise _not_a_number(text, wrong, column, decimal)
    text = text.str.replace(_MARKS[decimal], "", regex=False).str.replace(",", ".", regex=False)
    return np.asarray(pa.array(text).cast(pa.float64()).fill_null(np.nan))


def _not_a_number(text: pd.Series, wrong: Booleans, column: Column, decimal: str) -> DataError:
    at, filled = int(wrong.argmax()), text.notna().sum()
    one_word = text[wrong].nunique() == 1 and wrong.sum() < filled
    if wrong.sum() < filled / 2 or one_word:
        cell = column.text.iloc[at]
        has_digits = re.search(r"\d", cell)
        marker = "" if has_digits else f". If it means missing, pass --missing {shlex.quote(cell)}"
        is_footer = wrong[at:].all() and text[wrong].is_unique
        if not has_digits and (is_footer or _TOTALS.search(cell)):
            marker = ". If that row holds totals or a footnote, remove the row"
        return DataError(
            f"column {column.name!r} has {column.quote(at)}, which is not a number with "
            f"{decimal!r} as its decimal mark. Correct it, or empty the cell{marker}"
        )
    if re.fullmatch(r"[-+]?[\d.,]+ ?[^\d\s.,:/-]{1,5}", str(text.iloc[at])):
        return DataError(
            f"column {column.name!r} has a unit in its cells ({column.quote(at)}). Save plain "
            "numbers, or leave the column out with --exclude"
        )
    return DataError(
        f"column {column.name!r} holds text ({column.quote(at)}). If it tells entities apart, name "
        "it with --id-column; if it names the channels, with --series-column and --value-column; "
        "if it is the time, with --time-column and --time-format; if it is known ahead, with "
        "--known. Otherwise leave it out with --exclude"
    )
