"""The source stays within its budget. A feature may raise the lines to 23,500, and no further."""

from collections import Counter

from tests.support import ROOT

MOST_LINES, MOST_MODULES, MOST_IN_A_FOLDER = 23_500, 170, 18
FILES = [
    path
    for package in ("duet_core", "duet_export")
    for path in (ROOT / package).rglob("*")
    if path.suffix in (".py", ".c", ".h")
]


def test_the_lines_are_within_the_budget():
    assert sum(path.read_bytes().count(b"\n") for path in FILES) <= MOST_LINES


def test_the_modules_are_few_and_no_folder_is_crowded():
    assert sum(path.suffix == ".py" for path in FILES) <= MOST_MODULES
    assert max(Counter(path.parent for path in FILES).values()) <= MOST_IN_A_FOLDER


def test_the_manual_is_short():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    assert len(pages) <= 11
    assert sum(len(page.read_text().split()) for page in pages) <= 14_000
