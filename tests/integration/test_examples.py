import importlib
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from duet_export import Forecaster, export_onnx
from tests.support import ROOT, edit_weight, histories, make_frame, random_checkpoint

pytestmark = pytest.mark.integration


def test_fastapi(trained, tmp_path, monkeypatch):
    testclient = pytest.importorskip("fastapi.testclient")
    monkeypatch.setenv("DUET_MODEL", str(trained.onnx))
    service = importlib.import_module("examples.fastapi_service")
    client = testclient.TestClient(service.app)
    history = trained.frame[["c", "a", "b"]][-30:].to_dict("list")
    answer = client.post("/forecast", json={"history": history}).json()
    np.testing.assert_array_equal(pd.DataFrame(answer), trained.forecaster.predict(trained.history))
    for bad in ({"a": history["a"]}, {name: values[:5] for name, values in history.items()}):
        assert client.post("/forecast", json={"history": bad}).status_code == 422
    assert client.get("/health").status_code == 200
    altered = edit_weight(trained.onnx, tmp_path / "m.onnx", "head.bias", lambda bias: bias + 0.01)
    monkeypatch.setattr(service, "forecaster", Forecaster.load(altered))
    assert client.get("/health").status_code == 503


@pytest.mark.parametrize(
    ("channels", "precision"), [(4, "fp32"), (40, "fp32"), (40, "fp16"), (40, "int8")]
)
def test_node(environment, channels, precision, tmp_path):
    checkpoint = random_checkpoint(channels=channels, mean=50, std=3, windows=300)
    export_onnx(checkpoint, tmp_path / "m.onnx", precision=precision)
    history = histories(checkpoint, 1)[0]
    by_name = dict(zip(checkpoint.schema.channels, history.T.tolist(), strict=True))
    (tmp_path / "h.json").write_text(json.dumps(dict(reversed(by_name.items()))))

    def node(model):
        command = ["node", environment("node") / "forecast.mjs", model, tmp_path / "h.json"]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    done = node(tmp_path / "m.onnx")
    assert done.returncode == 0, done.stderr[-2000:]
    gaps = pd.DataFrame(json.loads(done.stdout)) - Forecaster.load(tmp_path / "m.onnx").predict(
        history
    )
    assert np.abs(gaps / checkpoint.scaler.std).max(axis=None) < (
        1e-4 if precision == "fp32" else 0.03
    )
    altered = edit_weight(tmp_path / "m.onnx", tmp_path / "b.onnx", "head.bias", lambda b: b + 1)
    assert "Error: self-test failed" in node(altered).stderr
    altered.write_bytes((tmp_path / "m.onnx").read_bytes().replace(b'["c0","c1"', b'["c1","c0"'))
    assert "does not match its checksum" in node(altered).stderr


def test_ray(trained, tmp_path, monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    panel = pd.concat([make_frame(30)] * 3000, ignore_index=True)
    panel[["a", "b", "c"]] += np.random.default_rng(0).normal(size=(len(panel), 3))
    panel["shop"] = [f"s{row // 30:04}" for row in panel.index]
    panel.sample(frac=1, random_state=0).to_parquet(tmp_path / "panel.parquet", index=False)
    arguments = [trained.onnx, tmp_path / "panel.parquet", "shop", tmp_path / "out"]
    command = [sys.executable, ROOT / "examples/ray_panel.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "Ray runs on ['127.0.0.1']" in done.stdout
    actual = pd.read_parquet(tmp_path / "out").sort_values(["shop", "date"], ignore_index=True)
    expected = trained.forecaster.predict_df(panel, id_column="shop")
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-6, check_dtype=False)
