"""What Chronos-2 teaches: the same run of `tune` with and without it, on the league's tasks.

python -m benchmarks.teacher FOLDER [--task NAME]... [--kind taught] [--minutes 4]
"""

import tempfile
from pathlib import Path

import click
import torch

from benchmarks import league_tasks, results
from benchmarks.league import exported, scored, train_ours
from benchmarks.league_tasks import NAMES
from duet_core import Checkpoint

TEACHER = "amazon/chronos-2"
KINDS = {"taught": TEACHER, "untaught": None}


def teachers_share(checkpoint: Path) -> float:
    origin = Checkpoint.load(checkpoint).origin
    return sum(one.weight for one in origin.teachers if one.name == TEACHER) if origin else 0.0


@click.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--task", "tasks", type=click.Choice(NAMES), multiple=True, default=("ili", "pjm", "ETTh1")
)
@click.option("--kind", "kinds", type=click.Choice(list(KINDS)), multiple=True, default=list(KINDS))
@click.option("--minutes", type=float, default=4)
def main(folder: Path, tasks: list[str], kinds: list[str], minutes: float) -> None:
    for name in tasks:
        task = league_tasks.load(name, folder)
        for kind in kinds:
            with tempfile.TemporaryDirectory() as home:
                checkpoint = train_ours(task, Path(home), minutes, teacher=KINDS[kind])
                row = {"task": name, "kind": kind, "minutes": minutes}
                row |= scored(task, exported(task, checkpoint))
                row |= {"teacher's share": teachers_share(checkpoint)}
            results.show([row])
            results.save(
                "teacher", [row], torch.get_num_threads(), ("task", "kind"), any_machine=True
            )


if __name__ == "__main__":
    main()
