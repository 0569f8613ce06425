"""The root of the error tree, and the two exceptions that stand outside it."""

import dataclasses
import math
from typing import Any, ClassVar, Self

from agentguard._support.redaction import describe_error

MAY_HAVE_ACTED = "It may have taken effect, so check before you repeat it."
CARRY_ON = "carry on without it, or tell the user."


class ConfigurationError(Exception):
    """A programmer's mistake. It stands outside the tree, so that no handler of ours hides it."""


class ModelRetry(Exception):
    """Raised by a validator or a tool to tell the model what was wrong and what to do instead."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


class AgentGuardError(Exception):
    """Base of every error that a guard raises.

    Attributes:
        message: What happened, for a person.
        tool_name: The tool that was called.
        code: A stable name for the kind of error.
    """

    code: ClassVar[str] = "guard_error"
    _figures: ClassVar[tuple[str, ...]] = ()

    def __init__(self, message: str, *, tool_name: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.tool_name = tool_name

    @property
    def feedback(self) -> str:
        """What went wrong and what to do instead, for the model."""
        return self.message

    def to_dict(self) -> dict[str, Any]:
        """Return the error as JSON-safe data, without arguments, responses or messages."""
        from pydantic_core import to_jsonable_python

        names = ("code", "message", "tool_name", "feedback", *self._figures)
        data = {name: getattr(self, name) for name in names}
        safe: dict[str, Any] = to_jsonable_python(
            data, inf_nan_mode="null", bytes_mode="base64", fallback=_jsonable
        )
        return {name: None if value == math.inf else value for name, value in safe.items()}

    def __copy__(self) -> Self:
        twin: Self = rebuild(type(self), self.args)
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        state = {
            name: value if survives_pickling(value) else None for name, value in vars(self).items()
        }
        return rebuild, (type(self), self.args), state


def span(seconds: float) -> str:
    whole = max(1, math.ceil(seconds))
    return "1 second" if whole == 1 else f"{whole} seconds"


def _jsonable(value: Any) -> Any:
    if isinstance(value, BaseException):
        return describe_error(value)
    return dataclasses.asdict(value) if dataclasses.is_dataclass(type(value)) else str(value)


def rebuild(cls: type[AgentGuardError], args: tuple[Any, ...]) -> Any:
    error = cls.__new__(cls, *args)
    error.args = args
    return error


def survives_pickling(value: Any) -> bool:
    """Whether `value` survives pickling. An error must arrive even if its response cannot."""
    import pickle

    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True
