"""The seasonal head's reader: the naive rules' errors, and the window's and steps' experts."""

import numpy as np

from duet_core.model.constants import ERROR_FLOOR, NEAR_ZERO, REACH
from duet_core.model.lags import STEP_EXPERTS, Filter, Tables, tables_of
from duet_export.native.blob import STRIP, padded
from duet_export.native.declarations import Declarations

# A block of two vectors may start at a buffer's last step, and so reach this far past its end.
_OVERREACH = 2 * STRIP


def declare(c: Declarations) -> None:
    """Declare what reader.h needs."""
    tables = tables_of(c.config)
    c.macro("ERROR_FLOOR", ERROR_FLOOR)
    c.macro("NEAR_ZERO", NEAR_ZERO)
    c.macro("REACH", REACH)
    c.macro("FARTHEST_ZERO", 1e3)
    _declare_cycles(c, tables)
    _declare_rules(c, tables)
    _declare_window_experts(c)
    _declare_step_experts(c, tables)


def _declare_cycles(c: Declarations, tables: Tables) -> None:
    cycles = len(tables.of_levels)
    steps = cycles * tables.cycle
    c.macro("CYCLE", tables.cycle, "A cycle has this many steps.")
    c.macro("CYCLES", cycles, "A history is extended to this many whole cycles.")
    repeated = tables.stretch[: steps - c.config.lookback]
    c.table("int", "REPEATED_STEPS", repeated, "These steps stand in before a history's start.")
    c.buffer("whole_cycles", (steps + _OVERREACH,), "[step]: one series, extended")
    c.buffer("doubled_cycles", (2 * steps + _OVERREACH,), "[cycle][2][phase]: each one twice")
    c.buffer("cycle_means", (c.most_series, padded(cycles)), "[series][cycle]")


def _declare_rules(c: Declarations, tables: Tables) -> None:
    _declare_filter(c, "ACROSS", tables.across_cycles, "reader.across_cycles")
    _declare_filter(c, "WITHIN", tables.within_cycle, "reader.within_cycle")
    c.macro("RESIDUALS", tables.across_cycles.rows, "The first filter runs on this many steps.")
    c.macro("SCORED", tables.within_cycle.rows, "The second filter runs on this many.")
    c.macro("MEMORIES", c.weights["reader.fading"].shape[1], "Each error has this many means.")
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
    level_and_changes = c.weights["reader.of_window"].shape[1]
    experts = len(c.weights["seasonal.carry.weight"])
    features = len(c.weights["seasonal.read.weight"])
    c.macro("WINDOW_EXPERTS", experts)
    c.macro("WINDOW_FEATURES", features)
    c.buffer(
        "level_and_changes",
        (series, padded(level_and_changes)),
        "[series][1 + change]: the newest cycle's mean, and then changes of many kinds",
    )
    c.buffer("level", (series,), "[series]: the newest cycle's mean")
    c.buffer("unit", (series,), "[series]: the mean error of the naive rules")
    c.buffer("window_experts", (series, padded(experts)), "[series][expert]: in units of `unit`")
    c.buffer("window_features", (series, padded(features)), "[series][feature]")


def _declare_step_experts(c: Declarations, tables: Tables) -> None:
    features = len(c.weights["seasonal.step.weight"])
    c.macro("STEP_EXPERTS", STEP_EXPERTS)
    c.macro("STEP_FEATURES", features, "These are the steps' experts, and then sizes of surprises.")

    # Each column of this table is one expert of one cycle ahead. Most of its entries are zero, so
    # the C gets a list of the others.
    c.replace("reader.of_phases")
    by_column = c.weights["reader.of_phases"].T
    columns, sources = np.nonzero(by_column)
    starts = np.searchsorted(columns, np.arange(len(by_column) + 1))
    cycle, phase = np.divmod(tables.phase_starts[sources], tables.cycle)
    c.ints("term_starts", starts, "[column + 1]: where each column's terms begin")
    c.ints("term_places", 2 * cycle * tables.cycle + phase, "[term]: in `doubled_cycles`")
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
