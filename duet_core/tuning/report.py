"""What tuning returns. Every score is on the validation part, in scaled units."""

from typing import Literal

from duet_core.reports import Report


class ModelRow(Report, frozen=True, kw_only=True):
    """One model's line in the report."""

    name: str
    mse: float | None = None  # None if it failed
    mae: float | None = None
    pinball: float | None = None  # None without quantiles
    lookback: int | None = None
    epochs: int | None = None
    seconds: float | None = None
    weight: float = 0.0  # its share of the blend
    latency_ms: float | None = None  # of one window in PyTorch; measured only beside a teacher


class Teaching(Report, frozen=True, kw_only=True):
    """What an outside teacher gave."""

    name: str
    revision: str | None
    weight: float  # its share of the result; 0 if validation kept only untaught candidates
    labelled_windows: int
    seconds: float  # that labelling took
    validation_windows: int  # on which `models` were scored
    models: list[ModelRow]  # the teacher, its best student, and the best untaught candidate


class Tuning(Report, frozen=True, kw_only=True):
    """The report of `tune`."""

    output: str
    before_refit: str | None
    result: Literal["student", "single"]
    reason: str | None  # why it is a single model
    model: ModelRow
    blend: ModelRow | None
    candidates: list[ModelRow]
    baselines: list[ModelRow]
    validation_windows: int
    seconds: float
    teacher: Teaching | None
