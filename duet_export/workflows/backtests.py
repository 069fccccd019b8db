"""What `evaluate` and `compare` share: setting models up to be scored on the same outcomes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duet_core.data.arrays import interval_level
from duet_core.scoring.backtest import BacktestOptions, Selection, select_windows
from duet_core.scoring.leakage import Seen, count_seen
from duet_core.scoring.predictor import Predictor
from duet_core.scoring.ranges import note_unusual_windows
from duet_core.scoring.scorer import QuantileRequest, Scorer, dead_channels
from duet_core.table_options import TableOptions
from duet_core.tables import Source
from duet_export.backends.runner import LoadedModel
from duet_export.formats.metadata import Metadata
from duet_export.runtime import bounds
from duet_export.runtime.arrays import ModelPredictor


class Backtest(NamedTuple):
    """One model's part in a backtest."""

    predictor: Predictor
    selection: Selection
    scorer: Scorer  # It scores in the first model's scaled units.
    asked: QuantileRequest
    seen: Seen | None


def backtests(
    models: Sequence[LoadedModel],
    data: Source,
    table_options: TableOptions | None,
    options: BacktestOptions,
    level: float | Sequence[float] | None,
) -> list[Backtest]:
    """Return a backtest for each model, with the same outcomes, units and quantiles in all."""
    metadata = [model.metadata for model in models]
    selections = select_windows([each.task for each in metadata], data, table_options, options)
    levels = None if level is None else bounds.as_levels(level)
    requests = [
        bounds.what_to_score(each, levels, selection.channels)
        for each, selection in zip(metadata, selections, strict=True)
    ]
    quantile_levels = _shared_quantiles(metadata, requests)
    # The models may order their channels differently, so these two follow the scored channels.
    scored_std = metadata[0].scaling.std[selections[0].channels]
    is_dead_in_any = np.logical_or.reduce(
        [dead_channels(selection.windows)[:, selection.channels] for selection in selections]
    )

    prepared = []
    for model, selection, request in zip(models, selections, requests, strict=True):
        table = selection.table
        windows = selection.windows
        note_unusual_windows(table, model.metadata.task, windows)
        std = np.ones(len(table.channels))
        std[selection.channels] = scored_std
        left_out = np.zeros((len(windows), len(table.channels)), bool)
        left_out[:, selection.channels] = is_dead_in_any
        backtest = Backtest(
            predictor=ModelPredictor(model),
            selection=selection,
            scorer=Scorer(
                windows, std, selection.channels, steps=selection.steps, left_out=left_out
            ),
            asked=QuantileRequest(request.levels, quantile_levels),
            seen=count_seen(table, windows, selection.part, model.metadata.table),
        )
        prepared.append(backtest)
    return prepared


def _shared_quantiles(
    metadata: Sequence[Metadata], requests: Sequence[QuantileRequest]
) -> list[float]:
    """Return the quantile levels that any model is scored on, and that all of them can give."""
    wanted = sorted({level for request in requests for level in request.quantiles})
    if len(metadata) == 1:
        return wanted
    widest = min(each.bands.widest for each in metadata)
    return [level for level in wanted if interval_level(level) <= widest]
