"""Writing every window's forecast beside its outcome, a batch at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from duet_core.data.forecast import Forecast
from duet_core.data.windows import Windows
from duet_core.files import PathLike, writing
from duet_core.scoring.scorer import Asked
from duet_core.scoring.selection import Selection
from duet_core.tables import choose_format, frame_writer, times_as_given
from duet_export.runtime import results

Recorder = Callable[[Windows, Forecast], None]


@contextmanager
def recording(path: PathLike | None, selection: Selection, asked: Asked) -> Iterator[Recorder]:
    """One row for each window and step. `cutoff` is the last time of the window's history."""
    if path is None:
        yield lambda *_: None
        return
    table, channels = selection.table, selection.channels
    form = choose_format(path, None)
    time_name = "row" if table.axis.unit == "row" else results.time_name(table)
    step_name = "step" if "step" not in (time_name, *table.channels) else "steps ahead"

    def record(batch: Windows, forecast: Forecast) -> None:
        scored = np.arange(1, batch.horizon + 1)[selection.steps]
        steps = np.tile(scored, len(batch))
        cutoffs = (batch.starts + batch.lookback - 1).repeat(len(scored))
        forecast = forecast.apply(lambda one: one[:, selection.steps])
        cutoff, time = (
            times_as_given(table, table.axis.times(table.ticks[rows]))
            for rows in (cutoffs, cutoffs + steps)
        )
        columns = [
            *results.entity_columns(table, table.entity_of_row[cutoffs]),
            *[("cutoff", cutoff), (time_name, time), (step_name, steps)],
            *results.value_columns(table, channels, forecast.point),
            *results.value_columns(
                table, channels, batch.outcomes()[:, selection.steps], "-actual"
            ),
            *results.bound_columns(table, channels, forecast, asked),
        ]
        write(results.as_frame(results.named_once(columns)))

    with writing(path) as file, frame_writer(file, form) as write:
        yield record
