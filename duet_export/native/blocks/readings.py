"""The readings of a raw series, and the range that holds most of them."""

from duet_core.model.lags import layout_of
from duet_core.model.window_tables import RECURRENCES, window_tables
from duet_export.native.blob import padded
from duet_export.native.declarations import Declarations


def declare(c: Declarations) -> None:
    """Declare what readings.h needs. `WindowConfig` says why each threshold has its value."""
    window = c.window_config
    c.macro("LASTING_READINGS", window.lasting_readings)
    c.macro("BURST_RATIO", window.burst_ratio)
    c.macro("LEAST_WIDTH", window.least_width)
    c.macro("RESTING_RATIO", window.resting_ratio)
    c.macro("RECURRENCES", RECURRENCES)

    layout = layout_of(c.config)
    tables = window_tables(layout)
    c.macro("RECURRING_LAG_COUNT", len(tables.recurring_lags))
    c.table("int", "RECURRING_LAGS", tables.recurring_lags, "A size that recurs so is no burst.")
    c.macro("RANKS", len(tables.readings_for_rank))
    c.table(
        "float",
        "READINGS_FOR_RANK",
        tables.readings_for_rank.tolist(),
        "[rank]: with so many readings, the bulk ends at the peak of this rank",
    )

    # These serve one series at a time.
    steps = (padded(layout.rows),)
    c.buffer("seen", steps, "[step]: 1 where there is a reading, and else 0")
    c.buffer("kept", steps, "[step]: 1 where that reading is no burst, and else 0")
    c.buffer("peaks", (2, padded(layout.cycles)), "[side][cycle]: of the series and its negative")

    c.buffer("is_dead", (c.most_series,), "[series]: it has no reading", "bool")
    c.buffer("rests_on_zero", (c.most_series,), "[series]: zero seems to be its floor", "bool")
