from dataclasses import replace

import numpy as np
import pytest
import torch

from duet_core import Checkpoint, train
from duet_core.data.schema import Scaler
from duet_core.data.windows import Windows
from duet_core.model.duet import Overrides
from duet_export import ParityError, export_onnx, verify
from duet_export.backends.onnx_cpu import OnnxCpuRunner
from duet_export.backends.registry import open_model
from duet_export.formats.self_test import allowed_error
from duet_export.graph import folding, pairs
from duet_export.graph.writer import read_weights, write_onnx
from duet_export.parity.exact import ExactGate
from duet_export.parity.real_windows import telling_windows
from duet_export.reference import probes
from duet_export.reference.oracle import Oracle
from duet_export.reference.self_test import describe
from duet_export.workflows import pipeline as sources
from tests.export.graph.raw_models import BODY, raw_checkpoint
from tests.support import (
    FEATURES,
    FIXTURES,
    HEAD_ALONE,
    TINY,
    as_model,
    eager_function,
    edit_weight,
    forecast,
    histories,
    make_frame,
    random_checkpoint,
)


def check(checkpoint, function, real=None):
    return ExactGate(checkpoint, real)(as_model(function, checkpoint))["parity"]


def scaled_by(name, factor):
    def wrong_fold(checkpoint):
        arrays = folding.fold(checkpoint)
        return arrays | {name: arrays[name] * factor}

    return wrong_fold


@pytest.mark.parametrize(
    ("module", "name", "wrong"),
    [
        (sources, "fold", scaled_by("head.weight", 1.001)),
        (sources, "fold", scaled_by("layer0.row.bias", 0)),
        (sources, "fold", scaled_by("router.logits", -1)),
        (pairs, "MAX_PROBABILITY", 0.9),
        (pairs, "DISTANCE_EPSILON", 1e3),
    ],
)
def test_a_wrong_graph_is_refused_and_nothing_is_lost(module, name, wrong, tmp_path, monkeypatch):
    monkeypatch.setattr(module, name, wrong)
    existing = tmp_path / "old.onnx"
    existing.write_bytes(b"the model in production")
    for path in (existing, tmp_path / "new.onnx"):
        with pytest.raises(ParityError, match="times the tolerance"):
            export_onnx(random_checkpoint(channels=7), path, force=True)
    assert list(tmp_path.iterdir()) == [existing]
    assert existing.read_bytes() == b"the model in production"


def test_a_runner_that_depends_on_its_batch_is_refused():
    checkpoint = random_checkpoint()
    runner = eager_function(checkpoint)
    with pytest.raises(ParityError, match="batch size 3"):
        check(checkpoint, lambda history: runner(history) + 0.01 * (len(history) > 1))


def test_a_flipped_route_is_found_counted_and_shown():
    checkpoint = random_checkpoint(experts=3, top_k=1)
    model, scaler = checkpoint.module().double(), checkpoint.scaler

    @torch.no_grad()
    def breaks_ties_otherwise(history):
        scaled = torch.from_numpy(scaler.scale(history))
        routing = model(scaled).routing
        tied = (routing.shares - 1 / 3).abs().amax(1, keepdim=True) < 1e-6
        chosen = torch.where(tied, routing.chosen.roll(1, 1), routing.chosen)
        return scaler.unscale(model(scaled, given=Overrides(chosen=chosen)).forecast.numpy())

    report = check(checkpoint, breaks_ties_otherwise)
    shown = next(one for one in report["boundary_windows"] if one["window"] == "zeros")
    assert (shown["routing_flips"], shown["mask_flips"]) == (4, 0)
    assert shown["error"] > 1e-4 > shown["largest_margin"]


def test_a_wide_spread_earns_no_tolerance_and_is_named_as_the_likely_cause():
    checkpoint = random_checkpoint(windows=4)
    scaler, real = checkpoint.scaler, checkpoint.validation.drawn(1)
    real.values[real.starts[0] + 3, 1] += 500 * scaler.std[1]
    model = checkpoint.module().double()

    def slightly_off_there(history):
        exact = forecast(model, scaler, history)
        wide = scaler.scale(history)[:, :, 1].std(1) > 30
        exact[wide, :, 1] += 2e-4 * scaler.std[1] * np.abs(scaler.scale(exact)[wide, :, 1]).clip(1)
        return exact

    with pytest.raises(ParityError, match=r"real window 0.* 2 times the tolerance.*outlier"):
        check(checkpoint, slightly_off_there, real)


@pytest.mark.parametrize(("channel", "damage"), [(0, np.inf), (1, 0.01)])
def test_a_huge_spike_may_neither_overflow_nor_spoil_another_channel(channel, damage):
    checkpoint = random_checkpoint()
    runner, scaler = eager_function(checkpoint), checkpoint.scaler

    def damaged(history):
        result = runner(history)
        result[scaler.scale(history).max((1, 2)) > 1000, :, channel] += damage * scaler.std[channel]
        return result

    with pytest.raises(ParityError, match="a spike of 3,000"):
        check(checkpoint, damaged)


