"""Windows of simulated series, cut, padded and standardised as the product does it."""

from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from duet_core.data.arrays import Floats
from duet_core.data.windows import pad_start
from duet_core.model.lags import full_lookback, tables
from duet_core.model.seasonal import Features, Reader
from pretraining.simulator import FREQUENCIES, Frequency, Noise

_SERIES_IN_A_POOL, _BATCHES_FROM_A_POOL = 768, 160
_WINDOWS_IN_A_DRAW, _PASSES = 64, 4
_FURTHEST = 720


class Examples(NamedTuple):
    """A batch of windows. All is in units of each history's standard deviation."""

    features: Features
    outcomes: Tensor  # [rows, steps]
    zero: Tensor  # [rows, 1], as are the next three
    naive_error: Tensor
    rests_on_zero: Tensor
    sale_size: Tensor  # the spread of a whole series that rests on zero; 0 for any other


@cache
def _reader(season: int, long_season: int, lookback: int, horizon: int) -> Reader:
    return Reader(tables(season, long_season, lookback, horizon))


class Source:
    """Draws examples of one frequency, from a pool of series that is renewed as it is used."""

    def __init__(self, frequency: Frequency, random: np.random.Generator, noise: Noise) -> None:
        self._frequency, self._random, self._noise = frequency, random, noise
        season, usual = frequency.season, frequency.usual_horizon
        self._full = full_lookback(season, frequency.long_season)
        self._horizons = [max(usual // 3, 3), usual, min(2 * usual, _FURTHEST)]
        self._horizons.append(min(10 * usual, _FURTHEST))
        self._pools = self._renewed()

    def _renewed(self) -> Iterator[Floats]:
        steps = self._full * 5 // 4 + self._horizons[-1]
        while True:
            pool = self._frequency.simulate(self._random, self._noise, _SERIES_IN_A_POOL, steps)
            yield from [pool] * _BATCHES_FROM_A_POOL

    def _lookback(self) -> int:
        """Tables of months and years are mostly short, and those of hours mostly long."""
        season, random = self._frequency.season, self._random
        if random.random() < 0.03:
            return int(random.choice([3, 5, 8, 12, max(season, 16), max(season * 3 // 2, 20)]))
        full_share = 0.12 + (0.6 if season > 7 else 0.3) * bool(self._frequency.long_season)
        if random.random() < full_share:
            return self._full
        lengths = np.geomspace(max(2 * season, 14), self._full, 20)
        return int(random.choice(lengths[random.integers(6) :]))

    def draw(self, count: int, steps: int | None) -> Examples:
        """Return `count` windows with some `steps` each, or as many cells with whole horizons."""
        frequency, random, pool = self._frequency, self._random, next(self._pools)
        lookback = self._lookback()
        horizon = random.choice(self._horizons, p=[0.3, 0.52, 0.14, 0.04])
        count = count if steps else max(count // horizon, 4)
        chosen = random.integers(len(pool), size=count)
        starts = random.integers(pool.shape[1] - lookback - horizon + 1, size=count)
        rows = np.lib.stride_tricks.sliding_window_view(pool, lookback + horizon, 1)[chosen, starts]
        history, real = rows[:, :lookback], np.full(count, lookback)
        young = slice(count // 3 if lookback < 400 else count // 8)
        lowest = np.where(random.random(count) < 0.2, 3, max(lookback / 4, 3))
        real[young] = (lowest * (lookback / lowest) ** random.random(count))[young]
        history[young] = pad_start(history[young, :, None], real[young], frequency.season)[..., 0]

        # A flat window's spread comes from its table, as in `duet_core.training.setup`.
        sample = pool[chosen, :: max(pool.shape[1] // 64, 1) | 1]
        size, level = sample.std(1, keepdims=True), np.abs(sample.mean(1, keepdims=True))
        rests = (sample.min(1, keepdims=True) == 0) & (rows.min(1, keepdims=True) >= 0)
        # A table ends with its window, and so has seen none of a boom that comes later.
        seen = np.where(rests, np.inf, 30 * np.abs(history).max(1, keepdims=True) + 1e-3)
        size, level = np.maximum(np.minimum(size, seen), 0.15 * rests), np.minimum(level, seen)
        least = np.where(rests, 0.25, 0.02) * size
        least *= random.uniform(0.2, 1, (count, 1))
        mean = history.mean(1, keepdims=True)
        of_level = 0.03 * size / np.maximum(level, size + 1e-9) * mean
        std = np.sqrt(history.var(1, keepdims=True) + of_level**2 + least**2) + 1e-6 * level + 1e-9
        std = std.astype(np.float32)
        series, outcomes = torch.from_numpy((rows - mean) / std).split([lookback, int(horizon)], 1)
        zero = torch.from_numpy(-mean / std)

        features = _reader(frequency.season, frequency.long_season, lookback, horizon)(series, zero)
        features = features._replace(
            about_window=features.about_window.expand(count, -1),
            about_steps=features.about_steps.expand(count, -1, -1),
        )
        lag = frequency.season if lookback >= 2 * frequency.season else 1
        changes = (series[:, lag:] - series[:, :-lag]).abs().sum(1, keepdim=True)
        naive_error = changes / torch.from_numpy(np.maximum(real - lag, real / 2))[:, None].float()
        of_sales = torch.tensor(rests), torch.tensor(rests * size / std, dtype=torch.float32)
        whole = Examples(features, outcomes.clamp(-100, 100), zero, naive_error, *of_sales)
        if steps is None:
            return whole
        return _with_steps(whole, torch.tensor(random.integers(horizon, size=steps)))


class Mixture:
    """Draws examples from every frequency, each by its share."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        noise = Noise(self._random)
        self._sources = [Source(one, self._random, noise) for one in FREQUENCIES]
        shares = np.array([one.share for one in FREQUENCIES])
        self._shares = shares / shares.sum()

    def _source(self) -> Source:
        return self._sources[self._random.choice(len(self._sources), p=self._shares)]

    def whole_horizons(self, cells: int) -> Examples:
        """Return windows with all of their steps, from which running totals can be learned."""
        return self._source().draw(cells, None)

    def shuffled(self, batches: int, rows: int, steps: int) -> Iterator[Examples]:
        """Yield batches that mix the frequencies, with a few steps of each window.

        Features cost more than learning does, so a window returns several times, with other steps.
        """
        draws = batches * rows // (_WINDOWS_IN_A_DRAW * _PASSES)
        parts = [self._source().draw(_WINDOWS_IN_A_DRAW, steps * _PASSES) for _ in range(draws)]
        every: Examples = tree_map(lambda *columns: torch.cat(columns), *parts)
        for first in range(0, steps * _PASSES, steps):
            own = _with_steps(every, slice(first, first + steps))
            for chosen in torch.from_numpy(self._random.permutation(len(own.zero))).split(rows):
                yield tree_map(partial(torch.index_select, dim=0, index=chosen), own)


def _with_steps(examples: Examples, steps: slice | Tensor) -> Examples:
    seen = examples.features
    seen = seen._replace(
        step_experts=seen.step_experts[:, steps], about_steps=seen.about_steps[:, steps]
    )
    return examples._replace(features=seen, outcomes=examples.outcomes[:, steps])
