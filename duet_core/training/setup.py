"""From a user's table and settings to what a run starts from."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from duet_core.config import as_settings, resolve, spelled
from duet_core.data.features import cardinalities, from_columns
from duet_core.data.names import match_key
from duet_core.data.scaler import Scaler
from duet_core.data.schema import Schema
from duet_core.data.splits import Shares, Split
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, listing
from duet_core.scoring.leakage import with_seen_times
from duet_core.table_options import TableOptions
from duet_core.tables import Source, Table, read_table, windows_in
from duet_core.training.checkpoint import Checkpoint, keep_for_parity
from duet_core.training.dataset import (
    fit_scaler,
    schema_of,
    training_windows,
    with_early_rows,
    with_known,
)
from duet_core.training.defaults import suited_to_size, suited_to_table
from duet_core.training.initial import fresh_weights, with_known_bounds
from duet_core.training.outliers import note_far_values
from duet_core.training.soft_targets import SoftTargets

log = logging.getLogger(__name__)

# Settings that may change although the weights, or the whole run, are carried on.
_FREE_TO_FINE_TUNE = {"dropout", "head_dropout", "threshold", "noisy_gating", "non_negative"}
_FREE_TO_RESUME = {"epochs", "patience"}


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The arguments of `train` and `tune` that choose the data."""

    split: Shares | None = None
    rows: int | None = None
    target: Sequence[str] | None = None
    known: Sequence[str] | str | None = None
    calendar: bool = False
    holidays: str | None = None
    table: TableOptions | None = None

    @property
    def known_names(self) -> tuple[str, ...]:
        """The names of the covariate columns."""
        return (self.known,) if isinstance(self.known, str) else tuple(self.known or ())


@dataclass(frozen=True)
class Dataset:
    """A table, and what a model will remember of it."""

    table: Table
    schema: Schema
    earlier: Checkpoint | None = None  # whose weights and scaler are carried on
    _cut: dict[tuple[int, int, bool], tuple[Windows, Windows]] = field(default_factory=dict)

    @classmethod
    def read(
        cls, data: Source, options: DataOptions, earlier: Checkpoint | None, split: Split
    ) -> "Dataset":
        """Read a table for training. `split` applies where the options name none."""
        before = earlier.schema if earlier else None
        if before is not None:
            _check_same_known(before, options)
        table = read_table(data, options.table, before, options.known_names)
        table.check_rows(options.rows)
        split = split.changed(options.split, options.rows)
        if not all(split.shares[:2]):
            raise ConfigError("training needs a training and a validation share above 0 in --split")
        schema = schema_of(table, split, options.target or (before.targets if before else None))
        if before is None and (table.known or options.calendar or options.holidays):
            schema = with_known(schema, table, options.calendar, options.holidays)
        table = replace(table, context=replace(table.context, schema=schema))
        note_far_values(table, split)
        return cls(table, schema, earlier)

    def windows(self, lookback: int, horizon: int, early: bool = False) -> tuple[Windows, Windows]:
        """Return the training and the validation windows. `early` adds padded training windows."""
        key = lookback, horizon, early and not self.table.options.pad
        if key not in self._cut:  # once, so that notes on gaps come once
            split, table = self.schema.split, self.table.for_lookback(lookback)
            training, validation = training_windows(table, lookback, horizon, split, early=key[2])
            self._cut[key] = training, validation
        return self._cut[key]

    @property
    def all_rows(self) -> Split:
        """The split of a refit, which trains on every row."""
        return Split((1.0, 0.0, 0.0), self.schema.split.rows)

    def all_windows(self, lookback: int, horizon: int, early: bool = False) -> Windows:
        """Return the windows that a refit trains on."""
        table = self.table.for_lookback(lookback)
        table = with_early_rows(table, lookback) if early else table
        return windows_in(table, lookback, horizon, self.all_rows, "train")

    def settings(self, given: dict[str, Any]) -> dict[str, Any]:
        """`given`, with the sizes that the table fixes."""
        channels = len(self.schema.channels)
        if given.get("channels", channels) != channels:
            raise ConfigError(
                f"{spelled('channels')} is {given['channels']}, and the table has {channels}"
            )
        return given | {"channels": channels, "known_levels": cardinalities(self.schema.known)}


def _check_same_known(schema: Schema, options: DataOptions) -> None:
    own = [feature.name for feature in from_columns(schema.known)]
    differs = options.known and {*map(match_key, options.known_names)} != {*map(match_key, own)}
    region = schema.holidays.region if schema.holidays else ""
    differs = differs or (options.holidays and options.holidays.upper() != region.upper())
    if differs or (options.calendar and len(own) == len(schema.known)):
        held = listing(feature.name for feature in schema.known) or "none"
        raise ConfigError(
            f"a checkpoint keeps its known values ({held}). For others, train a new model"
        )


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


@dataclass(frozen=True)
class RunSetup:
    """An untrained checkpoint, and its raw windows."""

    checkpoint: Checkpoint
    training: Windows
    validation: Windows
    soft_targets: SoftTargets | None = None  # from an outside teacher


def prepare(dataset: Dataset, given: dict[str, Any], recipe: str) -> RunSetup:
    """Resolve the settings, cut the windows, and make the untrained checkpoint."""
    table, earlier, settings = dataset.table, dataset.earlier, dataset.settings(given)
    suited = {}
    if recipe == "default" and earlier is None:
        suited = suited_to_table(table, dataset.schema, given)
    elif recipe == "default" and earlier:
        suited = {"window_loss": earlier.training.window_loss}
    config, training_config = resolve(suited | settings, recipe)
    early = bool(training_config.augment)
    training, validation = dataset.windows(config.lookback, config.horizon, early)
    if recipe == "default":
        sized = suited_to_size(len(training), len(validation), config.horizon, bool(table.known))
        _, training_config = resolve(sized | suited | settings, recipe)
    if earlier:  # the router and the mask have learned this scaler's units
        scaler = earlier.scaler
        weights = with_known_bounds(earlier.weights, training, scaler, widen=True)
    else:
        scaler = Scaler.identity(config.channels)
        if training_config.scale:
            scaler = fit_scaler(table, dataset.schema.split)
        scaler = scaler.with_known(dataset.schema.known)
        weights = fresh_weights(config, training_config.seed, training, scaler)
    checkpoint = Checkpoint(
        config=config,
        training=training_config,
        weights=weights,
        scaler=scaler,
        schema=with_seen_times(dataset.schema, table, earlier.schema if earlier else None),
        validation=keep_for_parity(validation),
    )
    return RunSetup(checkpoint, training, validation)


def note_hazards(start: RunSetup) -> None:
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
