"""Channels that share an amplitude spectrum, whose distances are rounding noise."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from duet_core import train
from duet_core.errors import ParityError
from duet_core.training.checkpoint import Checkpoint
from duet_export import Forecaster, export_onnx, verify
from duet_export.graph.mask_form import for_target
from duet_export.graph.writer import read_weights, write_onnx
from tests.export.parity.degenerate_tables import compare_on_every_window
from tests.support import FIXTURES, TINY, assert_parity, forecast, make_frame, metadata_of


@pytest.mark.slow
def test_a_file_equals_its_checkpoint_on_every_window_of_degenerate_tables(tmp_path):
    total = sum((compare_on_every_window(seed, tmp_path) for seed in range(8)), Counter())
    assert total["wrong"] == total["float64"] == 0
    assert total["near ties"] < 0.001 * total["windows"]


def alarms(frame):
    fired = {f"alarm{n}": frame.index.isin([200 + 17 * n, 850 + 17 * n]) * 1 for n in range(3)}
    return frame.assign(**fired)


def one_hot(frame):
    return frame.join(pd.get_dummies(frame.date.dt.hour, "hour", dtype=float))


def three_units(frame):
    return frame.assign(feet=frame.a / 12, metres=frame.a * 0.0254)


@pytest.mark.parametrize("extend", [alarms, one_hot, three_units])
def test_checkpoint_file_and_float64_model_agree_and_tensorrt_can_run_it(extend, tmp_path):
    frame = extend(make_frame(1000))
    checkpoint = train(frame, tmp_path / "m.pt", epochs=1, **TINY | {"lookback": 96})
    assert export_onnx(checkpoint, tmp_path / "m.onnx", target="tensorrt")["distances"] == "direct"
    assert metadata_of(tmp_path / "m.onnx").distance_floor == 1e-10
    rows = frame.iloc[:, 1:].to_numpy("f4")
    windows = np.stack([rows[start : start + 96] for start in range(905)])
    expected = forecast(checkpoint.module().double(), checkpoint.scaler, windows)
    for name in ("m.onnx", "m.pt"):
        assert_parity(
            Forecaster.load(tmp_path / name).predict(windows), expected, checkpoint.scaler
        )


def test_copies_at_the_very_floor_fall_back_to_a_finer_mask_and_say_so(tmp_path, caplog):
    frame, generator = make_frame(1500, names=["a"]), np.random.default_rng(0)
    frame = frame.assign(a=frame.a - 20)
    frame = frame.assign(**{f"a{n}": frame.a + generator.normal(0, 3e-5, 1500) for n in range(30)})
    checkpoint = train(frame, epochs=1, **TINY)
    assert export_onnx(checkpoint, tmp_path / "m.onnx")["distances"] == "float64"
    assert "too alike for float32" in caplog.text
    parity = export_onnx(checkpoint, tmp_path / "t.onnx", target="tensorrt")["parity"]
    assert metadata_of(tmp_path / "t.onnx").split_distances
    assert "split float32" in caplog.text
    assert len(parity["boundary_windows"]) <= 2


def test_a_file_without_the_floor_fails_todays_gate_and_its_rebuild_passes():
    old, checkpoint = (
        FIXTURES / "format-1/fp32.onnx",
        Checkpoint.load(FIXTURES / "format-1/model.pt"),
    )
    with pytest.raises(ParityError, match="three equal spikes"):
        verify(old, against=checkpoint)
    rebuilt = write_onnx(read_weights(old.read_bytes()), for_target(metadata_of(old), "tensorrt"))
    assert verify(rebuilt, against=checkpoint)["parity"]["tolerance_used"] <= 1
