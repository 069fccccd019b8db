"""What training takes from a table: its scaler, schema and windows."""

import logging
from collections.abc import Sequence

import numpy as np

from duet_core.data.names import locate
from duet_core.data.scaler import Scaler
from duet_core.data.schema import Schema
from duet_core.data.splits import Split
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError, listing
from duet_core.tables.table import Table
from duet_core.tables.windowing import windows_in

log = logging.getLogger(__name__)


def check_rows(table: Table, rows: int | None) -> None:
    if rows is not None and rows > table.steps:
        raise DataError(f"--rows is {rows:,}, and the table has only {table.steps:,} time steps")


def describe(table: Table, split: Split, targets: Sequence[str] | None) -> Schema:
    chosen = locate(targets, table.channels, "channel") if targets else None
    return Schema(
        channels=table.channels,
        frequency=table.axis.frequency,
        time_column=table.time_column,
        id_column=table.id_column,
        series_column=table.options.series_column,
        value_column=table.options.value_column,
        ignore_time=table.options.ignore_time,
        targets=None if chosen is None else tuple(table.channels[index] for index in chosen),
        split=split,
    )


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


def training_windows(
    table: Table, lookback: int, horizon: int, split: Split
) -> tuple[Windows, Windows]:
    """The training and validation windows, or how many rows they would need."""
    if not all(split.shares[:2]):
        raise ConfigError("training needs a training and a validation share above 0 in --split")
    train = windows_in(table, lookback, horizon, split, "train")
    validation = windows_in(table, lookback, horizon, split, "validation")
    if len(train) and len(validation):
        return train, validation

    whole = Split(split.shares)

    def fits(steps: int, lookback: int, horizon: int) -> bool:
        start, stop = whole.bounds(steps, "validation")
        return start >= lookback + horizon and stop - start >= horizon

    steps = min(table.steps, split.rows or table.steps)
    if fits(steps, lookback, horizon):
        raise DataError(
            f"no entity has {lookback + horizon:,} consecutive rows (lookback + horizon) for the "
            f"{'validation' if len(train) else 'training'} part. Shorten them, or change --split"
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
    raise DataError(
        f"lookback {lookback} and horizon {horizon} need at least {needed:,} rows at this split, "
        f"and there are {steps:,}{advice}"
    )
