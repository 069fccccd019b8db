import json

import numpy as np
import pandas as pd
import pytest

from duet_core import TableOptions, train
from duet_export import DataError, evaluate
from tests.support import FIXTURES, TINY, make_frame


def test_scores_equal_a_plain_loop_over_the_windows(trained):
    values, std = trained.history, trained.checkpoint.scaler.std
    origins = range(1200, 1495)
    future = np.stack([values[at : at + 6] for at in origins])
    errors = np.stack([trained.forecaster.predict(values[:at]) for at in origins]) - future
    last = np.stack([values[[at - 1] * 6] for at in origins]) - future
    seasonal = np.stack([values[at - 24 : at - 18] for at in origins]) - future

    report = evaluate(trained.onnx, trained.csv)
    assert report["windows"] == 295
    for actual, expected in [
        (report["mse"], np.square(errors / std).mean()),
        (report["mae"], np.abs(errors / std).mean()),
        (report["raw_mse"], np.square(errors).mean()),
        (report["channels"]["b"]["raw_mae"], np.abs(errors[..., 1]).mean()),
        (report["steps"]["model"]["mse"], np.square(errors / std).mean((0, 2))),
        (report["baselines"]["last_value"]["mse"], np.square(last / std).mean()),
        (report["baselines"]["seasonal_naive"]["mae"], np.abs(seasonal / std).mean()),
        (
            evaluate(trained.onnx, trained.csv, target=["c"])["raw_mse"],
            np.square(errors[..., 2]).mean(),
        ),
    ]:
        assert actual == pytest.approx(expected, rel=1e-4)


def test_coverage_is_nominal_on_validation_and_near_it_on_test(trained):
    for part, slack in (("validation", 0.5), ("test", 4)):
        report = evaluate(trained.forecaster, trained.csv, part=part, level=[50, 80, 95])
        for level, scores in report["intervals"].items():
            assert scores["coverage"] == pytest.approx(float(level), abs=slack)
            assert scores["channels"].keys() == {"a", "b", "c"}


def test_a_filled_cell_is_not_scored_as_an_outcome(trained):
    frame = trained.frame.copy()
    frame.loc[1200:, "a"] = np.nan
    report = evaluate(trained.forecaster, frame, table=TableOptions(fill=True))
    assert report["channels"]["a"]["mse"] is None
    assert report["mse"] == pytest.approx(np.mean([report["channels"][n]["mse"] for n in "bc"]))


def test_a_season_may_reach_past_the_lookback_but_not_past_the_table(trained):
    assert "seasonal_naive" in evaluate(trained.forecaster, trained.csv, season=168)["baselines"]
    assert (
        "seasonal_naive" not in evaluate(trained.forecaster, trained.csv, season=1300)["baselines"]
    )


def test_scoring_nothing_is_an_error_whose_advice_works(trained):
    with pytest.raises(DataError, match="part='all'"):
        evaluate(trained.forecaster, trained.frame[:40], split="0.9,0.05,0.05")
    assert evaluate(trained.forecaster, trained.frame[:40], part="all")["windows"] == 11


def test_a_report_counts_the_windows_that_the_model_has_seen(cli, trained, caplog):
    ends = {"training_end": "2024-02-01T05:00:00", "validation_end": "2024-02-19T23:00:00"}
    assert evaluate(trained.onnx, trained.csv)["seen"] == ends | {
        "windows": 0,
        "training_windows": 0,
    }
    assert caplog.text == ""
    report = evaluate(trained.onnx, trained.frame[:900])  # its test part starts at row 720
    assert report["seen"] == ends | {"windows": 175, "training_windows": 30}
    assert "175 of 175 scored windows" in caplog.text
    trained.frame[:900].to_csv("t.csv", index=False)
    assert "175 are in rows that the model has seen" in cli("evaluate", trained.pt, "t.csv").stdout


def test_fine_tuning_keeps_the_later_of_the_seen_times(trained):
    older = train(trained.frame[:300], init=trained.pt, epochs=1).schema
    assert older.validation_end == trained.checkpoint.schema.validation_end
    newer = train(make_frame(300, start="2025-01-01"), init=trained.pt, epochs=1).schema
    assert newer.split == trained.checkpoint.schema.split
    assert (newer.training_end, newer.validation_end) == (
        "2025-01-07T05:00:00",
        "2025-01-10T23:00:00",
    )


