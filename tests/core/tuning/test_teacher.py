import sys

import numpy as np
import pandas as pd
import pytest

from duet_core import Checkpoint, Forecast, tune
from duet_core.errors import BackendError, ConfigError, DataError
from duet_core.tuning import run
from duet_core.tuning.teaching import Course, blended
from tests.support import TINY

WAVE = np.sin(np.arange(900) * np.pi / 6)
NOISE = np.random.default_rng(0).normal(0, 0.3, 900)
FRAME = pd.DataFrame(
    {"time": pd.date_range("2024-01-01", periods=900, freq="h"), "y": WAVE + NOISE}
)
WEAK = TINY | {"epochs": 1, "learning_rate": 1e-4, "minutes": 30, "split": "0.7,0.3,0"}


@pytest.fixture(autouse=True)
def one_candidate(monkeypatch):
    """With time to spare and no ensemble, nothing depends on the machine's speed."""
    monkeypatch.setattr(run, "_SECONDS_FOR_ENSEMBLE", np.inf)


class Seasonal:
    """The mean of six seasons, times `gain`. It keeps the last value of each history it read."""

    lookback = 72

    def __init__(self, gain=1.0):
        self.gain, self.read = gain, []

    def forecast(self, history, horizon, **_):
        self.read += history[:, -1, 0].tolist()
        return Forecast(self.gain * history.reshape(-1, 6, 12, 1).mean(1)[:, :horizon])


@pytest.mark.slow
def test_a_good_teacher_counts_and_labels_only_training_windows(tmp_path, monkeypatch):
    teacher, labelled, compare = Seasonal(), [], Course._side_by_side
    monkeypatch.setattr(
        Course, "_side_by_side", lambda *a: labelled.extend(teacher.read) or compare(*a)
    )
    report = tune(FRAME, tmp_path / "m.pt", teacher=teacher, quantiles=[0.1, 0.9], **WEAK)
    assert np.isin(labelled, FRAME.y[: 630 - 6]).all()
    taught = report["teacher"]
    assert (taught["labelled_windows"], report["result"]) == (630 - 72 - 6 + 1, "student")
    rows = {row["name"]: row for row in taught["models"]}
    assert rows["student"]["mse"] < 1.25 * rows["teacher"]["mse"] < 0.5 * rows["untaught"]["mse"]
    assert all(row["latency_ms"] > 0 for row in rows.values())
    model = Checkpoint.load(tmp_path / "m.pt")
    assert (model.config.lookback, model.origin.teachers[0].name) == (24, "Seasonal")
    assert [path.name for path in tmp_path.iterdir()] == ["m.pt"]


@pytest.mark.slow
def test_a_bad_teacher_counts_for_nothing(tmp_path):
    report = tune(FRAME, tmp_path / "m.pt", teacher=Seasonal(-3), **WEAK)
    assert (report["teacher"]["weight"], report["result"]) == (0, "single")
    assert Checkpoint.load(tmp_path / "m.pt").origin is None


@pytest.mark.slow
def test_its_forecasts_survive_an_interruption_and_serve_the_refit(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Course, "student", interrupt)
        with pytest.raises(KeyboardInterrupt):
            tune(FRAME, tmp_path / "m.pt", teacher=Seasonal(), **WEAK)
    teacher = Seasonal()
    report = tune(FRAME, tmp_path / "m.pt", teacher=teacher, resume=True, refit=True, **WEAK)
    assert np.isin(teacher.read, FRAME.y[: 630 - 6]).sum() < 10  # only those that time it
    assert report["teacher"]["labelled_windows"] == 553
    assert report["before_refit"]


def test_blending_moves_what_the_teacher_lacks():
    ones = np.ones((1, 2, 1))
    own = Forecast(0 * ones, {0.9: ones}, {0.9: 3 * ones})
    assert blended(own, Forecast(4 * ones), 0.5).stacked().ravel().tolist() == [2, 2, 3, 3, 5, 3.5]
    assert blended(own, Forecast(4 * ones, {0.9: 9 * ones}), 0.5).quantiles[0.9].mean() == 5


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
            tune(FRAME, tmp_path / "m.pt", teacher=teacher, **WEAK)
    assert list(tmp_path.iterdir()) == []
