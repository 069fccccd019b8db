"""An outside teacher's forecasts of training windows, which are slow to make and so are kept."""

import io
import logging
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from duet_core.data.arrays import Floats
from duet_core.data.forecast import Forecast
from duet_core.data.windows import Windows
from duet_core.errors import DataError
from duet_core.files import PathLike, write_whole
from duet_core.scoring.predictor import Predictor, forecast_batch
from duet_core.training.fitting import checksum

log = logging.getLogger(__name__)

_SECONDS_A_CALL, _SECONDS_BETWEEN_SAVES = 2, 15
_SERIES_TIMED = 8


def labels_path(output: PathLike) -> Path:
    """Return where the teacher's forecasts are kept until a run ends."""
    path = Path(output)
    return path.with_name(f"{path.stem}.teacher.npz")


def checked_forecast(teacher: Predictor, batch: Windows, quantiles: tuple[float, ...]) -> Forecast:
    """Return a teacher's point forecast and, if it gives them all, its quantiles."""
    made = forecast_batch(teacher, batch, quantiles)
    if not isinstance(made, Forecast):
        raise DataError(f"the teacher must return a duet_core.Forecast, not {type(made).__name__}")
    has_all = all(share in made.quantiles for share in quantiles)
    made = Forecast(made.point, {share: made.quantiles[share] for share in quantiles if has_all})
    made = made.apply(lambda one: np.asarray(one, np.float32))
    shape = (len(batch), batch.horizon, batch.values.shape[1])
    for array in (made.point, *made.quantiles.values()):
        if array.shape != shape or not np.isfinite(array).all():
            given = "a value that is not finite" if array.shape == shape else list(array.shape)
            raise DataError(
                "the teacher must give finite arrays of [batch, horizon, channels] = "
                f"{list(shape)}, and it gave {given}"
            )
    return made


@dataclass(frozen=True)
class Labeller:
    """Has a teacher forecast `windows` in their order, and keeps the results in a file."""

    teacher: Predictor
    identity: str  # of the teacher, so that a resumed run never takes another's forecasts
    windows: Windows
    quantiles: tuple[float, ...]
    path: Path

    def seconds_a_window(self) -> float:
        """Time the teacher, which also checks what it returns."""
        checked_forecast(self.teacher, self.windows[:1], self.quantiles)  # a first call is slow
        trial = self.windows[: max(_SERIES_TIMED // self.windows.values.shape[1], 2)]
        began = time.monotonic()
        checked_forecast(self.teacher, trial, self.quantiles)
        return max((time.monotonic() - began) / len(trial), 1e-9)

    def label(self, deadline: float, seconds_a_window: float, resume: bool) -> Forecast:
        """Return the forecast of the first windows, as many as there is time for."""
        parts = self._kept() if resume else []
        done, saved_at = sum(len(part.point) for part in parts), time.monotonic()
        size = int(np.clip(_SECONDS_A_CALL / seconds_a_window, 1, self.windows.batch_size))
        try:
            while done < len(self.windows) and (not parts or time.monotonic() < deadline):
                batch = self.windows[done : done + size]
                parts.append(checked_forecast(self.teacher, batch, self.quantiles))
                done += len(batch)
                if time.monotonic() > saved_at + _SECONDS_BETWEEN_SAVES:
                    saved_at = self._save(parts)
        finally:
            self._save(parts)
        return Forecast.combine(parts, np.concatenate)

    def _key(self) -> str:
        windows = self.windows
        data = checksum(windows.values, windows.known, windows.starts)
        return repr((self.identity, windows.lookback, windows.horizon, self.quantiles, data))

    def _save(self, parts: list[Forecast]) -> float:
        if parts:
            made, buffer = Forecast.combine(parts, np.concatenate), io.BytesIO()
            np.savez(buffer, key=self._key(), arrays=[made.point, *made.quantiles.values()])
            write_whole(self.path, buffer.getbuffer())
        return time.monotonic()

    def _kept(self) -> list[Forecast]:
        if not self.path.exists():
            return []
        try:
            with np.load(self.path) as kept:
                arrays: list[Floats] = list(kept["arrays"]) if kept["key"] == self._key() else []
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            arrays = []
        if not arrays:
            log.warning(
                "%s is damaged, or of another teacher or table; labelling afresh", self.path
            )
            return []
        log.info("took %s of the teacher's forecasts from %s", f"{len(arrays[0]):,}", self.path)
        return [Forecast(arrays[0], dict(zip(self.quantiles, arrays[1:], strict=False)))]
