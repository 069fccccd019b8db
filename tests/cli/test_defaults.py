"""Under default settings, a result is right or is refused, and nothing is lost or leaked."""

import json
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import duet_export
from duet_core import Checkpoint, TableOptions, train, tune
from duet_core.data.calendar import look_up
from duet_core.files import is_of_kind
from duet_core.model.duet import Duet
from duet_core.tables import read_table
from duet_export import DataError, Forecaster, evaluate, export_onnx
from duet_export.workflows.sample import sample_table
from tests.support import FIXTURES, TINY, make_frame

QUICK = TINY | {"epochs": 1}
FLAGS = ("--lookback", 12, "--horizon", 3, "--epochs", 1, "--width", 8, "--layers", 1)
RANDOM = np.random.default_rng(0)


def daily(**columns):
    frame = pd.DataFrame(columns)
    return frame.assign(day=pd.date_range("2020-01-01", periods=len(frame)))


def exported(checkpoint, folder):
    export_onnx(checkpoint, folder / "m.onnx")
    return Forecaster.load(folder / "m.onnx")


@pytest.fixture(scope="module")
def priced(tmp_path_factory):
    price = np.random.default_rng(0).uniform(9, 11, 606).round(4)
    frame = daily(y=200 - 10 * price, price=price)
    return frame, exported(train(frame[:600], known="price", **QUICK), tmp_path_factory.mktemp("p"))


@pytest.mark.parametrize("price", [12, 18, 3])
def test_a_known_number_far_beyond_its_range_is_refused(priced, price):
    frame, model = priced
    future = frame[600:].assign(price=price)
    with pytest.raises(DataError, match=f"'price' is {price} at step 1.*from 9 to 11"):
        model.predict_df(frame[:600], future=future)
    with pytest.raises(DataError, match="from 9 to 11"):
        model.predict(
            frame[["y"]][:600].values, known=pd.concat([frame[:600], future])[["price"]].values
        )


def test_a_record_and_a_drift_are_forecast_and_a_panel_can_skip(priced):
    frame, model = priced
    assert len(model.predict_df(frame[:600], future=frame[600:].assign(price=11.4))) == 6
    drifted = frame.assign(price=frame.price + 3)
    assert len(model.predict_df(drifted[:600], future=drifted[600:].assign(price=13))) == 6
    past = pd.concat([frame[:600].assign(id=name) for name in "ab"])
    future = pd.concat([frame[600:].assign(id="a"), frame[600:].assign(id="b", price=18)])
    options = TableOptions(id_column="id", skip_invalid=True)
    assert set(model.predict_df(past, future=future, table=options).id) == {"a"}


@pytest.mark.parametrize("code", [-9999, -999.9, 9999, 65535])
def test_a_sentinel_is_a_gap_in_training_tables_and_arrays(trained, code):
    frame, history = trained.frame.copy(), trained.history.copy()
    frame.loc[[100, 1497], "b"] = history[-3, 1] = code
    for call in (
        lambda: train(frame, **QUICK),
        lambda: trained.forecaster.predict_df(frame),
        lambda: trained.forecaster.predict(history),
    ):
        with pytest.raises(DataError, match=f"{code}.*missing value"):
            call()
    filled = trained.forecaster.predict(history, fill=True)
    history[-3, 1] = history[-4, 1]
    np.testing.assert_array_equal(filled, trained.forecaster.predict(history))


@pytest.mark.parametrize("spike", [3000, -500, 12_345])
def test_a_real_spike_is_forecast(trained, spike):
    frame = trained.frame.copy()
    frame.loc[1497, "b"] = spike
    assert len(trained.forecaster.predict_df(frame)) == 6
    assert np.isfinite(trained.forecaster.predict(frame[["a", "b", "c"]].to_numpy())).all()


