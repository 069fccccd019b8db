import numpy as np
import pandas as pd
import pytest
import torch

from duet_core import train
from duet_core.eager import forecast
from duet_core.model.duet import Overrides
from duet_export import Forecaster, ParityError, export, export_onnx, verify
from duet_export.graph import decisions, folding
from duet_export.parity.exact import ExactGate
from duet_export.parity.oracle import Oracle
from duet_export.runtime import onnx_cpu
from duet_export.torch_runners import EagerRunner
from tests.support import TINY, edit_weight, histories, make_frame, random_checkpoint


def scaled_by(name, factor):
    return lambda checkpoint: (folded := folding.fold(checkpoint)) | {name: folded[name] * factor}


@pytest.mark.parametrize(
    ("module", "name", "wrong"),
    [
        (export, "fold", scaled_by("head.weight", 1.001)),
        (export, "fold", scaled_by("layer0.row.bias", 0)),
        (export, "fold", scaled_by("router.logits", -1)),
        (decisions, "MAX_PROBABILITY", 0.9),
        (decisions, "DISTANCE_EPSILON", 0.0),
    ],
)
def test_a_wrong_graph_is_refused_and_nothing_is_lost(module, name, wrong, tmp_path, monkeypatch):
    monkeypatch.setattr(module, name, wrong)
    existing = tmp_path / "old.onnx"
    existing.write_bytes(b"the model in production")
    for path in (existing, tmp_path / "new.onnx"):
        with pytest.raises(ParityError, match="times the tolerance"):
            export_onnx(random_checkpoint(channels=7), path)
    assert list(tmp_path.iterdir()) == [existing]
    assert existing.read_bytes() == b"the model in production"


def test_a_runner_that_depends_on_its_batch_is_refused():
    checkpoint = random_checkpoint()
    runner = EagerRunner(checkpoint)
    with pytest.raises(ParityError, match="batch size 3"):
        ExactGate(checkpoint, None).check(lambda x: runner(x) + 0.01 * (len(x) > 1))


@pytest.mark.parametrize(("margin", "excused"), [(5e-4, True), (2e-3, False)])
def test_a_flipped_mask_entry_is_excused_only_near_its_boundary(margin, excused):
    checkpoint = random_checkpoint(channels=5)
    window = histories(checkpoint, 1)
    probability = float(Oracle(checkpoint).truth(window[0]).keep_probability.min())
    oracle = Oracle(checkpoint.at_threshold(probability - margin))
    other_side = checkpoint.at_threshold(probability + 1e-9).module().double()
    actual, truth = forecast(other_side, checkpoint.scaler, window)[0], oracle.truth(window[0])
    assert oracle.tolerance_used(actual, truth.forecast, truth.compared).max() > 1
    assert (oracle.explain(truth, actual) is not None) == excused
    assert oracle.explain(truth, actual + 0.002) is None  # a flip excuses no other error


def test_a_flipped_route_is_found_counted_and_shown():
    checkpoint = random_checkpoint(experts=3, top_k=1)
    model, scaler = checkpoint.module().double(), checkpoint.scaler

    @torch.no_grad()
    def breaks_ties_otherwise(history):
        scaled = torch.from_numpy(scaler.scale(history))
        routing = model(scaled).routing
        tied = (routing.shares - 1 / 3).abs().amax(1, keepdim=True) < 1e-6
        chosen = torch.where(tied, routing.chosen.roll(1, 1), routing.chosen)
        return scaler.unscale(model(scaled, Overrides(chosen=chosen)).forecast.numpy())

    report = ExactGate(checkpoint, None).check(breaks_ties_otherwise)
    shown = next(one for one in report["boundary_windows"] if one["window"] == "zeros")
    assert (shown["routing_flips"], shown["mask_flips"]) == (4, 0)


