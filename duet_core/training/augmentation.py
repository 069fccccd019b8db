"""More windows than a table has: mixed, simulated and cropped ones, drawn afresh for each batch."""

from typing import NamedTuple

import numpy as np

from duet_core.data.arrays import Floats, Integers
from duet_core.data.padding import FEWEST_ROWS, pad_start
from duet_core.data.windows import Windows
from duet_core.training.simulation import Simulator, season_shapes

SIZE_SHARE = 0.2  # of an entity's spread, which is added to a window's to give its unit
_REAL_MIX, _SIMULATED_MIX = 0.7, 0.4  # the most that is added to a window, in its own spreads
_MIXED, _CROPPED = 0.7, 0.15  # shares of the windows
_MOST_SIMULATED, _SIMULATED_VALUES = 32_768, 2**22


class Sample(NamedTuple):
    """A batch of windows as arrays. NaN marks an outcome that is not known."""

    history: Floats
    known: Floats | None
    outcomes: Floats
    sizes: Floats  # the spread of each window's entity, [batch, 1, channels]


class Augmenter:
    """Varies batches of `windows`, in whatever units those have.

    A share of each batch is `simulated`, and if that is above 0 the rest are mixed with others.
    With `crops`, some histories are cut short and padded, as a young entity's are.
    """

    def __init__(self, windows: Windows, simulated: float, crops: bool, seed: int) -> None:
        self._windows, self._simulated, self._crops = windows, simulated, crops
        self._sizes = windows.entity_sizes()
        if simulated:
            steps = windows.lookback + windows.horizon
            histories = windows.drawn(256).past().transpose(0, 2, 1).reshape(-1, windows.lookback)
            # A made-up season would contradict the calendar, so with covariates there is none.
            shapes = season_shapes(histories, windows.season) if windows.known is None else None
            count = min(_MOST_SIMULATED, _SIMULATED_VALUES // steps)
            simulator = Simulator(count, steps, np.random.default_rng(seed))
            self._pool = simulator.series(shapes).astype(np.float32)

    def sample(self, which: Integers, random: np.random.Generator) -> Sample:
        """Return these windows, varied."""
        batch = self._windows[which]
        lookback, sizes = batch.lookback, self._sizes[batch.entities(), None]
        rows = np.concatenate([batch.past(), batch.outcomes()], 1)
        if self._simulated:
            rows, sizes = self._mixed(rows, sizes, random)
        history = rows[:, :lookback]
        if self._crops:
            real = batch.real_rows()
            shorter = FEWEST_ROWS * (real / FEWEST_ROWS) ** random.random(len(real))
            real = np.where(random.random(len(real)) < _CROPPED, shorter.astype(np.int64), real)
            history = pad_start(history, np.maximum(real, 1), batch.season)
        return Sample(history, batch.covariates(), rows[:, lookback:], sizes)

    def _mixed(
        self, rows: Floats, sizes: Floats, random: np.random.Generator
    ) -> tuple[Floats, Floats]:
        windows, (count, _, channels) = self._windows, rows.shape
        mean, spread = _moments(rows[:, : windows.lookback])

        def simulated() -> Floats:
            return self._pool[random.integers(len(self._pool), size=(count, channels))].swapaxes(
                1, 2
            )

        def amount(most: float) -> Floats:
            shares = random.random((2, count, 1, 1), np.float32)
            return np.asarray(most * shares[0] * (shares[1] < _MIXED))

        rows = rows + amount(_SIMULATED_MIX) * simulated() * spread
        if windows.known is not None:  # another window's changes would have other causes
            return rows, sizes
        others = windows[random.integers(len(windows), size=(count,))]
        other = np.concatenate([others.past(), others.future()], 1)
        other_mean, other_spread = _moments(other[:, : windows.lookback])
        other_unit = other_spread + SIZE_SHARE * self._sizes[others.entities(), None]
        rows = rows + amount(_REAL_MIX) * (other - other_mean) / other_unit * spread

        # A simulated window takes the place, the level and the size of a real one.
        replaced, unit = random.random((count, 1, 1)) < self._simulated, spread + SIZE_SHARE * sizes
        return np.where(replaced, mean + simulated() * unit, rows), np.where(replaced, unit, sizes)


def _moments(history: Floats) -> tuple[Floats, Floats]:
    return history.mean(1, keepdims=True), history.std(1, keepdims=True)
