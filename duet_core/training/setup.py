"""From a user's table and settings to a job, and the weights that it starts from."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import torch

from duet_core.config import ModelConfig, as_settings, resolve, spelled
from duet_core.data.arrays import Floats, checksum
from duet_core.data.known import cardinalities
from duet_core.data.limits import MARGIN, rounded_outward
from duet_core.data.schema import Scaler, Schema
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError, listing
from duet_core.model.duet import Duet
from duet_core.tables import Table
from duet_core.training.batches import scaled
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.dataset import Dataset, fit_scaler
from duet_core.training.fitting import Job

log = logging.getLogger(__name__)

# Settings that may change although the weights, or the whole run, are carried on.
_FREE_TO_FINE_TUNE = {"dropout", "head_dropout", "threshold", "noisy_gating"}
_FREE_TO_FINE_TUNE |= {"non_negative", "clipped_channels"}
_FREE_TO_RESUME = {"epochs", "patience"}
StateDict = dict[str, torch.Tensor]

# A flat window's spread, as shares of the usual variation at its level and of a small entity's.
_OF_LEVEL, _OF_SMALL_ENTITY = 0.03, 0.02
# On hold-outs, one expert forecast as well as four, both as a student and on short tables.
NO_ROUTER = {"experts": 1, "top_k": 1, "router_width": 1}

_NEAR_ZERO, _OFTEN = 0.05, 0.02  # as a share of a channel's high values, and of its rows
MOST_BIAS = 0.05  # by which forecasts may add up to too little
_SHORT_ROWS = 2000  # in the training part of the median entity
_SPARSE = 0.3  # the share of zeros at which counts are too sparse to mix
_SERIES_IN_A_BATCH = 192
_COST_OF_KNOWN = 5  # their network takes as long as so many channels do
# With so many real windows, times channels, half of a batch is simulated.
_AS_MANY_SIMULATED = 3000
_ONE_CYCLE = {"schedule": "cosine", "learning_rate": 0.003, "weight_decay": 0.05, "patience": 100}
_ONE_CYCLE |= {"average_epochs": 0.0, "dropout": 0.0, "head_dropout": 0.0}
_LONGEST, _LONGEST_WEEK = 512, 1024
_LOOKBACK_SHARES = (0.19, 0.37, 0.67, 1.0)  # of the longest lookback
_SHARES_OF_SHORT, _MOST_OF_SHORT = (0.5, 0.75, 1.0), 0.6


def inherit(earlier: Checkpoint, given: dict[str, Any], resume: bool) -> dict[str, Any]:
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


def prepare(
    dataset: Dataset, given: dict[str, Any], recipe: str, earlier: Checkpoint | None = None
) -> Job:
    """Resolve the settings and make the untrained model, or start from an `earlier` one."""
    table, schema, channels = dataset.table, dataset.schema, len(dataset.schema.channels)
    if given.get("channels", channels) != channels:
        raise ConfigError(
            f"{spelled('channels')} is {given['channels']}, and the table has {channels}"
        )
    settings = given | {"channels": channels, "cardinalities": cardinalities(schema.known)}
    if earlier and recipe == "default":
        settings = as_settings(earlier.training) | {"mixed_precision": False} | settings
    elif recipe == "default":
        settings = suited_to_table(table, schema, given) | settings
    is_open = recipe == "default" and "non_negative" not in given
    clipped = given.get("clipped_channels", resting_on_zero(table, schema) if is_open else ())
    settings["clipped_channels"] = never_negative(clipped, schema)
    config, training_config = resolve(settings, recipe)
    training, validation = dataset.windows_of(config, training_config)
    if recipe == "default":
        sized = suited_to_size(len(training), len(validation), config.horizon, bool(table.known))
        _, training_config = resolve(sized | settings, recipe)
    if earlier:  # the router and the mask have learned this scaler's units
        scaler = earlier.scaler
        weights = with_known_bounds(earlier.weights, training, scaler, widen=True)
    else:
        scaler = (
            fit_scaler(table, schema.split) if training_config.scale else Scaler.identity(channels)
        )
        scaler = scaler.with_known(schema.known)
        weights = fresh_weights(config, training_config.seed, training, scaler)
    model = Checkpoint(
        config=config, training=training_config, weights=weights, scaler=scaler, schema=schema
    )
    began_with = {"data": fingerprint(dataset, model), "weights": earlier and earlier.weights}
    model = replace(model, began_with=began_with, permissions=dataset.permissions)
    return Job(model, training, validation)


def resting_on_zero(table: Table, schema: Schema) -> tuple[int, ...]:
    """Return the channels that often lie at zero or near it, and counts that reach it."""
    rows = table.rows_in(schema.split, "train") | table.rows_in(schema.split, "validation")
    values = pd.DataFrame(table.values[rows])
    is_often_near = (values <= _NEAR_ZERO * values.quantile(0.95)).mean() >= _OFTEN
    is_count = (values.min() == 0) & (values.fillna(0) % 1 == 0).all()
    return tuple(np.flatnonzero((is_often_near | is_count) & (values.min() >= 0)).tolist())


def never_negative(channels: Sequence[int], schema: Schema) -> tuple[int, ...]:
    """Return those of the channels that were never below zero in what a model has learned."""
    return tuple(one for one in channels if schema.ranges and schema.ranges[one].low >= 0)


def skewed_channels(dataset: Dataset) -> list[int]:
    """Return the targets whose medians, over like steps and over neighbours, add up too low."""
    table, schema, season = dataset.table, dataset.schema, dataset.table.axis.season or 1
    start, stop = schema.split.bounds(table.steps, "validation")
    rows = (table.step_of_row >= min(start, stop - 16 * season)) & (table.step_of_row < stop)
    channels = list(never_negative(schema.target_channels, schema))
    values = pd.DataFrame(table.values[rows][:, channels])
    alike = values.groupby([table.entity_of_row[rows], table.step_of_row[rows] % season])
    of_like_steps, of_neighbours = alike.transform("median"), values.rolling(5, 1).median()
    is_skewed = (
        np.maximum(of_like_steps.sum(), of_neighbours.sum()) < (1 - MOST_BIAS) * values.sum()
    )
    return list(compress(channels, is_skewed))


def fingerprint(dataset: Dataset, model: Checkpoint) -> int:
    """Return a number that tells whether a resumed run has the rows that a model was given."""
    parts = [scaled(one, model.scaler) for one in dataset.windows_of(model.config, model.training)]
    return checksum(*(array for one in parts for array in (one.values, one.known)))


def note_hazards(start: Job) -> None:
    """Say what will go wrong with constant known values or a clip, before the time is spent."""
    checkpoint, names = start.checkpoint, np.array(start.checkpoint.schema.channels)
    values = start.training.values[start.training.rows_used()]
    if checkpoint.schema.known and (constant := start.training.constant_known()).any():
        log.warning(
            "%s never changes in the training part, so training cannot learn an effect of it. If "
            "it changes later, move those rows into training with --split, or pass --refit",
            listing(np.array([one.name for one in checkpoint.schema.known])[constant]),
        )
    if checkpoint.config.non_negative and (negative := (values < 0).any(0)).any():
        log.warning(
            "%s has values below zero, which --non-negative never forecasts",
            listing(names[negative]),
        )


def seeded_weights(config: ModelConfig, seed: int) -> StateDict:
    """Return random weights, and leave the caller's generator alone."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        weights: StateDict = Duet(config).state_dict()
    return weights


