"""A table's `known` tensor: its own columns and its calendar, through the steps to forecast."""

from dataclasses import replace

import numpy as np
import pandas as pd
from msgspec.structs import replace as replace_fields

from duet_core.data.arrays import Booleans, Float32, Floats, Integers
from duet_core.data.calendar import Wall, calendar_values, named_zone
from duet_core.data.known import Feature
from duet_core.data.padding import carry_forward
from duet_core.errors import ConfigError, DataError
from duet_core.logs import log
from duet_core.messages import listing, option
from duet_core.tables.columns.meaning import read_rows
from duet_core.tables.columns.rows import Rows
from duet_core.tables.context import ReadContext
from duet_core.tables.files.sources import Source
from duet_core.tables.grid.frequency import count_rows
from duet_core.tables.grid.gaps import advice_on_skipping
from duet_core.tables.grid.placement import LARGEST
from duet_core.tables.grid.resampling import resample_future
from duet_core.tables.grid.rule import Rule
from duet_core.tables.grid.table import INFINITE, MOST_ENTITIES_NAMED, OK, Table
from duet_core.tables.values.zones import local_times


def local_clock(table: Table, ticks: Integers, zone: str | None) -> Wall:
    """Return the times of ticks on the wall clock of `zone`, or else on the table's own."""
    if table.axis.frequency is None:
        raise DataError(
            "the calendar needs dates, and this table has none, or "
            f"{option('ignore_time', True)} sets them aside"
        )
    times = pd.DatetimeIndex(table.axis.times(ticks.ravel()))
    if zone is not None and times.tz is not None:
        times = times.tz_convert(named_zone(zone))
    return local_times(times).reshape(ticks.shape)


def known_values(table: Table) -> Float32 | None:
    """Return the known values of every row, `[rows, features]`, if the model has any."""
    features = _features(table)
    if not features:
        return None
    known = np.empty((len(table.cells), len(features)), np.float32)
    known[:, : len(table.known)] = table.known_cells
    if len(features) > len(table.known):
        known[:, len(table.known) :] = _calendar(table, table.ticks)
    return known


def known_ahead(
    table: Table, entities: Integers, lookback: int, steps: int, future: Source | None
) -> tuple[Float32 | None, Booleans]:
    """Return the known values around each history's end, `[entities, lookback + steps, features]`.

    The future's come from `future`, or else from the rows that follow each history. The second
    result marks the entities that have them all. Any other raises `DataError`, unless the options
    let it be skipped.
    """
    is_whole = np.ones(len(entities), bool)
    if future is not None and not table.known:
        raise ConfigError(f"this model has no known columns, so it takes no {option('future')}")
    features = _features(table)
    if not features:
        return None, is_whole

    known = np.empty((len(entities), lookback + steps, len(features)), np.float32)
    last_ticks = table.last_ticks[entities, None]
    if len(features) > len(table.known):
        offsets = np.arange(1 - lookback, steps + 1) * table.axis.step
        # Most entities of a panel end together, and then share one calendar.
        distinct, which = np.unique(last_ticks.ravel(), return_inverse=True)
        known[..., len(table.known) :] = _calendar(table, distinct[:, None] + offsets)[which]
    if not table.known:
        return known, is_whole

    columns = known[..., : len(table.known)]
    _copy_past(table, entities, columns[:, :lookback])
    ticks = last_ticks + np.arange(1, steps + 1) * table.axis.step
    if future is None:
        coming = _from_later_rows(table, entities, steps)
    else:
        coming = _from_source(table, entities, ticks, future)
    for index, feature in enumerate(table.known):
        if feature.static:
            # It never changes within an entity, so its last value gives its future.
            value = carry_forward(columns[:, :lookback, index, None])[:, -1, 0]
            np.copyto(coming[..., index], value[:, None], where=np.isnan(coming[..., index]))
    is_whole = _check_whole(table, entities, ticks, coming, future is not None)
    columns[:, lookback:] = np.where(is_whole[:, None, None], coming, np.nan)
    return known, is_whole


def _features(table: Table) -> tuple[Feature, ...]:
    """Return the model's known values: the table's columns, and then the calendar's."""
    return table.context.schema.known if table.context.schema else ()