def test_seen_times_are_instants_where_both_have_a_zone(tmp_path):
    frame = make_frame(300, tz="Asia/Tokyo")
    train(frame, tmp_path / "m.pt", epochs=1, **TINY)
    in_utc = frame.assign(date=frame.date.dt.tz_convert("UTC"))
    assert evaluate(tmp_path / "m.pt", in_utc, part="all")["seen"]["windows"] == 240 - 24


def test_what_a_released_or_undated_model_has_seen_is_not_known(cli, trained, tmp_path):
    released = FIXTURES / "format-1/model.pt"
    train(trained.frame[:300], tmp_path / "tuned.pt", init=released, epochs=1)
    train(trained.frame[:300].drop(columns="date"), tmp_path / "undated.pt", epochs=1, **TINY)
    for model in (released, "tuned.pt", "undated.pt"):
        assert evaluate(model, trained.csv, part="all")["seen"] is None
    assert "is not known" in cli("evaluate", released, trained.csv, "--part", "all").stdout


def test_planners_scores_and_every_breakdown_equal_a_plain_loop(cli, trained, tmp_path):
    panel = pd.concat([trained.frame.assign(id="x"), make_frame(1500, seed=4).assign(id="y")])
    options = {"table": TableOptions(id_column="id"), "target": ["a"], "level": [80]}
    report = evaluate(trained.onnx, panel, forecasts=tmp_path / "f.parquet", **options)
    rows = pd.read_parquet(tmp_path / "f.parquet")
    assert list(rows) == ["id", "cutoff", "date", "step", "a", "a-actual", "a-lo-80", "a-hi-80"]
    assert len(
        rows.merge(panel, left_on=["id", "date", "a-actual"], right_on=["id", "date", "a"])
    ) == len(rows)
    assert ((rows.date - rows.cutoff) == pd.to_timedelta(rows.step, "h")).all()

    actual, error = rows["a-actual"], rows.a - rows["a-actual"]
    scale = {name: one.a[:1200].diff(24).abs().mean() for name, one in panel.groupby("id")}
    last_week = panel.assign(date=panel.date + pd.Timedelta("7D"))
    weekly = (rows[["id", "date"]].merge(last_week, how="left").a - actual).abs()
    held, of_y = actual.between(rows["a-lo-80"], rows["a-hi-80"]), rows.id == "y"
    intervals, entity = report["intervals"]["80"], report["entities"]["y"]
    for found, wanted in [
        (report["mase"], (error.abs() / rows.id.map(scale)).mean()),
        (report["wape"], 100 * error.abs().sum() / actual.abs().sum()),
        (report["bias"], 100 * error.sum() / actual.abs().sum()),
        (report["baselines"]["weekly_naive"]["raw_mae"], weekly.mean()),
        (entity["raw_mae"], error[of_y].abs().mean()),
        (entity["baselines"]["weekly_naive"]["raw_mae"], weekly[of_y].mean()),
        (intervals["entities"]["y"]["coverage"], 100 * held[of_y].mean()),
        (intervals["steps"]["coverage"], 100 * held.groupby(rows.step).mean().to_numpy()),
    ]:
        assert found == pytest.approx(wanted, rel=1e-6)

    panel.to_csv("t.csv", index=False)
    by = [flag for name in ("channel", "step", "entity") for flag in ("--by", name)]
    printed = cli("evaluate", trained.onnx, "t.csv", "--id-column", "id", *by).stdout
    assert printed.count("naive raw_mae") == printed.count("% within 80") == 3


@pytest.mark.parametrize(("name", "read"), [("f.csv", pd.read_csv), ("f.json", pd.read_json)])
def test_from_a_time_on_and_forecasts_in_many_batches(cli, trained, name, read):
    flags = ("--from", "2024-01-20 05:00", "--forecasts", name, "--json")
    report = json.loads(cli("evaluate", trained.onnx, trained.csv, *flags).stdout)
    assert report["period"][0] == "2024-01-20 05:00:00"
    assert len(read(name)) == 6 * report["windows"] == 6 * (1500 - 461 - 5)
    cli("evaluate", trained.onnx, trained.csv, "--from", "2030-01-01", fails="the table ends at")
    cli("evaluate", trained.onnx, trained.csv, "--from", "soon", fails="--from takes a time")
    cli("evaluate", trained.onnx, trained.csv, "--forecasts", trained.csv, fails="also an input")
