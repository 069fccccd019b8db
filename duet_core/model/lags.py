"""The seasonal head's fixed features, as tables of lags and coefficients. It needs NumPy alone.

A window is cut into cycles of its season. A cycle's level is its mean, and its profile is the rest.
An expert is a linear function of the window, so each is one column of a table.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import ceil
from typing import NamedTuple

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Floats, Integers
from duet_core.head_config import PRETRAINED, SCATTERS, WINDOW_EXPERTS, HeadConfig

_DAYS_IN_A_WEEK = 7
# Without a long season, the features that would look one back look back this many cycles.
_STAND_IN_LONG_SEASON = 3
# One naive rule predicts the mean of this many earlier cycles.
_CYCLES_IN_A_MEAN = 4
# A phase's usual value is its mean over this many of the newest cycles.
_USUAL_CYCLES = 8
# No horizon of pretraining is longer than these, so a step's description stops growing there.
_FURTHEST_STEP = 1024
_FURTHEST_CYCLE = 64

# A step's experts read these parts of each earlier cycle.
_SAME_PHASE = 0
_NEXT_PHASES = (1, 2)  # They lie one row before and after the step's phase.
_NEAR_PHASES = (3, 4)  # They lie a twelfth of a cycle before and after it.
_LEVEL = 5
_PARTS = 6


class Filter(NamedTuple):
    """Weighted sums of a series' earlier rows, each of which gives a new series."""

    lags: tuple[int, ...]
    weights: Floats  # [outputs, lags]
    rows: int  # It is computed for so many of the newest rows.


class Layout(NamedTuple):
    """How the head cuts a window, for one season and lookback."""

    cycle: int  # The rows in a cycle.
    has_season: bool  # Otherwise the cycle is a plain one, whose phases mean nothing.
    has_long_season: bool
    long_cycles: int  # The cycles in a long season, or in its stand-in.
    cycles: int  # The cycles that the head reads.
    real_cycles: int  # Those of them that its experts use.
    scored: int  # The newest rows, on which the naive rules are scored.

    @property
    def rows(self) -> int:
        """The rows that the head reads, which are whole cycles."""
        return self.cycles * self.cycle

    @property
    def long_season(self) -> int:
        """The rows in a long season, or in its stand-in."""
        return self.long_cycles * self.cycle


class Tables(NamedTuple):
    """All that the head reads of a window, for one season, lookback and horizon.

    A head that reads raw windows gets `layout.rows` filled rows. Any other gets the lookback, and
    repeats its first cycle to make up whole cycles.
    """

    layout: Layout
    whole_cycles: Integers  # [layout.rows]: the input's row for each row of whole cycles
    across_cycles: Filter  # This filter and then the next give the errors of 24 naive rules.
    within_cycle: Filter
    fading: Floats  # [scored rows, memories]: the weights of means that forget
    of_window: Floats  # [input rows, WINDOW_EXPERTS]
    phase_rows: Integers  # [phases, sources]: the input's rows that make each phase's experts
    phase_starts: Integers  # [sources]: the first phase's rows again, counted in whole cycles
    of_phases: Floats  # [sources, cycles ahead * (STEP_EXPERTS + SCATTERS)]
    of_levels: Floats  # [cycles, cycles ahead * (STEP_EXPERTS + SCATTERS)]
    about_window: Floats  # [WINDOW_FACTS]
    about_steps: Floats  # [horizon, STEP_FACTS]

    def stored(self) -> dict[str, Floats]:
        """Return the coefficients by name. A checkpoint keeps them with its weights."""
        return {
            "across_cycles": self.across_cycles.weights,
            "within_cycle": self.within_cycle.weights,
            "fading": self.fading,
            "of_window": self.of_window,
            "of_phases": self.of_phases,
            "of_levels": self.of_levels,
            "about_window": self.about_window,
            "about_steps": self.about_steps,
        }


def full_lookback(season: int, long_season: int, head: HeadConfig = PRETRAINED) -> int:
    """Return the most rows that the head makes use of."""
    cycle = season if season > 1 else head.plain_cycle
    # Two more cycles show the level just before the oldest long season.
    return max(head.cycles * cycle, head.long_seasons * long_season + 2 * cycle)


def tables_of(config: ModelConfig) -> Tables:
    """Return the tables of a seasonal model."""
    return tables(config.head_config, layout_of(config), config.lookback, config.horizon)


