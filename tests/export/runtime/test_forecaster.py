import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import psutil
import pytest
import torch

import duet_core
import duet_export
from duet_export import BackendError, ConfigError, DataError, Forecaster
from duet_export.runtime import arrays
from tests.support import FIXTURES, histories, python


def test_the_public_surface_is_what_is_documented():
    manual = (FIXTURES.parent.parent / "docs" / "python.md").read_text()
    names = [*duet_core.__all__, *duet_export.__all__, *dir(Forecaster)]
    assert [name for name in names if name[0] != "_" and name not in manual] == []
    assert all(
        getattr(package, name) for package in (duet_core, duet_export) for name in package.__all__
    )


def test_forecasting_imports_nothing_heavy_and_prints_nothing(each_head):
    code = """if True:
        import sys, numpy
        from duet_export import Forecaster, verify
        model = Forecaster.load(sys.argv[1])
        model.predict(numpy.ones((24, 3)))
        verify(sys.argv[1])
        assert not {"torch", "onnx", "pandas"} & set(sys.modules)
        model.predict_df(sys.argv[2], level=80, horizon=3)
        assert not {"torch", "onnx"} & set(sys.modules)
        sys.stderr = sys.stdout
        model.predict(numpy.ones((24, 3)), horizon=50)  # logs a warning
    """
    assert python(code, each_head.onnx, each_head.csv) == ""


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x.astype(np.int16),
        lambda x: x.astype(np.uint8),
        lambda x: x.astype(np.float16),
        lambda x: x.astype(">f4"),
        lambda x: x.astype(np.longdouble),
        np.asfortranarray,
        lambda x: np.repeat(x, 2, 1)[:, ::2],
        lambda x: np.broadcast_to(x, x.shape),
        lambda x: np.concatenate([np.full((5, 3), np.nan), x]),
        lambda x: x.tolist(),
    ],
)
def test_any_numeric_layout_gives_the_same_forecast(each_head, arrange):
    history = each_head.history[-each_head.forecaster.lookback :].round()
    expected = each_head.forecaster.predict(history.astype(np.float32)[None])[0]
    np.testing.assert_array_equal(each_head.forecaster.predict(arrange(history)), expected)


def with_value(value):
    history = np.ones((2, 30, 3))
    history[1, -4, 2] = value
    return history


@pytest.mark.parametrize(
    ("history", "phrase"),
    [
        (np.ones((3, 24)), r"\[rows, 3\] with at least 24 rows, got \[3, 24\]"),
        (np.ones((23, 3)), "at least 24 rows"),
        (np.ones(24), r"got \[24\]"),
        (np.ones((24, 3), complex), "floats or integers"),
        ([[1, 2, 3], [1]], "not a rectangular"),
        (with_value(np.nan), r"holds nan .*channel 'c', window 1, row -4"),
        (with_value(-np.inf), "holds -inf"),
        (with_value(1e300), "holds inf as float32"),
        (np.ma.masked_equal(with_value(7), 7), "holds nan"),
    ],
)
@pytest.mark.parametrize("kind", ["onnx", "pt"])
def test_bad_input_is_named(trained, kind, history, phrase):
    with pytest.raises(DataError, match=phrase):
        Forecaster.load(getattr(trained, kind)).predict(history)


def test_a_shorter_horizon_truncates_and_a_longer_one_rolls_forward(each_head, caplog):
    model, history = each_head.forecaster, each_head.history
    first = model.predict(history)
    np.testing.assert_array_equal(model.predict(history, 2), first[:2])
    assert not caplog.records
    second = model.predict(np.concatenate([history, first]))
    np.testing.assert_array_equal(model.predict(history, 10), np.concatenate([first, second[:4]]))
    assert "earlier forecasts" in caplog.text
    assert model.predict(np.ones((0, 24, 3))).shape == (0, 6, 3)
    with pytest.raises(ConfigError, match="horizon"):
        model.predict(history, 0)


def test_a_batch_beyond_one_block_keeps_its_order(each_head, monkeypatch):
    windows = histories(each_head.checkpoint, 7)
    monkeypatch.setattr(arrays, "_VALUES_IN_A_BLOCK", 1)
    many = np.tile(windows, (50, 1, 1))
    expected = np.tile(each_head.forecaster.predict(windows), (50, 1, 1))
    np.testing.assert_allclose(each_head.forecaster.predict(many), expected, rtol=1e-5)


def test_a_bad_window_of_a_later_block_is_named_by_its_own_number(trained, monkeypatch):
    monkeypatch.setattr(arrays, "_VALUES_IN_A_BLOCK", 1)
    many = np.tile(histories(trained.checkpoint, 7), (50, 1, 1))
    many[340, 0, 0] = np.nan
    with pytest.raises(DataError, match="window 340"):
        trained.forecaster.predict(many)


@pytest.mark.parametrize("kind", ["onnx", "pt"])
def test_a_gpu_that_is_not_there_is_an_error(trained, kind):
    with pytest.raises(BackendError, match="cannot use cuda:99"):
        Forecaster.load(getattr(trained, kind), device="cuda:99")
    with pytest.raises(ConfigError, match="expected cpu, cuda or cuda:N"):
        Forecaster.load(getattr(trained, kind), device="gpu")


def test_pickles_without_its_file_and_closes(each_head, tmp_path):
    path = tmp_path / "m.onnx"
    path.write_bytes(each_head.onnx.read_bytes())
    with Forecaster.load(path) as model:
        path.unlink()
        copy = pickle.loads(pickle.dumps(model))
        np.testing.assert_array_equal(
            copy.predict(each_head.history), model.predict(each_head.history)
        )
    with pytest.raises(BackendError, match="closed"):
        model.predict(each_head.history)


