"""Windows and scalers over rows in which NaN marks an absent cell."""

import numpy as np

from duet_core.data.schema import Scaler
from duet_core.data.windows import Windows

NAN = np.nan


def test_the_scaler_measures_only_the_readings():
    scaler = Scaler.fit(np.array([[1, 7, NAN], [NAN, NAN, NAN], [5, 7, NAN]]))
    assert scaler.mean.tolist() == [3, 7, 0]
    assert scaler.std.tolist() == [2, 1, 1]


def test_each_entity_is_measured_on_its_own_readings():
    values = np.array([[NAN, NAN], [1, NAN], [3, NAN], [10, 4], [NAN, 4], [30, 4]])
    known = np.array([[NAN, NAN], [1, 0], [1, 0], [1, 0], [NAN, 1], [1, 0]])
    entity = np.repeat([0, 1], 3)
    windows = Windows(values, np.array([0, 3]), 2, 1, known=known, entity=entity)
    mean, spread = windows.entity_moments()
    np.testing.assert_array_equal(mean, [[2, NAN], [20, 4]])
    np.testing.assert_array_equal(spread, [[1, NAN], [10, 0]])
    assert windows.constant_known().tolist() == [True, False]


def test_compact_windows_hold_the_same_cells_in_fewer_rows():
    values = np.arange(40.0).reshape(20, 2)
    windows = Windows(values, np.array([2, 3, 14]), 3, 2, entity=np.repeat([0, 1], 10))
    compact = windows.compact()
    assert len(compact.values) == 11
    np.testing.assert_array_equal(compact.past(), windows.past())
    np.testing.assert_array_equal(compact.future(), windows.future())
    assert compact.entities().tolist() == [0, 0, 1]
