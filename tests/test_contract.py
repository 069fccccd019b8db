"""The manual is the contract: each column, key, keyword, flag and default that it shows exists."""

import inspect
import io
import json
import re

import pandas as pd
import pytest
import torch

import duet_core
import duet_export
from duet_core import TableOptions
from duet_core.config import RECIPES, as_settings, read_settings, resolve
from duet_core.scoring.backtest import BacktestOptions
from duet_core.training.dataset import DataOptions
from duet_core.training.run import RunOptions
from duet_core.tuning.run import search
from duet_export import compare, evaluate
from duet_export.backends.onnx_cpu import cpu_session
from duet_export.cli import command
from duet_export.runtime.frames import forecast_table
from duet_export.workflows.pipeline import GraphOptions
from tests.support import ROOT

PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def rows(page, *heading):
    """The cells of the table on a page whose heading starts with these cells."""
    lines = re.search(
        rf"^\| {re.escape(' | '.join(heading))} \|.*\n((?:\|.*\n)+)", PAGES[page], re.M
    )
    found = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[1].splitlines()[1:]]
    assert len(found) > 2
    return found


def names(text):
    return re.findall(r"`([a-zA-Z_][\w.]*)[`(]", text)


def first_column(page, *heading):
    return {name for row in rows(page, *heading) for name in names(row[0])}


_PASSED_ON = {
    "train": [RunOptions, TableOptions],
    "tune": [RunOptions, TableOptions, search],
    "compress": [DataOptions],
    "export_onnx": [GraphOptions],
    "build_library": [GraphOptions],
    "evaluate": [BacktestOptions],
    "compare": [BacktestOptions],
    "predict_df": [forecast_table, TableOptions],
    "build_engine": [GraphOptions],
}


def keywords(function):
    """A function's arguments, with those of any declaration that it passes its keywords on to."""
    takers = function, *_PASSED_ON.get(function.__name__, [])
    return {name for one in takers for name in inspect.signature(one).parameters}


def stored_metadata(path):
    entries = cpu_session(path.read_bytes()).get_modelmeta().custom_metadata_map
    return json.loads(entries["duet_export"])


def test_every_flag_belongs_to_a_command():
    options = [one for own in command.commands.values() for one in own.params]
    flags = {flag for one in options for flag in (*one.opts, *one.secondary_opts)} | {"--help"}
    pages = (text for name, text in PAGES.items() if name not in ("speed.md", "accuracy.md"))
    shown = {flag for text in pages for flag in re.findall(r"`(--[a-z-]*[a-z])[ `]", text)}
    assert len(shown) > 60
    assert shown - flags == set()


def test_every_command_is_listed():
    listed = {row[0].strip("`").split()[0] for row in rows("commands.md", "command", "does")}
    assert listed == set(command.commands)


def test_every_setting_has_its_flag_its_other_name_and_its_defaults():
    sizes = {"channels": 2, "lookback": 8, "horizon": 4}
    linear = sizes | {"head": "linear"}  # the other head needs what a table decides
    recipes = [
        as_settings(*resolve(linear, name)) | RECIPES[name] for name in ("default", "authors")
    ]
    flags = {one.name for one in command.commands["train"].params}
    for ours, theirs, *defaults, _ in rows("commands.md", "setting", "the authors' name"):
        assert set(names(ours)) <= flags
        assert set(read_settings(dict.fromkeys(names(theirs), 1))) <= set(names(ours))
        for cell, recipe in zip(defaults, recipes, strict=True):
            values = [one.strip("` ") for one in cell.split(",")]
            if len(values) == len(names(ours)) and " " not in values[0] and all(values):
                actual = [recipe[name] for name in names(ours)]
                spelled = [f"{one:g}" if type(one) is float else str(one).lower() for one in actual]
                assert [one.replace("()", "none") for one in spelled] == values, ours


