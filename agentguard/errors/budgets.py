"""The error for a call that does not fit a budget."""

from agentguard._support.entries import current_session
from agentguard.errors.base import CARRY_ON, AgentGuardError


class BudgetExceededError(AgentGuardError):
    """The call does not fit a budget.

    Attributes:
        spent: What is spent. For `"cost_per_call"`, the price of this call.
        reserved: What running calls have reserved besides, and may give back.
        limit: The limit, with any credit, in the same unit.
        is_spent: False if the call would fit but for those reservations.
        resource: `"cost"`, `"cost_per_call"`, `"tool_calls"`, `"requests"`, `"input_tokens"`,
            `"output_tokens"` or `"total_tokens"`.
        scope: Whose budget it is: `"session"`, `"tenant"`, `"tool"`, `"key"` or `"all"`.
        session_key: The key of the session that the budget was given to, if any.
    """

    code = "budget_exceeded"
    _figures = ("spent", "reserved", "limit", "resource", "scope")

    def __init__(
        self,
        message: str,
        *,
        tool_name: str = "",
        spent: float,
        limit: float,
        resource: str = "cost",
        scope: str = "all",
        session_key: str | None = None,
        reserved: float = 0,
        is_spent: bool = True,
    ) -> None:
        super().__init__(message, tool_name=tool_name)
        self.spent = spent
        self.reserved = reserved
        self.is_spent = is_spent
        self.limit = limit
        self.resource = resource
        self.scope = scope
        self.session_key = session_key

    @property
    def ends_the_run(self) -> bool:
        """Whether the spent budget is that of a session around the code that asks.

        That of a session inside a tool is not, and a limit for each call leaves room for others.
        """
        session = current_session()
        keys = [around.key for around in session.outwards()] if session else []
        return self.is_spent and self.session_key in keys and self.resource != "cost_per_call"

    @property
    def feedback(self) -> str:
        if self.resource == "cost_per_call":
            return f"This call to '{self.tool_name}' costs too much. Ask for less, {CARRY_ON}"
        if not self.is_spent:
            return (
                f"'{self.tool_name}' did not run: calls that are still running have reserved the "
                "rest of its budget. Try again when they have ended."
            )
        return (
            f"'{self.tool_name}' did not run: its {self.resource.replace('_', ' ')} budget is "
            "used up. Do not call it again; answer with what you have."
        )
