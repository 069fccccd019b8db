"""Pictures of forecasts, errors, decisions and timings."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from duet_core.data.arrays import interval_quantiles
from duet_core.files import PathLike, writing
from duet_core.messages import printable
from duet_core.scoring.predictor import Predictor, forecast_batch
from duet_core.scoring.scorer import QuantileRequest

if TYPE_CHECKING:
    from duet_core.scoring.backtest import Selection
    from duet_export.runtime.frames import TableForecast

_MAX_PANELS = 8
_STYLE: Any = {
    "text.parse_math": False,  # a name with $ in it is text
    "date.converter": "concise",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "svg.fonttype": "none",
}
_PAST, _FORECAST = "#444444", "#1f6fb5"


@contextmanager
def _figure(path: PathLike | None, width: float, height: float) -> Iterator[Figure]:
    with matplotlib.rc_context(_STYLE):
        figure = Figure((width, height), layout="constrained")
        yield figure
        if path is not None:
            with writing(path) as file:
                figure.savefig(file, format=Path(path).suffix[1:].lower(), dpi=110)


def _on_the_wall(times: Any) -> Any:
    return times.tz_localize(None) if getattr(times, "tz", None) else times


def _bands(asked: QuantileRequest) -> dict[str, Sequence[float]]:
    """Name the pairs of quantiles to shade, from the narrowest: the intervals, or else all."""
    if asked.levels:
        return {f"{level:g}% interval": interval_quantiles([level]) for level in asked.levels}
    below = [share for share in reversed(asked.quantiles) if share < 0.5] or [0.5]
    above = [share for share in asked.quantiles if share > 0.5] or [0.5]
    count = max(len(below), len(above))
    pairs = zip(*((side + side[-1:] * count)[:count] for side in (below, above)), strict=True)
    return {f"{100 * low:g}% to {100 * high:g}%": (low, high) for low, high in pairs if low < high}


def plot_forecast(result: "TableForecast", path: PathLike | None = None) -> Figure:
    """Draw each series' recent history, forecast and intervals."""
    table, entities = result.table, len(result.history)
    lookback = min(result.history.shape[1], max(6 * result.steps, 60))
    real = np.diff(table.offsets) - (0 if table.padding is None else table.padding)
    series = [(e, c) for e in range(entities) for c in result.channels]
    shown = series[:_MAX_PANELS]
    steps = np.arange(1 - lookback, result.steps + 1)
    times, ids = _on_the_wall(result.times(steps)), result.ids
    with _figure(path, 9, 0.6 + 1.5 * len(shown)) as figure:
        panels = figure.subplots(len(shown), squeeze=False, sharex=ids is None)[:, 0]
        for panel, (entity, channel) in zip(panels, shown, strict=True):
            own = times[entity * len(steps) :][: len(steps)]
            rows, future = min(lookback, real[result.entities[entity]]), own[lookback:]
            past, history = own[lookback - rows : lookback], result.history[entity, -rows:, channel]
            panel.plot(past, history, color=_PAST, label="history")
            point = result.forecast.point[entity, :, channel]
            panel.plot(future, point, color=_FORECAST, label="forecast")
            for rank, (label, shares) in enumerate(_bands(result.asked).items()):
                low, high = (result.forecast.quantiles[q][entity, :, channel] for q in shares)
                style = {"color": _FORECAST, "alpha": 0.2 / (1 + rank), "linewidth": 0}
                panel.fill_between(future, low, high, label=label, **style)
            name = result.table.channels[channel]
            panel.set_title(printable(name if ids is None else f"{ids[entity]}: {name}"))
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=5)
        if len(series) > len(shown):
            figure.supxlabel(f"The first {len(shown)} of {len(series):,} series", fontsize=9)
    return figure


def plot_parts(parts: Any, path: PathLike) -> None:
    """Draw each series' forecast as its level, with the other parts stacked on that."""
    *ids, time = parts.columns[: list(parts).index("channel")]
    names = [name for name in parts if name == "season" or name.startswith("known: ")]
    shown = list(islice(parts.groupby([*ids, "channel"], sort=False), _MAX_PANELS))
    with _figure(path, 9, 0.8 + 2 * len(shown)) as figure:
        panels = figure.subplots(len(shown), squeeze=False)[:, 0]
        for panel, (key, own) in zip(panels, shown, strict=True):
            times = _on_the_wall(own.set_index(time).index)
            edges = {1: own.level, -1: own.level}  # of the parts above the level, and below it
            for number, name in enumerate(names, 1):
                for side, edge in edges.items():
                    edges[side] = edge + own[name].where(side * own[name] > 0, 0)
                    label = printable(name.removeprefix("known: ")) if side > 0 else None
                    style = {"color": f"C{number}", "alpha": 0.6, "linewidth": 0}
                    panel.fill_between(times, edge, edges[side], label=label, **style)
            panel.plot(times, own.level, "--", color=_PAST, label="level")
            panel.plot(times, own.forecast, color=_FORECAST, label="forecast")
            decided = [f"{n} {own[n].iloc[0]}" for n in ("experts", "attends to") if n in own]
            panel.set_title(printable("; ".join([": ".join(map(str, key)), *decided]))[:110])
        figure.legend(*panel.get_legend_handles_labels(), loc="outside upper right", ncols=6)