def test_a_level_that_float32_cannot_follow_is_refused(trained):
    meter = 5e9 + np.cumsum(RANDOM.uniform(5, 15, 1500))
    frame = trained.frame.assign(b=meter)
    for call in (
        lambda: train(frame, **QUICK),
        lambda: trained.forecaster.predict_df(frame),
        lambda: trained.forecaster.predict(frame[["a", "b", "c"]].to_numpy()),
    ):
        with pytest.raises(DataError, match=r"'b' lies near 5e\+09.*differences"):
            call()


def test_a_stopped_channel_names_both_causes(trained, caplog):
    trained.forecaster.predict_df(trained.frame.assign(a=0.0))
    assert "really stopped" in caplog.text
    assert "missing=0" in caplog.text


@pytest.mark.parametrize("refit", [False, True])
def test_only_learned_categories_are_known_or_listed(refit, tmp_path):
    client = np.where(np.arange(406) > 380, "Acme", RANDOM.choice(["Bo", "Cy"], 406))
    frame = daily(y=100 + RANDOM.normal(size=406), client=client)
    for resume in (False, True)[: 2 - refit]:
        train(frame[:400], tmp_path / "m.pt", known="client", refit=refit, resume=resume, **QUICK)
    unlearned = tmp_path / ("m.before-refit.pt" if refit else "m.pt")
    with pytest.raises(DataError, match=r"'Acme'.*never saw"):
        exported(unlearned, tmp_path).predict_df(frame[:400], future=frame[400:])
    assert b"Acme" not in (tmp_path / "m.onnx").read_bytes()
    if refit:
        tune(frame[:400], tmp_path / "m.pt", resume=True, candidates=1)
        assert len(Forecaster.load(tmp_path / "m.pt").predict_df(frame[:400], future=frame[400:]))


def test_holidays_need_the_clock_of_their_region(cli):
    arguments = ("train", FIXTURES / "faults/utc-holiday.csv", *FLAGS, "--holidays", "AU-NSW")
    cli(*arguments, fails="--timezone")
    cli(*arguments, "--timezone", "UTC+10:00")


def test_holidays_end_where_their_list_does_and_weekends_are_the_regions():
    days = np.arange("2024-01-01", "2026-01-01", dtype="datetime64[D]")
    for region in ("LK", "IN", "US"):
        found = look_up(region, days)
        counts = pd.Series([day.year for day in found.dates]).value_counts()
        assert counts[found.last_year] >= 0.6 * counts[2025]
    assert found.last_year >= 2035
    assert look_up("MY-02", days).weekend == (4, 5)
    with pytest.raises(DataError, match="no holidays of UA"):
        look_up("UA", days)


def test_forecasts_of_sparse_demand_add_up():
    random = np.random.default_rng(1)
    demand = random.lognormal(1, 0.8, 6000) * (random.random(6000) > 0.43)
    model = train(daily(y=demand), **TINY, epochs=3)
    assert model.training.loss == "mse"
    history = demand[-1200:].reshape(-1, 24, 1)
    assert model.predictor().forecast(history, 6).point.mean() == pytest.approx(demand.mean(), 0.1)
    assert train(daily(y=demand[:600]), **QUICK, loss="mae").training.loss == "mae"


def test_each_channel_that_rests_on_zero_is_clipped_in_every_form(tmp_path, caplog):
    frame = sample_table(1000)
    frame["summer"] = frame.temperature - frame.temperature.min() + 5
    model = train(frame, **QUICK, quantiles=[0.1, 0.9])
    assert (model.config.clipped_channels, model.training.loss) == ((2,), "mae")
    assert not [one for one in caplog.records if one.levelno >= logging.WARNING]
    duet_export.build_library(model, tmp_path / "m.so")
    history = frame.drop(columns="time").to_numpy() - [0, 0, 0, 0, 30]
    for form in (exported(model, tmp_path), Forecaster.load(tmp_path / "m.so", trust=True)):
        quantiles = form.predict_quantiles(history[:990])
        assert quantiles[..., 2].min() == 0
        assert quantiles[..., 4].max() < 0
    assert not any(train(frame, **QUICK, non_negative=False).config.clipped)
    frame.loc[990, "solar"] = -3
    assert not any(train(frame, **QUICK, refit=True).config.clipped)


