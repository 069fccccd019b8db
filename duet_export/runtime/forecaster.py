"""The class that applications embed."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from duet_core.config import MAX_STEPS
from duet_core.data.arrays import Float32
from duet_core.data.intervals import Intervals
from duet_core.errors import BackendError, ConfigError, DataError
from duet_export.runtime.loading import ModelFile, ModelSource
from duet_export.runtime.runner import Runner

if TYPE_CHECKING:
    from duet_core.data.options import TableOptions

log = logging.getLogger(__name__)

_FLOAT32 = np.dtype(np.float32)
_BLOCK_VALUES = 2**19  # of input or output, converted and checked at a time


class Forecaster:
    """A loaded model. Make one with `load`; it is safe to share between threads and to pickle."""

    def __init__(self, file: ModelFile, device: str | None, threads: int | None) -> None:
        runner, self._metadata = file.open(device, threads)
        self._runner: Runner | None = runner
        self._file, self._threads = file, threads
        self._device = device or file.default_device
        self._scaler = self._metadata.scaling
        config = self._metadata.model
        self._shape = config.lookback, config.channels
        per_window = max(config.lookback, config.horizon) * config.channels
        self._block = max(_BLOCK_VALUES // per_window, 64)
        if self._device != "cpu":
            try:
                self.self_test()
            except BaseException:
                self.close()
                raise

    @classmethod
    def load(
        cls,
        model: ModelSource,
        *,
        device: str | None = None,
        threads: int | None = None,
        metadata: ModelSource | None = None,
    ) -> Self:
        """Load an ONNX file, an engine or a checkpoint, from a path or from bytes.

        `device` is "cpu" (the default, except for engines), "cuda" or "cuda:N". `threads` is for
        ONNX Runtime on a CPU. `metadata` is an engine's JSON file, if it is not beside the engine.
        """
        return cls(ModelFile.read(model, metadata), device, threads)

    @property
    def channels(self) -> tuple[str, ...]:
        """The channels' names, in the order of an array's last axis."""
        return self._metadata.table.channels

    @property
    def lookback(self) -> int:
        return self._metadata.model.lookback

    @property
    def horizon(self) -> int:
        return self._metadata.model.horizon

    @property
    def frequency(self) -> str | None:
        return self._metadata.table.frequency

    def predict(self, history: ArrayLike, horizon: int | None = None) -> Float32:
        """Forecast from `[batch, rows, channels]` or `[rows, channels]`, in raw units.

        The last `lookback` rows are used. A `horizon` past the model's own rolls forward.
        """
        windows, single = self._windows(history)
        if horizon is None and 0 < len(windows) <= self._block:  # the usual call, kept short
            return self._forecast(windows, 0)[0] if single else self._forecast(windows, 0)
        steps = self.horizon if horizon is None else self._steps(horizon)
        if steps > self.horizon:
            log.warning(
                "steps past %d are forecast from earlier forecasts, and are less reliable",
                self.horizon,
            )
        forecast = np.empty((len(windows), steps, len(self.channels)), np.float32)
        for start in range(0, len(windows), self._block):
            block = slice(start, start + self._block)
            self._roll(windows[block], forecast[block], start)
        return forecast[0] if single else forecast

    def predict_interval(
        self, history: ArrayLike, level: float, horizon: int | None = None
    ) -> tuple[Float32, Float32]:
        """The lower and upper bounds that should hold `level` percent of outcomes."""
        self._intervals([level], horizon)
        return self._bounds(history, self.predict(history, horizon), level)

    def predict_df(
        self,
        frame: Any,
        *,
        horizon: int | None = None,
        level: float | Sequence[float] | None = None,
        target: str | Sequence[str] | None = None,
        id_column: str | None = None,
        time_column: str | None = None,
        table: "TableOptions | None" = None,
    ) -> Any:
        """Forecast past the end of a pandas or Polars frame, or of the table at a path.

        Returns a wide frame of the same library (pandas for a path) with future timestamps.
        """
        from duet_export.runtime.frames import predict_frame

        return predict_frame(self, frame, horizon, level, target, id_column, time_column, table)

    def self_test(self) -> dict[str, Any]:
        """Run the model's synthetic self-test. Returns its figures, or raises ParityError."""
        limits, scaler = self._metadata.limits, self._scaler
        max_rms = limits.max_rms if limits else None
        return self._metadata.self_test.run(self._live(), scaler.mean, scaler.std, max_rms)

    def close(self) -> None:
        """Release the model's memory now. Later calls raise BackendError."""
        runner, self._runner = self._runner, None
        if runner is not None:
            runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        # The bytes travel, so the copy works where the file does not exist.
        options = {"device": self._device, "threads": self._threads, "metadata": self._file.sidecar}
        return partial(type(self).load, **options), (self._file.content,)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return (
            f"Forecaster({self._file.name!r}, lookback={self.lookback}, horizon={self.horizon}, "
            f"channels={len(self.channels)}, device={self._device!r})"
        )

    def _live(self) -> Runner:
        if (runner := self._runner) is None:
            raise BackendError("this Forecaster has been closed")
        return runner

    def _windows(self, history: ArrayLike) -> tuple[Any, bool]:
        """A view of the rows that matter, with a batch axis, and whether that was added."""
        if type(history) is not np.ndarray:
            history = _as_array(history)
        if history.dtype.kind not in "fiu":
            raise DataError(f"history must hold floats or integers, got dtype {history.dtype}")
        lookback, channels = self._shape
        if (
            history.ndim not in (2, 3)
            or history.shape[-1] != channels
            or history.shape[-2] < lookback
        ):
            raise DataError(
                f"history must be [batch, rows, {channels}] or [rows, {channels}] with at least "
                f"{lookback} rows, got {list(history.shape)}"
            )
        single = history.ndim == 2
        if history.shape[-2] > lookback:
            history = history[..., -lookback:, :]
        return history[None] if single else history, single

    def _steps(self, horizon: int) -> int:
        if not (isinstance(horizon, int | np.integer) and 1 <= horizon <= MAX_STEPS):
            raise ConfigError(
                f"horizon must be a whole number from 1 to {MAX_STEPS}, got {horizon!r}"
            )
        return int(horizon)

    def _forecast(self, windows: Any, first: int) -> Float32:
        """One run of the model. `first` numbers the windows in messages."""
        if windows.dtype != _FLOAT32:
            with np.errstate(over="ignore"):  # reported below, by name
                windows = windows.astype(np.float32, order="C")
        windows = np.ascontiguousarray(windows)
        forecast = self._live()(windows)
        # Any NaN or infinity reaches its channel's forecast through RevIN's mean, so checking
        # the output covers the input too.
        if np.count_nonzero(np.isfinite(forecast)) < forecast.size:
            raise self._not_finite(windows, forecast, first)
        return forecast

    def _roll(self, windows: Any, forecast: Float32, first: int) -> None:
        """Fill `forecast`, feeding earlier steps back in where it is longer than the horizon."""
        for step in range(0, forecast.shape[1], self.horizon):
            if step:
                windows = np.concatenate([windows, forecast[:, step - self.horizon : step]], 1)
            piece = forecast[:, step : step + self.horizon]
            windows = windows[:, -self.lookback :]
            piece[:] = self._forecast(windows, first)[:, : piece.shape[1]]

    def _not_finite(self, windows: Float32, forecast: Float32, first: int) -> DataError:
        window = int(np.isfinite(forecast).all((1, 2)).argmin())
        size = np.nan_to_num(np.abs(self._scaler.scale(windows[window])), nan=np.inf)
        row, channel = np.unravel_index(size.argmax(), size.shape)
        value = windows[window, row, channel]
        back = row - self.lookback  # as an index from the end
        where = f"channel {self.channels[channel]!r}, window {first + window}, row {back}"
        if np.isfinite(value):
            return DataError(
                f"the forecast is not finite; the most extreme input is {value:g} ({where})"
            )
        return DataError(f"history holds {value} as float32 ({where}). Fill or drop it first")

    def _intervals(self, levels: Sequence[float], horizon: int | None) -> Intervals:
        intervals = self._metadata.intervals
        if intervals is None:
            raise ConfigError(
                "this model has no intervals, as it was imported without validation data. "
                "Import it again with --data and --split"
            )
        if horizon is not None and self._steps(horizon) > self.horizon:
            raise ConfigError(
                f"intervals end at the trained horizon of {self.horizon} steps, since no later "
                "residual was measured. Shorten the horizon, or leave out the level"
            )
        for level in levels:
            intervals.check(level)
        return intervals

    def _bounds(
        self, history: ArrayLike, forecast: Float32, level: float
    ) -> tuple[Float32, Float32]:
        windows, single = self._windows(history)
        half = self._intervals([level], None).half_width(windows, self._scaler, level)
        half = (half[0] if single else half)[..., : forecast.shape[-2], :]
        return (forecast - half).astype(np.float32), (forecast + half).astype(np.float32)


def _as_array(history: Any) -> Any:
    if hasattr(history, "columns"):
        raise DataError("predict takes an array; pass a frame to predict_df, which matches names")
    if isinstance(history, np.ma.MaskedArray):
        return np.ma.filled(history.astype(np.float64), np.nan)
    try:
        return np.asarray(history)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"history is not a rectangular array of numbers: {error}") from error
