"""A bin's sum or mean is right, or is a gap, or is refused with advice that makes it right."""

import numpy as np
import pandas as pd
import pytest

from duet_core.errors import ConfigError, DataError
from duet_core.tables import latest_windows
from tests.core.tables.support import last_times, panel, read, schema_after, series

STEPS = np.arange(60 * 24)
SOLAR = series(10 + 20 * np.maximum(np.sin(2 * np.pi * (STEPS - 6) / 24), 0), "h")
LAST_THREE_DAYS = "2024-04-07"


def sales(seed=0, a_day=20, days=100, shops="abc", stamp="s"):
    """Return a list of sales in order of time, which come at random in each shop."""
    random = np.random.default_rng(seed)
    count = round(a_day * days * len(shops))
    elapsed = pd.to_timedelta(np.sort(random.random(count)) * days, "D").floor(stamp)
    columns = {"id": random.choice(list(shops), count), "y": random.integers(1, 4, count)}
    return pd.DataFrame({"time": pd.Timestamp("2024-01-01") + elapsed} | columns)


def daily_sums(frame, **options):
    return read(frame, resample="D:sum", id_column="id" if "id" in frame else None, **options)


@pytest.mark.parametrize(
    ("frame", "rule", "rows", "every"),
    [
        (SOLAR, "D:sum", 48, 24),
        (SOLAR, "D:sum", 24 * 7, 24),
        (SOLAR, "D:sum", 24 * 8, 24 * 7),
        (series(np.arange(140) % 9), "W:sum", 3, 2),
        (series(np.arange(140) % 9), "W:sum", 30, 1),
    ],
)
def test_revised_exports_are_refused_until_the_latest_is_kept(frame, rule, rows, every):
    starts = range(0, len(frame) - rows + every, every)
    exports = [frame[start : start + rows] for start in starts]
    revised = pd.concat(part.assign(y=part.y + n / 1e4) for n, part in enumerate(exports))
    with pytest.raises(DataError, match="summed twice.*--duplicates last"):
        read(revised, resample=rule)
    kept = read(revised, resample=rule, duplicates="last")
    np.testing.assert_allclose(kept.values, read(frame, resample=rule).values, atol=0.2)


