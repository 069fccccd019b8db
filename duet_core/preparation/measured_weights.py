"""The weights that are measured on a table, and that training never changes."""

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.arrays import Booleans, Floats
from duet_core.data.limits import MARGIN, rounded_outward
from duet_core.data.regression import StoredRegression, fit_regression
from duet_core.data.schema import Scaler, Split
from duet_core.data.windows import Windows
from duet_core.preparation.array_model import ArrayWeights
from duet_core.preparation.dataset import Dataset
from duet_core.tables import known_values

# A flat window is given a spread, so that dividing by it does not magnify rounding. It is this
# share of how much entities at its level usually vary, and this share of a small entity's spread.
_OF_USUAL_VARIATION = 0.03
_OF_SMALL_ENTITY = 0.02
_SMALL_ENTITY_QUANTILE = 0.01

# With this share of zeros a flat window is no sign of calm, so it gets a much larger spread.
_ZEROS_WHEN_SPARSE = 0.3
_OF_SMALL_SPARSE_ENTITY = 1.5

# An entity without zeros counts as if it had this share of them, so that a table of only such
# entities has a usual size too.
_LEAST_SHARE_OF_ZEROS = 1e-4
# An exported file holds the usual size, so it is rounded to this scale and shows no cell.
_SIZES_PER_DOUBLING = 4


def spread_floors(training: Windows, scaler: Scaler) -> ArrayWeights:
    """Return the floor under a window's spread, as the weights of a linear model's units."""
    means, _ = training.entity_moments()
    is_present = ~np.isnan(means[:, 0])
    spreads = training.entity_sizes()[is_present]
    levels = np.maximum(np.abs(means[is_present]), spreads)
    usual_variation = np.median(spreads / levels, axis=0)

    zeros = (training.values[training.rows_used()] == 0).mean(axis=0)
    of_small = np.where(zeros > _ZEROS_WHEN_SPARSE, _OF_SMALL_SPARSE_ENTITY, _OF_SMALL_ENTITY)
    small_spread = np.quantile(spreads, _SMALL_ENTITY_QUANTILE, axis=0, method="lower")
    floors = {
        "units.zero": -scaler.mean / scaler.std,
        "units.share": _OF_USUAL_VARIATION * usual_variation,
        "units.least": of_small * (small_spread / scaler.std),
    }
    return {name: floor[:, None].astype(np.float32) for name, floor in floors.items()}


def usual_size(dataset: Dataset, split: Split) -> Floats:
    """Return how large each channel's readings are when they are not zero, in the training part.

    It sizes the bands of a window of zeros. So an entity counts by its share of zeros, and a new
    item that has not sold yet is taken for one of the slow sellers. It is 0 if all readings are.
    """
    table = dataset.sampled_table
    sizes = np.abs(table.values)
    sizes[~table.rows_in(split, "train")] = np.nan

    def of_entities(cells: Floats | Booleans) -> Floats:
        return np.add.reduceat(cells, table.offsets[:-1], dtype=np.float64)

    zeros = of_entities(sizes == 0)
    others = of_entities(sizes > 0)
    share_of_zeros = zeros / np.maximum(zeros + others, 1)
    weights = np.where(others > 0, np.maximum(share_of_zeros, _LEAST_SHARE_OF_ZEROS), 0)
    total = weights.sum(axis=0)

    # The mean is of logarithms, so that neither a burst nor a few giants set it.
    logs = of_entities(np.log2(np.where(sizes > 0, sizes, 1))) / np.maximum(others, 1)
    mean_log = (weights * logs).sum(axis=0) / np.maximum(total, _LEAST_SHARE_OF_ZEROS)
    rounded_log = np.round(mean_log * _SIZES_PER_DOUBLING) / _SIZES_PER_DOUBLING
    return np.where(total > 0, np.exp2(rounded_log), 0)


def regression_on_known(
    dataset: Dataset, config: ModelConfig, split: Split
) -> StoredRegression | None:
    """Regress the channels on any known values, over the training part of `split`."""
    table = dataset.sampled_table
    known = known_values(table)
    if known is None or not config.known_regression:
        return None
    rows = table.rows_in(split, "train")
    lengths = np.add.reduceat(rows, table.offsets[:-1], dtype=np.int64)
    offsets = np.concatenate([[0], np.cumsum(lengths[lengths > 0])])
    return fit_regression(
        table.values[rows],
        known[rows],
        offsets,
        dataset.schema.known,
        season=config.season,
        lookback=config.lookback,
    )


def known_bounds(training: Windows, scaler: Scaler) -> ArrayWeights:
    """Return the bounds of each known number, which lie a margin beyond these windows' values."""
    assert training.known is not None
    assert scaler.known is not None
    columns = training.known[training.rows_used()].T
    ranges = [
        rounded_outward(float(np.nanmin(column)), float(np.nanmax(column))) for column in columns
    ]
    least, most = scaler.known.scale(np.transpose(ranges))
    margin = MARGIN * (most - least)
    return {
        "known.low": (least - margin).astype(np.float32),
        "known.high": (most + margin).astype(np.float32),
    }
