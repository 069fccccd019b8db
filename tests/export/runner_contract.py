"""What every runner must do, on any device."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from duet_export.parity.exact import ExactGate
from tests.support import histories


def check_runner(runner, checkpoint):
    assert ExactGate(checkpoint, checkpoint.validation).check(runner)["tolerance_used"] <= 1
    history = histories(checkpoint, 150)
    untouched, first = history.copy(), runner(history[:5])
    kept = first.copy()
    assert (first.dtype, first.flags.writeable) == (np.float32, True)
    runner(history[5:10])
    np.testing.assert_array_equal(first, kept)  # the caller owns what it was given
    np.testing.assert_array_equal(history, untouched)

    batches = [history[:size] for size in (1, 2, 5, 7, 64, 150)] * 3
    expected = [runner(batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(runner, batches)), expected)
    runner.close()
    runner.close()
