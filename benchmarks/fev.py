"""Score the exported file with the library `fev`, on fev-bench or on any other list of its tasks.

    pip install fev
    python -m benchmarks.fev TASKS.yaml [--task NAME]... [--contender untrained] [--submission CSV]

TASKS.yaml is a file or a URL, such as benchmarks/fev_bench/tasks.yaml of github.com/autogluon/fev.
A model is fitted once for each task, to the rows before its first window. It reads the known
columns, and not those that are static or known only in the past. Each result is saved as it comes.

A published.csv has the columns `task`, `model` and `SQL`, with tasks named `fev/NAME`. The score
is the geometric mean, over the tasks, of our scaled quantile loss over Chronos-2's there.
"""

import contextlib
import dataclasses
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import datasets
import fev
import numpy as np
import pandas as pd
import pyarrow.compute as pc

from benchmarks import results
from duet_core.devices import available_threads
from duet_core.files import write_whole
from duet_export import DataError, DuetError, Forecaster, fit

# These are the contenders, each with the `minutes` that it gives to `fit`.
MINUTES = {"untrained": 0, "fit": None}
YARDSTICK = "Chronos-2"
# More processes only slow the loading of these small tables.
_LOADING_PROCESSES = 1


def as_frame(rows: datasets.Dataset, task: fev.Task, columns: Sequence[str]) -> pd.DataFrame:
    """Turn fev's row of lists for each series into a row for each series and time.

    The series are numbered in their order, in the column that has the task's ids.
    """
    table = rows.data.table
    lengths = pc.list_value_length(table[task.timestamp_column]).to_numpy()
    frame = {task.id_column: np.arange(len(table)).repeat(lengths)}
    for name in (task.timestamp_column, *columns):
        frame[name] = pc.list_flatten(table[name]).to_pandas()
    return pd.DataFrame(frame)


class Contender:
    """A model of one task, which forecasts each of its windows from arrays."""

    def __init__(self, task: fev.Task, minutes: float | None, device: str) -> None:
        """Fit the model to the rows before the task's first window."""
        self.task = task
        self.targets = task.target_columns
        self.known = task.known_dynamic_columns
        # These count what was done to get an answer where the model gives none.
        self.remedies: Counter[str] = Counter()

        past, _ = task.get_window(0).get_input_data()
        frame = as_frame(past, task, [*self.targets, *self.known])
        self.learned_known = frame[self.known].select_dtypes("number")
        texts = frame[self.known].select_dtypes(exclude=["number", "bool"])
        self.learned_categories = {name: column.unique() for name, column in texts.items()}
        self.model: Forecaster = fit(
            frame,
            task.horizon,
            minutes=minutes,
            id_column=task.id_column,
            time_column=task.timestamp_column,
            columns=self.targets,
            known=self.known,
            fill=True,
            device=device,
            progress=False,
        )

    def predict(self, window: fev.EvaluationWindow) -> dict[str, datasets.Dataset]:
        """Return one window's forecasts, in the form that fev scores."""
        past, future = window.get_input_data()
        past_rows = as_frame(past, self.task, [*self.targets, *self.known])
        future_rows = as_frame(future, self.task, self.known)
        levels = sorted({*self.task.quantile_levels, 0.5})
        quantiles = self._quantiles(past_rows, future_rows, levels)

        is_absent = np.isnan(quantiles)
        if is_absent.any():
            # A series with no reading in the lookback has no forecast, and fev needs a number.
            self.remedies["last readings"] += int(is_absent.any(axis=(1, 2)).sum())
            last = past_rows.groupby(self.task.id_column)[self.targets].last().fillna(0)
            quantiles = np.where(is_absent, last.to_numpy()[:, None, None], quantiles)

        predictions = {}
        for channel, name in enumerate(self.targets):
            of_level = dict(zip(levels, quantiles[..., channel].swapaxes(0, 1), strict=True))
            columns = {str(level): of_level[level] for level in self.task.quantile_levels}
            predictions[name] = datasets.Dataset.from_dict(
                {"predictions": of_level[0.5], **columns}
            )
        return predictions

    def _quantiles(
        self, past: pd.DataFrame, future: pd.DataFrame, levels: list[float]
    ) -> np.ndarray:
        """Return `[series, levels, horizon, targets]`."""
        ids = self.task.id_column
        past = past.groupby(ids).tail(self.model.lookback)
        history = self._right_aligned(past[self.targets].to_numpy(float), past[ids], 0)
        if not self.model.known:
            return self.model.predict_quantiles(history, levels, fill=True)

        rows = pd.concat([past, future]).sort_values(ids, kind="stable", ignore_index=True)
        # The model needs every known value ahead, so the latest one stands in for an absent one.
        rows[self.known] = rows.groupby(ids)[self.known].ffill()
        rows = rows.fillna(self.learned_known.median())
        for name, categories in self.learned_categories.items():
            rows[name] = rows[name].where(rows[name].isin(categories), "other")
        try:
            return self.model.predict_quantiles(history, levels, known=self._known(rows), fill=True)
        except DataError:
            # The model refuses a known number far beyond those it has met, and advises this clip.
            self.remedies["clipped windows"] += 1
            for name, learned in self.learned_known.items():
                rows[name] = rows[name].clip(learned.min(), learned.max())
            return self.model.predict_quantiles(history, levels, known=self._known(rows), fill=True)

    def _known(self, rows: pd.DataFrame) -> np.ndarray:
        times = rows[self.task.timestamp_column]
        encoded = self.model.encode_known(rows, times=times)
        return self._right_aligned(encoded, rows[self.task.id_column], self.task.horizon)

    def _right_aligned(self, cells: np.ndarray, series: pd.Series, steps_ahead: int) -> np.ndarray:
        """Return `[series, lookback + steps_ahead, columns]`, with NaN before a short series."""
        rows = self.model.lookback + steps_ahead
        windows = np.full((series.max() + 1, rows, cells.shape[1]), np.nan)
        rows_after = series.groupby(series.to_numpy()).cumcount(ascending=False)
        windows[series, rows - 1 - rows_after] = cells
        return windows


