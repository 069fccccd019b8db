"""A message names a flag in a command, and a keyword in Python."""

import ast
import inspect
import re

import pytest

import duet_core
import duet_export
from duet_core.messages import NAMES_FLAGS, listing, option
from duet_export import DataError
from duet_export.cli import command
from tests.support import ROOT

PARAMETERS = [parameter for each in command.commands.values() for parameter in each.params]
FLAGS = {flag for parameter in PARAMETERS for flag in (*parameter.opts, *parameter.secondary_opts)}
SOURCES = [
    path
    for package in ("duet_core", "duet_export")
    for path in sorted((ROOT / package).rglob("*.py"))
    if "cli" not in path.relative_to(ROOT).parts
]


@pytest.fixture
def in_a_command():
    wording = NAMES_FLAGS.set(True)
    yield
    NAMES_FLAGS.reset(wording)


SPELLINGS = [
    (("horizon",), "--horizon", "horizon="),
    (("fill", True), "--fill", "fill=True"),
    (("non_negative", False), "--no-non-negative", "non_negative=False"),
    (("header_row", 1), "--header-row 1", "header_row=1"),
    (("minutes", 0), "--minutes 0", "minutes=0"),
    (("missing", "n. d."), "--missing 'n. d.'", "missing='n. d.'"),
    (("known", ["a", "b"]), "--known a,b", "known=['a', 'b']"),
    (("from_time",), "--from", "from_time="),
]


@pytest.mark.parametrize(("arguments", "flag", "keyword"), SPELLINGS)
def test_an_option_is_spelled_for_its_reader(arguments, flag, keyword, request):
    assert option(*arguments) == keyword
    request.getfixturevalue("in_a_command")
    assert option(*arguments) == flag


def test_a_name_with_a_comma_can_be_pasted_into_a_command(in_a_command):
    assert option("known", ["a", "b, c"]) == "--known 'a,\"b, c\"'"


def test_an_error_keeps_its_words():
    assert str(DataError("column --fill is empty")) == "column --fill is empty"


def test_a_long_list_is_cut_short():
    assert listing("abcd", most=2) == "'a', 'b' and 2 more"


def texts_in(path):
    """Yield the line and the text of each string in a file, but for docstrings and flags' help."""
    skipped = set()
    for node in ast.walk(ast.parse(path.read_text())):
        is_help = isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Flag"
        if is_help:
            skipped.update(ast.walk(node))
        elif isinstance(node, ast.Expr):
            skipped.add(node.value)
        elif node in skipped:
            continue
        elif isinstance(node, ast.JoinedStr):
            parts = [part for part in node.values if isinstance(part, ast.Constant)]
            skipped.update(parts)
            yield node.lineno, "X".join(part.value for part in parts)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.lineno, node.value


def test_no_message_outside_the_command_line_spells_a_flag():
    # A whole command is the same for every reader. It runs to the end of its sentence.
    whole_command = re.compile(rf"duet-export ({'|'.join(command.commands)})\b.*?(\. |;|$)")
    # These put a whole command together word by word: one of ours, and nvidia-smi's.
    builders_of_commands = ("bench_forms.py", "machine.py")
    found = [
        f"{path.relative_to(ROOT)}:{line} {flag}"
        for path in SOURCES
        if path.name not in builders_of_commands
        for line, text in texts_in(path)
        for flag in re.findall(r"--[a-z][a-z-]*", whole_command.sub("", text))
        if flag in FLAGS
    ]
    assert not found, "\n".join(found)


def options_named_in(path):
    """Yield the keyword and any other flag of each call of `option` that spells them out."""
    for node in ast.walk(ast.parse(path.read_text())):
        is_call = isinstance(node, ast.Call) and getattr(node.func, "id", None) == "option"
        if is_call and isinstance(node.args[0], ast.Constant):
            flags = [word.value.value for word in node.keywords if word.arg == "flag"]
            yield node.args[0].value, next(iter(flags), None)


def test_every_option_that_a_message_names_exists(in_a_command):
    members = [getattr(home, name) for home in (duet_core, duet_export) for name in home.__all__]
    members += [method for _, method in inspect.getmembers(duet_export.Forecaster, callable)]
    functions = [each for each in members if inspect.isfunction(each) or inspect.ismethod(each)]
    keywords = {name for each in functions for name in inspect.signature(each).parameters}
    named = {pair for path in SOURCES for pair in options_named_in(path)}
    assert len(named) > 40
    unknown = {
        keyword
        for keyword, flag in named
        if keyword not in keywords and option(keyword, flag=flag) not in FLAGS
    }
    assert unknown == set()
