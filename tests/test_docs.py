"""The manual's examples run, and its links and flags exist."""

import re
import shlex
import shutil
from contextlib import chdir
from itertools import pairwise
from pathlib import Path

import pytest
from click.testing import CliRunner

from duet_export.cli import command
from tests.support import ROOT

PAGES = [ROOT / "docs/commands.md", ROOT / "README.md"]
PAGES += sorted(set((ROOT / "docs").glob("*.md")) - set(PAGES))


def blocks(language, pages=PAGES):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [block for page in pages for block in pattern.findall(page.read_text())]


def run_commands(page, cli):
    """Each must succeed, say something, and leave every file that it names as an output."""
    for line in "".join(blocks("console", [page])).splitlines():
        if line.startswith("$"):
            words = shlex.split(line)[2:]
            assert cli(*words).output, line
            for flag, path in pairwise(words):
                if flag in ("-o", "--plot", "--forecasts") and not path.startswith("-"):
                    assert Path(path).stat().st_size, line


@pytest.fixture(scope="module")
def first_files(tmp_path_factory):
    """The table and the model of the first page, which the other pages take for granted."""
    folder = tmp_path_factory.mktemp("manual")
    first = [line for block in blocks("console") for line in block.splitlines() if line[0] == "$"]
    with chdir(folder):
        for name in ("sample", "train", "onnx"):
            words = next(shlex.split(line)[2:] for line in first if line.split()[2] == name)
            assert CliRunner().invoke(command, words).exit_code == 0
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks("(?:console|python)", [page])],
    ids=lambda page: page.name,
)
def test_the_examples_of_a_page_run_in_order(page, cli, first_files):
    shutil.copytree(first_files, ".", dirs_exist_ok=True)
    run_commands(page, cli)
    for block in blocks("python", [page]):
        exec(block, {})


def test_examples_that_need_a_gpu_or_your_files_at_least_parse():
    lines = [line for block in blocks("sh") for line in block.splitlines()]
    typed = [line for line in lines if line.startswith("duet-export ")]
    calls = [shlex.split(line, comments=True)[1:] for line in typed]
    assert len(calls) >= 4
    for name, *arguments in calls:
        command.commands[name].make_context(name, arguments)


def test_links_lead_somewhere():
    pattern = re.compile(r"\]\(([^)#:]*)(?:#([^)]*))?\)")
    links = [(page, *found) for page in PAGES for found in pattern.findall(page.read_text())]
    assert len(links) > 20
    for page, to, anchor in links:
        target = page.parent / to if to else page
        assert target.exists(), (page.name, to)
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", one.replace(" ", "-")) for one in titles], (
                anchor
            )