def before_the_test(task: fev.Task, scratch: Path) -> fev.Task:
    """Return the task on the rows before its first window, which are the ones to choose on.

    It has as many windows as leave half of those rows to learn from.
    """
    past, _ = task.get_window(0).get_input_data()
    past.to_parquet(scratch / "past.parquet")
    usual_rows = int(np.median(pc.list_value_length(past.data.table[task.timestamp_column])))
    earlier = dataclasses.replace(
        task,
        dataset_path=str(scratch / "past.parquet"),
        dataset_config=None,
        generate_univariate_targets_from=None,
        initial_cutoff=None,
        window_step_size=None,
        num_windows=int(np.clip(usual_rows // 2 // task.horizon, 1, task.num_windows)),
    )
    earlier.load_full_dataset(num_proc=_LOADING_PROCESSES)
    return earlier


def run(task: fev.Task, contender: str, device: str) -> tuple[results.Row, dict[str, Any]]:
    """Return a contender's scores on a task, and fev's own summary of them."""
    began = time.monotonic()
    fitted = Contender(task, MINUTES[contender], device)
    fitting_seconds = time.monotonic() - began
    predictions = [fitted.predict(window) for window in task.iter_windows()]
    forecasting_seconds = time.monotonic() - began - fitting_seconds
    summary = task.evaluation_summary(
        predictions,
        model_name=f"duet-export-{contender}",
        training_time_s=fitting_seconds,
        inference_time_s=forecasting_seconds,
        trained_on_this_dataset=False,  # The head was pretrained on simulated series alone.
    )
    scores = {
        "SQL": summary.get("SQL"),
        "MASE": summary.get("MASE"),
        "windows": task.num_windows,
        "known": bool(task.known_dynamic_columns),
        "seconds": round(fitting_seconds + forecasting_seconds),
        **fitted.remedies,
    }
    return scores, summary


def submitted_tasks(path: Path) -> set[str]:
    """Return the names of the tasks that a submission has so far."""
    return set(pd.read_csv(path)["task_name"]) if path.exists() else set()


def submit(summary: dict[str, Any], path: Path) -> None:
    """Put a task's summary into a submission, which has a row for each task."""
    with results.locked(path):
        earlier = [pd.read_csv(path)] if path.exists() else []
        rows = pd.concat([*earlier, pd.DataFrame([summary])])
        rows = rows.drop_duplicates("task_name", keep="last")
        write_whole(path, rows.to_csv(index=False).encode())


def standings(rows: list[results.Row], published: Path | None) -> None:
    """Print each task's loss and each group's geometric mean, over Chronos-2's if that is given."""
    frame = pd.DataFrame(rows)
    losses = frame.pivot_table("SQL", "task", "contender", sort=False)
    if published is None:
        click.echo("The scaled quantile loss:")
    else:
        click.echo(f"The scaled quantile loss over {YARDSTICK}'s:")
        board = pd.read_csv(published).query("model == @YARDSTICK").set_index("task")["SQL"]
        losses = losses.div(board.reindex("fev/" + losses.index).to_numpy(), axis=0)
    has_known = frame.groupby("task")["known"].first()[losses.index]
    groups = {
        "without known values": losses[~has_known],
        "with known values": losses[has_known],
        "all": losses,
    }
    table = losses.reset_index().to_dict("records")
    for name, group in groups.items():
        if group.empty:
            continue
        # A contender that lacks one of a group's tasks gets no mean.
        means = np.exp(np.log(group).mean(skipna=False))
        table.append({"task": f"{name} ({len(group)})", **means})
    results.show(table)


@click.command(help=__doc__)
@click.argument("task_list")
@click.option("--task", "names", multiple=True, help="[default: all]")
@click.option("--contender", type=click.Choice(list(MINUTES)), default="untrained")
@click.option("--hold-out", is_flag=True, help="Move all windows before the test windows.")
@click.option(
    "--published",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="[default: any published.csv beside the tasks]",
)
@click.option("--submission", type=click.Path(dir_okay=False, path_type=Path))
@results.device_option
@results.results_option
@results.again_option
def main(
    task_list: str,
    names: list[str],
    contender: str,
    hold_out: bool,
    published: Path | None,
    submission: Path | None,
    device: str,
    results_folder: Path,
    again: bool,
) -> None:
    if hold_out and (submission or published):
        raise click.UsageError("--hold-out scores other windows than the board's")
    tasks = {task.task_name: task for task in fev.Benchmark.from_yaml(task_list).tasks}
    if unknown := set(names) - tasks.keys():
        raise click.UsageError(f"{task_list} has no task {', '.join(sorted(unknown))}")
    # A local list names its tables from its own folder.
    home = Path(task_list).parent if Path(task_list).exists() else Path()
    if published is None and not hold_out and (home / "published.csv").exists():
        published = home / "published.csv"
    benchmark = "fev-hold-out" if hold_out else "fev"

    refused = []
    for name in names or tasks:
        key = {"task": name, "contender": contender}
        is_done = results.has_row(benchmark, key, results_folder)
        if submission is not None:
            is_done = is_done and name in submitted_tasks(submission)
        if is_done and not again:
            continue
        task = dataclasses.replace(tasks[name])  # The copy, and its table, go when the task ends.
        with contextlib.chdir(home):
            task.load_full_dataset(num_proc=_LOADING_PROCESSES)
        try:
            with tempfile.TemporaryDirectory() as scratch:
                scored_task = before_the_test(task, Path(scratch)) if hold_out else task
                scores, summary = run(scored_task, contender, device)
        except DuetError as error:
            click.echo(f"{name} was refused: {error}", err=True)
            refused.append(name)
            continue
        results.show([key | scores])
        results.save(
            benchmark,
            [key | scores],
            available_threads(),
            tuple(key),
            any_machine=True,
            folder=results_folder,
        )
        if submission is not None:
            submit(summary, submission)

    if rows := results.load(benchmark, results_folder):
        standings(rows, published)
    if refused:
        raise click.ClickException(f"these tasks have no score: {', '.join(refused)}")


if __name__ == "__main__":
    main()
