"""Checks on settings, so that an impossible one fails where it is written."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Collection
from datetime import timedelta
from decimal import Decimal
from typing import Any, TypeAlias, TypeVar, cast

from agentguard._support.kinds import signature_of
from agentguard.errors import ConfigurationError

Duration: TypeAlias = float | timedelta
_Function = TypeVar("_Function", bound=Callable[..., Any])


def invalid(name: str, expected: str, value: object) -> ConfigurationError:
    shown = repr(value) if isinstance(value, numbers.Number | str) else type(value).__name__
    return ConfigurationError(f"{name} must be {expected}, got {shown}")


def number(name: str, value: Any, *, zero: bool = False, at_most: float = math.inf) -> float:
    """Return `value` as a finite float above zero, or from zero up if `zero` is set."""
    if isinstance(value, (float, int, Decimal, numbers.Real)) and not isinstance(value, bool):
        amount = float(value)
        if math.isfinite(amount) and (amount > 0 or (zero and amount == 0)) and amount <= at_most:
            return amount
    bounds = "of 0 or more" if zero else "above 0"
    if at_most != math.inf:
        bounds += f" and at most {at_most:g}"
    raise invalid(name, f"a finite number {bounds}", value)


def seconds(name: str, value: Duration, *, zero: bool = False) -> float:
    return number(name, value.total_seconds() if isinstance(value, timedelta) else value, zero=zero)


def count(name: str, value: Any, *, minimum: int = 1) -> int:
    if (
        isinstance(value, numbers.Integral)
        and not isinstance(value, bool)
        and int(value) >= minimum
    ):
        return int(value)
    raise invalid(name, f"a whole number of {minimum} or more", value)


def flag(name: str, value: Any) -> bool:
    if isinstance(value, bool):
        return value
    raise invalid(name, "True or False", value)


def text(name: str, value: Any) -> str:
    if isinstance(value, str) and value:
        return value
    raise invalid(name, "a string that is not empty", value)


def several(value: Any) -> tuple[Any, ...]:
    """Read a setting that takes one item or a list of them."""
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def callback(name: str, value: Any, arity: int | None = 1) -> Callable[..., Any]:
    """Return `value` if it can be called with `arity` arguments."""
    if not callable(value):
        raise invalid(name, "a function", value)
    function: Callable[..., Any] = value
    if arity is not None:
        try:
            signature_of(function).bind(*range(arity))
        except TypeError:
            raise ConfigurationError(
                f"{name} must take {arity} positional argument{'s' * (arity != 1)}"
            ) from None
        except ValueError:  # Some builtins have no signature to check.
            pass
    return function


def exception_types(name: str, value: Any) -> tuple[type[Exception], ...]:
    types = several(value)
    for item in types:
        if not (isinstance(item, type) and issubclass(item, Exception)):
            raise invalid(name, "one or more Exception classes", item)
    return types


def unknown_option(owner: str, name: str, known: Collection[str]) -> ConfigurationError:
    import difflib

    close = difflib.get_close_matches(name, known, n=1)
    hint = f"did you mean '{close[0]}'?" if close else f"the options are {', '.join(known)}"
    return ConfigurationError(f"{owner} has no option '{name}'; {hint}")


def checked(function: _Function) -> _Function:
    """Report a misspelt or missing keyword of `function` as a `ConfigurationError`."""
    owner = function.__qualname__.removesuffix(".__init__")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # Raised by the body.
                raise
            known = [name for name in inspect.signature(function).parameters if name != "self"]
            if unknown := kwargs.keys() - known:
                raise unknown_option(owner, min(unknown), known) from None
            raise ConfigurationError(str(error).replace(".__init__", "")) from None

    return cast(_Function, call)