def test_tune_learns_from_all_rows_and_resumes_as_it_was_asked(tmp_path):
    frame, path = make_frame(400), tmp_path / "m.pt"
    report = tune(frame, path, candidates=1, quantiles=[0.1, 0.9], loss="mse", **TINY, epochs=4)
    assert Checkpoint.load(path).schema.training_end == frame.date.iloc[-1].isoformat()
    held_out = evaluate(report["before_refit"], frame)
    assert report["held_out"]["mae"] == pytest.approx(held_out["mae"], 1e-4)
    with pytest.raises(DataError, match=r"m\.before-refit\.pt"):
        evaluate(path, frame)
    with pytest.raises(DataError, match="refitted"):
        evaluate(path, frame, from_time=frame.date[300])
    assert evaluate(path, frame, part="train")["windows"]

    tune(frame, path, candidates=1, resume=True)
    model = Checkpoint.load(path)
    assert (model.config.quantiles, model.training.loss) == ((0.1, 0.5, 0.9), "mse")
    assert (model.config.width, model.schema.refit) == (16, True)
    for options in ({"split": "0.7,0.1,0.2"}, {"refit": False}):
        assert tune(frame, path, candidates=1, **options, **QUICK)["before_refit"] is None
        assert not (tmp_path / "m.before-refit.pt").exists()


def test_fine_tuning_inherits_every_setting_that_is_not_given(tmp_path):
    first = train(make_frame(300), tmp_path / "m.pt", **QUICK, loss="mse", weight_decay=0.1)
    assert train(make_frame(300), init=tmp_path / "m.pt").training == first.training


def test_whole_days_follow_the_local_clock(trained, tmp_path):
    times = pd.date_range("2024-03-01", periods=1500, freq="h", tz="Europe/Berlin")
    frame, path = trained.frame.assign(date=times), tmp_path / "f.parquet"
    evaluate(trained.onnx, frame, from_time="2024-03-25 12:00", every=24, forecasts=path)
    assert set(pd.read_parquet(path).cutoff.dt.hour) == {11}


def test_an_output_replaces_only_its_own_kind(cli, trained):
    shutil.copy(trained.pt, "keep.pt")
    rounded = trained.frame.round(dict.fromkeys("abc", 2))
    for name, rows in (("table.csv", 1500), ("short.csv", 6)):
        rounded[:rows].to_csv(name, index=False)
    rounded[:12].assign(a=54321.87).to_csv("money.csv", index=False)
    others = {
        "accounts.csv": "account,balance\n" + "A,12345.67\n" * 6,
        "zeros.csv": "shop,returns\nA,0.0\n",
        "quarters.csv": "sales-q-1,sales-q-2\n1,2\n",
        "photo.png": "a photograph",
        "thesis.pdf": "%PDF-1.7",
    }
    for name, content in others.items():
        Path(name).write_text(content)
    trained.frame.assign(**{"a-actual": 1}).to_csv("actual.csv", index=False)
    Path("keep.so").write_text("someone else's")
    for *arguments, victim in (
        ("onnx", trained.pt, "-o", "keep.pt"),
        ("calibrate", trained.onnx, trained.csv, "-o", "keep.pt"),
        ("native", trained.pt, "-o", "keep.so"),
        ("train", trained.csv, *FLAGS, "-o", "table.csv"),
        ("compress", trained.pt, "--data", trained.csv, "-o", "table.csv"),
        ("bench", trained.onnx, "-o", "table.csv"),
        ("evaluate", trained.onnx, trained.csv, "--forecasts", "table.csv"),
        ("predict", trained.onnx, trained.csv, "-o", "table.csv"),
        ("predict", trained.onnx, trained.csv, "-o", "short.csv"),
        ("predict", trained.onnx, trained.csv, "-o", "money.csv"),
        ("predict", trained.onnx, trained.csv, "-o", "actual.csv"),
        ("predict", trained.onnx, trained.csv, "-o", "accounts.csv"),
        ("predict", trained.onnx, trained.csv, "-o", "zeros.csv"),
        ("predict", trained.onnx, trained.csv, "-o", "quarters.csv"),
        ("predict", trained.onnx, trained.csv, "--plot", "photo.png"),
        ("predict", trained.onnx, trained.csv, "--explain", "thesis.pdf"),
        ("evaluate", trained.onnx, trained.csv, "--plot", "thesis.pdf"),
    ):
        before = Path(victim).read_bytes()
        cli(*arguments, victim, fails="--force")
        assert Path(victim).read_bytes() == before
    cli("predict", trained.onnx, trained.csv, "-o", "table.csv", "--force")
    for name in ("table.csv", "f.parquet", "f.json", "f.tsv"):
        for flags in ((), ("--level", 80), ("--horizon", 2), ()):
            cli("predict", trained.onnx, trained.csv, "-o", name, *flags)


