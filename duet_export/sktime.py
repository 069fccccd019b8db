"""The model as an sktime forecaster. It needs the `sktime` extra."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import pandas as pd

import duet_export
from duet_core.data.arrays import Floats
from duet_core.data.limits import InputCheck
from duet_core.errors import DataError
from duet_core.extras import require_extras
from duet_core.logs import export_log
from duet_core.preparation.request import fit_request
from duet_export.runtime.forecaster import Forecaster, loaded_model

with require_extras():
    from sktime.forecasting.base import BaseForecaster, ForecastingHorizon

    from duet_export.workflows.forecast import untrained_forecaster

# These are sktime's names for a frame of one series, of a panel and of a hierarchy.
_FRAME_KINDS = ["pd.DataFrame", "pd-multiindex", "pd_multiindex_hier"]
# The table that the model reads has these names, whatever sktime's index and columns are called.
_ID_COLUMN = "instance"
_TIME_COLUMN = "time"


class DuetForecaster(BaseForecaster):  # type: ignore[misc]
    """DUET for sktime, with intervals, exogenous values, panels and hierarchies.

    One model serves all instances and all columns of `y`, which may hold NaN. The columns of `X`
    are known values, so `predict` needs them at every step up to the last of `fh`. A number far
    outside its learned range counts as lying at that range's edge, and a warning is logged, unless
    the recent rows have drifted there too.

    Parameters
    ----------
    minutes : float or None, default=0
        As for `duet_export.fit`. With 0, the pretrained model forecasts as it is, which needs no
        PyTorch and no `fh` in `fit`. With None, one model is trained. With a positive number, it
        is tuned for that many minutes.
    season : int or None, default=None
        The rows in a season. None takes the calendar's, unless the history prefers another.
    fit_keywords : dict or None, default=None
        Other keywords of `duet_export.fit`, such as ``{"holidays": "US"}``.

    Attributes
    ----------
    forecaster_ : duet_export.Forecaster or None
        The trained model, or None with ``minutes=0``. ``forecaster_.save(path)`` writes it as an
        ONNX file.

    Examples
    --------
    >>> from sktime.datasets import load_airline
    >>> from duet_export.sktime import DuetForecaster
    >>> forecaster = DuetForecaster().fit(load_airline())
    >>> forecaster.predict_interval(fh=[1, 2, 3], coverage=0.8).shape
    (3, 2)
    """

    _tags: ClassVar[dict[str, Any]] = {
        "authors": "duet-export",
        "maintainers": "duet-export",
        "y_inner_mtype": _FRAME_KINDS,
        "X_inner_mtype": _FRAME_KINDS,
        "capability:multivariate": True,
        "capability:exogenous": True,
        "capability:non_contiguous_X": False,
        "capability:missing_values": True,
        "capability:pred_int": True,
        "capability:update": True,
        "capability:insample": False,
        "capability:pred_int:insample": False,
        "requires-fh-in-fit": False,
    }

    def __init__(
        self,
        minutes: float | None = 0,
        season: int | None = None,
        fit_keywords: Mapping[str, Any] | None = None,
    ) -> None:
        self.minutes = minutes
        self.season = season
        self.fit_keywords = fit_keywords
        super().__init__()
        # A trained model learns one horizon. The pretrained one is made anew for any.
        self.set_tags(**{"requires-fh-in-fit": minutes != 0})

    @classmethod
    def get_test_params(cls, parameter_set: str = "default") -> list[dict[str, Any]]:
        """Return the parameters with which sktime's `check_estimator` tries this class."""
        return [{}, {"season": 3, "fit_keywords": {"lookback": 12}}]

    def _fit(self, y: pd.DataFrame, X: pd.DataFrame | None, fh: Any) -> "DuetForecaster":
        self._history = y.copy()
        self._known = None if X is None else X.copy()
        self.forecaster_ = None if self.minutes == 0 else self._trained(fh)
        return self

    def _update(
        self, y: pd.DataFrame, X: pd.DataFrame | None = None, update_params: bool = True
    ) -> "DuetForecaster":
        self._history = _with_rows(self._history, y)
        if self._known is not None and X is not None:
            self._known = _with_rows(self._known, X)
        if update_params and self.forecaster_ is not None:
            self.forecaster_ = self._trained(self.fh)
        return self

    def _predict(self, fh: Any, X: pd.DataFrame | None) -> pd.DataFrame:
        with self._forecaster(fh) as forecaster:
            history, known = self._inputs(forecaster, X)
            point = forecaster.predict(history, known=known)
        return self._as_frame(point, fh, self._history.columns)

    def _predict_quantiles(
        self, fh: Any, X: pd.DataFrame | None, alpha: Sequence[float]
    ) -> pd.DataFrame:
        with self._forecaster(fh) as forecaster:
            history, known = self._inputs(forecaster, X)
            quantiles = forecaster.predict_quantiles(history, alpha, known=known)
        instances, _, horizon, _ = quantiles.shape
        # sktime's columns run through the quantiles of each variable in turn.
        by_column = quantiles.transpose(0, 2, 3, 1).reshape(instances, horizon, -1)
        return self._as_frame(by_column, fh, self._get_columns("predict_quantiles", alpha=alpha))

    def _trained(self, fh: Any) -> Forecaster:
        horizon = int(self._steps(fh).max())
        table = self._table()
        forecaster: Forecaster = duet_export.fit(
            table, horizon, minutes=self.minutes, **self._keywords(table)
        )
        return forecaster

    @contextmanager
    def _forecaster(self, fh: Any) -> Iterator[Forecaster]:
        """Yield the trained model, or a pretrained one that is made for `fh` and the rows."""
        if self.forecaster_ is not None:
            yield self.forecaster_
            return
        table = self._table()
        request = fit_request(int(self._steps(fh).max()), minutes=0, **self._keywords(table))
        forecaster, _ = untrained_forecaster(table, request)
        with forecaster:
            yield forecaster

    def _steps(self, fh: Any) -> Any:
        """Return the steps of a horizon, counted from 1."""
        return fh.to_relative(self.cutoff).to_numpy()

    def _times(self, first_step: int, last_step: int) -> "pd.Index[Any]":
        """Return the times of a range of steps, in which step 0 is the cutoff."""
        steps = ForecastingHorizon(np.arange(first_step, last_step + 1), freq=self.cutoff)
        times: pd.Index[Any] = steps.to_absolute_index(self.cutoff)
        return times

    def _rows_at(self, times: "pd.Index[Any]") -> "pd.Index[Any]":
        """Return the index that has these times for each instance in turn."""
        index = self._history.index
        if not isinstance(index, pd.MultiIndex):
            return times.rename(index.name)
        instances = index.droplevel(-1).unique()
        repeated = instances.repeat(len(times))
        levels = [repeated.get_level_values(level) for level in range(instances.nlevels)]
        time_of_row = np.tile(np.arange(len(times)), len(instances))
        levels.append(times[time_of_row])
        return pd.MultiIndex.from_arrays(levels, names=index.names)

    def _table(self) -> pd.DataFrame:
        """Return the history as a table that `duet_export.fit` reads."""
        index = self._history.index
        table = _numbered(self._history, "y")
        if self._known is not None:
            table = table.join(_numbered(self._known, "x"))
        table = table.reset_index(drop=True)
        table[_TIME_COLUMN] = _as_timestamps(index.get_level_values(-1))
        if isinstance(index, pd.MultiIndex):
            table[_ID_COLUMN], _ = index.droplevel(-1).factorize()
        return table

    def _keywords(self, table: pd.DataFrame) -> dict[str, Any]:
        is_dated = table[_TIME_COLUMN].dtype.kind == "M"
        return {
            "id_column": _ID_COLUMN if _ID_COLUMN in table else None,
            "time_column": _TIME_COLUMN,
            "time_format": None if is_dated else "steps",
            "known": None if self._known is None else list(_numbered(self._known, "x")),
            "season": self.season,
            "fill": True,  # In sktime, a time without a row has no reading.
            "progress": False,
            **(self.fit_keywords or {}),
        }

    def _inputs(
        self, forecaster: Forecaster, future: pd.DataFrame | None
    ) -> tuple[Floats, Floats | None]:
        """Return each instance's window up to the cutoff, and any known values around it."""
        lookback = forecaster.lookback
        past = self._history.reindex(self._rows_at(self._times(1 - lookback, 0)))
        history = past.to_numpy(float, na_value=np.nan).reshape(-1, lookback, past.shape[1])
        if not forecaster.known:
            return history, None
        return history, self._known_values(forecaster, future)

    def _known_values(self, forecaster: Forecaster, future: pd.DataFrame | None) -> Floats:
        """Return each instance's known values, `[instances, lookback + horizon, features]`."""
        length = forecaster.lookback + forecaster.horizon
        rows = self._rows_at(self._times(1 - forecaster.lookback, forecaster.horizon))
        # Without X, the model's known values are the calendar's alone.
        columns = pd.DataFrame(index=rows)
        if self._known is not None:
            if future is None:
                raise DataError("this forecaster was fitted with X, so it needs X to predict")
            columns = _numbered(_with_rows(self._known, future), "x").reindex(rows)
        times = _as_timestamps(rows.get_level_values(-1))
        dates = times if isinstance(times, pd.DatetimeIndex) else None
        known = forecaster.encode_known(dict(columns), times=dates)
        return _within_learned_range(known.reshape(-1, length, known.shape[-1]), forecaster)

    def _as_frame(self, values: Floats, fh: Any, columns: "pd.Index[Any]") -> pd.DataFrame:
        """Return the steps of `fh` from `[instances, horizon, columns]`."""
        wanted = values[:, self._steps(fh) - 1].astype(np.float64)
        rows = self._rows_at(fh.to_absolute_index(self.cutoff))
        return pd.DataFrame(wanted.reshape(len(rows), -1), index=rows, columns=columns)