def plot_evaluation(
    report: Mapping[str, Any], selection: "Selection", predictor: Predictor, path: PathLike
) -> None:
    """Back-to-back forecasts against what happened, and the error at each step."""
    table, windows, channels = selection.table, selection.windows, selection.channels[:4]
    entity = table.entity_of_row[windows.starts]
    latest = windows[np.flatnonzero(entity == entity[0])[:: windows.horizon][-6:]]
    rows = (latest.starts + windows.lookback)[:, None] + np.arange(windows.horizon)
    forecast, span = forecast_batch(predictor, latest).point, np.arange(rows.min(), rows.max() + 1)
    count = len(channels) + 1 + 2 * len(report["periods"])
    with _figure(path, 9, 1.1 + 1.5 * count) as figure:
        all_panels = iter(figure.subplots(count))
        *panels, bottom = islice(all_panels, len(channels) + 1)
        for unit, periods in report["periods"].items():
            _plot_periods(next(all_panels), next(all_panels), unit, periods)
        for panel, channel in zip(panels, channels, strict=True):
            times = _on_the_wall(table.axis.times(table.ticks[span]))
            panel.plot(times, table.values[span, channel], color=_PAST, label="actual")
            for index, (own, steps) in enumerate(zip(rows, forecast[..., channel], strict=True)):
                label = None if index else "forecast"
                panel.plot(times[own - span[0]], steps, _FORECAST, label=label)
            owner = "" if table.ids is None else f"{table.ids[entity[0]]}: "
            panel.set_title(printable(owner + table.channels[channel]))
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
        for name, scores in report["steps"].items():
            errors = np.array(scores["mse"], float)
            steps = report["scored_steps"][0] + np.arange(len(errors))
            bottom.plot(steps, errors, ".-", label=name.replace("_", " "))
        bottom.set(title="Scaled MSE by step", xlabel="step", ylim=(0, None))
        bottom.legend(ncols=5, fontsize=8, loc="lower right", bbox_to_anchor=(1, 0.95))


def _plot_periods(of_errors: Any, of_coverage: Any, unit: str, periods: dict[str, Any]) -> None:
    """Draw each period's error beside the baselines', and its intervals' coverage."""
    dates, scores = np.array(list(periods), "datetime64[D]"), list(periods.values())
    of_errors.plot(dates, [one["mae"] for one in scores], ".-")
    for name in scores[0]["baselines"]:
        of_errors.plot(dates, [one["baselines"][name]["mae"] for one in scores], linewidth=0.7)
    of_errors.set(title=f"Scaled MAE by {unit}, in the same colours", ylim=(0, None))
    for level in scores[0]["intervals"]:
        held = np.array([one["intervals"][level]["coverage"] for one in scores], float)
        (line,) = of_coverage.plot(dates, held, ".-")
        of_coverage.axhline(float(level), color=line.get_color(), linestyle=":")
    of_coverage.set(title=f"Coverage in percent by {unit}; the dotted lines are the levels")


def plot_inspection(report: Mapping[str, Any], path: PathLike) -> None:
    """Draw the experts' shares, the attention and the known values' importance."""
    found, importance = report["decisions"], report.get("importance")
    names, shares = printable(found["channels"]), found["expert_share"]
    with _figure(path, 15 if importance else 11, 6) as figure:
        ratios = (1, 2, 1.5) if importance else (1, 2)
        left, right, *third = figure.subplots(1, len(ratios), width_ratios=ratios)
        if importance:
            increases = dict(list(printable(importance["mae_increase"]).items())[:30])
            third[0].barh(list(increases), list(increases.values()), color=_FORECAST)
            third[0].invert_yaxis()
            third[0].set(title="What each known value adds", xlabel="rise in MAE when shuffled, %")
        left.bar([str(expert) for expert in range(len(shares))], shares, color=_FORECAST)
        left.set(title="Share of windows that each expert takes", xlabel="expert", ylim=(0, 1))
        image = right.imshow(found["attention"], vmin=0, vmax=1, cmap="Blues")
        ticks = range(0, len(names), -(-len(names) // 30))
        right.set_xticks(ticks, [names[at] for at in ticks], rotation=90)
        right.set_yticks(ticks, [names[at] for at in ticks])
        right.set_title("Share of windows in which a row's channel attends to a column's")
        figure.colorbar(image, shrink=0.7)


def plot_latency(rows: Sequence[Mapping[str, Any]], path: PathLike) -> None:
    """Draw a benchmark's latencies, with a panel for each batch size."""
    batches = sorted({row["batch"] for row in rows})
    with _figure(path, 9, 0.9 * len(batches) + 0.35 * len(rows)) as figure:
        panels = figure.subplots(len(batches), squeeze=False)[:, 0]
        for panel, batch in zip(panels, batches, strict=True):
            own = [row for row in rows if row["batch"] == batch]
            median, tail = (np.array([row[key] for row in own]) for key in ("p50_ms", "p99_ms"))
            labels = [f"{Path(r['model']).name}: {r['backend']} {r['precision']}" for r in own]
            panel.barh(range(len(own)), median, xerr=[0 * tail, tail - median], color=_FORECAST)
            panel.set_yticks(range(len(own)), labels)
            panel.invert_yaxis()
            panel.set_title(f"Batch {batch}: milliseconds at p50, with a line to p99")
