"""What a user asks of a table's forecast, apart from how the table is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from duet_export.runtime.bounds import Levels, Quantiles


@dataclass(frozen=True, kw_only=True)
class ForecastRequest:
    """Each field is the keyword of `Forecaster.predict_df` that has its name."""

    future: Any = None  # A frame or a path. Its precise type would need pandas.
    horizon: int | None = None
    level: Levels = None
    quantiles: Quantiles = None
    sums: bool = False
    target: str | Sequence[str] | None = None
