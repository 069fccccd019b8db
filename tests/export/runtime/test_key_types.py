"""Ids and times come back in the types that they came in."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from duet_core import train
from duet_export import Forecaster
from tests.support import TINY, make_frame

DAYS = make_frame(200, "D")
PANEL = pd.concat([DAYS.assign(shop=number) for number in (10, 2)], ignore_index=True)


@pytest.fixture(scope="module")
def daily(tmp_path_factory):
    path = tmp_path_factory.mktemp("daily") / "m.pt"
    train(DAYS, path, epochs=1, **TINY)
    return path


@pytest.mark.parametrize("shop", ["int8", "Int64", "category", "string", object, float])
@pytest.mark.parametrize(
    "time",
    [
        lambda dates: dates.dt.as_unit("ns"),
        lambda dates: dates.dt.as_unit("s").dt.tz_localize("Asia/Tokyo"),
        lambda dates: dates.dt.date,
        lambda dates: dates.dt.to_period("D"),
        lambda dates: dates.astype(pd.ArrowDtype(pa.date32())),
        lambda dates: dates.astype(pd.ArrowDtype(pa.timestamp("ms"))),
        lambda dates: dates.dt.day_of_year.astype("int16"),
        lambda dates: dates - dates.min(),
    ],
)
def test_a_pandas_forecast_joins_to_its_table(daily, shop, time):
    frame = PANEL.assign(shop=PANEL.shop.astype(shop), date=time(PANEL.date))
    history = frame[frame.index % 200 < 194]
    result = Forecaster.load(daily).predict_df(history, id_column="shop")
    assert result.dtypes[["shop", "date"]].tolist() == frame.dtypes[["shop", "date"]].tolist()
    assert len(result.merge(frame, on=["shop", "date"])) == 12


@pytest.mark.parametrize("shop", [pl.UInt8, pl.String, pl.Categorical, pl.Enum(["2", "10", "7"])])
@pytest.mark.parametrize("time", [pl.Date, pl.Datetime("ms"), pl.Datetime("ns", "UTC")])
def test_a_polars_forecast_joins_to_its_table(daily, shop, time):
    frame = pl.from_pandas(PANEL).cast({"shop": pl.String}).cast({"shop": shop, "date": time})
    history = frame.filter(pl.int_range(400) % 200 < 194)
    result = Forecaster.load(daily).predict_df(history.lazy(), id_column="shop")
    assert result.select("shop", "date").schema == frame.select("shop", "date").schema
    assert len(result.join(frame, on=["shop", "date"])) == 12


def test_files_keep_their_types_too(cli, daily):
    pl.from_pandas(PANEL).cast({"date": pl.Date, "shop": pl.Int16}).write_parquet("t.parquet")
    cli("predict", daily, "t.parquet", "--id-column", "shop", "-o", "f.parquet")
    assert pq.read_schema("f.parquet").types[:2] == [pa.int16(), pa.date32()]
    for ids, first in (((10, 2), 2), (("010", "2"), "010")):
        PANEL.assign(shop=np.repeat(ids, 200)).to_csv("t.csv", index=False)
        printed = cli("predict", daily, "t.csv", "--id-column", "shop", "--format", "json").stdout
        assert json.loads(printed)[0]["shop"] == first


def test_a_forecast_is_an_ordinary_frame_that_shares_nothing(daily):
    model = Forecaster.load(daily)
    asked = {"id_column": "shop", "target": "a", "level": 80, "quantiles": [0.1]}
    expected = model.predict_df(PANEL, **asked).copy()
    changed = model.predict_df(PANEL, **asked)
    changed.columns.name = "mine"
    changed.loc[0, ["shop", "date", "a-lo-80"]] = [7, pd.Timestamp("2000"), -1.0]
    assert changed["a-q-10"].equals(expected["a-q-10"])
    pd.testing.assert_frame_equal(model.predict_df(PANEL, **asked), expected)
    assert expected.columns.name is None