def test_session_options_are_named_as_what_cannot_be_pickled(trained):
    model = Forecaster.load(trained.onnx, session_options=onnxruntime.SessionOptions())
    with pytest.raises(ConfigError, match="session_options= cannot be pickled"):
        pickle.dumps(model)
    model = Forecaster.load(trained.onnx, providers=["CPUExecutionProvider"])
    copy = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(copy.predict(trained.history), model.predict(trained.history))


def test_save_keeps_a_model_of_other_channels_and_replaces_its_own(trained, park, tmp_path):
    path = tmp_path / "m.onnx"
    park.forecaster.save(path)
    trained.forecaster.save(path)
    trained.forecaster.save(path)
    kept = {file.name: Forecaster.load(file).channels for file in tmp_path.iterdir()}
    assert kept == {"m.onnx": ("a", "b", "c"), "m.previous.onnx": ("visitors",)}


def test_a_keyword_is_obeyed_or_refused(trained):
    model = trained.forecaster
    with pytest.raises(ConfigError, match="fill= is True or False, got 0"):
        model.predict(trained.history, fill=0)
    with pytest.raises(ConfigError, match="sums= is True or False, got 'no'"):
        model.predict_df(trained.frame, sums="no")
    with pytest.raises(ConfigError, match="horizon must be a whole number"):
        model.predict(trained.history, True)
    with pytest.raises(ConfigError, match="no keyword 'horizn'; did you mean 'horizon'"):
        model.predict(trained.history, horizn=3)
    for method in (model.predict_df, model.explain, model.plot):
        with pytest.raises(ConfigError, match="no keyword 'freq'"):
            method(trained.frame, freq="W")


def test_one_run_gives_the_whole_forecast(each_head, monkeypatch):
    model, history = each_head.forecaster, histories(each_head.checkpoint, 3)
    runs = []
    run_once = arrays.run_once
    monkeypatch.setattr(arrays, "run_once", lambda *given: runs.append(1) or run_once(*given))
    whole = model.predict_all(history, level=[80, 90])
    monkeypatch.undo()
    assert len(runs) == 1
    np.testing.assert_array_equal(whole.point, model.predict(history))
    np.testing.assert_array_equal(whole.interval(90), model.predict_interval(history, 90))
    for index, quantile in enumerate(model.quantiles):
        for sums, given in ((False, whole.quantiles), (True, whole.sums)):
            expected = model.predict_quantiles(history, sums=sums)[:, index]
            np.testing.assert_array_equal(given[quantile], expected)
    assert model.predict_all(history[0], 2, level=80).interval(80)[0].shape == (2, 3)
    assert model.predict_all(history[:0], level=80).interval(80)[0].shape == (0, 6, 3)


def test_works_in_a_spawned_worker(each_head):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        actual = pool.apply(each_head.forecaster.predict, (each_head.history,))
    np.testing.assert_array_equal(actual, each_head.forecaster.predict(each_head.history))


@pytest.mark.parametrize("threads", [2, 4])
@pytest.mark.parametrize(
    "child", ["pass", "model.close()", "assert (model.predict(history) == expected).all()"]
)
def test_a_worker_forked_after_threads_started_works_and_exits(trained, threads, child):
    code = f"""if True:
        import os, signal, sys, numpy
        from duet_export import Forecaster
        model = Forecaster.load(sys.argv[1], threads={threads})
        history = numpy.random.default_rng(0).normal(size=(900, 24, 3))
        expected = model.predict(history)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            {child}
            sys.exit()
        print(os.waitpid(child, 0)[1])
    """
    assert python(code, trained.onnx) == "0\n"


def test_a_thread_that_outlives_the_main_one_still_forecasts(trained):
    code = """if True:
        import sys, threading, numpy
        from duet_export import Forecaster
        model = Forecaster.load(sys.argv[1], threads=2)
        def late():
            threading.main_thread().join()
            print(len(model.predict(numpy.ones((900, 24, 3)))))
        threading.Thread(target=late).start()
    """
    assert python(code, trained.onnx) == "900\n"


def test_a_hundred_small_models_add_no_more_threads_than_there_are_cores(trained):
    batch = histories(trained.checkpoint, 8000)  # enough work to be split
    trained.forecaster.predict(batch[:1])
    before = psutil.Process().num_threads()
    models = [Forecaster.load(trained.onnx) for _ in range(100)]
    for model in models[:10]:
        model.predict(batch)
    assert psutil.Process().num_threads() - before <= psutil.cpu_count()


def test_a_hosts_autocast_does_not_reach_a_checkpoint(each_head):
    model = Forecaster.load(each_head.pt)
    with torch.autocast("cpu", torch.bfloat16):
        inside = model.predict(each_head.history)
    np.testing.assert_array_equal(inside, model.predict(each_head.history))


def test_eight_threads_get_the_single_threaded_answers_in_flat_memory(trained):
    windows = histories(trained.checkpoint, 200)
    inputs = [*windows[:49], windows]
    expected = [trained.forecaster.predict(one) for one in inputs]

    def work(calls):
        return sum(
            np.array_equal(trained.forecaster.predict(inputs[n % 50]), expected[n % 50])
            for n in range(calls)
        )

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, [500] * 8))
        before = psutil.Process().memory_info().rss
        assert sum(pool.map(work, [1250] * 8)) == 10_000
        assert psutil.Process().memory_info().rss - before < 16 * 2**20


def test_an_input_that_overflows_the_graph_is_named(trained):
    with pytest.raises(DataError, match=r"holds 1e\+30 \(channel"):
        trained.forecaster.predict(with_value(1e30))