@pytest.mark.parametrize("kind", ["checkpoint", "ONNX file", "library", "engine's metadata"])
def test_the_files_of_every_release_are_known_by_their_kind(kind):
    suffix = {"checkpoint": ".pt", "ONNX file": ".onnx", "library": ".so"}.get(kind, ".json")
    paths = [*FIXTURES.glob("format-*/*"), *FIXTURES.glob("release-*/*")]
    assert {one for one in paths if is_of_kind(one, kind)} == {
        p for p in paths if p.suffix == suffix
    }


def test_a_model_of_other_channels_is_kept_and_nothing_stale_is_left(tmp_path):
    train(make_frame(300), tmp_path / "m.pt", **QUICK, refit=True)
    train(make_frame(300).drop(columns="c"), tmp_path / "m.pt", **QUICK)
    assert sorted(one.name for one in tmp_path.iterdir()) == ["m.previous.pt", "m.pt"]
    assert Checkpoint.load(tmp_path / "m.previous.pt").schema.channels == ("a", "b", "c")


def test_no_cell_is_exported_and_a_checkpoint_is_as_private_as_its_table(cli):
    frame = daily(y=RANDOM.normal(size=300), salary=RANDOM.integers(31_000, 99_000, 300))
    frame.loc[[5, 6], "salary"] = 30_417, 99_731
    frame.to_csv("t.csv", index=False)
    Path("t.csv").chmod(0o600)
    cli("train", "t.csv", "--known", "salary", *FLAGS, "--refit")
    cli("calibrate", "ckpt.before-refit.pt", "t.csv", "-o", "new.pt")
    assert {one.stat().st_mode & 0o777 for one in Path().glob("*.pt")} == {0o600}
    model = Checkpoint.load("ckpt.pt")
    assert (model.schema.ranges[1].low, model.schema.ranges[1].high) == (30_000, 100_000)
    bounds = [
        model.scaler.known.unscale(model.weights[f"known.{end}"].numpy()) for end in ("low", "high")
    ]
    np.testing.assert_allclose(np.ravel(bounds), [12_500, 117_500], 1e-5)


@pytest.mark.parametrize("command", ["verify", "predict", "evaluate", "compare", "bench"])
def test_a_library_runs_only_with_trust(cli, command):
    library, table = FIXTURES / "format-3/model.so", FIXTURES / "format-3/table.csv"
    more = {"verify": [], "bench": [], "compare": [library, table]}.get(command, [table])
    cli(command, library, *more, fails="--trust")


def test_a_full_disk_replaces_neither_the_library_nor_its_header(cli, trained, monkeypatch):
    Path("m.h").write_text("old"), Path("m.so").write_text("old")

    def fill(*_, **__):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("tempfile.mkdtemp", fill)
        cli("native", trained.pt, "-o", "m.so", "--force", fails="No space left")
    synced = os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda fd: (fill if os.fstat(fd).st_size > 30_000 else synced)(fd)
    )
    cli("native", trained.pt, "-o", "m.so", "--force", fails="No space left")
    assert {one.name: one.read_text() for one in Path().iterdir()} == {"m.h": "old", "m.so": "old"}


