"""A loaded model of any backend as a `Predictor`."""

from collections.abc import Sequence
from dataclasses import dataclass

from duet_core.data.arrays import Booleans, Floats
from duet_core.data.forecast import Forecast, interval_level, interval_quantiles
from duet_core.data.tensors import HISTORY, as_tensors
from duet_export.backends.runner import LoadedModel
from duet_export.runtime import arrays, bounds


@dataclass(frozen=True)
class ModelPredictor:
    """Forecasts as `Forecaster` does. Its quantiles are the bounds of the model's intervals."""

    model: LoadedModel

    @property
    def lookback(self) -> int:
        """The number of rows of history that the model reads."""
        return self.model.metadata.model.lookback

    def forecast(
        self,
        history: Floats,
        horizon: int,
        *,
        known: Floats | None = None,
        observed: Booleans | None = None,
        quantiles: Sequence[float] = (),
    ) -> Forecast:
        """Forecast `horizon` steps, rolling forward past the model's own."""
        inputs, metadata = as_tensors(history, known), self.model.metadata
        point = arrays.predict(self.model, inputs, horizon)
        found: dict[float, Floats] = {}
        for level in set(map(interval_level, quantiles)):
            sides = bounds.around(metadata, point.copy(), inputs[HISTORY], level, observed)
            found.update(zip(interval_quantiles([level]), sides, strict=True))
        return Forecast(point, found)
