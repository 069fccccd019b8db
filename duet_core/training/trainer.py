"""The optimiser's steps and epochs, for one model."""

import copy
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from duet_core.config import ModelConfig, TrainConfig
from duet_core.data.windows import Windows
from duet_core.errors import DataError
from duet_core.messages import option
from duet_core.model.duet import Duet, Output
from duet_core.training.batches import Batch, Batches, SoftTargetBatches
from duet_core.training.checkpoint import StateDict, TrainerState
from duet_core.training.objective import Objective
from duet_core.training.progress import Progress
from duet_core.training.randomness import seeded

# A pretrained model may be at its best within one pass over a table, so its epochs are this short.
_STEPS_IN_A_SEASONAL_EPOCH = 50

# Pretrained weights move at this share of the rate of the weights that start from nothing.
_PRETRAINED_RATE_SHARE = 0.02

# Reading a loss waits for the device, so a long epoch looks for a NaN only this often.
_STEPS_BETWEEN_CHECKS = 256

# The cosine schedule rises over this share of its run, and then falls.
_RISING_SHARE = 0.15
# The first steps are slow, so its clock starts this share of the time late, and then catches up.
_CLOCK_LAG = 0.1

# The weights' mean covers this share of the steps so far at most, so that the first weights fade.
_MOST_OF_STEPS_AVERAGED = 0.25

# No honest value lies this many standard deviations from its channel's mean.
_ABSURD_SCALED_VALUE = 1e6


def scheduled_rate(config: TrainConfig, finished_epochs: int) -> float:
    """Return the learning rate after so many epochs, apart from any warm-up."""
    # These two are the authors' schedules, under their names.
    if config.schedule == "type1":
        return config.learning_rate * 0.5 ** max(finished_epochs - 1, 0)
    if config.schedule == "type3":
        return config.learning_rate * 0.9 ** max(finished_epochs - 3, 0)
    return config.learning_rate


def not_finite(where: str, windows: Windows, config: TrainConfig, model: ModelConfig) -> DataError:
    """Return the error for a loss that is not finite on these windows, in the model's units."""
    largest = np.nanmax(np.abs(windows.values[windows.rows_used()]))
    # No value is too large for a model that reads each window in its own units.
    if model.reads_raw_windows or largest <= _ABSURD_SCALED_VALUE:
        cause = f"the learning rate, {config.learning_rate:g}. Lower {option('learning_rate')}"
    elif config.scale:
        cause = f"a value of {largest:.3g} in scaled units. Look for a sentinel or a corrupt cell"
    else:
        cause = f"a value of {largest:.3g}. Pass {option('scale', True)}"
    return DataError(f"the loss is not finite {where}. The likely cause is {cause}")


def _copied_to_cpu(state: Any) -> Any:
    """Return a copy of nested tensors that later steps cannot change."""
    return tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), state)