def test_a_small_model_trains_forecasts_and_is_gated_on_one_thread(tmp_path, monkeypatch):
    seen, forward, before = set(), Duet.forward, torch.get_num_threads()

    def counting(*arguments, **keywords):
        seen.add(torch.get_num_threads())
        return forward(*arguments, **keywords)

    monkeypatch.setattr(Duet, "forward", counting)
    torch.set_num_threads(2)
    try:
        export_onnx(train(make_frame(300), **QUICK), tmp_path / "m.onnx")
        assert (seen, torch.get_num_threads()) == ({1}, 2)
    finally:
        torch.set_num_threads(before)


def test_a_huge_batch_is_capped():
    assert train(make_frame(300), **QUICK | {"batch_size": 10**9}).epochs


def test_one_window_gives_no_importance(cli, park):
    park.frame[:30].to_csv("one.csv", index=False)
    done = cli("inspect", park.onnx, "--data", "one.csv", "--json")
    assert "importance" not in json.loads(done.stdout)
    assert "too few" in done.stderr


def test_weights_in_a_side_file_are_named(trained, tmp_path):
    import onnx

    onnx.save(onnx.load(trained.onnx), tmp_path / "m.onnx", save_as_external_data=True)
    with pytest.raises(duet_export.ModelFileError, match="side file"):
        Forecaster.load(tmp_path / "m.onnx")


@pytest.mark.parametrize("suffix", ["png", "jpg", "svg", "pdf"])
def test_a_picture_replaces_one_of_ours(cli, trained, suffix):
    path, drawn = Path(f"f.{suffix}"), []
    for level in (50, 90):
        cli("predict", trained.onnx, trained.csv, "--plot", path, "--level", level)
        drawn.append(path.read_bytes())
    assert drawn[0] != drawn[1]


def test_after_far_known_values_only_those_near_them_pass(priced):
    _, model = priced
    history = np.full((model.lookback, 1), 20.0)
    price = np.full((model.lookback + model.horizon, 1), 18.0)
    assert np.isfinite(model.predict(history, known=price)).all()
    for coming, named in ((14, "is 14 at step 1"), (10, "is 18 at step 0")):
        price[model.lookback :] = coming
        with pytest.raises(DataError, match=named):
            model.predict(history, known=price)


def test_a_clipped_channel_that_goes_below_zero_is_refused():
    frame = daily(y=np.random.default_rng(0).exponential(20, 200))
    model = duet_export.fit(frame, 3, minutes=0)
    history = frame[["y"]].to_numpy().copy()
    history[-1] = -30  # one return is no change of sign
    assert model.predict(history).min() >= 0
    history[-3:] = -30
    with pytest.raises(DataError, match="'y' has gone below zero"):
        model.predict(history)


def test_a_refit_clips_counts_that_have_only_lately_reached_zero():
    random = np.random.default_rng(0)
    frame = daily(y=np.r_[random.poisson(50, 350), random.poisson(0.5, 50)])
    model = Forecaster.load(train(frame, horizon=7, epochs=0, refit=True))
    assert model.predict_df(frame, level=95)["y-lo-95"].min() == 0


@pytest.mark.parametrize("code", [-9998, -888, -3276.8, -666_666_666, 99_999.9, 99_999_999])
def test_the_codes_of_loggers_and_archives_are_refused(trained, code):
    history = trained.frame[["a", "b", "c"]].to_numpy().copy()
    history[-3:, 0] = code
    with pytest.raises(DataError, match="stand for a missing value"):
        trained.forecaster.predict(history)


def test_a_sale_of_999_is_a_spike():
    sales = np.r_[np.random.default_rng(0).integers(20, 200, 99), 999]
    assert read_table(daily(y=sales)).values[-1, 0] == 999
