"""From a table to a checkpoint."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from duet_core.config import Settings, read_settings, resolve
from duet_core.data.calibration import note_missing_levels
from duet_core.data.splits import Shares, Split
from duet_core.errors import ConfigError
from duet_core.files import PathLike, check_writable
from duet_core.model.devices import torch_device
from duet_core.tables.options import TableOptions
from duet_core.tables.sources import Source
from duet_core.training import refitting
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.fitting import fit, training_on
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
    if output is not None:
        for path in (output, before_refit(output)) if refit else (output,):
            check_writable(path, data, config, init)
    given = read_settings(config) | read_settings(settings)
    earlier = _earlier_run(output, init, resume)
    given = (inherit(earlier, given, resume) if earlier else {}) | given
    _, config_so_far = resolve(
        {"channels": 1} | given, recipe
    )  # refuse bad settings before reading
    if config_so_far.mixed_precision and where.type != "cuda":
        raise ConfigError("mixed precision needs --device cuda")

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
    if earlier and resume:
        carried = {
            "intervals": earlier.intervals,
            "epochs": earlier.epochs,
            "resume": earlier.resume,
        }
        start = replace(start, checkpoint=replace(start.checkpoint, **carried))  # type: ignore[arg-type]
    with training_on(where):
        best = fit(start, where, output, progress)
    if best.intervals is not None:
        note_missing_levels(best.intervals, best.schema.channels, best.config.horizon)
    if not refit:
        return best
    refitting.keep_before_refit(best, output)
    with training_on(where):
        best = refitting.refit(best, start.checkpoint, dataset, where, progress)
    if output is not None:
        best.save(output)
    return best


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
