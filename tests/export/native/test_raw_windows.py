"""The C form of a model that reads raw windows, on what its gate's probes may miss."""

import ctypes
import shutil
import sys

import numpy as np
import pytest
from msgspec.structs import replace

from duet_core.head_config import PRETRAINED, WindowConfig
from duet_export import build_library
from duet_export.backends.registry import open_model
from duet_export.formats.file import ModelFile
from duet_export.native import compiler
from duet_export.reference import probes
from tests.export.graph import raw_models
from tests.export.graph.raw_models import BODY, raw_checkpoint
from tests.support import FEATURES, assert_parity

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
    ),
]

OK = 0
BAD_WINDOW = 1
NO_READING = 5


class Library:
    """A checkpoint's library, called as a C program calls it."""

    def __init__(self, checkpoint, path):
        with pytest.MonkeyPatch.context() as patch:
            # One kernel compiles three times as fast, and other tests cover the choice among them.
            patch.setattr(compiler, "_kernel_flags", lambda *_: {})
            patch.setenv("CC", "cc -Wall -Wextra -Wshadow -Wundef -Werror")
            self.report = build_library(checkpoint, path, level=80)
        self.checkpoint = checkpoint
        self.model = open_model(ModelFile.read(path, trust=True))
        self._c = ctypes.CDLL(str(path))

    def windows(self, count):
        return probes.ordinary(self.model.metadata, count, seed=3).inputs

    def forecast(self, inputs):
        """Return the status and the outputs. The scratch starts full of NaN."""
        batch = len(inputs["history"])
        outputs = np.zeros((batch, *self.model.metadata.signature.stacked_shape), np.float32)
        scratch = np.full(self._c.duet_scratch_bytes(), 0xFF, np.uint8)
        arrays = [inputs["history"], inputs["known"], outputs, scratch]
        status = self._c.duet_forecast(ctypes.c_size_t(batch), *(array.ctypes for array in arrays))
        return status, outputs

    def assert_matches_float64(self, inputs):
        module = self.checkpoint.raw_module(self.checkpoint.module(reference=True).double())
        actual = self.model.runner(inputs)
        for name in ("forecast", "quantiles"):
            assert_parity(actual[name], module.outputs(inputs)[name], self.checkpoint.scaler)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    settings = BODY | {"long_season": 42, "lookback": 138, "channels": 3, "non_negative": None}
    checkpoint = raw_checkpoint(known=FEATURES, network=True, median=True, mean=3, **settings)
    return Library(checkpoint, tmp_path_factory.mktemp("raw") / "m.so")


def test_a_channel_with_no_reading_is_nan_alone_and_has_its_own_status(library):
    inputs = library.windows(20)
    assert library.forecast(inputs)[0] == OK
    inputs["history"][2, :, 1] = np.nan
    status, outputs = library.forecast(inputs)
    assert status == NO_READING
    assert np.argwhere(np.isnan(outputs).any(axis=(1, 2))).tolist() == [[2, 1]]
    assert np.isnan(outputs[2, :, :, 1]).all()


@pytest.mark.parametrize("bad_window", [0, 19])
def test_a_bad_window_outranks_a_dead_channel_anywhere_in_the_batch(library, bad_window):
    inputs = library.windows(20)
    inputs["history"][10, :, 1] = np.nan
    inputs["known"][bad_window, -1, 0] = np.nan
    status, outputs = library.forecast(inputs)
    assert status == BAD_WINDOW
    assert np.flatnonzero(np.isnan(outputs).all(axis=(1, 2, 3))).tolist() == [bad_window]


@pytest.mark.parametrize("mark", [np.inf, -np.inf, 3e38, -1e30])
def test_what_is_no_measurement_is_absent(library, mark):
    inputs = library.windows(1)
    inputs["history"][0, -9, 0] = np.nan
    _, expected = library.forecast(inputs)
    inputs["history"][0, -9, 0] = mark
    status, actual = library.forecast(inputs)
    assert status == OK
    np.testing.assert_array_equal(actual, expected)


def test_a_past_step_is_ignored_if_it_lacks_a_known_value_or_all_its_readings(library):
    without_readings = library.windows(1)
    without_readings["history"][0, -4] = np.nan
    without_readings["known"][0, -4 - 8, 1] = 99  # No category has this code.
    without_price = library.windows(1)
    without_price["known"][0, -4 - 8, 0] = np.nan
    status, outputs = library.forecast(without_readings)
    assert status == OK
    np.testing.assert_array_equal(outputs, library.forecast(without_price)[1])

    wrong_category = library.windows(1)
    wrong_category["known"][0, -4 - 8, 1] = 99
    assert library.forecast(wrong_category)[0] == BAD_WINDOW


def test_outliers_of_every_size_match_float64_with_and_without_an_excuse(library):
    sizes = np.geomspace(3, 1e6, 24) * np.resize([1, -1], 24)
    inputs = library.windows(len(sizes))
    inputs["history"][:, -20, 0] += sizes
    inputs["history"][::3, -26, 0] += 0.3 * sizes[::3]
    inputs["history"][1::4, :100, 1] = np.nan
    library.assert_matches_float64(inputs)


def test_a_head_of_other_sizes_and_constants_compiles_and_passes_the_gate(tmp_path, monkeypatch):
    window = WindowConfig(lasting_readings=2, neighbour_weights=(1.0, 0.5), trusted_distance=1.0)
    head = replace(PRETRAINED, window=window, window_width=41, step_width=19, step_blocks=3)
    head = replace(head, grid=(0.1, 0.5, 0.9), cycles=25, reach=3.0, unit_errors=30)
    monkeypatch.setattr(raw_models, "PRETRAINED", head)
    # No weights were learned for this head, so it keeps its random ones.
    monkeypatch.setattr("duet_core.model.pretrained.head_weights", lambda _: {})
    checkpoint = raw_checkpoint(known=FEATURES, windows=50)
    parity = Library(checkpoint, tmp_path / "m.so").report["parity"]
    assert parity["real_windows"] == 50
    assert parity["tolerance_used"] < 1
