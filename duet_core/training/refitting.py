"""Learning from the newest rows too, once the settings and the epochs are chosen."""

import logging
import math
from dataclasses import replace
from pathlib import Path

import torch
from msgspec.structs import replace as replace_fields

from duet_core.files import PathLike
from duet_core.scoring.leakage import with_seen_times
from duet_core.scoring.ranges import measure_ranges
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.fitting import trainer_for
from duet_core.training.setup import Dataset, RunSetup

log = logging.getLogger(__name__)


def before_refit(output: PathLike) -> Path:
    """Return the path at which the model from before a refit is kept."""
    path = Path(output)
    return path.with_name(f"{path.stem}.before-refit{path.suffix}")


def keep_before_refit(chosen: Checkpoint, output: PathLike | None) -> None:
    """Save the model from before a refit beside the output."""
    if output is not None:
        chosen.save(before_refit(output))
        log.info("kept %s, which is the model to score and compare", before_refit(output))


def as_refitted(
    chosen: Checkpoint, weights: dict[str, torch.Tensor], dataset: Dataset
) -> Checkpoint:
    """`chosen` with these weights, which have seen every row. Its intervals and losses stay."""
    whole = replace_fields(dataset.schema, split=dataset.all_rows)
    seen = with_seen_times(whole, dataset.table, chosen.schema)
    ends = {"training_end": seen.training_end, "validation_end": seen.validation_end}
    learned = dataset.table.rows_in(dataset.all_rows, "train")
    ranges = measure_ranges(dataset.table, learned, chosen.schema.ranges)
    schema = replace_fields(chosen.schema, refit=True, ranges=ranges, **ends)
    return replace(chosen, weights=weights, schema=schema, resume=None, began_with=None)


def refit(
    start: RunSetup, epochs: int, device: torch.device, progress: bool, deadline: float = math.inf
) -> dict[str, torch.Tensor]:
    """Train for so many epochs with nothing held out to stop them, and return the weights."""
    training = replace_fields(start.checkpoint.training, epochs=epochs)
    start = replace(start, checkpoint=replace(start.checkpoint, training=training))
    trainer = trainer_for(start, device, deadline)
    for number, loss in enumerate(trainer.epochs(title="refit" if progress else None), 1):
        log.info("refit epoch %d of %d: training loss %.4f", number, epochs, loss)
    return trainer.weights()