def test_a_wide_spread_earns_no_tolerance_and_is_named_as_the_likely_cause():
    checkpoint = random_checkpoint(windows=4)
    scaler, real = checkpoint.scaler, checkpoint.validation.spread_out(1)
    real.values[real.starts[0] + 3, 1] += 500 * scaler.std[1]
    model = checkpoint.module().double()

    def slightly_off_there(history):
        exact = forecast(model, scaler, history)
        wide = scaler.scale(history)[:, :, 1].std(1) > 30
        exact[wide, :, 1] += 2e-4 * scaler.std[1] * np.abs(scaler.scale(exact)[wide, :, 1]).clip(1)
        return exact

    with pytest.raises(ParityError, match=r"real window 0.* 2 times the tolerance.*outlier"):
        ExactGate(checkpoint, real).check(slightly_off_there)


@pytest.mark.parametrize(("channel", "damage"), [(0, np.inf), (1, 0.01)])
def test_a_huge_spike_may_neither_overflow_nor_spoil_another_channel(channel, damage):
    checkpoint = random_checkpoint()
    runner, scaler = EagerRunner(checkpoint), checkpoint.scaler

    def damaged(history):
        result = runner(history)
        result[scaler.scale(history).max((1, 2)) > 1000, :, channel] += damage * scaler.std[channel]
        return result

    with pytest.raises(ParityError, match="a spike of 3,000"):
        ExactGate(checkpoint, None).check(damaged)


def test_one_sensor_in_three_units_still_exports(tmp_path, caplog):
    frame = make_frame(1000, names=("inches", "other"))
    frame = frame.assign(feet=frame.inches / 12, metres=frame.inches * 0.0254)
    checkpoint = train(frame, epochs=1, **TINY | {"lookback": 96})
    assert export_onnx(checkpoint, tmp_path / "m.onnx")["distances"] == "float64"
    assert "'inches', 'feet', 'metres' are too alike" in caplog.text
    with pytest.raises(ParityError, match="TensorRT has no float64"):
        export_onnx(checkpoint, tmp_path / "t.onnx", target="tensorrt")


def test_verify_passes_a_sound_file_and_catches_an_altered_one(trained, tmp_path):
    parity = verify(trained.onnx, against=trained.pt, data=trained.csv)["parity"]
    assert parity["real_windows"] == 256
    assert parity["experts_reached"] == [0, 1, 2, 3]
    altered = edit_weight(trained.onnx, tmp_path / "m.onnx", "head.bias", lambda bias: bias + 0.01)
    with pytest.raises(ParityError, match="self-test failed"):
        verify(altered)
    with pytest.raises(ParityError, match="parity failed"):
        verify(altered, against=trained.pt)
    with pytest.raises(ParityError, match="not from this checkpoint"):
        verify(trained.onnx, against=random_checkpoint())


def test_the_self_test_holds_none_of_the_users_rows(trained):
    rows = {tuple(row) for row in trained.history.round(2)}
    for factors in trained.forecaster._metadata.self_test.windows:
        assert not rows & {tuple(row) for row in factors.window().astype(np.float64).round(2)}
    assert Forecaster.load(trained.pt).self_test()["tolerance_used"] < 1


def test_one_hot_calendar_columns_still_export(tmp_path):
    frame = make_frame(1000)
    frame = frame.join(pd.get_dummies(frame.date.dt.hour, "hour", dtype=float))
    checkpoint = train(frame, epochs=1, **TINY | {"lookback": 96})
    assert export_onnx(checkpoint, tmp_path / "m.onnx")["distances"] == "float64"


def test_experts_that_ordinary_windows_miss_get_windows_of_their_own():
    checkpoint = random_checkpoint(experts=12, top_k=1, router_width=32, channel_independent=False)
    gate = ExactGate(checkpoint, None)
    assert any("for expert" in name for name in gate._names)
    assert gate.check(EagerRunner(checkpoint))["experts_reached"] == list(range(12))


def test_even_the_widest_graph_sees_a_real_batch(tmp_path, monkeypatch):
    sizes, run = set(), onnx_cpu._run
    monkeypatch.setattr(onnx_cpu, "_run", lambda s, x: sizes.add(len(x)) or run(s, x))
    export_onnx(random_checkpoint(channels=210, lookback=8), tmp_path / "m.onnx")
    assert {1, 3} <= sizes
