"""A loaded model of any backend as a `Predictor`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.data.forecast import Forecast
from duet_core.data.padding import is_padding, padded_widening
from duet_core.data.tensors import HISTORY, Tensors, batch_size, named, select
from duet_export.backends.runner import LoadedModel
from duet_export.runtime import arrays

_BLOCK_VALUES = 2**17  # held in float64 at a time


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
        inputs = named(history, known)
        if not quantiles:
            return Forecast(arrays.predict(self.model, inputs, horizon))
        parts = self.in_blocks(inputs, horizon, quantiles, observed, real_rows)
        return Forecast.combine(
            [part for _, part in parts], partial(np.concatenate, dtype=np.float32)
        )

    def in_blocks(
        self,
        inputs: Tensors,
        horizon: int,
        quantiles: Sequence[float],
        observed: Booleans | None = None,
        real_rows: Integers | None = None,
    ) -> Iterator[tuple[slice, Forecast]]:
        """Yield the forecast with these quantiles a few windows at a time, and always once."""
        metadata, reading = self.model.metadata, self.model.metadata.table.reading
        knows_padding = bool(metadata.model.quantiles and reading and reading.pad)
        if real_rows is not None and observed is not None:  # padding is not a gap
            observed = observed | is_padding(self.lookback, real_rows)
        block = max(_BLOCK_VALUES // metadata.signature.values, 1)
        for start in range(0, max(batch_size(inputs), 1), block):
            span = slice(start, start + block)
            own = arrays.whole_horizon(metadata, select(inputs, span))
            made = arrays.predict_learned(self.model, own, start)
            made = made.apply(lambda one: one[:, :horizon])
            past = own[HISTORY].astype(np.float32)
            seen = None if observed is None else observed[span]
            made = metadata.quantiles_of(made, past, quantiles, seen)
            if real_rows is not None:
                factor = padded_widening(past, real_rows[span], knows_padding)
                made = metadata.clipped(made.widened(factor))
            yield span, made
