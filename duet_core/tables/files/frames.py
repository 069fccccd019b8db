"""Taking the columns of a pandas or Polars frame, without copying their cells."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from duet_core.data.names import clean_name
from duet_core.errors import DataError
from duet_core.tables.values.cells import Cells, Column


def from_pandas(frame: pd.DataFrame) -> Cells:
    """Return a frame's columns, after those of its index that hold times or ids."""
    if isinstance(frame.columns, pd.MultiIndex):
        raise DataError("the frame has several levels of column names; flatten them to one")
    named_columns = zip(frame.columns.tolist(), _arrays_of(frame), strict=True)
    return _as_cells([*_index_as_columns(frame), *named_columns], len(frame.index))


def _arrays_of(frame: pd.DataFrame) -> Iterable[Any]:
    """Return each column's cells.

    Making a Series of each column takes longer than forecasting a small table. pandas gives the
    arrays without one only by a private method, so the public way serves if that is ever gone.
    """
    if iterate := getattr(pd.DataFrame, "_iter_column_arrays", None):
        return map(_protected, iterate(frame))
    return (series for _, series in frame.items())


def _protected(cells: Any) -> Any:
    """Return a read-only NumPy view where NumPy has the type, since the frame is the user's."""
    if not isinstance(cells.dtype, np.dtype):
        return cells
    view = np.asarray(cells).view()
    view.setflags(write=False)
    return view


def from_polars(frame: Any) -> Cells:
    """Return the columns of a Polars frame. A lazy one is collected."""
    if not hasattr(frame, "collect_schema"):
        raise DataError("a Polars frame needs Polars 1.0 or newer")
    if hasattr(frame, "collect"):
        frame = frame.collect()
    return _as_cells(zip(frame.columns, frame.get_columns(), strict=True), frame.height)


def _index_as_columns(frame: pd.DataFrame) -> list[tuple[Any, Any]]:
    index = frame.index
    if isinstance(index, pd.RangeIndex) and index.name is None:
        return []
    if isinstance(index, pd.MultiIndex):
        return _levels_as_columns(index, frame.columns)
    if index.name:
        # An index can be set without dropping its column.
        return [] if index.name in frame.columns else [(index.name, index)]
    if index.dtype.kind in "biuf":
        # An unnamed index of numbers only counts rows.
        return []
    # Dates are known by their looks, but durations are taken for the time only by their name.
    is_duration = index.dtype.kind == "m"
    return [("time" if is_duration else "", index)]


def _levels_as_columns(index: pd.MultiIndex, columns: "pd.Index[Any]") -> list[tuple[Any, Any]]:
    """Return the levels that are not columns too, unless none of them has a name or times."""
    levels = [place for place, name in enumerate(index.names) if not (name and name in columns)]
    has_name = any(index.names[place] for place in levels)
    has_time = any(
        isinstance(index.levels[place], pd.DatetimeIndex | pd.PeriodIndex) for place in levels
    )
    if not (has_name or has_time):
        return []
    return [
        (index.names[place] or f"level_{place}", index.get_level_values(place)) for place in levels
    ]


def _as_cells(named_columns: Iterable[tuple[Any, Any]], rows: int) -> Cells:
    lines = pd.RangeIndex(1, rows + 1, name="row")
    return Cells([Column(clean_name(name), values, lines) for name, values in named_columns], lines)
