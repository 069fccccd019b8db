"""Simulated tables. Each has one frequency and one horizon, and comes from a seed of its own."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from duet_core.data.arrays import Floats
from duet_core.head_config import PRETRAINED
from duet_core.model.lags import cut, full_lookback
from pretraining.simulator import damage
from pretraining.simulator.frequencies import FREQUENCIES, Frequency
from pretraining.simulator.parts import Noise, Parts

# Horizons are these multiples of a frequency's usual one, with these chances.
_HORIZON_FACTORS = (1 / 3, 1, 2.5, 8, 40)
_HORIZON_CHANCES = (0.25, 0.46, 0.16, 0.09, 0.04)
_LONGEST_HORIZON = 1024
# Windows end within a stretch of this share of the lookback, or of this many steps.
_SHARE_FOR_ORIGINS = 0.35
_FEWEST_ORIGINS = 100
# Even with very long windows, a table has so many series.
_FEWEST_SERIES = 12
# A table's windows have so many cells in all for each simulated one, so long ones are fewer.
_OVERLAP = 4
# A long horizon makes them fewer too. Each of its steps counts as so many cells.
_CELLS_PER_STEP = 4
# The usual size of a table's readings is a given series' own, times the exponential of a normal
# draw with this spread.
_SCATTER_OF_SIZES = 0.5
_CHANCE_OF_KNOWN_VALUES = 0.06
# By these chances a table is too short to show its season, or its long season.
_CHANCE_OF_NO_SEASON = 0.04
_CHANCE_OF_NO_LONG_SEASON = {"week": 0.08, "year": 0.4}
# By this chance it holds only two of its long seasons, where that shortens the window.
_CHANCE_OF_TWO_LONG_SEASONS = 0.35
# By this chance a series is as young as a new item is, which may have a single reading.
_CHANCE_OF_A_NEW_SERIES = 0.04
# By this chance it has just over one season, in which a trend is hardest to tell from the season.
_CHANCE_OF_ONE_SEASON = {"within day": 0.02, "other": 0.12}
# Tables of hours mostly fill the lookback, and tables of months or years mostly do not.
_CHANCE_OF_A_FULL_WINDOW = {"within day": 0.7, "other": 0.2}


class Shape(NamedTuple):
    """The settings of the model that reads a table."""

    season: int
    long_season: int
    lookback: int
    horizon: int


class Table(NamedTuple):
    """Series, and where to cut windows from them."""

    shape: Shape
    series: Tensor  # [series, steps]
    is_absent: Tensor  # [series, steps]
    known: Tensor | None  # [series, steps, 2]
    chosen: Tensor  # [windows]: each window's series
    starts: Tensor  # [windows]: each window's first step
    lengths: Tensor  # [windows]: the rows since its series began; the earlier ones are absent
    slips: Tensor  # [windows, rows]: errors in the newest rows, in units of the history's mean size


class Tables(Dataset[Table]):
    """An endless supply of tables. Table `i` depends on the seed and on `i` alone."""

    def __init__(self, seed: int, windows: int, cells: int) -> None:
        """A table has up to so many `windows`, cut from series of about so many `cells` in all."""
        self._seed = seed
        self._windows = windows
        self._cells = cells
        self._noise = Noise(np.random.default_rng(seed))
        shares = np.array([frequency.share for frequency in FREQUENCIES])
        self._chances = shares / shares.sum()

    def __getitem__(self, number: int) -> Table:
        random = np.random.default_rng([self._seed, number])
        frequency = FREQUENCIES[random.choice(len(FREQUENCIES), p=self._chances)]
        shape, shortest = _shape(frequency, random)
        origins = max(round(_SHARE_FOR_ORIGINS * shape.lookback), _FEWEST_ORIGINS)
        steps = shape.lookback + origins + shape.horizon
        count = int(np.clip(self._cells // steps, _FEWEST_SERIES, self._windows))
        draw = Parts(
            random=random,
            noise=self._noise,
            count=count,
            steps=steps,
            season=frequency.season,
            long_season=frequency.long_season,
            first_origin=shape.lookback,
        )

        series = frequency.simulate(draw)
        known = None
        if random.random() < _CHANCE_OF_KNOWN_VALUES:
            series, known = damage.with_known_effects(draw, series)
        series = damage.with_outliers(draw, _in_usual_sizes(draw, series))

        rows = cut(PRETRAINED, shape.season, shape.long_season, shape.lookback).rows
        cells_per_window = max(rows, _CELLS_PER_STEP * shape.horizon)
        cells = _OVERLAP * max(self._cells, count * steps // 2)
        windows = min(self._windows, cells // cells_per_window)
        return Table(
            shape=shape,
            series=torch.tensor(series, dtype=torch.float32),
            is_absent=torch.from_numpy(damage.gaps(draw)),
            known=None if known is None else torch.from_numpy(known),
            chosen=torch.from_numpy(random.integers(count, size=windows)),
            starts=torch.from_numpy(random.integers(origins + 1, size=windows)),
            lengths=torch.from_numpy(_lengths(frequency, shape, shortest, windows, random)),
            slips=torch.from_numpy(damage.slips(random, windows)),
        )


def _in_usual_sizes(draw: Parts, series: Floats) -> Floats:
    """Scale each series so that the table's usual size, which a window of zeros takes, is 1."""
    readings = np.count_nonzero(series, axis=1, keepdims=True).astype(np.float32)
    size = np.abs(series).sum(1, keepdims=True) / readings.clip(min=1)
    return series / np.where(size > 0, size, 1) / np.exp(_SCATTER_OF_SIZES * draw.normal())


