"""Pretrain the seasonal head on simulated series: python -m pretraining [OUTPUT] --device cuda"""

import time
from pathlib import Path

import click
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

from duet_core.model.seasonal import SeasonalHead
from pretraining.examples import examples_of
from pretraining.learner import Learner, Store, untrained
from pretraining.tables import Tables

_SHIPPED = Path(__file__).parents[1] / "duet_core/model/head.npz"
# A table is cut from so many simulated cells for each of its windows.
_CELLS_PER_WINDOW = 130
# The store keeps so many steps of each window, and a batch takes so many of those.
_STEPS_KEPT = 24
_STEPS_IN_A_BATCH = 8
# It holds the windows of so many tables. Learning starts once a tenth of them are in.
_TABLES_STORED = 400
# The rate rises over this share of the run, and then falls in a line to zero.
_WARM_UP = 0.01
_REPORTS = 20


def _share_of_rate(progress: float) -> float:
    return min(progress / _WARM_UP, 1 - progress)


def _save(head: SeasonalHead, output: Path) -> None:
    np.savez(output, **{name: weight.cpu().numpy() for name, weight in head.state_dict().items()})


@click.command()
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path), default=_SHIPPED)
@click.option("--tables", default=12_000, help="How many tables to simulate.")
@click.option("--steps-per-table", default=12)
@click.option("--windows", default=4096, help="The windows in a table, and in a batch.")
@click.option("--start", type=click.Path(exists=True), help="Weights to start from.")
@click.option("--rate", default=0.002, help="The highest learning rate.")
@click.option("--seed", default=0)
@click.option("--device", default="cpu")
@click.option("--workers", default=0, help="Processes that simulate. They change no result.")
def main(
    output: Path,
    tables: int,
    steps_per_table: int,
    windows: int,
    start: str | None,
    rate: float,
    seed: int,
    device: str,
    workers: int,
) -> None:
    """Write the weights to OUTPUT, and again after each twentieth of the run."""
    # With more threads, the result would depend on the number of cores.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(seed)
    head = untrained()
    if start is not None:
        head.load_state_dict({name: torch.tensor(array) for name, array in np.load(start).items()})
    supply = Tables(seed, windows, _CELLS_PER_WINDOW * windows)
    loader = iter(
        DataLoader(
            supply,
            batch_size=None,
            sampler=range(tables),
            num_workers=workers,
            collate_fn=lambda table: table,
            prefetch_factor=6 if workers else None,
        )
    )
    head.to(device)

    first_learned = min(_TABLES_STORED, tables) // 10
    store = None
    learner = None
    steps_since_report = 0
    began = time.monotonic()
    for number, table in enumerate(loader):
        table = tree_map_only(Tensor, lambda tensor: tensor.to(device), table)
        examples = examples_of(table, head, windows, _STEPS_KEPT)
        store = store or Store(examples, min(_TABLES_STORED, tables) * windows)
        store.add(examples)
        if number < first_learned:
            continue

        learner = learner or Learner(head, store, windows, _STEPS_IN_A_BATCH)
        progress = (number + 1 - first_learned) / (tables + 1 - first_learned)
        for _ in range(steps_per_table):
            learner.step(rate * _share_of_rate(progress))
        steps_since_report += steps_per_table

        if (number + 1) % max(tables // _REPORTS, 1) == 0 or number + 1 == tables:
            score = learner.score_sum.item() / steps_since_report
            if not np.isfinite(score):
                raise click.ClickException(f"the loss is not finite by table {number + 1}")
            click.echo(f"table {number + 1}: score {score:.4f}, {time.monotonic() - began:.0f} s")
            _save(head, output)
            learner.score_sum.zero_()
            steps_since_report = 0


if __name__ == "__main__":
    main()
