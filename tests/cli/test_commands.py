import io
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner

from duet_core.model.module import DuetModule
from duet_export import BackendError, Forecaster
from duet_export.cli import command
from duet_export.workflows import latency, library
from tests.export.backends.stand_ins import write_stand_in_engine
from tests.support import FIXTURES, ROOT, case_folder, make_frame, python, scaled_input, shared

QUICK = ("--lookback", 24, "--horizon", 6, "--epochs", 1, "--batch-size", 64)


def test_from_a_table_to_a_forecast(cli):
    cli("sample", "--rows", 400)
    Path("c.json").write_text("\ufeff" + json.dumps({"d_model": 8, "num_epochs": 50}))
    trained = cli("train", "sample.csv", *QUICK, "--head", "linear", "--config", "c.json", "--json")
    assert json.loads(trained.stdout)["epochs"] == 1
    assert "experts reached: 4 of 4" in cli("onnx", "ckpt.pt").stdout
    assert "ckpt.onnx passes" in cli("verify", "ckpt.onnx", "--against", "ckpt.pt").stdout
    assert json.loads(cli("evaluate", "ckpt.onnx", "sample.csv", "--json").stdout)["windows"] == 75
    lines = cli(
        "predict", "ckpt.onnx", "-", stdin=Path("sample.csv").read_bytes()
    ).stdout.splitlines()
    assert lines[0] == "time,load,price,solar,temperature"
    assert [len(lines), lines[1][:19]] == [7, "2025-01-17 16:00:00"]
    cli("sample", "--rows", 10, fails="holds something else")


def test_importing_the_authors_file(cli):
    folder = case_folder("toy")
    cli("onnx", folder / "ckpt.pt", "-o", "m.onnx", fails="--config")
    cli("predict", folder / "ckpt.pt", "x.csv", fails="--config")
    flags = ("--config", folder / "config.json", "--channels", 'a,b,c,d,e,f,"g, h"')
    cli("onnx", folder / "ckpt.pt", "-o", "m.onnx", *flags, "--save-checkpoint", "ours.pt")
    assert Forecaster.load("m.onnx").channels[-1] == "g, h"
    cli("verify", "m.onnx", "--against", "ours.pt")
    cli("onnx", "ours.pt", *flags, fails="drop --config, --channels")


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("f.csv", pd.read_csv),
        ("f.tsv", pd.read_table),
        ("f.parquet", pd.read_parquet),
        ("f.json", pd.read_json),
    ],
)
def test_every_output_format_holds_the_exact_forecast(cli, trained, name, read):
    assert cli("predict", trained.onnx, trained.csv, "-o", name, "--level", 80).stdout == ""
    written, expected = read(name), trained.forecaster.predict_df(trained.csv, level=80)
    assert list(written.columns) == list(expected.columns)
    assert list(pd.to_datetime(written.date)) == list(expected.date)
    np.testing.assert_array_equal(np.float32(written.iloc[:, 1:]), expected.iloc[:, 1:])


def test_users_text_stays_text(cli):
    names = ["=SUM(A1)", "$x^$ and $", "-5"]
    panel = pd.concat(make_frame(300, names=names).assign(shop=shop) for shop in ("+a", "@b"))
    panel.to_csv("t.csv", index=False)
    cli("train", "t.csv", *QUICK, "--id-column", "shop")
    text = cli("predict", "ckpt.pt", "t.csv", "--plot", "p.svg", "--horizon", 24).stdout
    assert text.splitlines()[0] == "shop,date,'=SUM(A1),$x^$ and $,-5"
    assert {line.split(",")[0] for line in text.splitlines()[1:]} == {"'+a", "'@b"}
    assert cli("predict", "ckpt.pt", "-", stdin=text).stdout.count("'+a") == 6  # and reads back
    assert "@b" in cli("evaluate", "ckpt.pt", "t.csv", "--plot", "e.svg", "--by", "entity").stdout
    cli("inspect", "ckpt.pt", "--data", "t.csv", "--plot", "i.svg")
    for picture in ("p.svg", "e.svg", "i.svg"):
        assert "$x^$ and $" in Path(picture).read_text()


def test_a_recorded_target_is_what_gets_reported(cli, trained):
    cli("train", trained.csv, *QUICK, "--columns", "c,a", "--target", "A")
    assert cli("predict", "ckpt.pt", trained.csv).stdout.startswith("date,a\n")
    assert cli("predict", "ckpt.pt", trained.csv, "--target", "c,a").stdout.startswith("date,c,a\n")


def test_inspect_reads_every_kind_and_shows_the_models_own_decisions(cli, trained, tmp_path):
    engine = write_stand_in_engine(trained.onnx, tmp_path / "m.engine")
    assert "gpu: Another GPU" in cli("inspect", engine).stdout
    assert "epochs_run: 6" in cli("inspect", trained.pt).stdout
    trained.frame[:60].to_csv("t.csv", index=False)
    report = json.loads(cli("inspect", trained.onnx, "--data", "t.csv", "--json", "--plot").stdout)
    assert Path("inspect.png").read_bytes().startswith(b"\x89PNG")

    model = trained.checkpoint.module()
    windows = np.stack([trained.history[at : at + 24] for at in range(37)])
    output = model(scaled_input(model, trained.checkpoint.scaler, windows))
    found = report["decisions"]
    np.testing.assert_allclose(found["expert_share"], output.routing.chosen.double().mean(0))
    np.testing.assert_allclose(found["attention"], (output.keep_probability > 0.5).double().mean(0))


def test_inspect_says_why_each_setting_has_its_value(cli, seasonal):
    for model in (seasonal.pt, seasonal.onnx):
        reasons = json.loads(cli("inspect", model, "--json").stdout)["reasons"]
        assert reasons["horizon"] == "given"
        lines = [line.split(maxsplit=2) for line in cli("inspect", model).stdout.splitlines()]
        assert ["lookback", "96", "given"] in lines
        assert not any("head_config" in line for line in lines)
        assert ["season", str(seasonal.checkpoint.config.season), reasons["season"]] in lines


@pytest.fixture
def scripted_times(monkeypatch):
    """The models of each benchmark take 8, 4, 1, 2 and more milliseconds, in their order."""

    def measure(timers, *_):
        for timer in timers.values():
            timer()  # each must run
        return {key: [ms / 1000] for key, ms in zip(timers, (8, 4, 1, 2, 3, 5, 6), strict=False)}

    monkeypatch.setattr(latency, "measure", measure)


def test_bench_compares_what_runs_and_lists_what_does_not(cli, trained, scripted_times):
    cli("onnx", trained.pt, "-o", "i.onnx", "--precision", "int8")
    flags = ("--batch", 2, "--seconds", 0.02, "--device", "cpu", "--device", "cuda:99")
    text = cli(
        "bench", trained.pt, trained.onnx, "i.onnx", *flags, "-o", "b.json", "--plot", "b.png"
    )
    assert text.stdout.count("not available") == 3
    report = json.loads(Path("b.json").read_text())
    reference, _, fp32, int8 = report["rows"]
    assert (reference["backend"], reference["speedup"], reference["max_error"]) == (
        "pytorch-literal",
        1,
        0,
    )
    assert fp32["max_error"] < 1e-4 < int8["max_error"]
    assert [(row["p50_ms"], row["speedup"]) for row in report["rows"]] == [
        (8, 1),
        (4, 2),
        (1, 8),
        (2, 4),
    ]
    assert fp32["windows_per_second"] == 2000
    assert "onnxruntime" in report["machine"]["versions"]
    assert Path("b.png").exists()


@pytest.mark.parametrize("writer", ["onnx", "calibrate", "forecast", "save", "checkpoint"])
def test_no_writer_destroys_a_model_of_other_channels(cli, trained, writer):
    earlier = FIXTURES / "format-4" / ("model.pt" if writer == "checkpoint" else "fp32.onnx")
    path = Path(shutil.copy(earlier, f"m{earlier.suffix}"))
    write = {
        "onnx": lambda: cli("onnx", trained.pt, "-o", path),
        "calibrate": lambda: cli("calibrate", trained.onnx, trained.csv, "-o", path),
        "forecast": lambda: cli("forecast", trained.csv, "--horizon", 2, "--save", path),
        "save": lambda: trained.forecaster.save(path),
        "checkpoint": lambda: trained.checkpoint.save(path),
    }
    write[writer]()
    assert Forecaster.load(path).channels == ("a", "b", "c")
    assert path.with_stem("m.previous").read_bytes() == earlier.read_bytes()


def test_c_source_of_other_channels_is_kept_with_its_header(cli, trained, monkeypatch):
    monkeypatch.setattr(library, "find_compiler", no_compiler)
    cli("native", FIXTURES / "format-4/model.pt", "--source", ".")
    earlier = {suffix: Path(f"duet{suffix}").read_bytes() for suffix in (".c", ".h")}
    cli("native", trained.pt, "--source", ".")
    for suffix, content in earlier.items():
        assert Path(f"duet.previous{suffix}").read_bytes() == content


def no_compiler(_):
    raise BackendError("there is no C compiler here")