def fresh_weights(config: ModelConfig, seed: int, training: Windows, scaler: Scaler) -> StateDict:
    """Return untrained weights for raw windows. A known value that never varies has no effect."""
    weights = seeded_weights(config, seed)
    if config.cardinalities:
        weights["known.numbers.weight"][:, torch.from_numpy(training.constant_known())] = 0
    if config.window_units:
        mean, _ = training.entity_moments()
        sizes = training.entity_sizes()[~np.isnan(mean[:, 0])]
        variation = np.median(sizes / np.maximum(np.abs(mean[~np.isnan(mean[:, 0])]), sizes), 0)
        floors = {
            "units.zero": -scaler.mean / scaler.std,
            "units.share": _OF_LEVEL * variation,
            "units.least": _OF_SMALL_ENTITY
            * np.quantile(sizes, 0.01, 0, method="lower")
            / scaler.std,
        }
        weights |= {name: _tensor(value[:, None]) for name, value in floors.items()}
    return with_known_bounds(weights, training, scaler, widen=False)


def with_known_bounds(
    weights: StateDict, training: Windows, scaler: Scaler, widen: bool
) -> StateDict:
    """Bound each known number a margin beyond these windows. `widen` keeps the old bounds too."""
    if "known.low" not in weights or scaler.known is None or training.known is None:
        return weights
    seen = training.known[training.rows_used()].T
    ranges = np.array([rounded_outward(float(one.min()), float(one.max())) for one in seen])
    least, most = scaler.known.scale(ranges.T)
    low, high = _tensor(least - MARGIN * (most - least)), _tensor(most + MARGIN * (most - least))
    if widen:
        low, high = low.minimum(weights["known.low"]), high.maximum(weights["known.high"])
    return weights | {"known.low": low, "known.high": high}


def _tensor(values: Floats) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32)


def training_rows(table: Table, schema: Schema) -> int:
    """Return the length of the median entity's training part."""
    rows = np.bincount(table.entity_of_row, table.rows_in(schema.split, "train"))
    return int(np.median(rows[rows > 0])) if rows.any() else 0


def can_be_augmented(table: Table, schema: Schema, given: dict[str, Any]) -> bool:
    """Tell whether the series can be mixed with others, and with simulated ones."""
    if "epochs" in given:  # which counts passes over the table as it is
        return False
    values = table.values[table.rows_in(schema.split, "train")]
    return not (values.size and (values == 0).mean() > _SPARSE)


