"""A checkpoint's metadata, with a self-test that is made from none of the user's rows."""

from datetime import UTC, datetime, timedelta

import numpy as np

from duet_core.data.arrays import Floats
from duet_core.data.calendar import named_zone
from duet_core.data.encoding import encode_known, wall_clock
from duet_core.data.known import Feature, from_columns
from duet_core.data.schema import Schema
from duet_core.model.constants import DISTANCE_FLOOR
from duet_core.training.checkpoint import Checkpoint
from duet_core.version import __version__
from duet_export.formats.metadata import Factors, Metadata, ScalerValues, SelfTest, WorkedCase
from duet_export.reference.oracle import Oracle, near_boundary
from duet_export.reference.probes import ordinary_known

_PATTERNS = 4
_VALUES = 100_000  # of stored forecasts
_ATTEMPTS = 12
_HOUR, _DAY = timedelta(hours=1), timedelta(days=1)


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
