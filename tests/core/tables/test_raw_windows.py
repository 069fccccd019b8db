"""For a model that takes NaN, nothing is made up, and only an absent row needs a flag."""

import numpy as np
import pytest

from duet_core.data.schema import Split
from duet_core.errors import DataError
from duet_core.tables import as_filled_and_padded, known_ahead, latest_windows, windows_in
from tests.core.tables.support import last_times, panel, read, schema_after, series

NAN = np.nan
WAVE = series(np.arange(40) % 7 + 10)


def with_value(frame, rows, value, column="y"):
    frame = frame.copy()
    frame.loc[rows, column] = value
    return frame


@pytest.mark.parametrize("value", [NAN, -9999])
@pytest.mark.parametrize("fill", [None, True])
def test_an_empty_cell_or_a_sentinel_goes_in_as_nan_and_is_counted(value, fill, caplog):
    table = read(with_value(WAVE, [36, 37], value), raw=True, fill=fill)
    windows = latest_windows(table, 5)
    np.testing.assert_array_equal(windows.past()[0, :, 0], [10, NAN, NAN, 13, 14])
    assert windows.history_observed() is None
    assert "2 cells have no value (most in 'y': 2)" in caplog.text


@pytest.mark.parametrize("frame", [WAVE.drop(37), with_value(WAVE, 37, np.inf)])
def test_an_absent_row_or_an_infinity_needs_fill_which_leaves_nan(frame):
    with pytest.raises(DataError, match="2024-02-07.*--fill forecasts without it"):
        latest_windows(read(frame, raw=True), 5)
    with pytest.raises(DataError, match="2024-02-07"):
        windows_in(read(frame, raw=True), 5, 2, Split(), "test")
    history = latest_windows(read(frame, raw=True, fill=True), 5).past()
    np.testing.assert_array_equal(history[0, :, 0], [10, 11, NAN, 13, 14])


def test_a_repeated_time_is_still_refused():
    with pytest.raises(DataError, match="more than once"):
        latest_windows(read(WAVE.iloc[[*range(40), 38]], raw=True, fill=True), 5)


def test_a_series_that_starts_late_in_a_long_table_needs_no_flag():
    table = read(panel(a=WAVE, b=WAVE[37:]), raw=True, series_column="id", value_column="y")
    np.testing.assert_array_equal(latest_windows(table, 4).past()[0, :, 1], [NAN, 12, 13, 14])


def test_a_short_entity_gets_leading_nans_in_its_latest_window():
    priced = WAVE.assign(price=np.arange(40.0) % 9)
    frame = panel(new=priced[38:], old=priced)
    schema = schema_after(read(frame, id_column="id", known=["price"]))
    table = read(frame, schema, raw=True)
    windows = latest_windows(table, 4)
    assert windows.entities().tolist() == [0, 1]
    np.testing.assert_array_equal(windows.past()[..., 0], [[NAN, NAN, 13, 14], [11, 12, 13, 14]])
    future = series([0], start="2024-02-10", price=9.0)
    known, _ = known_ahead(table, windows.entities(), 4, 1, future)
    np.testing.assert_array_equal(known[..., 0], [[NAN, NAN, 2, 3, 9], [0, 1, 2, 3, 9]])
    with pytest.raises(DataError, match="'new' has 2 rows, and the model needs 4"):
        latest_windows(read(frame, schema, raw=True, pad=False), 4)


def test_training_windows_have_leading_nans_and_never_another_entitys_rows():
    frame = panel(a=series(np.arange(6) % 5 + 1), b=series(100 + np.arange(6) % 5))
    table = read(frame, id_column="id", raw=True).for_lookback(5)
    windows = windows_in(table, 5, 2, Split(), "all")
    assert windows.padding is None
    expected = [[NAN, NAN, 1, 2, 3], [NAN, 1, 2, 3, 4]]
    np.testing.assert_array_equal(windows.past()[..., 0], [*expected, *np.add(expected, 99)])
    assert windows.outcomes()[:2, :, 0].tolist() == [[4, 5], [5, 1]]


def test_a_window_is_left_out_only_if_it_has_nothing_to_teach():
    frame = with_value(WAVE.assign(price=np.arange(40.0) % 9), range(20, 24), NAN)
    frame = with_value(frame, 30, NAN, "price")
    table = read(frame, schema_after(read(frame, known=["price"])), raw=True)
    origins = windows_in(table, 10, 2, Split(), "all").starts + 10
    assert sorted(set(range(10, 39)) - set(origins)) == [20, 21, 22, 29, 30]


def test_skip_invalid_still_leaves_out_an_entity_with_an_empty_cell(caplog):
    frame = panel(a=with_value(WAVE, 37, NAN), b=WAVE, c=with_value(WAVE, range(38), NAN))
    table = read(frame, id_column="id", raw=True, skip_invalid=True)
    assert latest_windows(table, 5).entities().tolist() == [1, 2]
    assert "skipped: channel 'y' in 'a' is empty" in caplog.text
    with pytest.raises(DataError, match="Without --skip-invalid, the model takes empty cells"):
        latest_windows(table.entity(0), 5)


def test_stale_and_dead_series_are_named(caplog):
    frame = WAVE.assign(stale=WAVE.y.mask(WAVE.index > 35), recent=WAVE.y.mask(WAVE.index > 36))
    latest_windows(read(frame.assign(dead=WAVE.y.mask(WAVE.index > 9)), raw=True), 20, horizon=3)
    assert "'stale' has had no reading for over 3 steps" in caplog.text
    assert "'dead' has no reading in its last 20 rows" in caplog.text
    assert "'recent'" not in caplog.text


def test_an_empty_last_cell_keeps_an_entity_in_step_with_its_panel():
    frame = panel(a=with_value(WAVE, 39, NAN), b=WAVE)
    assert last_times(read(frame, id_column="id", raw=True)) == ["2024-02-09"] * 2


def test_a_raw_table_can_be_turned_into_the_one_that_a_linear_head_reads():
    frame = panel(a=with_value(WAVE, 37, NAN).drop(20), b=WAVE[30:])
    turned = as_filled_and_padded(read(frame, id_column="id", raw=True, fill=True))
    direct = read(frame, id_column="id", fill=True, pad=True)
    np.testing.assert_array_equal(turned.observed, direct.observed)
    np.testing.assert_array_equal(*(latest_windows(table, 30).past() for table in (turned, direct)))


@pytest.mark.parametrize("ignore_time", [False, True])
def test_a_sample_of_entities_is_split_at_the_whole_tables_times(ignore_time):
    frame = panel(a=WAVE, b=WAVE[10:35], c=WAVE[20:])
    table = read(frame, id_column="id", raw=True, ignore_time=ignore_time)
    sample = table.take_entities(np.array([1])).for_lookback(8)
    whole = windows_in(table.for_lookback(8), 8, 2, Split(), "train")
    expected = whole[np.flatnonzero(whole.entities() == 1)].past()
    assert len(expected)
    np.testing.assert_array_equal(windows_in(sample, 8, 2, Split(), "train").past(), expected)