def test_verify_passes_a_sound_file_and_catches_an_altered_one(trained, tmp_path):
    parity = verify(trained.onnx, against=trained.pt, data=trained.csv)["parity"]
    assert parity["real_windows"] == 1477
    assert parity["experts_reached"] == [0, 1, 2, 3]
    altered = edit_weight(trained.onnx, tmp_path / "m.onnx", "head.bias", lambda bias: bias + 0.01)
    with pytest.raises(ParityError, match="self-test failed"):
        verify(altered)
    with pytest.raises(ParityError, match="parity failed"):
        verify(altered, against=trained.pt)
    with pytest.raises(ParityError, match="not from this checkpoint"):
        verify(trained.onnx, against=random_checkpoint())


def test_experts_that_ordinary_windows_miss_get_windows_of_their_own():
    checkpoint = random_checkpoint(experts=12, top_k=1, router_width=32, channel_independent=False)
    report = check(checkpoint, eager_function(checkpoint))
    assert report["experts_reached"] == list(range(12))
    one_expert = random_checkpoint(experts=1, top_k=1)
    assert (
        report["synthetic_windows"]
        > check(one_expert, eager_function(one_expert))["synthetic_windows"]
    )


def test_even_the_widest_graph_sees_a_real_batch(tmp_path, monkeypatch):
    sizes, run = set(), OnnxCpuRunner._run

    def recording(self, session, inputs):
        sizes.add(len(inputs["history"]))
        return run(self, session, inputs)

    monkeypatch.setattr(OnnxCpuRunner, "_run", recording)
    export_onnx(random_checkpoint(channels=210, lookback=8), tmp_path / "m.onnx")
    assert {1, 3} <= sizes


def flipping(checkpoint, real, count):
    """A runner for which the first `count` real windows fall the other side of a near-tie."""
    model, scaler = checkpoint.module().double(), checkpoint.scaler
    other_side = checkpoint.at_threshold(checkpoint.config.threshold + 1e-3).module().double()
    marks = real[:count].history()[:, 0, 0]

    def run(history):
        marked = np.isin(history[:, 0, 0], marks)[:, None, None]
        return np.where(marked, *(forecast(m, scaler, history) for m in (other_side, model)))

    return run


@pytest.mark.parametrize(
    ("windows", "flipped", "passes"),
    [(10, 2, True), (10, 3, False), (300, 6, True), (300, 7, False)],
)
@pytest.mark.slow
def test_at_most_two_percent_of_real_windows_are_excused_and_always_two(windows, flipped, passes):
    checkpoint = random_checkpoint(channels=5)
    window = histories(checkpoint, 1)
    probability = float(Oracle(checkpoint).truth({"history": window}).keep_probability.min())
    checkpoint = checkpoint.at_threshold(probability - 5e-4)
    rows = np.repeat(window, windows, 0)
    rows[:, 0, 0] += np.arange(windows) * 1e-6  # tells them apart
    real = Windows(rows.reshape(-1, 5), np.arange(windows) * 24, 24, 0)
    runner = flipping(checkpoint, real, flipped)
    if passes:
        assert len(check(checkpoint, runner, real)["boundary_windows"]) == flipped
        return
    with pytest.raises(ParityError, match=f"flips a decision in {flipped} of {windows} real"):
        check(checkpoint, runner, real)


@pytest.mark.parametrize("name", ["three equal spikes", "three equal pulses"])
def test_the_probes_catch_a_graph_without_the_floor(name, monkeypatch):
    every = probes._equal_spectra  # one at a time, since the gate names only one failure
    monkeypatch.setattr(probes, "_equal_spectra", lambda *given: {name: every(*given)[name]})

    monkeypatch.setattr("duet_export.graph.pairs.DISTANCE_FLOOR", 1e-30)

    def check_without_the_floor(seeds):
        for seed in seeds:
            checkpoint = random_checkpoint(seed, lookback=96)
            model = open_model(write_onnx(folding.fold(checkpoint), describe(checkpoint)))
            check(checkpoint, lambda model=model, **inputs: model.runner(inputs)["forecast"])

    # Rounding noise decides such a mask, so it can be right by luck on any one model.
    with pytest.raises(ParityError, match=name):
        check_without_the_floor(seeds=range(8))


def test_a_refusal_names_an_outliers_channel_and_time():
    frame = make_frame(600)
    frame.loc[440, "b"] = -9876
    checkpoint = train(frame, epochs=1, **TINY)
    exact = eager_function(checkpoint)

    def off_there(history):
        result = exact(history)
        result[history[:, :, 1].min(1) < -9000, :, 1] *= 1.01
        return result

    with pytest.raises(ParityError, match="'b'.*outlier -9876 at 2024-01-19 08:00:00"):
        check(checkpoint, off_there, checkpoint.validation)


