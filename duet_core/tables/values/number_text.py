"""How numbers and missing values are spelled, and how to strip a number of its decoration."""

import re

import pandas as pd

from duet_core.table_options import TableOptions

_MISSING_IN_PROGRAMS = {"", "na", "n/a", "<na>", "nan", "-nan", "nat", "null", "none", "?", "\\n"}
_MISSING_IN_SPREADSHEETS = {"#n/a", "#div/0!", "#value!", "#num!", "#ref!"}
_MISSING_AS_PUNCTUATION = {"-", "--", "---", "\u2013", "\u2014", ".", "..", "...", ":"}
_MISSING_IN_STATISTICS = {"[x]", "[z]", "[c]", "(na)", "n.a.", "n/d"}

# These are the usual spellings of no value, in lower case.
MISSING = frozenset(
    _MISSING_IN_PROGRAMS
    | _MISSING_IN_SPREADSHEETS
    | _MISSING_AS_PUNCTUATION
    | _MISSING_IN_STATISTICS
)

# This maps each decimal mark to the thousands mark that goes with it.
THOUSANDS_MARK = {".": ",", ",": "."}

# Statistics offices mark an estimate or a provisional value, as in 5.2*, 5.2 p or 5.2 (e).
FOOTNOTE = "(?: ?[*#\u2020]+| [bcdepuz]{1,3}| ?[(\\[][a-z][)\\]])$"

_TRUTH_VALUES = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_CURRENCIES = "$€£¥₹"
_UNICODE_MINUS = "\u2212"
_NOT_ASCII = r"[^\x00-\x7f]"
# A raised, lowered or circled digit is a footnote or a power.
_SMALL_DIGIT = "[\u00b9\u00b2\u00b3\u2070-\u2089\u2460-\u24ff]"

# This matches an empty cell too.
_BARE_DIGITS = r"(?:-?[0-9][0-9.,]*)?"

# Spaces or apostrophes group the digits, as in 1 234,5 or 1'234.5.
_GROUP_SPACE = "[ '\u2019]"
_SPACED_NUMBER = (
    rf"[-+(]?\d{{1,3}}(?:{_GROUP_SPACE}\d{{2,3}})*{_GROUP_SPACE}\d{{3}}(?:[.,][\d ]*)?[-)]?"
)

# Accountants write a negative amount as (12.5) or 12.5-.
_ACCOUNTANTS_NEGATIVES = (r"^\(([\d.,]+)\)$", r"^([\d.,]+)-$")

_ANY_NUMBER = re.compile(
    rf"""
    [-+({_UNICODE_MINUS}]? [{_CURRENCIES}]? [ ]? -?   # A sign and a currency may lead.
    [.,]? \d [\d.,']* (e[-+]?\d+)?                    # The digits may have any marks.
    [ ]? [%{_CURRENCIES}]? [-)]?                      # A unit and a sign may follow.
    | true | false
    """,
    re.IGNORECASE | re.VERBOSE,
)


def is_missing(cell: str) -> bool:
    """Tell whether a cell is one of the usual spellings of no value."""
    return cell.strip().lower() in MISSING


def looks_like_number(cell: str) -> bool:
    """Tell whether a cell is a number, with any marks, currency or percent sign."""
    return bool(_ANY_NUMBER.fullmatch(cell))


def number_pattern(decimal: str) -> str:
    """Return the regular expression for an undecorated number with this decimal mark."""
    thousands = THOUSANDS_MARK[decimal]
    # The inner groups have two digits in India, as in 12,34,567.
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands}]\d{{2,3}})*[{thousands}]\d{{3}}"
    digits = rf"(?:(?:{grouped}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+)"
    return rf"[-+]?(?:{digits}(?:e[-+]?\d+)?|inf|infinity)"


def undecorated(cells: pd.Series, options: TableOptions) -> pd.Series:
    """Strip cells down to a sign, digits and their marks. A missing cell becomes NA."""
    text = cells.mask(cells.isin(options.missing_texts))
    if text.str.fullmatch(_BARE_DIGITS).all():
        # Most columns have no decoration, and looking for each kind takes ten times as long.
        return text.mask(text == "")
    if text.str.contains(_NOT_ASCII).any():
        # A small digit stays and is refused, since normalising would make it one more digit.
        text = text.where(text.str.contains(_SMALL_DIGIT, na=False), text.str.normalize("NFKC"))
    text = text.str.lower().str.replace(_UNICODE_MINUS, "-")
    # A colon is a missing value, and it can have a footnote too.
    text = text.str.replace(rf"([\d:]){FOOTNOTE}", r"\1", regex=True)
    text = text.mask(text.isin(MISSING))
    if (text.isin(list(_TRUTH_VALUES)) | text.isna()).all():
        return text.replace(_TRUTH_VALUES)
    text = _without_percent_signs(_without_currency(text))
    is_spaced = text.str.fullmatch(_SPACED_NUMBER).fillna(False)
    text = text.mask(is_spaced, text.str.replace(_GROUP_SPACE, "", regex=True))
    for negative in _ACCOUNTANTS_NEGATIVES:
        text = text.str.replace(negative, r"-\1", regex=True)
    return text


def _without_currency(text: pd.Series) -> pd.Series:
    symbols = [symbol for symbol in _CURRENCIES if text.str.contains(symbol, regex=False).any()]
    if len(symbols) != 1:
        # Amounts in two currencies are not one series, so they stay text and are refused.
        return text
    return text.str.replace(f" ?[{symbols[0]}] ?", "", regex=True)


def _without_percent_signs(text: pd.Series) -> pd.Series:
    if not text.str.fullmatch(".*%|0").all():
        # Beside plain numbers, 50% might be 50 or 0.5, so it stays text and is refused.
        return text
    return text.str.replace(" ?%$", "", regex=True)
