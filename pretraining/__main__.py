"""Pretrain the seasonal head: python -m pretraining [OUTPUT] [--steps N] [--seed S] [--device D]"""

import time
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import huber_loss
from torch.utils._pytree import tree_map

from duet_core.config import GRID
from duet_core.data.bands import grid_offsets, normal_scores
from duet_core.model.constants import STEP_WIDTH
from duet_core.model.quantiles import running_mean
from duet_core.model.seasonal import SeasonalHead
from pretraining.examples import Examples, Mixture

_SHIPPED = Path(__file__).parents[1] / "duet_core/model/seasonal.npz"
_ROWS, _STEPS_A_ROW, _CELLS_FOR_TOTALS, _ROUND = 512, 6, 768, 200
_RATE = 0.0015
_BELOW_ZERO = 0.3


def untrained() -> SeasonalHead:
    """Return a head that forecasts the newest level plus the usual profile, with normal bands."""
    head = SeasonalHead(2 * (len(GRID) + 1))
    with torch.no_grad():
        for layer in (head.weigh, head.spread, head.carry, head.settle, *head.down):
            layer.weight.mul_(0.05)
        head.weigh.bias.zero_()[0] = 0.7
        head.steer.bias[:STEP_WIDTH] = 1
        gaps = np.diff(normal_scores(GRID))
        increments = np.append(np.insert(gaps, GRID.index(0.5), 0.2), 0.2)
        head.spread.bias.copy_(torch.tensor(np.log(np.tile(increments, 2))))
    return head


def loss_of(head: SeasonalHead, examples: Examples, totals: bool) -> Tensor:
    """Return the pinball loss of the steps and of any running means, plus a loss for the mean."""
    point, log_increments = head(examples.features)
    outcomes, offsets = examples.outcomes, point.new_tensor(grid_offsets(GRID))
    of_steps, of_totals = log_increments.clamp(max=9).exp().chunk(2, 1)
    quantiles = point[:, None] + offsets @ of_steps
    width = (quantiles[:, -2] - quantiles[:, 1]).detach() / 4 + 0.003
    # After a run of zeros a sale must not count as wild, or the head would expect none.
    width, naive_error = (
        one.maximum(0.7 * examples.sale_size) for one in (width, examples.naive_error)
    )
    # Between the loss that users score and a relative one, so that easy series count too.
    unit = (width.mean(1, keepdim=True) * (naive_error + 0.03)).sqrt()
    loss = _pinball(quantiles, outcomes, unit, examples)
    of_mean = huber_loss(point / width, outcomes / width, reduction="none", delta=20)
    loss = loss + 0.1 * (of_mean * width / unit).mean(1)
    if totals:
        means = running_mean(point.detach(), 1)[:, None] + offsets @ of_totals
        loss = loss + 2 * _pinball(means, running_mean(outcomes, 1), unit, examples)
    # One wild window must not steer a step. A rare sale must count in full, or means run low.
    wild = torch.where(examples.sale_size[:, 0] > 0, 64, 8)
    return (wild * (loss / wild).log1p()).mean()


def _pinball(quantiles: Tensor, outcomes: Tensor, unit: Tensor, examples: Examples) -> Tensor:
    # A quantile that is truly zero is learned as lying below it, and so clipped to exactly zero.
    is_zero = examples.rests_on_zero & (outcomes <= examples.zero + 1e-4)
    error = (outcomes - _BELOW_ZERO * unit * is_zero)[:, None] - quantiles
    levels = quantiles.new_tensor(GRID)[:, None]
    weights = (4 * levels * (1 - levels)) ** -0.3  # or the tails would hardly be learned
    losses = error * (levels - (error < 0).float()) * weights
    return 3 * losses.mean((1, 2)) / unit[:, 0]


@click.command()
@click.argument("output", type=click.Path(dir_okay=False), default=_SHIPPED)
@click.option("--steps", default=110_000)
@click.option("--seed", default=0)
@click.option("--device", default="cpu")
def main(output: str, steps: int, seed: int, device: str) -> None:
    torch.set_num_threads(1)  # on which the result does not depend on the number of cores
    torch.set_flush_denormal(True)
    torch.manual_seed(seed)
    mixture, head, began = Mixture(seed), untrained().to(device), time.monotonic()
    ends = ("weigh", "spread", "carry", "about")
    named = dict(head.named_parameters())
    hidden = [name for name, one in named.items() if one.ndim == 2 and not name.startswith(ends)]
    optimisers = (
        torch.optim.Muon(map(named.pop, hidden), weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(named.values(), betas=(0.9, 0.99), fused=True),
    )
    on_device = partial(tree_map, lambda one: one.to(device))
    losses: list[float] = []
    while len(losses) < steps:
        for batch in mixture.shuffled(_ROUND, _ROWS, _STEPS_A_ROW):
            loss = loss_of(head, on_device(batch), totals=False)
            losses.append(loss.item())
            if len(losses) % 3 == 0:
                whole = on_device(mixture.whole_horizons(_CELLS_FOR_TOTALS))
                loss += 0.1 * loss_of(head, whole, totals=True)
            head.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(head.parameters(), 1, error_if_nonfinite=True)
            share = min(len(losses) / 200, 1.003 - len(losses) / steps)
            for optimiser, rate in zip(optimisers, (_RATE, _RATE / 3), strict=True):
                optimiser.param_groups[0]["lr"] = rate * share
                optimiser.step()
        if len(losses) % 2000 == 0 or len(losses) >= steps:
            seconds = time.monotonic() - began
            click.echo(f"step {len(losses)}: loss {np.mean(losses[-2000:]):.4f}, {seconds:.0f} s")
            np.savez(output, **{name: one.cpu().numpy() for name, one in head.state_dict().items()})


if __name__ == "__main__":
    main()
