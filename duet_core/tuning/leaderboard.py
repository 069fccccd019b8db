"""The candidates that have been trained, and how they and their blend validate."""

import logging
from dataclasses import dataclass, field

import numpy as np
import torch
from msgspec.structs import replace

from duet_core.data.arrays import Float32, Floats
from duet_core.errors import DataError
from duet_core.scoring.baselines import naive, naive_periods
from duet_core.tables.grid.table import Table
from duet_core.training.blend import Blend, forecasts
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.judging import Judge
from duet_core.tuning import members as choice
from duet_core.tuning.jobs import Done
from duet_core.tuning.report import Row

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    number: int
    checkpoint: Checkpoint
    forecast: Float32
    loss: float
    row: Row


@dataclass
class Field:
    judge: Judge
    loss_kind: str
    device: torch.device
    entries: list[Entry] = field(default_factory=list)
    failures: list[tuple[Row, DataError]] = field(default_factory=list)

    def loss(self, forecast: Floats) -> float:
        return self.judge.loss(forecast, self.loss_kind)

    def row(self, name: str, forecast: Floats) -> Row:
        mse, mae = (self.judge.loss(forecast, kind) for kind in ("mse", "mae"))
        return Row(name=name, mse=mse, mae=mae)

    def judged(self, name: str, checkpoint: Checkpoint, seconds: float, number: int = 0) -> Entry:
        forecast = forecasts(checkpoint, self.judge.windows, self.device)
        row = replace(
            self.row(name, forecast),
            lookback=checkpoint.config.lookback,
            epochs=len(checkpoint.epochs) or None,
            seconds=round(seconds, 1),
        )
        return Entry(number, checkpoint, forecast, self.loss(forecast), row)

    def add(self, name: str, done: Done) -> None:
        if isinstance(done.result, DataError):
            log.warning("%s failed: %s", name, done.result)
            self.failures.append((Row(name=name, seconds=round(done.seconds, 1)), done.result))
            return
        entry = self.judged(name, done.result, done.seconds, done.number)
        log.info("%s: validation loss %.4f, in %.0f s", name, entry.loss, done.seconds)
        # In the plan's order, so that the result does not depend on which finished first.
        self.entries = sorted([*self.entries, entry], key=lambda one: one.number)

    @property
    def best(self) -> Entry:
        if not self.entries:
            raise self.failures[0][1]
        return min(self.entries, key=lambda entry: entry.loss)

    @property
    def slack(self) -> float:
        return choice.tolerance(self.judge.windows)

    def blend(self) -> tuple[Blend, list[Entry], Floats]:
        """Also its members, and its validation forecast."""
        chosen = choice.sound([one.forecast for one in self.entries], self.loss, self.slack)
        members, share = [self.entries[index] for index in chosen], 0.0
        last_value = naive(self.judge.windows, 1)
        if self.loss(last_value) <= self.best.loss * (1 + choice.NAIVE_IS_AS_GOOD):
            # Nearly a random walk: most of what was learned is noise, and more from more history.
            shortest = min(one.checkpoint.config.lookback for one in members)
            members = [one for one in members if one.checkpoint.config.lookback == shortest]
            share = choice.NAIVE_SHARE
        mean = sum((one.forecast for one in members), np.zeros(())) / len(members)
        blend = Blend([one.checkpoint for one in members], share)
        return blend, members, mean + share * (last_value - mean)

    def baselines(self, table: Table, naive_share: float) -> list[Row]:
        windows = self.judge.windows
        rows = [
            self.row(name, naive(windows, period))
            for name, period in naive_periods(table, windows).items()
        ]
        return [replace(rows[0], weight=naive_share), *rows[1:]]
