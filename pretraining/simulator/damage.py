"""What happens to a series on its way into a table: outliers, bursts, new units and gaps."""

import numpy as np

from duet_core.data.arrays import Booleans, Floats
from pretraining.simulator.parts import Parts

_NEWEST_ROWS = 6


def with_outliers(draw: Parts, series: Floats) -> Floats:
    """Give some series wild readings, bursts, false zeros or a change of units.

    The first three go on in the future as they did in the past, so they teach the far quantiles.
    """
    # The size of a series is measured locally, as a boom's changes over time.
    usual_change = np.abs(np.diff(series, axis=1)).mean(1, keepdims=True)
    size = np.minimum(usual_change, np.abs(series) + usual_change / 100) + 0.02 * np.abs(series)
    rate = np.minimum(draw.size(0.3, 12) / draw.steps, 0.03)
    length = np.where(draw.chance(0.75), 1, draw.size(2, 12))
    is_wild = draw.spells(rate, length) & draw.chance(0.09)
    wild = series + size * draw.size(5, 3e4) * draw.sign(0.8) * np.exp(0.4 * draw.white())
    series = np.where(is_wild, np.where(draw.chance(0.15), 0, wild), series)

    is_before_change = (draw.time < draw.step_of_a_break()) & draw.chance(0.02)
    return np.where(is_before_change, series * draw.size(4, 2000) ** draw.sign(0.6), series)


def slips(random: np.random.Generator, windows: int) -> Floats:
    """Draw a one-off error for the newest rows of a few windows, in units of their mean size.

    An outlier matters most there, and one that lies anywhere in a series is seldom there.
    """
    errors = np.zeros((windows, _NEWEST_ROWS), np.float32)
    sizes = np.exp(random.uniform(np.log(1), np.log(3000), windows))
    signs = np.where(random.random(windows) < 0.7, 1, -1)
    has_slip = random.random(windows) < 0.025
    # Half of them are in the very last row.
    age = np.minimum(random.geometric(0.5, windows), _NEWEST_ROWS)
    errors[np.arange(windows), -age] = has_slip * signs * sizes
    return errors


def gaps(draw: Parts) -> Booleans:
    """Mark absent cells: scattered ones, outages of a few cycles, and a rare long one."""
    is_scattered = draw.events(draw.size(0.003, 0.5, chance=0.07))
    length = draw.size(2, 4 * draw.cycle)
    share_absent = draw.size(0.01, 0.4, chance=0.1)
    is_in_outage = draw.spells(share_absent / length, length)
    since_failure = draw.time - draw.steps * draw.between(0.1, 1)
    is_failed = (since_failure >= 0) & (since_failure < draw.size(2, draw.steps))
    return is_scattered | is_in_outage | (is_failed & draw.chance(0.04))


def with_known_effects(draw: Parts, series: Floats) -> tuple[Floats, Floats]:
    """Add the effects of an offer and of a smooth driver, such as a temperature.

    Return the series, and those known values as `[count, steps, 2]`.
    """
    is_on_offer = draw.spells(draw.size(0.01, 0.15), draw.size(0.7, 1 + draw.cycle / 2))
    driver = draw.wander(draw.cycle / 4, 4 * draw.cycle, smooth=0.5)
    effect = draw.size(0.05, 1, chance=0.7) * is_on_offer
    effect = effect + draw.size(0.02, 0.3, chance=0.7) * draw.sign() * driver
    usual_change = np.abs(np.diff(series, axis=1)).mean(1, keepdims=True)
    added = series + 5 * np.minimum(usual_change, np.abs(series)) * effect
    series = np.where(draw.chance(0.6), series * np.exp(effect), added)
    return series, np.stack([is_on_offer, driver], 2, dtype=np.float32)
