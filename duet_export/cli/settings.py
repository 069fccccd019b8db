"""The flags that `train` and `tune` share: one for every setting, and those that pick the data."""

from typing import Any

import click

from duet_export.cli import options

_SETTINGS: dict[str, tuple[Any, str]] = {
    "lookback": (int, "Rows of history that a forecast reads."),
    "horizon": (int, "Steps to forecast."),
    "width": (int, "Of a channel's token."),
    "ff-width": (int, "Of the feed-forward layers."),
    "layers": (int, "Of the channel transformer."),
    "heads": (int, "Of its attention."),
    "experts": (int, "How many linear experts there are."),
    "top-k": (int, "How many of them a row uses."),
    "router-width": (int, "Of the router's hidden layer."),
    "known-width": (int, "Of the layers that read known values."),
    "channel-independent": (bool, "Route each channel on its own."),
    "noisy-gating": (bool, "Add router noise in training."),
    "moving-average": (int, "The trend's window; odd."),
    "activation": (click.Choice(["gelu", "relu"]), "Of the feed-forward layers."),
    "dropout": (float, "In the transformer."),
    "head-dropout": (float, "On the forecast."),
    "threshold": (float, "Of the channel mask."),
    "quantiles": (str, "Also learn these quantiles, such as 0.1,0.5,0.9."),
    "sums": (bool, "With --quantiles: also those of running totals."),
    "window-units": (bool, "Read each window in its own units, and bound known numbers."),
    "feed-forward": (bool, "With one channel, keep the feed-forward blocks."),
    "known-level": (bool, "Let known values' effects depend on the window's level."),
    "window-loss": (bool, "Count each window's error in units of its own spread."),
    "augment": (float, "The share of simulated windows; real ones are then mixed too."),
    "epoch-steps": (int, "Steps in an epoch; 0 is one pass over the windows."),
    "weight-decay": (float, "As in AdamW."),
    "non-negative": (bool, "Clip forecasts and bounds at zero."),
    "scale": (bool, "Standardise each channel."),
    "loss": (click.Choice(["mae", "mse", "huber"]), "mae aims at the median, mse at the mean."),
    "learning-rate": (float, "Adam's, at its highest."),
    "schedule": (click.Choice(["type1", "type3", "constant", "cosine"]), "How the rate falls."),
    "batch-size": (int, "Windows in a step."),
    "epochs": (int, "The most epochs to run."),
    "patience": (int, "Stop after this many epochs without progress."),
    "balance-weight": (float, "Of the loss that spreads rows over experts."),
    "warmup-epochs": (float, "The rate rises over this many."),
    "average-epochs": (float, "Memory of the average of weights that is kept."),
    "tie-tolerance": (float, "Keep a later epoch within this share of the best."),
    "clip-norm": (float, "Clip gradients to this; 0 is off."),
    "seed": (int, "Of every random draw."),
    "mixed-precision": (bool, "Use bfloat16 on a GPU."),
}


def _flag(name: str, kind: Any, help: str) -> options.Decorator:
    if kind is bool:
        return click.option(f"--{name}/--no-{name}", default=None, help=help)
    return click.option(f"--{name}", type=kind, help=help)


training = options.stack(
    options.output("The checkpoint to write.", default="ckpt.pt", show_default=True),
    *(_flag(name, *details) for name, details in _SETTINGS.items()),
    click.option("--config", metavar="FILE", help="JSON settings, in our names or the authors'."),
    click.option("--recipe", type=click.Choice(["default", "authors"]), default="default"),
    options.names("--known", "Columns that are given for the future, and never forecast."),
    click.option("--calendar", is_flag=True, help="Also read the hour, weekday and the like."),
    click.option(
        "--holidays", metavar="REGION", help="Also read its holidays, such as US or DE-BY."
    ),
    options.names("--target", "The channels that early stopping watches and forecasts report."),
    click.option("--refit", is_flag=True, help="Then learn from the newest rows too."),
    click.option("--init", metavar="CKPT", help="Fine-tune this checkpoint."),
    *(options.split, options.device, options.threads, options.as_json),
)
