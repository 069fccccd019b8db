"""What training takes from a table: its scaler, schema and windows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import timezone

import numpy as np
import pandas as pd
from msgspec.structs import replace as replace_fields

from duet_core.config import ModelConfig
from duet_core.data.arrays import Booleans
from duet_core.data.calendar import look_up, supported
from duet_core.data.known import MAX_FEATURES, NO_EVENT, OTHER, UNUSED, Feature, from_columns
from duet_core.data.limits import check_precision
from duet_core.data.names import locate, match_key
from duet_core.data.schema import Scaler, Schema, Shares, Split
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError
from duet_core.files import permissions
from duet_core.logs import log
from duet_core.messages import listing
from duet_core.scoring.backtest import with_seen_times
from duet_core.scoring.ranges import measure_ranges, note_far_values
from duet_core.table_options import TableOptions
from duet_core.tables import Source, Table, local_clock, read_table, windows_in


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The arguments that choose the data to learn from."""

    split: Shares | None = None
    rows: int | None = None
    target: Sequence[str] | None = None
    known: Sequence[str] | str | None = None
    calendar: bool = False
    holidays: str | None = None
    table: TableOptions | None = None

    @property
    def known_names(self) -> tuple[str, ...]:
        return (self.known,) if isinstance(self.known, str) else tuple(self.known or ())


@dataclass(frozen=True)
class Dataset:
    """A table, and what a model will remember of it."""

    table: Table
    schema: Schema
    permissions: int = 0o666  # of its file
    whole: "Dataset | None" = None  # for a refit, with the categories that only it will learn
    _cut: dict[tuple[int, int], tuple[Windows, Windows]] = field(default_factory=dict)

    @classmethod
    def read(
        cls, data: Source, options: DataOptions, before: Schema | None, split: Split, ahead: int = 0
    ) -> "Dataset":
        """Read a table, as any model `before` did. `split` applies where the options name none.

        With known columns, the validation part grows to hold the steps `ahead`, if it can.
        """
        if before is not None:
            _check_same_known(before, options)
        table = read_table(data, options.table, before, options.known_names)
        table.check_rows(options.rows)
        split = split.changed(options.split, options.rows)
        if not all(split.shares[:2]):
            raise ConfigError("training needs a training and a validation share above 0 in --split")
        steps, (_, validation, test) = split.rows or table.steps, split.shares
        if table.known and validation * steps < ahead < (1 - test) * steps / 2.5:
            validation = round((ahead + 1) / steps + 0.005, 2)
            split = Split((round(1 - validation - test, 6), validation, test), split.rows)
            log.info("the validation share is %g, so that it holds a horizon", validation)
        schema = schema_of(table, split, options.target or (before.targets if before else None))
        if before is None and (table.known or options.calendar or options.holidays):
            schema = with_known(schema, table, options.calendar, options.holidays)
        table = replace(table, context=replace(table.context, schema=schema))
        note_far_values(table)
        for entity in np.split(table.values, table.offsets[1:-1]):
            check_precision(entity, table.channels)
        return cls(table, with_seen_times(schema, table, before), permissions(data))

    def with_learned_categories(self, refit: bool) -> "Dataset":
        """Take a category that the training part lacks as "other". A refit keeps its place."""
        table, features = self.table, list(self.schema.known)
        cells, training = table.cells.copy(), table.rows_in(self.schema.split, "train")
        for index, feature in enumerate(table.known):
            column = cells[:, len(table.channels) + index]
            names = np.array(feature.categories, object)
            is_late = ~np.isin(np.arange(len(names)), column[training])
            is_late &= ~np.isin(list(map(match_key, names)), (OTHER, NO_EVENT))
            if not is_late.any():
                continue
            log.info("the training part lacks %s in %r", listing(names[is_late]), feature.name)
            names[is_late] = UNUSED
            listed = tuple(names if refit else names[~is_late])
            features[index] = replace_fields(features[index], categories=listed)
            places = np.arange(len(names)) if refit else np.cumsum(~is_late) - 1
            places[is_late] = places[list(map(match_key, names)).index(OTHER)]
            column[~np.isnan(column)] = places[column[~np.isnan(column)].astype(int)]
        schema = replace_fields(self.schema, known=tuple(features))
        table = replace(table, cells=cells, context=replace(table.context, schema=schema))
        return Dataset(table, schema, self.permissions, self if refit else None)

    def windows(self, lookback: int, horizon: int, needed: bool = True) -> tuple[Windows, Windows]:
        """Return the training and the validation windows. If `needed`, neither may be empty."""
        key, split = (lookback, horizon), self.schema.split
        if key not in self._cut:  # once, so that notes on gaps come once
            table = self.table.for_lookback(lookback)
            training = windows_in(table, *key, split, "train")
            self._cut[key] = training, windows_in(table, *key, split, "validation")
        training, validation = self._cut[key]
        if needed and not (len(training) and len(validation)):
            rows = max((lookback + horizon) / split.shares[0], horizon / split.shares[1])
            raise DataError(
                f"lookback {lookback} and horizon {horizon} need about {int(rows) + 2:,} rows of "
                "one entity, without a gap, at this split. Shorten them, change --split or pass "
                "--pad. The seasonal head forecasts from any number of rows"
            )
        return training, validation

    def windows_of(self, config: ModelConfig) -> tuple[Windows, Windows]:
        """A pretrained model can do without any."""
        return self.windows(config.lookback, config.horizon, needed=not config.is_seasonal)

    @property
    def all_rows(self) -> Split:
        """The split of a refit, which trains on every row."""
        return Split((1.0, 0.0, 0.0), self.schema.split.rows)

    def refitted(self) -> Schema:
        """Return the schema of a model that has learned from every row."""
        whole = replace_fields(self.schema, split=self.all_rows)
        seen = with_seen_times(whole, self.table, self.schema)
        learned = self.table.rows_in(self.all_rows, "train")
        ranges = measure_ranges(self.table, learned, self.schema.ranges)
        known = (self.whole or self).schema.known
        return replace_fields(seen, refit=True, ranges=ranges, split=self.schema.split, known=known)

    def all_windows(self, config: ModelConfig) -> Windows:
        table = (self.whole or self).table.for_lookback(config.lookback)
        return windows_in(table, config.lookback, config.horizon, self.all_rows, "train")


