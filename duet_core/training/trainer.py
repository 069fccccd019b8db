"""Training one model: the optimiser's steps, and the job that keeps the best of its epochs."""

import copy
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace as replace_fields
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

from duet_core.config import TrainConfig
from duet_core.data.arrays import FORECAST, HISTORY, QUANTILES, Forecast, Tensors
from duet_core.data.windows import Windows
from duet_core.errors import DataError
from duet_core.files import PathLike
from duet_core.logs import log
from duet_core.messages import NAMES_FLAGS
from duet_core.model.devices import suited_threads, without_tf32
from duet_core.model.duet import Duet, Output
from duet_core.model.quantiles import running_mean
from duet_core.scoring.predictor import TensorPredictor
from duet_core.scoring.scorer import HUBER_DELTA, Scorer
from duet_core.training.batches import Batches, SoftTargetBatches, SoftTargets, scaled
from duet_core.training.checkpoint import Checkpoint, Epoch

_STEPS_BETWEEN_CHECKS = 256  # reading a loss waits for the device

SEASONAL_EPOCH = 50  # steps, since a pretrained model may be at its best within one pass
MANY_WINDOWS = 2048
_PRETRAINED_RATE = 0.05  # as a share of the rate of the weights that start afresh
_SIZE_SHARE = 0.2  # of an entity's spread, which is added to a window's to give its unit
_WARMING = 0.15  # of the cosine schedule's one cycle
_BELOW_ZERO = 0.3  # in the loss's units

LossFunction = Callable[[Tensor, Tensor], Tensor]

TASK_LOSSES: dict[str, LossFunction] = {
    "huber": partial(functional.huber_loss, delta=HUBER_DELTA),
    "mae": functional.l1_loss,
    "mse": functional.mse_loss,
}
_MOST_VALIDATED = 2**18  # values, where epochs are short or time is


def pinball_loss(quantiles: Tensor, outcomes: Tensor, quantile_levels: Tensor) -> Tensor:
    """Return the mean loss whose minimum lies at the quantiles with these probabilities."""
    error = outcomes - quantiles
    return (error * (quantile_levels - (error < 0).to(error.dtype))).mean()


def scheduled_rate(config: TrainConfig, finished_epochs: int) -> float:
    """Return the learning rate after so many epochs, apart from any warm-up."""
    if config.schedule == "type1":
        return config.learning_rate * 0.5 ** max(finished_epochs - 1, 0)
    if config.schedule == "type3":
        return config.learning_rate * 0.9 ** max(finished_epochs - 3, 0)
    return config.learning_rate


