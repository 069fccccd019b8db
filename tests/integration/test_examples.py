import importlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from duet_export import Forecaster, export_onnx
from tests.support import ROOT, edit_metadata, edit_weight, histories, random_checkpoint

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


def test_fastapi_gives_levels_and_metrics_and_reloads_under_load(
    trained, seasonal, park, tmp_path, monkeypatch
):
    testclient = pytest.importorskip("fastapi.testclient")
    trained.forecaster.save(path := tmp_path / "m.onnx")
    monkeypatch.setenv("DUET_MODEL", str(path))
    service = importlib.import_module("examples.fastapi_service")
    monkeypatch.setattr(service, "forecaster", trained.forecaster)
    client, models = testclient.TestClient(service.app), (trained.forecaster, seasonal.forecaster)
    request = {"history": trained.frame[["a", "b", "c"]].to_dict("list"), "horizon": 3}
    expected = {one.checksum: one.predict_df(trained.frame, level=80)[:3] for one in models}

    def ask(_):
        answer = client.post("/forecast", json=request | {"levels": [80]})
        own = expected[answer.headers["X-Model-Checksum"]]
        np.testing.assert_allclose(
            pd.DataFrame(answer.json())[own.columns[1:]], own.iloc[:, 1:], 1e-5
        )

    wrong = edit_weight(trained.onnx, tmp_path / "w.onnx", "head.bias", lambda bias: bias + 0.01)
    bad = b"junk", trained.onnx.read_bytes()[:-99], wrong.read_bytes(), park.onnx.read_bytes()
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(ask, range(200))
        for content in (*bad, seasonal.onnx.read_bytes()):
            path.write_bytes(content)
            assert client.post("/reload").status_code == (409 if content in bad else 200)
        assert len(list(answers)) == 200
    assert client.post("/forecast", json=request | {"levels": [200]}).status_code == 422
    metrics = client.get("/metrics").text
    assert 'duet_reloads_total{outcome="refused"} 4' in metrics
    assert seasonal.forecaster.checksum in metrics


def test_fastapi_with_known_values(park, monkeypatch):
    testclient = pytest.importorskip("fastapi.testclient")
    monkeypatch.setenv("DUET_MODEL", str(park.onnx))
    service = importlib.import_module("examples.fastapi_service")
    monkeypatch.setattr(service, "forecaster", park.forecaster)
    client, rows = (
        testclient.TestClient(service.app),
        pd.concat([park.frame[-24:], park.future[:6]]),
    )
    request = {
        "history": {"visitors": park.frame.visitors[-24:].tolist()},
        "known": rows[["temperature", "weather", "holiday"]].to_dict("list"),
        "times": rows.time.astype(str).tolist(),
    }
    expected = park.forecaster.predict_df(park.frame, future=park.future)
    assert client.post("/forecast", json=request).json()["visitors"] == expected.visitors.tolist()
    assert client.post("/forecast", json=request | {"times": None}).status_code == 422


