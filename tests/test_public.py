"""Every public function spells out its keywords, has a docstring, and refuses a mistyped one."""

import inspect

import pytest

import duet_core
import duet_export
from duet_core import Checkpoint
from duet_core.table_options import TableKeywords
from duet_export import ConfigError, Forecaster


def public_functions():
    """Yield the functions of both packages, and the public methods of their two main classes."""
    for package in (duet_core, duet_export):
        for name in package.__all__:
            if inspect.isfunction(member := getattr(package, name)):
                yield pytest.param(member, id=name)
    for name, member in inspect.getmembers(Forecaster, callable):
        if not name.startswith("_"):
            yield pytest.param(member, id=f"Forecaster.{name}")
    for name in ("load", "save", "to_module", "from_module"):
        yield pytest.param(getattr(Checkpoint, name), id=f"Checkpoint.{name}")


@pytest.fixture(params=list(public_functions()))
def function(request):
    return request.param


def parameters_of(function):
    parameters = inspect.signature(function).parameters
    return {name: parameter for name, parameter in parameters.items() if name != "self"}


def test_each_parameter_has_a_name_and_a_type(function):
    for name, parameter in parameters_of(function).items():
        assert parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL), name
        assert parameter.annotation is not parameter.empty, name


def test_a_docstring_names_the_errors_of_any_function_that_takes_arguments(function):
    docstring = inspect.getdoc(function)
    assert docstring
    if parameters_of(function):
        assert "Error" in docstring


def test_an_unknown_keyword_gets_the_one_message(function):
    with pytest.raises(ConfigError, match=rf"{function.__name__}\(\) has no keyword 'xyzzy'"):
        function(xyzzy=1)


def test_whatever_reads_a_table_takes_its_options_as_keywords(function):
    parameters = parameters_of(function)
    if "table" in parameters:
        assert set(TableKeywords.__annotations__) <= set(parameters)


def test_a_mistyped_keyword_is_answered_with_the_right_one():
    with pytest.raises(ConfigError, match="did you mean 'precision'"):
        duet_export.export_onnx("m.pt", "m.onnx", precison="fp16")
    with pytest.raises(ConfigError, match="the frequency is found from the times"):
        duet_export.forecast("t.csv", 3, freq="D")


@pytest.mark.parametrize("package", [duet_core, duet_export])
def test_a_notebook_completes_every_public_name(package):
    assert set(package.__all__) <= set(dir(package))
