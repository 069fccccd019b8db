import numpy as np
import pandas as pd
import pytest

from duet_core import train
from duet_export import DataError, Forecaster, OutputError, calibrate, evaluate, export_onnx, verify
from tests.support import FIXTURES, TINY, make_frame

pytestmark = pytest.mark.slow

TIMES = pd.date_range("2024-01-01", periods=3600, freq="h")
NOISE = np.random.default_rng(0).normal(size=3600) * np.where(np.arange(3600) < 2000, 1, 2)
FRAME = pd.DataFrame({"time": TIMES, "y": 50 + 8 * np.sin(np.arange(3600) * np.pi / 6) + NOISE})
HISTORY = FRAME.y.to_numpy().reshape(-1, 24, 1)


@pytest.fixture(scope="module", params=[None, "0.1,0.9"], ids=["point", "quantiles"])
def stale(request, tmp_path_factory):
    """A model of a series whose noise doubles after its training."""
    path = tmp_path_factory.mktemp("stale") / "m.pt"
    more = {"quantiles": request.param, "sums": True} if request.param else {}
    train(FRAME[:2000], path, split="0.8,0.2,0", epochs=8, non_negative=True, **TINY, **more)
    return path


def later_coverage(model):
    return evaluate(model, FRAME, from_time=TIMES[2800], level=[80])["intervals"]["80"]["coverage"]


@pytest.mark.parametrize("form", ["checkpoint", "fp32", "fp16", "int8"])
def test_coverage_returns_and_the_forecast_keeps_its_bits(stale, form, tmp_path):
    old, new = stale, tmp_path / "new"
    if form != "checkpoint":
        old, level = tmp_path / "old.onnx", None if form == "fp16" else 80
        export_onnx(
            stale,
            old,
            precision=form,
            level=level,
            **{"max_mse_increase": 9} if form == "int8" else {},
        )
    report = calibrate(old, FRAME[:2800], new)
    assert report["before"]["80"]["coverage"] < 60 > later_coverage(old)
    assert 75 <= later_coverage(new) <= 85
    assert 72 <= report["after"]["80"]["coverage"] <= 88
    before, after = (Forecaster.load(one).predict(HISTORY) for one in (old, new))
    assert before.tobytes() == after.tobytes()
    verify(new)  # which raises if the new self-test fails
    with pytest.raises(DataError, match="there are 0 windows"):  # it has now seen these rows
        calibrate(new, FRAME[:2800], tmp_path / "again")


def test_learned_rows_too_few_and_the_input_itself_are_refused(stale, tmp_path):
    with pytest.raises(DataError, match="learned from rows up to"):
        calibrate(stale, FRAME, tmp_path / "new.pt", from_time=TIMES[1000])
    with pytest.raises(DataError, match="there are 2 windows"):
        calibrate(stale, FRAME[:2007], tmp_path / "new.pt")
    with pytest.raises(OutputError, match="also an input"):
        calibrate(stale, FRAME, stale)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["fp32.onnx", "fp16.onnx", "int8.onnx", "model.pt"])
@pytest.mark.parametrize("folder", ["format-1", "format-2"])
def test_every_released_file_is_calibrated(cli, folder, name):
    old, table = FIXTURES / folder / name, FIXTURES / folder / "table.csv"
    start = []
    if folder == "format-1":  # which records no dates
        make_frame(900).to_csv(table := "t.csv", index=False)
        start = ["--from", "2024-01-31"]
    else:
        table = table.with_name("training.csv")
    assert "before" in cli("calibrate", old, table, "-o", name, *start).stdout
    before, after = (evaluate(one, table, level=[80], part="all") for one in (old, name))
    assert before["mse"] == after["mse"]
    assert before["intervals"]["80"]["width"] != after["intervals"]["80"]["width"]
    assert "passes" in cli("verify", name).stdout
