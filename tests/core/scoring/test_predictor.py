"""A predictor that is not DUET is scored, compared, averaged and distilled."""

from statistics import NormalDist

import numpy as np
import pytest
import torch

from duet_core import train
from duet_core.data.arrays import Forecast
from duet_core.data.schema import Split
from duet_core.preparation.choice import NO_ROUTER
from duet_core.preparation.dataset import Dataset
from duet_core.preparation.request import DataOptions
from duet_core.scoring.baselines import Naive
from duet_core.scoring.paired import ratio_margin
from duet_core.scoring.predictor import Mean, forecast_windows
from duet_core.scoring.scorer import QuantileRequest, Scorer
from duet_core.training import distillation
from duet_core.training.job import Job
from tests.support import TINY, make_frame

NOISE = 0.5  # of the table


class MeanOfSeasons:
    """Each step is the mean of that step in the last four seasons, with normal quantiles."""

    season, seasons = 12, 4
    lookback = season * seasons

    def forecast(self, history, horizon, *, quantiles=(), **_):
        assert history.shape[1] == self.lookback
        by_season = history.reshape(len(history), self.seasons, self.season, -1)
        point = by_season.mean(1)[:, np.arange(horizon) % self.season]
        variance = by_season.var(1, ddof=1).mean(1, keepdims=True)
        spread = np.sqrt(variance * (1 + 1 / self.seasons))
        return Forecast(point, {q: point + NormalDist().inv_cdf(q) * spread for q in quantiles})


@pytest.fixture(scope="module")
def dataset():
    return Dataset.read(make_frame(2000), DataOptions(), None, Split((0.6, 0.4, 0.0)))


@pytest.fixture(scope="module")
def scorer(dataset):
    return Scorer(dataset.windows(48, 6)[1], np.ones(3), [0, 1, 2], by_window=True)


def test_it_is_scored_as_theory_says(scorer):
    errors = scorer.errors(MeanOfSeasons(), QuantileRequest(levels=[80]))
    assert errors.scores()[0]["mse"] == pytest.approx(NOISE**2 * (1 + 1 / 4), rel=0.06)
    assert errors.overall_coverage()["80"]["coverage"] == pytest.approx(80, abs=3)


def test_it_is_compared_with_a_baseline_of_another_lookback(scorer):
    errors = scorer.score({"old": Naive(12), "new": MeanOfSeasons()})
    old, new = (errors[name].point.by_window("mse").sum(1) for name in ("old", "new"))
    ratio, margin = new.sum() / old.sum(), ratio_margin(new, old, 6)
    assert ratio - margin < 1.25 / 2 < ratio + margin < 1


def test_an_ensemble_gives_each_member_its_own_history(scorer):
    members = [MeanOfSeasons(), Naive(12)]
    first, second, mean = (
        forecast_windows(one, scorer.windows).point for one in (*members, Mean(members))
    )
    np.testing.assert_allclose(mean, (first + second) / 2, rtol=1e-6)


def test_a_forecast_that_is_not_a_number_is_never_left_out_of_the_score(scorer):
    class Faulty(MeanOfSeasons):
        def forecast(self, *given, **more):
            made = super().forecast(*given, **more)
            made.point[0, 0, 0] = np.nan
            return made

    assert np.isnan(scorer.errors(Faulty()).loss("mse"))


def test_it_is_distilled_into_a_duet_with_a_shorter_lookback(dataset, scorer):
    blank = train(make_frame(2000), split=(0.6, 0.4, 0), epochs=1, **TINY)
    blank = distillation.init_student(blank, {"learning_rate": 0.01} | NO_ROUTER)
    training, _ = dataset.windows(48, 6)
    soft_targets = distillation.Labeller(MeanOfSeasons(), training, ()).label()
    student = Job(blank, training, None, soft_targets).run(torch.device("cpu"))
    errors = scorer.score({"teacher": MeanOfSeasons(), "student": student.predictor()})
    assert errors["student"].loss("mse") < 1.15 * errors["teacher"].loss("mse")
