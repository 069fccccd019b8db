"""Training the head that reads raw windows, and the model that has had no training."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch

from duet_core import Checkpoint, Forecast, train, tune
from duet_core.data.padding import pad_start
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError
from duet_core.preparation import dataset as datasets
from duet_core.preparation import facts
from duet_core.preparation.choice import NO_ROUTER
from duet_core.preparation.request import fit_request
from duet_core.preparation.untrained import untrained_model
from duet_core.scoring.predictor import forecast_windows
from duet_core.training import compression, job, progress, trainer
from duet_core.training.batches import Batches, scaled
from duet_core.training.checkpoint import Epoch
from duet_core.training.validation import Losses, Validator
from duet_export import compress
from tests.support import FIXTURES, TINY, daily, make_frame, python

CPU = torch.device("cpu")
DAYS = make_frame(200, "D", names="y")


@pytest.fixture(autouse=True)
def short_epochs(monkeypatch):
    monkeypatch.setattr(trainer, "_STEPS_IN_A_SEASONAL_EPOCH", 3)


@pytest.fixture
def every_epoch_is_kept(monkeypatch):
    monkeypatch.setattr(job, "_replaces", lambda *_, **__: True)


def with_offers(frame):
    offer = np.random.default_rng(1).random(len(frame)) < 0.25
    return frame.assign(offer=offer * 1.0, y=frame.y + 30 * offer)


@pytest.mark.slow
def test_an_untrained_model_is_made_without_pytorch():
    code = """
