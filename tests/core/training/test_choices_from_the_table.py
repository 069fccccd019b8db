"""What training chooses when it is told nothing, and what a later run inherits."""

import logging

import numpy as np
import pytest
import torch

import duet_export
from duet_core import Checkpoint, train, tune
from duet_core.model.duet import Duet
from duet_export import DataError, Forecaster, evaluate, export_onnx
from duet_export.workflows.sample import sample_table
from tests.support import TINY, daily, exported, make_frame

QUICK = TINY | {"epochs": 1}
RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("refit", [False, True])
def test_only_learned_categories_are_known_or_listed(refit, tmp_path):
    client = np.where(np.arange(406) > 380, "Acme", RANDOM.choice(["Bo", "Cy"], 406))
    frame = daily(y=100 + RANDOM.normal(size=406), client=client)
    for resume in (False, True)[: 2 - refit]:
        train(frame[:400], tmp_path / "m.pt", known="client", refit=refit, resume=resume, **QUICK)
    unlearned = tmp_path / ("m.before-refit.pt" if refit else "m.pt")
    with pytest.raises(DataError, match=r"'Acme'.*never saw"):
        exported(unlearned, tmp_path).predict_df(frame[:400], future=frame[400:])
    assert b"Acme" not in (tmp_path / "m.onnx").read_bytes()
    if refit:
        tune(frame[:400], tmp_path / "m.pt", resume=True, candidates=1)
        assert len(Forecaster.load(tmp_path / "m.pt").predict_df(frame[:400], future=frame[400:]))


def test_forecasts_of_sparse_demand_add_up():
    random = np.random.default_rng(1)
    demand = random.lognormal(1, 0.8, 6000) * (random.random(6000) > 0.43)
    model = train(daily(y=demand), **TINY, epochs=3)
    assert model.training.loss == "mse"
    history = demand[-1200:].reshape(-1, 24, 1)
    assert model.predictor().forecast(history, 6).point.mean() == pytest.approx(demand.mean(), 0.1)
    assert train(daily(y=demand[:600]), **QUICK, loss="mae").training.loss == "mae"


def test_each_channel_that_rests_on_zero_is_clipped_in_every_form(tmp_path, caplog):
    frame = sample_table(1000)
    frame["summer"] = frame.temperature - frame.temperature.min() + 5
    model = train(frame, **QUICK, quantiles=[0.1, 0.9])
    assert (model.config.clipped_channels, model.training.loss) == ((2,), "mae")
    assert not [one for one in caplog.records if one.levelno >= logging.WARNING]
    duet_export.build_library(model, tmp_path / "m.so")
    history = frame.drop(columns="time").to_numpy() - [0, 0, 0, 0, 30]
    for form in (exported(model, tmp_path), Forecaster.load(tmp_path / "m.so", trust=True)):
        quantiles = form.predict_quantiles(history[:990])
        assert quantiles[..., 2].min() == 0
        assert quantiles[..., 4].max() < 0
    assert not any(train(frame, **QUICK, non_negative=False).config.clipped)
    frame.loc[990, "solar"] = -3
    assert not any(train(frame, **QUICK, refit=True).config.clipped)


def test_counts_that_have_only_lately_reached_zero_are_clipped():
    random = np.random.default_rng(0)
    frame = daily(y=np.r_[random.poisson(50, 350), random.poisson(0.5, 50)])
    model = Forecaster.load(train(frame, horizon=7, epochs=0, refit=True))
    assert model.predict_df(frame, level=95)["y-lo-95"].min() == 0


def test_tune_learns_from_all_rows_and_resumes_as_it_was_asked(tmp_path):
    frame, path = make_frame(400), tmp_path / "m.pt"
    report = tune(frame, path, candidates=1, quantiles=[0.1, 0.9], loss="mse", **TINY, epochs=4)
    assert Checkpoint.load(path).schema.training_end == frame.date.iloc[-1].isoformat()
    held_out = evaluate(report["before_refit"], frame)
    assert report["held_out"]["mae"] == pytest.approx(held_out["mae"], 1e-4)
    with pytest.raises(DataError, match=r"m\.before-refit\.pt"):
        evaluate(path, frame)
    with pytest.raises(DataError, match="refitted"):
        evaluate(path, frame, from_time=frame.date[300])
    assert evaluate(path, frame, part="train")["windows"]

    tune(frame, path, candidates=1, resume=True)
    model = Checkpoint.load(path)
    assert (model.config.quantiles, model.training.loss) == ((0.1, 0.5, 0.9), "mse")
    assert (model.config.width, model.schema.refit) == (16, True)
    for options in ({"split": "0.7,0.1,0.2"}, {"refit": False}):
        assert tune(frame, path, candidates=1, **options, **QUICK)["before_refit"] is None
        assert not (tmp_path / "m.before-refit.pt").exists()


def test_fine_tuning_inherits_every_setting_that_is_not_given(tmp_path):
    first = train(make_frame(300), tmp_path / "m.pt", **QUICK, loss="mse", weight_decay=0.1)
    assert train(make_frame(300), init=tmp_path / "m.pt").training == first.training


def test_a_small_model_trains_forecasts_and_is_gated_on_one_thread(tmp_path, monkeypatch):
    seen, forward, before = set(), Duet.forward, torch.get_num_threads()

    def counting(*arguments, **keywords):
        seen.add(torch.get_num_threads())
        return forward(*arguments, **keywords)

    monkeypatch.setattr(Duet, "forward", counting)
    torch.set_num_threads(2)
    try:
        export_onnx(train(make_frame(300), **QUICK), tmp_path / "m.onnx")
        assert (seen, torch.get_num_threads()) == ({1}, 2)
    finally:
        torch.set_num_threads(before)


def test_a_huge_batch_is_capped():
    assert train(make_frame(300), **QUICK | {"batch_size": 10**9}).epochs
