"""Training on series whose bursts dwarf their usual level."""

import numpy as np
import pandas as pd
import pytest
import torch

from duet_core import train
from duet_core.data.windows import Windows
from duet_core.model.duet import Output
from duet_core.training import job
from duet_core.training.losses import POINT_LOSSES, pinball_loss
from duet_core.training.objective import on_pinball_scale, point_losses
from duet_core.training.units import _robust_spreads

LEVEL = 5000
NOISE = 500
UNIT = torch.ones(1, 1, 1)


def traffic(size, share):
    """Return 400 rows, of which this share lie in bursts of eight rows. The last 32 are calm."""
    generator = np.random.default_rng(0)
    is_burst = np.zeros(50, bool)
    is_burst[generator.choice(46, round(share * 50), replace=False)] = True
    calm = generator.normal(LEVEL, NOISE, 400)
    return np.where(is_burst.repeat(8), size * calm, calm)


def spread_of(series):
    return _robust_spreads(Windows(series[:, None], np.arange(len(series) - 9), 8, 2)).item()


def raw_output(forecast):
    return Output(forecast.view(1, 1, 1), None, None, is_void=torch.zeros(1, 1, 1, dtype=bool))


@pytest.mark.slow
@pytest.mark.parametrize(("size", "share"), [(18_000, 0.12), (10_000, 0.35), (20, 0.12)])
def test_training_leaves_the_band_of_calm_rows_near_their_noise(size, share, monkeypatch):
    monkeypatch.setattr(job, "_replaces", lambda *_, **__: True)
    series = traffic(size, share)
    frame = pd.DataFrame({"time": pd.date_range("2024", periods=400, freq="min"), "y": series})
    model = train(frame, horizon=3, split=(0.8, 0.2, 0), epochs=3, patience=3)
    history = series[None, -model.config.lookback :, None]
    quantiles = model.predictor().forecast(history, 3, quantiles=(0.1, 0.5, 0.9)).quantiles
    assert model.kept_epoch == 3
    np.testing.assert_allclose(quantiles[0.5], LEVEL, atol=NOISE)
    # The noise alone gives a width of 2.6 of its standard deviations.
    widths = (quantiles[0.9] - quantiles[0.1]).ravel() / NOISE
    assert 1.5 < widths[0] < 5
    # Where a burst's chance nears a tenth, the true 90% quantile is a burst, and no noise.
    is_calm = series < 2 * LEVEL
    chances = np.array([(~is_calm[step:][is_calm[:-step]]).mean() for step in (1, 2, 3)])
    assert widths[chances < 0.06].max() < 15


@pytest.mark.parametrize("share", [0.05, 0.12, 0.2])
def test_the_size_of_its_bursts_does_not_set_an_entitys_spread(share):
    assert NOISE / 2 < spread_of(traffic(18_000, share)) < 30 * NOISE


def test_days_of_sunshine_and_sparse_sales_are_no_bursts():
    generator = np.random.default_rng(0)
    solar = (500 * np.sin(np.arange(480) * np.pi / 12) - 100).clip(0)
    assert spread_of(solar + generator.normal(0, 0.01, 480)) == pytest.approx(solar.std(), rel=0.2)
    sales = 3.0 * (generator.random(480) < 0.04)
    assert spread_of(sales) == pytest.approx(sales.std())


@pytest.mark.parametrize("loss", POINT_LOSSES)
def test_a_burst_hardly_pulls_on_the_forecast(loss):
    def pull(outcome):
        forecast = torch.zeros(1, requires_grad=True)
        point_losses(POINT_LOSSES[loss], raw_output(forecast), outcome * UNIT, UNIT).backward()
        return -forecast.grad.item()

    assert 0 < pull(1e6) < pull(50) / 100


@pytest.mark.parametrize(("quantile", "direction"), [(1e3, 1), (1e12, -1)])
def test_a_far_quantile_is_drawn_to_the_size_of_the_bursts(quantile, direction):
    output = raw_output(torch.zeros(1))
    outcomes = torch.tensor([0.0] * 9 + [1e6]).view(1, 1, 10, 1)
    far = torch.full((1, 1, 1, 1), quantile, requires_grad=True)
    scaled = [on_pinball_scale(values, output, UNIT) for values in (far, outcomes)]
    pinball_loss(*scaled, torch.tensor(0.95)).sum().backward()
    assert -far.grad.sign().item() == direction
