"""Deciding whether a table's decimal mark is the point or the comma."""

from dataclasses import dataclass

import pandas as pd

from duet_core.errors import DataError
from duet_core.messages import option
from duet_core.tables.values.number_text import THOUSANDS_MARK, number_pattern

# A cell such as 1.234 may be about one, or about a thousand.
_DOUBTFUL = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"

# An unusual mark may be a typing error, unless this share of the rows and this many cells show it.
_CONVINCING_SHARE = 0.1
_CONVINCING_CELLS = 2


@dataclass(frozen=True)
class _Evidence:
    """The cells that hold one mark. Each list has a Series for each column that has such cells."""

    as_decimal: list[pd.Series]  # In these cells it can only be the decimal mark.
    doubtful: list[pd.Series]  # In these cells it may also mark thousands.

    @property
    def votes(self) -> int:
        return sum(map(len, self.as_decimal))


def find_decimal_mark(columns: list[pd.Series], usual: str, learned: str | None) -> str:
    """Return the decimal mark that most cells show beyond doubt, or else the `usual` one.

    `columns` holds undecorated text. `learned` is the mark of the model's training table, if it
    applies to this one. Raises `DataError` where a wrong guess would change a number a
    thousandfold.
    """
    evidence = {mark: _gather_evidence(columns, mark) for mark in THOUSANDS_MARK}
    mark = max(evidence, key=lambda candidate: evidence[candidate].votes)
    votes = evidence[mark].votes
    if not votes:
        would_be_thousands = evidence[THOUSANDS_MARK[usual]].doubtful
        if would_be_thousands and not learned:
            raise DataError(
                f"{_first_cell(would_be_thousands[0])}, could hold a decimal mark or a thousands "
                f"mark. {_advice()}"
            )
        return usual

    would_be_thousands = evidence[THOUSANDS_MARK[mark]].doubtful
    if mark == learned or not would_be_thousands:
        return mark
    proof = evidence[mark].as_decimal[0]
    at_stake = would_be_thousands[0]
    is_rare = votes < max(_CONVINCING_SHARE * len(columns[0]), _CONVINCING_CELLS)
    is_one_comma_elsewhere = mark == "," and votes == 1 and proof.name != at_stake.name
    if (is_rare and mark != usual) or is_one_comma_elsewhere:
        raise DataError(
            f"{_first_cell(proof)}, has {mark!r} as its decimal mark, which would make thousands "
            f"of {_first_cell(at_stake)}. Correct the cell. {_advice()}"
        )
    return mark


def _gather_evidence(columns: list[pd.Series], mark: str) -> _Evidence:
    evidence = _Evidence([], [])
    for column in columns:
        text = column.dropna()
        text = text[text.str.contains("[.,]")]
        is_doubtful = text.str.fullmatch(_DOUBTFUL)
        proving = text[~is_doubtful & text.str.fullmatch(number_pattern(mark))]
        if len(proving):
            evidence.as_decimal.append(proving)
        doubtful = text[is_doubtful & text.str.contains(mark, regex=False)]
        if len(doubtful):
            evidence.doubtful.append(doubtful)
    return evidence


def _first_cell(cells: pd.Series) -> str:
    return f"{cells.iloc[0]!r} in column {cells.name!r}, {cells.index.name} {cells.index[0]}"


def _advice() -> str:
    point = option("decimal", ".")
    comma = option("decimal", ",")
    return f"Say which mark is the decimal one with {point} or {comma}"
