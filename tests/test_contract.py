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
from duet_core import train
from duet_core.config import SETTINGS, as_settings, read_settings
from duet_export import compare, evaluate
from duet_export.backends.onnx_session import cpu_session
from duet_export.cli import command
from tests.support import ROOT, make_frame

PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def rows(page, *heading):
    """Return the cells of every table on a page whose heading starts with these cells."""
    pattern = rf"^\| {re.escape(' | '.join(heading))} \|.*\n.*\n((?:\|.*\n)+)"
    lines = "".join(re.findall(pattern, PAGES[page], re.MULTILINE)).splitlines()
    assert len(lines) > 2
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def names(text):
    return re.findall(r"`([a-zA-Z_][\w.]*)[`(]", text)


def first_column(page, *heading):
    return {name for row in rows(page, *heading) for name in names(row[0])}


def keywords(function):
    return set(inspect.signature(function).parameters)


def stored_metadata(path):
    entries = cpu_session(path.read_bytes()).get_modelmeta().custom_metadata_map
    return json.loads(entries["duet_export"])


def test_every_flag_belongs_to_a_command_or_a_benchmark():
    options = [option for each in command.commands.values() for option in each.params]
    flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    flags.add("--help")
    # A page may also name a flag of one of the benchmarks.
    for benchmark in ROOT.glob("benchmarks/*.py"):
        flags.update(re.findall(r'["/](--[a-z-]+)', benchmark.read_text()))
    pages = (text for name, text in PAGES.items() if name not in ("speed.md", "accuracy.md"))
    shown = {flag for text in pages for flag in re.findall(r"`(--[a-z-]*[a-z])[ `]", text)}
    assert len(shown) > 60
    assert shown - flags == set()


def test_every_command_is_listed():
    listed = {row[0].strip("`").split()[0] for row in rows("commands.md", "command", "does")}
    assert listed == set(command.commands)


SETTING_HEADING = ("setting", "the authors' name", "seasonal head", "linear head", "authors")


def test_every_setting_has_a_row_with_its_other_name_and_a_sentence():
    listed = {names(row[0])[0]: row for row in rows("commands.md", *SETTING_HEADING)}
    assert listed.keys() == SETTINGS.keys()
    for name, (_, theirs, *defaults, meaning) in listed.items():
        assert names(theirs) == ([SETTINGS[name][1].authors] if SETTINGS[name][1].authors else [])
        assert set(read_settings(dict.fromkeys(names(theirs), 1))) <= {name}
        assert all(defaults), name
        assert meaning.endswith("."), name


def spelled(value):
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "runs"),
    [
        ("seasonal head", [("a", {}), ("abc", {"body": True})]),
        ("linear head", [("a", {"head": "linear"}), ("abc", {"head": "linear"})]),
        ("authors", [("abc", {"recipe": "authors"})]),
    ],
)
def test_the_defaults_are_those_of_real_checkpoints(column, runs):
    """The values that a cell sets as code are exactly those that these short tables get."""
    frames = {channels: make_frame(260, names=channels) for channels, _ in runs}
    checkpoints = [train(frames[channels], horizon=2, **given) for channels, given in runs]
    settings = [as_settings(each.config, each.training) for each in checkpoints]
    checked = 0
    for row in rows("commands.md", *SETTING_HEADING):
        (name,) = names(row[0])
        if shown := set(re.findall(r"`(.*?)`", row[SETTING_HEADING.index(column)])):
            assert {spelled(each[name]) for each in settings} == shown, name
            checked += 1
    assert checked >= 30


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
        ours, *builtin = names(kinds)
        bases = {base.__name__ for base in getattr(duet_export, ours).__mro__}
        assert {"DuetError", *builtin} <= bases


def test_a_file_has_its_tensors_and_its_keys(shops, park):
    sessions = [cpu_session(model.onnx.read_bytes()) for model in (shops, park)]
    tensors = {
        tensor.name
        for session in sessions
        for tensor in (*session.get_inputs(), *session.get_outputs())
    }
    shown = [names(row[0].split(",")[0]) for row in rows("formats.md", "tensor", "shape")]
    assert tensors == {name for row in shown for name in row}
    metadata = stored_metadata(park.onnx)
    exported = rows("formats.md", "key", "holds")
    assert {name for row in exported for name in names(row[0])} == set(metadata)
    assert first_column("formats.md", "key of `table`") <= set(metadata["table"])
    inner = {row[0].strip("`"): names(row[1]) for row in exported}
    for key in ("model", "scaler", "intervals", "self_test", "checksum"):
        assert set(inner[key]) <= set(metadata[key]), key
    assert set(inner["calibration"]) == set(stored_metadata(shops.onnx)["calibration"])


def test_a_checkpoint_has_its_keys(park):
    shown = first_column("formats.md", "key of a checkpoint")
    stored = set(torch.load(park.pt))
    assert stored <= shown
    # The table is no panel, and nothing in it was filled.
    assert shown - stored <= {"validation_observed", "validation_entity"}


def test_a_forecast_has_its_columns(cli, shops):
    printed = cli("predict", shops.onnx, shops.csv, "--level", 80).stdout
    columns = list(pd.read_csv(io.StringIO(printed)).columns)
    assert columns[:5] == ["shop", "day", "sales", "sales-lo-80", "sales-hi-80"]
    cli("evaluate", shops.onnx, shops.csv, "--every", 50, "--forecasts", "all.csv")
    backtest = list(pd.read_csv("all.csv").columns)
    assert backtest[:6] == ["shop", "cutoff", "day", "step", "sales", "sales-actual"]
    shown = {"sales" + ending for ending in re.findall(r"`NAME(-[\w-]+)`", PAGES["commands.md"])}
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
