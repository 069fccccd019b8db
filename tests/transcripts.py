"""Running the manual's `console` blocks, and comparing or refreshing the output that they show.

`python -m tests.transcripts` rewrites the shown output of every page from a real run. A command
that shows no output stays so. To make it show some, put any line under it.
"""

import math
import re
import shlex
import shutil
import tempfile
from contextlib import chdir
from itertools import pairwise, zip_longest
from pathlib import Path

from click.testing import CliRunner

from duet_export.cli import command

ROOT = Path(__file__).parent.parent
COMMANDS_PAGE = ROOT / "docs/commands.md"
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# Another processor rounds differently, and training carries that into the last digits. A number
# with a decimal point may differ by the larger of these. The tutorial states them.
RELATIVE_TOLERANCE = 0.02
ABSOLUTE_TOLERANCE = 0.01

_CONSOLE_BLOCK = re.compile(r"^```console\n(.*?)^```", re.MULTILINE | re.DOTALL)
_COMMAND_AND_OUTPUT = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
_NUMBER = re.compile(r"((?<![\w.])-?\d+(?:\.\d+)?(?:e[-+]\d+)?)")
# Timings belong to the machine, and so does the rounding that a gate reports once it has passed.
_OF_THE_MACHINE = re.compile(
    r"[\d.]+ (?:ms|s|seconds|minutes)\b|largest error \S+|\d+% of the tolerance"
)
_FLAGS_OF_OUTPUTS = ("-o", "--plot", "--forecasts", "--save")


def transcript(page):
    """Return each command of a page's `console` blocks, with the output that is shown for it."""
    blocks = _CONSOLE_BLOCK.findall(page.read_text())
    return [pair for block in blocks for pair in _COMMAND_AND_OUTPUT.findall(block)]


def run(line):
    """Run a command in the current folder, and return all that it prints.

    It must succeed, say something, and leave every file that it names as an output.
    """
    program, *words = shlex.split(line)
    if program == "head":
        _, count, path = words
        return "".join(Path(path).read_text().splitlines(keepends=True)[: int(count)])
    assert program == "duet-export", line
    result = CliRunner().invoke(command, words, catch_exceptions=False)
    assert result.exit_code == 0, f"{line}\n{result.output}"
    assert result.output, line
    for flag, path in pairwise(words):
        if flag in _FLAGS_OF_OUTPUTS and not path.startswith("-"):
            assert Path(path).stat().st_size, line
    return result.output


def write_first_files(folder):
    """Make the table and the model of the page on commands, which other pages take for granted."""
    lines = [line for line, _ in transcript(COMMANDS_PAGE)]
    with chdir(folder):
        for name in ("sample", "train", "onnx"):
            run(next(line for line in lines if line.split()[1] == name))


def prepare(page, first_files):
    """Fill the current folder with what a page takes for granted."""
    if page not in (TUTORIAL, COMMANDS_PAGE):
        shutil.copytree(first_files, ".", dirs_exist_ok=True)


def differences(shown, printed):
    """Return the pairs of lines that disagree."""
    pairs = zip_longest(shown.splitlines(), printed.splitlines(), fillvalue="(no line)")
    return [pair for pair in pairs if not _lines_agree(*pair)]


def _lines_agree(shown, printed):
    shown_parts = _texts_and_numbers(shown)
    printed_parts = _texts_and_numbers(printed)
    if shown_parts[::2] != printed_parts[::2]:
        return False
    return all(map(_numbers_agree, shown_parts[1::2], printed_parts[1::2]))


def _texts_and_numbers(line):
    """Split a line into texts and numbers in turn. A table's widths follow its numbers' digits."""
    line = _OF_THE_MACHINE.sub("(varies)", line)
    line = re.sub(r"-{3,}", "---", " ".join(line.split()))
    return _NUMBER.split(line)


def _numbers_agree(shown, printed):
    are_whole = shown.lstrip("-").isdigit() and printed.lstrip("-").isdigit()
    if are_whole:  # These are counts, dates and times.
        return shown == printed
    return math.isclose(
        float(shown), float(printed), rel_tol=RELATIVE_TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE
    )


def refresh(page):
    """Run a page's commands in the current folder, and rewrite the output that it shows."""

    def with_real_output(found):
        line, shown = found.groups()
        printed = "".join(f"{row.rstrip()}\n" for row in run(line).splitlines())
        return f"$ {line}\n{printed if shown else ''}"

    def refreshed_block(block):
        return f"```console\n{_COMMAND_AND_OUTPUT.sub(with_real_output, block[1])}```"

    page.write_text(_CONSOLE_BLOCK.sub(refreshed_block, page.read_text()))


def main():
    with tempfile.TemporaryDirectory() as first_files:
        pages = [page for page in PAGES if any(shown for _, shown in transcript(page))]
        if set(pages) - {TUTORIAL, COMMANDS_PAGE}:
            write_first_files(first_files)
        for page in pages:
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                prepare(page, first_files)
                refresh(page)
            print(f"refreshed {page.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
