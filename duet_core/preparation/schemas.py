"""What a model remembers of the table that it was made for."""

from collections.abc import Sequence
from datetime import timezone

import numpy as np
import pandas as pd
from msgspec.structs import replace as replace_fields

from duet_core.data.arrays import Booleans, Floats
from duet_core.data.calendar import Holidays, look_up, supported
from duet_core.data.known import MAX_FEATURES, NO_EVENT, Feature
from duet_core.data.names import locate, match_key
from duet_core.data.schema import Scaler, Schema, Split
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import listing, option
from duet_core.scoring.ranges import measure_ranges
from duet_core.tables import Table, local_clock

# An entity at zero varies by no more than this many times what the calmest tenth of entities do.
_TIMES_THE_CALMEST = 4


def schema_of(table: Table, split: Split, targets: Sequence[str] | None) -> Schema:
    """Return what a model remembers of a table. A fine-tuned model keeps its known values."""
    options = table.options
    earlier = table.context.schema
    long_form = earlier if earlier and not options.series_column else options
    training = table.rows_in(split, "train")
    target_names = None
    if targets:
        places = locate(targets, table.channels, "channel")
        target_names = tuple(table.channels[place] for place in places)
    return Schema(
        channels=table.channels,
        frequency=table.axis.frequency,
        time_column=table.time_column,
        id_columns=() if table.entities is None else tuple(table.entities.keys),
        series_column=long_form.series_column,
        value_column=long_form.value_column,
        ignore_time=bool(options.ignore_time),
        targets=target_names,
        split=split,
        known=earlier.known if earlier else (),
        timezone=earlier.timezone if earlier else None,
        holidays=earlier.holidays if earlier else None,
        reading=table.context.to_remember(),
        ranges=measure_ranges(table, training, earlier.ranges if earlier else None),
        # A model that reads raw windows widens the bands of a short history by itself.
        spreads=None if table.raw_windows else usual_spreads(table, training),
    )


def usual_spreads(table: Table, rows: Booleans) -> tuple[tuple[float, float], ...]:
    """Measure `Schema.spreads`: for each channel a constant, and a share of an entity's level."""
    by_entity = pd.DataFrame(table.values[rows]).groupby(table.entity_of_row[rows])
    spreads = by_entity.std()
    lowest = by_entity.min().min()

    # Entities of positive values differ in size, and their spreads differ with it.
    have_sizes = (lowest >= 0) & (len(spreads) > 1)
    share_of_level = (spreads / by_entity.mean()).median().where(have_sizes, 0)
    calm_spread = spreads.median().clip(upper=_TIMES_THE_CALMEST * spreads.quantile(0.1))
    spread_at_zero = calm_spread.where(lowest == 0, 0)
    constant = spreads.median().where(~have_sizes, spread_at_zero)

    pairs = zip(constant.fillna(0), share_of_level.fillna(0), strict=True)
    return tuple((_two_digits(constant), _two_digits(share)) for constant, share in pairs)


def _two_digits(value: float) -> float:
    """Round a figure, so that a file which holds it tells little about the rows."""
    return float(f"{value:.2g}")


def with_known(
    schema: Schema,
    table: Table,
    calendar: bool,
    region: str | None = None,
    with_day: bool = False,
) -> Schema:
    """Add the known values to `schema`: the table's columns, its calendar and its holidays.

    `with_day` puts the day of the month in the calendar, however few months the table has.
    """
    training = table.rows_in(schema.split, "train")
    if not training.any():
        raise DataError(f"the table has only {table.steps} time steps, too few to train on")
    features = _of_columns(table, training)
    # A column of the table wins over a part of the calendar that has its name.
    taken = {match_key(feature.name) for feature in features}
    zone = _calendar_zone(table) if calendar or region else None
    if calendar:
        cycles = _of_calendar(table, training, zone, with_day)
        features += [cycle for cycle in cycles if cycle.name not in taken]
    holidays = _holidays(table, region, zone) if region else None
    if holidays is not None:
        features += [feature for feature in holidays.features if feature.name not in taken]
    if len(features) > MAX_FEATURES:
        raise DataError(f"{len(features):,} known values are too many; the limit is {MAX_FEATURES}")
    return replace_fields(schema, known=tuple(features), timezone=zone, holidays=holidays)


def _of_columns(table: Table, training: Booleans) -> list[Feature]:
    """Describe the table's known columns: each number's scale, and which columns are static."""
    features = []
    columns = table.cells[:, len(table.channels) :].T
    for feature, column in zip(table.known, columns, strict=True):
        if feature.kind == "number":
            feature = _standardised(feature, column[training])
        features.append(replace_fields(feature, static=_is_static(feature, column, table)))
    if static := [feature.name for feature in features if feature.static]:
        log.info(
            "%s never changes within an entity, so future rows may leave it out", listing(static)
        )
    return features


def _standardised(feature: Feature, column: Floats) -> Feature:
    values = column[~np.isnan(column)]
    if not len(values):
        raise DataError(f"the known column {feature.name!r} is empty in the training part")
    scaler = Scaler.fit(values[:, None])
    mean = scaler.mean[0]
    # A constant has no spread, and a refit may yet learn from it, so its size stands in.
    std = scaler.std[0] if values.max() > values.min() else abs(mean)
    # The mean is a float32, so that the graph subtracts it exactly.
    return replace_fields(feature, mean=float(np.float32(mean)), std=float(std or 1))


def _is_static(feature: Feature, column: Floats, table: Table) -> bool:
    """Tell whether a column differs between a panel's entities, and never changes within one."""
    if NO_EVENT in feature.categories:
        # Where a blank is itself a category, it cannot also mean that the value stays.
        return False
    lowest = np.fmin.reduceat(column, table.offsets[:-1])
    highest = np.fmax.reduceat(column, table.offsets[:-1])
    if (lowest < highest).any():
        return False
    return bool(np.fmin.reduce(lowest) < np.fmax.reduce(lowest))


def _calendar_zone(table: Table) -> str | None:
    """Return the name of the zone on whose clock the calendar is read, if there is one."""
    if table.options.timezone:
        return table.options.timezone
    zone = table.axis.zone
    # A day keeps its date whatever its offset, so a bare offset would only move the summer's.
    is_only_an_offset = isinstance(zone, timezone) and table.axis.unit != "time"
    return None if zone is None or is_only_an_offset else str(zone)


def _of_calendar(table: Table, rows: Booleans, zone: str | None, with_day: bool) -> list[Feature]:
    times = local_clock(table, np.unique(table.ticks[rows]), zone)
    cycles = supported(times, with_day=with_day)
    if not cycles:
        raise DataError(
            f"{option('calendar', True)} needs a cycle that the training part repeats: 3 days for "
            "the hour, 3 weeks for the weekday or 2 years for the month. Give more rows, or leave "
            "it out"
        )
    clock = f", on the clock of {zone}" if zone else ""
    log.info("calendar: %s%s", ", ".join(cycle.name for cycle in cycles), clock)
    return cycles


def _holidays(table: Table, region: str, zone: str | None) -> Holidays:
    has_time_of_day = table.axis.unit == "time" or table.axis.clock
    if has_time_of_day and str(table.axis.zone) == "UTC" and not table.options.timezone:
        raise DataError(
            f"the times are in UTC, and the holidays of {region} begin at its own midnight. Name "
            f"its clock with {option('timezone')}, which takes names such as Europe/Berlin"
        )
    holidays = look_up(region, local_clock(table, np.unique(table.ticks), zone))
    log.info("holidays: those of %s, listed to %d", holidays.region, holidays.last_year)
    return holidays
