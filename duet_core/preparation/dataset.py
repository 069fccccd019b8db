"""A table that has been read for a model, with its schema, its scaler and its windows."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace as replace_fields

from duet_core.config import ModelConfig
from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.data.known import NO_EVENT, OTHER, UNUSED, from_columns
from duet_core.data.limits import check_precision_by_entity
from duet_core.data.names import match_key
from duet_core.data.schema import Part, Scaler, Schema, Split
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError
from duet_core.files import permissions
from duet_core.logs import log
from duet_core.messages import listing, option
from duet_core.preparation.request import DataOptions
from duet_core.preparation.schemas import schema_of, usual_spreads, with_known
from duet_core.scoring.leakage import with_seen_times
from duet_core.scoring.ranges import measure_ranges
from duet_core.tables import Source, Table, as_filled_and_padded, read_table, windows_in

_ONLY_TRAINING = (1.0, 0.0, 0.0)

# The seasonal head's longest default run reads 320,000 windows, and learns nothing of any single
# entity. A sample of a panel with so many rows and entities serves it as well as the whole.
_ROWS_SAMPLED = 2**19
_FEWEST_ENTITIES_SAMPLED = 1000


class Parts(NamedTuple):
    """The windows whose futures lie in the training part, and in the validation part."""

    training: Windows
    validation: Windows


@dataclass(frozen=True)
class Dataset:
    """A table, and what a model will remember of it."""

    table: Table
    schema: Schema
    permissions: int = 0o666  # A file that holds rows of the table may allow no more than these.
    # A refit learns from this one instead, which still has the categories that come only later.
    for_refit: "Dataset | None" = None
    # Windows come from these entities alone, in a panel that has more than training would read.
    sampled_entities: Integers | None = None
    # Each set of windows is cut once, so that notes on gaps come once, and all share their rows.
    _windows: dict[tuple[object, ...], Windows] = field(default_factory=dict, init=False)
    _extended: dict[tuple[int, int | None], Table] = field(default_factory=dict, init=False)

    @classmethod
    def read(
        cls,
        data: Source | Table,
        options: DataOptions,
        earlier: Schema | None,
        split: Split,
        *,
        raw_windows: bool = False,
        holds_out: bool = True,
    ) -> "Dataset":
        """Read a table, as any `earlier` model did. `split` applies where the options name none.

        With `raw_windows`, absent cells stay NaN, for a model that takes them so. Without
        `holds_out`, every row is a training row.
        """
        if earlier is not None:
            _check_same_known(earlier, options)
        if isinstance(data, Table):
            table = data
        else:
            table = read_table(data, options.table, earlier, options.known, raw_windows=raw_windows)
        table.check_rows(options.rows)
        split = split.changed(options.split, options.rows)
        if not all(split.shares[:2]):
            raise ConfigError(
                f"training needs a training and a validation share above 0 in {option('split')}"
            )
        if not holds_out:
            split = Split(_ONLY_TRAINING, split.rows)
        targets = options.target or (earlier.targets if earlier else None)
        schema = with_seen_times(schema_of(table, split, targets), table, earlier)
        check_precision_by_entity(table.values, table.offsets, table.channels)
        sample = _sample_of_entities(table) if table.raw_windows else None
        return cls(table, schema, permissions(data), sampled_entities=sample).with_schema(schema)

    def with_schema(self, schema: Schema) -> "Dataset":
        """Return the dataset under another schema, which its table then follows too."""
        table = replace(self.table, context=replace(self.table.context, schema=schema))
        return replace(self, table=table, schema=schema)

    def with_known(self, calendar: bool, region: str | None, with_day: bool) -> "Dataset":
        """Make known values of the table's known columns, and of any calendar and holidays."""
        if not (self.table.known or calendar or region):
            return self
        return self.with_schema(with_known(self.schema, self.table, calendar, region, with_day))

    def with_learned_categories(self, *, room_for_refit: bool) -> "Dataset":
        """Take each category that the training part lacks as "other".

        With `room_for_refit`, each keeps its number under a placeholder's name. The model then has
        weights for it, which stay at zero until a refit learns them.
        """
        table = self.table
        training = table.rows_in(self.schema.split, "train")
        features = list(self.schema.known)
        cells = table.cells
        for index, feature in enumerate(table.known):
            if not feature.categories:
                continue
            place = len(table.channels) + index
            names = np.array(feature.categories, object)
            keys = [match_key(name) for name in names]
            is_late = ~np.isin(np.arange(len(names)), cells[training, place])
            is_late &= ~np.isin(keys, (OTHER, NO_EVENT))
            if not is_late.any():
                continue
            log.info("the training part lacks %s in %r", listing(names[is_late]), feature.name)
            if room_for_refit:
                names[is_late] = UNUSED
                new_codes = np.arange(len(names))
            else:
                names = names[~is_late]
                new_codes = np.cumsum(~is_late) - 1
            new_codes[is_late] = new_codes[keys.index(OTHER)]
            features[index] = replace_fields(features[index], categories=tuple(names))

            cells = cells.copy() if cells is table.cells else cells
            has_code = ~np.isnan(cells[:, place])
            cells[has_code, place] = new_codes[cells[has_code, place].astype(int)]
        if cells is table.cells:
            return self
        recoded = replace(self, table=replace(table, cells=cells))
        recoded = recoded.with_schema(replace_fields(self.schema, known=tuple(features)))
        return replace(recoded, for_refit=self if room_for_refit else None)

    def read_by(self, config: ModelConfig) -> "Dataset":
        """Return the dataset in the form that a model reads: as it is, or filled and padded."""
        if config.reads_raw_windows or not self.table.raw_windows:
            return self
        return self._filled_and_padded

    @cached_property
    def _filled_and_padded(self) -> "Dataset":
        """The dataset for a model that cannot take NaN, though the table has them."""
        table = as_filled_and_padded(self.table)
        schema = replace_fields(
            self.schema,
            reading=table.context.to_remember(),
            spreads=usual_spreads(table, table.rows_in(self.schema.split, "train")),
        )
        for_refit = self.for_refit._filled_and_padded if self.for_refit else None
        return replace(self, table=table, for_refit=for_refit).with_schema(schema)

    @cached_property
    def sampled_table(self) -> Table:
        """The table, or the sample of its entities that training reads."""
        if self.sampled_entities is None:
            return self.table
        return self.table.take_entities(self.sampled_entities)

    def windows(
        self, lookback: int, horizon: int, needed: bool = True, season: int | None = None
    ) -> Parts:
        """Return the training and the validation windows. If `needed`, neither may be empty.

        A short history is padded by `season`, or without one by the calendar's.
        """
        split = self.schema.split
        parts = Parts(
            training=self._cut(lookback, horizon, season, split, "train"),
            validation=self._cut(lookback, horizon, season, split, "validation"),
        )
        if needed and not all(parts):
            training_share, validation_share, _ = split.shares
            rows = max((lookback + horizon) / training_share, horizon / validation_share)
            # Each of the two borders between the parts may round a row away.
            raise DataError(
                f"lookback {lookback} and horizon {horizon} need about {int(rows) + 2:,} rows of "
                f"one entity, without a gap, at this split. Shorten them, change {option('split')} "
                f"or pass {option('pad', True)}. The seasonal head needs no such number of rows"
            )
        return parts

    def windows_of(self, config: ModelConfig, needed: bool = False) -> Parts:
        """Return a model's windows. Only a pretrained model can do without any."""
        needed = needed or not config.is_seasonal
        return self.windows(config.lookback, config.horizon, needed, padding_season(config))

    def test_windows(self, config: ModelConfig) -> Windows:
        """Return a model's windows in the test part."""
        season = padding_season(config)
        return self._cut(config.lookback, config.horizon, season, self.schema.split, "test")

    def all_windows(self, config: ModelConfig) -> Windows:
        """Return the windows that a refit of a model learns from."""
        whole = self.for_refit or self
        season = padding_season(config)
        return whole._cut(config.lookback, config.horizon, season, self.all_rows, "train")

    def _cut(
        self, lookback: int, horizon: int, season: int | None, split: Split, part: Part
    ) -> Windows:
        """Return the windows whose futures lie in one part of a split."""
        key = (lookback, horizon, season, split, part)
        if key not in self._windows:
            if (lookback, season) not in self._extended:
                self._extended[lookback, season] = self.sampled_table.for_lookback(lookback, season)
            table = self._extended[lookback, season]
            self._windows[key] = windows_in(table, lookback, horizon, split, part)
        return self._windows[key]

    @property
    def all_rows(self) -> Split:
        """The split of a refit, which trains on every row."""
        return Split(_ONLY_TRAINING, self.schema.split.rows)

    def refitted(self) -> "Dataset":
        """Return the dataset of a model that learns from every row."""
        whole = self.for_refit or self
        schema = replace_fields(whole.schema, split=self.all_rows)
        schema = with_seen_times(schema, whole.table, self.schema)
        learned = whole.table.rows_in(self.all_rows, "train")
        ranges = measure_ranges(self.table, learned, self.schema.ranges)
        # The schema keeps the split that chose the model, and says that it was then refitted.
        schema = replace_fields(schema, refit=True, ranges=ranges, split=self.schema.split)
        return whole.with_schema(schema)