def layout_of(config: ModelConfig) -> Layout:
    """Return how a seasonal model cuts its windows."""
    return cut(config.head_config, config.season, config.long_season, config.lookback)


def cut(head: HeadConfig, season: int, long_season: int, lookback: int) -> Layout:
    """Decide how a window is cut. A season that the lookback cannot show is not used."""
    # A raw window may show its second cycle only in part.
    rows_for_a_season = season + 1 if head.reads_raw_windows else 2 * season
    has_season = season > 1 and lookback >= rows_for_a_season
    cycle = season if has_season else head.plain_cycle
    has_long_season = has_season and 0 < long_season <= lookback - 2 * cycle
    long_cycles = long_season // cycle if has_long_season else _STAND_IN_LONG_SEASON

    scored = max(head.scored_cycles * cycle, head.fewest_scored, long_cycles * cycle)
    scored = min(scored, head.most_scored)
    if head.reads_raw_windows and has_long_season:
        # Only a whole long season shows whether the weekend differs.
        scored = max(scored, long_season)
    if not head.reads_raw_windows:
        rows_with_a_past = lookback - (cycle if has_season else 1)
        scored = max(min(scored, rows_with_a_past), 1)
    filter_reach = max(_within_lags(cycle)) + max(_across_lags(cycle, long_cycles))
    cycles = max(head.cycles, ceil(max(lookback, scored + filter_reach) / cycle))

    if not head.reads_raw_windows:
        real_cycles = max(lookback // cycle, 1)
        return Layout(cycle, has_season, has_long_season, long_cycles, cycles, real_cycles, scored)
    if has_long_season:
        seasons_begun = ceil((lookback - 2 * cycle) / long_season)
        cycles = max(cycles, min(seasons_begun, head.long_seasons) * long_cycles + 2)
    return Layout(cycle, has_season, has_long_season, long_cycles, cycles, cycles, scored)


@lru_cache(maxsize=8)
def tables(head: HeadConfig, layout: Layout, lookback: int, horizon: int) -> Tables:
    """Build the tables for windows of this layout."""
    cycle = layout.cycle
    input_rows = layout.rows if head.reads_raw_windows else lookback
    rows = np.arange(input_rows - layout.rows, input_rows)
    whole_cycles = np.where(rows < 0, rows % min(cycle, input_rows), rows)
    of_window = np.zeros((input_rows, WINDOW_EXPERTS))
    np.add.at(of_window, whole_cycles, _window_experts(layout))

    cycles_ahead = range(ceil(horizon / cycle))
    experts = np.concatenate([_step_experts(head, layout, ahead) for ahead in cycles_ahead], -1)
    of_rows = experts[:_LEVEL]
    # A profile is a row less its cycle's level, so the levels take that part.
    of_levels = experts[_LEVEL] - of_rows.sum(0)
    part, source_cycle = np.nonzero(of_rows.any(-1))
    near = max(cycle // 12, 2)
    shift_of_part = np.array([0, -1, 1, -near, near])
    phases = (np.arange(min(cycle, horizon))[:, None] + shift_of_part[part]) % cycle

    within_cycle = _within_cycle(layout)
    return Tables(
        layout=layout,
        whole_cycles=whole_cycles,
        across_cycles=_across_cycles(layout, layout.scored + max(within_cycle.lags)),
        within_cycle=within_cycle,
        fading=fading_means(layout),
        of_window=of_window,
        phase_rows=whole_cycles[source_cycle * cycle + phases],
        phase_starts=source_cycle * cycle + phases[0],
        of_phases=of_rows[part, source_cycle],
        of_levels=of_levels,
        about_window=_about_window(head, layout, input_rows),
        about_steps=_about_steps(cycle, horizon),
    )


def _across_lags(cycle: int, long_cycles: int) -> tuple[int, ...]:
    return tuple(cycle * back for back in (*range(_CYCLES_IN_A_MEAN + 1), long_cycles))


def _across_cycles(layout: Layout, rows: int) -> Filter:
    weights = [
        [1, 0, 0, 0, 0, 0],  # The row itself.
        [1, -1, 0, 0, 0, 0],  # The row less the cycle before.
        [1, -0.25, -0.25, -0.25, -0.25, 0],  # The row less the mean of four cycles.
        [1, 0, 0, 0, 0, -1],  # The row less the long season before.
    ]
    return Filter(_across_lags(layout.cycle, layout.long_cycles), np.array(weights), rows)


def nearest_lags(layout: Layout) -> tuple[int, ...]:
    """Return the nearest earlier row that each output of the filter across cycles reads."""
    return (0, layout.cycle, layout.cycle, layout.long_season)


def _within_lags(cycle: int) -> tuple[int, ...]:
    quarter = max(cycle // 4, 2)
    return (0, 1, 2, 3, quarter, cycle)


def _within_cycle(layout: Layout) -> Filter:
    weights = [
        [1, 0, 0, 0, 0, 0],  # The row itself.
        [1, -1, 0, 0, 0, 0],  # The change in a step.
        [1, 0, 0, 0, -1, 0],  # The change in a quarter of a cycle.
        [1, 0, 0, 0, 0, -1],  # The change in a cycle.
        [0.5, -1, 0.5, 0, 0, 0],  # The change of the change.
        [0.25, 0.25, 0.25, 0.25, 0, 0],  # What lasts for four rows.
    ]
    return Filter(_within_lags(layout.cycle), np.array(weights), layout.scored)


def fading_means(layout: Layout) -> Floats:
    """Return the weights of three means over the scored rows, which forget at different rates."""
    # A very short cycle is taken as five rows, so that each mean has enough of them.
    cycle = max(layout.cycle, 5)
    half_a_cycle = max(layout.cycle / 2, 3)
    two_cycles = 2 * cycle
    many_cycles = max(_USUAL_CYCLES, layout.long_cycles / 2) * cycle
    age = np.arange(layout.scored)[::-1, None]
    weights = np.exp(-age / np.array([half_a_cycle, two_cycles, many_cycles]))
    return np.asarray(weights / weights.sum(0))


def mean_of(places: Iterable[int], length: int) -> Floats:
    """Return the weights of a mean over these places, which count back from 1, the newest.

    A place before the first stands for the first.
    """
    chosen = length - np.clip(list(places), 1, length)
    return np.bincount(chosen, minlength=length) / len(chosen)


def _window_experts(layout: Layout) -> Floats:
    """Return `[rows, WINDOW_EXPERTS]`. The first is the newest level, and the rest are changes."""
    cycle = layout.cycle
    long_cycles = layout.long_cycles

    def mean(rows: int, cycles_back: Sequence[int] = (0,)) -> Floats:
        """Average the last so many rows of these cycles, of which 0 is the newest."""
        places = np.add.outer(np.multiply(cycles_back, cycle), np.arange(1, rows + 1))
        return mean_of(places.ravel(), layout.rows)

    def earlier(most: int) -> range:
        """Return up to so many cycles before the newest."""
        return range(1, max(min(most, layout.real_cycles - 1), 1) + 1)

    level = mean(cycle)
    experts = [level]

    # The spans run from one row to two cycles. Their floors keep them apart in a short cycle.
    spans = (1, 2, 3, max(cycle // 4, 4), max(cycle // 2, 5), max(cycle, 6), max(2 * cycle, 9))
    for span in spans:
        recent = mean(span)
        usual_profile = mean(span, earlier(_USUAL_CYCLES)) - mean(cycle, earlier(_USUAL_CYCLES))
        experts.append(recent - level)
        experts.append(recent - usual_profile - level)
        experts.append(recent - mean(span, [1]))
        experts.append(recent - mean(span, earlier(_CYCLES_IN_A_MEAN)))
        experts.append(recent - mean(span, [long_cycles]))

    # These give the trend: the level of each of seven cycles, and of three longer stretches.
    experts += [mean(cycle, [back]) - level for back in range(1, _USUAL_CYCLES)]
    experts += [mean(cycle, earlier(most)) - level for most in (6, 13, 22)]
    # This says how the level stood against the cycles before it, a long season ago.
    before_then = range(long_cycles + 1, long_cycles + 1 + _CYCLES_IN_A_MEAN)
    experts.append(mean(cycle, [long_cycles]) - mean(cycle, before_then))
    return np.stack(experts, 1)


def _step_experts(head: HeadConfig, layout: Layout, ahead: int) -> Floats:
    """Return the experts of the cycle that follows `ahead` others, `[parts, cycles, experts]`."""

    def mean(part: int, cycles_back: Iterable[int]) -> Floats:
        """Average one part of these cycles, of which 1 is the newest."""
        weights = np.zeros((_PARTS, layout.cycles))
        weights[part] = mean_of(cycles_back, layout.cycles)
        return weights

    def newest(count: int, part: int = _SAME_PHASE) -> Floats:
        return mean(part, range(1, min(count, layout.real_cycles) + 1))

    # These say what the step's phase usually is, and how newer and older cycles differ.
    usual = newest(_USUAL_CYCLES)
    surprises = [
        mean(_SAME_PHASE, [min(back, layout.real_cycles)]) - usual
        for back in range(1, SCATTERS + 1)
    ]
    experts = [usual, *surprises[:5], newest(3) - usual, newest(2 * _USUAL_CYCLES) - usual]

    # These let the network smooth a noisy profile, or shift one whose timing slips.
    for part in (*_NEXT_PHASES, *_NEAR_PHASES):
        experts.append(newest(_CYCLES_IN_A_MEAN, part) - newest(_CYCLES_IN_A_MEAN))
    experts.append(sum(newest(1, part) for part in _NEXT_PHASES) / 2 - newest(1))

    # These read the same cycle of each earlier long season, and how its level had moved since
    # the origin's. Where the window holds fewer long seasons, the oldest stands in for the rest.
    seasons_held = np.clip((layout.real_cycles - 2) // layout.long_cycles, 1, head.long_seasons)
    seasons_back = np.minimum(np.arange(1, head.long_seasons + 1), seasons_held)
    origin_then = seasons_back * layout.long_cycles + 1
    step_then = origin_then - 1 - ahead % layout.long_cycles
    experts += [mean(_SAME_PHASE, [back]) - usual for back in step_then]
    experts += [
        mean(_LEVEL, [step]) - mean(_LEVEL, [origin])
        for step, origin in zip(step_then, origin_then, strict=True)
    ]
    experts += [mean(part, step_then) - newest(_USUAL_CYCLES, part) for part in _NEXT_PHASES]

    # These are the same moves of the level, smoothed over five cycles and over four.
    around_step = np.add.outer(step_then, np.arange(-2, 3)).ravel()
    up_to_origin = np.add.outer(origin_then, np.arange(_CYCLES_IN_A_MEAN)).ravel()
    experts.append(mean(_LEVEL, step_then) - mean(_LEVEL, around_step))
    experts.append(mean(_LEVEL, around_step) - mean(_LEVEL, up_to_origin))
    experts.append(mean(_LEVEL, step_then) - newest(seasons_held * layout.long_cycles, _LEVEL))
    return np.stack(experts + surprises, -1)


def _about_window(head: HeadConfig, layout: Layout, input_rows: int) -> Floats:
    """Describe the season and the lookback. Each divisor is a usual value, which gives zero."""
    rows_in_a_cycle = layout.cycle / 12
    cycles_read = min(input_rows / layout.cycle, head.cycles) / 8
    rows_read = min(input_rows, 64) / 32
    sizes = np.log([rows_in_a_cycle, cycles_read, rows_read]) / 2

    long_is_a_week = layout.has_long_season and layout.long_cycles == _DAYS_IN_A_WEEK
    long_is_longer = layout.has_long_season and layout.long_cycles > _DAYS_IN_A_WEEK
    cycle_is_a_week = layout.cycle in (5, 6, 7)
    cycle_is_quarters = layout.cycle == 4
    kinds = [layout.has_season, long_is_a_week, long_is_longer, cycle_is_a_week, cycle_is_quarters]
    return np.array([*sizes, *kinds], float)


def _about_steps(cycle: int, horizon: int) -> Floats:
    """Describe how far ahead each step lies, in rows and in cycles, with numbers near 1."""
    steps = np.arange(1, horizon + 1)
    rows_ahead = np.minimum(steps, _FURTHEST_STEP)
    cycles_ahead = np.minimum(steps / cycle, _FURTHEST_CYCLE)
    nearness = [1 / steps, np.exp(-steps / 4), np.exp(-2 * cycles_ahead), np.exp(-cycles_ahead / 3)]
    distance = [np.log(rows_ahead) / 2 - 1, np.log(cycles_ahead) / 2, np.sqrt(cycles_ahead) / 2]
    phase = (steps - 1) % cycle / cycle - 0.5
    return np.stack([*nearness, *distance, phase], 1)
