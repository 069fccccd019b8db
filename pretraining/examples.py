"""From a simulated table to examples, through the steps of the model that precede its network."""

from functools import lru_cache
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.utils._pytree import tree_map

from duet_core.config import ModelConfig
from duet_core.head_config import PRETRAINED, RegressionConfig
from duet_core.model.features import Features, Reader
from duet_core.model.filling import Filler
from duet_core.model.lags import layout_of, tables_of
from duet_core.model.quantiles import running_mean
from duet_core.model.raw_window import RawWindow
from duet_core.model.readings import above_zero
from duet_core.model.seasonal import SeasonalHead
from duet_core.model.window import Window
from pretraining.tables import Shape, Table

# The simulator's known values are an offer, which is a category of two, and a number.
_CARDINALITIES = (2, 0)
_BOUND_OF_THE_NUMBER = 5.0
# An outcome counts as at most this many of its window's spreads away, so that its loss is finite.
_FURTHEST_OUTCOME = 1e6
# Beyond so many repeats of a few long windows, the head would learn them by heart.
_MOST_REPEATS = 16
# On a CPU, windows are read in parts of so many cells, which stay in its cache. A step of the
# horizon takes as much room as this many rows of history.
_CELLS_IN_CACHE = 160_000
_CELLS_PER_STEP = 6


class Examples(NamedTuple):
    """Windows, each with a few of its steps. All is in units of each window's spread."""

    features: Features  # Each window has its own row of `about_window` and of `about_steps`.
    outcomes: Tensor  # [windows, steps]
    total_errors: Tensor  # [windows, steps]: the running mean of the outcomes less the head's mean
    is_at_floor: Tensor  # [windows, steps]: the outcome is zero, on which the window rests
    naive_error: Tensor  # [windows, 1], as are the next two
    share_of_zeros: Tensor
    is_usable: Tensor  # It has a reading.


class _Blocks(NamedTuple):
    """The steps of the model that precede its network, for one shape."""

    raw: RawWindow
    filler: Filler
    reader: Reader


@lru_cache(maxsize=512)
def _blocks(shape: Shape, has_known: bool, device: torch.device) -> _Blocks:
    cardinalities = _CARDINALITIES if has_known else ()
    features = tuple(range(len(cardinalities)))
    head = replace(PRETRAINED, regression=RegressionConfig(features=features))
    config = ModelConfig(
        **shape._asdict(),
        channels=1,
        head="seasonal",
        body=False,
        window_units=True,
        quantiles=head.grid,
        cardinalities=cardinalities,
        head_config=head,
    )
    raw = RawWindow(config)
    if raw.regression is not None:
        # The stored coefficients stay at zero, so each window finds the effects by itself.
        raw.regression.low = torch.tensor([1, -_BOUND_OF_THE_NUMBER])
        raw.regression.high = torch.tensor([1, _BOUND_OF_THE_NUMBER])
    filler = Filler(raw.window_config, layout_of(config))
    reader = Reader(head, tables_of(config))
    return _Blocks(raw.to(device), filler.to(device), reader.to(device))


@torch.no_grad()
def examples_of(table: Table, head: SeasonalHead, count: int, steps: int) -> Examples:
    """Return about `count` examples of a table, each with so many random steps.

    A table with fewer windows than that gives each several times, with other steps.
    """
    windows = len(table.chosen)
    repeats = min(max(round(count / windows), 1), _MOST_REPEATS)
    cells_per_window = table.shape.lookback + _CELLS_PER_STEP * table.shape.horizon
    size = windows if table.series.is_cuda else max(_CELLS_IN_CACHE // cells_per_window, 1)
    parts = []
    for first in range(0, windows, size):
        part = slice(first, first + size)
        some = table._replace(
            chosen=table.chosen[part],
            starts=table.starts[part],
            lengths=table.lengths[part],
            slips=table.slips[part],
        )
        parts.append(_examples(some, head, repeats, steps))
    examples: Examples = tree_map(lambda *columns: torch.cat(columns), *parts)
    return examples


def _examples(table: Table, head: SeasonalHead, repeats: int, steps: int) -> Examples:
    shape = table.shape
    device = table.series.device
    history, future, known = _windows(table)
    blocks = _blocks(shape, known is not None, device)
    reading = blocks.raw(history[:, None], known)
    window = reading.window
    filled = blocks.filler(window.values, window.weights)
    features = blocks.reader(filled, window.zero, window)

    unexplained = future if reading.effects is None else future - reading.effects
    outcomes = (unexplained - window.origin - window.offset) / above_zero(window.band_unit)
    outcomes = outcomes.clamp(-_FURTHEST_OUTCOME, _FURTHEST_OUTCOME)
    # A total's quantiles lie around the running mean of the head's means, which takes every step.
    mean, _ = head(features)
    total_errors = running_mean(outcomes - mean, 1)

    # `each` has every example's window, and `chosen` has its steps.
    each = torch.arange(len(history), device=device).repeat(repeats)
    chosen = torch.randint(shape.horizon, (len(each), steps), device=device)
    cells = (each[:, None], chosen)
    readings = history.isfinite().sum(1, keepdim=True)
    share_of_zeros = (history == 0).sum(1, keepdim=True) / readings.clamp(min=1)
    return Examples(
        features=Features(
            level=features.level[each],
            unit=features.unit[each],
            statistics=features.statistics[each],
            window_experts=features.window_experts[each],
            step_experts=features.step_experts[cells],
            about_window=features.about_window.expand(len(each), -1),
            about_steps=features.about_steps[chosen],
        ),
        outcomes=outcomes[cells],
        total_errors=total_errors[cells],
        is_at_floor=((future == 0) & reading.rests_on_zero)[cells],
        naive_error=_naive_error(window, shape.season)[each],
        share_of_zeros=share_of_zeros[each],
        is_usable=~reading.is_void[each],
    )


def _windows(table: Table) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return each window's history with its NaNs, its future, and any known values."""
    lookback = table.shape.lookback
    length = lookback + table.shape.horizon
    rows = table.series.unfold(1, length, 1)[table.chosen, table.starts]
    history, future = rows.split([lookback, table.shape.horizon], 1)
    age = torch.arange(lookback, 0, -1, device=rows.device)
    is_absent = table.is_absent.unfold(1, lookback, 1)[table.chosen, table.starts]
    history = history.masked_fill(is_absent | (age > table.lengths[:, None]), torch.nan)
    size = history.abs().nanmean(1, keepdim=True)
    history[:, -table.slips.shape[1] :] += size * table.slips
    if table.known is None:
        return history, future, None
    return history, future, table.known.unfold(1, length, 1)[table.chosen, table.starts].mT


def _naive_error(window: Window, season: int) -> Tensor:
    """Return the mean change over a season, by which users scale their scores.

    A window too short to show one counts as if it had one pair of readings a spread apart.
    """
    pairs = window.weights[:, season:] * window.weights[:, :-season]
    changes = (window.values[:, season:] - window.values[:, :-season]).abs()
    return ((pairs * changes).sum(1, keepdim=True) + 1) / (pairs.sum(1, keepdim=True) + 1)