class Trainer:
    """Trains `model` on outcomes, on soft targets or on both. `averaged` is the model to keep."""

    def __init__(
        self,
        model: Duet,
        config: TrainConfig,
        batches: Batches,
        deadline: float = math.inf,
        soft_targets: SoftTargetBatches | None = None,
    ) -> None:
        """An epoch stops short at the `deadline`, which is a time on `time.monotonic`."""
        self.config = config
        self.batches = batches
        self.deadline = deadline
        self.device = next(model.parameters()).device
        self._soft_targets = soft_targets
        self._began = time.monotonic()

        # A student that only imitates learns the very function that it will be run as. It has no
        # dropout, noise or sampled mask, and no error would teach its step functions.
        self._only_imitates = isinstance(batches, SoftTargetBatches)
        for name, weight in model.named_parameters():
            is_step_function = name.startswith(("router.", "mask."))
            weight.requires_grad_(not (self._only_imitates and is_step_function))
        self.model = model.train(not self._only_imitates)
        self.averaged = copy.deepcopy(model) if config.average_epochs else model
        if model.known is not None:
            model.known.freeze(batches.windows.constant_known())
        has_filled_cells = batches.windows.observed is not None
        self._objective = Objective(model, config, self.device, has_filled_cells)

        self._weights: list[Tensor] = _trainable(model)
        self._averages: list[Tensor] = _trainable(self.averaged)
        pretrained = set(model.seasonal.parameters() if model.config.is_seasonal else ())
        self._anchors = [config.anchor if weight in pretrained else 0.0 for weight in self._weights]
        self._first_weights: list[Tensor] = []
        if config.anchor:
            self._first_weights = [weight.detach().clone() for weight in self._weights]
        self.optimizer = _optimizer(self._weights, pretrained, config)

        if model.config.is_seasonal:
            self.steps_per_epoch = _STEPS_IN_A_SEASONAL_EPOCH
        else:
            self.steps_per_epoch = math.ceil(len(batches.windows) / config.batch_size)

    def state(self) -> TrainerState:
        """Return a copy of all that a resumed run needs."""
        return TrainerState(
            model=_copied_to_cpu(self.model.state_dict()),
            averaged=_copied_to_cpu(self.averaged.state_dict()),
            optimizer=_copied_to_cpu(self.optimizer.state_dict()),
            first=_copied_to_cpu(self._first_weights),
        )

    def restore(self, state: TrainerState) -> None:
        """Go on from what `state` returned."""
        self.averaged.load_state_dict(state["averaged"])
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self._first_weights = [weight.to(self.device) for weight in state.get("first", ())]

    def weights(self) -> StateDict:
        """Return a copy of the weights to keep, on the CPU."""
        weights: StateDict = _copied_to_cpu(self.averaged.state_dict())
        return weights

    def epochs(self, finished: int, progress: Progress) -> Iterator[float]:
        """Run the epochs after `finished` ones, up to the deadline, and yield each one's loss."""
        for number in range(finished, self.config.epochs):
            yield self.epoch(number, progress)
            if self.is_out_of_time():
                return

    def epoch(self, finished: int, progress: Progress) -> float:
        """Run the epoch after `finished` ones, and return its mean loss."""
        config = self.config
        # Each epoch has its own seed, so that a resumed run draws what an unbroken one would.
        generator = np.random.default_rng([config.seed, finished])
        seed = int(generator.integers(2**63))
        order = self.batches.split(self._window_numbers(generator), config.batch_size)
        losses = torch.zeros(len(order), device=self.device)
        sizes = []
        self.model.train(not self._only_imitates)
        with seeded(seed, self.device):
            for index, numbers in enumerate(order):
                step = finished * self.steps_per_epoch + index + 1
                self._set_rate(finished, step)
                losses[index] = self.step(self.batches.gather(numbers))
                if config.average_epochs:
                    self._update_average(step)
                sizes.append(len(numbers))
                progress.reach(step)
                if len(sizes) % _STEPS_BETWEEN_CHECKS == 0:
                    self._check_finite(losses, finished)
                if self.is_out_of_time():
                    break
        self._check_finite(losses, finished)
        return float(np.average(losses[: len(sizes)].cpu().numpy(), weights=sizes))

    def _window_numbers(self, generator: np.random.Generator) -> np.ndarray:
        """Return an epoch's windows in their order. A short table's may come more than once."""
        available = len(self.batches.windows)
        if not self.model.config.is_seasonal:
            return generator.permutation(available)
        wanted = self.steps_per_epoch * self.config.batch_size
        if self.model.config.reads_raw_windows and wanted < available:
            return generator.choice(available, wanted, replace=False)  # It shuffles only so many.
        return np.resize(generator.permutation(available), wanted)

    def step(self, batch: Batch) -> Tensor:
        """Update the weights once, and return the batch's loss without waiting for the device."""
        config = self.config
        output = self._forward(batch)
        if self._only_imitates:
            task_loss = self._objective.distance(output, batch)
        else:
            task_loss = self._objective.error(output, batch)
        loss = task_loss
        if self._soft_targets is not None:
            taught = self._soft_targets.draw(config.batch_size)
            distance = self._objective.distance(self._forward(taught), taught)
            loss = torch.lerp(task_loss, distance, self._soft_targets.weight)
        if not self._only_imitates and output.routing.balance_loss is not None:
            loss = loss.add(output.routing.balance_loss, alpha=config.balance_weight)

        for weight in self._weights:
            weight.grad = None
        loss.backward()
        if config.clip_norm:
            torch.nn.utils.clip_grad_norm_(self._weights, config.clip_norm)
        self.optimizer.step()
        # The other parts of the loss are not reported, unless they have broken the weights.
        return torch.where(loss.isfinite(), task_loss, torch.nan).detach()

    def _forward(self, batch: Batch) -> Output:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.config.mixed_precision):
            output: Output = self.model(**batch.inputs)
        return output

    def is_out_of_time(self) -> bool:
        """Tell whether the deadline has passed."""
        return time.monotonic() >= self.deadline

    def _set_rate(self, finished_epochs: int, step: int) -> None:
        config = self.config
        if config.schedule == "cosine":
            rate = config.learning_rate * self._one_cycle(step)
        else:
            warmup_steps = max(config.warmup_epochs * self.steps_per_epoch, 1)
            rate = min(step / warmup_steps, 1) * scheduled_rate(config, finished_epochs)
        for group in self.optimizer.param_groups:
            group["lr"] = group.get("share", 1) * rate

    def _one_cycle(self, step: int) -> float:
        """Rise and then fall to zero by the last step, or by the deadline if that is sooner."""
        done_by_steps = step / (self.config.epochs * self.steps_per_epoch + 1)
        seconds_allowed = max(self.deadline - self._began, 1e-9)
        time_used = (time.monotonic() - self._began) / seconds_allowed
        done_by_time = (1 + _CLOCK_LAG) * time_used - _CLOCK_LAG
        done = min(max(done_by_steps, done_by_time), 1)
        if done < _RISING_SHARE:
            return done / _RISING_SHARE
        return (1 + math.cos(math.pi * (done - _RISING_SHARE) / (1 - _RISING_SHARE))) / 2

    @torch.no_grad()
    def _update_average(self, step: int) -> None:
        """Move the kept weights towards the trained ones, as pulled back by the anchor."""
        full_memory = self.config.average_epochs * self.steps_per_epoch
        memory = max(min(full_memory, _MOST_OF_STEPS_AVERAGED * step), 1)
        weights = self._weights
        if self._first_weights:
            weights = list(torch._foreach_lerp(weights, self._first_weights, self._anchors))
        torch._foreach_lerp_(self._averages, weights, 1 / memory)

    def _check_finite(self, losses: Tensor, finished_epochs: int) -> None:
        failed = (~losses.isfinite()).nonzero()
        if len(failed):
            where = f"at step {int(failed[0]) + 1} of epoch {finished_epochs + 1}"
            raise not_finite(where, self.batches.windows, self.config, self.model.config)


def _trainable(model: Duet) -> list[Tensor]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def _optimizer(
    weights: list[Tensor], pretrained: set[Any], config: TrainConfig
) -> torch.optim.Adam:
    """Return AdamW. A group's `share` is the part of the learning rate that it moves at."""
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in weights if weight not in pretrained]}
    ]
    if pretrained:
        slow = [weight for weight in weights if weight in pretrained]
        groups.append({"params": slow, "share": _PRETRAINED_RATE_SHARE})
    return torch.optim.Adam(
        groups,
        config.learning_rate,
        weight_decay=config.weight_decay,
        decoupled_weight_decay=True,
        fused=True,
    )
