"""A table's `known` tensor: its own columns and its calendar, through the steps to forecast."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace as replace_fields

from duet_core.data.arrays import Booleans, Float32, Floats, Integers
from duet_core.data.calendar import Wall, calendar_values, named_zone
from duet_core.data.known import Feature
from duet_core.errors import ConfigError, DataError
from duet_core.logs import log
from duet_core.messages import listing
from duet_core.tables.columns.rows import Rows, read_rows
from duet_core.tables.context import ReadContext
from duet_core.tables.files.sources import Source
from duet_core.tables.grid.placement import count_rows
from duet_core.tables.grid.resampling import Rule, resample
from duet_core.tables.grid.table import INFINITE, Table
from duet_core.tables.values.zones import local_times


def _features(table: Table) -> tuple[Feature, ...]:
    return table.context.schema.known if table.context.schema else ()


def local_clock(table: Table, ticks: Integers, zone: str | None) -> Wall:
    if table.axis.frequency is None:
        raise DataError(
            "the calendar needs dates, and this table has none, or --ignore-time sets them aside"
        )
    times = pd.DatetimeIndex(table.axis.times(ticks.ravel()))
    if zone is not None and times.tz is not None:
        times = times.tz_convert(named_zone(zone))
    return local_times(times).reshape(ticks.shape)


def _with_calendar(table: Table, columns: Floats, ticks: Integers) -> Float32:
    parts, schema = [columns], table.context.schema
    if schema and len(schema.known) > len(table.known):
        times = local_clock(table, ticks, schema.timezone)
        parts.append(calendar_values(schema.known, times, schema.holidays))
    return np.concatenate(parts, -1, dtype=np.float32)


def known_values(table: Table) -> Float32 | None:
    """Return the known values of every row, `[rows, features]`, if the model has any."""
    if not _features(table):
        return None
    return _with_calendar(table, table.cells[:, len(table.channels) :], table.ticks)


def known_ahead(
    table: Table, entities: Integers, lookback: int, steps: int, future: Source | None
) -> tuple[Float32 | None, Booleans]:
    """Return the known values around each history's end, `[entities, lookback + steps, features]`.

    Also mark the entities that have them all. The others are an error without --skip-invalid.
    """
    whole = np.ones(len(entities), bool)
    if future is not None and not table.known:
        raise ConfigError("this model has no known columns, so it takes no --future")
    if not _features(table):
        return None, whole
    offsets = np.arange(1 - lookback, steps + 1, dtype=np.int64)
    ticks = table.last_ticks[entities, None] + offsets * table.axis.step
    columns = np.empty((*ticks.shape, len(table.known)))
    if table.known:
        past = table.offsets[entities + 1, None] - 1 + offsets[:lookback]
        columns[:, :lookback] = table.cells[past, len(table.channels) :]
        if future is None:
            coming = _trailing(table, entities, steps)
        else:
            coming = _from_source(table, entities, ticks[:, lookback:], future)
        is_static = np.array([one.static for one in table.known])
        coming = np.where(is_static & np.isnan(coming), columns[:, lookback - 1 : lookback], coming)
        whole = _check_whole(table, entities, ticks[:, lookback:], coming, future is not None)
        columns[:, lookback:] = coming
    return _with_calendar(table, columns, ticks), whole


def _trailing(table: Table, entities: Integers, steps: int) -> Floats:
    coming = np.full((len(entities), steps, len(table.known)), np.nan)
    if (ahead := table.ahead) is not None:
        rows = ahead.offsets[entities, None] + np.arange(steps)
        present = rows < ahead.offsets[entities + 1, None]
        coming[present] = ahead.cells[rows[present], len(table.channels) :]
        if ahead.faults is not None:
            infinite = ahead.faults[rows[present], len(table.channels) :] == INFINITE
            coming[present] = np.where(infinite, np.inf, coming[present])
    return coming


def _read_future(table: Table, source: Source) -> Rows:
    """As the history was read. Its ids and the name of its time need not be there."""
    given, schema = table.context.given, table.context.schema
    assert schema is not None
    ids = () if table.entities is None else tuple(table.entities.keys)
    schema = replace_fields(schema, id_columns=ids, time_column=table.time_column)
    if given.series_column:
        schema = replace_fields(
            schema, series_column=given.series_column, value_column=given.value_column
        )
    of_the_history_alone: dict[str, Any] = dict.fromkeys(
        ("id_column", "time_column", "series_column", "value_column", "header_row", "sheet")
    )
    reading = table.context.to_remember()
    options = replace(
        given, **of_the_history_alone, time_format=None, times_across=False, hour_ending=False
    )
    context = ReadContext(options, replace_fields(schema, reading=reading))
    try:
        rows = read_rows(source, context, with_channels=False)
        if context.options.resample and rows.times is not None:
            rule = Rule.parse(context.options.resample)
            rows, _ = resample(rows, rule, options, whole_bins=False)
        return rows.pivoted()
    except DataError as error:
        raise DataError(f"in the future rows: {error}") from error


def _from_source(table: Table, entities: Integers, ticks: Integers, source: Source) -> Floats:
    rows = _read_future(table, source)
    wanted, given = _comparable_times(table, ticks, rows)
    owners = _owners(table, rows)[entities]
    _check_after_history(table, entities, owners, rows)
    by_time = pd.DataFrame(rows.values).groupby([rows.entity, given])
    if (differs := (by_time.transform("min") < rows.values).to_numpy()).any():
        row, column = np.argwhere(differs)[0]
        raise DataError(
            f"the future rows give {table.known[column].name!r} two values for one time "
            f"({rows.lines.name} {rows.lines[row]}). Keep one, or add the id column"
        )
    asked = pd.MultiIndex.from_arrays([owners.repeat(wanted.shape[1]), wanted.ravel()])
    return by_time.first().reindex(asked).to_numpy(np.float64).reshape(*wanted.shape, -1)


def _check_after_history(table: Table, entities: Integers, owners: Integers, rows: Rows) -> None:
    """With --ignore-time the rows are taken in order, so an earlier one would shift them all."""
    if table.ignored_ends is None or rows.times is None:
        return
    ends = table.ignored_ends.reindex(entities)
    firsts = pd.Series(rows.times).groupby(rows.entity).min().reindex(owners)
    if ends.dtype.kind != firsts.dtype.kind:
        return
    if ends.dtype.kind == "M":
        ends, firsts = ends.dt.tz_localize(None), firsts.dt.tz_localize(None)
    if (early := firsts.to_numpy() <= ends.to_numpy()).any():
        at = int(early.argmax())
        raise DataError(
            f"the future rows start at {firsts.iloc[at]}, and the history runs to {ends.iloc[at]}"
            f"{table.in_entities(entities[[at]])}. With --ignore-time they are taken in order, "
            "so give only the later ones"
        )


def _comparable_times(table: Table, ticks: Integers, rows: Rows) -> tuple[Integers, Integers]:
    """The times that are wanted and those that are given, as numbers of one kind."""
    axis, times = table.axis, rows.times
    if axis.unit == "row":
        return np.broadcast_to(np.arange(1, ticks.shape[1] + 1), ticks.shape), count_rows(rows)
    if times is None or isinstance(times, pd.DatetimeIndex) != (axis.frequency is not None):
        raise DataError(f"the future rows need a time column like {table.time_column!r}")
    if not isinstance(times, pd.DatetimeIndex):
        return ticks, (times * 10**axis.decimals).round().astype(np.int64)
    wanted = pd.DatetimeIndex(axis.times(ticks.ravel()))
    if wanted.tz is not None and times.tz is not None and axis.unit == "time":
        wanted, times = wanted.tz_convert("UTC"), times.tz_convert("UTC")
    wanted_ticks, given_ticks = (local_times(one).view(np.int64) for one in (wanted, times))
    return wanted_ticks.reshape(ticks.shape), given_ticks


def _owners(table: Table, rows: Rows) -> Integers:
    """Each entity's number among the future rows, or -1. Rows without an id serve them all."""
    if table.entities is None or rows.entities is None:
        return np.zeros(len(table.first_ticks), np.int64)
    owners = table.entities.find(rows.entities)
    if len(new := np.setdiff1d(np.arange(len(rows.entities)), owners)):
        log.warning(
            "skipped: the future's rows name %s, which the history lacks",
            listing(rows.entities.names[new], 20),
        )
    return owners


def _check_whole(
    table: Table, entities: Integers, ticks: Integers, coming: Floats, from_source: bool
) -> Booleans:
    unusable = ~(np.abs(coming) <= np.finfo(np.float32).max)
    whole = np.asarray(~unusable.any((1, 2)))
    if whole.all():
        return whole
    entity, step, column = np.unravel_index(unusable.argmax(), unusable.shape)
    is_absent = np.isnan(coming[entity, step, column])
    reason = (
        f"the forecast needs {table.known[column].name!r} for each of its {ticks.shape[1]} steps, "
        f"and it is {'absent' if is_absent else 'infinite or beyond float32'} at "
        f"{table.axis.describe(ticks[entity, step])}{table.in_entities(entities[[entity]])}"
    )
    if whole.any() and table.options.skip_invalid:
        log.warning("skipped the forecast%s: %s", table.in_entities(entities[~whole]), reason)
        return whole
    how = "Give the future's rows with --future, or after the history with the channels empty"
    how = "Correct it" if not is_absent else "Add it to --future" if from_source else how
    skip = ". To forecast the other entities, pass --skip-invalid" if whole.any() else ""
    raise DataError(f"{reason}. {how}{skip}")
