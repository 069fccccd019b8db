"""The manual's examples run, and its links and flags exist."""

import re
import shlex

from duet_export.cli import command
from tests.support import ROOT

PAGES = [ROOT / "docs/commands.md", ROOT / "README.md"]
PAGES += sorted(set((ROOT / "docs").glob("*.md")) - set(PAGES))


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [block for page in PAGES for block in pattern.findall(page.read_text())]


def test_the_examples_run_in_order(cli):
    lines = [line for block in blocks("console") for line in block.splitlines() if line[0] == "$"]
    assert len(lines) > 15
    for line in lines:
        cli(*shlex.split(line)[2:])
    assert len(blocks("python")) >= 5
    for block in blocks("python"):
        exec(block, {})


def test_examples_that_need_a_gpu_or_your_files_at_least_parse():
    lines = [line for block in blocks("sh") for line in block.splitlines()]
    typed = [line for line in lines if line.startswith("duet-export ")]
    calls = [shlex.split(line, comments=True)[1:] for line in typed]
    assert len(calls) >= 4
    for name, *arguments in calls:
        command.commands[name].make_context(name, arguments)


def test_links_lead_somewhere():
    links = [
        (page, to) for page in PAGES for to in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    ]
    assert len(links) > 20
    assert [to for page, to in links if not (page.parent / to).exists()] == []
