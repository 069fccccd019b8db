"""The tables and units that the reports share."""

from collections.abc import Mapping, Sequence
from typing import Any

# This is a row of a table, or a part of a report that is read by a varying key.
Fields = Mapping[str, Any]

# A list of channels or entities is cut off here, so that a report fits on a screen.
MOST_ROWS = 30

# These are the headings of a band's scores, and their keys in a report.
BAND_COLUMNS = {
    "coverage %": "coverage",
    "below %": "below",
    "above %": "above",
    "width": "width",
    "raw_width": "raw_width",
    "score": "score",
}


def table(rows: Sequence[Fields], name_columns: int = 1) -> str:
    """Lay out rows as a text table, under a blank line. Their keys are its headings.

    The first `name_columns` columns hold names, which stay as they are even if they are numbers.
    """
    from tabulate import tabulate

    text = tabulate(
        rows, "keys", floatfmt=".4g", missingval="-", disable_numparse=list(range(name_columns))
    )
    return f"\n{text}"


def pick(fields: Fields, *keys: str) -> dict[str, Any]:
    """Return these fields as cells, each headed by its key."""
    return {key: fields[key] for key in keys}


def headed(fields: Fields, key_of_heading: Mapping[str, str]) -> dict[str, Any]:
    """Return some fields as cells, under other headings than their keys."""
    return {heading: fields[key] for heading, key in key_of_heading.items()}


def in_words(key: str) -> str:
    """Spell a report's key as words, as in "seasonal naive"."""
    return key.replace("_", " ")


def megabytes(size: int) -> str:
    """Spell a file's size."""
    return f"{size / 1e6:.2f} MB"
