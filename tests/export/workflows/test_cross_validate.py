from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from utilsforecast.evaluation import evaluate
from utilsforecast.losses import coverage, mae, mase

import duet_export
from duet_export import ConfigError, DataError
from duet_export.workflows.cross_validate import cross_validate
from tests.support import TINY, make_frame, python


def item(name, days, size=1):
    noise = np.random.default_rng(days).normal(size=days)
    values = size * (100 + 20 * np.sin(2 * np.pi * np.arange(days) / 7) + noise)
    times = pd.date_range("2021-01-04", periods=days)
    return pd.DataFrame({"unique_id": name, "ds": times, "y": values})


PANEL = pd.concat([item(7, 200), item(8, 170, 10), item(9, 190)], ignore_index=True)


@pytest.fixture(scope="module")
def folds():
    return cross_validate(PANEL, 7, folds=3, level=[95, 80], minutes=0)


def test_cutoffs_count_back_from_each_items_own_end(folds):
    assert folds.unique_id.value_counts().to_dict() == {7: 21, 8: 21, 9: 21}
    for name, rows in PANEL.groupby("unique_id"):
        scored = folds[folds.unique_id == name]
        assert list(scored.ds) == list(rows.ds[-21:])
        assert list(scored.cutoff) == list(rows.ds.iloc[[-22, -15, -8]].repeat(7))
        np.testing.assert_allclose(scored.y, rows.y[-21:])


def test_utilsforecast_scores_the_frame_as_it_is(folds):
    bounds = ["DUET-lo-95", "DUET-lo-80", "DUET-hi-80", "DUET-hi-95"]
    assert list(folds) == ["unique_id", "ds", "cutoff", "y", "DUET", *bounds]
    scores = evaluate(folds, [mae, coverage], level=[80])
    assert list(scores) == ["unique_id", "cutoff", "metric", "DUET"]
    means = scores.groupby("metric").DUET.mean()
    assert means["mae"] == pytest.approx((folds.DUET - folds.y).abs().mean())
    is_held = folds.y.between(folds["DUET-lo-80"], folds["DUET-hi-80"])
    assert means["coverage_level80"] == pytest.approx(is_held.mean())
    # The ids keep their type, so the user's frame gives the scale.
    scaled = evaluate(folds, [partial(mase, seasonality=1)], train_df=PANEL)
    assert scaled.DUET.max() < 0.3


def test_a_fold_is_the_forecast_from_the_rows_before_its_cutoff(folds):
    history = PANEL[PANEL.groupby("unique_id").cumcount(ascending=False) >= 14]
    expected = duet_export.forecast(history, 7, level=80)
    fold = expected.merge(folds, on=["unique_id", "ds"], suffixes=("", "-actual"))
    assert len(fold) == 21
    np.testing.assert_allclose(fold.DUET, fold.y, rtol=1e-5)
    np.testing.assert_allclose(fold["DUET-hi-80"], fold["y-hi-80"], rtol=1e-5)


def test_a_trained_fold_knows_nothing_of_later_rows(caplog):
    frame = make_frame(200, names=["y", "offer"])
    changed = frame.assign(y=frame.y.mask(frame.index >= 194, 100 * frame.y))
    settings = TINY | {"epochs": 1, "known": "offer", "folds": 1, "progress": False}
    first, second = (cross_validate(rows, level=80, **settings) for rows in (frame, changed))
    pd.testing.assert_frame_equal(first.drop(columns="y"), second.drop(columns="y"))
    assert "has seen" not in caplog.text


def test_each_channel_is_a_series_with_its_own_name():
    wide = make_frame(60, names=["a", "b"]).assign(b=lambda rows: 100 * rows.b)
    made = cross_validate(wide, 3, folds=2, minutes=0)
    assert list(made.unique_id) == ["a"] * 6 + ["b"] * 6
    np.testing.assert_allclose(made.y, [*wide.a[-6:], *wide.b[-6:]])
    np.testing.assert_allclose(made.DUET, made.y, rtol=0.2)

    panel = pl.from_pandas(pd.concat([wide.assign(shop="x"), wide.assign(shop="z")]))
    made = cross_validate(panel, 3, folds=1, minutes=0, id_column="shop", quantiles=[0.25])
    assert made["unique_id"].unique(maintain_order=True).to_list() == [
        f"{shop} / {name}" for shop in "xz" for name in "ab"
    ]
    assert made.columns[-3:] == ["DUET", "DUET-q-25", "DUET-q-50"]


def test_an_item_that_is_too_young_for_a_fold_is_named_once(caplog):
    made = cross_validate(pd.concat([item("old", 60), item("new", 12)]), 7, minutes=0)
    assert made.unique_id.value_counts().to_dict() == {"old": 21, "new": 7}
    assert caplog.text.count("a fold has too few rows in 'new'") == 1


def test_rows_cut_the_table_before_the_folds_do():
    cut = cross_validate(PANEL, 7, folds=1, minutes=0, rows=180)
    expected = cross_validate(PANEL.groupby("unique_id").head(180), 7, folds=1, minutes=0)
    pd.testing.assert_frame_equal(cut, expected)


def test_a_mistake_names_its_cause():
    with pytest.raises(DataError, match="too few of 200 rows"):
        cross_validate(PANEL, 20, folds=10)
    with pytest.raises(ConfigError, match="folds= takes a whole number"):
        cross_validate(PANEL, 7, folds=0)


def test_without_training_it_needs_no_pytorch(tmp_path):
    PANEL.to_csv(tmp_path / "panel.csv", index=False)
    code = """
import sys
sys.modules["torch"] = None
import duet_export
print(len(duet_export.cross_validate(sys.argv[1], 7, minutes=0)))
"""
    assert int(python(code, tmp_path / "panel.csv")) == 63
