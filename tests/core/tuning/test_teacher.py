import itertools
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from duet_core import Checkpoint, Forecast, tune
from duet_core.errors import BackendError, ConfigError, DataError
from duet_core.preparation.choice import choose_settings
from duet_core.preparation.reading import read_for_new_model
from duet_core.preparation.request import parse_request
from duet_core.scoring.predictor import forecast_windows
from duet_core.training.batches import SoftTargets
from duet_core.training.first_weights import first_model
from duet_core.training.job import Job
from duet_core.tuning.teaching import OutsideTeacher
from tests.core.training.scripted import script_validation
from tests.support import TINY

WAVE = np.sin(np.arange(900) * np.pi / 6)
NOISE = np.random.default_rng(0).normal(0, 0.6, 900)
FRAME = pd.DataFrame(
    {"time": pd.date_range("2024-01-01", periods=900, freq="h"), "y": WAVE + NOISE}
)
# A model this large learns the noise of so few rows by heart, unless a teacher holds it back.
SETTINGS = TINY | {"width": 64, "ff_width": 128, "dropout": 0.0, "epochs": 15}
SETTINGS |= {"learning_rate": 0.01, "schedule": "cosine", "minutes": 30, "split": "0.7,0.3,0"}
SETTINGS |= {"lookback": 60, "patience": 15}
SETTINGS |= {"candidates": 1}  # with time to spare, nothing depends on the clock


@pytest.fixture(autouse=True)
def last_epoch_is_kept(monkeypatch):
    script_validation(monkeypatch, itertools.repeat(1.0))


class Seasonal:
    """The wave that fits six seasons best, times `gain`. It notes where each history ends."""

    lookback = 72

    def __init__(self, gain=1.0):
        self.gain, self.read = gain, []

    def forecast(self, history, horizon, **_):
        self.read += history[:, -1, 0].tolist()
        wave = np.exp(2j * np.pi * np.arange(self.lookback) / 12)[:, None]
        fitted = 2 * (history * wave.conj()).mean(1, keepdims=True) * wave[:horizon]
        return Forecast(self.gain * fitted.real)


@pytest.mark.slow
def test_a_good_teacher_counts_and_labels_only_training_windows(tmp_path, monkeypatch):
    teacher, labelled, compare = Seasonal(), [], OutsideTeacher.report
    monkeypatch.setattr(
        OutsideTeacher, "report", lambda *a: labelled.extend(teacher.read) or compare(*a)
    )
    report = tune(FRAME, tmp_path / "m.pt", teacher=teacher, quantiles=[0.1, 0.9], **SETTINGS)
    assert np.isin(labelled, FRAME.y[: 630 - 6]).all()
    taught = report["teacher"]
    assert taught["labelled_windows"] == 630 - 72 - 6 + 1
    assert taught["weight"] in (0.5, 0.8)
    rows = {row["name"]: row for row in taught["models"]}
    assert rows["student"]["mse"] < rows["untaught"]["mse"]
    assert all(row["latency_ms"] > 0 for row in rows.values())
    model = Checkpoint.load(tmp_path / "m.pt")
    assert (model.config.lookback, model.origin.teachers[0].name) == (60, "Seasonal")
    assert [path.name for path in tmp_path.iterdir()] == ["m.pt"]


@pytest.mark.slow
def test_a_bad_teacher_counts_for_nothing(tmp_path):
    report = tune(FRAME, tmp_path / "m.pt", teacher=Seasonal(-3), **SETTINGS)
    assert report["teacher"]["weight"] == 0
    assert Checkpoint.load(tmp_path / "m.pt").origin is None


@pytest.mark.parametrize("quantiles", [{}, {0.1: 1.0, 0.5: 3.0, 0.9: 7.0}])
@pytest.mark.parametrize("weight", [1.0, 0.999])
def test_soft_targets_pull_a_model_to_the_teachers_point_and_quantiles(quantiles, weight):
    settings = TINY | {"quantiles": (0.1, 0.5, 0.9), "sums": True, "learning_rate": 0.03}
    request = parse_request(6, settings | {"epochs": 6, "schedule": "cosine"})
    dataset, facts = read_for_new_model(FRAME, request)
    model = first_model(dataset, choose_settings(request, facts))
    start = Job(model, *dataset.windows_of(model.config))
    ones = np.ones_like(start.training.future())
    taught = Forecast(3 * ones, {share: value * ones for share, value in quantiles.items()})
    start = replace(start, soft_targets=SoftTargets(start.training, taught.stacked(), weight))
    student = replace(start, validation=None).run(torch.device("cpu"))
    made = forecast_windows(student.predictor(), start.validation)
    assert made.point.mean() == pytest.approx(3, abs=0.2)
    for share, value in quantiles.items():
        assert made.quantiles[share].mean() == pytest.approx(value, abs=0.3)


@pytest.mark.slow
def test_a_resumed_model_that_was_taught_is_refitted_as_taught(tmp_path, monkeypatch):
    first = tune(FRAME, tmp_path / "m.pt", teacher=Seasonal(), **SETTINGS)["teacher"]["weight"]
    targets, run_job = [], Job.run
    monkeypatch.setattr(
        Job, "run", lambda job, *more: targets.append(job.soft_targets) or run_job(job, *more)
    )
    weak = SETTINGS | {"epochs": 1, "learning_rate": 1e-5}
    report = tune(FRAME, tmp_path / "m.pt", teacher=Seasonal(), resume=True, refit=True, **weak)
    assert report["model"]["name"] == "resumed"
    assert targets[-1].weight == report["teacher"]["weight"] == first > 0


def test_a_wrong_teacher_fails_before_training(tmp_path, monkeypatch):
    long, wrong = Seasonal(), Seasonal(np.nan)
    long.lookback = 5000
    monkeypatch.setitem(sys.modules, "chronos", None)
    for teacher, error, phrase in (
        (3, ConfigError, "lookback"),
        (long, DataError, "the teacher reads 5,000 rows"),
        (wrong, DataError, "not finite"),
        ("amazon/chronos-2", BackendError, "'chronos' extra"),
    ):
        with pytest.raises(error, match=phrase):
            tune(FRAME, tmp_path / "m.pt", teacher=teacher, **SETTINGS)
    assert list(tmp_path.iterdir()) == []