import sys, pandas as pd
from duet_core.preparation.request import fit_request
from duet_core.preparation.untrained import untrained_model
frame = pd.DataFrame({"y": [3, 5, 9, 4] * 20, "x": [0, 0, 1, 0] * 20})
model, _ = untrained_model(frame, fit_request(3, minutes=0, known="x"))
print("torch" in sys.modules, model.config.horizon)
"""
    assert python(code).split() == ["False", "3"]


def test_an_untrained_model_has_only_its_head_and_its_regression():
    model, _ = untrained_model(with_offers(DAYS), fit_request(7, minutes=0, known="offer"))
    config = model.config
    assert (config.body, config.has_known_network, config.has_regression) == (False, False, True)
    assert (model.calibration, config.clipped_channels, config.non_negative) == (None, (), None)
    assert Checkpoint.load(Checkpoint.from_arrays(model).to_bytes()).config == config


def test_a_model_that_training_did_not_improve_is_the_untrained_one(monkeypatch):
    monkeypatch.setattr(Losses, "is_clearly_below", lambda *_: False)
    frame = with_offers(DAYS)
    tried = train(frame, horizon=7, known="offer", epochs=1)
    untrained = train(frame, horizon=7, known="offer", epochs=0)
    assert (len(tried.epochs), tried.config, tried.calibration) == (1, untrained.config, None)
    torch.testing.assert_close(tried.weights, untrained.weights, rtol=0, atol=0)


def test_no_time_is_spent_where_validation_could_not_show_a_gain():
    model = train(DAYS, horizon=14)
    assert model.epochs == []
    assert model.reasons["epochs"] == "the validation part could not show a gain"


def test_the_lookback_fits_between_gaps_only_if_those_are_skipped():
    frame = DAYS.assign(y=DAYS.y.mask(DAYS.index == 80))
    skipping = train(frame, horizon=3, epochs=1, skip_invalid=True)
    assert (skipping.config.lookback, len(skipping.epochs)) == (40, 1)
    assert train(frame, horizon=3, epochs=0).config.lookback > 80


def test_the_day_of_the_month_is_taken_unasked_unless_that_is_forbidden(caplog):
    frame = make_frame(500, "D", names="y")
    frame["y"] = 100 + 900 * (frame.date.dt.day == 1) + np.random.default_rng(0).normal(size=500)
    model, _ = untrained_model(frame, fit_request(7, minutes=0))
    assert "day" in [feature.name for feature in model.schema.known]
    assert "Pass calendar=False to leave" in caplog.text
    model, _ = untrained_model(frame, fit_request(7, minutes=0, calendar=False))
    assert model.schema.known == ()


@pytest.mark.usefixtures("every_epoch_is_kept")
@pytest.mark.parametrize("loss", ["mae", "mse"])
def test_it_trains_through_gaps_late_columns_dead_channels_and_bursts(loss):
    frame = with_offers(make_frame(200, "D", names=("y", "late", "zero")))
    frame.loc[60:75, "y"] = np.nan
    frame.loc[[100, 150], "y"] = 9e7
    frame.loc[:119, "late"] = np.nan
    frame["zero"] = 0.0
    model = train(frame, horizon=5, known="offer", body=True, loss=loss, epochs=2, refit=True)
    assert model.config.has_known_network
    assert max(epoch.train_loss for epoch in model.epochs) < 1e3
    assert all(weight.isfinite().all() for weight in model.weights.values())


@pytest.mark.usefixtures("every_epoch_is_kept")
def test_the_size_of_an_item_changes_nothing_that_is_learned():
    def trained_with(size):
        other = make_frame(200, "D", names="y", seed=1)
        panel = pd.concat([DAYS.assign(id="a"), other.assign(id="b", y=other.y * size)])
        return train(panel, horizon=5, id_column="id", epochs=1, season=12)

    alike, tiny = trained_with(1), trained_with(2.0**-24)
    assert tiny.epochs[0].train_loss == pytest.approx(alike.epochs[0].train_loss, rel=1e-4)
    assert tiny.validation_loss == pytest.approx(alike.validation_loss, rel=1e-3)


def test_the_validation_loss_is_the_error_plus_twice_the_pinball_loss():
    frame = make_frame(200, "D", names=("a", "b"))
    frame.loc[150:152, "a"] = np.nan
    model = train(frame, horizon=5, epochs=0, target="a")
    windows = model.validation
    forecast = forecast_windows(model.predictor(), windows)
    outcomes = windows.outcomes()[..., 0]
    errors = {q: outcomes - values[..., 0] for q, values in forecast.quantiles.items()}
    pinball = np.nanmean([np.maximum(q * error, (q - 1) * error) for q, error in errors.items()])
    expected = np.nanmean(np.abs(outcomes - forecast.point[..., 0])) + 2 * pinball
    found = Validator(windows, model, CPU).losses(model.module()).mean
    assert found == pytest.approx(expected / model.scaler.std[0], rel=1e-3)


def test_a_model_is_better_only_if_its_gain_stands_out_of_the_noise():
    generator = np.random.default_rng(0)
    windows = Windows(np.zeros((300, 1)), np.arange(200), 10, 4)
    errors = generator.uniform(1, 2, 200)
    noise = generator.normal(0, 0.3, 200)

    def beats(new, count=200):
        simpler = Losses(errors[:count], count, windows[:count])
        return Losses(new[:count], count, windows[:count]).is_clearly_below(simpler)

    assert beats(0.99 * errors)
    assert not beats(0.99 * errors + noise - noise.mean())
    assert not beats(0.5 * errors, count=8)


@pytest.mark.parametrize("season", [1, 4])
def test_padding_on_the_device_is_the_padding_of_a_forecast(season):
    values = np.random.default_rng(0).normal(size=(40, 2)).astype(np.float32)
    padding = np.arange(40) < 13
    windows = Windows(values, np.arange(20), 16, 2, padding=padding, season=season)
    history = Batches(windows, CPU).gather(torch.arange(20)).inputs["history"]
    unpadded = replace(windows, padding=None).past()
    np.testing.assert_allclose(history, pad_start(unpadded, windows.real_rows(), season), atol=1e-6)


def test_a_step_of_the_default_model_never_reads_a_value_back(monkeypatch):
    """Meta tensors hold no values, so any wait for one raises."""
    monkeypatch.setattr(job, "_replaces", lambda *_, **__: True)
    model = train(with_offers(DAYS), horizon=5, known="offer", window_loss=True, epochs=1)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(torch.optim, "Adam", lambda *_, **__: Mock())  # It has no meta kernel.
    on_meta = job.Job(model, model.validation)._trainer(torch.device("meta"), np.inf)
    numbers, *_ = on_meta.batches.split(np.arange(10), 8)
    assert on_meta.step(on_meta.batches.gather(numbers)).is_meta


@pytest.mark.usefixtures("every_epoch_is_kept")
def test_a_resumed_head_equals_an_unbroken_one(tmp_path):
    frame, settings = with_offers(DAYS), {"horizon": 5, "known": "offer"}
    train(frame, tmp_path / "m.pt", epochs=1, **settings)
    resumed = train(frame, tmp_path / "m.pt", resume=True, epochs=2)
    unbroken = train(frame, epochs=2, **settings)
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)


@pytest.mark.usefixtures("every_epoch_is_kept")
def test_fine_tuning_an_untrained_model_trains_it():
    frame = with_offers(DAYS)
    tuned = train(frame, init=train(frame, horizon=5, known="offer", epochs=0), patience=1)
    assert tuned.kept_epoch
    assert tuned.weights["known.effect.weight"].any()


def test_runs_in_threads_give_the_model_of_a_serial_run():
    def weights(_=None):
        return train(make_frame(200), epochs=2, dropout=0.5, **TINY).weights

    serial = weights()
    with ThreadPoolExecutor(3) as pool:
        for threaded in pool.map(weights, range(3)):
            torch.testing.assert_close(threaded, serial, rtol=0, atol=0)


def test_a_run_shows_one_bar_through_its_epochs_and_its_refit(monkeypatch):
    bars = Mock(wraps=progress.tqdm)
    monkeypatch.setattr(progress, "tqdm", bars)
    monkeypatch.setattr(progress, "_SECONDS_IN_SILENCE", 0)
    train(make_frame(200), epochs=3, refit=True, progress=True, **TINY)
    assert bars.call_count == 1


def test_a_large_panel_is_trained_on_a_sample_that_is_split_at_the_same_times(monkeypatch):
    monkeypatch.setattr(datasets, "_ROWS_SAMPLED", 400)
    monkeypatch.setattr(datasets, "_FEWEST_ENTITIES_SAMPLED", 1)
    steps = DAYS.assign(y=np.arange(200.0))
    panel = pd.concat(steps.assign(unique_id=number) for number in range(6))
    model, dataset = untrained_model(panel, fit_request(5, minutes=0, refit=False))
    validation = scaled(dataset.windows_of(model.config).validation, model.scaler.identity(1))
    assert len(np.unique(validation.entities())) == 2
    assert validation.future().min() == 160
    assert len(dataset.table.first_ticks) == 6


@pytest.mark.usefixtures("every_epoch_is_kept")
@pytest.mark.parametrize(("first_fair", "refit_epochs"), [(0, 1), (165, 3)])
def test_a_refit_goes_on_from_the_kept_epoch_unless_its_regression_changes(
    first_fair, refit_epochs, monkeypatch
):
    is_fair = (DAYS.index > first_fair) & (DAYS.index % 5 == 0)
    frame = DAYS.assign(event=np.where(is_fair, "fair", "none"))
    frame["y"] += 40 * (frame.event == "fair")
    epoch = Mock(wraps=trainer.Trainer.epoch)
    monkeypatch.setattr(trainer.Trainer, "epoch", lambda *given: epoch(*given))
    model = train(frame, horizon=5, known="event", season=12, epochs=3, patience=3, refit=True)
    assert epoch.call_count == 3 + refit_epochs
    assert model.config.has_regression
    assert Checkpoint.load(model.to_bytes()).config == model.config


def test_small_gains_count_as_progress_once_they_add_up():
    epochs = [Epoch(0, loss) for loss in (1.0, 0.994, 0.988, 0.986, 0.984)]
    assert job._epochs_without_progress(epochs, 0.0) == 0
    assert job._epochs_without_progress(epochs, 0.01) == 2


def test_a_teacher_gets_full_histories_where_the_table_has_empty_cells(tmp_path):
    class Mean:
        lookback = 24

        def forecast(self, history, horizon, *, observed, **_):
            seen.append(observed.all())
            return Forecast(history.mean(1, keepdims=True).repeat(horizon, 1))

    seen = []
    frame = DAYS.assign(y=DAYS.y.mask(DAYS.index % 50 == 9))
    settings = {"horizon": 3, "lookback": 24, "epochs": 1, "refit": False}
    report = tune(frame, tmp_path / "m.pt", teacher=Mean(), **settings)
    assert not all(seen)
    assert all(np.isfinite(row["mae"]) for row in report["teacher"]["models"])


def test_the_head_teaches_a_linear_student(tmp_path, monkeypatch):
    sizes = {"width": 8, "ff_width": 8, "layers": 1, "epochs": 1} | NO_ROUTER
    monkeypatch.setattr(compression, "SIZES", (sizes,))
    frame = with_offers(DAYS)
    teacher = train(frame, horizon=3, lookback=24, known="offer", epochs=0)
    compress(teacher, tmp_path / "s.pt", data=frame, max_mse_increase=1e6)
    student = Checkpoint.load(tmp_path / "s.pt")
    assert (student.config.head, student.config.has_known_network) == ("linear", True)


@pytest.mark.usefixtures("every_epoch_is_kept")
def test_known_values_may_act_through_the_network_alone_even_after_a_refit():
    offer = np.arange(len(DAYS)) % 5 == 0
    frame = daily(y=100 + 50.0 * offer + np.sin(np.arange(len(offer))), offer=offer)
    settings = {"horizon": 3, "lookback": 24, "season": 7, "known": "offer", "refit": True}
    assert train(frame, epochs=1, **settings).config.has_regression
    config = train(frame, epochs=1, known_regression=False, **settings).config
    assert (config.has_regression, config.has_known_network) == (False, True)
    with pytest.raises(ConfigError, match="known values act only after training"):
        train(frame, epochs=0, known_regression=False, **settings)


def test_a_table_too_short_to_train_on_keeps_its_regression(caplog):
    offer = np.arange(40) % 3 == 0
    frame = daily(y=100 + 300.0 * offer + np.sin(np.arange(40)), offer=offer)
    assert train(frame, horizon=7, known="offer", known_regression=False).config.has_regression
    assert "known values keep their regression" in caplog.text


@pytest.mark.usefixtures("every_epoch_is_kept")
def test_no_trained_part_moves_the_mean_of_a_series_that_has_stopped():
    offer = np.arange(200) % 5 == 0
    sales = 100 + 50.0 * offer + 10 * np.sin(np.arange(200))
    frame = daily(a=sales, b=2 * sales, offer=offer)
    settings = {"horizon": 3, "lookback": 24, "body": True, "width": 8, "loss": "mse"}
    module = train(frame, known="offer", epochs=2, **settings).to_module()
    point, *_ = module(torch.zeros(1, 24, 2), torch.ones(1, 27, 1))
    assert not point.any()


@pytest.mark.usefixtures("every_epoch_is_kept")
def test_a_refit_learns_the_size_of_sales_that_began_late_and_shows_no_cell():
    day = np.arange(200)
    frame = daily(old=100 + np.sin(day), late=np.where((day > 180) & (day % 3 == 0), 317.25, 0))
    model = train(frame, horizon=3, lookback=24, epochs=1, refit=True)
    size = model.weights["raw.usual_size"][1].item()
    assert size == pytest.approx(317.25, rel=0.1)
    assert size != pytest.approx(317.25, rel=1e-3)


def test_tune_compares_both_heads_on_a_table_whose_gaps_are_filled(tmp_path, monkeypatch):
    monkeypatch.setattr(facts, "LONG_TABLE_ROWS", 100)
    frame = DAYS.drop(index=range(145, 151))
    settings = {"horizon": 3, "lookback": 24, "epochs": 1, "width": 8, "fill": True}
    report = tune(frame, tmp_path / "m.pt", **settings)
    kinds = [row["name"].removesuffix(", lookback 24") for row in report["candidates"]]
    assert kinds == ["seasonal", "seasonal with body", "linear"]
    assert report["model"]["mae"] < report["candidates"][2]["mae"]


@pytest.mark.usefixtures("every_epoch_is_kept")
def test_a_head_of_format_4_is_fine_tuned_and_refitted_as_it_is():
    folder = FIXTURES / "format-4-known"
    earlier = Checkpoint.load(folder / "model.pt")
    tuned = train(folder / "table.csv", init=earlier, epochs=1, refit=True)
    assert tuned.config.head_config == earlier.config.head_config
    change = tuned.weights["seasonal.think.weight"] - earlier.weights["seasonal.think.weight"]
    assert 0 < change.abs().max() < 0.01


def test_a_channel_that_begins_after_the_training_part_has_its_own_unit():
    frame = DAYS.assign(late=(1e6 * DAYS.y).mask(DAYS.index < 150))
    std = train(frame, horizon=5, epochs=0).scaler.std
    np.testing.assert_allclose(std, [DAYS.y[:140].std(ddof=0), frame.late.std(ddof=0)])
