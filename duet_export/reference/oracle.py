"""The reference model in float64, which every export is held to, and the metadata that it gives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from duet_core.data.arrays import Booleans, Floats, Forecast, Tensors, chunks
from duet_core.data.calendar import named_zone
from duet_core.data.encoding import encode_known, wall_clock
from duet_core.data.known import Feature, from_columns
from duet_core.data.schema import Schema
from duet_core.model.constants import DISTANCE_FLOOR
from duet_core.model.devices import suited_threads
from duet_core.model.duet import Output, Overrides
from duet_core.model.mask import ChannelMask, gram_distances
from duet_core.training.checkpoint import Checkpoint
from duet_core.version import __version__
from duet_export.formats.metadata import Factors, Metadata, ScalerValues, SelfTest, WorkedCase
from duet_export.graph.weights import largest_tensor, multiplications
from duet_export.reference.probes import Probes, ordinary_known, raw_inputs

_REFERENCE_WORK = 4e11  # multiply-adds a window: about half a minute on one core
_SHORTLIST_WORK = 1e7
_CHUNK_VALUES = 2**20
_TRIALS = 2048
# Far beyond what the Gram product can be off by: its error of about 1e-14 |u|^2 stands beside
# a floor of 1e-10 |u|^2.
_DOUBT = 0.005
_PAIRS = 2**15  # at a time
MARGIN = 1e-3
_MAX_MISSES = 32
_PATTERNS = 4
_VALUES = 100_000  # of stored forecasts
_ATTEMPTS = 12
_HOUR, _DAY = timedelta(hours=1), timedelta(days=1)


@dataclass(frozen=True)
class ReferenceOutput:
    """What the model computes and decides for one window."""

    inputs: Tensors  # a batch of one
    forecast: Floats  # raw, and stacked with any quantiles
    shares: Tensor
    chosen: Tensor
    keep_probability: Tensor | None


class Oracle:
    """A checkpoint's reference model in float64."""

    def __init__(self, checkpoint: Checkpoint, reference: bool = True) -> None:
        config = checkpoint.config
        self.config, self.scaler = config, checkpoint.scaler
        pairwise_work = (config.channels * config.bins) ** 2 * config.body
        self.reference = reference and pairwise_work <= _REFERENCE_WORK
        # What sets the number of windows that a gate takes.
        self.work = config.channels * config.parameters + pairwise_work * self.reference
        self.work += 4 * multiplications(config) * config.is_seasonal  # which runs at each step
        self._model = checkpoint.module(self.reference).double()
        self._raw = checkpoint.raw_module(self._model)
        self._pair_values = config.bins if self.reference else 1
        if reference and pairwise_work > _SHORTLIST_WORK:
            self._model.set_submodule("mask", ShortlistMask(self._model.mask, config.threshold))
            self.reference, self._pair_values = True, 1

    @torch.inference_mode()
    def _run(self, inputs: Tensors, given: Overrides) -> tuple[Floats, Output]:
        with suited_threads(self.config):
            raw, output = self._raw.run(*self._raw.tensors(inputs), given=given)
        arrays = {name: one.numpy() for name, one in raw.items()}
        return Forecast.from_tensors(arrays, self.config.quantiles).stacked(), output

    def forecasts(self, inputs: Tensors) -> tuple[Floats, Booleans]:
        """The raw, stacked forecasts of a batch, and which experts it reached."""
        config = self.config
        size = max(_CHUNK_VALUES // largest_tensor(config, self._pair_values), 1)
        parts, reached = [], np.zeros(config.experts, bool)
        for chunk in chunks(inputs, size):
            forecast, output = self._run(chunk, Overrides())
            parts.append(forecast)
            reached |= output.routing.chosen.any(0).numpy()
        return np.concatenate(parts), reached

    def truth(self, window: Tensors) -> ReferenceOutput:
        """Return the forecast of one window, with the decisions behind it."""
        forecast, output = self._run(window, Overrides())
        keep = None if output.keep_probability is None else output.keep_probability[0]
        routing = output.routing
        return ReferenceOutput(window, forecast[0], routing.shares, routing.chosen, keep)

    def forecast_deciding(self, window: Tensors, chosen: Tensor, mask: Tensor | None) -> Floats:
        """One window's raw forecast under these decisions, in place of the model's own."""
        given = Overrides(chosen=chosen, mask=None if mask is None else mask[None].double())
        forecast: Floats = self._run(window, given)[0][0]
        return forecast

    @torch.inference_mode()
    def probes_for(self, experts: list[int]) -> Probes:
        """A window for each of these experts, where a random search finds one."""
        config, router = self.config, self._model.router
        generator = np.random.default_rng(3)
        # Trained routers are most decisive along their own first layer.
        first_layer = router.score[0].get_parameter("weight").numpy()
        trials = generator.normal(size=(_TRIALS, len(first_layer))) @ first_layer
        trials /= np.sqrt(np.square(trials).mean(1, keepdims=True)) + 1e-30
        routing = router(torch.from_numpy(trials))
        found = [expert for expert in experts if routing.chosen[:, expert].any()]
        rows = trials[routing.gates.argmax(0).numpy()[found]]
        # The noise has no mean over the channels, so that a joint router still sees the row.
        noise = generator.normal(0, 0.3, (len(found), config.lookback, config.channels))
        history = rows[:, :, None] + noise - noise.mean(2, keepdims=True)
        names = [f"a window for expert {expert}" for expert in found]
        return Probes(names, raw_inputs(config, self.scaler, history))


class ShortlistMask(nn.Module):
    """A float64 Gram product finds each channel's nearest and the pairs near the threshold.

    Those are then computed as the paper defines them. The others cannot change sides.
    """

    def __init__(self, mask: ChannelMask, threshold: float) -> None:
        super().__init__()
        self.mask, self.threshold = mask, threshold

    def forward(self, series: Tensor) -> Tensor:
        """Return the probability that channel i attends to channel j."""
        metric, spectra = self.mask.metric, torch.fft.rfft(series).abs()
        projected = spectra @ metric.T
        distances = gram_distances(projected)
        rough = self.mask.probability(distances, projected)
        decisive = (rough - self.threshold).abs() < _DOUBT
        rough.diagonal(dim1=1, dim2=2).fill_(-1)
        decisive.scatter_(2, rough.argmax(2, keepdim=True), True)
        for pairs in decisive.nonzero().split(_PAIRS):
            window, i, j = pairs.T
            difference = spectra[window, i] - spectra[window, j]
            distances[window, i, j] = (difference @ metric.T).square().sum(-1)
        return self.mask.probability(distances, projected)


class Flip(NamedTuple):
    """Entries of `chosen` or `mask` to invert, in one row."""

    margin: float
    in_mask: bool
    row: int
    columns: list[int]


def near_boundary(truth: ReferenceOutput, threshold: float) -> Iterator[Flip]:
    """Every decision that lies within MARGIN of going the other way."""
    gaps = truth.shares[:, :, None] - truth.shares[:, None]
    swappable = truth.chosen[:, :, None] & ~truth.chosen[:, None] & (gaps <= MARGIN)
    for row, kept, dropped in swappable.nonzero().tolist():
        yield Flip(float(gaps[row, kept, dropped]), False, row, [kept, dropped])
    if truth.keep_probability is not None:
        margins = (truth.keep_probability - threshold).abs().fill_diagonal_(1)
        for row, column in (margins <= MARGIN).nonzero().tolist():
            yield Flip(float(margins[row, column]), True, row, [column])


def explain(
    oracle: Oracle, truth: ReferenceOutput, tolerance_used: Callable[[Floats], Floats]
) -> list[Flip] | None:
    """Near-boundary flips under which the model's forecast is within tolerance, or None.

    Greedy: a flip is kept when it brings the model closer. Nothing is excused by the search
    itself, only by the flipped model then meeting the full tolerance.
    """
    threshold, chosen = oracle.config.threshold, truth.chosen
    mask = None if truth.keep_probability is None else truth.keep_probability > threshold
    candidates = sorted(near_boundary(truth, threshold))
    used, kept, misses = tolerance_used(truth.forecast), [], 0
    while used.max() > 1:
        if not candidates or misses == _MAX_MISSES:
            return None
        flip = _likeliest(candidates, used.max(0))
        candidates.remove(flip)
        new_chosen, new_mask = chosen.clone(), None if mask is None else mask.clone()
        if flip.in_mask and new_mask is not None:
            new_mask[flip.row, flip.columns] ^= True
        elif chosen[flip.row, flip.columns].tolist() == [True, False]:
            new_chosen[flip.row, flip.columns] ^= True
        else:
            continue  # an earlier swap already moved one of the two
        trial = tolerance_used(oracle.forecast_deciding(truth.inputs, new_chosen, new_mask))
        if np.square(trial).sum() < np.square(used).sum():
            chosen, mask, used, misses = new_chosen, new_mask, trial, 0
            kept.append(flip)
        else:
            misses += 1
    return kept


def _likeliest(candidates: list[Flip], used_by_channel: Floats) -> Flip:
    """A flip shows most in its own channel: take the worst channel's, then the nearest to a tie."""
    failing = np.where(used_by_channel > 1, used_by_channel, 0)
    return max(candidates, key=lambda flip: failing[flip.row])


def describe(checkpoint: Checkpoint) -> Metadata:
    """Return the metadata that a checkpoint's fp32 file would have."""
    return Metadata(
        written_by=__version__,
        model=checkpoint.config,
        table=checkpoint.schema,
        scaler=ScalerValues(checkpoint.scaler.mean.tolist(), checkpoint.scaler.std.tolist()),
        distance_floor=DISTANCE_FLOOR,
        intervals=checkpoint.intervals,
        calibration=checkpoint.calibration,
        origin=checkpoint.origin,
        self_test=_make_self_test(checkpoint),
    )


def _make_self_test(checkpoint: Checkpoint) -> SelfTest:
    config = checkpoint.config
    oracle, generator = Oracle(checkpoint, reference=False), np.random.default_rng(2)
    count = 4 if config.channels <= 64 else 2
    rows = config.horizon * config.arrays
    kept = int(np.clip(_VALUES // (count * config.channels), config.arrays, rows))
    steps = np.linspace(0, rows - 1, kept).round().astype(int).tolist()
    windows, forecasts = zip(*(_safe_window(oracle, generator) for _ in range(count)), strict=True)
    raw = np.stack(forecasts)[:, steps]
    return SelfTest(
        windows=list(windows),
        steps=steps,
        forecast=raw.astype("<f4").tobytes(),
        worked_case=worked_case(checkpoint.schema),
    )


def _safe_window(oracle: Oracle, generator: np.random.Generator) -> tuple[Factors, Floats]:
    """A window whose decisions lie far from their boundaries, so that no hardware flips one."""
    config, scaler = oracle.config, oracle.scaler
    angles = np.linspace(0, 2 * np.pi, config.lookback)
    waves = np.sin(generator.uniform(0.3, 6, (_PATTERNS, 1)) * angles + generator.uniform(0, 7))
    patterns = waves + 0.3 * generator.normal(size=waves.shape)
    time = np.vstack([np.ones(config.lookback), patterns]).round(3)
    loadings = generator.normal(0, 0.35, (len(time), config.channels))

    known = None
    if scaler.known is not None:
        known = scaler.known.unscale(ordinary_known(config, 1, generator)[0]).tolist()

    attempts = []
    for _ in range(_ATTEMPTS):
        raw = loadings * scaler.std
        raw[0] += scaler.mean
        factors = Factors(time.tolist(), raw.tolist(), known)
        truth = oracle.truth(factors.inputs())
        close = list(near_boundary(truth, config.threshold))
        attempts.append((min((flip.margin for flip in close), default=1), factors, truth.forecast))
        if not close:
            break
        rows = sorted({flip.row for flip in close})
        loadings[:, rows] = generator.normal(0, 0.35, (len(time), len(rows)))
    _, factors, forecast = max(attempts, key=lambda attempt: attempt[0])
    return factors, forecast


def worked_case(schema: Schema) -> WorkedCase | None:
    """Return a case that shows each weekday, a month's end, any clock change and any holiday."""
    if not schema.known:
        return None
    year = 2024 if schema.holidays is None else schema.holidays.last_year - 1
    start = datetime(year, 2, 25, 5, 45, tzinfo=UTC)
    times = [start + step * (_DAY + _HOUR + timedelta(minutes=7)) for step in range(7)]
    if schema.timezone:
        times += _around_clock_changes(schema.timezone, start)
    if schema.holidays is not None:
        listed = [day for day in schema.holidays.dates if day.year == year]
        holiday = listed[-1] if listed else start.date()
        noon = datetime(holiday.year, holiday.month, holiday.day, 12, tzinfo=UTC)
        times += [noon + days * _DAY for days in (-1, 0, 1)]
    texts = [(one if schema.timezone else one.replace(tzinfo=None)).isoformat() for one in times]
    columns = {one.name: _values(one, len(times)) for one in from_columns(schema.known)}
    return WorkedCase(
        times=texts,
        local_times=np.datetime_as_string(wall_clock(texts, schema), "s").tolist(),
        columns=columns,
        known=encode_known(schema, columns, texts).tolist(),
    )


def _around_clock_changes(zone: str, start: datetime) -> list[datetime]:
    """Return the hours on both sides of each change of the clock in the year from `start`."""
    clock = named_zone(zone)
    hours = [start + count * _HOUR for count in range(365 * 24)]
    offsets = [hour.astimezone(clock).utcoffset() for hour in hours]
    changes = [at for at in range(1, len(hours)) if offsets[at] != offsets[at - 1]]
    return [hour for at in changes for hour in hours[at - 1 : at + 1]]


def _values(feature: Feature, count: int) -> list[str | float]:
    if feature.kind == "number":
        return [float(step) for step in range(count)]
    return [str(feature.categories[-step % len(feature.categories)]) for step in range(count)]
