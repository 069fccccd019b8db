"""Why a forecast is what it is: its parts, and the decisions of DUET's body."""

from collections.abc import Iterable
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans, Floats, Tensors, as_tensors, batch_size
from duet_core.data.calendar import HOLIDAY_NAMES
from duet_export.backends.runner import LoadedModel
from duet_export.formats.file import ModelFile
from duet_export.formats.framing import GATES, MASK, with_outputs
from duet_export.runtime.arrays import ModelPredictor, whole_horizon


def decisions(graph: ModelFile, batches: Iterable[Tensors]) -> tuple[Floats, Booleans]:
    """Return an ONNX file's gates, `[windows, channels, experts]`, and its masks."""
    from duet_export.backends.onnx_cpu import cpu_session  # which a library does without

    config = graph.metadata.model
    tensors = [GATES] * config.body + [MASK] * config.has_mask
    session, gates, masks = cpu_session(with_outputs(graph.content, tensors)), [], []
    for batch in batches:
        shape = batch_size(batch), config.channels
        found = dict(zip(tensors, session.run(tensors, batch), strict=False))
        own = found[GATES].reshape(shape[0], -1, config.experts) if config.body else np.zeros(0)
        gates.append(np.broadcast_to(own, (*shape, own.shape[-1])))
        masks.append(np.broadcast_to(found.get(MASK, np.eye(shape[1])) > 0, (*shape, shape[1])))
    return np.concatenate(gates), np.concatenate(masks)


def parts(
    model: LoadedModel, file: ModelFile, history: Floats, known: Any, steps: int, season: int
) -> dict[str, Any]:
    """Return the forecast, its parts and any decisions, each `[windows, steps, channels]`."""
    config, features = model.metadata.model, model.metadata.table.known
    columns = [
        at for at, one in enumerate(features) if one.kind != "calendar" or one.name in HOLIDAY_NAMES
    ]
    usual = None
    if known is not None:  # a number's median in the history, and the commonest category there
        past = known[:, : config.lookback]
        commonest = np.array([pd.DataFrame(one).mode().iloc[0] for one in past])
        usual = np.where(config.cardinalities, commonest, np.median(past, 1))[:, None]

    def without(hidden: list[int]) -> Floats:
        own = None if known is None else known.copy()
        if own is not None and usual is not None:
            own[:, config.lookback :, hidden] = usual[..., hidden]
        return ModelPredictor(model).forecast(history, steps, known=own).point.astype(np.float64)

    # Columns are added in order and in reverse, so that two that interact share alike.
    forwards = [without(columns[at:]) for at in range(len(columns) + 1)]
    backwards = [without(columns[:at]) for at in range(len(columns) + 1)]
    effects = (np.diff(forwards, axis=0) - np.diff(backwards, axis=0)) / 2
    level = _level(history, forwards[0], config.season if config.is_seasonal else season)
    found: dict[str, Any] = {"forecast": forwards[-1], "level": level}
    found["season"] = forwards[0] - level
    found |= {f"known: {features[at].name}": one for at, one in zip(columns, effects, strict=True)}
    if file.kind == "onnx" and config.body:
        gates, masks = decisions(file, [whole_horizon(model.metadata, as_tensors(history, known))])
        names = model.metadata.table.channels
        experts = [
            [", ".join(f"{at} ({one:.0%})" for at, one in enumerate(row) if one) for row in own]
            for own in gates
        ]
        attended = [[", ".join(compress(names, row)) for row in own] for own in masks]
        for name, texts in (("experts", experts), ("attends to", attended)):
            found[name] = np.array(texts, object)[:, None].repeat(steps, 1)
    return found


def _level(history: Floats, forecast: Floats, season: int) -> Floats:
    """Return the mean of the forecast over the season around each step."""
    rows, steps = np.concatenate([history[:, -2 * season :], forecast], 1), forecast.shape[1]
    if season == 1 or rows.shape[1] <= season:
        return forecast
    # Past its ends the forecast repeats its own cycles, moved by the usual change in a cycle.
    drift = np.median(rows[:, season:] - rows[:, :-season], 1, keepdims=True)
    own = rows[:, -max(steps, season) :]
    extended = np.concatenate([own[:, :season] - drift, own, own[:, -season:] + drift], 1)
    weights = np.convolve(np.ones(season) / season, [1] if season % 2 else [0.5, 0.5])
    means = np.apply_along_axis(np.convolve, 1, extended, weights, "same")
    return means[:, -season - steps : -season]
