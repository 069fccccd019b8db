"""Telling an earlier forecast, which an output may replace, from any other table."""

import re
from collections.abc import Collection

import pandas as pd

from duet_core.files import PathLike, holds_something, of_another_kind

# These columns are in every explanation of a forecast.
_EXPLANATION_COLUMNS = {"channel", "forecast", "level", "season"}

# A bound's or a quantile's column is its channel's name with such an ending.
_BAND_COLUMN = re.compile(r"(?P<channel>.*)-(lo|hi|q)-[\d.]+")


def check_is_forecast(
    path: PathLike, form: str, columns: Collection[str] = (), most_rows: int = 0
) -> None:
    """Refuse to replace a table that is no forecast. `form` is its format, such as "csv".

    Most forecasts have columns that no input has. A bare one has its input's very columns, so it is
    known by having no others than `columns`, and at most `most_rows`.
    """
    if not holds_something(path):
        return
    try:
        earlier = _read(path, form)
    except (ValueError, OSError) as error:
        raise of_another_kind(path, "forecast") from error
    names = set(map(str, earlier.columns))
    is_bare_forecast = names <= set(columns) and len(earlier) <= most_rows
    if not (is_bare_forecast or _has_forecast_columns(names)):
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
