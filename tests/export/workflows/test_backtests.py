import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from duet_core import train
from duet_export import compare, evaluate
from duet_export.cli import command
from tests.support import TINY

FROM = "2024-02-20 12:00"


@pytest.fixture(scope="module")
def every_forecast(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("backtest") / "all.csv"
    evaluate(trained.onnx, trained.csv, from_time=FROM, level=[80], target=["a"], forecasts=path)
    rows = pd.read_csv(path, parse_dates=["cutoff", "date"])
    held = rows["a-actual"].between(rows["a-lo-80"], rows["a-hi-80"])
    return rows.assign(error=(rows.a - rows["a-actual"]).abs(), held=100 * held)


def test_a_schedule_scores_the_same_rows_of_the_forecasts(trained, every_forecast, tmp_path):
    job = {"every": 24, "steps": (3, 5), "forecasts": tmp_path / "f.csv", "target": ["a"]}
    report = evaluate(trained.onnx, trained.csv, from_time=FROM, level=[80], **job)
    rows = every_forecast.query("cutoff.dt.hour == 11 and 3 <= step <= 5")
    assert report["windows"] == rows.cutoff.nunique() > 5
    assert report["raw_mae"] == pytest.approx(rows.error.mean(), 1e-5)
    assert report["intervals"]["80"]["coverage"] == pytest.approx(rows.held.mean())
    assert report["steps"]["model"]["raw_mae"] == pytest.approx(
        list(rows.groupby("step").error.mean()), 1e-5
    )
    assert pd.Timestamp(report["period"][0]) == pd.Timestamp("2024-02-20 14:00")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "f.csv").a, rows.a, 1e-6)


@pytest.mark.parametrize(("unit", "code"), [("day", "D"), ("week", "W"), ("month", "M")])
def test_a_period_scores_the_outcomes_that_fall_in_it(trained, every_forecast, unit, code):
    report = evaluate(trained.onnx, trained.csv, from_time=FROM, level=[80], target=["a"], by=unit)
    expected = every_forecast.groupby(every_forecast.date.dt.to_period(code))[
        ["error", "held"]
    ].mean()
    periods = report["periods"][unit]
    assert list(pd.to_datetime(list(periods))) == list(expected.index.start_time)
    assert [one["raw_mae"] for one in periods.values()] == pytest.approx(list(expected.error), 1e-5)
    held = [one["intervals"]["80"]["coverage"] for one in periods.values()]
    assert held == pytest.approx(list(expected.held))


def test_one_bad_period_fails_a_scheduled_job(trained, tmp_path):
    frame = trained.frame.copy()
    bad = frame.date.dt.strftime("%F") == "2024-02-27"
    frame.loc[bad, ["a", "b", "c"]] += np.random.default_rng(0).normal(0, 9, (24, 3))
    frame.to_csv(tmp_path / "t.csv", index=False)
    words = [
        "evaluate",
        str(trained.onnx),
        str(tmp_path / "t.csv"),
        "--level=80",
        "--min-coverage=55",
    ]
    assert CliRunner().invoke(command, words).exit_code == 0
    result = CliRunner().invoke(command, [*words, "--by=day", "--plot", str(tmp_path / "p.png")])
    assert result.exit_code == 3
    assert "in day 2024-02-27" in result.stdout
    assert (tmp_path / "p.png").stat().st_size


def test_the_report_says_when_a_moving_mean_wins(cli):
    values = np.random.default_rng(0).normal(50, 5, 400)
    frame = pd.DataFrame({"day": pd.date_range("2023-01-01", periods=400), "y": values})
    frame.to_csv("t.csv", index=False)
    train(frame, "m.pt", epochs=1, **TINY | {"lookback": 30, "learning_rate": 1e-6})
    report = evaluate("m.pt", frame, steps="1:1")
    errors = (frame.y.rolling(28).mean().shift() - frame.y)[-report["windows"] - 5 : -5]
    assert report["baselines"]["moving_mean"]["raw_mae"] == pytest.approx(errors.abs().mean())
    assert "The moving mean beats the model on MSE" in cli("evaluate", "m.pt", "t.csv").stdout


def test_compare_takes_a_metric_and_a_schedule(cli, trained):
    train(trained.csv, "weak.pt", split="0.5,0.3,0.2", epochs=1, **TINY)
    job = {"every": 5, "steps": "2:4"}
    own = [evaluate(path, trained.csv, **job) for path in (trained.onnx, "weak.pt")]
    for metric in ("mse", "mae", "pinball"):
        change = 100 * (own[1][metric] / own[0][metric] - 1)
        report = compare(
            trained.onnx, "weak.pt", trained.csv, metric=metric, max_increase=change + 0.01, **job
        )
        assert report["change"] == pytest.approx(change, 1e-4)
        assert report["passed"]
    assert not compare(
        trained.onnx, "weak.pt", trained.csv, metric="pinball", max_increase=change - 0.01, **job
    )["passed"]
    assert (
        "NEW's MAE is"
        in cli("compare", trained.onnx, "weak.pt", trained.csv, "--metric", "mae").stdout
    )


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--steps 3:7", "from 1 to 6"),
        ("--steps 0:2", "from 1 to 6"),
        ("--steps 4:2", "upwards"),
        ("--steps noon", "such as 13:36"),
        ("--every 0", "at least 1"),
        ("--min-coverage 70", "one --level"),
        ("--min-coverage 170 --level 80", "percentage"),
        ("--by month --ignore-time", "needs dates"),
    ],
)
def test_a_mistake_names_its_cause(cli, trained, flags, phrase):
    cli("evaluate", trained.onnx, trained.csv, *flags.split(), fails=phrase)