def _calendar(table: Table, ticks: Integers) -> Floats:
    """Return the calendar's known values at these ticks, `[*ticks.shape, calendar features]`."""
    schema = table.context.schema
    assert schema is not None
    # A panel repeats each time many times, and calendar arithmetic is slow.
    which, distinct = pd.factorize(ticks.ravel())
    if table.raw_windows:
        # The model ignores the rows before the table began, which may precede its list of holidays.
        distinct = np.maximum(distinct, table.earliest_tick)
    times = local_clock(table, distinct, schema.timezone)
    values = calendar_values(schema.known, times, schema.holidays)
    return values.take(which, 0).reshape(*ticks.shape, -1)


def _copy_past(table: Table, entities: Integers, past: Float32) -> None:
    """Write each entity's last known cells into `past`, `[entities, lookback, known columns]`.

    Before a short history they are NaN for a model that takes it, and otherwise its first row's.
    """
    lookback = past.shape[1]
    rows = table.offsets[entities + 1, None] + np.arange(-lookback, 0)
    first_rows = (table.offsets[:-1] + table.history_starts)[entities, None]
    is_before = rows < first_rows
    np.maximum(rows, first_rows, out=rows)
    for index in range(len(table.known)):
        past[..., index] = table.known_cells[:, index][rows]
    if table.raw_windows and is_before.any():
        past[is_before] = np.nan


def _from_later_rows(table: Table, entities: Integers, steps: int) -> Floats:
    """Return the known cells of the rows after each history, `[entities, steps, known columns]`."""
    if table.ahead is None:
        return np.full((len(entities), steps, len(table.known)), np.nan)
    zeros = np.zeros_like(table.lengths)
    ahead = table.ahead.between(zeros, zeros + steps, beyond=OK)
    coming = ahead.known_cells
    if ahead.faults is not None:
        # An infinite cell is refused by its own name.
        coming = np.where(ahead.faults[:, len(table.channels) :] == INFINITE, np.inf, coming)
    return coming.reshape(len(zeros), steps, -1)[entities]


def _from_source(table: Table, entities: Integers, ticks: Integers, source: Source) -> Floats:
    """Return the known cells that a source gives at `ticks`, `[entities, steps, known columns]`."""
    rows = _read_future(table, source)
    wanted, given = _comparable_times(table, ticks, rows)
    owners = _owners(table, rows)[entities]
    _check_after_history(table, entities, owners, rows)

    # One number stands for each pair of an owner and a time. Those that no row has get -1.
    time_of_row, times = pd.factorize(given)
    wanted_times = pd.Index(times).get_indexer(pd.Index(wanted.ravel())).reshape(wanted.shape)
    is_given = (owners[:, None] >= 0) & (wanted_times >= 0)
    wanted_keys = np.where(is_given, owners[:, None] * len(times) + wanted_times, -1)
    values = pd.DataFrame(rows.values, index=rows.entity * len(times) + time_of_row)
    if not values.index.is_unique:
        values = _without_repeats(table, rows, values)
    coming = values.reindex(wanted_keys.ravel()).to_numpy(np.float64, copy=True)
    return coming.reshape(*wanted.shape, -1)


def _without_repeats(table: Table, rows: Rows, values: pd.DataFrame) -> pd.DataFrame:
    """Keep one row for each entity and time, and refuse rows that disagree."""
    by_key = values.groupby(level=0)
    differs = by_key.transform("min").to_numpy() < rows.values
    if differs.any():
        row, column = np.argwhere(differs)[0]
        raise DataError(
            f"the future rows give {table.known[column].name!r} two values for one time "
            f"({rows.lines.name} {rows.lines[row]}). Keep one, or add the id column"
        )
    return by_key.first()


def _read_future(table: Table, source: Source) -> Rows:
    """Read the future's rows as the history was read."""
    context = _context_of_future(table)
    try:
        rows = read_rows(source, context, with_channels=False)
        if context.options.resample and rows.times is not None:
            rows = resample_future(rows, Rule.parse(context.options.resample))
        return rows.pivoted()
    except DataError as error:
        raise DataError(f"in the future rows: {error}") from error


def _context_of_future(table: Table) -> ReadContext:
    """Turn the history's layout from given into remembered, as the future need not share it."""
    given = table.context.given
    assert table.context.schema is not None
    schema = replace_fields(
        table.context.schema,
        id_columns=() if table.entities is None else tuple(table.entities.keys),
        time_column=table.time_column,
        reading=table.context.to_remember(),
    )
    if given.series_column:
        schema = replace_fields(
            schema, series_column=given.series_column, value_column=given.value_column
        )
    options = replace(
        given,
        id_column=None,
        time_column=None,
        series_column=None,
        value_column=None,
        header_row=None,
        sheet=None,
        time_format=None,
        times_across=None,
        hour_ending=None,
    )
    return ReadContext(options, schema)


