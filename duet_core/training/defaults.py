"""The default recipe's settings that depend on the table. Whatever the user gives wins."""

import logging
from typing import Any

import numpy as np

from duet_core.data.schema import Schema
from duet_core.errors import DataError
from duet_core.tables import Table
from duet_core.training.dataset import Dataset

log = logging.getLogger(__name__)

# On hold-outs, one expert forecast as well as four, both as a student and on short tables.
NO_ROUTER = {"experts": 1, "top_k": 1, "router_width": 1}

_SHORT_ROWS = 2000  # in the training part of the median entity
_SPARSE = 0.3  # the share of zeros at which counts are too sparse to mix
_SERIES_IN_A_BATCH = 192
_COST_OF_COVARIATES = 5  # their network takes as long as so many channels do
# With so many real windows, times channels, half of a batch is simulated.
_AS_MANY_SIMULATED = 3000
_ONE_CYCLE = {"schedule": "cosine", "learning_rate": 0.003, "weight_decay": 0.05, "patience": 100}
_ONE_CYCLE |= {"average_epochs": 0.0, "dropout": 0.0, "head_dropout": 0.0}
_LONGEST, _LONGEST_WEEK = 512, 1024
_LOOKBACK_SHARES = (0.19, 0.37, 0.67, 1.0)  # of the longest lookback
_SHARES_OF_SHORT, _MOST_OF_SHORT = (0.5, 0.75, 1.0), 0.6


def training_rows(table: Table, schema: Schema) -> int:
    """Return the length of the median entity's training part."""
    rows = np.bincount(table.entity_of_row, table.rows_in(schema.split, "train"))
    return int(np.median(rows[rows > 0])) if rows.any() else 0


def can_be_varied(table: Table, schema: Schema, given: dict[str, Any]) -> bool:
    """Tell whether the series can be mixed with others, and with simulated ones."""
    if "epochs" in given:  # which counts passes over the table as it is
        return False
    values = table.values[table.rows_in(schema.split, "train")]
    return not (values.size and (values == 0).mean() > _SPARSE)


def is_varied(table: Table, schema: Schema, given: dict[str, Any]) -> bool:
    """Tell whether the series are too short to learn from alone, and can be varied."""
    return training_rows(table, schema) < _SHORT_ROWS and can_be_varied(table, schema, given)


def suited_to_table(table: Table, schema: Schema, given: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that follow from the kind of table, for a model that starts afresh."""
    channels, is_panel = len(schema.channels), len(table.first_ticks) > 1
    varies = is_varied(table, schema, given)
    is_plain = channels > 1 and not (is_panel or schema.known or table.options.pad)
    if is_plain and not (varies or given.get("quantiles")):
        return {}  # the table that DUET was made for
    suited: dict[str, Any] = {"window_units": True, "feed_forward": channels == 1}
    suited |= {"known_level": not is_panel, "window_loss": is_panel, "head_dropout": 0.0}
    if varies:
        suited |= suited_to_varying(table, schema, given)
    if varies and table.known:  # they tell the rows apart, which are then soon learned by heart
        suited |= {"epoch_steps": 100, "tie_tolerance": 0.05}
    return suited


def suited_to_varying(table: Table, schema: Schema, given: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a small model that learns from varied windows, in one cycle."""
    channels = len(schema.channels)
    series = int(table.rows_in(schema.split, "train").sum()) * channels
    simulated = max(_AS_MANY_SIMULATED / (_AS_MANY_SIMULATED + series), 0.3)
    windows = _SERIES_IN_A_BATCH // (channels + _COST_OF_COVARIATES * bool(schema.known))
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
    short = recipe == "default" and is_varied(table, dataset.schema, given)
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
