"""The naive forecasts pass over absent cells."""

import numpy as np

from duet_core.scoring.baselines import MovingMean, Naive

NAN = np.nan


def forecast(baseline, rows, horizon):
    history = np.array(rows, float)[None, :, None]
    return baseline.forecast(history, horizon).point.ravel().tolist()


def test_the_seasonal_naive_takes_the_latest_reading_at_each_phase():
    assert forecast(Naive(3, reach=7), [9, 1, 2, 3, 4, NAN, 6], 4) == [4, 2, 6, 4]


def test_a_phase_with_no_reading_takes_the_latest_of_all():
    assert forecast(Naive(3, reach=6), [NAN, NAN, NAN, NAN, 5, 6], 3) == [6, 5, 6]


def test_the_moving_mean_averages_its_readings_or_reaches_further_back():
    assert forecast(MovingMean(3, reach=5), [9, 9, 1, NAN, 3], 2) == [2, 2]
    assert forecast(MovingMean(3, reach=5), [9, 7, NAN, NAN, NAN], 1) == [7]
