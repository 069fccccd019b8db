"""From a table to a checkpoint."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from duet_core.config import Settings, read_settings, resolve
from duet_core.data.splits import Shares, Split
from duet_core.errors import ConfigError
from duet_core.files import PathLike, check_writable
from duet_core.model.devices import torch_device
from duet_core.scoring.calibration import note_missing_levels
from duet_core.scoring.leakage import note_seen_validation
from duet_core.table_options import TableOptions
from duet_core.tables import Source
from duet_core.training import refitting
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.fitting import fit, training_on, with_intervals
from duet_core.training.refitting import before_refit
from duet_core.training.setup import DataOptions, Dataset, inherit, note_counts, prepare

log = logging.getLogger(__name__)


def train(
    data: Source,
    output: PathLike | None = None,
    *,
    config: Settings | None = None,
    recipe: str = "default",
    split: Shares | None = None,
    rows: int | None = None,
    target: Sequence[str] | None = None,
    known: Sequence[str] | None = None,
    calendar: bool = False,
    table: TableOptions | None = None,
    device: str = "cpu",
    init: PathLike | None = None,
    resume: bool = False,
    refit: bool = False,
    progress: bool = False,
    **settings: Any,
) -> Checkpoint:
    """Train DUET on `data` and return its best epoch, which is also kept in `output`.

    `settings` such as `lookback=96` win over `config`, which wins over the recipe. With
    `refit`, the result has also learned from the newest rows.
    """
    where = torch_device(device)
    check_outputs(output, refit, data, config, init)
    earlier = _earlier_run(output, init, resume)
    given = checked_settings(
        read_settings(config) | read_settings(settings), recipe, where, earlier, resume
    )
    options = DataOptions(
        split=split, rows=rows, target=target, known=known, calendar=calendar, table=table
    )
    dataset = Dataset.read(
        data, options, earlier, earlier.schema.split if earlier and resume else Split()
    )
    start = prepare(dataset, given, recipe)
    log.info(
        "%d channels; %s training and %s validation windows",
        *(len(dataset.schema.channels), f"{len(start.training):,}", f"{len(start.validation):,}"),
    )
    note_counts(start)
    if earlier and not resume:
        note_seen_validation(dataset.table, dataset.schema.split, earlier.schema, "--init's model")
    sizes = start.training.lookback, start.training.horizon
    all_rows = dataset.all_windows(*sizes) if refit else None  # a gap there fails now
    if earlier and resume:
        carried = {
            "intervals": earlier.intervals,
            "epochs": earlier.epochs,
            "resume": earlier.resume,
        }
        start = replace(start, checkpoint=replace(start.checkpoint, **carried))  # type: ignore[arg-type]
    with training_on(where):
        best = fit(start, where, output, progress)
        if output is None:
            best = with_intervals(best, start.validation, where)
    if best.intervals is not None:
        note_missing_levels(best.intervals, best.schema.channels, best.config.horizon)
    if all_rows is None:
        return best
    refitting.keep_before_refit(best, output)
    with training_on(where):
        weights = refitting.refit(
            replace(start, training=all_rows), best.kept_epoch, where, progress
        )
    best = refitting.as_refitted(best, weights, dataset)
    if output is not None:
        best.save(output)
    return best


def check_outputs(output: PathLike | None, refit: bool, *inputs: object) -> None:
    """Fail now if the output, or its copy from before a refit, cannot be written."""
    if output is not None:
        for path in (output, before_refit(output)) if refit else (output,):
            check_writable(path, *inputs)


def checked_settings(
    given: dict[str, Any],
    recipe: str,
    device: torch.device,
    earlier: Checkpoint | None,
    resume: bool = False,
) -> dict[str, Any]:
    """Add an earlier run's settings, and refuse bad ones before the table is read."""
    given = (inherit(earlier, given, resume) if earlier else {}) | given
    _, training = resolve({"channels": 1} | given, recipe)
    if training.mixed_precision and device.type != "cuda":
        raise ConfigError("mixed precision needs --device cuda")
    return given


def _earlier_run(output: PathLike | None, init: PathLike | None, resume: bool) -> Checkpoint | None:
    if not resume:
        return None if init is None else Checkpoint.load(init)
    if output is None or not Path(output).exists():
        raise ConfigError(
            f"--resume continues the checkpoint at the output, and {output} is absent"
        )
    earlier = Checkpoint.load(output)
    if earlier.resume is None:
        raise ConfigError(
            f"{output} is finished (it stopped early, or was imported), so it has no optimiser "
            "state. To train on from its weights, use --init with another output"
        )
    return earlier
