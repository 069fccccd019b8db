"""Telling an earlier forecast, which an output may replace, from any other table."""

import re

import pandas as pd

from duet_core.files import PathLike, holds_something, is_as_written, of_another_kind

# These columns are in every explanation of a forecast.
_EXPLANATION_COLUMNS = {"channel", "forecast", "level", "season"}

# A bound's or a quantile's column is its channel's name with such an ending.
_BAND_COLUMN = re.compile(r"(?P<channel>.*)-(lo|hi|q)-[\d.]+")


def check_is_forecast(path: PathLike, form: str, new: pd.DataFrame | None = None) -> None:
    """Refuse to replace a table that cannot be a forecast. `form` is its format, such as "csv".

    Most forecasts have columns that no input has. A bare one has its input's very columns, so it
    must have the columns and the length of the `new` one. A user's table may pass too, and
    `writing_table` keeps a copy of it.
    """
    if not holds_something(path) or is_as_written(path):
        return
    try:
        earlier = _read(path, form)
    except (ValueError, OSError) as error:
        raise of_another_kind(path, "forecast") from error
    names = set(map(str, earlier.columns))
    is_like_new = new is not None and names == set(new.columns) and len(earlier) == len(new)
    if not (is_like_new or _has_forecast_columns(names)):
        raise of_another_kind(path, "forecast")


def _read(path: PathLike, form: str) -> pd.DataFrame:
    if form == "parquet":
        return pd.read_parquet(path)
    if form == "json":
        return pd.read_json(path)
    return pd.read_csv(path, sep="\t" if form == "tsv" else ",")


def _has_forecast_columns(names: set[str]) -> bool:
    """Tell whether these are the columns of a band, a backtest or an explanation."""
    for name in names:
        band = _BAND_COLUMN.fullmatch(name)
        if band and band["channel"] in names:
            return True
        if "cutoff" in names and f"{name}-actual" in names:
            return True
    return names >= _EXPLANATION_COLUMNS