def _comparable_times(table: Table, ticks: Integers, rows: Rows) -> tuple[Integers, Integers]:
    """Return the times that are wanted and those that are given, as numbers of one kind."""
    axis = table.axis
    given = rows.times
    if axis.unit == "row":
        return np.broadcast_to(np.arange(1, ticks.shape[1] + 1), ticks.shape), count_rows(rows)
    if given is None or isinstance(given, pd.DatetimeIndex) != (axis.frequency is not None):
        raise DataError(f"the future rows need a time column like {table.time_column!r}")
    if not isinstance(given, pd.DatetimeIndex):
        return ticks, (given * 10**axis.decimals).round().astype(np.int64)
    wanted = pd.DatetimeIndex(axis.times(ticks.ravel()))
    if wanted.tz is not None and given.tz is not None and axis.unit == "time":
        wanted = wanted.tz_convert("UTC")
        given = given.tz_convert("UTC")
    wanted_clock = local_times(wanted).view(np.int64).reshape(ticks.shape)
    return wanted_clock, local_times(given).view(np.int64)


def _owners(table: Table, rows: Rows) -> Integers:
    """Return each entity's number among the future rows, or -1. Rows without an id serve all."""
    if table.entities is None or rows.entities is None:
        return np.zeros(len(table.first_ticks), np.int64)
    owners = table.entities.find(rows.entities)
    strangers = np.setdiff1d(np.arange(len(rows.entities)), owners)
    if len(strangers):
        log.warning(
            "skipped: the future's rows name %s, which the history lacks",
            listing(rows.entities.names[strangers], MOST_ENTITIES_NAMED),
        )
    return owners


def _check_after_history(table: Table, entities: Integers, owners: Integers, rows: Rows) -> None:
    """Refuse a future row from the past, which under `ignore_time` would shift all the others."""
    if table.ignored_ends is None or rows.times is None:
        return
    ends = table.ignored_ends.reindex(entities)
    firsts = pd.Series(rows.times).groupby(rows.entity).min().reindex(owners)
    if ends.dtype.kind != firsts.dtype.kind:
        return
    if ends.dtype.kind == "M":
        ends = ends.dt.tz_localize(None)
        firsts = firsts.dt.tz_localize(None)
    is_early = firsts.to_numpy() <= ends.to_numpy()
    if is_early.any():
        at = int(is_early.argmax())
        raise DataError(
            f"the future rows start at {firsts.iloc[at]}, and the history runs to {ends.iloc[at]}"
            f"{table.in_entities(entities[[at]])}. With {option('ignore_time', True)} they are "
            "taken in order, so give only the later ones"
        )


def _check_whole(
    table: Table, entities: Integers, ticks: Integers, coming: Floats, has_source: bool
) -> Booleans:
    """Mark the entities that have every known value of their future, and name the others."""
    # A NaN fails the comparison too.
    is_unusable = ~(np.abs(coming) <= LARGEST)
    is_whole = np.asarray(~is_unusable.any((1, 2)))
    if is_whole.all():
        return is_whole
    entity, step, column = np.unravel_index(is_unusable.argmax(), is_unusable.shape)
    is_absent = np.isnan(coming[entity, step, column])
    reason = (
        f"the forecast needs {table.known[column].name!r} for each of its {ticks.shape[1]} steps, "
        f"and it is {'absent' if is_absent else 'infinite or beyond float32'} at "
        f"{table.axis.describe(ticks[entity, step])}{table.in_entities(entities[[entity]])}"
    )
    options = table.options
    if is_whole.any() and options.skip_invalid:
        log.warning("skipped the forecast%s: %s", table.in_entities(entities[~is_whole]), reason)
        return is_whole

    is_behind = table.axis.unit != "row" and ticks[entity, step] <= table.last_ticks.max()
    if not is_absent:
        advice = "Correct it"
    elif is_behind and not (options.fill or options.fill_zero):
        advice = (
            "Its rows end before the others' do. To forecast it from the table's last time, pass "
            f"{option('fill_zero', True)} if no row means none, or {option('fill', True)} if the "
            "values are unknown"
        )
    elif has_source:
        advice = f"Add it to {option('future')}"
    else:
        advice = (
            f"Give the future's rows with {option('future')}, or after the history with the "
            "channels empty"
        )
    if is_whole.any():
        advice += f". {advice_on_skipping(table)}"
    raise DataError(f"{reason}. {advice}")
