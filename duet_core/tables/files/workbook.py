"""A workbook's sheet as CSV text, so that titles and headers are found as in any other file."""

import csv
import io
from typing import Any

from duet_core.data.names import locate, match_key
from duet_core.errors import DataError, listing
from duet_core.imports import require_extras
from duet_core.tables.context import ReadContext


def is_workbook(content: bytes) -> bool:
    """Tell whether these bytes begin as a spreadsheet's file does."""
    return content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0"))  # xlsx and ods; xls


def sheet_as_csv(content: bytes, context: ReadContext) -> str:
    """Return the chosen sheet of a workbook as CSV text."""
    with require_extras():
        import python_calamine as calamine
    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        name = _choose_sheet(book, context)
        rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
    except calamine.CalamineError as error:
        raise DataError(
            f"the table is a damaged workbook, or an archive that must be unpacked ({error})"
        ) from error
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_plain, row) for row in rows)
    return text.getvalue()


def _choose_sheet(book: Any, context: ReadContext) -> str:
    names: list[str] = book.sheet_names
    if context.given.sheet is not None:
        return names[locate([context.given.sheet], names, "sheet")[0]]
    for name in names:
        if context.remembered.sheet and match_key(name) == match_key(context.remembered.sheet):
            return name
    filled = [name for name in names if book.get_sheet_by_name(name).height]
    if len(filled) > 1:
        raise DataError(f"the workbook has the sheets {listing(filled)}; choose one with --sheet")
    return (filled or names)[0]


def _plain(cell: object) -> object:
    """A workbook holds every number as a float, ids and years too."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell
