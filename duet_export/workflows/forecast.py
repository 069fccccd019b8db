"""A forecast from the pretrained model, with no training and no PyTorch."""

from collections.abc import Sequence
from typing import Any, Unpack

from duet_core.keywords import public
from duet_core.logs import showing_warnings
from duet_core.preparation.request import FitKeywords, Request, fit_request
from duet_core.preparation.untrained import untrained_model
from duet_core.table_options import TableKeywords, TableOptions, merge_options
from duet_core.tables import Source, Table
from duet_export.formats.file import ModelFile
from duet_export.graph.writer import ungated_graph
from duet_export.runtime.bounds import Levels, Quantiles
from duet_export.runtime.forecaster import Forecaster, table_forecast
from duet_export.runtime.request import ForecastRequest


@public
def forecast(
    frame: Source,
    horizon: int,
    *,
    level: Levels = None,
    quantiles: Quantiles = None,
    sums: bool = False,
    known: Sequence[str] | str | None = None,
    future: Source | None = None,
    calendar: bool | None = None,
    holidays: str | None = None,
    season: int | None = None,
    long_season: int | None = None,
    lookback: int | None = None,
    non_negative: bool | None = None,
    target: Sequence[str] | str | None = None,
    table: TableOptions | None = None,
    **table_keywords: Unpack[TableKeywords],
) -> Any:
    """Forecast past the end of a table with the pretrained model. It needs only the `cpu` extra.

    The result is that of `fit(frame, horizon, minutes=0).predict_df(frame)`, from the same graph.

    Args:
        frame: A pandas or Polars frame, a Series or a path. A column named `unique_id` or
            `item_id` makes it a panel.
        horizon: The steps to forecast.
        level: One or several intervals in percent. 80 adds `NAME-lo-80` and `NAME-hi-80`.
        quantiles: Probabilities such as `[0.1, 0.9]`. 0.1 adds `NAME-q-10`.
        sums: Also give those quantiles of running totals, as `NAME-sum-q-10`.
        known: The columns that are given for the future, such as a price, and never forecast.
        future: Those columns for the times to forecast, unless `frame` ends in such rows.
        calendar: Read the hour, the weekday and the like. By default they are read only if the
            day of the month clearly matters.
        holidays: A region whose holidays to read, such as "US" or "DE-BY".
        season: The rows in a season, or 1 for none. The default is the calendar's, unless a
            backtest on the history clearly prefers another.
        long_season: The rows in a longer season, such as a week of hours, or 0 for none.
        lookback: The most rows of history to read.
        non_negative: Clip at zero, or never do. By default each history decides that.
        target: The channels to report. The default is all.
        table: How to read the table. Each of its fields is a keyword too, which overrides it.

    Returns:
        A frame of the same library, or of pandas for a path, with a row for each entity and step.

    Raises:
        DataError: The table cannot be read as it is.
        ConfigError: A keyword is unknown or invalid.
    """
    options = merge_options(table, table_keywords)
    keywords = FitKeywords(known=known, calendar=calendar, holidays=holidays, table=options)
    if season is not None:
        keywords["season"] = season
    if long_season is not None:
        keywords["long_season"] = long_season
    if lookback is not None:
        keywords["lookback"] = lookback
    if non_negative is not None:
        keywords["non_negative"] = non_negative
    model_request = fit_request(horizon, minutes=0, **keywords)
    request = ForecastRequest(
        future=future, level=level, quantiles=quantiles, sums=sums, target=target
    )
    with showing_warnings():
        forecaster, read_table = untrained_forecaster(frame, model_request)
        with forecaster:
            return table_forecast(forecaster, read_table, request).like(frame)


def untrained_forecaster(data: Source | Table, request: Request) -> tuple[Forecaster, Table]:
    """Return the pretrained model for a table, and that table as the model reads it.

    Its graph has passed no gate on this machine, because a gate needs PyTorch. The test suite gates
    the same writer over many shapes, and no user is handed this forecaster to save.
    """
    model, dataset = untrained_model(data, request)
    file = ModelFile("onnx", ungated_graph(model))
    return Forecaster(file, device=None, threads=None), dataset.table