def is_augmented(table: Table, schema: Schema, given: dict[str, Any]) -> bool:
    """Tell whether the series are too short to learn from alone, and can be augmented."""
    return training_rows(table, schema) < _SHORT_ROWS and can_be_augmented(table, schema, given)


def suited_to_table(table: Table, schema: Schema, given: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that follow from the kind of table, for a model that starts afresh."""
    channels, is_panel = len(schema.channels), len(table.first_ticks) > 1
    varies = is_augmented(table, schema, given)
    is_plain = channels > 1 and not (is_panel or schema.known or table.options.pad)
    if is_plain and not (varies or given.get("quantiles")):
        return {}  # the table that DUET was made for
    suited: dict[str, Any] = {"window_units": True, "feed_forward": channels == 1}
    suited |= {"known_level": not is_panel, "window_loss": is_panel, "head_dropout": 0.0}
    if varies:
        suited |= suited_to_augmenting(table, schema, given)
    if varies and table.known:  # they tell the rows apart, which are then soon learned by heart
        suited |= {"epoch_steps": 100, "tie_tolerance": 0.05}
    return suited


def suited_to_augmenting(table: Table, schema: Schema, given: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a small model that learns from augmented windows, in one cycle."""
    channels = len(schema.channels)
    series = int(table.rows_in(schema.split, "train").sum()) * channels
    simulated = max(_AS_MANY_SIMULATED / (_AS_MANY_SIMULATED + series), 0.3)
    windows = _SERIES_IN_A_BATCH // (channels + _COST_OF_KNOWN * bool(schema.known))
    suited: dict[str, Any] = _ONE_CYCLE | {"epochs": 8, "epoch_steps": 300, "tie_tolerance": 0.25}
    suited |= {"augment": round(min(simulated, 0.95), 2), "batch_size": max(windows, 8)}
    suited |= {"window_loss": True, "width": 96, "ff_width": 192}
    if not given.keys() & NO_ROUTER.keys():
        suited |= NO_ROUTER
    if suited["width"] % int(given.get("heads", 1)):
        del suited["width"]
    return suited


def suited_to_size(
    training: int, validation: int, horizon: int, known_columns: bool
) -> dict[str, Any]:
    """Return the default recipe's settings that depend on how many windows there are."""
    suited = {
        # A short table would otherwise get too few steps before the rate decays.
        "batch_size": 32 if training >= 4096 else 16 if training >= 1024 else 8,
        # A few overlapping windows often favour an early, undertrained epoch by chance.
        "tie_tolerance": 0.05 if validation < 10 * horizon else 0.0,
    }
    if known_columns and training >= 8192:  # their steps cost more, and larger ones score as well
        suited |= {"batch_size": 128, "learning_rate": 0.002, "epochs": 40}
    return suited


def suited_lookbacks(dataset: Dataset, given: dict[str, Any], recipe: str = "default") -> list[int]:
    """Return up to four lookbacks, in whole seasons, that leave most training rows as windows."""
    table, horizon = dataset.table, given["horizon"]
    rows = training_rows(table, dataset.schema)
    short = recipe == "default" and is_augmented(table, dataset.schema, given)
    short = short and not table.known  # which simulated windows lack
    season = table.axis.season or 1
    week = 7 * season if table.axis.unit == "time" else season
    wanted = max(_LONGEST, week if week <= _LONGEST_WEEK else 0, min(horizon, _LONGEST_WEEK))
    longest = min(wanted, rows // 4)
    if short:  # its windows are made up for, and it needs several seasons to see a pattern
        longest = min(wanted, max(longest, min(max(6 * season, 24), int(_MOST_OF_SHORT * rows))))
    limit = rows - horizon
    if not table.options.pad:  # a lookback past an entity's length would leave it no forecast
        lengths = np.diff(table.offsets)
        limit = min(limit, lengths[lengths >= _LOOKBACK_SHARES[0] * longest].min(initial=rows))
    longest = min(longest, rows if table.options.pad else limit)
    limit = max(limit, longest)

    def in_seasons(steps: float) -> int:
        unit = week if steps >= week else season if longest >= 0.75 * season else 1
        whole = max(round(steps / unit), 1) * unit
        return int(max(whole if whole <= limit else steps, 2))

    shares = _SHARES_OF_SHORT if short else _LOOKBACK_SHARES
    shortest, *longer = sorted({in_seasons(share * longest) for share in shares})
    return [shortest, *(one for one in longer if _has_windows(dataset, one, horizon))]


def _has_windows(dataset: Dataset, lookback: int, horizon: int) -> bool:
    try:
        dataset.windows(lookback, horizon)
    except DataError:
        if not dataset.table.options.skip_invalid:
            raise
        log.info("left out lookback %d, which no stretch between the gaps holds", lookback)
        return False
    return True