def test_node_with_known_values_and_bounds(environment, park, tmp_path):
    rows = pd.concat([park.frame[-24:], park.future[:6]])
    rows = rows.assign(hour=rows.time.dt.hour, weekday=rows.time.dt.day_of_week)
    given = rows[list(park.forecaster.known)].to_dict("list")
    (tmp_path / "h.json").write_text(json.dumps(given | {"visitors": park.frame.visitors.tolist()}))
    command = ["node", environment("node") / "forecast.mjs", park.onnx, tmp_path / "h.json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    expected = park.forecaster.predict_df(park.frame, future=park.future, level=[80, 95])
    actual = pd.DataFrame(json.loads(done.stdout))[expected.columns[1:]]
    np.testing.assert_allclose(
        actual, expected.iloc[:, 1:], 0, 1e-4 * park.checkpoint.scaler.std[0]
    )


def test_ray(park, tmp_path, monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    panel = pd.concat([park.frame[-24:], park.future[:6]] * 3000, ignore_index=True)
    panel["visitors"] += np.random.default_rng(0).random(len(panel))
    panel["shop"] = [f"s{row // 30:04}" for row in panel.index]
    panel.sample(frac=1, random_state=0).to_parquet(tmp_path / "panel.parquet", index=False)
    arguments = [park.onnx, tmp_path / "panel.parquet", "shop", tmp_path / "out"]
    command = [sys.executable, ROOT / "examples/ray_panel.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "Ray runs on ['127.0.0.1']" in done.stdout
    actual = pd.read_parquet(tmp_path / "out").sort_values(["shop", "time"], ignore_index=True)
    expected = park.forecaster.predict_df(panel, id_column="shop")
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-6, atol=1e-3, check_dtype=False)


def test_node_builds_its_calendar_and_checks_the_worked_case(environment, holiday_park, tmp_path):
    park = holiday_park
    rows = pd.concat([park.frame[-24:], park.future[:6]])
    instants = rows.time.dt.tz_localize("Europe/Berlin").dt.tz_convert("UTC")
    given = rows[["temperature", "weather", "holiday"]].to_dict("list")
    given |= {"visitors": park.frame.visitors.tolist(), "times": [t.isoformat() for t in instants]}
    (tmp_path / "h.json").write_text(json.dumps(given))

    def node(model):
        command = ["node", environment("node") / "forecast.mjs", model, tmp_path / "h.json"]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    done = node(park.onnx)
    assert done.returncode == 0, done.stderr[-2000:]
    expected = Forecaster.load(park.onnx).predict_df(park.frame, future=park.future).visitors
    tolerance = 1e-4 * park.frame.visitors.std()
    np.testing.assert_allclose(json.loads(done.stdout)["visitors"], expected, 0, tolerance)
    edit_metadata(park.onnx, tmp_path / "m.onnx", lambda m: m["table"].update(timezone="UTC"))
    assert "the worked case failed" in node(tmp_path / "m.onnx").stderr


def test_node_with_quantiles(environment, shops, tmp_path):
    (tmp_path / "h.json").write_text(json.dumps({"sales": shops.history[2, :, 0].tolist()}))
    command = ["node", environment("node") / "forecast.mjs", shops.onnx, tmp_path / "h.json"]
    made = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    expected = shops.forecaster.predict_quantiles(shops.history[2], [0.9], sums=True)
    np.testing.assert_allclose(made["sales-sum-q-90"], expected.ravel(), 1e-4)


def untidy_history(frame):
    """Twenty rows as JSON has them: `a` has gaps, and `c` has no reading at all."""
    rows = frame[["a", "b", "c"]].tail(20).assign(c=np.nan)
    rows.iloc[[4, 5, -1], 0] = np.nan
    return rows, rows.astype(object).where(rows.notna(), None).to_dict("list")


def test_node_takes_a_short_history_with_gaps(environment, seasonal, tmp_path):
    rows, given = untidy_history(seasonal.frame)
    (tmp_path / "h.json").write_text(json.dumps(given))
    command = ["node", environment("node") / "forecast.mjs", seasonal.onnx, tmp_path / "h.json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    expected = seasonal.forecaster.predict_df(rows, quantiles=[0.0005, 0.9]).drop(columns="step")
    actual = pd.DataFrame(json.loads(done.stdout), dtype=float)[expected.columns]
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    assert actual.c.isna().all()


def test_fastapi_takes_a_short_history_with_gaps(seasonal, monkeypatch):
    testclient = pytest.importorskip("fastapi.testclient")
    monkeypatch.setenv("DUET_MODEL", str(seasonal.onnx))
    service = importlib.import_module("examples.fastapi_service")
    monkeypatch.setattr(service, "forecaster", seasonal.forecaster)
    rows, given = untidy_history(seasonal.frame)
    request = {"history": given, "levels": [80]}
    answer = testclient.TestClient(service.app).post("/forecast", json=request).json()
    assert answer["c"] == [None] * 6
    expected = seasonal.forecaster.predict_df(rows, level=80).drop(columns="step")
    np.testing.assert_array_equal(pd.DataFrame(answer, dtype=float)[expected.columns], expected)
