"""Public holidays follow their region's clock, weekend and records."""

import numpy as np
import pandas as pd
import pytest

from duet_core.data.calendar import look_up
from duet_export import DataError
from tests.support import FIXTURES

FLAGS = ("--lookback", 12, "--horizon", 3, "--epochs", 1, "--width", 8, "--layers", 1)


def test_holidays_need_the_clock_of_their_region(cli):
    arguments = ("train", FIXTURES / "faults/utc-holiday.csv", *FLAGS, "--holidays", "AU-NSW")
    cli(*arguments, fails="--timezone")
    cli(*arguments, "--timezone", "UTC+10:00")


def test_holidays_end_where_their_list_does_and_weekends_are_the_regions():
    days = np.arange("2024-01-01", "2026-01-01", dtype="datetime64[D]")
    for region in ("LK", "IN", "US"):
        found = look_up(region, days)
        counts = pd.Series([day.year for day in found.dates]).value_counts()
        assert counts[found.last_year] >= 0.6 * counts[2025]
    assert found.last_year >= 2035
    assert look_up("MY-02", days).weekend == (4, 5)
    with pytest.raises(DataError, match="no holidays of UA"):
        look_up("UA", days)
