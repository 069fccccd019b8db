import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from onnx.reference import ReferenceEvaluator

from duet_core import TableOptions, import_checkpoint, train
from duet_export import (
    ConfigError,
    DataError,
    Forecaster,
    ParityError,
    evaluate,
    export_onnx,
    verify,
)
from duet_export.backends.registry import open_model
from duet_export.backends.runner import LoadedModel
from duet_export.formats.metadata import Limits
from duet_export.graph.folding import fold
from duet_export.graph.writer import write_onnx
from duet_export.parity.tolerance import ToleranceGate, split_for_calibration
from duet_export.reference.self_test import describe
from tests.export.graph.raw_models import raw_checkpoint
from tests.support import (
    TINY,
    eager_function,
    edit_weight,
    histories,
    make_frame,
    metadata_of,
    random_checkpoint,
    shared,
)

FORMS = [("fp16", "onnxruntime"), ("int8", "onnxruntime"), ("int8", "tensorrt")]


@pytest.fixture(scope="module")
def high_level():
    frame = make_frame(1200)
    frame[["a", "b", "c"]] = 1e6 + 25 * frame[["a", "b", "c"]]
    return train(frame, split="0.6,0.4,0", epochs=3, **TINY)


@pytest.mark.parametrize(("precision", "target"), [("fp32", "onnxruntime"), *FORMS])
def test_a_high_level_and_a_huge_spike_work(high_level, precision, target, tmp_path):
    export_onnx(high_level, tmp_path / "m.onnx", precision=precision, target=target)
    model, eager = Forecaster.load(tmp_path / "m.onnx"), eager_function(high_level)
    history = high_level.validation.drawn(24).history()
    limit = 0.002 if precision == "fp32" else 0.03
    gaps = (model.predict(history) - eager(history)) / high_level.scaler.std
    assert np.sqrt(np.square(gaps).mean()) < limit

    history[np.arange(24), np.arange(24), 0] += 3000 * high_level.scaler.std[0]
    gaps = (model.predict(history) - eager(history)) / history.std(1, keepdims=True)
    assert np.sqrt(np.square(gaps).mean((0, 1))).max() < limit  # in each window's own spread


def test_fp16_holds_when_every_operator_really_rounds_to_it(trained, tmp_path):
    # ONNX Runtime's CPU kernels compute much of an fp16 graph in float32; this evaluator does not.
    export_onnx(trained.pt, tmp_path / "m.onnx", precision="fp16")
    history = trained.checkpoint.validation.drawn(32).history()
    history[0, 5, 0] += 3000 * trained.checkpoint.scaler.std[0]
    (actual,) = ReferenceEvaluator(onnx.load(tmp_path / "m.onnx")).run(None, {"history": history})
    gaps = (actual - trained.forecaster.predict(history)) / history.std(1, keepdims=True)
    assert 0 < np.abs(gaps).max() < 0.02


def test_the_gate_enforces_both_limits_and_the_file_records_them(trained, tmp_path):
    path = tmp_path / "m.onnx"
    figures = export_onnx(trained.pt, path, precision="int8", max_rms=0.05)["accuracy"]
    assert verify(path, against=trained.pt)["accuracy"]["max_rms"] == 0.05
    with pytest.raises(ParityError, match="MSE changes by .* RMS from fp32"):
        export_onnx(trained.pt, tmp_path / "n.onnx", precision="int8", max_rms=figures["rms"] / 2)
    # Within the RMS limit, so only the MSE limit can catch it.
    biased = edit_weight(path, tmp_path / "b.onnx", "head.bias", lambda bias: bias + 0.035)
    with pytest.raises(ParityError, match=r"MSE changes by \+.* is 0.0[34]\d+ RMS"):
        verify(biased, against=trained.pt)
    broken = edit_weight(path, tmp_path / "b.onnx", "head.bias", lambda bias: bias * np.inf)
    with pytest.raises(ParityError, match="not finite"):
        verify(broken, against=trained.pt)
    assert not (tmp_path / "n.onnx").exists()


class Shifted:
    """A raw model's file, whose highest quantile is moved 1,000 scaled units further out."""

    def __init__(self):
        checkpoint = raw_checkpoint(windows=16, sums=False)
        self.windows = checkpoint.validation
        self.std = checkpoint.scaler.std
        self.levels = list(checkpoint.config.quantiles)
        self.model = open_model(write_onnx(fold(checkpoint), describe(checkpoint)))
        self.metadata = replace(self.model.metadata, precision="fp16", limits=Limits())

    def with_error(self, level=None, error=0.0):
        """Add an error in scaled units to one quantile, or with no `level` to the point."""

        def run(inputs):
            outputs = self.model.runner(inputs)
            outputs["quantiles"][:, -1] += 1000 * self.std
            if level is None:
                outputs["forecast"] += error * self.std
            else:
                outputs["quantiles"][:, self.levels.index(level)] += error * self.std
            return outputs

        return LoadedModel(run, self.metadata)

    def rms(self, level, error):
        gate = ToleranceGate(self.with_error(), self.windows, scored=False)
        return gate(self.with_error(level, error))["agreement"]["rms"]


