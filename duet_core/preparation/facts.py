"""All that the choice of settings needs to know of a table. It is measured once."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.data.known import cardinalities
from duet_core.data.schema import Schema, Split
from duet_core.preparation.dataset import Dataset
from duet_core.scoring.seasons import Seasons
from duet_core.tables import Table

# From so many training rows on, counted over all entities, a table is long. A body and a linear
# head can then learn something from nothing, and more epochs still gain.
LONG_TABLE_ROWS = 2000

# A channel rests on zero if a fiftieth of its rows lie under a twentieth of its high values.
_OFTEN = 0.02
_NEAR_ZERO = 0.05
_HIGH_QUANTILE = 0.95

# Forecasts that aim at the median may add up to this share less than the outcomes do.
_MOST_BIAS = 0.05
# That is judged on the validation part, or on this many seasons if the part is shorter.
_SEASONS_FOR_BIAS = 16
# The median of this many neighbouring rows stands in for a forecast that follows the level.
_NEIGHBOURS = 5

# A value over this many times its series' usual size is an outlier or a burst. Sparse sales stay
# well under that, since their usual size is that of the days with a sale.
_OUTLIER_SIZE = 50

# A larger panel is judged by a sample of its entities that has about so many cells.
_CELLS_SAMPLED = 2**18


@dataclass(frozen=True, kw_only=True)
class TableFacts:
    """The sizes and the habits of a table."""

    channels: int
    cardinalities: tuple[int, ...]  # There is one for each known value, the calendar's included.
    has_known_columns: bool
    entity_lengths: Integers  # These leave out any time steps that the request sets aside.
    pads_short_entities: bool

    training_rows: int  # It counts those of all entities.
    typical_training_rows: int  # It is the length of the median entity's training part.
    # It is the longest run of training rows between gaps that are skipped, or None without any.
    rows_between_gaps: int | None

    calendar_season: int  # It is the rows in a day, a week or a year, or 1 without dates.
    steps_through_days: bool  # Whether rows are times of day, so that seven seasons are a week.
    seasons: Seasons  # These are what the seasonal head should follow.
    seasons_are_the_calendars: bool

    never_negative: tuple[int, ...]  # These channels had no value below zero in training.
    resting_on_zero: tuple[int, ...]
    is_skewed: bool  # Whether the medians of some target add up to too little.
    has_outliers: bool

    @property
    def is_panel(self) -> bool:
        """Whether the table has several entities."""
        return len(self.entity_lengths) > 1

    @property
    def is_long(self) -> bool:
        """Whether there is much to learn from. Every choice by a table's length asks this."""
        return self.training_rows >= LONG_TABLE_ROWS


def measure_table(dataset: Dataset, seasons: Seasons) -> TableFacts:
    """Measure a table. No value of its test part is read."""
    table = dataset.table
    schema = dataset.schema
    starts = table.offsets[:-1]
    training_lengths = np.add.reduceat(table.rows_in(schema.split, "train"), starts, dtype=np.int64)
    lengths = np.add.reduceat(table.rows_in(dataset.all_rows, "train"), starts, dtype=np.int64)
    learned_lengths = training_lengths[training_lengths > 0]

    rows = _sampled_rows(table, schema.split)
    values = table.values[rows]
    is_outlier = _outliers(values, table.entity_of_row[rows])
    return TableFacts(
        channels=len(schema.channels),
        cardinalities=cardinalities(schema.known),
        has_known_columns=bool(table.known),
        entity_lengths=lengths[lengths > 0],
        pads_short_entities=bool(table.options.pad),
        training_rows=int(training_lengths.sum()),
        typical_training_rows=int(np.median(learned_lengths)) if len(learned_lengths) else 0,
        rows_between_gaps=_rows_between_gaps(table, schema.split),
        calendar_season=table.axis.season or 1,
        steps_through_days=table.axis.unit == "time",
        seasons=seasons,
        seasons_are_the_calendars=seasons[:2] == table.axis.seasons,
        never_negative=never_negative(schema),
        resting_on_zero=_resting_on_zero(values),
        is_skewed=_is_skewed(dataset, rows, np.where(is_outlier, np.nan, values)),
        has_outliers=bool(is_outlier.any()),
    )


