import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# These models are too small to gain from threads, and each core has a test process of its own.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import settings

from duet_core import TableOptions, train
from duet_export import Forecaster, export_onnx
from duet_export.cli import command
from duet_export.workflows.sample import known_sample
from tests.support import TINY, make_frame

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A small hourly model of channels a, b and c, with its table and its files."""
    folder = tmp_path_factory.mktemp("trained")
    files = SimpleNamespace(csv=folder / "data.csv", pt=folder / "m.pt", onnx=folder / "m.onnx")
    files.frame = make_frame(1500)
    files.frame.to_csv(files.csv, index=False)
    files.checkpoint = train(files.csv, files.pt, split="0.5,0.3,0.2", epochs=6, **TINY)
    export_onnx(files.pt, files.onnx)
    files.forecaster = Forecaster.load(files.onnx)
    files.history = files.frame[["a", "b", "c"]].to_numpy()
    return files


@pytest.fixture(scope="session")
def seasonal(trained, tmp_path_factory):
    """The default head on the same table, trained and calibrated, with DUET's body under it."""
    folder = tmp_path_factory.mktemp("seasonal")
    files = SimpleNamespace(**vars(trained) | {"pt": folder / "m.pt", "onnx": folder / "m.onnx"})
    sizes = {"horizon": 6, "lookback": 96, "width": 16, "layers": 1, "body": True, "epochs": 2}
    with pytest.MonkeyPatch.context() as patch:
        # The pretrained head is hard to beat on this table, and the body is zero until it trains.
        patch.setattr("duet_core.training.job._replaces", lambda *_, **__: True)
        files.checkpoint = train(files.csv, files.pt, split="0.5,0.3,0.2", **sizes)
    assert files.checkpoint.weights["of_token.weight"].any()
    assert files.checkpoint.calibration is not None
    export_onnx(files.pt, files.onnx)
    files.forecaster = Forecaster.load(files.onnx)
    return files


@pytest.fixture(scope="session", params=["trained", "seasonal"], ids=["linear", "seasonal"])
def each_head(request):
    """The two models above in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def park(tmp_path_factory):
    """A point model of visitors with known columns, a calendar and a clip, exported with bounds."""
    folder = tmp_path_factory.mktemp("park")
    files = SimpleNamespace(csv=folder / "park.csv", pt=folder / "m.pt", onnx=folder / "m.onnx")
    files.frame, files.future = known_sample(2400)
    files.frame.to_csv(files.csv, index=False)
    files.options = TINY | {"known": ["temperature", "weather", "holiday"], "calendar": True}
    files.options |= {"non_negative": True, "split": "0.7,0.15,0.15", "learning_rate": 0.005}
    files.options["quantiles"] = ()
    files.checkpoint = train(files.csv, files.pt, epochs=5, **files.options)
    export_onnx(files.pt, files.onnx, level=[95, 80])
    files.forecaster = Forecaster.load(files.onnx)
    whole = pd.concat([files.frame, files.future])
    files.history = files.frame[["visitors"]].to_numpy()
    files.known = files.forecaster.encode_known(whole, times=whole.time)
    return files


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Run a command in an empty folder. With `fails`, expect that phrase and no traceback."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=None, stdin=None):
        result = CliRunner().invoke(
            command, list(map(str, arguments)), stdin, catch_exceptions=False
        )
        if fails is None:
            assert result.exit_code == 0, result.output
        else:
            assert result.exit_code != 0
            assert fails in result.stderr
            assert result.stdout == ""
        return result

    return run


@pytest.fixture(scope="session")
def shops(tmp_path_factory):
    """A padded quantile model of daily counts, in shops whose sizes run from 1 to 1,000."""
    folder = tmp_path_factory.mktemp("shops")
    files = SimpleNamespace(csv=folder / "shops.csv", pt=folder / "m.pt", onnx=folder / "m.onnx")
    generator, days = np.random.default_rng(0), pd.date_range("2022-01-03", periods=600)
    week = 1 + 0.3 * np.sin(2 * np.pi * np.arange(len(days)) / 7)
    files.frame = pd.concat(
        pd.DataFrame(
            {
                "shop": f"s{size}",
                "day": days,
                "sales": size * week * generator.gamma(4, 1, len(days)),
            }
        )
        for size in (1, 10, 100, 1000)
    ).reset_index(drop=True)
    files.frame.to_csv(files.csv, index=False)
    files.options = TINY | {"lookback": 28, "horizon": 7, "quantiles": [0.9, 0.1], "sums": True}
    files.options |= {"non_negative": True, "pad": True, "table": TableOptions(id_column="shop")}
    files.checkpoint = train(files.csv, files.pt, split="0.5,0.2,0.3", epochs=5, **files.options)
    export_onnx(files.pt, files.onnx, level=[50, 80])
    files.forecaster = Forecaster.load(files.onnx)
    files.history = files.frame.sales.to_numpy().reshape(4, -1, 1)
    return files


@pytest.fixture(scope="session")
def holiday_park(tmp_path_factory):
    """The park's model again, on Berlin's clock and with Bavaria's holidays."""
    pytest.importorskip("holidays")
    folder = tmp_path_factory.mktemp("holidays")
    files = SimpleNamespace(pt=folder / "m.pt", onnx=folder / "m.onnx")
    files.frame, files.future = known_sample(1000)
    options = {"known": ["temperature", "weather", "holiday"], "calendar": True, "epochs": 2}
    table = TableOptions(timezone="Europe/Berlin")
    train(files.frame, files.pt, holidays="de-by", table=table, **options, **TINY)
    export_onnx(files.pt, files.onnx)
    return files