def rounding_like_eager(checkpoint, monkeypatch, eager_misses_by, export_misses_by, on):
    """Gate a runner that misses on the windows that `on` marks, where eager float32 does too."""
    model, scaler = checkpoint.module().double(), checkpoint.scaler

    def off_by(times, exact):
        return exact + times * allowed_error(exact, scaler) * scaler.std

    def runner(history):
        exact = forecast(model, scaler, history)
        marked = on(scaler.scale(history))[:, None, None]
        return np.where(marked, off_by(export_misses_by, exact), exact)

    monkeypatch.setattr(
        Oracle, "forecast_in_float32", lambda _, truth: off_by(eager_misses_by, truth.forecast)
    )
    return check(checkpoint, runner, checkpoint.validation)


def is_level_shift(scaled):
    return (scaled[:, -5:] > 6).all((1, 2))


def test_a_degenerate_window_may_err_twice_as_much_as_eager_float32(monkeypatch):
    report = rounding_like_eager(random_checkpoint(), monkeypatch, 1.5, 2.9, is_level_shift)
    (shown,) = report["rounded_windows"]
    assert shown["window"] == "a level shift"
    assert shown["tolerance_used"] == pytest.approx(2.9, rel=0.01)
    assert shown["eager_tolerance_used"] == pytest.approx(1.5, rel=0.01)


@pytest.mark.parametrize(("eager", "export"), [(1.5, 3.1), (0.9, 1.1)])
def test_no_more_than_twice_and_only_where_eager_misses_too(eager, export, monkeypatch):
    with pytest.raises(ParityError, match="a level shift"):
        rounding_like_eager(random_checkpoint(), monkeypatch, eager, export, is_level_shift)


def test_a_real_window_keeps_its_tolerance_whatever_eager_float32_does(monkeypatch):
    checkpoint = random_checkpoint(windows=4)
    with pytest.raises(ParityError, match="real window 0"):
        rounding_like_eager(checkpoint, monkeypatch, 5, 1.1, lambda x: np.ones(len(x), bool))


def test_a_spike_in_the_first_row_costs_the_seasonal_head_no_digits():
    """Counted from that spike, the other rows were rounded at 1.3 times the tolerance."""
    sizes = {"channels": 1, "season": 96, "long_season": 672, "lookback": 2208, "horizon": 288}
    checkpoint = random_checkpoint(**HEAD_ALONE | sizes)
    released = Checkpoint.load(FIXTURES / "format-4-long-season/model.pt").weights
    checkpoint.weights.update({k: v for k, v in released.items() if k.startswith("seasonal.")})
    metadata = describe(checkpoint)
    scaled = np.full((1, 2208, 1), -0.25)
    scaled[0, 0] += 30
    inputs = probes.raw_inputs(checkpoint.config, checkpoint.scaler, scaled)
    actual = open_model(write_onnx(folding.fold(checkpoint), metadata)).run(inputs).stacked()
    expected, _ = Oracle(checkpoint).forecasts(inputs)
    errors = np.abs(actual - expected) / checkpoint.scaler.std
    assert (errors / allowed_error(expected, checkpoint.scaler)).max() < 0.3


def test_a_small_choice_of_real_windows_holds_the_extremes():
    rows = np.random.default_rng(0).normal(size=(5000, 1))
    rows[1000:1030] = 0.5
    rows[2000] = 400
    rows[3000:3020] = np.nan
    windows = Windows(rows, np.arange(4976), 24, 0)
    chosen = telling_windows(windows, 16, Scaler.identity(1)).history()[..., 0]
    assert len(chosen) == 16
    assert (chosen == 0.5).all(1).any()
    assert (chosen[:, -1] == 400).any()
    assert (np.isnan(chosen).sum(1) == 20).any()


def with_wide_swings(checkpoint, size):
    """Its validation rows swing far more widely than the scaler expects, about the same mean."""
    real, scaler = checkpoint.validation, checkpoint.scaler
    values = scaler.unscale(size * scaler.scale(real.values)).astype(np.float32)
    return replace(checkpoint, validation=replace(real, values=values))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: raw_checkpoint(windows=64),
        lambda: raw_checkpoint(FEATURES, network=True, windows=64, **BODY),
        lambda: random_checkpoint(windows=64, quantiles=(0.1, 0.5, 0.9)),
    ],
)
def test_windows_too_wide_for_float32_get_a_float64_graph_and_no_more_tolerance(
    make, tmp_path, caplog
):
    checkpoint, path = with_wide_swings(make(), 1000), tmp_path / "m.onnx"
    report = export_onnx(checkpoint, path, level=80)
    assert report["in_float64"]
    assert report["parity"]["tolerance_used"] <= 1
    assert "computes in float64" in caplog.text
    np.testing.assert_equal(read_weights(path.read_bytes()), folding.fold(checkpoint))
    with pytest.raises(ParityError, match="real window .* times as much as in training"):
        export_onnx(checkpoint, path, target="tensorrt")
