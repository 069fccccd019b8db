"""What Chronos-2 teaches: the same run of `tune` with and without it, on the league's tasks.

python -m benchmarks.teacher scores FOLDER MODELS [--task NAME]... [--kind taught] [--minutes 15]
python -m benchmarks.teacher latency FOLDER MODELS

FOLDER is the league's. `scores` keeps each model in MODELS, where `latency` finds the students.
"""

from functools import partial
from pathlib import Path

import click

from benchmarks import league_tasks, results
from benchmarks.league import YARDSTICK, exported, scored, train_ours
from benchmarks.league_picture import our_calls
from benchmarks.league_rivals import RIVALS
from benchmarks.league_tasks import GROUPS, NAMES
from duet_core import Checkpoint
from duet_core.devices import available_threads
from duet_export.workflows.latency import median_ms

TEACHER = "amazon/chronos-2"
KINDS = {"taught": TEACHER, "untaught": None}

folder_argument = click.argument("folder", type=click.Path(exists=True, path_type=Path))
models_argument = click.argument("models", type=click.Path(file_okay=False, path_type=Path))


@click.group()
def main() -> None:
    pass


def teachers_share(checkpoint: Path) -> float:
    origin = Checkpoint.load(checkpoint).origin
    return sum(one.weight for one in origin.teachers if one.name == TEACHER) if origin else 0.0


@main.command()
@folder_argument
@models_argument
@click.option(
    "--task", "tasks", type=click.Choice(NAMES), multiple=True, default=(*GROUPS["long"], "ili")
)
@click.option("--kind", "kinds", type=click.Choice(list(KINDS)), multiple=True, default=list(KINDS))
@click.option("--minutes", type=float, default=15)
def scores(folder: Path, models: Path, tasks: list[str], kinds: list[str], minutes: float) -> None:
    for name in tasks:
        task = league_tasks.load(name, folder)
        for kind in kinds:
            (home := models / kind / name).mkdir(parents=True, exist_ok=True)
            checkpoint = train_ours(task, home, minutes, teacher=KINDS[kind])
            row = {"task": name, "kind": kind, "minutes": minutes}
            row |= scored(task, exported(task, checkpoint))
            row |= {"teacher's share": teachers_share(checkpoint)}
            results.show([row])
            results.save("teacher", [row], available_threads(), ("task", "kind"), any_machine=True)


@main.command()
@folder_argument
@models_argument
def latency(folder: Path, models: Path) -> None:
    for checkpoint in sorted(models.glob("taught/*/model.pt")):
        task = league_tasks.load(name := checkpoint.parent.name, folder)
        calls = our_calls(task, checkpoint)
        calls[YARDSTICK] = partial(RIVALS[YARDSTICK](task), task.origins[-1:])
        row = {"task": name} | dict(zip(calls, median_ms(list(calls.values()), 1, 3), strict=True))
        results.show([row])
        results.save("teacher-latency", [row], available_threads(), ("task",))


if __name__ == "__main__":
    main()
