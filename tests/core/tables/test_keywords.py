"""Every keyword is obeyed or refused. None is ignored."""

import inspect
import io
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest

import duet_core
import duet_export
from duet_core import TableOptions
from duet_core.errors import ConfigError, DataError, DuetError
from duet_core.preparation.request import FitKeywords
from duet_core.table_options import TableKeywords, merge_options
from duet_core.tables import latest_windows, read_table
from tests.core.tables.support import panel, read, schema_after, series

WAVE = series(np.arange(60) % 7 + 10)
TWO = WAVE.assign(z=WAVE.y + 0.5)
GAPPY = WAVE.drop(57)
SHOPS = panel(a=WAVE, b=WAVE)
LONG = {"series_column": "id", "value_column": "y"}


def text(content, encoding="utf-8"):
    return lambda: io.BytesIO(content.encode(encoding))


def lines(header, row):
    return text("\n".join([header, *(row.format(n) for n in range(1, 13))]))


def workbook():
    content = io.BytesIO()
    with pd.ExcelWriter(content) as book:
        WAVE.to_excel(book, sheet_name="one", index=False)
        TWO.to_excel(book, sheet_name="two", index=False)
    return io.BytesIO(content.getvalue())


def signed():
    return schema_after(read(WAVE.assign(y=WAVE.y.astype(str) + "%")))


def of_two_skies():
    return schema_after(read(WAVE.assign(sky=["sun", "rain"] * 30), known=["sky"]))


# Each keyword has a value, and a table on which that value matters. Some need other keywords beside
# them, or a model.
CASES = {
    "time_column": ("later", WAVE.assign(later=WAVE.time + pd.Timedelta(days=9)), {"columns": "y"}),
    "id_column": ("id", SHOPS, {}),
    "columns": ("y", TWO, {}),
    "exclude": ("y", TWO, {}),
    "series_column": ("id", SHOPS, LONG),
    "value_column": ("y", SHOPS, LONG),
    "fill": (True, GAPPY, {}),
    "fill_zero": (True, GAPPY, {}),
    "skip_invalid": (True, panel(a=WAVE, b=GAPPY), {"id_column": "id"}),
    "pad": (True, WAVE[:5], {}),
    "duplicates": ("last", pd.concat([WAVE, WAVE[-1:]]), {}),
    "ignore_time": (True, GAPPY, {}),
    "timezone": ("Asia/Tokyo", WAVE, {}),
    "date_order": ("day", lines("date,y", "{:02}/01/2024,5"), {}),
    "decimal": (",", lines("day,y", "2024-01-{:02},1.234"), {}),
    "delimiter": ("~", lines("day~y", "2024-01-{:02}~5"), {}),
    "header_row": (1, lines("101,102", "{}.5,5"), {}),
    "missing": (0, WAVE.assign(y=WAVE.y.mask(WAVE.index == 59, 0)), {}),
    "real": (-9999, WAVE.replace(12, -9999), {}),
    "percent_as": ("fractions", WAVE.assign(y=WAVE.y / 100), {"schema": signed}),
    "similar_ids": ("join", panel(a=WAVE[:30], A=WAVE[30:]), {"id_column": "id"}),
    "time_format": ("%y-%m-%d", lines("date,y", "24-01-{:02},5"), {}),
    "hour_ending": (True, lines("date,hour,y", "2024-01-01,{},5"), {}),
    "times_across": (True, WAVE.astype({"time": str}).set_index("time").T.reset_index(), {}),
    "resample": ("2D:sum", WAVE, {}),
    "rows_are": ("events", GAPPY, {"resample": "D:sum"}),
    "sheet": ("two", workbook, {}),
    "other_category": (True, WAVE.assign(sky="snow"), {"schema": of_two_skies}),
    "encoding": ("utf-16", text(WAVE.to_csv(index=False), "utf-16"), {}),
}


