"""When a job forecasts, which steps it uses, and the periods over which it is judged."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from duet_core.data.arrays import Integers
from duet_core.errors import ConfigError, check_number
from duet_core.tables import Table, local_clock

PERIODS = ("day", "week", "month")
Steps = str | Sequence[int]  # "13:36" or (13, 36), counted from 1 and with both ends


@dataclass(frozen=True)
class Schedule:
    """A forecast is made `every` so many rows, and only its `steps` are scored."""

    every: int = 1
    steps: Steps | None = None

    def __post_init__(self) -> None:
        check_number("--every", self.every, "a whole number", whole=True)
        if self.every is None or self.every < 1:
            raise ConfigError(f"--every must be at least 1, got {self.every}")

    def kept(self, origins: Integers, first: int) -> Integers:
        """Return which of these origins lie on the schedule that begins at step `first`."""
        on_time = np.flatnonzero((origins - first) % self.every == 0)
        if not len(on_time):
            raise ConfigError(
                f"--every {self.every} leaves no whole window. Start later with --from"
            )
        return on_time

    def span(self, horizon: int) -> slice:
        """Return the scored part of a horizon."""
        if self.steps is None:
            return slice(0, horizon)
        text = ":".join(map(str, np.ravel(self.steps)))
        if not (found := re.fullmatch(r"\s*(\d+)\s*(?::\s*(\d+)\s*)?", text)):
            raise ConfigError(f"--steps takes a first and a last step, such as 13:36; got {text!r}")
        first, last = int(found[1]), int(found[2] or found[1])
        if not 1 <= first <= last <= horizon:
            raise ConfigError(
                f"--steps must run upwards within the horizon, from 1 to {horizon}; got {text}"
            )
        return slice(first - 1, last)


@dataclass(frozen=True)
class Periods:
    """The days, weeks or months that a table's rows fall in."""

    names: list[str]  # a week's is the date of its Monday
    of_row: Integers

    @classmethod
    def of(cls, table: Table, unit: str) -> "Periods":
        """Group a table's rows on its local clock."""
        if unit not in PERIODS:
            raise ConfigError(f"a period is one of {', '.join(PERIODS)}; got {unit!r}")
        if table.axis.frequency is None:
            raise ConfigError(
                f"--by {unit} needs dates; this table has none, or --ignore-time sets them aside"
            )
        times = local_clock(table, table.ticks, None)
        starts = times.astype("datetime64[M]" if unit == "month" else "datetime64[D]")
        if unit == "week":
            starts -= (starts.astype(np.int64) + 3) % 7  # 1970 began on a Thursday
        names, of_row = np.unique(starts, return_inverse=True)
        return cls(names.astype(str).tolist(), of_row)
