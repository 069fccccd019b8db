"""The three sources of a reading's options: given by the user, remembered by a model, or found."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property

from msgspec.structs import replace as replace_fields

from duet_core.data.schema import SavedReadOptions, Schema
from duet_core.table_options import RowKind, TableOptions

# A model remembers these switches, until a call turns one off with False.
_REMEMBERED_SWITCHES = ("fill", "fill_zero", "pad", "hour_ending", "times_across")


@dataclass
class Findings:
    """What one table's own cells settled while it was read. None means that they did not say."""

    date_order: str | None = None
    decimal: str | None = None
    delimiter: str | None = None  # of the file that had this decimal mark
    thousands: bool | None = None  # whether the other mark grouped digits
    percent: tuple[str, ...] | None = None  # the columns whose cells had a percent sign
    rows_seemed: RowKind | None = None


@dataclass(frozen=True)
class ReadContext:
    """All that one reading of a table knows.

    A `given` option always applies. A `remembered` one applies where none is given, and one about
    spelling, such as a time format, only to a file of the same kind. What is `found` in the cells
    is kept for the model to remember.
    """

    given: TableOptions
    schema: Schema | None = None
    new_known: tuple[str, ...] = ()  # the known columns, where there is no model yet
    raw_windows: bool = False  # whether the model takes NaN for an absent cell
    found: Findings = field(default_factory=Findings)

    @cached_property
    def remembered(self) -> SavedReadOptions:
        """What the model remembers, without the switches that this call turns off."""
        if self.schema is None or self.schema.reading is None:
            return SavedReadOptions()
        given = self.given
        turned_off = [name for name in _REMEMBERED_SWITCHES if _is_off(getattr(given, name))]
        if given.skip_invalid and given.fill is None:
            # Filling would leave nothing to skip.
            turned_off.append("fill")
        return replace_fields(self.schema.reading, **dict.fromkeys(turned_off, False))

    @cached_property
    def options(self) -> TableOptions:
        """The given options, completed by every remembered one that cannot harm a clean file."""
        if self.schema is None:
            return self.given
        given = self.given
        remembered = self.remembered
        return replace(
            given,
            ignore_time=self.schema.ignore_time if given.ignore_time is None else given.ignore_time,
            timezone=given.timezone or self.schema.timezone or remembered.timezone,
            missing=_joined(given.missing_texts, remembered.missing, unless=given.real_texts),
            real=_joined(given.real_texts, remembered.real, unless=given.missing_texts),
            similar_ids=given.similar_ids or remembered.similar_ids,
            resample=given.resample or remembered.resample,
            rows_are=given.rows_are or remembered.rows_are,
            duplicates=given.duplicates or remembered.duplicates,
            fill=given.fill or remembered.fill,
            fill_zero=given.fill_zero or remembered.fill_zero,
            pad=given.pad or remembered.pad,
        )

    @property
    def takes_short_entities(self) -> bool:
        """Whether an entity may have fewer rows than the lookback."""
        if self.raw_windows:
            return not _is_off(self.given.pad)
        return bool(self.options.pad)

    @property
    def counts_rows(self) -> bool:
        """Whether the bins count their rows, so that the table needs no column of values."""
        return (self.options.resample or "").strip().endswith(":count")

    @property
    def known(self) -> tuple[str, ...]:
        """The names of the known columns that the table must have."""
        if self.schema is None:
            return self.new_known
        return tuple(feature.name for feature in self.schema.known if feature.kind != "calendar")

    @property
    def frequency(self) -> str | None:
        """The frequency that the model was trained at, if there is a model with dates."""
        return self.schema.frequency if self.schema else None

    def to_remember(self) -> SavedReadOptions | None:
        """Return what a model should remember of this reading, if anything."""
        options = self.options
        earlier = self.remembered
        reading = replace_fields(
            earlier,
            missing=options.missing_texts,
            real=options.real_texts,
            similar_ids=options.similar_ids,
            resample=options.resample,
            rows_are=options.rows_are,
            duplicates=options.duplicates,
            fill=bool(options.fill),
            fill_zero=bool(options.fill_zero),
            pad=bool(options.pad),
            time_format=options.time_format or earlier.time_format,
            hour_ending=bool(options.hour_ending or earlier.hour_ending),
            times_across=bool(options.times_across or earlier.times_across),
            sheet=options.sheet or earlier.sheet,
            timezone=self.given.timezone or earlier.timezone,
        )
        for finding in fields(self.found):
            value = getattr(self.found, finding.name)
            if value is not None:
                reading = replace_fields(reading, **{finding.name: value})
        if self.found.decimal is not None:
            # A frame has no delimiter, so None is a finding too where a decimal mark was found.
            reading = replace_fields(reading, delimiter=self.found.delimiter)
        return None if reading == SavedReadOptions() else reading


def _is_off(switch: bool | None) -> bool:
    return switch is not None and not switch


def _joined(
    given: tuple[str, ...], remembered: tuple[str, ...], unless: tuple[str, ...]
) -> tuple[str, ...]:
    """Return the given values, and the remembered ones that this call does not contradict."""
    kept = [value for value in remembered if value not in unless]
    return tuple(dict.fromkeys([*given, *kept]))