def on_cpu(state: Any) -> Any:
    """A copy of nested tensors that later steps cannot change."""
    return tree_map_only(Tensor, lambda one: one.detach().to("cpu", copy=True), state)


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
        """An epoch stops short at the `deadline`, which is on `time.monotonic`."""
        # Without outcomes, it learns the very function that it will be run as: it has no dropout,
        # noise or sampled mask, and no error would teach its step functions.
        self.stochastic = not isinstance(batches, SoftTargetBatches)
        for name, weight in model.named_parameters():
            weight.requires_grad_(self.stochastic or not name.startswith(("router.", "mask.")))
        self.model, self.config, self.batches = model.train(self.stochastic), config, batches
        self.deadline, self.soft_targets = deadline, soft_targets
        self.device = model.router.mix.device
        self.averaged = copy.deepcopy(model) if config.average_epochs else model
        if model.known is not None:
            model.known.freeze(batches.windows.constant_known())
        self._weights: Any = [one for one in model.parameters() if one.requires_grad]
        self._averages: Any = [one for one in self.averaged.parameters() if one.requires_grad]
        pretrained = set(model.seasonal.parameters() if model.config.is_seasonal else ())
        fresh = [one for one in self._weights if one not in pretrained]
        older = [one for one in self._weights if one in pretrained]
        self._first: Any = [one.detach().clone() for one in self._weights if config.anchor]
        self._anchors = [config.anchor * (one in pretrained) for one in self._weights]
        groups: Any = [{"params": fresh}, {"params": older, "share": _PRETRAINED_RATE}]
        self.optimizer = torch.optim.Adam(
            groups if older else groups[:1],
            config.learning_rate,
            weight_decay=config.weight_decay,
            decoupled_weight_decay=True,
            fused=True,
        )
        one_pass = math.ceil(len(batches.windows) / config.batch_size)
        self.steps_per_epoch = SEASONAL_EPOCH if model.config.is_seasonal else one_pass
        self.began = time.monotonic()
        self._clipped = torch.tensor(model.config.clipped, device=self.device)
        quantile_levels = model.config.quantiles * (1 + model.config.sums)
        self._quantile_levels = torch.tensor(quantile_levels, device=self.device).view(-1, 1, 1)

    def state(self) -> dict[str, Any]:
        """Return a copy of all that a resumed run needs."""
        return {
            "model": on_cpu(self.model.state_dict()),
            "averaged": on_cpu(self.averaged.state_dict()),
            "optimizer": on_cpu(self.optimizer.state_dict()),
            "first": on_cpu(self._first),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.averaged.load_state_dict(state["averaged"])
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self._first = [one.to(self.device) for one in state.get("first", ())]

    def step(self, inputs: dict[str, Tensor], outcomes: Tensor, sizes: Tensor) -> Tensor:
        """One update. Returns the task loss, or NaN, without waiting for the device."""
        config = self.config
        output, unit = self._run(inputs, sizes)
        loss = task = (self._loss if self.stochastic else self._imitation)(output, outcomes, unit)
        if self.soft_targets is not None:
            inputs, targets, sizes = self.soft_targets.draw(config.batch_size)
            own, unit = self._run(inputs, sizes)
            imitation = self._imitation(own, targets, unit)
            loss = torch.lerp(task, imitation, self.soft_targets.weight)
        if self.stochastic and (balance := output.routing.balance_loss) is not None:
            loss = loss.add(balance, alpha=config.balance_weight)
        for weight in self._weights:
            weight.grad = None
        loss.backward()
        if config.clip_norm:
            torch.nn.utils.clip_grad_norm_(self._weights, config.clip_norm, foreach=True)
        self.optimizer.step()
        return task.detach() + 0 * loss.detach()  # zero times infinity is NaN

    def _run(self, inputs: dict[str, Tensor], sizes: Tensor) -> tuple[Output, Tensor | None]:
        """Return the model's output, and any unit in which each window's errors count."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.config.mixed_precision):
            output = self.model(**inputs)
        if not self.config.window_loss:
            return output, None
        return output, inputs[HISTORY].std(1, correction=0, keepdim=True) + _SIZE_SHARE * sizes

    def _imitation(self, output: Output, targets: Tensor, unit: Tensor | None) -> Tensor:
        """Return how far the model is from a teacher's point, and from any quantiles it gives."""
        horizon = self.model.config.horizon
        point, quantiles = targets[:, :horizon], targets[:, horizon:]
        # In its own units a nearly flat window has huge errors, whose squares would drown the rest.
        distance = TASK_LOSSES["mse" if unit is None else "mae"]
        loss = self._mean(distance, output.forecast.float(), point, unit)
        if output.quantiles is None or not quantiles.numel():
            return loss
        own = output.quantiles.flatten(1, 2)[:, : quantiles.shape[1]]  # it may give no totals
        return loss + 2 * self._mean(distance, own.float(), quantiles, unit)

    def _loss(self, output: Output, outcomes: Tensor, unit: Tensor | None) -> Tensor:
        """Return the task loss, plus twice the pinball loss of any quantiles."""
        loss = self._mean(TASK_LOSSES[self.config.loss], output.forecast.float(), outcomes, unit)
        if output.quantiles is None:
            return loss
        config = self.model.config
        kinds = [outcomes, running_mean(outcomes, 1)] if config.sums else [outcomes]
        targets = torch.stack(kinds, 1).repeat_interleave(len(config.quantiles), 1)
        if any(config.clipped) and (units := self.model.units) is not None:
            # A quantile that is truly zero would hover around it, and be above it half the time.
            # Learned as lying below, it is clipped to exactly zero, and no other quantile moves.
            is_zero = (targets <= (units.zero + units.least / 10).mT) & self._clipped
            targets = targets - is_zero * _BELOW_ZERO * (1 if unit is None else unit[:, None])
        pinball = partial(pinball_loss, quantile_levels=self._quantile_levels)
        unit = None if unit is None else unit[:, None]
        return loss + 2 * len(kinds) * self._mean(pinball, output.quantiles.float(), targets, unit)

    def _mean(
        self, loss: LossFunction, forecast: Tensor, outcomes: Tensor, unit: Tensor | None
    ) -> Tensor:
        """Return the mean over the outcomes that are known; NaN marks the others."""
        if unit is not None:
            forecast, outcomes = forecast / unit, outcomes / unit
        if self.batches.windows.observed is None:
            return loss(forecast, outcomes)
        known = ~outcomes.isnan()
        masked = loss(forecast * known, outcomes.nan_to_num(0, torch.inf, -torch.inf))
        return masked * known.numel() / known.sum().clamp(min=1)

    def epochs(self, finished: int = 0, title: str | None = None) -> Iterator[float]:
        """Run the epochs after `finished` ones, up to the deadline, and yield each one's loss.

        This is the one epoch loop. With a `title`, each epoch shows a progress bar.
        """
        for number in range(finished, self.config.epochs):
            yield self.epoch(number, title)
            if self.out_of_time():
                return

    def weights(self) -> dict[str, Tensor]:
        """Return a copy of the weights to keep, on the CPU."""
        weights: dict[str, Tensor] = on_cpu(self.averaged.state_dict())
        return weights

    def epoch(self, finished: int, title: str | None = None) -> float:
        """Run the epoch after `finished` ones. Returns its mean task loss."""
        config = self.config
        # Seeded by epoch, so that a resumed run draws what an unbroken one would.
        generator = np.random.default_rng([config.seed, finished])
        seed = int(generator.integers(2**63))
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would reseed every GPU
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        numbers = generator.permutation(len(self.batches.windows))
        if self.model.config.is_seasonal:
            numbers = np.resize(numbers, self.steps_per_epoch * config.batch_size)
        order = self.batches.split(numbers, config.batch_size)
        self.model.train(self.stochastic)
        losses = torch.zeros(len(order), device=self.device)
        # A terminal always gets a bar. So does long work in Python, which prints no notes.
        is_long = time.monotonic() > self.began + 5 and not NAMES_FLAGS.get()
        name, hidden = f"{title} {finished + 1}", (False if is_long else None) if title else True
        for index in tqdm(range(len(order)), name, leave=False, disable=hidden):
            step = finished * self.steps_per_epoch + index + 1
            for group in self.optimizer.param_groups:
                group["lr"] = group.get("share", 1) * self.rate(finished, step)
            losses[index] = self.step(*self.batches.gather(order[index]))
            if config.average_epochs:
                self._average(step)
            if index % _STEPS_BETWEEN_CHECKS == _STEPS_BETWEEN_CHECKS - 1:
                self._check_steps(losses, finished)
            if self.out_of_time():
                losses, order = losses[: index + 1], order[: index + 1]
                break
        self._check_steps(losses, finished)
        return float(np.average(losses.cpu().numpy(), weights=[len(which) for which in order]))

    def rate(self, finished: int, step: int) -> float:
        """Return the learning rate of one step."""
        if self.config.schedule == "cosine":
            return self.config.learning_rate * self._one_cycle(step)
        warmth = min(step / max(self.config.warmup_epochs * self.steps_per_epoch, 1), 1)
        return warmth * scheduled_rate(self.config, finished)

    def _one_cycle(self, step: int) -> float:
        """Rise and then fall to zero by the last step, or by the deadline if that is sooner."""
        by_steps = step / (self.config.epochs * self.steps_per_epoch + 1)
        by_time = (time.monotonic() - self.began) / max(self.deadline - self.began, 1e-9)
        # The first steps are slow, so the clock counts only once it is clearly ahead.
        done = min(max(by_steps, 1.1 * by_time - 0.1), 1)
        if done < _WARMING:
            return done / _WARMING
        return (1 + math.cos(math.pi * (done - _WARMING) / (1 - _WARMING))) / 2

    def out_of_time(self) -> bool:
        return time.monotonic() >= self.deadline

    def _check_steps(self, losses: Tensor, finished: int) -> None:
        if len(failed := (~losses.isfinite()).nonzero()):
            where = f"at step {int(failed[0]) + 1} of epoch {finished + 1}"
            raise self._not_finite(where, self.batches.windows)

    @torch.no_grad()
    def _average(self, step: int) -> None:
        # Early on the memory is short, so that the initial weights fade quickly.
        memory = max(min(self.config.average_epochs * self.steps_per_epoch, step / 4), 1)
        weights = self._weights
        if self._first:  # half-way from pretraining has most of the gain, and less of the risk
            weights = torch._foreach_lerp(weights, self._first, self._anchors)
        torch._foreach_lerp_(self._averages, weights, 1 / memory)

    def validate(self, windows: Windows, channels: list[int]) -> float:
        """Return the averaged model's task loss on these channels of scaled windows."""
        config, loss = self.model.config, self.config.loss
        model = self.averaged.eval()

        @torch.inference_mode()
        def run(inputs: Tensors) -> Forecast:
            tensors = {name: torch.from_numpy(one).to(self.device) for name, one in inputs.items()}
            output = model(**tensors)
            outputs = {FORECAST: output.forecast, QUANTILES: output.quantiles}
            arrays = {name: one.cpu().numpy() for name, one in outputs.items() if one is not None}
            return Forecast.from_tensors(arrays, config.quantiles)

        sizes = windows.entity_sizes() if self.config.window_loss else None
        scorer = Scorer(
            windows, np.ones(config.channels, np.float32), channels, [loss], sizes=sizes
        )
        with np.errstate(all="ignore"):  # reported below, with its likely cause
            errors = scorer.errors(TensorPredictor(windows.lookback, run))
        if not errors.count:
            return 0.0
        if not math.isfinite(errors.objective(loss)):
            raise self._not_finite("on the validation rows", windows)
        return errors.objective(loss)

    def _not_finite(self, where: str, windows: Windows) -> DataError:
        largest = np.abs(windows.values[windows.rows_used()]).max()
        if largest > 1e6:
            cure = "Look for a sentinel or a corrupt cell" if self.config.scale else "Turn on scale"
            cause = f"a value of {largest:.3g} in scaled units. {cure}"
        else:
            cause = f"the learning rate, {self.config.learning_rate:g}. Lower --learning-rate"
        return DataError(f"the loss is not finite {where}. The likely cause is {cause}")


@contextmanager
def training_on(device: torch.device) -> Iterator[None]:
    """Turn TF32 off, and give the caller's random generators back afterwards."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []), without_tf32():
        yield


def luck(windows: Windows) -> float:
    """Return the share of a validation loss that may be luck. It is large with few horizons."""
    return float(np.clip(1.2 / windows.horizons**1.5, 0.005, 0.15))


@dataclass(frozen=True)
class Job:
    """A checkpoint to train on raw windows. Without `validation`, it runs all of its epochs."""

    checkpoint: Checkpoint
    training: Windows
    validation: Windows | None = None
    soft_targets: SoftTargets | None = None  # with a weight of 1, it learns from these alone
    output: PathLike | None = None  # to keep each better epoch in

    @property
    def settings(self) -> TrainConfig:
        """Those of training, with a batch no larger than the windows can fill."""
        own = self.checkpoint.training
        return replace_fields(own, batch_size=min(own.batch_size, len(self.training)))

    def _trainer(self, device: torch.device, deadline: float = math.inf) -> Trainer:
        model = self.checkpoint
        soft = SoftTargetBatches(self.soft_targets, model, device) if self.soft_targets else None
        module = model.module().to(device)
        if soft and soft.weight == 1:
            return Trainer(module, self.settings, soft, deadline)
        batches = Batches(scaled(self.training, model.scaler), device)
        return Trainer(module, self.settings, batches, deadline, soft)

    def run(
        self, device: torch.device, deadline: float = math.inf, progress: bool = False
    ) -> Checkpoint:
        """Train until the `deadline`, which is on `time.monotonic`, and return the kept epoch."""
        if not self.checkpoint.training.epochs:
            return self.checkpoint
        with training_on(device), suited_threads(self.checkpoint.config):
            trainer = self._trainer(device, deadline)
            if self.validation is not None:
                return self._best_epoch(trainer, self.validation, "epoch" if progress else None)
            for loss in trainer.epochs(title="epoch" if progress else None):
                log.debug("training loss %.4f", loss)
            return replace(self.checkpoint, weights=trainer.weights())

    def _best_epoch(self, trainer: Trainer, validation: Windows, title: str | None) -> Checkpoint:
        best, config = self.checkpoint, self.checkpoint.training
        if best.epochs:
            if best.resume is None:  # it stopped early, and only its refit is left
                return best
            trainer.restore(best.resume)
            log.info("resuming after epoch %d of %d", len(best.epochs), config.epochs)
        in_scale, targets = scaled(validation, best.scaler), best.schema.target_channels
        if best.config.is_seasonal or trainer.deadline < math.inf:
            in_scale = in_scale.affordable(_MOST_VALIDATED, 32)
        if best.config.is_seasonal and not best.epochs:
            best = replace(best, validation_loss=trainer.validate(in_scale, targets))
        margin = luck(validation)  # the pretrained weights give way only to a clear gain
        if len(self.training) >= MANY_WINDOWS:  # from which training nearly always gains
            margin = max(margin - 0.02, 0)
        for train_loss in trainer.epochs(len(best.epochs), title):
            epoch = Epoch(train_loss, loss := trainer.validate(in_scale, targets))
            best = replace(best, epochs=[*best.epochs, epoch])
            to_beat = math.inf if best.validation_loss is None else best.validation_loss
            if kept := loss <= to_beat * (1 if best.kept_epoch else 1 - margin):
                best = replace(best, weights=trainer.weights(), validation_loss=loss)
                best = replace(best, kept_epoch=len(best.epochs))
            if kept and self.output is not None:  # bands take time, so only a saved model has them
                best = best.calibrated(validation.drawn(len(in_scale)), trainer.device)
            losses = [one.validation_loss for one in best.epochs]
            done = len(losses) - 1 - losses.index(min(losses)) >= config.patience
            # An epoch that a deadline may cut short cannot be continued as if unbroken.
            resumable = not done and trainer.deadline == math.inf
            best = replace(best, resume=trainer.state() if resumable else None)
            if self.output is not None:
                best.save(self.output)
            log.log(
                logging.INFO if title or trainer.deadline == math.inf else logging.DEBUG,
                "epoch %d: training loss %.4f, validation loss %.4f%s",
                *(len(best.epochs), train_loss, epoch.validation_loss, " (kept)" if kept else ""),
            )
            if done:
                break
        return best
