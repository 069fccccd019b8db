from dataclasses import replace

import numpy as np
import pytest
import torch

from duet_export import ParityError, export_onnx
from duet_export.backends.pytorch import eager_model
from duet_export.backends.runner import LoadedModel
from duet_export.formats.self_test import allowed_error
from duet_export.reference import probes
from duet_export.reference.near_ties import explain
from duet_export.reference.oracle import Oracle
from duet_export.reference.self_test import describe
from duet_export.reference.shortlist import ShortlistMask
from tests.support import forecast, histories, metadata_of, random_checkpoint


@pytest.mark.parametrize(("margin", "excused"), [(5e-4, True), (2e-3, False)])
def test_a_flipped_mask_entry_is_excused_only_near_its_boundary(margin, excused):
    checkpoint = random_checkpoint(channels=5)
    window, scaler = {"history": histories(checkpoint, 1)}, checkpoint.scaler
    probability = float(Oracle(checkpoint).truth(window).keep_probability.min())
    oracle = Oracle(checkpoint.at_threshold(probability - margin))
    other_side = checkpoint.at_threshold(probability + 1e-9).module().double()
    actual, truth = forecast(other_side, scaler, **window)[0], oracle.truth(window)

    def used_by(values):
        return lambda expected: (
            abs(values - expected) / scaler.std / allowed_error(expected, scaler)
        )

    assert used_by(actual)(truth.forecast).max() > 1
    assert (explain(oracle, truth, used_by(actual)) is not None) == excused
    assert explain(oracle, truth, used_by(actual + 0.002)) is None  # it excuses no other error


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_not_one_byte_of_the_file_depends_on_the_users_rows(trained, precision, tmp_path):
    """Beyond what the checkpoint's weights, scaler and residual quantiles hold."""
    kept = trained.checkpoint.validation
    noise = np.random.default_rng(0).normal(0, 0.1, kept.values.shape)
    other_rows = replace(trained.checkpoint, validation=replace(kept, values=kept.values + noise))
    for checkpoint, name in ((trained.checkpoint, "a"), (other_rows, "b")):
        checkpoint.save(tmp_path / f"{name}.pt")
        report = export_onnx(
            tmp_path / f"{name}.pt", tmp_path / f"{name}.onnx", precision=precision
        )
        assert report["parity"]["real_windows"] >= 256
    assert (tmp_path / "a.pt").read_bytes() != (tmp_path / "b.pt").read_bytes()
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


def test_a_self_test_passes_its_own_model_and_no_other(trained):
    weights = trained.checkpoint.weights
    other = replace(
        trained.checkpoint, weights=weights | {"head.bias": weights["head.bias"] + 0.01}
    )
    metadata = metadata_of(trained.onnx)
    assert LoadedModel(eager_model(trained.checkpoint).runner, metadata).self_test()["windows"] == 4
    with pytest.raises(ParityError, match="the self-test failed"):
        LoadedModel(eager_model(other).runner, metadata).self_test()


def test_the_shortlist_decides_every_pair_as_the_reference_mask_does():
    checkpoint = random_checkpoint(channels=90, lookback=96)
    windows = probes.degenerate(describe(checkpoint)).inputs["history"]
    windows = np.concatenate([windows, histories(checkpoint, 4)])
    series = torch.from_numpy(checkpoint.scaler.scale(windows)).mT
    mask = checkpoint.module(reference=True).double().mask
    with torch.inference_mode():
        reference, shortlisted = mask(series), ShortlistMask(mask, 0.5)(series)
    assert torch.equal(reference > 0.5, shortlisted > 0.5)
    close = (reference - 0.5).abs() < 0.002
    assert close.sum() > 50
    torch.testing.assert_close(shortlisted[close], reference[close], rtol=1e-12, atol=0)
