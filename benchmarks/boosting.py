"""LightGBM as a forecaster: one model for all steps and channels, tuned on the validation part."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import lightgbm
import numpy as np

from duet_core.data.windows import Windows

_LEAVES = (15, 63, 255)
_ROWS_TO_CHOOSE, _ROWS_TO_FIT = 60_000, 400_000


@dataclass(frozen=True)
class Boosted:
    """`units` is what a window is measured in: its own spread, or the table's."""

    horizon: int
    std: np.ndarray
    units: str
    leaves: int
    loss: str
    season: int = 24
    quantile: float = 0.5  # with the loss "quantile"
    rate: float = 0.05
    booster: Any = None

    def _rows(self, history: np.ndarray, known: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """Features `[batch, channels, steps, features]`, and the level and unit to forecast in."""
        series = history.transpose(0, 2, 1)
        batch, channels, lookback = series.shape
        level, spread = (
            series[..., -self.season :].mean(-1, keepdims=True),
            series.std(-1, keepdims=True),
        )
        unit = spread + 0.01 * self.std[:, None] if self.units == "window" else self.std[:, None]
        relative, steps = (series - level) / unit, np.arange(self.horizon)
        same_hour = (
            lookback
            + steps[:, None] % self.season
            - self.season * np.arange(1, lookback // self.season + 1)
        )
        summary = [relative[..., -self.season :], relative.mean(-1, keepdims=True), spread, level]
        parts = [
            np.concatenate(summary, -1)[:, :, None],
            relative[..., same_hour],
            relative[..., same_hour].mean(-1, keepdims=True),
            steps[:, None],
            np.arange(channels)[:, None, None],
        ]
        if known is not None:
            backs = (0, self.season, min(7 * self.season, lookback))
            now, day, week = (known[:, None, lookback + steps - back] for back in backs)
            parts += [now, day, week, now - day, now - known[:, None, lookback - 1 : lookback]]
        shape = (batch, channels, self.horizon)
        wide = [np.broadcast_to(part, (*shape, part.shape[-1])) for part in parts]
        return np.concatenate(wide, -1, dtype=np.float32), level, unit

    def predict(self, history: np.ndarray, known: np.ndarray | None = None) -> np.ndarray:
        features, level, unit = self._rows(history, known)
        flat = self.booster.predict(features.reshape(-1, features.shape[-1]))
        return (flat.reshape(features.shape[:-1]) * unit + level).transpose(0, 2, 1)

    def _sample(self, windows: Windows, rows: int) -> lightgbm.Dataset:
        generator = np.random.default_rng(0)
        share = rows / (len(windows) * self.horizon * len(self.std))
        columns = []
        for batch in windows.batches():
            inputs = batch.inputs()
            features, level, unit = self._rows(inputs["history"], inputs.get("known"))
            label = (batch.future().transpose(0, 2, 1) - level) / unit
            # Weighted, so that the loss is the one that is scored, whatever the unit.
            weight = np.broadcast_to(unit / self.std[:, None], label.shape)
            weight = weight ** (2 if self.loss == "l2" else 1)
            drawn = generator.random(label.shape) < share
            columns.append((features[drawn], label[drawn], weight[drawn]))
        features, label, weight = map(np.concatenate, zip(*columns, strict=True))
        return lightgbm.Dataset(features, label, weight=weight)

    def fit(self, training: Windows, validation: Windows | None, rows: int) -> "Boosted":
        """Without `validation` to stop it, it takes as many rounds as its last fit did."""
        settings = {"objective": self.loss, "num_leaves": self.leaves, "learning_rate": self.rate}
        settings |= {"feature_fraction": 0.7, "min_data_in_leaf": 50, "verbose": -1, "seed": 0}
        settings |= {"alpha": self.quantile}
        stopping = {"num_boost_round": self.booster and self.booster.current_iteration()}
        if validation is not None:
            stopping = {
                "num_boost_round": 2000,
                "valid_sets": [self._sample(validation, min(rows, _ROWS_TO_CHOOSE) // 2)],
                "callbacks": [lightgbm.early_stopping(50, verbose=False)],
            }
        booster = lightgbm.train(settings, self._sample(training, rows), **stopping)
        return replace(self, booster=booster)

    def errors(self, windows: Windows) -> np.ndarray:
        return np.concatenate([self.predict(**b.inputs()) - b.future() for b in windows.batches()])


def tuned(training: Windows, validation: Windows, std: np.ndarray, power: int) -> Boosted:
    """The settings with the lowest validation MAE (`power` 1) or MSE (2), fitted on more rows."""

    def score(model: Boosted) -> float:
        return float((np.abs(model.errors(validation.drawn(499)) / std) ** power).mean())

    grid = product(("window", "table"), _LEAVES, ("l1", "l2") if power == 2 else ("l1",))
    tried = [
        Boosted(training.horizon, std, *one).fit(training, validation, _ROWS_TO_CHOOSE)
        for one in grid
    ]
    best = min(tried, key=score)
    return min(best, best.fit(training, validation, _ROWS_TO_FIT), key=score)


def tuned_quantiles(
    training: Windows,
    validation: Windows,
    everything: Windows,
    season: int,
    quantiles: Sequence[float],
) -> list[Boosted]:
    """The settings with the lowest validation MAE; then each quantile, refitted on all rows."""
    std, rows = np.ones(training.values.shape[1]), _ROWS_TO_CHOOSE // 2
    training, everything = training.drawn(8192), everything.drawn(8192)
    tried = [
        Boosted(training.horizon, std, units, leaves, "quantile", season, rate=0.1)
        for units, leaves in product(("window", "table"), _LEAVES[:2])
    ]
    best = min(
        (one.fit(training, validation.drawn(2048), rows) for one in tried),
        key=lambda one: np.abs(one.errors(validation.drawn(499))).mean(),
    )
    stopped = [
        replace(best, quantile=one).fit(training, validation.drawn(2048), 4 * rows)
        for one in quantiles
    ]
    return [one.fit(everything, None, 5 * rows) for one in stopped]
