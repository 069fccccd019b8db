"""An input that a model cannot answer is refused, and one that is only unusual is forecast."""

import numpy as np
import pandas as pd
import pytest

from duet_core import TableOptions, train
from duet_core.data.known import Feature
from duet_core.data.limits import InputCheck
from duet_core.data.schema import Range, Schema, Task
from duet_core.tables import read_table
from duet_export import DataError, Forecaster, forecast
from tests.support import TINY, daily, exported

QUICK = TINY | {"epochs": 1}
RANDOM = np.random.default_rng(0)


@pytest.fixture(scope="module")
def priced(tmp_path_factory):
    price = np.random.default_rng(0).uniform(9, 11, 606).round(4)
    frame = daily(y=200 - 10 * price, price=price)
    return frame, exported(train(frame[:600], known="price", **QUICK), tmp_path_factory.mktemp("p"))


@pytest.mark.parametrize("price", [12, 18, 3])
def test_a_known_number_far_beyond_its_range_is_refused(priced, price):
    frame, model = priced
    future = frame[600:].assign(price=price)
    with pytest.raises(DataError, match=f"'price' is {price} at step 1.*from 9 to 11"):
        model.predict_df(frame[:600], future=future)
    with pytest.raises(DataError, match="from 9 to 11"):
        model.predict(
            frame[["y"]][:600].values, known=pd.concat([frame[:600], future])[["price"]].values
        )


def test_a_record_and_a_drift_are_forecast_and_a_panel_can_skip(priced):
    frame, model = priced
    assert len(model.predict_df(frame[:600], future=frame[600:].assign(price=11.4))) == 6
    drifted = frame.assign(price=frame.price + 3)
    assert len(model.predict_df(drifted[:600], future=drifted[600:].assign(price=13))) == 6
    past = pd.concat([frame[:600].assign(id=name) for name in "ab"])
    future = pd.concat([frame[600:].assign(id="a"), frame[600:].assign(id="b", price=18)])
    options = TableOptions(id_column="id", skip_invalid=True)
    assert set(model.predict_df(past, future=future, table=options).id) == {"a"}


@pytest.mark.parametrize("price_ahead", [50, np.nan])
def test_the_advice_to_skip_an_entity_keeps_one_with_an_empty_cell(price_ahead):
    price = np.random.default_rng(0).uniform(9, 11, 146)
    whole = daily(y=200 - 10 * price, price=price)
    gappy = whole.assign(y=whole.y.mask(whole.index == 60))
    refused = whole.assign(price=whole.price.mask(whole.index >= 140, price_ahead))
    entities = {"whole": whole, "gappy": gappy, "refused": refused}
    panel = pd.concat(rows.assign(unique_id=name) for name, rows in entities.items())
    past = panel[panel.index < 140]
    asked = {"known": "price", "future": panel[panel.index >= 140]}
    with pytest.raises(DataError, match="'refused'.*pass skip_invalid=True, with fill=True"):
        forecast(past, 6, **asked)
    made = forecast(past, 6, **asked, skip_invalid=True, fill=True)
    assert set(made.unique_id) == {"whole", "gappy"}


def test_after_far_known_values_only_those_near_them_pass(priced):
    _, model = priced
    history = np.full((model.lookback, 1), 20.0)
    price = np.full((model.lookback + model.horizon, 1), 18.0)
    assert np.isfinite(model.predict(history, known=price)).all()
    for coming, named in ((14, "is 14 at step 1"), (10, "is 18 at step 0")):
        price[model.lookback :] = coming
        with pytest.raises(DataError, match=named):
            model.predict(history, known=price)


@pytest.mark.parametrize(
    ("past", "ahead", "clipped_last", "clipped_ahead"),
    [
        ([5] * 20, [5, 50, -50], 5, [5, 12.5, -2.5]),
        ([50] + [5] * 19, [5, 12, np.nan], 5, [5, 12, np.nan]),
        ([50] * 20, [50, 51, 49], 50, [50, 51, 49]),
        ([50] * 20, [50, 5, 90], 12.5, [50, 5, 12.5]),
        ([5] * 19 + [50], [5, 5, 5], 50, [5, 5, 5]),
        ([5] * 19 + [50], [5, 10, 50], 12.5, [5, 10, 12.5]),
    ],
    ids=["far", "far long ago", "drifted", "leaves a drift", "one far row", "after a far row"],
)
def test_clipping_moves_only_what_would_be_refused(past, ahead, clipped_last, clipped_ahead):
    ranges = (Range(0, 1, 1), Range(0, 10, 1))
    schema = Schema(channels=("y",), known=(Feature("price", "number"),), ranges=ranges)
    check = InputCheck(Task(schema, lookback=20, horizon=3))
    clipped = check.clip_known(np.array([*past, *ahead], np.float32)[None, :, None])
    np.testing.assert_array_equal(clipped.ravel(), [*past[:-1], clipped_last, *clipped_ahead])
    check.refuse_far_known(clipped)


