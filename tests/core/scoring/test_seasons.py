"""The choice of a table's seasons."""

import numpy as np
import pandas as pd
import pytest

from duet_core.scoring.seasons import Seasons, choose_seasons
from duet_core.table_options import TableOptions
from duet_core.tables import read_table

DAILY = Seasons(7, 364)


def noise(rows, seed=0):
    return np.random.default_rng(seed).normal(size=rows)


def frame(values, freq="D", **columns):
    if freq is None:
        return pd.DataFrame({"y": values, **columns})
    times = pd.date_range("2021-01-04", periods=len(values), freq=freq)
    return pd.DataFrame({"ds": times, "y": values, **columns})


def chosen(rows, known=(), horizon=14, **options):
    return choose_seasons(read_table(rows, TableOptions(**options), known=known), horizon)


SHAPES = {
    "sawtooth": lambda phase: phase,
    "shifts": lambda phase: 1.0 * (phase < 0.5),
    "wave": lambda phase: np.sin(2 * np.pi * phase) / 2,
    "payday": lambda phase: 3.0 * (phase == 0),
}


def cycle(period, rows, shape="sawtooth"):
    return 100 + 30 * SHAPES[shape](np.arange(rows) % period / period)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("period", [8, 10, 14, 28])
@pytest.mark.parametrize("spread", [0, 3])
def test_a_period_that_is_not_the_calendars_is_found(period, shape, spread):
    found = chosen(frame(cycle(period, 300, shape) + spread * noise(300)))
    assert found.season == period
    assert found.long_season % period == 0
    assert not found.follows_day_of_month


def test_a_period_of_25_minutes_is_found():
    assert chosen(frame(cycle(25, 5000) + 3 * noise(5000), "min")) == Seasons(25, 0)


def test_a_period_shows_through_gaps_outliers_and_a_trend():
    values = cycle(10, 300) + 0.5 * np.arange(300) + 3 * noise(300)
    values[[40, 171, 250]] = 1e5
    values[1:-1][noise(298, seed=1) > 1] = np.nan
    assert chosen(frame(values), fill=True).season == 10


@pytest.mark.parametrize("seed", range(5))
def test_ordinary_tables_keep_the_calendars_seasons(seed):
    counts = np.random.default_rng(seed).poisson(0.2, 500) * 1.0
    histories = [noise(500, seed), counts, cycle(7, 500) + noise(500, seed).cumsum()]
    assert [chosen(frame(values)) for values in histories] == [DAILY] * 3


@pytest.mark.parametrize("rows", [2, 5, 12, 13, 200])
@pytest.mark.parametrize("slope", [0, 0.1])
def test_a_line_has_no_period_at_any_length(rows, slope):
    values = 5 + slope * np.arange(rows)
    assert chosen(frame(values)) == DAILY
    assert chosen(frame(values, None)) == Seasons(1, 0)


def test_rows_without_dates_get_their_day_and_their_week():
    hours = np.arange(24 * 70)
    values = cycle(24, len(hours), "wave") - 15 * (hours // 24 % 7 >= 5) + noise(len(hours))
    assert chosen(frame(values, None)) == Seasons(24, 168)


def test_a_panel_shares_a_period_that_one_item_would_hide():
    items = [
        frame(2.0**n * (cycle(10, 60 + n) + 15 * noise(60 + n, n))).assign(item=f"i{n}")
        for n in range(40)
    ]
    assert chosen(pd.concat(items), id_column="item").season == 10


def test_only_the_marked_rows_are_read():
    table = read_table(frame(np.concatenate([cycle(8, 150), cycle(11, 450)])))
    assert choose_seasons(table, 7, table.step_of_row < 150).season == 8
    assert choose_seasons(table, 7).season == 11


def test_a_regular_offer_that_is_known_is_no_season():
    offer = 1.0 * (np.arange(300) % 10 == 0)
    rows = frame(cycle(7, 300) / 5 + 80 * offer + noise(300), offer=offer)
    assert chosen(rows, columns=["y"]).season == 10
    assert chosen(rows, known=["offer"]) == DAILY


@pytest.mark.parametrize(("freq", "rows"), [("D", 480), ("D", 1130), ("B", 350), ("h", 8000)])
def test_an_effect_of_the_day_of_the_month_is_reported(freq, rows):
    table = frame(100 + 5 * noise(rows), freq)
    assert not chosen(table).follows_day_of_month
    calendar = chosen(table)
    table["y"] += 200 * (table.ds.dt.day == 1)
    assert chosen(table) == calendar._replace(follows_day_of_month=True)


def test_a_cycle_of_30_days_is_not_taken_for_the_month():
    assert chosen(frame(cycle(30, 400, "wave") + noise(400))) == Seasons(30, 0)
