"""From a table to a checkpoint."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from duet_core.config import Settings, read_settings, resolve
from duet_core.data.splits import Shares, Split
from duet_core.errors import ConfigError
from duet_core.files import PathLike, claiming, keeping_previous
from duet_core.model.devices import torch_device
from duet_core.scoring.leakage import note_seen_validation
from duet_core.table_options import TableOptions, checked
from duet_core.tables import Source
from duet_core.training import refitting
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.fitting import fit, note_uncalibrated, training_on, with_intervals
from duet_core.training.initial import fresh_weights, with_known_bounds
from duet_core.training.lookbacks import suited_lookbacks
from duet_core.training.refitting import before_refit
from duet_core.training.setup import DataOptions, Dataset, RunSetup, inherit, note_hazards, prepare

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
    holidays: str | None = None,
    pad: bool = False,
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
    options = DataOptions(
        split=split,
        rows=rows,
        target=target,
        known=known,
        calendar=calendar,
        holidays=holidays,
        table=checked(table, pad=pad),
    )
    with holding_outputs(output, refit, resume, data, config, init):
        earlier = _earlier_run(output, init, resume, refit)
        given = read_settings(config) | read_settings(settings)
        given = checked_settings(given, recipe, where, earlier, resume)
        resumed = earlier if resume else None
        dataset = Dataset.read(data, options, earlier, resumed.schema.split if resumed else Split())
        if "lookback" not in given:
            given["lookback"] = suited_lookbacks(dataset, given, recipe)[0]
            log.warning("took a lookback of %d rows; --lookback sets another", given["lookback"])
        start = _announced(prepare(dataset, given, recipe), dataset, resumed)
        sizes = start.training.lookback, start.training.horizon
        early = bool(start.checkpoint.training.augment)
        all_rows = dataset.all_windows(*sizes, early) if refit else None  # a gap there fails now
        with training_on(where):
            best = fit(start, where, output, progress)
        if output is None:
            best = with_intervals(best, start.validation, where)
        note_uncalibrated(best)
        if all_rows is None:
            return best
        refitting.keep_before_refit(best, output)
        # From the weights that the first command began with, however often it was resumed.
        first = (best.began_with or {}).get("weights")
        first = first or fresh_weights(best.config, best.training.seed, start.training, best.scaler)
        first = with_known_bounds(first, all_rows, best.scaler, widen=True)
        again = RunSetup(replace(best, weights=first), all_rows, start.validation)
        with training_on(where):
            weights = refitting.refit(again, best.kept_epoch, where, progress)
        best = refitting.as_refitted(best, weights, dataset)
        if output is not None:
            best.save(output)
        return best


def _announced(start: RunSetup, dataset: Dataset, resumed: Checkpoint | None) -> RunSetup:
    """Describe the run, and carry over what an earlier one leaves to it."""
    channels = len(dataset.schema.channels)
    counted = "1 channel" if channels == 1 else f"{channels} channels"
    training, validation = f"{len(start.training):,}", f"{len(start.validation):,}"
    log.info("%s; %s training and %s validation windows", counted, training, validation)
    note_hazards(start)
    checkpoint, earlier = start.checkpoint, dataset.earlier
    if resumed:
        carried = ("intervals", "calibration", "epochs", "resume", "began_with")
        checkpoint = replace(checkpoint, **{name: getattr(resumed, name) for name in carried})
    elif earlier:
        note_seen_validation(dataset.table, dataset.schema.split, earlier.schema, "--init's model")
        checkpoint = replace(checkpoint, began_with={"weights": earlier.weights})
    return replace(start, checkpoint=checkpoint)


@contextmanager
def holding_outputs(
    output: PathLike | None, refit: bool, resume: bool, *inputs: object
) -> Iterator[None]:
    """Claim a run's outputs, and keep the files that they replace until the run has ended."""
    with ExitStack() as stack:
        for path in [] if output is None else [output, before_refit(output)][: 1 + refit]:
            stack.enter_context(claiming(path, *inputs))
            if not resume:
                stack.enter_context(keeping_previous(path))
        yield


def checked_settings(
    given: dict[str, Any],
    recipe: str,
    device: torch.device,
    earlier: Checkpoint | None,
    resume: bool = False,
) -> dict[str, Any]:
    """Add an earlier run's settings, and refuse bad ones before the table is read."""
    given = (inherit(earlier, given, resume) if earlier else {}) | given
    _, training = resolve({"channels": 1, "lookback": 1} | given, recipe)
    if training.mixed_precision and device.type != "cuda":
        raise ConfigError("mixed precision needs --device cuda")
    return given


def _earlier_run(
    output: PathLike | None, init: PathLike | None, resume: bool, refit: bool
) -> Checkpoint | None:
    if not resume:
        return None if init is None else Checkpoint.load(init)
    if output is None or not Path(output).exists():
        raise ConfigError(
            f"--resume continues the checkpoint at the output, and {output} is absent"
        )
    earlier = Checkpoint.load(output)
    check_not_refitted(earlier, output)
    if earlier.resume is None and not (refit and earlier.epochs):
        raise ConfigError(
            f"{output} is finished (it stopped early, or was imported), so it has no optimiser "
            "state. --resume --refit runs a refit that is left; to train on from its weights, use "
            "--init with another output"
        )
    return earlier


def check_not_refitted(earlier: Checkpoint, output: PathLike) -> None:
    """Refuse to resume a run whose refit has ended."""
    if earlier.schema.refit and earlier.began_with is None and earlier.resume is None:
        raise ConfigError(
            f"{output} is finished, refit and all, so there is nothing to resume. To train on "
            "from its weights, use --init with another output"
        )
