"""The class that applications embed."""

import hashlib
import importlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from duet_core.data.arrays import (
    FORECAST,
    HISTORY,
    QUANTILES,
    SUM_QUANTILES,
    Float32,
    interval_quantiles,
    named,
)
from duet_core.data.encoding import encode_known
from duet_core.data.limits import InputCheck
from duet_core.errors import BackendError, ConfigError
from duet_core.extras import require_extras
from duet_core.files import PathLike, check_plot, check_writable, staged, write_whole
from duet_export.backends.gpu.dlpack import gpu_of
from duet_export.backends.registry import open_model
from duet_export.backends.runner import LoadedModel
from duet_export.formats.file import ModelFile, ModelSource, sidecar_path
from duet_export.formats.metadata import SelfTestResult
from duet_export.runtime import arrays, bounds

if TYPE_CHECKING:
    from duet_export.runtime.frames import TableForecast


class Forecaster:
    """A loaded model. Make one with `load`; it is safe to share between threads and to pickle."""

    def __init__(
        self, file: ModelFile, device: str | None, threads: int | None, **chosen: Any
    ) -> None:
        model, self._chosen = open_model(file, device, threads, **chosen), chosen
        self._model: LoadedModel | None = model
        self._metadata, self._device = model.metadata, model.device
        self._file, self._threads, self._check = file, threads, InputCheck(model.metadata.task)
        config, table = model.metadata.model, model.metadata.table
        self.channels = table.channels  # their names, in the order of an array's last axis
        self.known = tuple(one.name for one in table.known)  # likewise
        self.lookback, self.horizon = config.lookback, config.horizon
        self.frequency = table.frequency  # such as "h"; None if the table had no dates
        self.quantiles = config.quantiles  # in rising order; a point model has none
        self.precision = model.metadata.precision
        self.version = model.metadata.written_by  # the release that wrote the file

    @classmethod
    def load(
        cls,
        model: ModelSource,
        *,
        device: str | None = None,
        threads: int | None = None,
        metadata: ModelSource | None = None,
        trust: bool = False,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        session_options: Any = None,
    ) -> Self:
        """Load an ONNX file, an engine, a library or a checkpoint, from a path or from bytes.

        `device` is "cpu" (the default, except for engines), "cuda" or "cuda:N". `threads` is for
        a CPU. `metadata` is an engine's JSON file, if it is not beside the engine. A compiled
        library is code, so it loads only with `trust`. `providers` and `session_options` are ONNX
        Runtime's; with either, the self-test runs now.
        """
        given = {"providers": providers, "session_options": session_options}
        chosen = {name: one for name, one in given.items() if one}
        return cls(ModelFile.read(model, metadata, trust), device, threads, **chosen)

    @cached_property
    def checksum(self) -> str:
        """The SHA-256 of the file, as `sha256sum` prints it."""
        return hashlib.sha256(self._file.content).hexdigest()

    def encode_known(
        self, columns: Mapping[str, ArrayLike] | None = None, *, times: Any = None
    ) -> Float32:
        """The `known` array, from the known columns by name and, for a calendar, the times."""
        return encode_known(self._metadata.table, {} if columns is None else columns, times)

    def predict(
        self,
        history: ArrayLike,
        horizon: int | None = None,
        *,
        known: ArrayLike | None = None,
        fill: bool = False,
    ) -> Float32:
        """Forecast from `[batch, rows, channels]` or `[rows, channels]`, in raw units.

        The last `lookback` rows are used. A `horizon` past the model's own rolls forward. A
        DLPack array on the model's GPU stays there, and so does its forecast. `known` has the
        history's rows, and then the steps to forecast. `fill` carries the last reading over a NaN.
        """
        given = named(history, known)
        if type(history) is not np.ndarray and gpu_of(history) is not None:
            from duet_export.runtime import on_device

            if fill:
                raise ConfigError("fill=True takes arrays on the host, and this one is on a GPU")
            return on_device.predict(loaded_model(self), given, horizon)  # type: ignore[no-any-return]
        return self._forecast(given, horizon, fill)

    def predict_interval(
        self,
        history: ArrayLike,
        level: float,
        horizon: int | None = None,
        *,
        known: ArrayLike | None = None,
        fill: bool = False,
    ) -> tuple[Float32, Float32]:
        """The lower and upper bounds that should hold `level` percent of outcomes."""
        if bounds.as_levels(level) != [level]:
            raise ConfigError(f"predict_interval takes one level, such as 80; got {level!r}")
        bounds.check_levels(self._metadata, [level], horizon)
        quantile_levels = interval_quantiles([level])
        both = self._forecast(named(history, known), horizon, fill, QUANTILES, quantile_levels)
        return both[..., 0, :, :], both[..., 1, :, :]

    def predict_quantiles(
        self,
        history: ArrayLike,
        quantiles: Sequence[float] | None = None,
        horizon: int | None = None,
        *,
        known: ArrayLike | None = None,
        fill: bool = False,
        sums: bool = False,
    ) -> Float32:
        """Return `[batch, quantiles, horizon, channels]`: the learned ones, or any between them.

        With `sums`, step `h` is for the total of steps 1 to `h`.
        """
        quantile_levels = bounds.chosen_quantiles(self._metadata, quantiles, horizon, sums)
        as_learned, output = quantiles is None and not fill, SUM_QUANTILES if sums else QUANTILES
        others = () if as_learned else quantile_levels
        return self._forecast(named(history, known), horizon, fill, output, others)

    def predict_df(self, frame: Any, **keywords: Any) -> Any:
        """Forecast past the end of a pandas or Polars frame, or of the table at a path.

        Returns a frame of the same library (pandas for a path) with future timestamps. The keywords
        are `horizon`, `level`, `quantiles`, `sums`, `target`, and table options such as `fill`.
        `future` has the known columns for those times, unless `frame` ends in such rows.
        """
        return table_forecast(self, frame, **keywords).like(frame)

    def explain(self, frame: Any, *, plot: Any = None, force: bool = False, **keywords: Any) -> Any:
        """Split what `predict_df` forecasts into its level, its season and its known columns.

        The frame has a row for each channel and step. `plot` names a picture to draw of it.
        """
        result = table_forecast(self, frame, **keywords)
        parts = result.explained()
        if plot is not None:
            check_plot(plot, frame, force=force)
            plots().plot_parts(parts, plot)
        return result.like(frame, parts)

    def plot(self, frame: Any, *, level: Any = 80, **keywords: Any) -> Any:
        """Return a matplotlib Figure of the history, and of what `predict_df` forecasts."""
        return plots().plot_forecast(table_forecast(self, frame, level=level, **keywords))

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write the model's file, which for `fit`'s model is a verified ONNX file."""
        file = self._file
        check_writable(path, kind=file.kind.replace("onnx", "ONNX file"), force=force)
        with staged(sidecar_path(path), file.sidecar) if file.sidecar else nullcontext():
            write_whole(path, file.content, 0o600 if file.kind == "checkpoint" else 0o777)

    def self_test(self) -> SelfTestResult:
        """Run the model's synthetic self-test. Returns its figures, or raises ParityError."""
        return loaded_model(self).self_test()

    def close(self) -> None:
        """Release the model's memory now. Later calls raise BackendError."""
        model, self._model = self._model, None
        if model is not None:
            model.runner.close()

    def _forecast(
        self,
        given: dict[str, Any],
        horizon: int | None,
        fill: bool,
        output: str = FORECAST,
        quantile_levels: Sequence[float] = (),
    ) -> Float32:
        """Return one output. `quantile_levels` names others than the model's own quantiles."""
        model, steps = loaded_model(self), arrays.count_steps(self._metadata, horizon)
        inputs, single, observed, real = arrays.as_inputs(
            self._metadata, self._check, given, steps, fill
        )
        if real is not None and output != FORECAST:  # a padded history's bands are wider
            quantile_levels = quantile_levels or self.quantiles
        is_plain = steps == self._metadata.model.horizon and not quantile_levels
        if is_plain and 0 < len(inputs[HISTORY]) <= arrays.BLOCK:  # the usual call, kept short
            found = np.ascontiguousarray(arrays.run_once(model, inputs, 0, output)[output])
            return found[0] if single else found
        quantile_levels = quantile_levels or (() if output == FORECAST else self.quantiles)
        shape = len(inputs[HISTORY]), len(quantile_levels) or 1, steps, len(self.channels)
        found = np.empty(shape, np.float32)
        for span, made in arrays.in_blocks(model, inputs, steps, quantile_levels, observed, real):
            kind = made.sums if output == SUM_QUANTILES else made.quantiles
            for at, array in enumerate([kind[one] for one in quantile_levels] or [made.point]):
                found[span, at] = array
        found = found if quantile_levels else found[:, 0]
        return found[0] if single else found

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        # The bytes travel, so the copy works where the file does not exist.
        options: Any = {"device": self._device, "threads": self._threads}
        options |= {"trust": self._file.trusted, "metadata": self._file.sidecar} | self._chosen
        return partial(type(self).load, **options), (self._file.content,)

    def __repr__(self) -> str:
        return (
            f"Forecaster({self._file.name!r}, lookback={self.lookback}, horizon={self.horizon}, "
            f"channels={len(self.channels)}, device={self._device!r})"
        )


def table_forecast(forecaster: Forecaster, frame: Any, **keywords: Any) -> "TableForecast":
    with require_extras():
        from duet_export.runtime import frames
    return frames.forecast_table(loaded_model(forecaster), forecaster._file, frame, **keywords)


def plots() -> Any:
    """Return the module that draws, which needs matplotlib."""
    with require_extras():
        return importlib.import_module("duet_export.runtime.plots")


def loaded_model(forecaster: Forecaster) -> LoadedModel:
    """What the rest of the package works with. Not public."""
    if (model := forecaster._model) is None:
        raise BackendError("this Forecaster has been closed")
    return model


def opened(
    model: ModelSource, device: str | None, threads: int | None, trust: bool
) -> AbstractContextManager[LoadedModel]:
    """Open a file for the length of a `with` block. A caller's own Forecaster stays open."""
    if isinstance(model, Forecaster):
        return nullcontext(loaded_model(model))
    return open_model(ModelFile.read(model, trust=trust), device, threads)
