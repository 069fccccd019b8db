"""A loaded model of any backend as a `Predictor`."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.data.forecast import Forecast
from duet_core.data.padding import is_padding, padded_widening
from duet_core.data.tensors import HISTORY, as_tensors
from duet_export.backends.runner import LoadedModel
from duet_export.runtime import arrays

_BLOCK_VALUES = 2**18  # held in float64 at a time


@dataclass(frozen=True)
class ModelPredictor:
    """Forecasts as `Forecaster` does. A point model's quantiles are its intervals' bounds."""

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
        real_rows: Integers | None = None,
        quantiles: Sequence[float] = (),
    ) -> Forecast:
        """Forecast `horizon` steps. Past the model's own it rolls forward, with no quantiles."""
        inputs, metadata = as_tensors(history, known), self.model.metadata
        config, reading = metadata.model, metadata.table.reading
        if not quantiles:
            return Forecast(arrays.predict(self.model, inputs, horizon))
        if config.quantiles:
            made = arrays.predict_learned(self.model, arrays.whole_horizon(metadata, inputs))
            made = made.apply(lambda one: one[:, :horizon])
        else:
            made = Forecast(arrays.predict(self.model, inputs, horizon))
        if real_rows is not None and observed is not None:  # padding is not a gap
            observed = observed | is_padding(config.lookback, real_rows)

        block = max(_BLOCK_VALUES // metadata.signature.values, 1)
        parts = []
        for start in range(0, max(len(history), 1), block):
            part = itemgetter(slice(start, start + block))
            past, seen = part(inputs[HISTORY]), None if observed is None else part(observed)
            found = metadata.quantiles_of(made.apply(part), past, quantiles, seen)
            if real_rows is not None:
                knows_padding = bool(config.quantiles and reading and reading.pad)
                factor = padded_widening(past, part(real_rows), knows_padding)
                found = metadata.clipped(found.widened(factor))
            parts.append(found.apply(lambda one: one.astype(np.float32, copy=False)))
        return Forecast.combine(parts, np.concatenate)