def _rows_between_gaps(table: Table, split: Split) -> int | None:
    if table.gaps is None or not table.options.skip_invalid:
        return None
    is_gap = np.asarray(table.gaps[table.rows_in(split, "train")].any(axis=1))
    if not is_gap.any():
        return None
    return int(np.diff(np.flatnonzero(is_gap), prepend=-1, append=len(is_gap)).max()) - 1


def rows_before_test(table: Table, split: Split) -> Booleans:
    """Mark the rows on which a choice may be made."""
    _, test_start = split.bounds(table.steps, "validation")
    return np.asarray(table.step_of_row < test_start)


def never_negative(schema: Schema) -> tuple[int, ...]:
    """Return the channels that were never below zero in what a model has learned."""
    ranges = (schema.ranges or ())[: len(schema.channels)]
    return tuple(channel for channel, seen in enumerate(ranges) if seen.low >= 0)


def resting_on_zero(table: Table, split: Split) -> tuple[int, ...]:
    """Return the channels that often lie at zero or near it, and the counts that reach it."""
    return _resting_on_zero(table.values[_sampled_rows(table, split)])


def _resting_on_zero(rows: Floats) -> tuple[int, ...]:
    values = pd.DataFrame(rows)
    is_near_zero = values <= _NEAR_ZERO * values.quantile(_HIGH_QUANTILE)
    is_often_near = is_near_zero.mean() >= _OFTEN
    is_count = (values.min() == 0) & (values.fillna(0) % 1 == 0).all()
    return tuple(np.flatnonzero((is_often_near | is_count) & (values.min() >= 0)).tolist())


def _sampled_rows(table: Table, split: Split) -> Integers:
    """Return the rows before the test part, of every entity or of evenly spaced ones."""
    spacing = max(table.values.size // _CELLS_SAMPLED, 1)
    is_sampled = np.arange(len(table.first_ticks)) % spacing == 0
    return np.flatnonzero(
        rows_before_test(table, split) & np.repeat(is_sampled, np.diff(table.offsets))
    )


def _outliers(values: Floats, entity: Integers) -> Booleans:
    """Mark the cells of `[rows, channels]` that dwarf the other readings of their series."""
    sizes = pd.DataFrame(np.where(values == 0, np.nan, np.abs(values)))
    usual_size = sizes.groupby(entity).transform("median")
    return np.asarray(sizes > _OUTLIER_SIZE * usual_size)


def _is_skewed(dataset: Dataset, rows: Integers, values: Floats) -> bool:
    """Tell whether some target's medians add up too low, as those of sparse sales do.

    `values` are those of the table's `rows`, less any outliers, which no forecast should chase.
    """
    table = dataset.table
    schema = dataset.schema
    season = table.axis.season or 1
    validation_start, validation_stop = schema.split.bounds(table.steps, "validation")
    first_step = min(validation_start, validation_stop - _SEASONS_FOR_BIAS * season)
    is_recent = table.step_of_row[rows] >= first_step
    channels = sorted(set(schema.target_channels) & set(never_negative(schema)))
    recent = pd.DataFrame(values[is_recent][:, channels])
    if recent.empty:
        return False

    # Two kinds of median stand in for a forecast, and the one that adds up to more counts.
    entity = table.entity_of_row[rows[is_recent]]
    phase = table.step_of_row[rows[is_recent]] % season
    of_same_phase = recent.groupby([entity, phase]).transform("median")
    of_neighbours = recent.rolling(_NEIGHBOURS, min_periods=1).median()
    has_value = recent.notna()
    total = np.maximum(of_same_phase.where(has_value).sum(), of_neighbours.where(has_value).sum())
    return bool((total < (1 - _MOST_BIAS) * recent.sum()).any())
