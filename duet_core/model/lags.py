"""The seasonal head's fixed features, as tables of lags and coefficients. It needs NumPy alone.

A window is cut into cycles of its season. A cycle's level is its mean, and its profile is the rest.
Every expert is a linear function of the window, so each is one column of a table.
"""

from collections.abc import Iterable
from functools import lru_cache
from math import ceil
from typing import NamedTuple

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Floats, Integers

CYCLES = 23  # that the head reads, unless a long season needs more
LONG_SEASONS = 3  # that it reads at most
WINDOW_EXPERTS, STEP_EXPERTS, SCATTERS = 47, 24, 8
_PLAIN_CYCLE = 6  # rows, where there is no season
_MOST_SCORED = 1024  # rows on which the naive rules are scored


class Filter(NamedTuple):
    """Weighted sums of a series' earlier rows, each of which gives a new series."""

    lags: tuple[int, ...]
    weights: Floats  # [outputs, lags]
    rows: int  # the newest ones, for which it is computed


class Tables(NamedTuple):
    """All that the head reads of a window, for one season, lookback and horizon."""

    cycle: int  # in rows
    stretch: Integers  # the window's row for each row of whole cycles; its first cycle repeats
    across_cycles: Filter  # with the next, it gives the errors of 24 naive rules
    within_cycle: Filter
    fading: Floats  # [scored rows, 3]: means with a short, a middling and a long memory
    of_window: Floats  # [lookback, WINDOW_EXPERTS]
    phase_rows: Integers  # [phases, sources]: the rows from which a phase's experts are made
    phase_starts: Integers  # [sources]: the first phase's rows again, counted in whole cycles
    of_phases: Floats  # [sources, cycles ahead * (STEP_EXPERTS + SCATTERS)]
    of_levels: Floats  # [cycles, the same]
    about_window: Floats  # what the network is told of the season and the lookback
    about_steps: Floats  # [horizon, features]


def full_lookback(season: int, long_season: int) -> int:
    """Return the most rows that the head makes use of."""
    cycle = season if season > 1 else _PLAIN_CYCLE
    return max(CYCLES * cycle, LONG_SEASONS * long_season + 2 * cycle)


def tables_of(config: ModelConfig) -> Tables:
    return tables(config.season, config.long_season, config.lookback, config.horizon)