def _shape(frequency: Frequency, random: np.random.Generator) -> tuple[Shape, int]:
    """Draw a model's settings, and the fewest rows with which a table would get them."""
    factor = random.choice(_HORIZON_FACTORS, p=_HORIZON_CHANCES)
    horizon = int(np.clip(factor * frequency.usual_horizon, 3, _LONGEST_HORIZON))
    season = frequency.season
    long_season = frequency.long_season
    if season >= 12 and random.random() < _CHANCE_OF_NO_SEASON:
        lookback = min(season, full_lookback(1, 0))
        return Shape(1, 0, lookback, min(horizon, lookback)), max(lookback // 4, 3)

    shortest = max(season + 1, 8)
    lookback = full_lookback(season, long_season)
    if long_season:
        kind = "week" if long_season == 7 * season else "year"
        rows_for_long_season = long_season + 2 * season
        if random.random() < _CHANCE_OF_NO_LONG_SEASON[kind]:
            lookback = min(full_lookback(season, 0), rows_for_long_season - 1)
            return Shape(season, 0, lookback, horizon), 2 * season
        shortest = rows_for_long_season
        if kind == "year" and random.random() < _CHANCE_OF_TWO_LONG_SEASONS:
            lookback = 2 * long_season + 2 * season
    return Shape(season, long_season, lookback, horizon), shortest


def _lengths(
    frequency: Frequency, shape: Shape, shortest: int, windows: int, random: np.random.Generator
) -> np.ndarray:
    """Draw the length of each window's history."""

    def between(low: float, high: float) -> np.ndarray:
        return np.exp(random.uniform(np.log(low), np.log(high), windows))

    kind = "within day" if frequency.long_season == 7 * frequency.season else "other"
    is_full = random.random(windows) < _CHANCE_OF_A_FULL_WINDOW[kind]
    # The longer of two draws makes the very shortest tables rarer, as they are in practice.
    longer = np.maximum(between(shortest, shape.lookback), between(shortest, shape.lookback))
    usual = np.where(random.random(windows) < 0.5, longer, between(shortest, shape.lookback))
    lengths = np.where(is_full, shape.lookback, usual)
    has_one_season = random.random(windows) < _CHANCE_OF_ONE_SEASON[kind]
    lengths = np.where(has_one_season, between(shape.season + 1, 2 * shape.season + 2), lengths)
    # A panel with a long season often has younger series, which have not seen that season yet.
    chance = _CHANCE_OF_A_NEW_SERIES * (3 if shape.long_season else 1)
    lengths = np.where(random.random(windows) < chance, between(1, shortest), lengths)
    return lengths.round().astype(np.int64)
