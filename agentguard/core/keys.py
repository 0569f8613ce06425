"""Makes keys from a call's arguments, and says what to do when it cannot."""

import enum
from inspect import Parameter
from typing import Any

from agentguard._support.fingerprint import Speller, Unspellable, has_own_equality
from agentguard.core.call import ToolCall
from agentguard.errors import ConfigurationError


class KeyMaker:
    """Spells values for one layer.

    Args:
        role: The layer that needs the key, for messages.
        spelling: The options of a `Speller`.
    """

    def __init__(self, role: str, **spelling: Any) -> None:
        self._role = role
        self._speller = Speller(**spelling)

    def of_inputs(self, call: ToolCall) -> str:
        """Spell the call's arguments, without `self` and injected context."""
        declared = call.tool.parameters.signature.parameters
        inputs = {
            name: value
            for name, value in call.inputs.items()
            if name not in declared or not _is_a_fixture(value, declared[name].default)
        }
        # One of `**kwargs` may have the name of a parameter that cannot be passed by name.
        for name in call.kwargs.keys() & declared.keys():
            if declared[name].kind in (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL):
                inputs[f"**{name}"] = call.kwargs[name]
        return self.of_value(call.tool_name, inputs)

    def of_value(self, tool_name: str, value: Any) -> str:
        """Spell any value. Raises `ConfigurationError` if part of it cannot be seen."""
        try:
            return self._speller.spell(value)
        except Unspellable as problem:
            raise ConfigurationError(
                f"{self._role} of '{tool_name}' cannot make a key from {problem}; "
                "give it a key= that returns plain data"
            ) from None


def _is_a_fixture(value: Any, default: Any) -> bool:
    """A default such as a shared client or a sentinel says nothing about the call."""
    is_data = has_own_equality(type(value)) or isinstance(value, enum.Enum | None)
    return value is default and not is_data
