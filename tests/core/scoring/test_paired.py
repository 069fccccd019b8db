"""The paired interval, by which every two forecasters are compared."""

import numpy as np
import pytest

from duet_core.scoring.paired import Ratio, paired_ratio


def overlapping_errors(rng, origins, horizon):
    """Each origin's total of errors, of which neighbouring origins share most."""
    return np.convolve(rng.exponential(size=origins + horizon - 1), np.ones(horizon), "valid")


def test_equal_forecasters_are_seldom_told_apart_although_their_windows_overlap():
    rng = np.random.default_rng(0)
    told_apart = 0
    for _ in range(300):
        new = overlapping_errors(rng, 240, 12)
        old = overlapping_errors(rng, 240, 12)
        ratio = paired_ratio(new, old, np.arange(240), 12)
        told_apart += ratio.is_clearly_below() or ratio.is_clearly_above()
    assert 3 <= told_apart <= 30  # A 95% interval misses 15 times in 300.


def test_a_steady_gain_is_clear():
    rng = np.random.default_rng(0)
    old = overlapping_errors(rng, 240, 12)
    ratio = paired_ratio(0.9 * old + rng.normal(size=240), old, np.arange(240), 12)
    assert ratio.value == pytest.approx(0.9, abs=0.02)
    assert ratio.is_clearly_below()
    assert not ratio.is_clearly_below(0.85)


def test_many_entities_at_few_origins_prove_nothing():
    ratio = paired_ratio(np.ones(900), np.full(900, 2.0), np.arange(900) % 3, 1)
    assert ratio == Ratio(0.5, None)
    assert not ratio.is_clearly_below()


def test_origins_a_horizon_apart_do_not_overlap():
    new, old = np.random.default_rng(0).exponential(size=(2, 20))
    assert paired_ratio(new, old, 24 * np.arange(20), 24) == paired_ratio(
        new, old, np.arange(20), 1
    )
