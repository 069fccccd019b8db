"""The class that applications embed."""

import hashlib
import importlib
import pickle
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike

from duet_core.data.arrays import (
    FORECAST,
    HISTORY,
    QUANTILES,
    SUM_QUANTILES,
    Float32,
    Forecast,
    interval_quantiles,
    named,
)
from duet_core.data.encoding import encode_known
from duet_core.data.limits import InputCheck
from duet_core.errors import BackendError, ConfigError
from duet_core.extras import require_extras
from duet_core.files import PathLike, check_plot, check_writable, write_model
from duet_core.keywords import public
from duet_core.messages import option
from duet_core.table_options import TableKeywords, TableOptions, merge_options
from duet_export.backends.gpu.dlpack import gpu_of
from duet_export.backends.registry import open_model
from duet_export.backends.runner import LoadedModel, Provider
from duet_export.formats.file import ModelFile, ModelSource, sidecar_path
from duet_export.formats.self_test import SelfTestResult
from duet_export.runtime import arrays, bounds
from duet_export.runtime.bounds import Levels, Quantiles
from duet_export.runtime.inputs import Inputs, count_steps, prepare
from duet_export.runtime.request import ForecastRequest

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from duet_export.runtime.frames import TableForecast

# A checkpoint holds rows of its table, so only its owner may read a saved copy.
_OWNER_ONLY = 0o600


