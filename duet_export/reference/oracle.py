"""The literal eager model in float64: what every export is held to."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from duet_core.data.arrays import Booleans, Floats
from duet_core.data.forecast import Forecast
from duet_core.data.tensors import Tensors, chunks
from duet_core.model.duet import Output, Overrides
from duet_core.training.checkpoint import Checkpoint
from duet_export.reference.probes import Probes, raw_inputs
from duet_export.reference.shortlist import ShortlistMask

_LITERAL_WORK = 4e11  # multiply-adds a window: about half a minute on one core
_SHORTLIST_WORK = 1e7
_CHUNK_VALUES = 2**20
_TRIALS = 2048


@dataclass(frozen=True)
class Truth:
    """What the model computes and decides for one window."""

    inputs: Tensors  # a batch of one
    forecast: Floats  # raw, and stacked with any quantiles
    shares: Tensor
    chosen: Tensor
    keep_probability: Tensor | None


class Oracle:
    """A checkpoint's literal model in float64."""

    def __init__(self, checkpoint: Checkpoint, literal: bool = True) -> None:
        config = checkpoint.config
        self.config, self.scaler = config, checkpoint.scaler
        pairwise_work = (config.channels * config.bins) ** 2
        self.literal = literal and pairwise_work <= _LITERAL_WORK
        # What sets the number of windows that a gate takes.
        self.work = config.channels * config.parameters + pairwise_work * self.literal
        self._model = checkpoint.module(self.literal).double()
        self._raw = checkpoint.raw_module(self._model)
        self._pair_values = config.bins if self.literal else 1
        if literal and checkpoint.distance_floor and pairwise_work > _SHORTLIST_WORK:
            self._model.set_submodule("mask", ShortlistMask(self._model.mask, config.threshold))
            self.literal, self._pair_values = True, 1

    @torch.inference_mode()
    def _run(self, inputs: Tensors, given: Overrides) -> tuple[Floats, Output]:
        raw, output = self._raw.run(**self._raw.tensors(inputs), given=given)
        arrays = {name: one.numpy() for name, one in raw.items()}
        return Forecast.from_tensors(arrays, self.config.quantiles).stacked(), output

    def forecasts(self, inputs: Tensors) -> tuple[Floats, Booleans]:
        """The raw, stacked forecasts of a batch, and which experts it reached."""
        config = self.config
        widest = max(
            config.channels * self._pair_values,
            config.lookback,
            config.experts * config.width,
            config.ff_width,
        )
        if config.known_levels:
            widest = max(widest, (config.lookback + config.horizon) * config.known_width)
        parts, reached = [], np.zeros(config.experts, bool)
        for chunk in chunks(inputs, max(_CHUNK_VALUES // (config.channels * widest), 1)):
            forecast, output = self._run(chunk, Overrides())
            parts.append(forecast)
            reached |= output.routing.chosen.any(0).numpy()
        return np.concatenate(parts), reached

    def truth(self, window: Tensors) -> Truth:
        """Return the forecast of one window, with the decisions behind it."""
        forecast, output = self._run(window, Overrides())
        keep = None if output.keep_probability is None else output.keep_probability[0]
        return Truth(window, forecast[0], output.routing.shares, output.routing.chosen, keep)

    def forecast_deciding(self, window: Tensors, chosen: Tensor, mask: Tensor | None) -> Floats:
        """One window's raw forecast under these decisions, in place of the model's own."""
        given = Overrides(chosen=chosen, mask=None if mask is None else mask[None].double())
        forecast: Floats = self._run(window, given)[0][0]
        return forecast

    @torch.inference_mode()
    def probes_for(self, experts: list[int]) -> Probes:
        """A window for each of these experts, where a random search finds one."""
        config, router = self.config, self._model.router
        generator = np.random.default_rng(3)
        # Trained routers are most decisive along their own first layer.
        first_layer = router.score[0].get_parameter("weight").numpy()
        trials = generator.normal(size=(_TRIALS, len(first_layer))) @ first_layer
        trials /= np.sqrt(np.square(trials).mean(1, keepdims=True)) + 1e-30
        routing = router(torch.from_numpy(trials))
        found = [expert for expert in experts if routing.chosen[:, expert].any()]
        rows = trials[routing.gates.argmax(0).numpy()[found]]
        # The noise has no mean over the channels, so that a joint router still sees the row.
        noise = generator.normal(0, 0.3, (len(found), config.lookback, config.channels))
        history = rows[:, :, None] + noise - noise.mean(2, keepdims=True)
        names = [f"a window for expert {expert}" for expert in found]
        return Probes(names, raw_inputs(config, self.scaler, history))
