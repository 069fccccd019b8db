"""What holds for the head that reads raw windows, whatever the window."""

from functools import cache

import numpy as np
import pandas as pd
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from duet_core import train
from duet_core.head_config import PRETRAINED

ROWS = 100
FEW = settings(max_examples=25)


@cache
def module(lookback=ROWS, channels=1):
    table = np.random.default_rng(0).normal(size=(ROWS, channels))
    sizes = {"lookback": lookback, "season": 7, "horizon": 9}
    return train(pd.DataFrame(table).add_prefix("y"), epochs=0, **sizes).to_module()


@torch.no_grad()
def outputs(*channels):
    """The point and both kinds of quantile, as `[1 + 2 * quantiles, steps, channels]`."""
    history = torch.tensor(np.stack(channels, 1), dtype=torch.float32)[None]
    point, *quantiles = module(*history.shape[1:])(history)
    return torch.cat([point[:, None], *quantiles], 1)[0].numpy()


@st.composite
def histories(draw):
    """A wave, a walk or sparse counts, with any gaps and any outlier, and at least one reading."""
    generator = np.random.default_rng(draw(st.integers(0, 10**6)))
    noise = generator.normal(size=ROWS)
    wave = 100 + 20 * np.sin(2 * np.pi * np.arange(ROWS) / 7) + noise
    kinds = [wave, noise.cumsum(), generator.poisson(0.3, ROWS) * 1.0, np.full(ROWS, 7.0)]
    series = draw(st.sampled_from(range(len(kinds))).map(kinds.__getitem__))
    series[generator.integers(ROWS)] += draw(st.sampled_from([0, 0, 150, -1e5]))
    is_absent = generator.random(ROWS) < draw(st.sampled_from([0, 0.05, 0.6]))
    is_absent[: draw(st.sampled_from([0, 0, 50, 97]))] = True
    is_absent[generator.integers(97, ROWS)] = False
    return np.where(is_absent, np.nan, series)


@FEW
@given(histories(), st.integers(-50, 50))
def test_scaling_a_history_scales_its_forecast(history, power):
    assume(np.nan_to_num(history).any())  # The bands of zeros take their scale from the table.
    # A power of two rounds no reading, so any difference is the model's own.
    plain = outputs(history)
    scaled = outputs(history * 2.0**power) / 2.0**power
    np.testing.assert_allclose(scaled, plain, rtol=1e-4, atol=1e-5 * np.abs(plain).max())


@FEW
@given(histories(), st.sampled_from([8, 31]))
def test_leading_nans_equal_a_shorter_history(history, rows):
    late = np.where(np.arange(ROWS) < ROWS - rows, np.nan, history)
    np.testing.assert_array_equal(outputs(late), outputs(history[-rows:]))


@FEW
@given(histories())
def test_the_median_lies_inside_its_band_and_no_quantiles_cross(history):
    point, *rest = outputs(history)
    steps, totals = np.split(np.array(rest), 2)
    assert np.isfinite([point, *rest]).all()
    assert (np.diff(steps, axis=0) >= 0).all()
    assert (np.diff(totals, axis=0) >= 0).all()
    median = steps[PRETRAINED.grid.index(0.5)]
    np.testing.assert_allclose(point, median, rtol=1e-6, atol=1e-5 * np.ptp(steps[3:-3]))


@FEW
@given(histories(), histories())
def test_one_channels_nans_spoil_no_other(history, other):
    beside_dead = outputs(history, np.full(ROWS, np.nan))
    assert np.isnan(beside_dead[..., 1]).all()
    np.testing.assert_array_equal(beside_dead[..., 0], outputs(history, other)[..., 0])


def test_one_sale_and_one_refund_among_zeros_have_a_band():
    history = np.zeros(ROWS)
    history[[-20, -13]] = 5, -18
    quantiles = outputs(history)[1 : 1 + len(PRETRAINED.grid)]
    assert (quantiles[-1] - quantiles[0] > 1).all()


def test_the_forecast_moves_smoothly_as_a_reading_becomes_an_outlier():
    wave = 100 + 20 * np.sin(2 * np.pi * np.arange(ROWS) / 7)
    wave += np.random.default_rng(0).normal(size=ROWS)
    history = torch.tensor(wave, dtype=torch.float32).repeat(600, 1)
    history[:, -9] += torch.arange(600)
    with torch.no_grad():
        point = module()(history[..., None])[0]
    assert point.diff(dim=0).abs().max() < 1.5  # for a move of 1 in the reading
    assert (point[-1] - point[0]).abs().max() < 3
