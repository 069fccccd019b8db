"""What training takes from a table: its scaler, schema and windows."""

import logging
from collections.abc import Sequence
from datetime import timezone

import numpy as np
import pandas as pd
from msgspec.structs import replace

from duet_core.data.calendar import supported
from duet_core.data.features import MAX_FEATURES, NO_EVENT, Feature
from duet_core.data.holidays import look_up
from duet_core.data.names import locate, match_key
from duet_core.data.scaler import Scaler
from duet_core.data.schema import Schema
from duet_core.data.splits import Split
from duet_core.data.windows import Windows
from duet_core.errors import DataError, listing
from duet_core.scoring.ranges import measure_ranges
from duet_core.tables import Table, local_clock, windows_in

log = logging.getLogger(__name__)


def schema_of(table: Table, split: Split, targets: Sequence[str] | None) -> Schema:
    """Return what a model remembers of a table. A fine-tuned model keeps its covariates."""
    chosen = locate(targets, table.channels, "channel") if targets else None
    options, earlier = table.options, table.context.schema
    ids = () if table.entities is None else tuple(table.entities.keys)
    long_form = earlier if earlier and not options.series_column else options
    return Schema(
        channels=table.channels,
        frequency=table.axis.frequency,
        time_column=table.time_column,
        id_column=ids[0] if len(ids) == 1 else None,
        id_columns=ids if len(ids) > 1 else None,
        series_column=long_form.series_column,
        value_column=long_form.value_column,
        ignore_time=options.ignore_time,
        targets=None if chosen is None else tuple(table.channels[index] for index in chosen),
        split=split,
        known=earlier.known if earlier else (),
        timezone=earlier.timezone if earlier else None,
        holidays=earlier.holidays if earlier else None,
        reading=table.context.to_remember(),
        ranges=measure_ranges(
            table, table.rows_in(split, "train"), earlier.ranges if earlier else None
        ),
    )


def with_known(schema: Schema, table: Table, calendar: bool, region: str | None = None) -> Schema:
    """Add the covariates to `schema`: the table's columns, its calendar and its holidays."""
    training = table.rows_in(schema.split, "train")
    if not training.any():
        raise DataError(f"the table has only {table.steps} time steps, too few to train on")
    features, zone = [], _calendar_zone(table) if calendar or region else None
    known = table.cells[training, len(table.channels) :]
    for feature, column in zip(table.known, known.T, strict=True):
        if feature.kind == "number":
            if np.isnan(column).all():
                raise DataError(f"the known column {feature.name!r} is empty in the training part")
            scaler = Scaler.fit(column[~np.isnan(column), None])
            # A constant has no spread, and a refit may yet learn from it, so its size stands in.
            std = scaler.std[0] if np.nanmax(column) > np.nanmin(column) else abs(scaler.mean[0])
            # A float32 mean, so that the graph subtracts it exactly.
            feature = replace(feature, mean=float(np.float32(scaler.mean[0])), std=float(std or 1))
        features.append(feature)
    features = _with_static_marked(features, table)
    taken = {match_key(feature.name) for feature in features}
    if calendar:
        cycles = supported(local_clock(table, table.ticks[training], zone))
        if not cycles:
            raise DataError(
                "--calendar needs a cycle that the training part repeats: 3 days for the hour, 3 "
                "weeks for the weekday or 2 years for the month. Give more rows, or leave it out"
            )
        features += [cycle for cycle in cycles if cycle.name not in taken]
        clock = f", on the clock of {zone}" if zone else ""
        log.info("calendar: %s%s", ", ".join(cycle.name for cycle in cycles), clock)
    holidays = look_up(region, local_clock(table, table.ticks, zone)) if region else None
    if holidays is not None:
        features += [one for one in holidays.features if one.name not in taken]
        log.info("holidays: those of %s, listed to %d", holidays.region, holidays.last_year)
    if len(features) > MAX_FEATURES:
        raise DataError(f"{len(features):,} known values are too many; the limit is {MAX_FEATURES}")
    return replace(schema, known=tuple(features), timezone=zone, holidays=holidays)