def _within_learned_range(known: Floats, forecaster: Forecaster) -> Floats:
    """Move far known numbers to the edge of what the model follows, with a warning.

    The package refuses those, but sktime requires a forecast for any `X`.
    """
    clipped = InputCheck(loaded_model(forecaster).metadata.task).clip_known(known)
    has_moved = (clipped < known) | (clipped > known)
    for column in np.flatnonzero(has_moved.any(axis=(0, 1))):
        cells = has_moved[..., column]
        export_log.warning(
            "column %d of X holds %.4g, which is taken as %.4g, since the model has not learned "
            "its effect further out (%s such values in all)",
            column,
            known[cells, column][0],
            clipped[cells, column][0],
            f"{cells.sum():,}",
        )
    return clipped


def _with_rows(earlier: pd.DataFrame, newer: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of both frames in order. A time that both have takes its newer values."""
    rows = pd.concat([earlier, newer[earlier.columns]])
    return rows[~rows.index.duplicated(keep="last")].sort_index()


def _numbered(frame: pd.DataFrame, prefix: str) -> pd.DataFrame:
    """Name the columns by their place, since sktime allows any labels, and the same in y and X."""
    return frame.set_axis([f"{prefix}{place}" for place in range(frame.shape[1])], axis=1)


def _as_timestamps(times: "pd.Index[Any]") -> "pd.Index[Any]":
    return times.to_timestamp() if isinstance(times, pd.PeriodIndex) else times
