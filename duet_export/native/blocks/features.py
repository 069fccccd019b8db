"""What the seasonal head reads: the naive rules' errors, and the window's and steps' experts."""

import numpy as np

from duet_core.head_config import STEP_EXPERTS
from duet_core.model.lags import Filter, Tables, nearest_lags, tables_of
from duet_export.native.blob import STRIP, padded
from duet_export.native.blocks.forecast import input_steps
from duet_export.native.declarations import Declarations

# The steps' network works on blocks of up to this many vectors.
_MOST_BLOCK_VECTORS = 3

# A block may start at a buffer's last step, and so reach this far past its end.
_OVERREACH = _MOST_BLOCK_VECTORS * STRIP

# A smaller weight in a fading mean changes nothing, and its products would be subnormal numbers,
# which some processors take a hundred times as long over.
_NEGLIGIBLE_WEIGHT = 1e-20


def declare(c: Declarations) -> None:
    """Declare what features.h needs."""
    head = c.config.head_config
    tables = tables_of(c.config)
    c.macro("UNIT_ERRORS", head.unit_errors, "The unit is the mean of the first so many errors.")
    c.macro("ERROR_FLOOR", head.error_floor)
    c.macro("NEAR_ZERO", head.near_zero)
    c.macro("FARTHEST_ZERO", head.far_from_zero)
    c.macro("REACH", head.reach)
    _declare_cycles(c, tables)
    _declare_rules(c, tables)
    _declare_fading_means(c, tables)
    _declare_window_experts(c)
    _declare_step_experts(c, tables)


def _declare_cycles(c: Declarations, tables: Tables) -> None:
    layout = tables.layout
    c.macro("CYCLE", layout.cycle, "A cycle has this many steps.")
    c.macro("CYCLES", layout.cycles, "The head reads this many whole cycles.")
    c.macro("HAS_SEASON", layout.has_season, "Otherwise a cycle's phases mean nothing.")
    repeated = tables.whole_cycles[: layout.rows - input_steps(c.config)]
    c.table("int", "REPEATED_STEPS", repeated, "These steps stand in before a history's start.")
    c.buffer("whole_cycles", (layout.rows + _OVERREACH,), "[step]: one series, extended")
    c.buffer("doubled_cycles", (2 * layout.rows + _OVERREACH,), "[cycle][2][phase]: each one twice")
    c.buffer("cycle_means", (c.most_series, padded(layout.cycles)), "[series][cycle]")


def _declare_fading_means(c: Declarations, tables: Tables) -> None:
    c.replace("reader.fading")
    fading = c.weights["reader.fading"].T
    memories, scored = fading.shape
    c.macro(
        "MEMORIES", memories, "Each error has this many means, which forget at different rates."
    )
    fading = np.where(fading < _NEGLIGIBLE_WEIGHT, 0, fading)
    c.padded_matrix("fading", fading, "[memory][scored step]: the weights of those means")

    window = c.config.head_config.window
    if window is not None:
        lags = nearest_lags(tables.layout)
        c.macro("FILLED_WEIGHT", window.filled_weight)
        c.table("int", "PREDICTING_LAGS", lags, "[across rule]: the nearest step that it reads")
        c.buffer(
            "series_fading",
            (len(lags), memories, padded(scored)),
            "[across rule][memory][scored step]: `fading` for one series that is not whole",
        )


def _declare_rules(c: Declarations, tables: Tables) -> None:
    _declare_filter(c, "ACROSS", tables.across_cycles, "reader.across_cycles")
    _declare_filter(c, "WITHIN", tables.within_cycle, "reader.within_cycle")
    c.macro("RESIDUALS", tables.across_cycles.rows, "The first filter runs on this many steps.")
    c.macro("SCORED", tables.within_cycle.rows, "The second filter runs on this many.")
    c.buffer(
        "residuals",
        (len(tables.across_cycles.weights), padded(tables.across_cycles.rows) + _OVERREACH),
        "[rule][step]: one series, filtered across its cycles",
    )


def _declare_filter(c: Declarations, prefix: str, table: Filter, name: str) -> None:
    """A filter's weights are compiled into the kernel, so that their many zeros cost nothing."""
    c.replace(name)
    rules, terms = c.weights[name].shape
    c.macro(f"{prefix}_RULES", rules)
    c.macro(f"{prefix}_TERMS", terms)
    c.table("int", f"{prefix}_LAGS", table.lags, "[term]")
    c.table("float", f"{prefix}_WEIGHTS", c.weights[name].ravel().tolist(), "[rule][term]")


def _declare_window_experts(c: Declarations) -> None:
    series = c.most_series
    c.replace("reader.of_window")
    of_window = c.weights["reader.of_window"]
    c.dense_on_runs("of_window", of_window, series, "This gives the level and the changes.")
    experts = c.config.head_config.window_features
    features = c.config.head_config.statistics + experts
    c.macro("WINDOW_EXPERTS", experts)
    c.macro("WINDOW_FEATURES", features)
    c.buffer(
        "level_and_changes",
        (series, padded(of_window.shape[1])),
        "[series][1 + change]: the newest cycle's mean, and then changes of many kinds",
    )
    c.buffer("level", (series,), "[series]: the newest cycle's mean")
    c.buffer("unit", (series,), "[series]: the mean error of the naive rules")
    c.buffer("window_experts", (series, padded(experts)), "[series][expert]: in units of `unit`")
    c.buffer("window_features", (series, padded(features)), "[series][feature]")


def _declare_step_experts(c: Declarations, tables: Tables) -> None:
    features = c.config.head_config.step_features
    c.macro("MOST_BLOCK_VECTORS", _MOST_BLOCK_VECTORS)
    c.macro("STEP_EXPERTS", STEP_EXPERTS)
    c.macro("STEP_FEATURES", features, "These are the steps' experts, and then sizes of surprises.")

    # Each column of this table is one expert of one cycle ahead. Most of its entries are zero, so
    # the C gets a list of the others.
    c.replace("reader.of_phases")
    by_column = c.weights["reader.of_phases"].T
    columns, sources = np.nonzero(by_column)
    starts = np.searchsorted(columns, np.arange(len(by_column) + 1))
    cycle_steps = tables.layout.cycle
    cycle, phase = np.divmod(tables.phase_starts[sources], cycle_steps)
    c.ints("term_starts", starts, "[column + 1]: where each column's terms begin")
    c.ints("term_places", 2 * cycle * cycle_steps + phase, "[term]: in `doubled_cycles`")
    c.floats("term_weights", by_column[columns, sources], "[term]")

    c.buffer(
        "of_cycle_means",
        (c.most_series, padded(len(by_column))),
        "[series][column]: the part of each expert that is alike at all phases",
    )
    c.buffer(
        "step_experts",
        (features, padded(c.config.horizon) + _OVERREACH),
        "[expert][step ahead]: of one series, in units of `unit`",
    )