def _check_same_known(schema: Schema, options: DataOptions) -> None:
    own = [feature.name for feature in from_columns(schema.known)]
    differs = options.known and {*map(match_key, options.known_names)} != {*map(match_key, own)}
    region = schema.holidays.region if schema.holidays else ""
    differs = differs or (options.holidays and options.holidays.upper() != region.upper())
    if differs or (options.calendar and len(own) == len(schema.known)):
        held = listing(feature.name for feature in schema.known) or "none"
        raise ConfigError(f"a checkpoint keeps its known values ({held}). For others, train anew")


def schema_of(table: Table, split: Split, targets: Sequence[str] | None) -> Schema:
    """Return what a model remembers of a table. A fine-tuned model keeps its known values."""
    chosen = locate(targets, table.channels, "channel") if targets else None
    options, earlier = table.options, table.context.schema
    ids = () if table.entities is None else tuple(table.entities.keys)
    long_form = earlier if earlier and not options.series_column else options
    training = table.rows_in(split, "train")
    return Schema(
        channels=table.channels,
        frequency=table.axis.frequency,
        time_column=table.time_column,
        id_columns=ids,
        series_column=long_form.series_column,
        value_column=long_form.value_column,
        ignore_time=bool(options.ignore_time),
        targets=None if chosen is None else tuple(table.channels[index] for index in chosen),
        split=split,
        known=earlier.known if earlier else (),
        timezone=earlier.timezone if earlier else None,
        holidays=earlier.holidays if earlier else None,
        reading=table.context.to_remember(),
        ranges=measure_ranges(table, training, earlier.ranges if earlier else None),
        spreads=_usual_spreads(table, training),
    )


def _usual_spreads(table: Table, rows: Booleans) -> tuple[tuple[float, float], ...]:
    """Measure `Schema.spreads`. Entities of positive values differ in size, and so in spread."""
    entities = pd.DataFrame(table.values[rows]).groupby(table.entity_of_row[rows])
    spread, lowest = entities.std(), entities.min().min()
    has_sizes = (lowest >= 0) & (len(spread) > 1)
    share = (spread / entities.mean()).median().where(has_sizes, 0)
    at_zero = np.minimum(spread.median(), 4 * spread.quantile(0.1)) * (lowest == 0)
    constant = spread.median().where(~has_sizes, at_zero)
    pairs = zip(constant.fillna(0), share.fillna(0), strict=True)
    return tuple((float(f"{one:.2g}"), float(f"{other:.2g}")) for one, other in pairs)


def with_known(schema: Schema, table: Table, calendar: bool, region: str | None = None) -> Schema:
    """Add the known values to `schema`: the table's columns, its calendar and its holidays."""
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
            feature = replace_fields(
                feature, mean=float(np.float32(scaler.mean[0])), std=float(std or 1)
            )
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
    has_clock = table.axis.unit == "time" or table.axis.clock
    if region and has_clock and str(table.axis.zone) == "UTC" and not table.options.timezone:
        raise DataError(
            f"the times are in UTC, and the holidays of {region} begin at its own midnight. Name "
            "its clock with --timezone, which takes names such as Europe/Berlin"
        )
    holidays = look_up(region, local_clock(table, table.ticks, zone)) if region else None
    if holidays is not None:
        features += [one for one in holidays.features if one.name not in taken]
        log.info("holidays: those of %s, listed to %d", holidays.region, holidays.last_year)
    if len(features) > MAX_FEATURES:
        raise DataError(f"{len(features):,} known values are too many; the limit is {MAX_FEATURES}")
    return replace_fields(schema, known=tuple(features), timezone=zone, holidays=holidays)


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
        replace_fields(one, static=bool(marked))
        for one, marked in zip(features, is_static, strict=True)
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
    return Scaler.fit(rows)
