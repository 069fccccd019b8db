"""The manual's examples run and print what it shows, and its links and flags exist."""

import re
import shlex

import pytest

from duet_export.cli import command
from tests import transcripts
from tests.support import ROOT
from tests.transcripts import PAGES, TUTORIAL


def blocks(language, pages=PAGES):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [block for page in pages for block in pattern.findall(page.read_text())]


@pytest.fixture(scope="module")
def first_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    transcripts.write_first_files(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks("(?:console|python)", [page])],
    ids=lambda page: page.name,
)
def test_the_examples_of_a_page_run_in_order_and_print_what_it_shows(
    page, first_files, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    transcripts.prepare(page, first_files)
    for line, shown in transcripts.transcript(page):
        printed = transcripts.run(line)
        if shown:
            advice = f"{line}\nIf the new output is right, run: python -m tests.transcripts"
            assert transcripts.differences(shown, printed) == [], advice
    for block in blocks("python", [page]):
        exec(block, {})


def test_the_tutorial_shows_the_output_of_every_command_and_states_the_tolerance():
    shown = dict(transcripts.transcript(TUTORIAL))
    assert len(shown) >= 8
    assert all(shown.values())
    stated = f"{transcripts.RELATIVE_TOLERANCE:.0%} or {transcripts.ABSOLUTE_TOLERANCE:g}"
    assert stated in TUTORIAL.read_text()


@pytest.mark.parametrize(
    ("printed", "agrees"),
    [
        ("2025-03-01  model  412.5  in 3.2 s", True),
        ("2025-03-01 model 410 in 11.0 s", True),
        ("2025-03-01  model  390.1  in 3.2 s", False),
        ("2025-03-02  model  412.5  in 3.2 s", False),
        ("2025-03-01  naive  412.5  in 3.2 s", False),
        ("2025-03-01  model  412.5  in 3.2 s\na new note", False),
    ],
)
def test_shown_output_allows_rounding_and_timings_and_nothing_else(printed, agrees):
    shown = "2025-03-01  model  412.5  in 3.2 s"
    assert (transcripts.differences(shown, printed) == []) == agrees


def parse(words):
    name, *arguments = words
    command.commands[name].make_context(name, arguments)


def test_examples_that_need_a_gpu_or_your_files_at_least_parse():
    lines = [line for block in blocks("sh") for line in block.replace("\\\n", " ").splitlines()]
    typed = [line for line in lines if line.startswith("duet-export ")]
    assert len(typed) >= 4
    for line in typed:
        parse(shlex.split(line, comments=True)[1:])


def test_the_container_recipe_names_real_files_extras_and_flags():
    recipe = (ROOT / "examples/container/Dockerfile").read_text()
    for sources in re.findall(r"^COPY (.*) \S+$", recipe, re.MULTILINE):
        assert all((ROOT / name).exists() for name in sources.split())
    for extra in re.search(r"ARG EXTRAS=(.*)", recipe)[1].split(","):
        assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()
    parse(re.findall(r'"(.*?)"', re.search(r"^CMD (.*)", recipe, re.MULTILINE)[1]))


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w-]", "", title.replace(" ", "-")) for title in titles]


def test_links_lead_somewhere():
    pattern = re.compile(r"\]\(([^)#:]*)(?:#([^)]*))?\)")
    links = [(page, *found) for page in PAGES for found in pattern.findall(page.read_text())]
    assert len(links) > 20
    broken = []
    for page, path, anchor in links:
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
