"""The optimiser's side of training: steps, schedule, the average of weights, and their state."""

import copy
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from duet_core.config import TrainConfig
from duet_core.data.windows import Windows
from duet_core.errors import DataError
from duet_core.model.duet import Duet

TASK_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "huber": partial(functional.huber_loss, delta=0.5),
    "mae": functional.l1_loss,
    "mse": functional.mse_loss,
}


def scheduled_rate(config: TrainConfig, finished_epochs: int) -> float:
    if config.schedule == "type1":
        return config.learning_rate * 0.5 ** max(finished_epochs - 1, 0)
    if config.schedule == "type3":
        return config.learning_rate * 0.9 ** max(finished_epochs - 3, 0)
    return config.learning_rate


def on_cpu(state: Any) -> Any:
    """A copy of nested tensors that later steps cannot change."""
    if isinstance(state, Tensor):
        return state.detach().to("cpu", copy=True)
    if isinstance(state, dict):
        return {key: on_cpu(value) for key, value in state.items()}
    return copy.deepcopy(state)


class Trainer:
    """Trains `model` on scaled windows. `averaged` is the model to validate and keep."""

    def __init__(self, model: Duet, config: TrainConfig, windows: Windows) -> None:
        self.model, self.config, self.windows = model.train(), config, windows
        self.device = model.head.weight.device
        self.averaged = copy.deepcopy(model) if config.average_epochs else model
        self.optimizer = torch.optim.Adam(model.parameters(), config.learning_rate, fused=True)
        self.steps_per_epoch = math.ceil(len(windows) / config.batch_size)

    def state(self) -> dict[str, Any]:
        return {
            "model": on_cpu(self.model.state_dict()),
            "averaged": on_cpu(self.averaged.state_dict()),
            "optimizer": on_cpu(self.optimizer.state_dict()),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.averaged.load_state_dict(state["averaged"])
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def _tensors(self, batch: Windows) -> tuple[Tensor, Tensor]:
        history, future = torch.from_numpy(batch.history()), torch.from_numpy(batch.outcomes())
        return history.to(self.device), future.to(self.device)

    def _task_loss(self, forecast: Tensor, future: Tensor) -> Tensor:
        """The mean over the outcomes that are known; NaN marks the others."""
        loss = TASK_LOSSES[self.config.loss]
        if self.windows.observed is None:
            return loss(forecast, future)
        known = ~future.isnan()
        masked = loss(forecast * known, future.nan_to_num(0, torch.inf, -torch.inf))
        return masked * known.numel() / known.sum().clamp(min=1)

    def step(self, history: Tensor, future: Tensor) -> float:
        """One update. Returns the task loss."""
        config = self.config
        with torch.autocast(self.device.type, torch.bfloat16, enabled=config.mixed_precision):
            output = self.model(history)
        task = self._task_loss(output.forecast.float(), future)
        loss = task + config.balance_weight * output.routing.balance_loss
        self.optimizer.zero_grad()
        loss.backward()
        if config.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), config.clip_norm, foreach=True)
        self.optimizer.step()
        return float(task.detach()) if loss.isfinite() else math.nan

    def epoch(self, finished: int, track: Callable[[range], Iterable[int]] = iter) -> float:
        """Run the epoch after `finished` ones. Returns its mean task loss."""
        config = self.config
        # Seeded by epoch, so that a resumed run draws what an unbroken one would.
        generator = np.random.default_rng([config.seed, finished])
        torch.manual_seed(int(generator.integers(2**63)))
        order = generator.permutation(len(self.windows))
        self.model.train()
        total = 0.0
        for index in track(range(self.steps_per_epoch)):
            step = finished * self.steps_per_epoch + index + 1
            warmth = min(step / max(config.warmup_epochs * self.steps_per_epoch, 1), 1)
            self.optimizer.param_groups[0]["lr"] = warmth * scheduled_rate(config, finished)
            batch = self.windows[order[index * config.batch_size :][: config.batch_size]]
            loss = self.step(*self._tensors(batch))
            self._check(loss, f"at step {index + 1} of epoch {finished + 1}", batch)
            total += loss * len(batch)
            if config.average_epochs:
                self._average(step)
        return total / len(order)

    @torch.no_grad()
    def _average(self, step: int) -> None:
        # Early on the memory is short, so that the initial weights fade quickly.
        memory = max(min(self.config.average_epochs * self.steps_per_epoch, step / 4), 1)
        pair: list[list[Tensor]] = [list(m.parameters()) for m in (self.averaged, self.model)]
        torch._foreach_lerp_(pair[0], pair[1], 1 / memory)

    @torch.inference_mode()
    def validate(self, windows: Windows, channels: list[int]) -> float:
        self.averaged.eval()
        total = 0.0
        for batch in windows.batches():
            history, future = self._tensors(batch)
            forecast = self.averaged(history).forecast
            loss = self._task_loss(forecast[..., channels], future[..., channels])
            self._check(float(loss), "on the validation rows", batch)
            total += float(loss) * len(batch)
        return total / len(windows)

    def _check(self, loss: float, where: str, batch: Windows) -> None:
        if math.isfinite(loss):
            return
        largest = max(np.abs(batch.history()).max(), np.abs(batch.future()).max())
        if largest > 1e6:
            cause = f"a value of {largest:.3g} in scaled units. " + (
                "Look for a sentinel or a corrupt cell" if self.config.scale else "Turn on scale"
            )
        else:
            cause = f"the learning rate, {self.config.learning_rate:g}. Lower --learning-rate"
        raise DataError(f"the loss is not finite {where}. The likely cause is {cause}")