class Forecaster:
    """A loaded model. Make one with `load` or `duet_export.fit`.

    It is safe to share between threads, and it pickles.

    Attributes:
        channels: The channels' names, in the order of a history's last axis.
        known: The known values' names, in the order of the last axis of `known`.
        lookback: The most rows of history that the model reads.
        horizon: The steps that it forecasts in one run.
        frequency: The step between rows, such as "h". It is None if the table had no dates.
        quantiles: The quantiles that it learned, in rising order. A point model has none.
        precision: "fp32", "fp16" or "int8".
        version: The release of duet-export that wrote its file.
    """

    def __init__(
        self,
        file: ModelFile,
        device: str | None,
        threads: int | None,
        providers: Sequence[Provider] | None = None,
        session_options: Any = None,
    ) -> None:
        model = open_model(
            file, device, threads, providers=providers, session_options=session_options
        )
        metadata = model.metadata
        self._model: LoadedModel | None = model
        self._metadata = metadata
        self._check = InputCheck(metadata.task)
        self._file = file
        self._device = model.device
        self._threads = threads
        self._providers = providers
        self._has_session_options = session_options is not None

        self.channels = metadata.table.channels
        self.known = tuple(feature.name for feature in metadata.table.known)
        self.lookback = metadata.model.lookback
        self.horizon = metadata.model.horizon
        self.frequency = metadata.table.frequency
        self.quantiles = metadata.model.quantiles
        self.precision = metadata.precision
        self.version = metadata.written_by

    @classmethod
    @public
    def load(
        cls,
        model: ModelSource,
        *,
        device: str | None = None,
        threads: int | None = None,
        metadata: ModelSource | None = None,
        trust: bool = False,
        providers: Sequence[Provider] | None = None,
        session_options: Any = None,
    ) -> Self:
        """Load an ONNX file, an engine, a library or a checkpoint.

        Args:
            model: A path, the file's bytes, or a `Checkpoint`.
            device: "cpu", "cuda" or "cuda:N". The default is the CPU, except for an engine.
            threads: The most CPU cores that a call uses. The default is all that are available.
            metadata: An engine's JSON file, if it is not beside the engine.
            trust: A compiled library is code, so it loads only if this is True.
            providers: ONNX Runtime's execution providers. The self-test then runs at once.
            session_options: ONNX Runtime's `SessionOptions`. The self-test then runs at once, and
                the forecaster cannot be pickled.

        Raises:
            ModelFileError: The file is missing, damaged, foreign or too new.
            BackendError: A library, a provider or the device is missing.
            ConfigError: An argument does not suit this kind of file.
            ParityError: A self-test that ran has failed.
        """
        file = ModelFile.read(model, metadata, trust)
        return cls(file, device, threads, providers, session_options)

    @cached_property
    def checksum(self) -> str:
        """The SHA-256 of the file, as `sha256sum` prints it."""
        return hashlib.sha256(self._file.content).hexdigest()

    @public
    def encode_known(
        self, columns: Mapping[str, ArrayLike] | None = None, *, times: Any = None
    ) -> Float32:
        """Build the `known` array that `predict` takes.

        Args:
            columns: The known columns by name, as a mapping or a frame. Each is `[rows]` or
                `[batch, rows]`, and a category is given as its text. An empty cell becomes NaN,
                unless the model learned emptiness as a category.
            times: The rows' times in that shape, for a model that reads the calendar.

        Returns:
            `[rows, features]` or `[batch, rows, features]`.

        Raises:
            DataError: A column or the times are absent, or the model never saw a category.
        """
        return encode_known(self._metadata.table, {} if columns is None else columns, times)

    @public
    def predict(
        self,
        history: ArrayLike,
        horizon: int | None = None,
        *,
        known: ArrayLike | None = None,
        fill: bool = False,
    ) -> Float32:
        """Forecast the steps that follow each history, in its own units.

        The seasonal head takes any number of rows, and NaN for an absent cell. A channel with no
        reading gets NaN, and a warning names it. The linear head needs `lookback` complete rows.

        Args:
            history: `[batch, rows, channels]` or `[rows, channels]`. The last `lookback` rows are
                read. A DLPack array on the model's GPU stays there, and so does its forecast.
            horizon: The steps to forecast. Past the model's own horizon, it rolls forward.
            known: `[batch, rows + horizon, features]` or `[rows + horizon, features]`.
            fill: Accept gaps. A model that cannot read NaN gets the last earlier reading there.

        Returns:
            `[batch, horizon, channels]`, with no batch axis if `history` has none.

        Raises:
            DataError: An array has the wrong shape, or a value that the model cannot read.
            ConfigError: `horizon` or `fill` is invalid.
        """
        if type(history) is not np.ndarray and gpu_of(history) is not None:
            # The result is of the history's library, though the usual call's type is declared.
            return cast(Float32, self._predict_on_device(history, horizon, known, fill))
        steps = count_steps(self._metadata, horizon)
        inputs, is_single = prepare(self._metadata, self._check, history, known, steps, fill)
        if arrays.fits_one_run(self._metadata, inputs, steps):
            forecast = arrays.one_output(loaded_model(self), inputs.arrays, FORECAST)
        else:
            windows = len(inputs.arrays[HISTORY])
            forecast = np.empty((windows, steps, len(self.channels)), np.float32)
            for span, block in arrays.in_blocks(loaded_model(self), inputs, steps):
                forecast[span] = block.point
        return forecast[0] if is_single else forecast

    @public
    def predict_interval(
        self,
        history: ArrayLike,
        level: float,
        horizon: int | None = None,
        *,
        known: ArrayLike | None = None,
        fill: bool = False,
    ) -> tuple[Float32, Float32]:
        """Return the lower and upper bounds that should hold `level` percent of outcomes.

        Each has the shape of `predict`'s result, and the other arguments are those of `predict`.

        Raises:
            DataError: As in `predict`.
            ConfigError: The model's bands do not reach this level or this horizon.
        """
        if bounds.as_levels(level) != [level]:
            raise ConfigError(f"predict_interval takes one level, such as 80; got {level!r}")
        bounds.check_levels(self._metadata, [level], horizon)
        steps = count_steps(self._metadata, horizon)
        inputs, is_single = prepare(self._metadata, self._check, history, known, steps, fill)
        both = self._quantiles_in_blocks(inputs, steps, interval_quantiles([level]), sums=False)
        if is_single:
            return both[0, 0], both[0, 1]
        return both[:, 0], both[:, 1]

    @public
    def predict_quantiles(
        self,
        history: ArrayLike,
        quantiles: Quantiles = None,
        horizon: int | None = None,
        *,
        known: ArrayLike | None = None,
        fill: bool = False,
        sums: bool = False,
    ) -> Float32:
        """Forecast quantiles. `history`, `horizon`, `known` and `fill` are those of `predict`.

        Args:
            quantiles: Probabilities such as `[0.1, 0.9]`, between the lowest and the highest that
                the model learned. The default is `self.quantiles`.
            sums: Give the quantiles of running totals. Step `h` is then for steps 1 to `h`.

        Returns:
            `[batch, quantiles, horizon, channels]`, with no batch axis if `history` has none.

        Raises:
            DataError: As in `predict`.
            ConfigError: The model cannot give these quantiles, or not so far ahead.
        """
        quantile_levels = bounds.chosen_quantiles(self._metadata, quantiles, horizon, sums)
        steps = count_steps(self._metadata, horizon)
        inputs, is_single = prepare(self._metadata, self._check, history, known, steps, fill)
        needs_widening = inputs.observed is not None or inputs.real_rows is not None
        are_as_learned = quantiles is None and not needs_widening
        if are_as_learned and arrays.fits_one_run(self._metadata, inputs, steps):
            output = SUM_QUANTILES if sums else QUANTILES
            forecast = arrays.one_output(loaded_model(self), inputs.arrays, output)
        else:
            forecast = self._quantiles_in_blocks(inputs, steps, quantile_levels, sums)
        return forecast[0] if is_single else forecast

    @public
    def predict_all(
        self,
        history: ArrayLike,
        horizon: int | None = None,
        *,
        known: ArrayLike | None = None,
        level: Levels = None,
        quantiles: Quantiles = None,
        fill: bool = False,
    ) -> Forecast:
        """Return the point forecast, its quantiles and its intervals, from one run of the model.

        `history`, `horizon`, `known` and `fill` are those of `predict`.

        Args:
            level: One or several intervals in percent, which the result's `interval` then gives.
            quantiles: The quantiles to give. The default is `self.quantiles`.

        Returns:
            A `duet_core.Forecast`, whose arrays all have the shape of `predict`'s result.

        Raises:
            DataError: As in `predict`.
            ConfigError: The model cannot give these levels or quantiles, or not so far ahead.
        """
        metadata = self._metadata
        quantile_levels = []
        if levels := bounds.as_levels(level):
            bounds.check_levels(metadata, levels, horizon)
            quantile_levels += interval_quantiles(levels)
        if quantiles is not None or self.quantiles:
            quantile_levels += bounds.chosen_quantiles(metadata, quantiles, horizon)
        steps = count_steps(metadata, horizon)
        inputs, is_single = prepare(self._metadata, self._check, history, known, steps, fill)
        forecast = arrays.forecast(loaded_model(self), inputs, steps, quantile_levels)
        return forecast.apply(lambda array: array[0]) if is_single else forecast

    @public
    def predict_df(
        self,
        frame: Any,
        *,
        future: Any = None,
        horizon: int | None = None,
        level: Levels = None,
        quantiles: Quantiles = None,
        sums: bool = False,
        target: str | Sequence[str] | None = None,
        table: TableOptions | None = None,
        **table_keywords: Unpack[TableKeywords],
    ) -> Any:
        """Forecast past the end of a table, or of each entity of a panel.

        Args:
            frame: A pandas or Polars frame, a Series, or the path of a table.
            future: The known columns for the times to forecast, unless `frame` ends in such rows.
            horizon: The steps to forecast. Past the model's own horizon, it rolls forward.
            level: One or several intervals in percent. 80 adds `NAME-lo-80` and `NAME-hi-80`.
            quantiles: Probabilities such as `[0.1, 0.9]`. 0.1 adds `NAME-q-10`.
            sums: Also give those quantiles of running totals, as `NAME-sum-q-10`.
            target: The channels to report. The default is the model's targets, or all.
            table: How to read the table. Each of its fields is a keyword too, which overrides it.

        Returns:
            A frame of the same library, or of pandas for a path, with a row for each entity and
            step. Its ids and times have the types that they came in.

        Raises:
            DataError: The table cannot be read, or does not suit the model.
            ConfigError: A keyword is invalid, or asks for a band that the model cannot give.
        """
        request = ForecastRequest(
            future=future,
            horizon=horizon,
            level=level,
            quantiles=quantiles,
            sums=sums,
            target=target,
        )
        options = merge_options(table, table_keywords)
        return table_forecast(self, frame, request, options).like(frame)

    @public
    def explain(
        self,
        frame: Any,
        *,
        plot: PathLike | None = None,
        force: bool = False,
        future: Any = None,
        horizon: int | None = None,
        level: Levels = None,
        quantiles: Quantiles = None,
        sums: bool = False,
        target: str | Sequence[str] | None = None,
        table: TableOptions | None = None,
        **table_keywords: Unpack[TableKeywords],
    ) -> Any:
        """Split what `predict_df` forecasts into its level, its season and its known columns.

        The other arguments and errors are those of `predict_df`.

        Args:
            plot: The path of a picture to draw of the parts.
            force: Let that picture replace a file of another kind.

        Returns:
            A frame with a row for each channel, entity and step. Its columns `level`, `season` and
            `known: NAME` add up to `forecast`. Any band that is asked for follows, as in `lo-80`.

        Raises:
            OutputError: The picture cannot be written.
        """
        if plot is not None:
            check_plot(plot, frame, future, force=force)
        request = ForecastRequest(
            future=future,
            horizon=horizon,
            level=level,
            quantiles=quantiles,
            sums=sums,
            target=target,
        )
        result = table_forecast(self, frame, request, merge_options(table, table_keywords))
        parts = result.explained(with_bands=level is not None or quantiles is not None or sums)
        if plot is not None:
            plots().plot_parts(parts, plot)
        return result.like(frame, parts)

    @public
    def plot(
        self,
        frame: Any,
        *,
        ids: Any = None,
        future: Any = None,
        horizon: int | None = None,
        level: Levels = 80,
        quantiles: Quantiles = None,
        target: str | Sequence[str] | None = None,
        table: TableOptions | None = None,
        **table_keywords: Unpack[TableKeywords],
    ) -> "Figure":
        """Draw the recent history, and what `predict_df` forecasts, with its bands shaded.

        The other arguments and errors are those of `predict_df`.

        Args:
            ids: The entities of a panel to draw, in order. With several id columns, each is a
                tuple. The default is the first eight series.

        Returns:
            A matplotlib Figure, with a panel for each entity and channel.

        Raises:
            BackendError: The `plot` extra is not installed.
        """
        drawing = plots()
        request = ForecastRequest(
            future=future, horizon=horizon, level=level, quantiles=quantiles, target=target
        )
        result = table_forecast(self, frame, request, merge_options(table, table_keywords))
        figure: Figure = drawing.plot_forecast(result, ids=ids)
        return figure

    @public
    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write the model's file, which for `fit`'s model is a verified ONNX file.

        An earlier model of other channels at `path` is kept beside it, as `NAME.previous.onnx`.

        Raises:
            OutputError: `path` cannot be written, or holds another kind of file and `force` is off.
        """
        file = self._file
        check_writable(path, kind="ONNX file" if file.kind == "onnx" else file.kind, force=force)
        if file.kind == "checkpoint":
            write_model(path, file.content, _OWNER_ONLY)
        elif file.sidecar is not None:
            write_model(path, file.content, beside={sidecar_path(path): file.sidecar})
        else:
            write_model(path, file.content)

    @public
    def self_test(self) -> SelfTestResult:
        """Run the synthetic windows that the file carries, and return the test's figures.

        Raises:
            ParityError: The forecasts are not those that were stored with them.
        """
        return loaded_model(self).self_test()

    @public
    def close(self) -> None:
        """Release the model's memory now. Later calls raise `BackendError`."""
        model = self._model
        self._model = None
        if model is not None:
            model.runner.close()

    def _quantiles_in_blocks(
        self, inputs: Inputs, steps: int, quantile_levels: Sequence[float], sums: bool
    ) -> Float32:
        """Return `[batch, quantiles, steps, channels]`, and keep nothing else of each block."""
        windows = len(inputs.arrays[HISTORY])
        result = np.empty((windows, len(quantile_levels), steps, len(self.channels)), np.float32)
        for span, block in arrays.in_blocks(loaded_model(self), inputs, steps, quantile_levels):
            by_level = block.sums if sums else block.quantiles
            for index, quantile_level in enumerate(quantile_levels):
                result[span, index] = by_level[quantile_level]
        return result

    def _predict_on_device(self, history: Any, horizon: int | None, known: Any, fill: bool) -> Any:
        # Its imports are for a GPU, and would slow every other program's start.
        from duet_export.runtime import on_device

        if fill and not self._metadata.model.reads_raw_windows:
            raise ConfigError(
                f"{option('fill', True)} takes arrays on the host, and this one is on a GPU"
            )
        return on_device.predict(loaded_model(self), named(history, known), horizon)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._has_session_options:
            raise _NotPicklable(
                f"a Forecaster that was loaded with {option('session_options')} cannot be pickled, "
                "as ONNX Runtime's SessionOptions cannot. Load it in each process, or use "
                f"{option('threads')} and {option('providers')}, which do pickle"
            )
        load = partial(
            type(self).load,
            device=self._device,
            threads=self._threads,
            metadata=self._file.sidecar,
            trust=self._file.trusted,
            providers=self._providers,
        )
        # The bytes travel, so the copy works where the file does not exist.
        return load, (self._file.content,)

    def __repr__(self) -> str:
        return (
            f"Forecaster({self._file.name!r}, lookback={self.lookback}, horizon={self.horizon}, "
            f"channels={len(self.channels)}, device={self._device!r})"
        )


class _NotPicklable(ConfigError, pickle.PicklingError):
    """To our users it is a setting's fault, and to a pool of processes a failure to pickle."""


def table_forecast(
    forecaster: Forecaster,
    source: Any,
    request: ForecastRequest,
    options: TableOptions | None = None,
) -> "TableForecast":
    """Forecast a frame or a path with these `options`, or a `Table` read for this model."""
    model = loaded_model(forecaster)
    with require_extras():
        # These need pandas, which an install for arrays alone lacks.
        from duet_core.tables import Table, read_table
        from duet_export.runtime.frames import forecast_table

    table = source
    if not isinstance(table, Table):
        raw_windows = model.metadata.model.reads_raw_windows
        table = read_table(source, options, model.metadata.table, raw_windows=raw_windows)
    return forecast_table(model, forecaster._file, forecaster._check, table, request)


def plots() -> Any:
    """Return the module that draws, which needs matplotlib."""
    with require_extras():
        return importlib.import_module("duet_export.runtime.plots")


def loaded_model(forecaster: Forecaster) -> LoadedModel:
    """Return the model inside a forecaster, which the rest of the package works with."""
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