@pytest.mark.parametrize("day", [30, 59])
@pytest.mark.parametrize("how", ["sum", "mean"])
@pytest.mark.parametrize("as_empty_cells", [False, True])
def test_a_day_without_its_daylight_is_a_gap(day, how, as_empty_cells):
    is_lost = (day == STEPS // 24) & (STEPS % 24 >= 6) & (STEPS % 24 <= 19)
    frame = SOLAR.assign(y=SOLAR.y.mask(is_lost)) if as_empty_cells else SOLAR[~is_lost]
    values = read(frame, resample=f"D:{how}").values[:, 0]
    assert np.count_nonzero(~np.isnan(values)) == 59
    np.testing.assert_allclose(values[~np.isnan(values)], SOLAR.y[:24].agg(how))


@pytest.mark.parametrize("how", ["sum", "mean"])
@pytest.mark.parametrize("is_kept", [STEPS % 3 == 0, STEPS % 24 > 5])
def test_a_schedule_that_lasts_is_no_gap_and_a_few_such_days_are(how, is_kept):
    for days, gaps in ((20, 0), (5, 5)):
        table = read(
            SOLAR[is_kept | (24 * (60 - days) > STEPS)], resample=f"D:{how}", rows_are="readings"
        )
        assert 60 - np.count_nonzero(~np.isnan(table.values)) == gaps


def test_a_mean_bears_one_lost_hour_and_weighs_a_repeated_one_once():
    assert read(SOLAR.drop(100), resample="D:mean").faults is None
    noon_twice = pd.concat([SOLAR, SOLAR[-14:-9]])
    np.testing.assert_allclose(read(noon_twice, resample="D:mean").values, SOLAR.y[:24].mean())
    revised = pd.concat([SOLAR, SOLAR.assign(y=1.0)])
    assert set(read(revised, resample="D:mean", duplicates="last").values[:, 0]) == {1}


@pytest.mark.parametrize("stamp", ["s", "min", "D"])
@pytest.mark.parametrize("order", ["appended", "sorted", "newest first"])
@pytest.mark.parametrize("shops", ["abc", "b"])
def test_a_copied_run_of_events_is_refused(stamp, order, shops):
    frame = sales(stamp=stamp)
    copy = frame[(frame.time >= "2024-03-20") & frame.id.isin(list(shops))]
    copied = {
        "appended": pd.concat([frame, copy]),
        "sorted": pd.concat([frame, copy]).sort_values("time"),
        "newest first": pd.concat([copy[::-1], frame[::-1]]),
    }[order]
    for options in ({}, {"rows_are": "events"}):
        with pytest.raises(DataError, match="summed twice. Remove the copy"):
            daily_sums(copied, **options)


def test_duplicates_is_advised_for_a_copy_only_where_it_loses_no_sale():
    frame = sales()
    copied = pd.concat([frame, frame[frame.time >= LAST_THREE_DAYS]])
    with pytest.raises(DataError, match="--duplicates first"):
        daily_sums(copied)
    kept = daily_sums(copied, duplicates="first")
    np.testing.assert_allclose(kept.values, daily_sums(frame).values, atol=3)

    by_day = sales(stamp="D")
    with pytest.raises(DataError, match=r"Remove the copy$"):
        daily_sums(pd.concat([by_day, by_day[by_day.time >= LAST_THREE_DAYS]]))


def test_a_list_that_is_double_throughout_may_be_called_real():
    frame = sales(a_day=2)
    with pytest.raises(DataError, match="--rows-are events"):
        daily_sums(pd.concat([frame, frame]))
    doubled = daily_sums(pd.concat([frame, frame]), rows_are="events")
    assert doubled.values.sum() == 2 * daily_sums(frame).values.sum()


@pytest.mark.parametrize("stamp", ["s", "h", "D"])
@pytest.mark.parametrize("a_day", [0.2, 1, 2, 6, 50])
@pytest.mark.parametrize("order", ["time", "shop", "none"])
def test_a_plain_list_of_events_needs_no_flag(stamp, a_day, order):
    frame = sales(1, a_day, stamp=stamp)
    frame = {
        "time": frame,
        "shop": frame.sort_values("id"),
        "none": frame.sample(frac=1, random_state=0),
    }[order]
    table = daily_sums(frame)
    sums = frame.groupby(["id", frame.time.dt.floor("D")]).y.sum()
    places = [table.ids[table.entity_of_row], table.axis.times(table.ticks)]
    expected = sums.reindex(pd.MultiIndex.from_arrays(places), fill_value=0)
    np.testing.assert_array_equal(table.values[:, 0], expected)
    assert table.values.sum() >= 0.98 * frame.y.sum()


@pytest.mark.parametrize("stamp", ["s", "D"])
@pytest.mark.parametrize("silence", [("04-07", "04-10"), ("04-09", "04-10"), ("04-05", "04-08")])
@pytest.mark.parametrize("raw", [False, True])
def test_a_silence_far_beyond_a_shops_habit_is_a_gap(stamp, silence, raw):
    frame = sales(stamp=stamp)
    first, end = (pd.Timestamp(f"2024-{day}") for day in silence)
    frame = frame[~(frame.time.between(first, end, "left") & (frame.id == "b"))]
    with pytest.raises(
        DataError, match=f"in 'b' has no row at {first.date()}.*--fill-zero.*--fill "
    ):
        latest_windows(daily_sums(frame, raw=raw), 14)

    zeros = daily_sums(frame, raw=raw, fill_zero=True)
    unknown = daily_sums(frame, raw=raw, fill=True)
    assert last_times(zeros) == last_times(unknown) == ["2024-04-09"] * 3
    assert np.count_nonzero(zeros.values == 0) == (end - first).days
    assert np.nanmin(unknown.values) > 0


def test_closed_sundays_a_holiday_and_habitual_stock_outs_are_zeros():
    frame = sales()
    day = frame.time.dt.day_of_year
    is_closed = (frame.time.dt.day_of_week == 6) | (day == 45)
    is_out_of_stock = (frame.id == "b") & (day % 20 < 3)
    table = daily_sums(frame[~(is_closed | is_out_of_stock)])
    assert table.faults is None
    assert table.entity(0).values[[6, 44], 0].tolist() == [0, 0]


def test_rows_in_doubt_are_asked_about_and_each_answer_is_obeyed_and_remembered():
    frame = series(np.arange(120) % 11 + 5)[np.arange(120) % 6 != 2]
    with pytest.raises(DataError, match="--rows-are events.*--rows-are readings"):
        daily_sums(frame)
    for kind, value in (("events", 0), ("readings", np.nan)):
        table = daily_sums(frame, rows_are=kind)
        np.testing.assert_array_equal(table.values[2::6, 0], value)
        np.testing.assert_array_equal(read(frame, schema_after(table)).values, table.values)


def test_a_short_table_is_of_the_kind_that_the_model_was_trained_on():
    readings = series(np.arange(60) % 7)
    few = readings.iloc[[0, 1, 3, 6]]
    assert np.isnan(read(few, schema_after(daily_sums(readings))).values).sum() == 3
    assert not np.isnan(daily_sums(few).values).any()


def test_best_sellers_do_not_make_readings_of_a_list_of_sales():
    random = np.random.default_rng(0)
    rates = {"a": 9, "b": 8, "c": 0.4}
    frame = panel(**{name: series(random.poisson(rate, 100)) for name, rate in rates.items()})
    assert daily_sums(frame[frame.y > 0]).faults is None


@pytest.mark.parametrize("options", [{}, {"resample": "D"}])
def test_a_kind_of_rows_needs_bins(options):
    with pytest.raises(ConfigError, match="--rows-are.*--resample D:sum"):
        read(SOLAR, rows_are="events", **options)


def test_a_receipts_number_is_not_summed_and_rows_can_be_counted():
    lines = sales(a_day=5).assign(receipt=lambda frame: 5000 + frame.index // 2 * 3)
    assert daily_sums(lines).channels == ("y",)
    assert daily_sums(lines, columns=["y", "receipt"]).channels == ("y", "receipt")
    with pytest.raises(DataError, match="'receipt' only rises.*--resample D:count"):
        daily_sums(lines.drop(columns="y"))
    for frame in (lines, lines[["time", "id"]], lines.assign(till="left")):
        counts = read(frame, resample="D:count", id_column="id")
        assert counts.channels == ("count",)
        np.testing.assert_array_equal(counts.values, daily_sums(lines.assign(y=1)).values)
    np.testing.assert_array_equal(read(lines, schema_after(counts)).values, counts.values)


def test_a_meter_is_not_summed():
    meter = SOLAR.assign(y=SOLAR.y.cumsum())
    with pytest.raises(DataError, match="'y' only rises.*--resample D:last"):
        daily_sums(meter)
    np.testing.assert_array_equal(read(meter, resample="D:last").values[:, 0], meter.y[23::24])


def priced_sales(shops):
    frame = sales(a_day=12, shops=shops, stamp="D")
    return frame.assign(y=np.random.default_rng(0).uniform(1, 50, len(frame)).round(2))


@pytest.mark.parametrize("order", ["time", "newest first", "shop"])
@pytest.mark.parametrize("exported_early", [0, 2])
def test_exports_that_overlap_within_one_date_are_refused(order, exported_early):
    frame = priced_sales("ab")
    # Each shop has enough rows for a copy, and so few that their even counts could be chance.
    rows_of_shops = pd.crosstab(frame.time, frame.id)
    date = rows_of_shops.index[rows_of_shops.isin([10, 11]).all(axis=1)][0]
    day = frame[frame.time == date]
    first_export = frame[: day.index[-1] + 1 - exported_early]
    copied = pd.concat([first_export, frame[day.index[0] :]])
    copied = {
        "time": copied,
        "newest first": copied[::-1],
        "shop": copied.sort_values("id", kind="stable"),
    }[order]
    with pytest.raises(DataError, match=f"from {date} to {date} .*summed twice"):
        daily_sums(copied)


def test_a_few_repeated_rows_within_one_date_are_sales():
    frame = priced_sales("a")
    repeated = pd.concat([frame[:7], frame])
    assert daily_sums(repeated).values.sum() == pytest.approx(repeated.y.sum())


def test_a_rota_that_often_repeats_within_a_date_is_no_copy():
    shifts = pd.DataFrame({"id": list("abcdefghij") * 2, "y": 8})
    rota = pd.DataFrame({"time": pd.date_range("2024-01-01", periods=60)}).merge(shifts, "cross")
    worked = rota.drop(rota.index[19::40])
    assert daily_sums(worked, rows_are="events").values.sum() == worked.y.sum()


def hourly_sums_without(first, end, **options):
    frame = sales(a_day=480, days=35, shops="a").drop(columns="id")
    is_lost = frame.time.between(pd.Timestamp(first), pd.Timestamp(end), "left")
    return read(frame[~is_lost], resample="h:sum", **options)


@pytest.mark.parametrize(("end", "hours"), [("2024-01-30 16:00", 6), ("2024-02-01 09:00", 47)])
def test_a_silence_of_the_whole_table_that_cuts_into_a_busy_day_is_a_gap(end, hours):
    table = hourly_sums_without("2024-01-30 10:00", end)
    assert np.count_nonzero(np.isnan(table.values)) == hours
    with pytest.raises(DataError, match="has no row at 2024-01-30 10:00.*--fill-zero.*--fill "):
        latest_windows(table, 24 * 7)
    closed = hourly_sums_without("2024-01-30 10:00", end, fill_zero=True)
    assert np.count_nonzero(closed.values == 0) == hours


def test_whole_days_without_a_row_are_named_as_holidays_unless_a_row_is_empty(caplog):
    table = hourly_sums_without("2024-01-30", "2024-02-01")
    assert np.count_nonzero(table.values == 0) == 48
    assert "count as holidays with a sum of 0, last at 2024-01-31 23:00" in caplog.text

    frame = sales(shops="a").drop(columns="id")
    lost = frame[frame.time.dt.day_of_year != 45]
    empty_row = series([np.nan], start="2024-02-14")
    assert daily_sums(lost).values[44, 0] == 0
    assert np.isnan(daily_sums(pd.concat([lost, empty_row])).values[44, 0])
