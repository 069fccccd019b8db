"""The three sources of a reading's options: given by the user, remembered by a model, or found."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from msgspec.structs import replace as replace_fields

from duet_core.data.schema import SavedReadOptions, Schema
from duet_core.table_options import RowKind, TableOptions

# A model remembers these switches, until a call turns one off with False.
_REMEMBERED_SWITCHES = ("fill", "fill_zero", "pad", "hour_ending", "times_across")
_NOTHING_REMEMBERED = SavedReadOptions()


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
            return _NOTHING_REMEMBERED
        given = self.given
        turned_off = [name for name in _REMEMBERED_SWITCHES if _is_off(getattr(given, name))]
        if given.skip_invalid and given.fill is None:
            # Filling would leave nothing to skip.
            turned_off.append("fill")
        return replace_fields(self.schema.reading, **dict.fromkeys(turned_off, False))

    @cached_property
    def options(self) -> TableOptions:
        """The given options, completed by every remembered one that cannot harm a clean file."""
        given = self.given
        schema = self.schema
        if schema is None:
            return given
        remembered = self.remembered
        recalled: dict[str, Any] = {
            "ignore_time": schema.ignore_time,
            "timezone": schema.timezone or remembered.timezone,
            "similar_ids": remembered.similar_ids,
            "resample": remembered.resample,
            "rows_are": remembered.rows_are,
            "duplicates": remembered.duplicates,
            "fill": remembered.fill,
            "fill_zero": remembered.fill_zero,
            "pad": remembered.pad,
        }
        additions = {
            name: value
            for name, value in recalled.items()
            if value and getattr(given, name) is None
        }
        if remembered.missing:
            additions["missing"] = _joined(
                given.missing_texts, remembered.missing, given.real_texts
            )
        if remembered.real:
            additions["real"] = _joined(given.real_texts, remembered.real, given.missing_texts)
        return replace(given, **additions) if additions else given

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
        return None if reading == _NOTHING_REMEMBERED else reading


def _is_off(switch: bool | None) -> bool:
    return switch is not None and not switch


def _joined(
    given: tuple[str, ...], remembered: tuple[str, ...], contradicted: tuple[str, ...]
) -> tuple[str, ...]:
    """Return the given values, and the remembered ones that this call does not contradict."""
    kept = [value for value in remembered if value not in contradicted]
    return tuple(dict.fromkeys([*given, *kept]))
