"""How many rows of history each head reads."""

from typing import NamedTuple

import numpy as np

from duet_core.config import MAX_STEPS
from duet_core.data.windows import FEWEST_ROWS
from duet_core.model.lags import full_lookback
from duet_core.preparation.facts import TableFacts

# The paper's longest lookback is 512 rows. A week or a horizon may take up to twice that.
_LONGEST = 512
_LONGEST_FOR_A_WEEK = 1024

# These shares of 512 rows are about the lookbacks that the paper tries: 96, 192, 336 and 512.
_SHARES_OF_LONGEST = (0.19, 0.37, 0.67, 1.0)

# A history takes a quarter of the training rows at most, so that most of them begin a window.
_TRAINING_ROWS_PER_LOOKBACK = 4

# A lookback is rounded to whole seasons if the longest one holds this much of a season.
_MOST_OF_A_SEASON = 0.75


class Lookback(NamedTuple):
    """A number of rows, and why it is that many."""

    rows: int
    reason: str


def seasonal_lookback(facts: TableFacts, season: int, long_season: int) -> Lookback:
    """Return as many rows as the head can use, or as the table's longest entity has.

    Short entities, late columns and gaps do not count, since the head takes absent cells. The
    exception is gaps that the user asked to skip, which no window may touch.
    """
    longest_entity = int(facts.entity_lengths.max())
    # The head compares the two newest seasons with the same two a long season before.
    holds_long_season = longest_entity >= long_season + 2 * season
    usable = min(full_lookback(season, long_season if holds_long_season else 0), MAX_STEPS)
    if facts.rows_between_gaps is not None:
        # Half of the run leaves its other half to begin windows.
        fitting = max(facts.rows_between_gaps // 2, FEWEST_ROWS)
        if fitting < min(usable, longest_entity):
            return Lookback(fitting, "windows must fit between the gaps")
    if usable <= longest_entity:
        return Lookback(usable, "the head makes use of so many rows")
    return Lookback(max(longest_entity, FEWEST_ROWS), "the longest series has so many rows")


def linear_lookbacks(facts: TableFacts, horizon: int) -> list[int]:
    """Return the lookbacks that suit the linear head, from the shortest up.

    They are whole weeks or seasons where those fit, and leave most of the rows as windows.
    """
    rows = facts.typical_training_rows
    season = facts.calendar_season
    week = 7 * season if facts.steps_through_days else season
    wanted = max(_LONGEST, min(horizon, _LONGEST_FOR_A_WEEK))
    if week <= _LONGEST_FOR_A_WEEK:
        wanted = max(wanted, week)
    longest = min(wanted, rows // _TRAINING_ROWS_PER_LOOKBACK)

    # Rounding up to whole seasons may pass `longest`, but never this limit.
    limit = rows - horizon
    if not facts.pads_short_entities:
        # A lookback past an entity's length would leave it without a forecast. An entity that is
        # too short even for the shortest lookback does not hold the others back.
        lengths = facts.entity_lengths
        long_enough = lengths[lengths >= _SHARES_OF_LONGEST[0] * longest]
        limit = min(limit, int(np.min(long_enough, initial=rows)))
        longest = min(longest, limit)

    def in_whole_cycles(steps: float) -> int:
        if steps >= week:
            cycle = week
        elif longest >= _MOST_OF_A_SEASON * season:
            cycle = season
        else:
            cycle = 1
        rounded = max(round(steps / cycle), 1) * cycle
        fitting = rounded if rounded <= max(limit, longest) else int(steps)
        return max(fitting, 2)  # A single row has no spread to be measured in.

    lookbacks = sorted({in_whole_cycles(share * longest) for share in _SHARES_OF_LONGEST})
    if facts.is_long:
        return lookbacks
    # A model cannot learn the season from so few rows, so it must see it twice in each history.
    return [lookback for lookback in lookbacks if lookback >= 2 * season] or lookbacks
