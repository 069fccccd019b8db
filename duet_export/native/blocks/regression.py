"""The regression on known values within a window."""

from duet_core.data.arrays import Floats
from duet_core.head_config import RegressionConfig
from duet_core.model.lags import layout_of
from duet_core.model.window_tables import NO_INFORMATION, window_tables
from duet_export.native.blob import padded
from duet_export.native.declarations import Declarations


def declare(c: Declarations) -> None:
    """Declare what regression.h needs. `RegressionConfig` says why each constant has its value."""
    regression = c.config.head_config.regression
    c.macro("COLUMNS", regression.columns, "These are the regression's, made from known values.")
    c.macro("UNKNOWNS", regression.unknowns, "A window fits the columns, and any tails.")
    c.macro("HAS_DAY_TYPES", regression.has_day_types, "The first column tells them apart.")
    c.macro("DAY_TYPE_PRIOR", regression.day_type_prior)
    c.macro("HAS_TAILS", regression.has_tails)
    c.macro("TAIL", regression.tail)
    c.macro("LINGERING_COLUMNS", regression.lingering_columns, "These are the last ones.")
    if regression.lingering_columns:
        c.macro("LINGERING_LAG_COUNT", len(regression.lingering_lags))
        c.table("int", "LINGERING_LAGS", regression.lingering_lags, "[lag]: in steps")
    c.macro("PERSISTENCE", regression.persistence)
    c.macro("RIDGE", regression.ridge)
    c.macro("PRIOR_SWINGS", regression.prior_swings)
    c.macro("LEAST_RANGE", regression.least_range)
    c.macro("RANGE_MARGIN", regression.margin)
    c.macro("FURTHEST_FITTED", regression.furthest)
    c.macro("NO_INFORMATION", NO_INFORMATION)
    _declare_weights(c)
    _declare_buffers(c, regression)


def _declare_weights(c: Declarations) -> None:
    def take(name: str) -> Floats:
        c.replace(f"raw.regression.{name}")
        return c.weights[f"raw.regression.{name}"]

    known_of_column = c.config.head_config.regression.features
    c.table("int", "KNOWN_OF_COLUMN", known_of_column, "[column]: the known value that it reads")
    c.floats("column_low", take("low"), "[column]: its known value is clamped between these two")
    c.floats("column_high", take("high"), "[column]")
    c.floats("stored_coefficients", take("stored"), "[channel][column]: as shares of the level")
    c.floats("proportional", take("proportional"), "[channel]: 1 if effects follow the season")
    ageing = window_tables(layout_of(c.config)).regression_weights
    c.floats("pair_ageing", ageing, "[pair of steps]: older pairs count less")


def _declare_buffers(c: Declarations, regression: RegressionConfig) -> None:
    layout = layout_of(c.config)
    past = padded(layout.rows)
    past_and_ahead = padded(layout.rows + c.config.horizon)
    unknowns = regression.unknowns
    c.buffer("columns", (regression.columns, past_and_ahead), "[column][step]: of one window")

    # These serve one series at a time.
    c.buffer("in_range", (unknowns, past_and_ahead), "[column][step]: from 0 to 1 in the past")
    c.buffer("shape", (past_and_ahead,), "[step]: the factor on its effects")
    c.buffer("target", (past,), "[step]: the reading, in widths of the bulk from its low end")
    c.buffer("sizes", (past,), "[step]: the reading's distance from zero, in those widths")
    c.buffer("to_fit", (past,), "[step]: a column times the shape, or what is left to explain")
    c.buffer("fit_weights", (past,), "[step]: a far reading counts less")
    c.buffer("pair_weights", (past,), "[step]: how much it and the step before it count")
    c.buffer("is_pair", (past,), "[step]: 1 if it and the step before it are kept, and else 0")
    c.buffer(
        "phase_weights", (layout.cycle,), "[phase]: the sum of its steps' or its pairs' weights"
    )
    c.buffer("phase_means", (layout.cycle,), "[phase]: of the sizes, or of one column's changes")
    c.buffer("changes", (unknowns + 1, past), "[column, then the target][step]: what is fitted")
    c.buffer("system", (unknowns, unknowns + 1), "[column][column, then the target]")
    c.buffer("effect", (past_and_ahead,), "[step]: of all columns together")
    if regression.has_day_types:
        c.buffer("day_type", (past_and_ahead,), "[step]: the first column, less its phase's mean")
        c.buffer("switches", (past,), "[step]: that column's weighted change over a cycle")
        c.buffer("day_type_information", (layout.cycle,), "[phase]: how often the type switched")
        c.buffer("day_type_slopes", (layout.cycle,), "[phase]: of one series on the day type")
        c.buffer("of_day_type", (past_and_ahead,), "[step]: what its type of day adds to it")

    c.buffer(
        "regression_effects",
        (c.most_series, padded(c.config.horizon)),
        "[series][step ahead]: what the known values add, in raw units",
    )
