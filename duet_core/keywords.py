"""Checking the keywords of public functions."""

import difflib
import functools
import inspect
import math
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import ParamSpec, TypeVar, Unpack, get_args, get_origin

from duet_core.errors import ConfigError

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# Users bring these keywords from other forecasting libraries, and no spelling of ours is close.
_ADVICE_ON_FREQUENCY = "the frequency is found from the times, and resample= changes it"
_ADVICE_ON_HORIZON = "the number of steps to forecast is called the horizon"
_ADVICE_ON_KEYWORD = {
    "freq": _ADVICE_ON_FREQUENCY,
    "frequency": _ADVICE_ON_FREQUENCY,
    "h": _ADVICE_ON_HORIZON,
    "prediction_length": _ADVICE_ON_HORIZON,
}


def public(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Give a public function its full signature, and one message for an unknown keyword.

    Functions that share keywords declare them as `**name: Unpack[SomeTypedDict]`, which editors
    and type checkers understand. This decorator spells them out for `help` and notebooks too.
    """
    signature = _spelled_out(inspect.signature(function))
    allowed = frozenset(signature.parameters)

    @functools.wraps(function)
    def checked(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        for keyword in keywords:
            if keyword not in allowed:
                raise _unknown_keyword(function.__name__, keyword, allowed)
        return function(*arguments, **keywords)

    checked.__signature__ = signature  # type: ignore[attr-defined]
    return checked


def _spelled_out(signature: inspect.Signature) -> inspect.Signature:
    """Replace any `**name: Unpack[SomeTypedDict]` with a keyword for each of its keys."""
    parameters = []
    for parameter in signature.parameters.values():
        if get_origin(parameter.annotation) is not Unpack:
            parameters.append(parameter)
            continue
        (shared,) = get_args(parameter.annotation)
        for name, annotation in shared.__annotations__.items():
            keyword = inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
            )
            parameters.append(keyword)
    return signature.replace(parameters=parameters)


def _unknown_keyword(function: str, keyword: str, allowed: Collection[str]) -> ConfigError:
    problem = f"{function}() has no keyword {keyword!r}"
    if keyword in _ADVICE_ON_KEYWORD:
        return ConfigError(f"{problem}; {_ADVICE_ON_KEYWORD[keyword]}")
    if similar := difflib.get_close_matches(keyword, allowed, n=1):
        return ConfigError(f"{problem}; did you mean {similar[0]!r}?")
    return ConfigError(f"{problem}; help({function}) lists the keywords")


def check_number(name: str, value: object, what: str = "a number", whole: bool = False) -> None:
    """Refuse an argument that is given, and is not a finite number.

    The message calls the argument `name`, and says that it should be `what`.
    """
    if value is None:
        return
    # Python counts True and False as whole numbers, and a user does not.
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value)):  # type: ignore[arg-type]
        raise ConfigError(f"{name} is {what}, got {value!r}")
