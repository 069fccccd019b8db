import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

import duet_core
import duet_export
from duet_export import BackendError, ConfigError, DataError, Forecaster
from tests.support import FIXTURES, histories, python


def test_the_public_surface_is_what_is_documented():
    manual = (FIXTURES.parent.parent / "docs" / "python.md").read_text()
    names = [*duet_core.__all__, *duet_export.__all__, *dir(Forecaster)]
    assert [name for name in names if name[0] != "_" and name not in manual] == []
    assert all(
        getattr(package, name) for package in (duet_core, duet_export) for name in package.__all__
    )


def test_forecasting_imports_nothing_heavy_and_prints_nothing(trained):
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
    assert python(code, trained.onnx, trained.csv) == ""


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
def test_any_numeric_layout_gives_the_same_forecast(trained, arrange):
    history = trained.history[-24:].round()
    expected = trained.forecaster.predict(history.astype(np.float32)[None])[0]
    np.testing.assert_array_equal(trained.forecaster.predict(arrange(history)), expected)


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


def test_a_shorter_horizon_truncates_and_a_longer_one_rolls_forward(trained, caplog):
    model, history = trained.forecaster, trained.history
    first = model.predict(history)
    np.testing.assert_array_equal(model.predict(history, 2), first[:2])
    assert not caplog.records
    second = model.predict(np.concatenate([history, first]))
    np.testing.assert_array_equal(model.predict(history, 10), np.concatenate([first, second[:4]]))
    assert "earlier forecasts" in caplog.text
    assert model.predict(np.ones((0, 24, 3))).shape == (0, 6, 3)
    with pytest.raises(ConfigError, match="horizon"):
        model.predict(history, 0)


def test_a_batch_beyond_one_block_keeps_its_order_and_its_window_numbers(trained):
    windows = histories(trained.checkpoint, 7)
    many = np.tile(windows, (5000, 1, 1))
    expected = np.tile(trained.forecaster.predict(windows), (5000, 1, 1))
    np.testing.assert_allclose(trained.forecaster.predict(many), expected, rtol=1e-6)
    many[34_000, 0, 0] = np.nan
    with pytest.raises(DataError, match="window 34000"):
        trained.forecaster.predict(many)


@pytest.mark.parametrize("kind", ["onnx", "pt"])
def test_a_gpu_that_is_not_there_is_an_error(trained, kind):
    with pytest.raises(BackendError, match="cannot use cuda:99"):
        Forecaster.load(getattr(trained, kind), device="cuda:99")
    with pytest.raises(ConfigError, match="expected cpu, cuda or cuda:N"):
        Forecaster.load(getattr(trained, kind), device="gpu")


def test_pickles_without_its_file_and_closes(trained, tmp_path):
    path = tmp_path / "m.onnx"
    path.write_bytes(trained.onnx.read_bytes())
    with Forecaster.load(path) as model:
        path.unlink()
        copy = pickle.loads(pickle.dumps(model))
        np.testing.assert_array_equal(copy.predict(trained.history), model.predict(trained.history))
    with pytest.raises(BackendError, match="closed"):
        model.predict(trained.history)


def test_works_in_a_spawned_worker(trained):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        actual = pool.apply(trained.forecaster.predict, (trained.history,))
    np.testing.assert_array_equal(actual, trained.forecaster.predict(trained.history))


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


def test_a_hosts_autocast_does_not_reach_a_checkpoint(trained):
    model = Forecaster.load(trained.pt)
    with torch.autocast("cpu", torch.bfloat16):
        inside = model.predict(trained.history)
    np.testing.assert_array_equal(inside, model.predict(trained.history))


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
