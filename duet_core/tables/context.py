"""The user's options, together with what a model remembers."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from msgspec.structs import replace as replace_fields

from duet_core.data.schema import SavedReadOptions, Schema
from duet_core.table_options import TableOptions


@dataclass(frozen=True)
class ReadContext:
    """All that a reading knows: the flags that were given, and what the model remembers.

    A flag that is given must apply. A remembered one applies only to a file of the same kind.
    """

    given: TableOptions
    schema: Schema | None = None
    new_known: tuple[str, ...] = ()  # the columns that a first training names
    found: dict[str, Any] = field(default_factory=dict)  # what this file's own cells settled

    @cached_property
    def remembered(self) -> SavedReadOptions:
        return (self.schema and self.schema.reading) or SavedReadOptions()

    @cached_property
    def options(self) -> TableOptions:
        """The given options, with every remembered one that cannot harm a clean file."""
        given, schema = self.given, self.schema
        if schema is None or not (schema.ignore_time or schema.timezone or schema.reading):
            return given
        return replace(
            given,
            ignore_time=given.ignore_time or schema.ignore_time,
            timezone=given.timezone or schema.timezone or self.remembered.timezone,
            missing=tuple(dict.fromkeys(given.missing_texts + self.remembered.missing)),
            resample=given.resample or self.remembered.resample,
            pad=given.pad or self.remembered.pad,
        )

    @property
    def known(self) -> tuple[str, ...]:
        if self.schema is None:
            return self.new_known
        return tuple(one.name for one in self.schema.known if one.kind != "calendar")

    @property
    def frequency(self) -> str | None:
        """The frequency that the model was trained at, if there is a model with dates."""
        return self.schema.frequency if self.schema else None

    def to_remember(self) -> SavedReadOptions | None:
        """Return what a model should remember of this reading, if anything."""
        given, earlier = self.given, self.remembered
        reading = replace_fields(
            earlier,
            missing=self.options.missing_texts,
            time_format=given.time_format or earlier.time_format,
            hour_ending=given.hour_ending or earlier.hour_ending,
            times_across=given.times_across or earlier.times_across,
            sheet=given.sheet or earlier.sheet,
            resample=self.options.resample,
            timezone=given.timezone or earlier.timezone,
            pad=self.options.pad,
            **self.found,
        )
        return None if reading == SavedReadOptions() else reading