@pytest.fixture(scope="module")
def shifted():
    return Shifted()


def test_a_far_quantile_is_held_to_its_own_distance_from_the_median(shifted):
    # It is one of four tails, and lies at least 1,000 out.
    assert 0 < shifted.rms(0.9995, 20) <= 20 / 1000 / np.sqrt(4)
    with pytest.raises(ParityError, match="RMS"):
        shifted.rms(0.9995, 500)


@pytest.mark.parametrize("level", [None, 0.025, 0.5, 0.975])
def test_the_point_and_the_usual_bands_keep_the_limit_in_scaled_units(shifted, level):
    # It is one of eight such arrays, and the tails do not thin its error out.
    assert shifted.rms(level, 0.08) == pytest.approx(0.08 / np.sqrt(8), rel=1e-3)
    with pytest.raises(ParityError, match="RMS"):
        shifted.rms(level, 0.09)


def test_the_self_test_widens_the_limit_for_the_tails_alone(shifted):
    metadata = shifted.metadata
    test = metadata.self_test
    stored = (metadata.scaling.mean + 50 * shifted.std) * np.ones_like(test.expected)
    far_out = replace(test, forecast=stored.astype("<f4").tobytes())
    tolerances = far_out.tolerances(metadata.model, metadata.scaling, max_rms=0.03)
    by_array = tolerances[0, :: metadata.model.horizon, 0]
    assert by_array == pytest.approx([0.03, 1.5, 1.5, *[0.03] * 7, 1.5, 1.5])


def test_scoring_never_uses_a_calibration_window(trained, tmp_path):
    export_onnx(trained.pt, tmp_path / "m.onnx", precision="int8")
    metadata = metadata_of(tmp_path / "m.onnx")
    calibration, scored = split_for_calibration(trained.checkpoint.validation, metadata)
    assert len(scored) >= 256
    assert calibration.starts.max() < scored.starts.min()


def test_too_few_real_windows_asks_for_data(tmp_path):
    checkpoint = random_checkpoint(windows=200)
    with pytest.raises(DataError, match="data= with at least 285 rows"):
        export_onnx(checkpoint, tmp_path / "m.onnx", precision="fp16")
    rows = np.concatenate(histories(checkpoint, 12))[:285]
    data = make_frame(285, names=checkpoint.schema.channels)
    data.iloc[:, 1:] = rows.astype(np.float64)
    report = export_onnx(checkpoint, tmp_path / "m.onnx", precision="fp16", data=data)
    assert report["accuracy"]["windows"] == 256
    with pytest.raises(ConfigError, match="fp32 is fixed"):
        export_onnx(checkpoint, tmp_path / "m.onnx", max_rms=1)


@pytest.mark.parametrize(("precision", "target"), [("fp32", "onnxruntime"), *FORMS])
@pytest.mark.slow
def test_the_trained_etth1_model_keeps_its_score(precision, target, tmp_path):
    folder, data = shared("reference", "etth1_trained"), shared("data", "ETTh1.csv")
    checkpoint = import_checkpoint(
        folder / "ckpt.pt",
        config=folder / "config.json",
        data=data,
        rows=14_400,
        split="0.6,0.2,0.2",
    )
    export_onnx(checkpoint, tmp_path / "m.onnx", precision=precision, target=target)
    report = evaluate(tmp_path / "m.onnx", data)
    assert report["windows"] == 2785
    close = {"abs": 1e-5} if precision == "fp32" else {"rel": 0.005}
    assert report["mse"] == pytest.approx(0.37160, **close)
    assert report["mae"] == pytest.approx(0.38859, **close)
    assert report["intervals"]["80"]["coverage"] >= 75
    assert report["intervals"]["95"]["coverage"] >= 90


def test_the_gate_scores_no_filled_cell(tmp_path):
    frame, fill = make_frame(1500), TableOptions(fill=True)
    frame.iloc[1::2, 1:] = np.nan
    train(frame, tmp_path / "m.pt", table=fill, split="0.7,0.3,0", epochs=1, **TINY)
    accuracy = export_onnx(tmp_path / "m.pt", tmp_path / "m.onnx", precision="fp16")["accuracy"]
    scores = evaluate(tmp_path / "m.pt", frame, part="validation", table=fill)
    assert accuracy["windows"] == scores["windows"]
    assert accuracy["fp32_mse"] == pytest.approx(scores["mse"], rel=1e-5)

    frame.iloc[24:, 1:] = np.nan
    with pytest.raises(DataError, match="0 are at hand. Filled cells do not count"):
        export_onnx(
            tmp_path / "m.pt", tmp_path / "m.onnx", precision="int8", data=frame, table=fill
        )
    frame.iloc[24::20, 1] = 20.0
    with pytest.raises(DataError, match="at least 128 observed values, and 74"):
        export_onnx(
            tmp_path / "m.pt", tmp_path / "m.onnx", precision="fp16", data=frame, table=fill
        )
