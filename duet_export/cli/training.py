"""The sample and train commands."""

from pathlib import Path
from typing import Any

import click

from duet_core.errors import ConfigError, OutputError
from duet_export.cli import options, settings
from duet_export.cli.console import emit, note
from duet_export.cli.printing import training_lines


@click.command()
@options.output("The table to write.", default="sample.csv", show_default=True)
@click.option("--rows", type=click.IntRange(1, 10**6), default=6000, show_default=True)
@click.option("--known", is_flag=True, help="Write one with columns that are known ahead.")
@click.option("--future", metavar="PATH", help="With --known: also write the next week's.")
def sample(output: str, rows: int, known: bool, future: str | None) -> None:
    """Write a made-up hourly table to try things on."""
    from duet_core.files import check_writable, write_whole
    from duet_core.tables.sample import known_sample, sample_table
    from duet_core.tables.writer import choose_format, encode

    if future and not known:
        raise ConfigError("--future writes known columns, so it needs --known")
    if future:
        check_writable(future, output)
    frames = known_sample(rows) if known else (sample_table(rows),)
    pairs = zip(filter(None, (output, future)), frames, strict=False)
    contents = {path: encode(frame, choose_format(path, None)) for path, frame in pairs}
    for path, content in contents.items():
        if Path(path).is_file() and Path(path).read_bytes() != content:
            raise OutputError(f"{path} exists and holds something else; choose another name")
    for path, content in contents.items():
        write_whole(path, content)
        note(f"wrote {path}")


@click.command()
@click.argument("data")
@settings.training
@click.option("--resume", is_flag=True, help="Continue the run in the output checkpoint.")
@options.table
def train(output: str, threads: int | None, as_json: bool, **arguments: Any) -> None:
    """Train on a table (a path, or - for stdin) and write a checkpoint."""
    import torch

    from duet_core.devices import available_threads
    from duet_core.training.run import train as run

    torch.set_num_threads(threads or min(available_threads(), torch.get_num_threads()))
    given = {name: value for name, value in arguments.items() if value is not None}
    try:
        checkpoint = run(output=output, progress=True, **given)
    except KeyboardInterrupt:
        note(f"\nstopped. {output} keeps the best finished epoch, if any; --resume continues it")
        raise SystemExit(130) from None
    epochs, kept, loss = len(checkpoint.epochs), checkpoint.kept_epoch, checkpoint.validation_loss
    emit(
        {"output": output, "epochs": epochs, "kept_epoch": kept, "validation_loss": loss},
        as_json,
        training_lines,
    )
