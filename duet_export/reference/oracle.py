"""The oracle: a checkpoint's reference model in float64, which every export is held to."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from duet_core.data.arrays import Booleans, Floats, Forecast, Tensors, chunks
from duet_core.model.devices import suited_threads
from duet_core.model.duet import NO_OVERRIDES, Output, Overrides
from duet_core.model.module import DuetModule
from duet_core.training.checkpoint import Checkpoint
from duet_export.graph.weights import largest_tensor, multiplications
from duet_export.reference.probes import Probes, raw_inputs
from duet_export.reference.shortlist import ShortlistMask

# The paper's mask projects the difference of every pair of channels. Up to this many multiply-adds
# for a window it runs as it is, and beyond them only the pairs that matter are computed so.
_MOST_WORK_FOR_ALL_PAIRS = 1e7

# Beyond this many multiply-adds, half a minute on one core, the rest of the model is not the
# literal one either.
_MOST_WORK_FOR_A_LITERAL_MODEL = 4e11

# The seasonal head's narrow layers take about this many times as long as a wide product of theirs.
_COST_OF_SEASONAL_WORK = 4

# Windows run in chunks whose largest tensor has about this many values, so that it stays in cache.
_VALUES_PER_CHUNK = 2**20

# The search for windows that reach an idle expert tries this many random ones.
_ROUTER_TRIALS = 2048
_ROUTER_TRIALS_SEED = 3
_NOISE_BETWEEN_CHANNELS = 0.3  # This is in scaled units.


@dataclass(frozen=True)
class Truth:
    """What the model computes and decides for one window."""

    inputs: Tensors  # This is a batch of one.
    forecast: Floats  # It is raw, `[arrays * horizon, channels]`, as `Forecast.stacked` gives it.
    expert_probabilities: Tensor  # [routed rows, experts]
    chosen: Tensor  # It is true for each row's top k experts.
    keep_probability: Tensor | None  # [channels, channels], if the model has a mask


class Oracle:
    """A checkpoint's model in float64. With `reference` it is as literal as time allows."""

    def __init__(self, checkpoint: Checkpoint, reference: bool = True) -> None:
        config = checkpoint.config
        self.config = config
        self.scaler = checkpoint.scaler
        self._checkpoint = checkpoint

        pairwise_work = (config.channels * config.bins) ** 2 if config.body else 0
        is_literal = reference and pairwise_work <= _MOST_WORK_FOR_A_LITERAL_MODEL
        self._model = checkpoint.module(is_literal).double()
        self._raw_model = checkpoint.raw_module(self._model)
        self._values_per_pair = config.bins if is_literal else 1
        if reference and pairwise_work > _MOST_WORK_FOR_ALL_PAIRS:
            self._model.set_submodule("mask", ShortlistMask(self._model.mask, config.threshold))
            self._values_per_pair = 1

        # This estimate of one window's multiply-adds sets how many windows a gate takes.
        self.work = config.channels * config.parameters
        if is_literal:
            self.work += pairwise_work
        if config.is_seasonal:
            self.work += _COST_OF_SEASONAL_WORK * multiplications(config)

    @torch.inference_mode()
    def _run(self, model: DuetModule, inputs: Tensors, given: Overrides) -> tuple[Floats, Output]:
        with suited_threads(self.config):
            raw, output = model.run(*model.tensors(inputs), given=given)
        arrays = {name: tensor.numpy() for name, tensor in raw.items()}
        return Forecast.from_tensors(arrays, self.config.quantiles).stacked(), output

    def forecasts(self, inputs: Tensors) -> tuple[Floats, Booleans]:
        """Return the raw, stacked forecasts of a batch, and which experts it reached."""
        size = max(_VALUES_PER_CHUNK // largest_tensor(self.config, self._values_per_pair), 1)
        forecasts = []
        reached = np.zeros(self.config.experts, bool)
        for chunk in chunks(inputs, size):
            forecast, output = self._run(self._raw_model, chunk, NO_OVERRIDES)
            forecasts.append(forecast)
            reached |= output.routing.chosen.any(0).numpy()
        return np.concatenate(forecasts), reached

    def truth(self, window: Tensors) -> Truth:
        """Return the forecast of one window, with the decisions behind it."""
        forecast, output = self._run(self._raw_model, window, NO_OVERRIDES)
        keep = output.keep_probability
        return Truth(
            inputs=window,
            forecast=forecast[0],
            expert_probabilities=output.routing.shares,
            chosen=output.routing.chosen,
            keep_probability=None if keep is None else keep[0],
        )

    def mask_of(self, truth: Truth) -> Tensor | None:
        """Return the channel mask that the model decides on for a window, if it has one."""
        if truth.keep_probability is None:
            return None
        return truth.keep_probability > self.config.threshold

    def forecast_deciding(self, window: Tensors, chosen: Tensor, mask: Tensor | None) -> Floats:
        """Return one window's raw forecast under these decisions, in place of the model's."""
        given = Overrides(chosen=chosen, mask=None if mask is None else mask[None].double())
        forecast: Floats = self._run(self._raw_model, window, given)[0][0]
        return forecast

    def forecast_in_float32(self, truth: Truth) -> Floats:
        """Return what eager float32 forecasts for a window, which shows what rounding costs there.

        It is given the float64 decisions, so that a flipped one does not count as rounding.
        """
        mask = self.mask_of(truth)
        given = Overrides(chosen=truth.chosen, mask=None if mask is None else mask[None].float())
        forecast: Floats = self._run(self._float32_model, truth.inputs, given)[0][0]
        return forecast

    @cached_property
    def _float32_model(self) -> DuetModule:
        # Only the reference model also scales and centres its history in float32.
        return self._checkpoint.raw_module(self._checkpoint.module(reference=True))

    @torch.inference_mode()
    def probes_for(self, experts: list[int]) -> Probes:
        """Return a window for each of these experts, where a random search finds one."""
        config = self.config
        router = self._model.router
        generator = np.random.default_rng(_ROUTER_TRIALS_SEED)
        # Trained routers are most decisive along their own first layer.
        first_layer = router.score[0].get_parameter("weight").numpy()
        trials = generator.normal(size=(_ROUTER_TRIALS, len(first_layer))) @ first_layer
        spreads = np.sqrt(np.square(trials).mean(axis=1, keepdims=True))
        trials /= np.where(spreads > 0, spreads, 1)
        routing = router(torch.from_numpy(trials))
        found = [expert for expert in experts if routing.chosen[:, expert].any()]
        best_trials = trials[routing.gates.argmax(0).numpy()[found]]

        # The noise has no mean over the channels, so that a joint router still sees the trial.
        shape = (len(found), config.lookback, config.channels)
        noise = generator.normal(0, _NOISE_BETWEEN_CHANNELS, shape)
        history = best_trials[:, :, None] + noise - noise.mean(axis=2, keepdims=True)
        names = [f"a window for expert {expert}" for expert in found]
        return Probes(names, raw_inputs(config, self.scaler, history))
