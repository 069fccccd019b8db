"""From a user's table and settings to a job, and the weights that it starts from."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import torch
from msgspec.structs import replace as replace_fields

from duet_core import config as configs
from duet_core.config import GRID, MAX_STEPS, MAX_SUMMED, RECIPES, ModelConfig
from duet_core.data.arrays import Floats, checksum
from duet_core.data.known import cardinalities
from duet_core.data.limits import MARGIN, rounded_outward
from duet_core.data.schema import Scaler, Schema, Split
from duet_core.data.windows import FEWEST_ROWS, Windows
from duet_core.errors import ConfigError
from duet_core.logs import log
from duet_core.messages import listing
from duet_core.model.duet import Duet
from duet_core.model.lags import full_lookback
from duet_core.tables import Table, windows_in
from duet_core.training.batches import scaled
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.dataset import Dataset, fit_scaler
from duet_core.training.trainer import Job

# Settings that may change although the weights, or the whole run, are carried on.
_FREE_TO_FINE_TUNE = {"dropout", "head_dropout", "threshold", "noisy_gating"}
_FREE_TO_FINE_TUNE |= {"non_negative", "clipped_channels"}
_FREE_TO_RESUME = {"epochs", "patience"}
StateDict = dict[str, torch.Tensor]

# A flat window's spread, as shares of the usual variation at its level and of a small entity's.
_OF_LEVEL, _OF_SMALL_ENTITY = 0.03, 0.02
# With this share of zeros a flat window is no sign of calm, which only a pretrained head knows.
_SPARSE, _OF_SPARSE_ENTITY = 0.3, {"seasonal": 0.5, "linear": 1.5}
# On hold-outs, one expert forecast as well as four in a student.
NO_ROUTER = {"experts": 1, "top_k": 1, "router_width": 1}

_NEAR_ZERO, _OFTEN = 0.05, 0.02  # as a share of a channel's high values, and of its rows
MOST_BIAS = 0.05  # by which forecasts may add up to too little
_MANY_ROWS = 2000  # in the training part
_FINE_TUNING = {"learning_rate": 0.003, "schedule": "constant", "epochs": 40}
_FINE_TUNING |= {"clip_norm": 1.0, "balance_weight": 0.1, "window_units": True, "weight_decay": 0.1}
_LONGEST, _LONGEST_WEEK = 512, 1024
_LOOKBACK_SHARES = (0.19, 0.37, 0.67, 1.0)  # of the longest lookback


def inherit(earlier: Checkpoint, given: dict[str, Any], resume: bool) -> dict[str, Any]:
    """The settings taken over from an earlier run, none of which `given` may contradict."""
    recorded = configs.as_settings(earlier.config, earlier.training)
    kept = (
        recorded if resume else configs.as_settings(earlier.config) | {"scale": recorded["scale"]}
    )
    asked = configs.as_settings(*configs.resolve(recorded | given))
    for name in kept.keys() - (_FREE_TO_RESUME if resume else _FREE_TO_FINE_TUNE):
        if asked[name] != kept[name]:
            raise ConfigError(
                f"{configs.spelled(name)} is {kept[name]} in the checkpoint, and cannot become "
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
            f"{configs.spelled('channels')} is {given['channels']}, and the table has {channels}"
        )
    settings = given | {"channels": channels, "cardinalities": cardinalities(schema.known)}
    if earlier and recipe == "default":
        settings = configs.as_settings(earlier.training) | {"mixed_precision": False} | settings
    elif recipe == "default":
        settings = suited_to_table(table, schema, given) | settings
    if not earlier and is_seasonal(given, recipe):
        settings = suited_to_seasonal(dataset, given) | settings
    is_open = recipe == "default" and "non_negative" not in given
    clipped = given.get("clipped_channels", resting_on_zero(table, schema.split) if is_open else ())
    settings["clipped_channels"] = never_negative(clipped, schema)
    config, training_config = configs.resolve(settings, recipe)
    training, validation = dataset.windows_of(config)
    if recipe == "default" and not config.is_seasonal:
        _, training_config = configs.resolve(
            suited_to_size(len(training), table) | settings, recipe
        )
    split = schema.split if training_rows(table, schema) else dataset.all_rows
    if not (len(training) and len(validation)):
        training_config = replace_fields(training_config, epochs=0)
        training = windows_in(table, 1, 0, split, "train")  # to measure the units on
    elif not (training_config.epochs or earlier or config.is_seasonal):
        raise ConfigError("the linear head starts from random weights, so it needs an epoch")
    if config.is_seasonal and not (training_config.epochs or earlier):
        config = replace_fields(config, body=False, **NO_ROUTER)
    if earlier:  # the router and the mask have learned this scaler's units
        scaler = earlier.scaler
        weights = with_known_bounds(earlier.weights, training, scaler, widen=True)
    else:
        is_scaled = training_config.scale
        scaler = fit_scaler(table, split) if is_scaled else Scaler.identity(channels)
        scaler = scaler.with_known(schema.known)
        weights = fresh_weights(config, training_config.seed, training, scaler)
    model = Checkpoint(
        config=config, training=training_config, weights=weights, scaler=scaler, schema=schema
    )
    began_with = {"data": fingerprint(dataset, model), "weights": earlier and earlier.weights}
    model = replace(model, began_with=began_with, permissions=dataset.permissions)
    return Job(model, training, validation)


def without_body(model: Checkpoint) -> Checkpoint:
    """Return a seasonal model as its head alone."""
    config = replace_fields(model.config, body=False, **NO_ROUTER)
    weights = seeded_weights(config, 0)
    weights |= {name: model.weights[name] for name in weights if not name.startswith("router.")}
    return replace(model, config=config, weights=weights, resume=None)


def resting_on_zero(table: Table, split: Split) -> tuple[int, ...]:
    """Return the channels that often lie at zero or near it, and counts that reach it."""
    rows = table.rows_in(split, "train") | table.rows_in(split, "validation")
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
    of_medians = np.maximum(of_like_steps.sum(), of_neighbours.sum())
    return list(compress(channels, of_medians < (1 - MOST_BIAS) * values.sum()))


def fingerprint(dataset: Dataset, model: Checkpoint) -> int:
    """Return a number that tells whether a resumed run has the rows that a model was given."""
    parts = [scaled(one, model.scaler) for one in dataset.windows_of(model.config)]
    return checksum(*(array for one in parts for array in (one.values, one.known)))


def note_hazards(start: Job) -> None:
    """Say what will go wrong with constant known values or a clip, before the time is spent."""
    checkpoint, names = start.checkpoint, np.array(start.checkpoint.schema.channels)
    values = start.training.values[start.training.rows_used()]
    is_learned = checkpoint.schema.known and checkpoint.training.epochs
    if is_learned and (constant := start.training.constant_known()).any():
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
        is_sparse = (training.values[training.rows_used()] == 0).mean(0) > _SPARSE
        small = np.quantile(sizes, 0.01, 0, method="lower") / scaler.std
        of_small = np.where(is_sparse, _OF_SPARSE_ENTITY[config.head], _OF_SMALL_ENTITY)
        floors = {
            "units.zero": -scaler.mean / scaler.std,
            "units.share": _OF_LEVEL * variation,
            "units.least": of_small * small,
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


def is_seasonal(given: dict[str, Any], recipe: str) -> bool:
    return bool((RECIPES[recipe] | given).get("head") == "seasonal")


def suited_to_table(table: Table, schema: Schema, given: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that follow from the kind of table, for a model that starts afresh."""
    channels, is_panel = len(schema.channels), len(table.first_ticks) > 1
    is_special = is_panel or schema.known or table.options.pad or given.get("quantiles")
    if channels > 1 and not is_special:
        return {}  # the table that DUET was made for
    suited: dict[str, Any] = {"window_units": True, "feed_forward": channels == 1}
    if schema.known and "quantiles" not in given:  # a band must know a rush hour from a night
        suited |= {"quantiles": GRID, "shows_quantiles": False}
    return suited | {"window_loss": is_panel, "head_dropout": 0.0}