def latest(source, schema=None, **keywords):
    table = read_table(
        source() if callable(source) else source, merge_options(None, keywords), schema and schema()
    )
    return latest_windows(table, 10).past().tolist(), table.axis.texts(table.last_ticks)


def test_the_options_the_keywords_and_these_cases_are_the_same():
    names = {field.name for field in fields(TableOptions)}
    assert names == set(TableKeywords.__annotations__) == set(CASES)


@pytest.mark.parametrize("keyword", CASES)
def test_a_table_keyword_changes_what_is_read(keyword):
    value, source, others = CASES[keyword]
    obeyed = latest(source, **others | {keyword: value})
    try:
        without = latest(source, **others | {keyword: None})
    except (ConfigError, DataError):
        without = "refused"
    assert obeyed != without


def test_every_function_that_reads_a_table_refuses_nonsense_for_every_keyword(trained, tmp_path):
    frame = trained.frame[-200:]
    calls = {
        duet_export.forecast: (frame, 3),
        duet_export.fit: (frame, 3),
        duet_export.cross_validate: (frame, 3),
        duet_core.train: (frame,),
        duet_core.tune: (frame, tmp_path / "tuned.pt"),
        duet_export.evaluate: (trained.onnx, frame),
        duet_export.compare: (trained.onnx, trained.onnx, frame),
        duet_export.calibrate: (trained.onnx, frame, tmp_path / "calibrated.onnx"),
        trained.forecaster.predict_df: (frame,),
        trained.forecaster.explain: (frame,),
    }
    accepted = []
    for function, arguments in calls.items():
        parameters = inspect.signature(function).parameters
        assert set(CASES) <= set(parameters), function.__name__
        needed = {"horizon": 3} if function in (duet_core.train, duet_core.tune) else {}
        keywords = [*CASES, "freq"]
        if function is duet_export.fit:
            keywords += sorted(FitKeywords.__annotations__.keys() - {*CASES, "horizon"})
        for keyword in keywords:
            try:
                function(*arguments, **needed, **{keyword: 1j})
            except DuetError:
                continue
            except Exception as error:
                accepted.append(f"{function.__name__}({keyword}=) raised {error!r}")
            else:
                accepted.append(f"{function.__name__}({keyword}=)")
    assert not accepted, "\n".join(accepted)


@pytest.mark.parametrize(
    "keywords",
    [
        {"sheet": "a"},
        {"header_row": 2},
        {"delimiter": ";"},
        {"encoding": "cp1252"},
        {"timezone": "UTC"},
    ],
)
def test_an_option_that_has_nothing_to_act_on_is_refused(keywords):
    with pytest.raises(ConfigError, match=r"leave it out|needs dates"):
        read(WAVE[["y"]], **keywords)


def test_a_frequency_is_no_keyword():
    with pytest.raises(ConfigError, match="no keyword 'freq'"):
        duet_export.fit(WAVE, 3, freq="W", minutes=0)


def test_false_overrides_the_options_and_zero_is_no_switch(trained):
    frame = trained.frame.drop(trained.frame.index[-3])
    filling = TableOptions(fill=True)
    assert len(trained.forecaster.predict_df(frame, table=filling))
    with pytest.raises(DataError, match="has no row"):
        trained.forecaster.predict_df(frame, table=filling, fill=False)
    with pytest.raises(ConfigError, match="got 0.*--fill-zero"):
        trained.forecaster.predict_df(frame, fill=0)


@pytest.mark.parametrize(
    ("frame", "keywords"),
    [
        (GAPPY, {"fill": True}),
        (GAPPY, {"fill_zero": True}),
        (CASES["duplicates"][1], {"duplicates": "last"}),
    ],
)
def test_a_fitted_model_needs_no_keyword_again(frame, keywords):
    model = duet_export.fit(frame, 3, minutes=0, **keywords)
    pd.testing.assert_frame_equal(model.predict_df(frame), model.predict_df(frame, **keywords))
    assert duet_core.train(frame, init=model, epochs=0).schema.reading is not None
