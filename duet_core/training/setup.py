"""From a user's table and settings to a job, and the weights that it starts from."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from duet_core.config import ModelConfig, as_settings, resolve, spelled
from duet_core.data.arrays import Floats, checksum
from duet_core.data.features import cardinalities
from duet_core.data.schema import Scaler
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, listing
from duet_core.model.duet import Duet
from duet_core.training.batches import scaled
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.dataset import Dataset, fit_scaler
from duet_core.training.defaults import suited_to_size, suited_to_table
from duet_core.training.fitting import Job

log = logging.getLogger(__name__)

# Settings that may change although the weights, or the whole run, are carried on.
_FREE_TO_FINE_TUNE = {"dropout", "head_dropout", "threshold", "noisy_gating", "non_negative"}
_FREE_TO_RESUME = {"epochs", "patience"}
StateDict = dict[str, torch.Tensor]

# A flat window's spread, as shares of the usual variation at its level and of a small entity's.
_OF_LEVEL, _OF_SMALL_ENTITY = 0.03, 0.02
_MARGIN = 0.25  # of a known number's range, beyond which its effect grows no further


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
    if recipe == "default" and earlier:
        settings = {"window_loss": earlier.training.window_loss} | settings
    elif recipe == "default":
        settings = suited_to_table(table, schema, given) | settings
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
    return Job(replace(model, began_with=began_with), training, validation)


def fingerprint(dataset: Dataset, model: Checkpoint) -> int:
    """Return a number that tells whether a resumed run has the rows that a model was given."""
    parts = [scaled(one, model.scaler) for one in dataset.windows_of(model.config, model.training)]
    return checksum(*(array for one in parts for array in (one.values, one.known)))


def note_hazards(start: Job) -> None:
    """Say what will go wrong with counts and constant covariates, before the time is spent."""
    checkpoint, names = start.checkpoint, np.array(start.checkpoint.schema.channels)
    values = start.training.values[start.training.rows_used()]
    is_target = np.isin(names, checkpoint.schema.targets or names)
    is_flag = ((values == 0) | (values == 1)).all(0)
    sparse = ((values == 0).mean(0) > 0.5) & is_target & (~is_flag | is_flag.all())
    if sparse.any() and checkpoint.training.loss != "mse":
        log.warning(
            "most values of %s are zero. This loss aims at the median, so the forecasts will add "
            "up to too little; --loss mse aims at the mean",
            listing(names[sparse]),
        )
    if checkpoint.schema.known and (constant := start.training.constant_covariates()).any():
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
    """Return untrained weights for raw windows. A covariate that never varies has no effect."""
    weights = seeded_weights(config, seed)
    if config.cardinalities:
        weights["known.numbers.weight"][:, torch.from_numpy(training.constant_covariates())] = 0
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
    seen = scaler.known.scale(training.known[training.rows_used()])
    margin = _MARGIN * np.ptp(seen, axis=0)
    low, high = _tensor(seen.min(0) - margin), _tensor(seen.max(0) + margin)
    if widen:
        low, high = low.minimum(weights["known.low"]), high.maximum(weights["known.high"])
    return weights | {"known.low": low, "known.high": high}


def _tensor(values: Floats) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32)
