"""The weights of a raw series' steps, and its own units."""

from duet_core.head_config import MEMORIES, RAW_STATISTICS, RESIDUAL_KINDS
from duet_core.model.lags import layout_of
from duet_core.model.window_tables import LOG_SCALE, OUTLIER_GAIN, window_tables
from duet_export.native.blob import STRIP, padded
from duet_export.native.declarations import Declarations


def declare(c: Declarations) -> None:
    """Declare what window.h needs. `WindowConfig` says why each threshold has its value."""
    window = c.window_config
    c.macro("TRUSTED_DISTANCE", window.trusted_distance)
    c.macro("IGNORED_DISTANCE", window.ignored_distance)
    c.macro("LEAST_SPREAD", window.least_spread)
    c.macro("LONE_SPREAD", window.lone_spread)
    c.macro("OUTLIER_GAIN", OUTLIER_GAIN)
    c.macro("LOG_SCALE", LOG_SCALE)

    layout = layout_of(c.config)
    tables = window_tables(layout)
    c.macro("EXCUSING_LAG_COUNT", len(tables.excusing_lags))
    c.table("int", "EXCUSING_LAGS", tables.excusing_lags, "A like outlier so far away excuses one.")
    c.macro("AGE_BANDS", tables.age_bands.shape[1])
    c.dense_on_runs("age_bands", tables.age_bands, 1, "These are means over spans of the past.")
    # The other raw statistics say on how much each rule's errors rest, which features.h finds.
    statistics = RAW_STATISTICS - RESIDUAL_KINDS * MEMORIES
    c.macro("WINDOW_STATISTICS", statistics)

    series = c.most_series
    c.buffer("distances", (padded(layout.rows),), "[step]: of one series, beyond its bulk")
    # With one more strip, a vector may start at any step.
    c.buffer("step_weights", (series, padded(layout.rows) + STRIP), "[series][step]: from 0 to 1")
    c.buffer("is_whole", (series,), "[series]: every one of its steps weighs 1", "bool")
    c.buffer(
        "window_statistics",
        (series, padded(statistics)),
        "[series][statistic]: what the network is told of gaps and outliers",
    )
