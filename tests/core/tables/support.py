"""Made-up tables, and short ways to read them."""

import numpy as np
import pandas as pd

from duet_core import TableOptions
from duet_core.data.schema import Schema
from duet_core.tables import read_table


def read(source, schema=None, known=(), raw=False, **options):
    return read_table(source, TableOptions(**options), schema, known, raw_windows=raw)


def schema_after(table):
    """Return what a model that was trained on this table would remember of it."""
    return Schema(
        channels=table.channels,
        frequency=table.axis.frequency,
        time_column=table.time_column,
        id_columns=() if table.entities is None else tuple(table.entities.keys),
        known=table.known,
        reading=table.context.to_remember(),
    )


def series(values, step="D", start="2024-01-01", **columns):
    times = pd.date_range(start, periods=len(values), freq=step)
    return pd.DataFrame({"time": times, "y": np.asarray(values, float)} | columns)


def panel(**frames):
    return pd.concat([frame.assign(id=name) for name, frame in frames.items()], ignore_index=True)


def last_times(table):
    return table.axis.texts(table.last_ticks)
