"""`export_module` on a model from another library."""

import pytest
import torch

import duet_export
from tests.export.tracing.forecasters import patch_tst, with_past_values
from tests.export.tracing.support import (
    CHANNELS,
    HORIZON,
    LOOKBACK,
    SIZES,
    assert_same_forecast,
    histories,
    own_forecast,
    table,
)

pytestmark = pytest.mark.integration


def test_the_patchtst_of_transformers(tmp_path):
    torch.manual_seed(0)
    module = patch_tst(
        LOOKBACK,
        HORIZON,
        CHANNELS,
        d_model=16,
        ffn_dim=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        patch_length=8,
        patch_stride=4,
    )
    path = tmp_path / "model.onnx"
    # Its output also holds each window's mean and spread, from which the forecast is told by shape.
    report = duet_export.export_module(module, path, data=table(), **SIZES)

    assert report["rewrites"] == []
    forecaster = duet_export.Forecaster.load(path)
    for batch in (1, 9):
        history = histories(batch)
        expected = own_forecast(module, history, with_past_values)
        assert_same_forecast(forecaster.predict(history), expected)