def _sample_of_entities(table: Table) -> Integers | None:
    """Return the numbers of the entities to train on, or None for all."""
    entities = len(table.first_ticks)
    wanted = max(entities * _ROWS_SAMPLED // max(len(table.cells), 1), _FEWEST_ENTITIES_SAMPLED)
    if wanted >= entities:
        return None
    return np.sort(np.random.default_rng(0).choice(entities, wanted, replace=False))


def padding_season(config: ModelConfig) -> int | None:
    """Return the season by which a model's short histories are padded. None is the calendar's."""
    return config.season if config.is_seasonal else None


def _check_same_known(earlier: Schema, options: DataOptions) -> None:
    """Refuse known values that differ from an earlier model's, whose weights are made for those."""
    columns = from_columns(earlier.known)
    asked_columns = {match_key(name) for name in options.known}
    region = earlier.holidays.region if earlier.holidays else ""
    holiday_count = len(earlier.holidays.features) if earlier.holidays else 0
    has_calendar = len(earlier.known) > len(columns) + holiday_count
    if (
        (asked_columns and asked_columns != {match_key(column.name) for column in columns})
        or (options.holidays and options.holidays.upper() != region.upper())
        or options.calendar not in (None, has_calendar)
    ):
        held = listing(feature.name for feature in earlier.known) or "none"
        raise ConfigError(f"a checkpoint keeps its known values ({held}). For others, train anew")


def fit_scaler(table: Table, split: Split) -> Scaler:
    """Fit one scaler to the training rows of every entity."""
    training = table.rows_in(split, "train")
    if table.raw_windows:
        return _scaler_of_readings(table.values, training)
    rows = table.values[training & table.complete]
    if not len(rows):
        raise DataError("the training part of the table has no complete row to fit a scaler on")
    return Scaler.fit(rows)


def _scaler_of_readings(values: Floats, training: Booleans) -> Scaler:
    """Fit each channel to its own readings, so that a late column cuts no other's rows."""
    rows = values if training.all() else values[training]
    scaler = Scaler.fit(rows)
    begins_later = np.isnan(rows).all(axis=0)
    if not begins_later.any():
        return scaler
    # Such a channel's errors need a unit too, and only its later rows can give one.
    of_all_rows = Scaler.fit(values)
    return Scaler(
        np.where(begins_later, of_all_rows.mean, scaler.mean),
        np.where(begins_later, of_all_rows.std, scaler.std),
    )
