"""LightGBM as a forecaster: one model for all steps and channels, tuned on the validation part."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import lightgbm
import numpy as np

from duet_core.data.windows import Windows

# These numbers of leaves are tried. The quantile boosters, which are many, try only the first two.
_LEAVES = (15, 63, 255)
# A window is measured in its own spread, or in the table's.
_UNITS = ("window", "table")
# Settings are compared on so many examples. An example is one step of one channel of one window.
_EXAMPLES_TO_CHOOSE = 60_000
_EXAMPLES_TO_FIT = 400_000
# A flat window is measured in this share of the table's spread.
_LEAST_UNIT = 0.01
# Boosting stops after so many rounds without a gain, well before the limit.
_PATIENCE = 50
_MOST_ROUNDS = 2000
# Drawing more windows than these would only slow the sampling of examples from them.
_TRAINING_WINDOWS = 8192
_STOPPING_WINDOWS = 2048
_SCORED_WINDOWS = 499


class _Examples(NamedTuple):
    """What a booster reads, and how its forecasts return to the table's units."""

    features: np.ndarray  # [batch, channels, steps, features]
    level: np.ndarray  # [batch, channels, 1]
    unit: np.ndarray


@dataclass(frozen=True)
class Boosted:
    """The settings of a booster and, once it is fitted, the booster."""

    horizon: int
    std: np.ndarray
    units: str
    leaves: int
    loss: str
    season: int = 24
    quantile: float = 0.5  # It counts only with the loss "quantile".
    rate: float = 0.05
    booster: Any = None

    def _examples(self, history: np.ndarray, known: np.ndarray | None) -> _Examples:
        series = history.transpose(0, 2, 1)
        batch, channels, lookback = series.shape
        level = series[..., -self.season :].mean(axis=-1, keepdims=True)
        spread = series.std(axis=-1, keepdims=True)
        table_unit = self.std[:, None]
        unit = spread + _LEAST_UNIT * table_unit if self.units == "window" else table_unit
        relative = (series - level) / unit

        steps = np.arange(self.horizon)
        seasons_back = np.arange(1, lookback // self.season + 1)
        same_phase = lookback + steps[:, None] % self.season - self.season * seasons_back
        last_season = relative[..., -self.season :]
        of_window = [last_season, relative.mean(axis=-1, keepdims=True), spread, level]
        parts = [
            np.concatenate(of_window, axis=-1)[:, :, None],
            relative[..., same_phase],
            relative[..., same_phase].mean(axis=-1, keepdims=True),
            steps[:, None],
            np.arange(channels)[:, None, None],
        ]
        if known is not None:
            at_step = known[:, None, lookback + steps]
            day_before = known[:, None, lookback + steps - self.season]
            week_before = known[:, None, lookback + steps - min(7 * self.season, lookback)]
            at_origin = known[:, None, lookback - 1 : lookback]
            parts += [at_step, day_before, week_before, at_step - day_before, at_step - at_origin]

        shape = (batch, channels, self.horizon)
        full_parts = [np.broadcast_to(part, (*shape, part.shape[-1])) for part in parts]
        return _Examples(np.concatenate(full_parts, axis=-1, dtype=np.float32), level, unit)

    def predict(self, history: np.ndarray, known: np.ndarray | None = None) -> np.ndarray:
        """Forecast `[batch, horizon, channels]` from `[batch, lookback, channels]`."""
        features, level, unit = self._examples(history, known)
        relative = self.booster.predict(features.reshape(-1, features.shape[-1]))
        return (relative.reshape(features.shape[:-1]) * unit + level).transpose(0, 2, 1)

    def _sample(self, windows: Windows, count: int) -> lightgbm.Dataset:
        """Draw about `count` of the windows' examples."""
        generator = np.random.default_rng(0)
        share = count / (len(windows) * self.horizon * len(self.std))
        batches = []
        for batch in windows.batches():
            inputs = batch.inputs()
            features, level, unit = self._examples(inputs["history"], inputs.get("known"))
            labels = (batch.future().transpose(0, 2, 1) - level) / unit
            # The weights undo the unit, so that the loss is the one that is scored.
            weights = np.broadcast_to(unit / self.std[:, None], labels.shape)
            if self.loss == "l2":
                weights = np.square(weights)
            is_drawn = generator.random(labels.shape) < share
            batches.append((features[is_drawn], labels[is_drawn], weights[is_drawn]))
        features, labels, weights = map(np.concatenate, zip(*batches, strict=True))
        return lightgbm.Dataset(features, labels, weight=weights)

    def fit(self, training: Windows, validation: Windows | None, examples: int) -> "Boosted":
        """Fit a booster. With no `validation` to stop it, it takes as many rounds as its last."""
        settings = {
            "objective": self.loss,
            "alpha": self.quantile,
            "num_leaves": self.leaves,
            "learning_rate": self.rate,
            "feature_fraction": 0.7,
            "min_data_in_leaf": 50,
            "verbose": -1,
            "seed": 0,
        }
        sample = self._sample(training, examples)
        if validation is None:
            booster = lightgbm.train(settings, sample, self.booster.current_iteration())
        else:
            booster = lightgbm.train(
                settings,
                sample,
                _MOST_ROUNDS,
                valid_sets=[self._sample(validation, min(examples, _EXAMPLES_TO_CHOOSE) // 2)],
                callbacks=[lightgbm.early_stopping(_PATIENCE, verbose=False)],
            )
        return replace(self, booster=booster)

    def errors(self, windows: Windows) -> np.ndarray:
        """Return the forecasts less the outcomes, `[windows, horizon, channels]`."""
        errors = [self.predict(**batch.inputs()) - batch.future() for batch in windows.batches()]
        return np.concatenate(errors)


def tuned(training: Windows, validation: Windows, std: np.ndarray, power: int) -> Boosted:
    """Choose the settings with the lowest validation MAE (`power` 1) or MSE (2), and fit them."""

    def score(model: Boosted) -> float:
        errors = model.errors(validation.drawn(_SCORED_WINDOWS))
        return float(np.mean(np.abs(errors / std) ** power))

    # The absolute loss is steadier, and often wins on the MSE too.
    losses = ("l1", "l2") if power == 2 else ("l1",)
    tried = []
    for units, leaves, loss in product(_UNITS, _LEAVES, losses):
        model = Boosted(training.horizon, std, units, leaves, loss)
        tried.append(model.fit(training, validation, _EXAMPLES_TO_CHOOSE))
    best = min(tried, key=score)
    return min(best, best.fit(training, validation, _EXAMPLES_TO_FIT), key=score)


def tuned_quantiles(
    training: Windows,
    validation: Windows,
    everything: Windows,
    season: int,
    quantiles: Sequence[float],
) -> list[Boosted]:
    """Choose the settings with the lowest validation MAE, and fit each quantile to all rows."""
    std = np.ones(training.values.shape[1])
    examples = _EXAMPLES_TO_CHOOSE // 2
    training = training.drawn(_TRAINING_WINDOWS)
    stopping = validation.drawn(_STOPPING_WINDOWS)
    scored = validation.drawn(_SCORED_WINDOWS)

    tried = []
    for units, leaves in product(_UNITS, _LEAVES[:2]):
        model = Boosted(training.horizon, std, units, leaves, "quantile", season, rate=0.1)
        tried.append(model.fit(training, stopping, examples))
    best = min(tried, key=lambda model: np.abs(model.errors(scored)).mean())

    boosters = []
    for quantile in quantiles:
        # Four fifths of the rows find the number of rounds, and then all five are learned.
        stopped = replace(best, quantile=quantile).fit(training, stopping, 4 * examples)
        boosters.append(stopped.fit(everything.drawn(_TRAINING_WINDOWS), None, 5 * examples))
    return boosters
