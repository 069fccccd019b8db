"""Why a forecast is what it is: its parts, and the decisions of DUET's body."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from duet_core.data.arrays import HISTORY, KNOWN, Booleans, Floats, Tensors, as_tensors, batch_size
from duet_core.data.calendar import HOLIDAY_NAMES
from duet_core.data.known import Feature
from duet_export.backends.runner import LoadedModel
from duet_export.formats.file import ModelFile
from duet_export.formats.framing import GATES, MASK, with_outputs
from duet_export.runtime.arrays import forecast, whole_horizon
from duet_export.runtime.inputs import Inputs

# A past row's typical value is its median over so many cycles: the fewest that outvote an outlier.
_CYCLES_FOR_A_MEDIAN = 3

# These are the parts of a forecast by name, each `[windows, steps, channels]`.
Parts = dict[str, NDArray[Any]]


def decisions(graph: ModelFile, batches: Iterable[Tensors]) -> tuple[Floats, Booleans]:
    """Return what an ONNX file's body decides for these windows.

    Those are the router's gates, `[windows, channels, experts]`, and the mask between channels,
    `[windows, channels, channels]`. Without a body there are no experts, and no channel attends to
    another.
    """
    # A compiled library needs no ONNX Runtime, so it is imported only here.
    from duet_export.backends.onnx_session import cpu_session, fixed_batch, run_in_fixed_batches

    config = graph.metadata.model
    wanted = []
    if config.body:
        wanted.append(GATES)
    if config.has_mask:
        wanted.append(MASK)
    session = cpu_session(with_outputs(graph.content, wanted))

    channels = config.channels
    gates = []
    masks = []
    for batch in batches:
        windows = batch_size(batch)
        found = {}
        if wanted:
            outputs = run_in_fixed_batches(session, wanted, batch, fixed_batch(session) or windows)
            found = dict(zip(wanted, outputs, strict=True))
        # A router may decide once for a whole window, and its channels then share its gates.
        gate = found[GATES].reshape(windows, -1, config.experts) if config.body else np.zeros(0)
        gates.append(np.broadcast_to(gate, (windows, channels, gate.shape[-1])))
        mask = found.get(MASK, np.eye(channels)) > 0
        masks.append(np.broadcast_to(mask, (windows, channels, channels)))
    return np.concatenate(gates), np.concatenate(masks)


def parts(model: LoadedModel, file: ModelFile, inputs: Inputs, steps: int, season: int) -> Parts:
    """Return the forecast, the parts that add up to it, and any decisions of the body.

    `season` is the table's, which serves a model that has none of its own.
    """
    config = model.metadata.model
    if config.is_seasonal:
        season = config.season
    at_usual_values, whole, effects = _effects_of_known(model, inputs, steps)
    level = _level(inputs.arrays[HISTORY], at_usual_values, season)
    found: Parts = {"forecast": whole, "level": level, "season": at_usual_values - level}
    found.update(effects)
    if file.kind == "onnx" and config.body:
        found.update(_described_decisions(file, inputs, steps))
    return found


def _effects_of_known(
    model: LoadedModel, inputs: Inputs, steps: int
) -> tuple[Floats, Floats, Parts]:
    """Return the forecast at usual known values, the real forecast, and what each column adds."""
    features = model.metadata.table.known
    lookback = model.metadata.model.lookback
    # The calendar's cycles have no usual value, so their effect counts as the season's.
    columns = [
        index
        for index, feature in enumerate(features)
        if feature.kind != "calendar" or feature.name in HOLIDAY_NAMES
    ]
    whole = forecast(model, inputs, steps).point.astype(np.float64)
    if not columns:
        return whole, whole, {}
    usual = _usual_values(features, inputs)

    def with_usual(replaced: list[int]) -> Floats:
        """Forecast with the usual values of these columns in place of their future ones."""
        if not replaced:
            return whole
        known = inputs.arrays[KNOWN].copy()
        known[:, lookback:, replaced] = usual[:, None, replaced]
        changed = Inputs({**inputs.arrays, KNOWN: known})
        return forecast(model, changed, steps).point.astype(np.float64)

    # Columns are added one by one, and then taken away in the same order. Each gets the mean of its
    # two effects, so that two columns that interact share alike.
    counts = range(len(columns) + 1)
    while_adding = [with_usual(columns[count:]) for count in counts]
    while_removing = [with_usual(columns[:count]) for count in counts]
    effects = (np.diff(while_adding, axis=0) - np.diff(while_removing, axis=0)) / 2
    names = [f"known: {features[column].name}" for column in columns]
    return while_adding[0], whole, dict(zip(names, effects, strict=True))


def _usual_values(features: Sequence[Feature], inputs: Inputs) -> Floats:
    """Return each number's median in the history, or its commonest category, `[windows, features]`.

    A column with no value there gets the mean that the model knows, or its first category.
    """
    history = inputs.arrays[HISTORY]
    has_no_reading = np.isnan(history).all(axis=2, keepdims=True)
    past = np.where(has_no_reading, np.nan, inputs.arrays[KNOWN][:, : history.shape[1]])
    usual = np.empty((len(past), len(features)))
    for index, feature in enumerate(features):
        column = past[..., index]
        if feature.categories:
            values = feature.mean + np.arange(len(feature.categories))
            counts = [np.count_nonzero(column == value, axis=1) for value in values]
            usual[:, index] = values[np.argmax(counts, axis=0)]
        else:
            usual[:, index] = np.nan_to_num(_median_of_readings(column, axis=1), nan=feature.mean)
    return usual


def _median_of_readings(values: Floats, axis: int) -> Floats:
    """Return the median of the cells that are not NaN, and NaN with no warning where none is."""
    median = np.ma.median(np.ma.masked_invalid(values), axis=axis)  # type: ignore[no-untyped-call]
    return np.asarray(median.filled(np.nan))


def _level(history: Floats, future: Floats, season: int) -> Floats:
    """Return the mean of the forecast `future` over the season around each of its steps."""
    steps = future.shape[1]
    rows = np.concatenate([history[:, -2 * season :], future], axis=1)
    if season == 1 or rows.shape[1] <= season:
        return future
    change_in_a_cycle = rows[:, season:] - rows[:, :-season]
    drift = np.nan_to_num(_median_of_readings(change_in_a_cycle, axis=1))[:, None]

    series = future
    if steps < season:
        # The forecast is under one cycle long, so the history's last rows complete that cycle.
        earlier = _typical_rows(history, season - steps, season, drift)
        earlier = np.where(np.isnan(earlier), future.mean(axis=1, keepdims=True), earlier)
        series = np.concatenate([earlier, future], axis=1)
    # Past its ends the series repeats its own cycles, moved by the drift.
    cycle_before = series[:, :season] - drift
    cycle_after = series[:, -season:] + drift
    extended = np.concatenate([cycle_before, series, cycle_after], axis=1)

    # An even season has no middle row, so its mean spans one row more, with both ends halved.
    weights = np.full(season, 1 / season)
    if season % 2 == 0:
        weights = np.convolve(weights, [0.5, 0.5])
    reach = len(weights) // 2
    end = extended.shape[1] - season
    around_the_steps = extended[:, end - steps - reach : end + reach]
    return np.asarray(sliding_window_view(around_the_steps, len(weights), axis=1) @ weights)


def _typical_rows(history: Floats, rows: int, season: int, drift: Floats) -> Floats:
    """Return the history's last `rows` as they would be without gaps and outliers.

    A cell is NaN if its phase has no reading in the last few cycles.
    """
    windows, lookback, channels = history.shape
    length = _CYCLES_FOR_A_MEDIAN * season
    recent = np.full((windows, length, channels), np.nan)
    recent[:, -min(lookback, length) :] = history[:, -length:]
    cycles = recent.reshape(windows, _CYCLES_FOR_A_MEDIAN, season, channels)[:, :, -rows:]
    cycles_ago = np.arange(_CYCLES_FOR_A_MEDIAN)[::-1, None, None]
    return _median_of_readings(cycles + cycles_ago * drift[:, None], axis=1)


def _described_decisions(file: ModelFile, inputs: Inputs, steps: int) -> Parts:
    """Return each channel's experts, and the channels that it attends to, as text."""
    metadata = file.metadata
    tensors = as_tensors(inputs.arrays[HISTORY], inputs.arrays.get(KNOWN))
    if KNOWN in tensors:
        # A forecast that rolls forward is described by its first run.
        rows = metadata.model.lookback + metadata.model.horizon
        tensors[KNOWN] = np.ascontiguousarray(tensors[KNOWN][:, :rows])
    gates, masks = decisions(file, [whole_horizon(metadata, tensors)])

    experts = np.empty(gates.shape[:2], object)
    attended = np.empty(gates.shape[:2], object)
    for series in np.ndindex(gates.shape[:2]):
        weights = enumerate(gates[series])
        chosen = [f"{expert} ({weight:.0%})" for expert, weight in weights if weight > 0]
        experts[series] = ", ".join(chosen)
        attended[series] = ", ".join(compress(metadata.table.channels, masks[series]))
    return {
        "experts": experts[:, None].repeat(steps, axis=1),
        "attends to": attended[:, None].repeat(steps, axis=1),
    }
