"""A forecast with no training: it is `fit(minutes=0)`'s, and needs no PyTorch."""

import io

import numpy as np
import pandas as pd
import polars
import pytest

import duet_export
from duet_export import ConfigError, Forecaster
from duet_export.workflows.sample import known_sample
from tests.support import make_frame, python

MONTHS = make_frame(144, "MS", names=["y"])


def ragged_panel():
    lengths = {"old": 300, "young": 20, "new": 2}
    days = make_frame(300, "D", names=["y"])
    return pd.concat(days.tail(rows).assign(unique_id=name) for name, rows in lengths.items())


def gappy():
    frame = make_frame(200)
    frame.loc[[50, 190, 199], "a"] = np.nan
    frame.loc[:150, "b"] = np.nan
    return frame.drop([120, 195])


PARK, PARK_FUTURE = known_sample(500)

# Each case has a table, the keywords that shape the model, and those that shape the forecast.
CASES = {
    "months": (MONTHS, {}, {"level": [80, 99.9]}),
    "panel": (ragged_panel(), {}, {"quantiles": [0.05, 0.5], "sums": True}),
    "gaps": (gappy(), {"fill": True}, {"level": 80, "target": "b"}),
    "settings": (MONTHS, {"season": 6, "lookback": 48, "non_negative": True}, {}),
    "known": (
        PARK,
        {"known": ["temperature", "weather", "holiday"], "calendar": True},
        {"future": PARK_FUTURE, "level": 80},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_the_forecast_of_the_untrained_model_that_passes_the_gate(case):
    frame, for_the_model, for_the_forecast = CASES[case]
    gated = duet_export.fit(frame, 12, minutes=0, **for_the_model)
    pd.testing.assert_frame_equal(
        duet_export.forecast(frame, 12, **for_the_model, **for_the_forecast),
        gated.predict_df(frame, **for_the_forecast),
        check_exact=True,
    )


def test_it_answers_in_the_frames_library_and_leaves_the_frame_alone():
    frame = gappy()
    expected = duet_export.forecast(frame, 3, fill=True)
    assert frame.equals(gappy())
    made = duet_export.forecast(polars.from_pandas(frame), 3, fill=True)
    assert made.equals(polars.from_pandas(expected))


def test_it_finds_a_season_that_is_not_the_calendars_unless_one_is_given():
    shifts = 100.0 * (np.arange(216) % 8 < 4)
    frame = pd.DataFrame({"day": pd.date_range("2024", periods=200), "y": shifts[:200]})
    found = duet_export.forecast(frame, 16)
    assert np.abs(found.y - shifts[200:]).max() < 15
    assert not duet_export.forecast(frame, 16, season=7).equals(found)


def test_a_keyword_of_training_is_refused():
    with pytest.raises(ConfigError, match="no keyword 'epochs'"):
        duet_export.forecast(MONTHS, 3, epochs=2)


WITHOUT_PYTORCH = """if True:
    import sys
    from importlib.abc import MetaPathFinder

    class NoTrainExtra(MetaPathFinder):
        def find_spec(self, name, *_):
            if name in ("torch", "einops", "tqdm"):
                raise ModuleNotFoundError(name=name)

    sys.meta_path.insert(0, NoTrainExtra())
    import duet_export
    from click.testing import CliRunner
    from duet_export.cli import command

    table, future = sys.argv[1:]
    made = duet_export.forecast(table, 3, known="temperature", future=future, exclude="weather")
    print(len(made))
    words = ["forecast", table, "--horizon", "3", "--columns", "visitors", "--level", "80"]
    for flags in ([], ["--minutes", "0"], ["--minutes", "1"], ["--save", table + ".onnx"]):
        result = CliRunner().invoke(command, words + flags, catch_exceptions=False)
        print(result.exit_code, result.stdout.count("\\n"), " ".join(result.stderr.split()))
"""


def test_it_never_imports_pytorch_and_names_the_flags_that_need_it(tmp_path):
    PARK.to_csv(tmp_path / "park.csv", index=False)
    PARK_FUTURE.to_csv(tmp_path / "future.csv", index=False)
    printed = python(WITHOUT_PYTORCH, tmp_path / "park.csv", tmp_path / "future.csv")
    in_python, by_default, untrained, trained, saved = printed.splitlines()
    assert in_python == "3"
    assert by_default.startswith("0 4")
    assert untrained.startswith("0 4")
    assert trained.startswith("1 0 Error: --minutes above 0")
    assert saved.startswith("1 0 Error: --save")
    assert "'train' extra" in trained
    assert "'train' extra" in saved


@pytest.mark.parametrize("flags", [[], ["--save", "m.onnx"]], ids=["alone", "saved"])
def test_the_command_gives_that_forecast_and_each_of_the_readers_notes_once(cli, flags):
    table = MONTHS.assign(y=MONTHS.y.mask(MONTHS.index == 100, -9999))
    text = table.to_csv(index=False)
    result = cli("forecast", "-", "--horizon", 3, "--level", 80, *flags, stdin=text)
    notes = result.stderr.splitlines()
    assert any("-9999" in note for note in notes)
    assert len(notes) == len(set(notes))
    printed = pd.read_csv(io.StringIO(result.stdout)).drop(columns="date")
    expected = duet_export.forecast(table, 3, level=80).drop(columns="date")
    np.testing.assert_allclose(printed, expected, rtol=1e-7)
    if flags:
        np.testing.assert_array_equal(Forecaster.load("m.onnx").predict_df(table).y, expected.y)


@pytest.mark.parametrize("remedy", ["fill", "fill_zero"])
def test_an_item_that_lacks_yesterdays_row_shares_the_tables_origin(remedy):
    days = make_frame(107, "D", names=["y", "price"])
    panel = pd.concat(days.assign(unique_id=name) for name in ("late", "punctual"))
    history = panel[panel.index < np.where(panel.unique_id == "late", 99, 100)]
    future = panel[panel.index >= 100].drop(columns="y")
    made = duet_export.forecast(history, 7, known="price", future=future, **{remedy: True})
    assert made.groupby("unique_id").date.min().tolist() == [days.date[100]] * 2
    assert made.y.notna().all()