@lru_cache(maxsize=8)
def tables(season: int, long_season: int, lookback: int, horizon: int) -> Tables:
    """Build the tables. A season that the lookback does not hold twice is not used."""
    has_season = 1 < season <= lookback // 2
    cycle = season if has_season else _PLAIN_CYCLE
    has_long = has_season and 0 < long_season <= lookback - 2 * cycle
    long = long_season // cycle if has_long else 3  # in cycles
    scored = min(max(14 * cycle, 72, long * cycle), _MOST_SCORED)
    scored = max(min(scored, lookback - (cycle if has_season else 1)), 1)
    within = _within_cycle(cycle, scored)
    across = _across_cycles(cycle, long, scored + max(within.lags))

    cycles = max(CYCLES, ceil(max(lookback, across.rows + max(across.lags)) / cycle))
    rows = np.arange(lookback - cycles * cycle, lookback)
    stretch = np.where(rows < 0, rows % min(cycle, lookback), rows)
    real = max(lookback // cycle, 1)
    of_window = np.zeros((lookback, WINDOW_EXPERTS))
    np.add.at(of_window, stretch, _window_experts(cycle, cycles, real, long))

    ahead = range(ceil(horizon / cycle))
    experts = np.concatenate([_step_experts(cycles, real, long, one) for one in ahead], -1)
    # A profile is a row less its cycle's level, so the levels take that part.
    of_rows, of_levels = experts[:-1], experts[-1] - experts[:-1].sum(0)
    shift, source = np.nonzero(of_rows.any(-1))
    reach = max(cycle // 12, 2)
    phases = np.arange(min(cycle, horizon))[:, None] + np.array([0, -1, 1, -reach, reach])[shift]

    memories = np.array([max(cycle / 2, 3), 2 * max(cycle, 5), max(8, long / 2) * max(cycle, 5)])
    fading = np.exp(-np.arange(scored)[::-1, None] / memories)
    sizes = np.log([cycle / 12, min(lookback / cycle, CYCLES) / 8, min(lookback, 64) / 32]) / 2
    is_week, is_year = has_long and long == 7, has_long and long > 7
    kinds = has_season, is_week, is_year, cycle in (5, 6, 7), cycle == 4
    return Tables(
        cycle=cycle,
        stretch=stretch,
        across_cycles=across,
        within_cycle=within,
        fading=fading / fading.sum(0),
        of_window=of_window,
        phase_rows=stretch[source * cycle + phases % cycle],
        phase_starts=source * cycle + phases[0] % cycle,
        of_phases=of_rows[shift, source],
        of_levels=of_levels,
        about_window=np.array([*sizes, *kinds], float),
        about_steps=_about_steps(cycle, horizon),
    )


def _across_cycles(cycle: int, long: int, rows: int) -> Filter:
    weights = [
        [1, 0, 0, 0, 0, 0],
        [1, -1, 0, 0, 0, 0],  # less the cycle before
        [1, -0.25, -0.25, -0.25, -0.25, 0],  # less the mean of four cycles
        [1, 0, 0, 0, 0, -1],  # less the long season before
    ]
    return Filter(tuple(cycle * back for back in (0, 1, 2, 3, 4, long)), np.array(weights), rows)


def _within_cycle(cycle: int, rows: int) -> Filter:
    weights = [
        [1, 0, 0, 0, 0, 0],
        [1, -1, 0, 0, 0, 0],  # the change in a step
        [1, 0, 0, 0, -1, 0],  # in a quarter of a cycle
        [1, 0, 0, 0, 0, -1],  # in a cycle
        [0.5, -1, 0.5, 0, 0, 0],  # the change of the change
        [0.25, 0.25, 0.25, 0.25, 0, 0],  # what lasts
    ]
    return Filter((0, 1, 2, 3, max(cycle // 4, 2), cycle), np.array(weights), rows)


def _mean_of(places: Iterable[int], length: int) -> Floats:
    """Return the weights of a mean over these places, which count back from 1, the newest."""
    chosen = length - np.clip(list(places), 1, length)
    return np.bincount(chosen, minlength=length) / len(chosen)


def _window_experts(cycle: int, cycles: int, real: int, long: int) -> Floats:
    """Return `[rows, WINDOW_EXPERTS]`. The first is the newest level; the rest are changes."""

    def mean(rows: int, cycles_back: Iterable[int] = (0,)) -> Floats:
        places = (back * cycle + row + 1 for back in cycles_back for row in range(rows))
        return _mean_of(places, cycles * cycle)

    def earlier(most: int) -> range:
        return range(1, max(min(most, real - 1), 1) + 1)

    level = mean(cycle)
    experts = [level]
    for rows in (1, 2, 3, max(cycle // 4, 4), max(cycle // 2, 5), max(cycle, 6), max(2 * cycle, 9)):
        recent, usual = mean(rows), mean(rows, earlier(8)) - mean(cycle, earlier(8))
        experts += [recent - level, recent - usual - level]
        experts += [recent - mean(rows, back) for back in ([1], earlier(4), [long])]
    experts += [mean(cycle, [back]) - level for back in range(1, 8)]
    experts += [mean(cycle, earlier(most)) - level for most in (6, 13, 22)]
    experts.append(mean(cycle, [long]) - mean(cycle, range(long + 1, long + 5)))
    return np.stack(experts, 1)


def _step_experts(cycles: int, real: int, long: int, ahead: int) -> Floats:
    """Return the experts of the cycle after `ahead` others, as `[6, cycles, experts]`.

    The first axis has the profile at a step's own phase, at four phases near it, and the level.
    """
    own, level = 0, 5

    def mean(part: int, cycles_back: Iterable[int]) -> Floats:
        return np.outer(np.eye(6)[part], _mean_of(cycles_back, cycles))

    def newest(count: int, part: int = own) -> Floats:
        return mean(part, range(1, min(count, real) + 1))

    usual = newest(8)
    surprises = [mean(own, [min(back, real)]) - usual for back in range(1, SCATTERS + 1)]
    experts = [usual, *surprises[:5], newest(3) - usual, newest(16) - usual]
    experts += [newest(4, near) - newest(4) for near in (1, 2, 3, 4)]
    experts.append((newest(1, 1) + newest(1, 2)) / 2 - newest(1))

    # The same cycle of each earlier long season, and how its level had moved since the origin.
    held = np.clip((real - 2) // long, 1, LONG_SEASONS)
    seasons = np.minimum(np.arange(1, LONG_SEASONS + 1), held) * long
    same = seasons - ahead % long
    experts += [mean(own, [back]) - usual for back in same]
    experts += [
        mean(level, [then]) - mean(level, [at + 1]) for then, at in zip(same, seasons, strict=True)
    ]
    experts += [mean(near, same) - newest(8, near) for near in (1, 2)]
    around = np.add.outer(same, [-2, -1, 0, 1, 2]).ravel()
    before = np.add.outer(seasons, [1, 2, 3, 4]).ravel()
    experts += [mean(level, same) - mean(level, around), mean(level, around) - mean(level, before)]
    experts.append(mean(level, same) - newest(held * long, level))
    return np.stack(experts + surprises, -1)


def _about_steps(cycle: int, horizon: int) -> Floats:
    steps = np.arange(1, horizon + 1)
    # Past the furthest step of pretraining, nothing may grow without bound.
    far, cycles = np.minimum(steps, 1024), np.minimum(steps / cycle, 64)
    nearness = 1 / steps, np.exp(-steps / 4), np.exp(-2 * cycles), np.exp(-cycles / 3)
    distance = np.log(far) / 2 - 1, np.log(cycles) / 2, np.sqrt(cycles) / 2
    return np.stack([*nearness, *distance, (steps - 1) % cycle / cycle - 0.5], 1)
