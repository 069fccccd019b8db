"""Reading one sheet of a workbook as CSV, so that its titles and notes are found as in any file."""

import csv
import io
from typing import Any

from duet_core.data.names import locate, match_key
from duet_core.errors import DataError
from duet_core.extras import require_extras
from duet_core.messages import listing, option
from duet_core.tables.context import ReadContext

_ZIP_SIGNATURE = b"PK\x03\x04"  # xlsx and ods files are zip archives.
_XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"


def is_workbook(content: bytes) -> bool:
    """Tell whether a file starts as a workbook does."""
    return content.startswith((_ZIP_SIGNATURE, _XLS_SIGNATURE))


def sheet_as_csv(content: bytes, context: ReadContext) -> str:
    """Return the sheet that is named or remembered, or else the only one that has cells."""
    with require_extras():
        import python_calamine as calamine
    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheet = book.get_sheet_by_name(_choose_sheet(book, context))
        # With its empty rows kept, the sheet's row numbers are the text's line numbers.
        rows = sheet.to_python(skip_empty_area=False)
    except calamine.CalamineError as error:
        raise DataError(
            f"the table is a damaged workbook, or an archive that must be unpacked ({error})"
        ) from error
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_as_shown, row) for row in rows)
    return text.getvalue()


def _choose_sheet(book: Any, context: ReadContext) -> str:
    names: list[str] = book.sheet_names
    if context.given.sheet is not None:
        (place,) = locate([context.given.sheet], names, "sheet")
        return names[place]
    remembered = context.remembered.sheet
    for name in names:
        if remembered and match_key(name) == match_key(remembered):
            return name
    filled = [name for name in names if book.get_sheet_by_name(name).height]
    if len(filled) > 1:
        raise DataError(
            f"the workbook has the sheets {listing(filled)}; choose one with {option('sheet')}"
        )
    return filled[0] if filled else names[0]


def _as_shown(cell: object) -> object:
    """Write a whole number without decimals, since a workbook holds ids and years as floats."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell
