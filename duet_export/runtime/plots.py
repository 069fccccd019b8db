"""Pictures of forecasts, errors, decisions and timings."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from duet_core.data.arrays import HISTORY, interval_quantiles
from duet_core.files import PathLike, writing
from duet_core.messages import printable
from duet_core.scoring.predictor import Predictor, forecast_batch
from duet_core.scoring.scorer import QuantileRequest

if TYPE_CHECKING:
    from duet_core.scoring.backtest import Selection
    from duet_export.runtime.frames import TableForecast

# These limits keep a picture to about a page, with its text still legible.
_MOST_PANELS = 8
_MOST_EVALUATED_CHANNELS = 4
_MOST_EVALUATED_FORECASTS = 6
_MOST_LABELS = 30
_LONGEST_TITLE = 110

# A forecast is drawn after so many horizons of history, and after enough rows to show a pattern.
_HORIZONS_OF_HISTORY = 6
_FEWEST_ROWS_OF_HISTORY = 60

# Sizes are in inches. `files.py` knows our JPEG files by this resolution, so it must not change.
_WIDTH = 9
_DOTS_PER_INCH = 110

_GREY = "#444444"
_BLUE = "#1f6fb5"

_STYLE: Any = {
    "text.parse_math": False,  # A name with a dollar sign in it is plain text.
    "date.converter": "concise",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "svg.fonttype": "none",
}


@contextmanager
def _figure(path: PathLike | None, height: float, width: float = _WIDTH) -> Iterator[Figure]:
    """Yield a figure to draw on, and then write it to `path` if there is one."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure((width, height), layout="constrained")
        yield figure
        if path is not None:
            with writing(path) as file:
                figure.savefig(file, format=Path(path).suffix[1:].lower(), dpi=_DOTS_PER_INCH)


def _add_legend(figure: Figure, panel: Any) -> None:
    """Put one panel's legend above the whole figure."""
    handles, labels = panel.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper right", ncols=6)


def _on_the_local_clock(times: Any) -> Any:
    """Take the zone off any times that have one, or matplotlib would label them in UTC."""
    return times.tz_localize(None) if getattr(times, "tz", None) else times


def plot_forecast(result: "TableForecast", path: PathLike | None = None, ids: Any = None) -> Figure:
    """Draw the recent history, forecast and bands of the entities `ids`, or of the first series."""
    windows = range(len(result.entities)) if ids is None else result.windows_of(ids)
    series = [(window, channel) for window in windows for channel in result.channels]
    shown = series[:_MOST_PANELS] if ids is None else series

    lookback = result.inputs.arrays[HISTORY].shape[1]
    past_rows = min(lookback, max(_HORIZONS_OF_HISTORY * result.steps, _FEWEST_ROWS_OF_HISTORY))
    steps = np.arange(1 - past_rows, result.steps + 1)
    times = _on_the_local_clock(result.times(steps))
    with _figure(path, height=0.6 + 1.5 * len(shown)) as figure:
        panels = figure.subplots(len(shown), squeeze=False, sharex=result.ids is None)[:, 0]
        for panel, (window, channel) in zip(panels, shown, strict=True):
            first_time = window * len(steps)
            _plot_series(panel, result, window, channel, times[first_time:][: len(steps)])
        _add_legend(figure, panels[0])
        if len(series) > len(shown):
            figure.supxlabel(f"The first {len(shown)} of {len(series):,} series", fontsize=9)
    return figure


def _plot_series(
    panel: Any, result: "TableForecast", window: int, channel: int, times: Any
) -> None:
    """Draw one channel of one entity. `times` covers its recent history, and then its forecast."""
    past = times[: -result.steps]
    future = times[-result.steps :]
    if result.inputs.real_rows is not None:
        # Padding is no history, so it is left out.
        past = past[-result.inputs.real_rows[window] :]
    history = result.inputs.arrays[HISTORY][window, -len(past) :, channel]
    panel.plot(past, history, color=_GREY, label="history")
    panel.plot(future, result.forecast.point[window, :, channel], color=_BLUE, label="forecast")

    quantiles = result.forecast.quantiles
    for rank, (label, (low, high)) in enumerate(_bands(result.asked).items(), start=1):
        panel.fill_between(
            future,
            quantiles[low][window, :, channel],
            quantiles[high][window, :, channel],
            label=label,
            color=_BLUE,
            alpha=0.2 / rank,
            linewidth=0,
        )
    name = result.table.channels[channel]
    panel.set_title(printable(name if result.ids is None else f"{result.ids[window]}: {name}"))


def _bands(asked: QuantileRequest) -> dict[str, tuple[float, float]]:
    """Name the pairs of quantiles to shade: the intervals, then the quantiles, inside first."""
    bands = {}
    for level in asked.levels:
        low, high = interval_quantiles([level])
        bands[f"{level:g}% interval"] = (low, high)
    # A side with no quantile ends at the median, and one with fewer repeats its outermost.
    below = [level for level in reversed(asked.quantiles) if level < 0.5] or [0.5]
    above = [level for level in asked.quantiles if level > 0.5] or [0.5]
    for rank in range(max(len(below), len(above))):
        low = below[min(rank, len(below) - 1)]
        high = above[min(rank, len(above) - 1)]
        if low < high and (low, high) not in bands.values():
            bands[f"{100 * low:g}% to {100 * high:g}%"] = (low, high)
    return bands


def plot_parts(parts: Any, path: PathLike) -> None:
    """Draw each series of an explanation as its level, with the other parts stacked on that."""
    *id_columns, time_column = parts.columns[: list(parts).index("channel")]
    names = [name for name in parts if name == "season" or name.startswith("known: ")]
    by_series = parts.groupby([*id_columns, "channel"], sort=False)
    shown = list(islice(by_series, _MOST_PANELS))
    with _figure(path, height=0.8 + 2 * len(shown)) as figure:
        panels = figure.subplots(len(shown), squeeze=False)[:, 0]
        for panel, (key, rows) in zip(panels, shown, strict=True):
            times = _on_the_local_clock(rows.set_index(time_column).index)
            _stack_parts(panel, times, rows, names)
            panel.plot(times, rows["level"], "--", color=_GREY, label="level")
            panel.plot(times, rows["forecast"], color=_BLUE, label="forecast")
            title = [": ".join(map(str, key))]
            for decision in ("experts", "attends to"):
                if decision in rows:
                    title.append(f"{decision} {rows[decision].iloc[0]}")
            panel.set_title(printable("; ".join(title))[:_LONGEST_TITLE])
        _add_legend(figure, panels[0])


def _stack_parts(panel: Any, times: Any, rows: Any, names: Sequence[str]) -> None:
    """Shade what each part adds above the level, and what it takes away below it."""
    top = rows["level"]
    bottom = rows["level"]
    for number, name in enumerate(names, start=1):
        style = {"color": f"C{number}", "alpha": 0.6, "linewidth": 0}
        new_top = top + rows[name].clip(lower=0)
        new_bottom = bottom + rows[name].clip(upper=0)
        label = printable(name.removeprefix("known: "))
        panel.fill_between(times, top, new_top, label=label, **style)
        panel.fill_between(times, bottom, new_bottom, **style)
        top = new_top
        bottom = new_bottom


def plot_evaluation(
    report: Mapping[str, Any], selection: "Selection", predictor: Predictor, path: PathLike
) -> None:
    """Draw back-to-back forecasts against what happened, and the error by step and by period."""
    channels = selection.channels[:_MOST_EVALUATED_CHANNELS]
    # Each channel has a panel, the steps have one, and each kind of period has two.
    count = len(channels) + 1 + 2 * len(report["periods"])
    with _figure(path, height=1.1 + 1.5 * count) as figure:
        panels = iter(figure.subplots(count))
        channel_panels = list(islice(panels, len(channels)))
        _plot_backtest(channel_panels, channels, selection, predictor)
        _add_legend(figure, channel_panels[0])
        _plot_steps(next(panels), report)
        for unit, periods in report["periods"].items():
            _plot_periods(next(panels), next(panels), unit, periods)


def _plot_backtest(
    panels: Sequence[Any], channels: Sequence[int], selection: "Selection", predictor: Predictor
) -> None:
    """Draw the first entity's latest forecasts, a horizon apart, over its outcomes."""
    table = selection.table
    windows = selection.windows
    entities = windows.entities()
    back_to_back = np.flatnonzero(entities == entities[0])[:: windows.horizon]
    latest = windows[back_to_back[-_MOST_EVALUATED_FORECASTS:]]
    forecasts = forecast_batch(predictor, latest).point

    future_rows = latest.last_rows[:, None] + np.arange(1, windows.horizon + 1)
    first_row = future_rows.min()
    shown_rows = np.arange(first_row, future_rows.max() + 1)
    times = _on_the_local_clock(table.axis.times(table.ticks[shown_rows]))
    entity_name = "" if table.ids is None else f"{table.ids[entities[0]]}: "
    for panel, channel in zip(panels, channels, strict=True):
        panel.plot(times, table.values[shown_rows, channel], color=_GREY, label="actual")
        for index, rows in enumerate(future_rows):
            label = "forecast" if index == 0 else None
            panel.plot(times[rows - first_row], forecasts[index, :, channel], _BLUE, label=label)
        panel.set_title(printable(entity_name + table.channels[channel]))


def _plot_steps(panel: Any, report: Mapping[str, Any]) -> None:
    """Draw the error of the model and of each baseline at each step."""
    first_step, _ = report["scored_steps"]
    for name, scores in report["steps"].items():
        errors = np.array(scores["mse"], float)
        panel.plot(first_step + np.arange(len(errors)), errors, ".-", label=name.replace("_", " "))
    panel.set(title="Scaled MSE by step", xlabel="step", ylim=(0, None))
    panel.legend(ncols=5, fontsize=8, loc="lower right", bbox_to_anchor=(1, 0.95))


def _plot_periods(
    error_panel: Any, coverage_panel: Any, unit: str, periods: Mapping[str, Any]
) -> None:
    """Draw each period's error beside the baselines', and its intervals' coverage."""
    dates = np.array(list(periods), "datetime64[D]")
    scores = list(periods.values())
    error_panel.plot(dates, [period["mae"] for period in scores], ".-")
    for name in scores[0]["baselines"]:
        errors = [period["baselines"][name]["mae"] for period in scores]
        error_panel.plot(dates, errors, linewidth=0.7)
    error_panel.set(title=f"Scaled MAE by {unit}, in the same colours", ylim=(0, None))

    for level in scores[0]["intervals"]:
        coverage = np.array([period["intervals"][level]["coverage"] for period in scores], float)
        (line,) = coverage_panel.plot(dates, coverage, ".-")
        coverage_panel.axhline(float(level), color=line.get_color(), linestyle=":")
    coverage_panel.set(title=f"Coverage in percent by {unit}; the dotted lines are the levels")


def plot_inspection(report: Mapping[str, Any], path: PathLike) -> None:
    """Draw the experts' shares, the attention and any known values' importance."""
    decisions = report["decisions"]
    importance = report.get("importance")
    ratios = (1, 2, 1.5) if importance else (1, 2)
    with _figure(path, height=6, width=15 if importance else 11) as figure:
        panels = figure.subplots(1, len(ratios), width_ratios=ratios)
        _plot_experts(panels[0], decisions["expert_share"])
        _plot_attention(figure, panels[1], decisions["attention"], decisions["channels"])
        if importance:
            _plot_importance(panels[2], importance["mae_increase"])


def _plot_experts(panel: Any, shares: Sequence[float]) -> None:
    panel.bar([str(expert) for expert in range(len(shares))], shares, color=_BLUE)
    panel.set(title="Share of windows that each expert takes", xlabel="expert", ylim=(0, 1))


def _plot_attention(figure: Figure, panel: Any, attention: Any, channels: Sequence[str]) -> None:
    image = panel.imshow(attention, vmin=0, vmax=1, cmap="Blues")
    ticks = range(0, len(channels), math.ceil(len(channels) / _MOST_LABELS))
    labels = [printable(channels[tick]) for tick in ticks]
    panel.set_xticks(ticks, labels, rotation=90)
    panel.set_yticks(ticks, labels)
    panel.set_title("Share of windows in which a row's channel attends to a column's")
    figure.colorbar(image, shrink=0.7)


def _plot_importance(panel: Any, mae_increase: Mapping[str, float]) -> None:
    names = list(mae_increase)[:_MOST_LABELS]
    panel.barh(printable(names), [mae_increase[name] for name in names], color=_BLUE)
    panel.invert_yaxis()
    panel.set(title="What each known value adds", xlabel="rise in MAE when shuffled, %")


def plot_latency(rows: Sequence[Mapping[str, Any]], path: PathLike) -> None:
    """Draw a benchmark's latencies, with a panel for each batch size."""
    batches = sorted({row["batch"] for row in rows})
    with _figure(path, height=0.9 * len(batches) + 0.35 * len(rows)) as figure:
        panels = figure.subplots(len(batches), squeeze=False)[:, 0]
        for panel, batch in zip(panels, batches, strict=True):
            _plot_batch(panel, [row for row in rows if row["batch"] == batch])
            panel.set_title(f"Batch {batch}: milliseconds at p50, with a line to p99")


def _plot_batch(panel: Any, rows: Sequence[Mapping[str, Any]]) -> None:
    median = np.array([row["p50_ms"] for row in rows])
    tail = np.array([row["p99_ms"] for row in rows])
    labels = [f"{Path(row['model']).name}: {row['backend']} {row['precision']}" for row in rows]
    line_to_the_tail = [np.zeros(len(rows)), tail - median]
    panel.barh(range(len(rows)), median, xerr=line_to_the_tail, color=_BLUE)
    panel.set_yticks(range(len(rows)), labels)
    panel.invert_yaxis()