def test_any_value_will_do_for_a_known_number_that_has_no_effect(caplog):
    # The price repeats with the week, so the season leaves it nothing to explain.
    weekday = np.arange(146) % 7
    frame = daily(y=100.0 + 10 * (weekday > 4), price=9.0 + weekday)
    usual = forecast(frame[:140], 6, known="price", future=frame[140:])
    assert "the known values have no effect" in caplog.text
    far = forecast(frame[:140], 6, known="price", future=frame[140:].assign(price=1000))
    pd.testing.assert_frame_equal(far, usual)
    assert "unlike training" not in caplog.text


def test_a_known_number_with_an_effect_is_still_refused_beside_one_without():
    price = np.random.default_rng(0).uniform(9, 11, 146)
    weekday = np.arange(146) % 7
    frame = daily(y=200 - 10 * price + 10 * (weekday > 4), idle=9.0 + weekday, price=price)

    def with_future(**values):
        future = frame[140:].assign(**values)
        return forecast(frame[:140], 6, known=["idle", "price"], future=future)

    pd.testing.assert_frame_equal(with_future(idle=1000), with_future())
    with pytest.raises(DataError, match="'price' is 1000 at step 1"):
        with_future(price=1000)


@pytest.mark.parametrize("code", [-9999, -999.9, 9999, 65535])
def test_a_sentinel_is_a_gap_in_training_tables_and_arrays(trained, code):
    frame, history = trained.frame.copy(), trained.history.copy()
    frame.loc[[100, 1497], "b"] = history[-3, 1] = code
    for call in (
        lambda: train(frame, **QUICK),
        lambda: trained.forecaster.predict_df(frame),
        lambda: trained.forecaster.predict(history),
    ):
        with pytest.raises(DataError, match=f"{code}.*missing value"):
            call()
    filled = trained.forecaster.predict(history, fill=True)
    history[-3, 1] = history[-4, 1]
    np.testing.assert_array_equal(filled, trained.forecaster.predict(history))


@pytest.mark.parametrize("code", [-9998, -888, -3276.8, -666_666_666, 99_999.9, 99_999_999])
def test_the_codes_of_loggers_and_archives_are_refused(trained, code):
    history = trained.frame[["a", "b", "c"]].to_numpy().copy()
    history[-3:, 0] = code
    with pytest.raises(DataError, match="stand for a missing value"):
        trained.forecaster.predict(history)


@pytest.mark.parametrize("spike", [3000, -500, 12_345])
def test_a_real_spike_is_forecast(trained, spike):
    frame = trained.frame.copy()
    frame.loc[1497, "b"] = spike
    assert len(trained.forecaster.predict_df(frame)) == 6
    assert np.isfinite(trained.forecaster.predict(frame[["a", "b", "c"]].to_numpy())).all()


def test_a_sale_of_999_is_a_spike():
    sales = np.r_[np.random.default_rng(0).integers(20, 200, 99), 999]
    assert read_table(daily(y=sales)).values[-1, 0] == 999


def test_a_level_that_float32_cannot_follow_is_refused(trained):
    meter = 5e9 + np.cumsum(RANDOM.uniform(5, 15, 1500))
    frame = trained.frame.assign(b=meter)
    for call in (
        lambda: train(frame, **QUICK),
        lambda: trained.forecaster.predict_df(frame),
        lambda: trained.forecaster.predict(frame[["a", "b", "c"]].to_numpy()),
    ):
        with pytest.raises(DataError, match=r"'b' lies near 5e\+09.*differences"):
            call()


def test_a_stopped_channel_names_both_causes(trained, caplog):
    trained.forecaster.predict_df(trained.frame.assign(a=0.0))
    assert "really stopped" in caplog.text
    assert "missing='0'" in caplog.text


def test_a_clipped_channel_that_goes_below_zero_is_refused():
    frame = daily(y=np.random.default_rng(0).exponential(20, 200))
    model = Forecaster.load(train(frame, **QUICK))
    history = frame[["y"]].to_numpy().copy()
    history[-1] = -30  # one return is no change of sign
    assert model.predict(history).min() >= 0
    history[-3:] = -30
    with pytest.raises(DataError, match="'y' has gone below zero"):
        model.predict(history)


def test_a_code_that_training_was_told_is_real_is_kept_in_tables_and_arrays(caplog):
    frame = daily(y=np.where(np.arange(140) % 7 == 6, 9999, 20 + np.arange(140) % 5))
    model = Forecaster.load(train(frame, horizon=7, epochs=0, real=9999))
    made = model.predict(frame[["y"]].to_numpy())
    np.testing.assert_array_equal(model.predict_df(frame)[["y"]], made)
    assert made[-1, 0] == pytest.approx(9999, rel=0.1)
    assert "missing value" not in caplog.text