def test_every_function_takes_its_keywords():
    for call, listed in rows("python.md", "function", "keywords"):
        package, _, name = names(call)[0].rpartition(".")
        function = getattr(duet_core if package else duet_export, name)
        first_sentence = re.sub(r"\(.*?\)", "", listed).split(". ")[0]
        shown = set(names(first_sentence)) - set(command.commands)
        shown |= set(re.findall(r"(\w+)(?:=[^,)]*)?[,)]", call))
        assert shown <= keywords(function), name


def test_the_forecaster_has_its_members_and_the_package_its_exceptions(trained):
    for member, _ in rows("python.md", "member"):
        found = [getattr(trained.forecaster, name) for name in names(member)]
        if "(" in member:
            assert set(re.findall(r"(\w+)(?:=None)?[,)]", member)) <= keywords(found[0]), member
    for kinds, _ in rows("python.md", "exception", "raised when"):
        own, *builtin = names(kinds)
        bases = {base.__name__ for base in getattr(duet_export, own).__mro__}
        assert {"DuetError", *builtin} <= bases


def test_a_file_has_its_tensors_and_its_keys(shops, park):
    sessions = [cpu_session(one.onnx.read_bytes()) for one in (shops, park)]
    tensors = {one.name for own in sessions for one in (*own.get_inputs(), *own.get_outputs())}
    shown = [names(row[0].split(",")[0]) for row in rows("formats.md", "tensor", "shape")]
    assert tensors == {name for row in shown for name in row}
    metadata = stored_metadata(park.onnx)
    assert first_column("formats.md", "key", "holds") == set(metadata)
    assert first_column("formats.md", "key of `table`") <= set(metadata["table"])
    inner = {row[0].strip("`"): names(row[1]) for row in rows("formats.md", "key", "holds")}
    for key in ("model", "scaler", "intervals", "self_test", "checksum"):
        assert set(inner[key]) <= set(metadata[key]), key
    assert set(inner["calibration"]) == set(stored_metadata(shops.onnx)["calibration"])


def test_a_checkpoint_has_its_keys(park):
    section = PAGES["formats.md"].partition("## Checkpoint")[2]
    shown = {name for cell in re.findall(r"^\| (`.*?) \|", section, re.M) for name in names(cell)}
    assert shown - set(torch.load(park.pt)) == {"validation_observed"}  # nothing was filled in


def test_a_forecast_has_its_columns(cli, shops):
    printed = cli("predict", shops.onnx, shops.csv, "--level", 80).stdout
    columns = list(pd.read_csv(io.StringIO(printed)).columns)
    assert columns[:5] == ["shop", "day", "sales", "sales-lo-80", "sales-hi-80"]
    cli("evaluate", shops.onnx, shops.csv, "--every", 50, "--forecasts", "all.csv")
    backtest = list(pd.read_csv("all.csv").columns)
    assert backtest[:6] == ["shop", "cutoff", "day", "step", "sales", "sales-actual"]
    shown = {"sales" + one for one in re.findall(r"`NAME(-[\w-]+)`", PAGES["commands.md"])}
    assert len(shown) == 5
    assert shown <= set(backtest)
    assert shown - set(columns) == {"sales-actual"}


def test_a_backtest_has_its_keys(shops):
    report = evaluate(shops.onnx, shops.csv, every=20, by="month", level=[80], min_coverage=50)
    assert first_column("commands.md", "score") <= set(report)
    assert {"coverage", "below", "above", "width", "score"} <= set(report["intervals"]["80"])
    assert set(report["quantiles"]["0.9"]) == {"pinball", "under"}
    assert set(report["beaten_by"]) == {"mse", "mae"}
    assert {"last_value", "seasonal_naive", "moving_mean"} <= set(report["baselines"])
    assert report["passed"] is True
    paired = compare(shops.onnx, shops.pt, shops.csv, every=20, max_increase=1)
    assert (paired["passed"], paired["change"]) == (True, pytest.approx(0, abs=1e-3))
