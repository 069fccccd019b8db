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
# One task of each kind keeps the run short: a short table, a panel, and many channels.
_USUAL_TASKS = ("ili", "pjm", "ETTh1")


def teachers_share(checkpoint: Path) -> float:
    """Return the weight that the teacher had in what the chosen model learned from."""
    origin = Checkpoint.load(checkpoint).origin
    teachers = origin.teachers if origin else ()
    return float(sum(teacher.weight for teacher in teachers if teacher.name == TEACHER))


@click.command(help=__doc__)
@results.data_folder
@click.option("--task", "names", type=click.Choice(NAMES), multiple=True, default=_USUAL_TASKS)
@click.option("--kind", "kinds", type=click.Choice(list(KINDS)), multiple=True, default=list(KINDS))
@click.option("--minutes", type=float, default=4)
def main(folder: Path, names: list[str], kinds: list[str], minutes: float) -> None:
    for name in names:
        task = league_tasks.load(name, folder)
        for kind in kinds:
            with tempfile.TemporaryDirectory() as scratch:
                checkpoint = train_ours(task, Path(scratch), minutes, teacher=KINDS[kind])
                row = {
                    "task": name,
                    "kind": kind,
                    "minutes": minutes,
                    **scored(task, exported(task, checkpoint)),
                    "teacher's share": teachers_share(checkpoint),
                }
            results.show([row])
            threads = torch.get_num_threads()
            results.save("teacher", [row], threads, ("task", "kind"), any_machine=True)


if __name__ == "__main__":
    main()
