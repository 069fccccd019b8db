"""The package works as it is installed: from a wheel or a git URL, and at its lower bounds."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from duet_export import Forecaster, export_onnx, fit
from tests.support import ROOT, histories, python, random_checkpoint

pytestmark = pytest.mark.integration


def test_the_wheel_with_train_and_cpu_trains_and_exports(installed, environment, tmp_path):
    installed("wheel", "sample", "--rows", 600)
    installed("wheel", "train", "sample.csv", "--lookback", 48, "--horizon", 12, "--epochs", 2)
    installed("wheel", "onnx", "ckpt.pt")
    installed("wheel", "verify", "ckpt.onnx", "--against", "ckpt.pt")
    assert installed("wheel", "predict", "ckpt.onnx", "sample.csv").count("\n") == 13
    installed("wheel", "native", "ckpt.pt")
    assert "passes" in installed("git", "verify", "ckpt.so", "--trust")
    code = """if True:
        from importlib.resources import files
        from importlib.util import find_spec
        typed = [(files(name) / "py.typed").is_file() for name in ("duet_core", "duet_export")]
        print(typed, find_spec("cli"), "site-packages" in str(files("duet_core")))
    """
    found = python(code, executable=environment("wheel") / "bin/python", cwd=tmp_path)
    assert found == "[True, True] None True\n"


@pytest.mark.parametrize("name", ["server", "git", "oldest"])
def test_a_forecast_needs_no_pytorch_no_network_and_no_file(environment, tmp_path, name):
    """The first environment is the wheel's with `cpu`, and the second the git URL's."""
    code = """if True:
        import sys
        from importlib.util import find_spec
        def refuse(event, _):
            assert event not in ("socket.connect", "socket.getaddrinfo"), "it used the network"
        sys.addaudithook(refuse)
        import duet_export, numpy, pandas
        assert "site-packages" in duet_export.__file__ and find_spec("torch") is None
        y = 20 + 5 * numpy.sin(numpy.arange(72) * numpy.pi / 6)
        frame = pandas.DataFrame({"ds": pandas.date_range("2020", periods=60, freq="MS")})
        frame["y"] = y[:60]
        made = duet_export.forecast(frame, horizon=12, level=80)
        print(list(made), numpy.abs(made.y - y[60:]).max() < 0.5)
    """
    printed = python(code, executable=environment(name) / "bin/python", cwd=tmp_path)
    assert printed == "['ds', 'y', 'y-lo-80', 'y-hi-80'] True\n"
    assert list(tmp_path.iterdir()) == []


def test_the_forecast_command_gives_fits_forecast_without_pytorch(installed, tmp_path):
    installed("git", "sample", "--known", "--rows", 600, "--future", "future.csv")
    known = ["temperature", "weather", "holiday"]
    table = tmp_path / "sample.csv"
    fitted = fit(table, 24, minutes=0, known=known)
    expected = fitted.predict_df(table, future=tmp_path / "future.csv", level=80)
    arguments = ["forecast", table, "--horizon", 24, "--level", 80]
    arguments += ["--known", ",".join(known), "--future", "future.csv"]
    for name in ("server", "git"):
        printed = pd.read_csv(io.StringIO(installed(name, *arguments)))
        assert list(printed) == list(expected)
        np.testing.assert_allclose(printed.iloc[:, 1:], expected.iloc[:, 1:], 1e-4, 1e-3)
    for flags in (["--minutes", 1], ["--save", "m.onnx"]):
        assert "'train' extra" in installed("git", *arguments, *flags, succeeds=False)


def test_doctor_proves_a_machine_without_pytorch(installed):
    report = json.loads(installed("git", "doctor", "--json"))
    checks = {check["backend"]: check for check in report["checks"]}
    assert checks["onnxruntime"]["status"] == checks["native"]["status"] == "ok"
    assert checks["pytorch"]["status"] == "absent"
    assert "'train' extra" in checks["pytorch"]["detail"]


def test_doctor_builds_engines_with_no_gpu_and_says_that_they_did_not_run(installed, monkeypatch):
    monkeypatch.setenv("PATH", "")  # This hides the C compiler, which the test above has tried.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    checks = json.loads(installed("wheel", "doctor", "--json"))["checks"]
    statuses = {(check["backend"], check["precision"]): check["status"] for check in checks}
    assert statuses["pytorch", "fp32"] == "ok"
    assert statuses["native", None] == "absent"
    assert statuses["tensorrt-rtx", "fp32"] == statuses["tensorrt-rtx", "fp16"] == "not run"


def test_an_install_from_git_has_the_c_source_to_build_a_library(installed, environment, trained):
    """That environment has no PyTorch, so it borrows ours from the end of the path."""
    code = """if True:
        import sys
        sys.path.append(sys.argv[1])
        import duet_export
        assert duet_export.__file__.startswith(sys.prefix)
        print(duet_export.build_library(sys.argv[2], sys.argv[3])["ran"])
    """
    library = trained.pt.with_name("from-git.so")
    arguments = Path(pytest.__file__).parents[1], trained.pt, library
    assert (
        python(code, *arguments, executable=environment("git") / "bin/python", cwd="/") == "True\n"
    )
    assert "passes" in installed("git", "verify", library, "--trust")


@pytest.mark.parametrize("name", ["git", "oldest"])
def test_cpu_alone_predicts_and_verifies_without_pytorch(installed, environment, trained, name):
    code = "from importlib.util import find_spec; print(find_spec('torch'))"
    assert python(code, executable=environment(name) / "bin/python", cwd="/") == "None\n"
    forecast = pd.read_csv(io.StringIO(installed(name, "predict", trained.onnx, trained.csv)))
    np.testing.assert_allclose(
        forecast.iloc[:, 1:], trained.forecaster.predict(trained.history), 1e-5
    )
    assert "passes" in installed(name, "verify", trained.onnx)
    assert "seasonal naive" in installed(name, "evaluate", trained.onnx, trained.csv)
    assert "onnxruntime" in installed(name, "bench", trained.onnx, "--seconds", 0.01)
    for extra, arguments in (
        ("train", ["train", trained.csv, "--lookback", 4, "--horizon", 2]),
        ("train", ["predict", trained.pt, trained.csv]),
        ("plot", ["predict", trained.onnx, trained.csv, "--plot", "p.png"]),
    ):
        assert f"'{extra}' extra" in installed(name, *arguments, succeeds=False)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("heads", [1, 2])
def test_the_oldest_onnxruntime_runs_every_graph(environment, precision, heads, tmp_path):
    sizes = {"channels": 5, "lookback": 512} if heads == 1 else {"channels": 25}
    checkpoint = random_checkpoint(heads=heads, windows=300, **sizes)
    export_onnx(checkpoint, tmp_path / "m.onnx", precision=precision)
    history = histories(checkpoint, 70)
    np.save(tmp_path / "x.npy", history)
    code = """if True:
        import numpy, onnxruntime
        from duet_export import Forecaster
        model = Forecaster.load("m.onnx")
        model.self_test()
        numpy.save("y.npy", model.predict(numpy.load("x.npy")))
        print(onnxruntime.__version__)
    """
    assert python(code, executable=environment("oldest") / "bin/python", cwd=tmp_path) == "1.17.0\n"
    gaps = np.load(tmp_path / "y.npy") - Forecaster.load(tmp_path / "m.onnx").predict(history)
    assert np.abs(gaps / checkpoint.scaler.std).max() < (1e-4 if precision == "fp32" else 0.03)


def test_the_oldest_onnxruntime_runs_known_values_bounds_and_quantiles(
    installed, park, shops, seasonal
):
    for model in (park, shops, seasonal):
        assert "passes" in installed("oldest", "verify", model.onnx)


def test_a_server_calibrates_and_plots_without_pytorch(installed, environment, shops, tmp_path):
    code = "from importlib.util import find_spec; print(find_spec('torch'))"
    assert python(code, executable=environment("server") / "bin/python", cwd="/") == "None\n"
    arguments = ["calibrate", shops.onnx, shops.csv, "-o", "new.onnx"]
    assert "after" in installed("server", *arguments)
    assert "sales-sum-q-90" in installed(
        "server", "predict", "new.onnx", shops.csv, "--plot", "p.png"
    )
    assert (tmp_path / "p.png").stat().st_size


def test_an_install_for_arrays_forecasts_and_names_what_tables_need(environment, park, seasonal):
    code = """if True:
        import sys, numpy
        from importlib.util import find_spec
        from duet_export import BackendError, Forecaster
        assert not any(map(find_spec, ("onnx", "torch", "pandas")))
        Forecaster.load(sys.argv[3]).self_test()
        model = Forecaster.load(sys.argv[1])
        model.self_test()
        columns = {"temperature": [20] * 30, "weather": ["other"] * 30, "holiday": [0] * 30}
        known = model.encode_known(columns, times=numpy.arange(30).astype("datetime64[h]"))
        print(model.predict_interval(numpy.ones((24, 1)), 80, known=known)[0].shape)
        try:
            model.predict_df(sys.argv[2])
        except BackendError as error:
            print(error)
    """
    folder = environment("arrays")
    shape, message = python(
        code, park.onnx, park.csv, seasonal.onnx, executable=folder / "bin/python", cwd="/"
    ).splitlines()
    assert shape == "(6, 1)"
    assert "pip install pandas pyarrow" in message
    size = sum(path.stat().st_size for path in folder.glob("lib/**/*") if path.is_file())
    assert size < 150e6


def test_tables_read_alike_with_the_oldest_pandas_and_pyarrow(environment):
    """What that environment lacks, such as pytest and torch, comes from the end of the path."""
    code = """if True:
        import sys
        sys.path.append(sys.argv[1])
        import pandas, pyarrow, pytest
        assert (pandas.__version__, pyarrow.__version__) == ("2.3.3", "15.0.0")
        sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "tests/core/tables"]))
    """
    oldest = environment("oldest") / "bin/python"
    assert " passed" in python(code, Path(pytest.__file__).parents[1], executable=oldest, cwd=ROOT)


def test_the_extras_work_at_their_lower_bounds(
    installed, environment, trained, monkeypatch, tmp_path
):
    monkeypatch.setenv("PYTHONPATH", str(environment("lowest")))
    code = """if True:
        import array_api_compat, cuda.bindings.driver, numpy, onnx
        array_api_compat.array_namespace(numpy.zeros(1))
        import duet_export.backends.gpu.cuda
        print(onnx.__version__)
    """
    assert python(code, executable=environment("wheel") / "bin/python", cwd="/") == "1.17.0\n"
    trained.frame.to_excel(book := tmp_path / "t.xlsx", index=False)
    model, sizes = tmp_path / "m.pt", ("--horizon", 6, "--lookback", 24, "--epochs", 1)
    installed("wheel", "tune", book, *sizes, "--candidates", 2, "--threads", 2, "-o", model)
    installed("wheel", "onnx", model)
    installed("wheel", "predict", model.with_suffix(".onnx"), book, "--plot", tmp_path / "p.png")
    assert (tmp_path / "p.png").stat().st_size
