"""Checks a result, or each item of a stream, by the tool's return hint."""

from typing import TYPE_CHECKING, Any

from agentguard.arguments.problems import validation_error
from agentguard.core.call import ToolCall
from agentguard.core.layer import Handler, ResultCheck
from agentguard.core.tool import Tool
from agentguard.errors import ConfigurationError

if TYPE_CHECKING:
    from agentguard.arguments.hints import HintCheck


class ValidateOutput(ResultCheck):
    _check: "HintCheck | None" = None

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        if "return" not in tool.parameters.unresolved():
            self._check = _check_of(tool)
        return super().wrap(inner, tool)

    async def check(self, call: ToolCall, value: Any, elapsed: float | None) -> Any:
        self._check = self._check or _check_of(call.tool)
        checked, problems = self._check.check("", value, mend=False)
        if problems:
            raise validation_error(call.tool_name, problems, stage="output")
        return checked


def _check_of(tool: Tool) -> "HintCheck":
    from agentguard.arguments.hints import hint_check

    check = hint_check(tool.result_hint()) if "return" in tool.parameters.hints() else None
    if check is None:
        raise ConfigurationError(
            f"validate_output needs a return hint on '{tool.name}' that pydantic can check"
        )
    return check
