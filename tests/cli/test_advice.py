"""Advice that is followed gives the right forecast, or another true message."""

import io
import re
import shlex

import pandas as pd
import pytest
from click.testing import CliRunner

from duet_export.cli import command
from tests.support import FIXTURES

QUICK = shlex.split("--lookback 12 --horizon 3 --epochs 1 --batch-size 64 -o m.pt")

# Each file's own flags; then what a user would type for each flag that a message may name; then
# the forecast's first time and the range of its last column, or a phrase of the last message.
FILES = {
    "steady-price.csv": (
        "--known price",
        {},
        "'price' is 9.9 at step 1, and the model learned its effect only from 12.89 to 12.9",
    ),
    "new-item.csv": ("--id-column item --known promo", {}, "name 'pan', which the history lacks"),
    "totals-row.csv": ("", {"--missing": "Totals"}, "remove the row"),
    "stray-saturday.csv": ("", {"--fill": ""}, "2024-03-09 on line 52 is a Saturday"),
    "year-and-month-name.csv": ("", {}, ("2022-10-01", 1, 5)),
    "midweek-event.csv": ("--known event --resample W:sum", {}, ("2024-02-26", 250, 700)),
    "eve-of-clock-change.csv": (
        "--timezone Europe/Berlin",
        {},
        ("2024-03-31 01:00:00+01:00", 25, 75),
    ),
    "quiet-item.csv": ("--id-column item --resample D:sum", {}, ("2024-04-30", -1, 6)),
    "ended-item.csv": (
        "--id-column item --known promo",
        {"--skip-invalid": ""},
        ("2024-04-30", 30, 65),
    ),
    "empty-id-part.csv": (
        "",
        {"--times-across": "", "--id-column": "district,land"},
        (None, 10, 30),
    ),
    "one-hour-marked-dst.csv": (
        "",
        {"--timezone": "America/Chicago", "--hour-ending": "", "--time-format": "%m/%d/%Y %H:%M"},
        ("2024-11-06 00:00:00-06:00", 900, 1000),
    ),
    "comma-tail.csv": ("--date-order day", {"--exclude": ",,,"}, ("2024-03-21", 10, 30)),
    "notes-under-names.csv": ("", {"--exclude": "Flag"}, ("2023-01-01", 5000, 6000)),
    "no-sale-no-row.csv": ("--id-column item", {"--fill-zero": ""}, ("2024-04-30", -1, 9)),
    "twice-a-month.csv": ("", {"--resample": "2W", "--fill": ""}, ("2024-01-01", 40, 160)),
    "quoted-tab.csv.gz": ("", {"--exclude": "remark"}, (None, 0, 30)),
}


def follow(arguments, flags, answers):
    """Run a command again and again, each time with the flags that its error names."""
    while True:
        result = CliRunner().invoke(command, [*arguments, *flags], catch_exceptions=False)
        error = result.stderr.partition("Error:")[2]
        named = [one for one in answers if one not in flags and re.search(rf"{one}\b", error)]
        if not named:
            return result
        flags += [word for one in named for word in (one, answers[one]) if word]


@pytest.mark.parametrize("name", FILES)
def test_following_the_advice_ends_well(name, cli):
    path, (own, answers, expected) = FIXTURES / "faults" / name, FILES[name]
    result = follow(["train", str(path), *QUICK], shlex.split(own), answers)
    if result.exit_code == 0:
        future = path.with_suffix(".future.csv")
        arguments = ["predict", "m.pt", str(path), *["--future", str(future)] * future.exists()]
        result = follow(arguments, [], answers)
    if isinstance(expected, str):
        assert expected in result.stderr
        return
    assert result.exit_code == 0, result.stderr
    forecast, (first, low, high) = pd.read_csv(io.StringIO(result.stdout)), expected
    assert forecast.iloc[:, -1].between(low, high).all()
    if first is not None:  # in every entity
        assert (forecast == first).any(axis=1).sum() == len(forecast) / 3


def forecast_as_advised(name, own, *answers):
    """Forecast with no training. Each message must name the next of the answers."""
    arguments = ["forecast", str(FIXTURES / "faults" / name), "--minutes=0", *shlex.split(own)]
    for answer in answers:
        refused = CliRunner().invoke(command, arguments, catch_exceptions=False)
        assert answer.removesuffix(" item") in refused.stderr.partition("Error:")[2]
        arguments += shlex.split(answer)
    result = CliRunner().invoke(command, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return pd.read_csv(io.StringIO(result.stdout))


@pytest.mark.parametrize("answer", ["--fill-zero", "--resample D:sum"])
def test_days_without_a_sale_are_forecast_at_their_rate(answer):
    forecast = forecast_as_advised("no-sale-no-row.csv", "--id-column item --horizon 2", answer)
    assert set(forecast.date) == {"2024-04-30", "2024-05-01"}
    units = forecast.set_index("item").units
    assert units["hinge"].between(0.3, 0.6).all()
    assert units["latch"].between(0.5, 0.85).all()


def test_rows_twice_a_month_are_forecast_on_their_own_days():
    forecast = forecast_as_advised("twice-a-month.csv", "--horizon 4")
    assert forecast.date.tolist() == ["2024-01-01", "2024-01-15", "2024-02-01", "2024-02-15"]
    assert forecast.paid.tolist() == pytest.approx([150, 50, 150, 50], abs=5)


def test_a_tills_lines_are_counted():
    answers = "--id-column item", "--resample D:sum", "--resample D:count"
    forecast = forecast_as_advised("till-lines.csv", "--horizon 2", *answers)
    assert forecast["count"].between(3, 6).all()
