"""The sample and train commands."""

from pathlib import Path
from typing import Any

import click

from duet_core.errors import OutputError
from duet_export.cli import options
from duet_export.cli.console import emit, note
from duet_export.cli.printing import training_lines


@click.command()
@options.output("The table to write.", default="sample.csv", show_default=True)
@click.option("--rows", type=click.IntRange(1, 10**6), default=6000, show_default=True)
def sample(output: str, rows: int) -> None:
    """Write a made-up hourly table to try things on."""
    from duet_core.files import write_whole
    from duet_core.tables.sample import sample_table
    from duet_core.tables.writer import choose_format, encode

    content = encode(sample_table(rows), choose_format(output, None))
    if Path(output).is_file() and Path(output).read_bytes() != content:
        raise OutputError(f"{output} exists and holds something else; choose another with -o")
    write_whole(output, content)
    note(f"wrote {output}")


@click.command()
@click.argument("data")
@options.output("The checkpoint to write.", default="ckpt.pt", show_default=True)
@click.option("--lookback", type=int, help="Rows of history that a forecast reads.")
@click.option("--horizon", type=int, help="Steps to forecast.")
@click.option("--config", metavar="FILE", help="JSON settings, in our names or the authors'.")
@click.option("--recipe", type=click.Choice(["default", "authors"]), default="default")
@click.option("--epochs", type=int, help="The most epochs to run.")
@click.option("--patience", type=int, help="Stop after this many epochs without progress.")
@click.option("--batch-size", type=int)
@click.option("--learning-rate", type=float)
@click.option("--seed", type=int)
@click.option("--mixed-precision", is_flag=True, default=None, help="Use bfloat16 on a GPU.")
@click.option("--init", metavar="CKPT", help="Fine-tune this checkpoint.")
@click.option("--resume", is_flag=True, help="Continue the run in the output checkpoint.")
@options.names("--target", "The channels that early stopping watches and forecasts report.")
@options.stack(options.split, options.device, options.threads, options.as_json, options.table)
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