def test_mistakes_get_one_message_and_lose_nothing(cli, trained):
    before = trained.csv.read_bytes()
    cli("predict", trained.onnx, trained.csv, "-o", trained.csv, fails="also an input")
    cli("predict", trained.csv, trained.onnx, fails="not a checkpoint, ONNX file or engine")
    cli("predict", trained.onnx, "absent.csv", fails="cannot read absent.csv")
    cli("predict", trained.onnx, trained.csv, "-o", "f.xlsx", fails="--format")
    cli("predict", trained.onnx, trained.csv, "--plot", "f.txt", fails="must end in")
    cli("train", trained.csv, "--lookback", 4, fails="pass --horizon")
    cli("train", trained.csv, *QUICK, "--rows", 9999, fails="only 1,500")
    cli("onnx", trained.onnx, "-o", "x.onnx", fails="is an ONNX file, and this needs a checkpoint")
    cli("onnx", trained.pt, "-o", "x.onnx", "--threshold", 1, fails="strictly between")
    cli("verify", trained.onnx, "--data", trained.csv, fails="needs --against")
    cli("evaluate", trained.onnx, trained.csv, "--by", "entity", fails="needs a panel")
    assert trained.csv.read_bytes() == before
    assert list(Path().iterdir()) == []


def test_help_imports_nothing_heavy():
    code = "import sys, duet_export.cli; print({'numpy', 'pandas', 'torch'} & set(sys.modules))"
    assert python(code) == "set()\n"


@pytest.mark.parametrize(
    ("arguments", "needed"),
    [
        ("inspect fp32.onnx", set()),
        ("verify fp32.onnx", {"onnxruntime"}),
        ("predict fp32.onnx table.csv", {"onnxruntime", "pandas"}),
        ("forecast table.csv --horizon 3", {"onnxruntime", "pandas", "onnx"}),
    ],
)
def test_a_command_imports_only_what_it_needs(arguments, needed):
    code = """if True:
        import sys
        from duet_export.cli import command
        command(sys.argv[1:], standalone_mode=False)
        print(*sys.modules)
    """
    printed = python(code, *arguments.split(), cwd=FIXTURES / "format-4", env=with_checkout())
    heavy = {"torch", "onnx", "onnxruntime", "pandas", "polars", "scipy", "matplotlib", "tqdm"}
    assert heavy & set(printed.splitlines()[-1].split()) == needed


def with_checkout():
    return os.environ | {"PYTHONPATH": str(ROOT)}


@pytest.mark.parametrize(
    ("name", "next_time"),
    [
        ("us_gasoline", "2021-05-07"),
        ("temps", "1991-01-01"),
        ("monthly-milk-incomplete", "1976-01-01"),
        ("ILINet", "2022-10-16"),
        ("gasrate_co2", 1),
        ("australian_tourism", 1),
        ("AirPassengers", "1961-01-01"),
        ("ice_cream_heater", "2020-07-01"),
    ],
)
def test_a_file_as_found_forecasts_once_the_advice_is_followed(cli, name, next_time):
    path = str(shared("data", "as-found", f"{name}.csv"))
    Path("c.json").write_text(json.dumps({"epochs": 1}))
    flags = ["--horizon", "24", "--config", "c.json"]
    for _ in range(3):
        result = CliRunner().invoke(command, ["train", path, *flags], catch_exceptions=False)
        if result.exit_code:
            advice = re.search("--fill", result.stderr)
            flags += shlex.split(advice[0])
    assert result.exit_code == 0, result.stderr
    text = cli("predict", "ckpt.pt", path, *{"--fill"} & set(flags)).stdout
    forecast = pd.read_csv(io.StringIO(text))
    assert np.isfinite(forecast.iloc[:, 1:]).all(axis=None)
    assert forecast.iloc[0, 0] == next_time


@pytest.mark.slow
def test_bench_all_builds_the_cpus_forms_and_names_the_fastest(cli, trained, scripted_times):
    report = json.loads(cli("bench", trained.pt, "--all", "--seconds", 0, "--json").stdout)
    names = ["eager", "checkpoint", "ONNX fp32", "ONNX int8"]
    names += ["native fp32", "native fp16", "native int8"]
    assert [row["model"] for row in report["rows"]] == names * 2
    command = f"duet-export onnx {trained.pt} --precision fp32"
    winner = {"model": "ONNX fp32", "device": "cpu", "p50_ms": 1, "command": command}
    assert report["fastest"] == [winner | {"batch": batch} for batch in (1, 64)]
    assert list(Path().iterdir()) == []
    cli("bench", trained.onnx, "--all", fails="one checkpoint")
    cli("bench", trained.pt, "--all", "--device", "cuda:99", fails="cannot use cuda:99")


def test_bench_lists_a_form_that_pytorch_fails_to_run(cli, trained, scripted_times, monkeypatch):
    def fails(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(DuetModule, "outputs", fails)
    report = json.loads(cli("bench", trained.pt, trained.onnx, "--json").stdout)
    assert [one["reason"] for one in report["unavailable"]] == ["CUDA out of memory"]
    assert {row["backend"] for row in report["rows"]} == {"onnxruntime"}
