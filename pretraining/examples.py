"""From a simulated table to examples: windows go through the model's own steps, up to its network."""

from functools import lru_cache
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from duet_core.config import ModelConfig
from duet_core.head_config import PRETRAINED, RegressionConfig, WindowConfig
from duet_core.model.features import Features, Reader
from duet_core.model.filling import Filler
from duet_core.model.lags import layout_of, tables_of
from duet_core.model.quantiles import running_mean
from duet_core.model.raw_window import RawWindow
from duet_core.model.seasonal import SeasonalHead
from duet_core.model.window import Window
from duet_core.model.window_tables import TINY
from pretraining.tables import Shape, Table

# The simulator's known values are an offer, which is a category of two, and a number.
_CARDINALITIES = (2, 0)
_BOUND_OF_THE_NUMBER = 5.0
# An outcome counts as at most this many of its window's spreads away, so that its loss is finite.
_FURTHEST_OUTCOME = 1e6


class Examples(NamedTuple):
    """Windows, each with a few of its steps. All is in units of each window's spread."""

    features: Features  # Each window has its own row of `about_window` and of `about_steps`.
    outcomes: Tensor  # [windows, steps]
    total_errors: Tensor  # [windows, steps]: the running mean of the outcomes less the head's mean
    is_at_floor: Tensor  # [windows, steps]: the outcome is zero, on which the window rests
    naive_error: Tensor  # [windows, 1], as are the next two
    share_of_zeros: Tensor
    is_usable: Tensor  # It has a reading that is not zero, and so has units.


class _Blocks(NamedTuple):
    raw: RawWindow
    filler: Filler
    reader: Reader


@lru_cache(maxsize=512)
def _blocks(shape: Shape, has_known: bool, device: torch.device) -> _Blocks:
    cardinalities = _CARDINALITIES if has_known else ()
    head = replace(PRETRAINED, regression=RegressionConfig(columns=len(cardinalities)))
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
        raw.regression.selector = torch.eye(len(cardinalities))
        raw.regression.low = torch.tensor([1, -_BOUND_OF_THE_NUMBER])
        raw.regression.high = torch.tensor([1, _BOUND_OF_THE_NUMBER])
    filler = Filler(WindowConfig(), layout_of(config))
    reader = Reader(head, tables_of(config))
    return _Blocks(raw.to(device), filler.to(device), reader.to(device))


@torch.no_grad()
def examples_of(table: Table, head: SeasonalHead, steps: int) -> Examples:
    """Cut a table's windows, and keep so many random steps of each."""
    shape = table.shape
    device = table.series.device
    history, future, known = _windows(table)
    blocks = _blocks(shape, known is not None, device)
    reading = blocks.raw(history[:, None], known)
    window = reading.window
    filled = blocks.filler(window.values, window.weights)
    features = blocks.reader(filled, window.zero, window)

    unexplained = future if reading.effects is None else future - reading.effects
    outcomes = (unexplained - window.origin - window.offset) / (window.spread + TINY)
    outcomes = outcomes.clamp(-_FURTHEST_OUTCOME, _FURTHEST_OUTCOME)
    # A total's quantiles lie around the running mean of the head's means, which takes every step.
    mean, _ = head(features)
    total_errors = running_mean(outcomes - mean, 1)

    count = len(history)
    chosen = torch.randint(shape.horizon, (count, steps), device=device)
    each = torch.arange(count, device=device)[:, None]
    readings = history.isfinite().sum(1, keepdim=True)
    return Examples(
        features=features._replace(
            step_experts=features.step_experts[each, chosen],
            about_window=features.about_window.expand(count, -1),
            about_steps=features.about_steps[chosen],
        ),
        outcomes=outcomes[each, chosen],
        total_errors=total_errors[each, chosen],
        is_at_floor=((future == 0) & reading.rests_on_zero)[each, chosen],
        naive_error=_naive_error(window, shape.season),
        share_of_zeros=(history == 0).sum(1, keepdim=True) / readings.clamp(min=1),
        is_usable=window.spread > 0,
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
