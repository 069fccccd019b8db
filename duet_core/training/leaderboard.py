"""The models that a run has trained, and how they validate."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypedDict, cast

import torch

from duet_core.data.arrays import Floats
from duet_core.data.forecast import Forecast
from duet_core.data.windows import Windows
from duet_core.scoring.predictor import Predictor, forecast_windows
from duet_core.scoring.scorer import Scorer
from duet_core.training.batches import SoftTargets
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.fitting import luck


class ModelRow(TypedDict):
    """One model's line in the report. Its scores are on the validation part, in scaled units."""

    name: str
    mse: float | None  # None if it failed
    mae: float | None
    pinball: float | None  # None without quantiles
    lookback: int | None
    epochs: int | None
    seconds: float | None
    weight: float  # its share of the blend
    latency_ms: float | None  # of one window in PyTorch; measured only beside a teacher


def model_row(name: str, **figures: Any) -> ModelRow:
    """Return a line of the report, with None for each figure that is not given."""
    return cast(
        ModelRow, dict.fromkeys(ModelRow.__annotations__) | {"name": name, "weight": 0.0} | figures
    )


@dataclass(frozen=True)
class Judge:
    """Scores forecasts of validation windows by the loss that training uses."""

    scorer: Scorer
    device: torch.device
    metric: str
    sizes: Floats | None  # in a panel, under which each entity's errors count alike

    @classmethod
    def of(cls, model: Checkpoint, windows: Windows, device: torch.device) -> "Judge":
        loss, channels = model.training.loss, model.schema.target_channels
        scorer = Scorer.for_validation(windows, model.scaler.std, channels, loss)
        sizes = windows.entity_sizes() if model.training.window_loss else None
        return cls(scorer, device, loss, sizes)

    @property
    def slack(self) -> float:
        """The share by which a loss may be worse, and still be taken as a tie."""
        return max(luck(self.scorer.windows), 0.02)

    def loss(self, forecast: Predictor | Forecast) -> float:
        scorer = replace(self.scorer, metrics=[self.metric], sizes=self.sizes)
        return scorer.errors(forecast).objective(self.metric)

    def row(self, name: str, forecast: Predictor | Forecast, **more: Any) -> ModelRow:
        """Return the validation scores as a line of the report."""
        if not len(self.scorer.windows):
            return model_row(name, **more)
        errors = self.scorer.errors(forecast)
        mse, mae = errors.loss("mse"), errors.loss("mae")
        return model_row(name, mse=mse, mae=mae, pinball=errors.mean_pinball(), **more)


@dataclass(frozen=True, eq=False)
class Trial:
    """A trained model. It is validated only when something asks."""

    name: str
    checkpoint: Checkpoint
    judge: Judge
    seconds: float = 0.0
    number: int = -1  # in the plan
    soft_targets: SoftTargets | None = None  # that it learned from, and that its refit will

    @cached_property
    def forecast(self) -> Forecast:
        """Its forecast of the judge's windows, before any calibration."""
        predictor = replace(self.checkpoint, calibration=None).predictor(self.judge.device)
        return forecast_windows(predictor, self.judge.scorer.windows)

    @cached_property
    def loss(self) -> float:
        return self.judge.loss(self.forecast)

    def row(self, weight: float = 0.0) -> ModelRow:
        model, seconds = self.checkpoint, round(self.seconds, 1)
        figures = {"lookback": model.config.lookback, "epochs": len(model.epochs) or None}
        made = self.forecast if len(self.judge.scorer.windows) else model.predictor()
        return self.judge.row(self.name, made, seconds=seconds, weight=weight, **figures)
