"""The self-test's stored windows and answers, and the metadata."""

import math
from datetime import datetime

import msgspec
import numpy as np

from duet_core.data.arrays import HISTORY, KNOWN
from duet_export.formats.self_test import SelfTest, WorkedCase
from duet_export.native.declarations import Declarations
from duet_export.native.spelling import braced, string


def declare(c: Declarations) -> None:
    """Declare what interface.h needs."""
    test = c.metadata.required_self_test
    _declare_stored_windows(c, test)
    c.macro("WORKED_STEPS", len(test.worked_case.times) if test.worked_case else 0)
    if test.worked_case:
        _declare_worked_case(c, test.worked_case)
    json = msgspec.json.encode(c.metadata).decode()
    c.definitions.append(f"static const char METADATA[] = {string(json)};")


def _declare_stored_windows(c: Declarations, test: SelfTest) -> None:
    config = c.config
    scaler = c.metadata.scaling
    limits = c.metadata.limits
    c.macro("STORED_WINDOWS", len(test.windows))
    c.macro("CHECKED_STEPS", len(test.steps))
    c.outer_table("int CHECKED_STEP[]", test.steps, "These count through all of a window's arrays.")
    c.buffer(
        "self_test_outputs",
        (math.prod(c.metadata.signature.stacked_shape),),
        "[array][step][channel]: the outputs for one stored window",
    )

    # The stored test has running means where the library gives running totals.
    array, step = np.divmod(test.steps, config.horizon)
    is_total = array > len(config.quantiles)
    steps_summed = np.where(is_total, step + 1, 1)[:, None]
    scaled_tolerance = test.tolerances(config, scaler, limits.max_rms if limits else None)

    inputs = test.inputs()
    stored = {
        "STORED_HISTORY": inputs[HISTORY],
        "STORED_FEATURES": inputs.get(KNOWN, np.zeros(0)),
        "STORED_FORECAST": test.expected * steps_summed,
        "STORED_TOLERANCE": scaled_tolerance * scaler.std * steps_summed,
    }
    for name, values in stored.items():
        c.definitions.append(f"static const float *const {name} = {c.blob.floats(values)};")


def _declare_worked_case(c: Declarations, case: WorkedCase) -> None:
    """The case shows that the helpers turn times and texts into the right known values."""
    times = []
    texts = []
    for step, local_time in enumerate(case.local_times):
        time = datetime.fromisoformat(local_time)
        times.append(braced([time.year, time.month, time.day, time.hour, time.minute]))
        texts_of_step = [
            string(str(case.columns[feature.name][step])) if feature.kind == "category" else "NULL"
            for feature in c.metadata.table.known
        ]
        texts.append(braced(texts_of_step))
    answers = [braced(known_values) for known_values in case.known]
    c.outer_table("int WORKED_TIMES[][5]", times, "[step]: year, month, day, hour and minute")
    c.outer_table("char *const WORKED_TEXTS[][KNOWN]", texts, "[step][column]: any category")
    c.outer_table("float WORKED_ANSWERS[][KNOWN]", answers, "[step][column]")
