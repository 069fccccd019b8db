"""From a table to a checkpoint."""

import logging
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from duet_core.config import Settings, as_settings, read_settings, resolve, spelled, suited_to_size
from duet_core.data.calibration import calibrate, note_missing_levels
from duet_core.data.names import locate
from duet_core.data.scaler import Scaler
from duet_core.data.splits import Shares, Split
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError
from duet_core.files import PathLike, check_writable
from duet_core.model import eager
from duet_core.model.devices import torch_device, without_tf32
from duet_core.model.duet import Duet
from duet_core.tables.dataset import check_rows, describe, fit_scaler, training_windows
from duet_core.tables.options import TableOptions
from duet_core.tables.outliers import note_far_values
from duet_core.tables.reader import read_table
from duet_core.tables.seen import with_seen_times
from duet_core.tables.sources import Source
from duet_core.training.batches import Batches
from duet_core.training.checkpoint import Checkpoint, Epoch, keep_for_parity
from duet_core.training.trainer import Trainer, on_cpu

log = logging.getLogger(__name__)

# Settings that may change although the weights, or the whole run, are carried on.
_FREE_TO_FINE_TUNE = {"dropout", "head_dropout", "threshold", "noisy_gating"}
_FREE_TO_RESUME = {"epochs", "patience"}


def train(
    data: Source,
    output: PathLike | None = None,
    *,
    config: Settings | None = None,
    recipe: str = "default",
    split: Shares | None = None,
    rows: int | None = None,
    target: Sequence[str] | None = None,
    table: TableOptions | None = None,
    device: str = "cpu",
    init: PathLike | None = None,
    resume: bool = False,
    progress: bool = False,
    **settings: Any,
) -> Checkpoint:
    """Train DUET on `data` and return its best epoch, which is also kept in `output`.

    `settings` such as `lookback=96` win over `config`, which wins over the recipe.
    """
    where = torch_device(device)
    if output is not None:
        check_writable(output, data, config, init)
    given = read_settings(config) | read_settings(settings)
    earlier = _earlier_run(output, init, resume)
    inherited = _inherit(earlier, given, resume) if earlier else {}
    resolve(inherited | {"channels": 1} | given, recipe)  # refuse bad settings before reading

    loaded = read_table(data, table, earlier.schema if earlier else None)
    check_rows(loaded, rows)
    if given.setdefault("channels", len(loaded.channels)) != len(loaded.channels):
        raise ConfigError(
            f"{spelled('channels')} is {given['channels']}, and the table has "
            f"{len(loaded.channels)}"
        )
    model_config, train_config = resolve(inherited | given, recipe)
    if train_config.mixed_precision and where.type != "cuda":
        raise ConfigError("mixed precision needs --device cuda")
    parts = (earlier.schema.split if earlier and resume else Split()).changed(split, rows)
    training, validation = training_windows(
        loaded, model_config.lookback, model_config.horizon, parts
    )
    if recipe == "default":
        suited = suited_to_size(len(training), len(validation), model_config.horizon)
        _, train_config = resolve(suited | inherited | given, recipe)
    schema = describe(loaded, parts, target or (earlier.schema.targets if earlier else None))
    schema = with_seen_times(schema, loaded, earlier.schema if earlier else None)
    note_far_values(loaded, parts)
    if earlier:  # the router and the mask have learned this scaler's units
        scaler = earlier.scaler
    elif train_config.scale:
        scaler = fit_scaler(loaded, parts)
    else:
        scaler = Scaler.identity(model_config.channels)
    log.info(
        "%d channels; %s training and %s validation windows",
        *(model_config.channels, f"{len(training):,}", f"{len(validation):,}"),
    )

    with torch.random.fork_rng([where] if where.type == "cuda" else []), without_tf32():
        torch.manual_seed(train_config.seed)
        start = Checkpoint(
            config=model_config,
            training=train_config,
            weights=earlier.weights if earlier else Duet(model_config).state_dict(),
            scaler=scaler,
            schema=schema,
            validation=keep_for_parity(validation),
        )
        if earlier and resume:
            start = replace(
                start, intervals=earlier.intervals, epochs=earlier.epochs, resume=earlier.resume
            )
        return _fit(start, training, validation, where, output, progress)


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


def _inherit(earlier: Checkpoint, given: dict[str, Any], resume: bool) -> dict[str, Any]:
    """The settings taken over from an earlier run, none of which `given` may contradict."""
    recorded = as_settings(earlier.config, earlier.training)
    kept = recorded if resume else as_settings(earlier.config) | {"scale": recorded["scale"]}
    asked = as_settings(*resolve(recorded | given))
    for name in kept.keys() - (_FREE_TO_RESUME if resume else _FREE_TO_FINE_TUNE):
        if asked[name] != kept[name]:
            raise ConfigError(
                f"{spelled(name)} is {kept[name]} in the checkpoint, and cannot become "
                f"{asked[name]} with {'--resume' if resume else '--init'}"
            )
    return kept


def _epochs_since_best(epochs: list[Epoch]) -> int:
    losses = [epoch.validation_loss for epoch in epochs]
    return len(losses) - 1 - losses.index(min(losses))


def _scaled(windows: Windows, scaler: Scaler) -> Windows:
    """Through float32 first, as every forecast's input will come."""
    own_rows = replace(windows, places=None).compact()
    with np.errstate(over="ignore"):
        values = scaler.scale(own_rows.values.astype(np.float32)).astype(np.float32, order="C")
    return replace(own_rows, values=values)


def _fit(
    best: Checkpoint,
    training: Windows,
    validation: Windows,
    device: torch.device,
    output: PathLike | None,
    progress: bool,
) -> Checkpoint:
    config, scaler, schema = best.training, best.scaler, best.schema
    scaled = [_scaled(windows, scaler) for windows in (training, validation)]
    training_batches, validation_batches = (Batches(windows, device) for windows in scaled)
    trainer = Trainer(best.module().to(device), config, training_batches)
    fingerprint = 0
    for windows in scaled:
        fingerprint = zlib.crc32(windows.values.data, fingerprint)
    if best.resume is not None:
        if best.resume["data"] != fingerprint:
            raise DataError(
                "--resume needs the rows and split that the run began with, and these differ. "
                "To fine-tune on new data, use --init"
            )
        trainer.restore(best.resume)
        log.info("resuming after epoch %d of %d", len(best.epochs), config.epochs)
    watched = locate(schema.targets or schema.channels, schema.channels)

    for finished in range(len(best.epochs), config.epochs):
        bar = partial(
            tqdm, desc=f"epoch {finished + 1}", leave=False, disable=None if progress else True
        )
        train_loss = trainer.epoch(finished, bar)
        epoch = Epoch(train_loss, trainer.validate(validation_batches, watched))
        best = replace(best, epochs=[*best.epochs, epoch])
        stale = _epochs_since_best(best.epochs)
        kept = best.kept_epoch == finished + 1
        if kept:
            forecast = partial(eager.forecast, trainer.averaged.eval(), scaler)
            intervals = calibrate(forecast, validation, scaler)
            best = replace(best, weights=on_cpu(trainer.averaged.state_dict()), intervals=intervals)
        done = stale >= config.patience
        best = replace(best, resume=None if done else trainer.state() | {"data": fingerprint})
        if output is not None:
            best.save(output)
        log.info(
            "epoch %d: training loss %.4f, validation loss %.4f%s",
            *(finished + 1, train_loss, epoch.validation_loss, " (kept)" if kept else ""),
        )
        if done:
            break
    if best.intervals is not None:
        note_missing_levels(best.intervals, schema.channels, best.config.horizon)
    return best
