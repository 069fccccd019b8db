"""The sample, train, tune and compress commands.

Each imports its work only when it runs, so that `--help` needs no PyTorch.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from duet_core.errors import ConfigError, OutputError
from duet_export.cli import options
from duet_export.cli.printing import emit, note
from duet_export.cli.reports.training import compression_lines, training_lines, tuning_lines

# A shell reports this status for a program that Ctrl-C stopped.
_INTERRUPTED = 130


@options.command()
@options.output("The table to write.", forcible=False, default="sample.csv", show_default=True)
@click.option("--rows", type=click.IntRange(1, 10**6), default=6000, show_default=True)
@click.option("--known", is_flag=True, help="Write one with columns that are known ahead.")
@click.option("--future", metavar="PATH", help="With --known: also write the next week's.")
def sample(output: str, rows: int, known: bool, future: str | None) -> None:
    """Write a made-up hourly table to try things on."""
    from duet_core.files import check_writable, write_whole
    from duet_core.tables import choose_format, encode
    from duet_export.workflows.sample import known_sample, sample_table

    if future and not known:
        raise ConfigError("--future writes known columns, so it needs --known")
    if known:
        history, next_week = known_sample(rows)
        frames = {output: history}
        if future:
            check_writable(future, output)
            frames[future] = next_week
    else:
        frames = {output: sample_table(rows)}
    contents = {path: encode(frame, choose_format(path, None)) for path, frame in frames.items()}
    # Both files are checked before either is written. The same sample may be written again.
    for path, content in contents.items():
        if Path(path).is_file() and Path(path).read_bytes() != content:
            raise OutputError(f"{path} exists and holds something else; choose another name")
    for path, content in contents.items():
        write_whole(path, content)
        note(f"wrote {path}")


@options.command()
@click.argument("data")
@options.training
@click.option("--resume", is_flag=True, help="Continue the run in the output checkpoint.")
@options.table
def train(output: str, threads: int | None, as_json: bool, **arguments: Any) -> None:
    """Train on a table (a path, or - for stdin) and write a checkpoint."""
    from duet_core.training.train import train as run

    flags = "--resume --refit" if arguments["refit"] else "--resume"
    if_stopped = f"{output} keeps the best finished epoch, if any; {flags} continues it"
    with _long_run(threads, if_stopped):
        checkpoint = run(output=output, progress=True, **_given(arguments))
    report = {
        "output": output,
        "epochs": len(checkpoint.epochs),
        "kept_epoch": checkpoint.kept_epoch,
        "validation_loss": checkpoint.validation_loss,
    }
    emit(report, as_json, training_lines)


@options.command()
@click.argument("data")
@click.option("--minutes", type=click.FloatRange(0), default=10, help="The limit.  [default: 10]")
@options.training
@click.option("--candidates", type=click.IntRange(1), help="The most to train.  [default: 8]")
@click.option("--resume", is_flag=True, help="Keep the model in the output as a candidate.")
@click.option("--teacher", metavar="MODEL", help="Also learn from amazon/chronos-2, or a folder.")
@options.table
def tune(output: str, minutes: float, threads: int | None, as_json: bool, **arguments: Any) -> None:
    """Find a model within a time limit. It needs only --horizon; other settings stay fixed."""
    began = time.monotonic()
    from duet_core.tuning.run import tune as run

    # Importing PyTorch takes seconds. They count, but may use up only half of a short limit.
    minutes_spent = (time.monotonic() - began) / 60
    minutes_left = max(minutes - minutes_spent, minutes / 2)
    with _long_run(threads, f"{output} keeps the best model so far, if any"):
        report = run(output=output, minutes=minutes_left, progress=True, **_given(arguments))
    emit(report, as_json, tuning_lines)


@options.command()
@click.argument("models", nargs=-1, required=True)
@click.option("--data", metavar="TABLE", required=True, help="The rows to teach and judge on.")
@options.output("The checkpoint to write.  [default: MODEL.small.pt]")
@click.option("--max-mse-increase", type=float, help="Percent, on validation.  [default: 1]")
@click.option("--seed", type=int, default=0)
@options.names("--target", "The channels that are judged and reported.")
@options.stack(options.split, options.device, options.threads, options.as_json, options.table)
def compress(models: tuple[str, ...], output: str | None, as_json: bool, **arguments: Any) -> None:
    """Teach a small, fast model to forecast as one or more checkpoints do."""
    from duet_export.workflows.compress import compress as run

    first = Path(str(models[0]))
    output = output or str(first.parent / f"{first.stem}.small.pt")
    with _long_run(arguments.pop("threads"), f"{output} is written only once a student passes"):
        report = run(models, output, progress=True, **_given(arguments))
    emit(report, as_json, compression_lines)


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    """Leave out the flags that were not given, so that the functions' defaults apply."""
    return {name: value for name, value in arguments.items() if value is not None}


@contextmanager
def _long_run(threads: int | None, if_stopped: str) -> Iterator[None]:
    """Set PyTorch's threads, and answer Ctrl-C by saying what has been kept."""
    import torch

    from duet_core.devices import available_threads

    torch.set_num_threads(threads or min(available_threads(), torch.get_num_threads()))
    try:
        yield
    except KeyboardInterrupt:
        note(f"\nstopped. {if_stopped}")
        raise SystemExit(_INTERRUPTED) from None
