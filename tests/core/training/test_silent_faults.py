"""Training that once went wrong without a word."""

import numpy as np
import pandas as pd
import pytest

from duet_core import Checkpoint, TableOptions, train
from duet_core.preparation.choice import NO_ROUTER
from duet_core.training import compression
from duet_export import ConfigError, DataError, Forecaster, compare, compress, evaluate
from tests.support import TINY, make_frame


def test_a_known_number_that_never_changed_in_training_has_no_effect(tmp_path, caplog):
    then, now = 100, 200
    frame = make_frame(300, names="y").assign(plan=[then] * 280 + [now] * 20)
    train(frame, tmp_path / "m.pt", known=["plan"], epochs=3, **TINY)
    assert "'plan' never changes in the training part" in caplog.text
    assert "split=, or pass refit=True" in caplog.text
    model, past, future = Forecaster.load(tmp_path / "m.pt"), frame[:200], frame[200:206]
    same, other = (model.predict_df(past, future=future.assign(plan=one)) for one in (then, now))
    pd.testing.assert_frame_equal(same, other, check_exact=True)


def test_the_gates_get_windows_of_large_and_small_entities_alike():
    shop = make_frame(500, names="y")
    sizes = [500] * 50 + [0.05] * 50
    panel = pd.concat(shop.assign(id=number, y=shop.y * size) for number, size in enumerate(sizes))
    settings = TINY | {"batch_size": 2048, "split": "0.2,0.8,0"}
    model = train(panel, table=TableOptions(id_column="id"), epochs=1, **settings)
    halves = model.validation[:2000], model.validation[2000:], model.validation.drawn(256)
    for windows in halves:
        assert (windows.history().mean((1, 2)) > 100).mean() == pytest.approx(0.5, abs=0.1)


@pytest.fixture
def quick_students(monkeypatch):
    sizes = {"width": 8, "ff_width": 8, "layers": 1, "epochs": 2} | NO_ROUTER
    monkeypatch.setattr(compression, "SIZES", (sizes,))


def test_what_an_undated_refit_has_seen_is_inherited(quick_students, tmp_path):
    frame, paths = make_frame(300).drop(columns="date"), [tmp_path / f"{n}.pt" for n in "abc"]
    train(frame, paths[0], refit=True, epochs=1, **TINY)
    train(frame, paths[1], init=paths[0], epochs=1)
    compress(paths[0], paths[2], data=frame, max_mse_increase=1e4)
    for path in paths[1:]:
        with pytest.raises(DataError, match="refitted on these rows"):
            evaluate(path, frame)
        with pytest.raises(DataError, match="before-refit"):
            compare(path, path, frame)


def test_a_clipped_teacher_teaches_what_an_unclipped_one_does(quick_students, tmp_path):
    frame = make_frame(300, names="y")
    frame["y"] = (frame.y - 20).clip(lower=0)
    students = []
    for clip in (False, True):
        teacher = train(frame, loss="mse", non_negative=clip, epochs=2, **TINY)
        compress(teacher, tmp_path / "s.pt", data=frame, max_mse_increase=1e4)
        students.append(Checkpoint.load(tmp_path / "s.pt"))
    np.testing.assert_array_equal(*(one.weights["head.weight"] for one in students))
    assert students[1].config.non_negative


def test_teachers_of_two_frequencies_are_refused(trained, tmp_path):
    daily = train(make_frame(300, "D"), epochs=1, **TINY)
    with pytest.raises(ConfigError, match="differ in their frequency"):
        compress([trained.pt, daily], tmp_path / "s.pt", data=trained.csv)


def test_without_a_lookback_it_takes_the_shortest_that_suits(caplog):
    caplog.set_level("INFO")
    settings = {name: value for name, value in TINY.items() if name != "lookback"}
    assert train(make_frame(144, "MS"), epochs=1, **settings).config.lookback == 24
    assert "took a lookback of 24 rows" in caplog.text
