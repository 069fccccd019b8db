"""A frame's index and pandas' own lists of names mean what plain columns and lists do."""

import numpy as np
import pandas as pd
import pytest

from tests.core.tables.support import panel, read, series

WIDE = series([3, 0, 4, 1], z=[5.0, 9, 2, 6], k=[7.0, 3, 8, 8])


@pytest.mark.parametrize("listed", [pd.Index, pd.Series, np.array, iter])
def test_names_and_values_may_come_in_any_iterable(listed):
    assert read(WIDE, columns=listed(["z", "y"])).channels == ("z", "y")
    assert read(WIDE, exclude=listed(["z", "k"])).channels == ("y",)
    assert np.isnan(read(WIDE, missing=listed([0, 1])).values[:, 0]).tolist() == [0, 1, 0, 1]


def test_a_level_of_the_index_counts_though_another_is_a_column_too():
    newest_first = panel(a=series([1, 2, 3]), b=series([4, 5, 6]))[::-1]
    frame = newest_first.set_index(["id", "time"], drop=False).drop(columns="time")
    table = read(frame, id_column="id")
    assert table.time_column == "time"
    assert table.values[:, 0].tolist() == [1, 2, 3, 4, 5, 6]


def test_times_in_an_unnamed_level_keep_joined_frames_from_being_one_series():
    shop = series([1, 2, 3]).set_index("time").rename_axis(None)
    table = read(pd.concat({"a": shop, "b": shop}), id_column="level_0")
    assert table.ids.tolist() == ["a", "b"]
    assert table.axis.frequency == "D"