def suited_to_size(windows: int, table: Table) -> dict[str, Any]:
    """Return the linear head's settings that depend on how many windows there are."""
    if table.known and windows >= 8192:  # their steps cost more, and larger ones score as well
        return {"batch_size": 128, "learning_rate": 0.002, "epochs": 40}
    # A short table would otherwise get too few steps before the rate decays.
    return {"batch_size": 32 if windows >= 4096 else 16 if windows >= 1024 else 8}


def suited_to_seasonal(dataset: Dataset, given: dict[str, Any]) -> dict[str, Any]:
    """Return the settings under which the pretrained head is fitted to a table."""
    table, channels = dataset.table, len(dataset.schema.channels)
    season, long_season = seasons(dataset, given)
    suited: dict[str, Any] = _FINE_TUNING | {"season": season, "long_season": long_season}
    suited["batch_size"] = max((32 if dataset.schema.known else 64) // channels, 1)
    is_long = training_rows(table, dataset.schema) >= _MANY_ROWS
    suited |= {"body": channels > 1 and is_long, "patience": 5 if is_long else 2}
    suited["anchor"] = 0.0 if is_long and dataset.schema.known else 0.5
    if not given.get("body", suited["body"]):
        suited |= NO_ROUTER | {"learning_rate": 0.006}
    if not given.get("quantiles"):
        suited |= {"quantiles": GRID, "shows_quantiles": given.get("sums", False)}
        suited["sums"] = given["horizon"] <= MAX_SUMMED
    return suited


def seasons(dataset: Dataset, given: dict[str, Any]) -> tuple[int, int]:
    """Return the rows in the table's season, and in any longer one."""
    season, long_season = dataset.table.axis.seasons
    if dataset.table.axis.frequency is None and "season" not in given:
        season = _strongest_period(dataset)
    if given.get("season", season) != season:
        season, long_season = given["season"], 0
    return season, given.get("long_season", long_season)


def _strongest_period(dataset: Dataset) -> int:
    """Return the lag at which the training rows' changes clearly repeat, or 1 if they do not."""
    table = dataset.table
    rows = pd.DataFrame(table.values[table.rows_in(dataset.schema.split, "train")][-8192:, :32])
    changes = (rows.rolling(2).mean() - rows.rolling(16).mean()).rank(pct=True).fillna(0.5) - 0.5
    power = np.abs(np.fft.rfft(changes - changes.mean(), 2 * len(rows) or 2, 0)) ** 2
    likeness = np.fft.irfft(power.sum(1))[: min(len(rows) // 3, _LONGEST_WEEK // 2)]
    # A peak counts by how far it rises from the trough before it.
    rise = np.minimum(likeness, likeness - np.minimum.accumulate(likeness)) / (likeness[:1] + 1e-9)
    if rise.max(initial=0) < max(0.3, 4 / max(len(rows), 1) ** 0.5):
        return 1
    near_best = np.flatnonzero(rise >= 0.85 * rise.max())[0]  # the first, and not its multiples
    return int(near_best + rise[near_best : near_best * 3 // 2 + 1].argmax())


def seasonal_lookback(dataset: Dataset, given: dict[str, Any]) -> int:
    """Return as many of the rows that the head can use as the table's longer entities have."""
    steps = dataset.schema.split.rows or dataset.table.steps
    rows = min(np.quantile(np.diff(dataset.table.offsets), 0.75), steps)
    table, training = dataset.table, dataset.table.rows_in(dataset.schema.split, "train")
    if len(gaps := np.flatnonzero(~table.complete[training])):  # windows must fit between them
        rows = min(rows, np.diff(gaps, prepend=-1, append=training.sum()).max() // 2)
    season, long_season = seasons(dataset, given)
    wanted = full_lookback(season, long_season if rows >= long_season + 2 * season else 0)
    rows = max(rows, 2 * season) if rows > season else rows  # padded, it keeps its season
    return int(np.clip(min(rows, wanted), FEWEST_ROWS, MAX_STEPS))


def suited_lookbacks(dataset: Dataset, given: dict[str, Any]) -> list[int]:
    """Return the linear head's lookbacks: whole seasons, which leave most rows as windows."""
    table, horizon = dataset.table, given["horizon"]
    rows, season = training_rows(table, dataset.schema), table.axis.season or 1
    week = 7 * season if table.axis.unit == "time" else season
    wanted = max(_LONGEST, week if week <= _LONGEST_WEEK else 0, min(horizon, _LONGEST_WEEK))
    longest, limit = min(wanted, rows // 4), rows - horizon
    if not table.options.pad:  # a lookback past an entity's length would leave it no forecast
        lengths = np.diff(table.offsets)
        limit = min(limit, lengths[lengths >= _LOOKBACK_SHARES[0] * longest].min(initial=rows))
        longest = min(longest, limit)

    def in_seasons(steps: float) -> int:
        unit = week if steps >= week else season if longest >= 0.75 * season else 1
        whole = max(round(steps / unit), 1) * unit
        return int(max(whole if whole <= max(limit, longest) else steps, 2))

    every = sorted({in_seasons(share * longest) for share in _LOOKBACK_SHARES})
    shortest, *longer = [one for one in every if one >= 2 * season or rows > _MANY_ROWS] or every
    return [shortest, *(one for one in longer if all(dataset.windows(one, horizon, False)))]