def _with_static_marked(features: list[Feature], table: Table) -> list[Feature]:
    """Mark the columns that differ between a panel's entities, and never change within one."""
    by_entity = pd.DataFrame(table.cells[:, len(table.channels) :]).groupby(table.entity_of_row)
    low, high = by_entity.min(), by_entity.max()
    is_static = ~(low < high).any() & (low.min() < low.max())
    # Where a blank is itself a category, it cannot also mean that the value stays.
    is_static &= np.array([NO_EVENT not in one.categories for one in features], bool)
    if is_static.any():
        names = listing(one.name for one, marked in zip(features, is_static, strict=True) if marked)
        log.info("%s never changes within an entity, so future rows may leave it out", names)
    return [
        replace(one, static=bool(marked)) for one, marked in zip(features, is_static, strict=True)
    ]


def _calendar_zone(table: Table) -> str | None:
    zone = table.axis.zone
    # A day keeps its date whatever its offset, so a bare offset would only move the summer's.
    only_an_offset = isinstance(zone, timezone) and table.axis.unit != "time"
    return table.options.timezone or (None if zone is None or only_an_offset else str(zone))


def fit_scaler(table: Table, split: Split) -> Scaler:
    """One scaler over the complete training rows of every entity."""
    rows = table.values[table.rows_in(split, "train") & table.complete]
    if not len(rows):
        raise DataError("the training part of the table has no complete row to fit a scaler on")
    scaler = Scaler.fit(rows)
    varies = rows.min(0) < rows.max(0)
    coarse = varies & (np.spacing(np.abs(scaler.mean).astype(np.float32)) > 0.01 * scaler.std)
    if coarse.any():
        log.warning(
            "float32 is too coarse for the small changes of %s at their level; subtract the level",
            listing(np.array(table.channels)[coarse]),
        )
    return scaler


def with_early_rows(table: Table, lookback: int) -> Table:
    """Pad a short table so that training also has windows with only half of their history."""
    return table if table.padding is not None else table.padded(lookback // 2)


def training_windows(
    table: Table, lookback: int, horizon: int, split: Split, early: bool = False
) -> tuple[Windows, Windows]:
    """Return the training and validation windows, or say how many rows they would need."""
    longer = with_early_rows(table, lookback) if early else table
    train = windows_in(longer, lookback, horizon, split, "train")
    validation = windows_in(table, lookback, horizon, split, "validation")
    if len(validation) and len(train) and (not early or train.real_rows().max() == lookback):
        return train, validation

    whole = Split(split.shares)

    def fits(steps: int, lookback: int, horizon: int) -> bool:
        start, stop = whole.bounds(steps, "validation")
        return start >= lookback + horizon and stop - start >= horizon

    steps = min(table.steps, split.rows or table.steps)
    if fits(steps, lookback, horizon):
        raise DataError(
            f"no entity has {lookback + horizon:,} consecutive rows (lookback + horizon) for the "
            f"{'validation' if len(train) else 'training'} part. Shorten them, change "
            "--split, or pass --pad"
        )
    needed = max(int((lookback + horizon) / split.shares[0]), int(horizon / split.shares[1]) - 200)
    while not fits(needed, lookback, horizon):
        needed += 1
    start, stop = whole.bounds(steps, "validation")
    short_horizon = min(horizon, max((stop - start) // 2, 1))
    short_lookback = min(lookback, start // 3)
    advice = ""
    if short_lookback and fits(steps, short_lookback, short_horizon):
        advice = f". With these rows, try --lookback {short_lookback} --horizon {short_horizon}"
    if other := _split_that_fits(steps, lookback, horizon, split):
        advice += f". --split {other} would leave a window for training and for validation"
    raise DataError(
        f"lookback {lookback} and horizon {horizon} need at least {needed:,} rows at this split, "
        f"and there are {steps:,}{advice}"
    )


def _split_that_fits(steps: int, lookback: int, horizon: int, split: Split) -> str | None:
    """Return the split nearest to this one that has windows, in whole percentages."""
    for test in (round(100 * split.shares[2]), 10, 0):
        for validation in range(max(round(100 * split.shares[1]), 1), 100 - test):
            shares = ((100 - test - validation) / 100, validation / 100, test / 100)
            start, stop = Split(shares).bounds(steps, "validation")
            if start >= lookback + horizon and stop - start >= horizon:
                return ",".join(f"{share:g}" for share in shares)
    return None
