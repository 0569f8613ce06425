"""What a layer implements in order to take part in the one step that admits an attempt."""

from collections.abc import Sequence
from typing import Any, ClassVar

from agentguard.algorithms.machine import Operation
from agentguard.core.attempt import Attempt
from agentguard.core.call import ToolCall
from agentguard.core.tool import Tool
from agentguard.core.waiting import Place
from agentguard.errors import AgentGuardError
from agentguard.kit.state import Scope, StatefulLayer
from agentguard.stores.base import Cell, Step


class Failures:
    """Counts the failures that this process has recorded against one layer."""

    def __init__(self) -> None:
        self.count = 0


class Request:
    """What a gate asks of one state before an attempt may run. Many attempts share it.

    The operation's reply is None for a plain yes. Its machine says which other replies refuse.

    Attributes:
        varies: `prepare` gives each attempt an argument of its own.
        always_settles: `release` is asked even after a plain yes and a success.
        settles_at_failure: `release` does not wait for work that outlives a failed attempt.
        queues: A call that is refused may wait its turn, and is then not overtaken.
        failures: `release` is also asked after a success during which this count has changed.
    """

    varies = False
    always_settles = False
    settles_at_failure = False
    queues = False
    failures: Failures | None = None

    def __init__(self, cell: Cell, operation: Operation[Any], argument: Any, tool: Tool) -> None:
        self.cell = cell
        self.operation = operation
        self.argument = argument
        self.is_binding = not tool.observing

    def prepare(self, permit: "Permit") -> Any:
        """Return the argument for one attempt. Set `permit.objection` to refuse without asking."""
        return self.argument

    def is_plain_yes(self, reply: Any) -> bool:
        """Whether this reply, like None, calls for nothing unless the attempt fails."""
        return False

    def refusal(self, permit: "Permit") -> AgentGuardError | None:
        """Return the error for a reply that refuses. A guard that observes may have none."""
        raise NotImplementedError

    async def wait(self, permit: "Permit") -> None:
        """Return when it is worth asking again, or raise. `permit.reply` is None if not asked."""
        raise self.refusal(permit) or AssertionError("a binding request needs a refusal")

    def granted(self, permit: "Permit") -> None:
        """Hear that the attempt was admitted, if the reply had anything to say."""

    def taken_back(self, permit: "Permit") -> None:
        """Hear that this request was granted in vain, because another was refused."""

    def release(self, permit: "Permit", error: BaseException | None) -> Step | None:
        """Return the step that ends the permit, if it needs one."""
        return None

    def released(self, permit: "Permit", reply: Any) -> None:
        """Hear the reply to that step, which is None in an outage."""

    def let_go(self, permit: "Permit") -> None:
        """Give back at once what must not leak after an interrupt. It may never have been given."""


class Permit:
    """One attempt's request, and what became of it.

    Attributes:
        argument: What was asked for.
        objection: A refusal that needs no answer from the store.
        reply: The store's answer.
        at: When it was granted, by the store's clock, or None.
        is_local: Whether this process's own state answered, because the store was down.
        place: Its place in line, while it waits.
        overlapped_failure: Whether `request.failures` changed while the attempt ran.
    """

    __slots__ = (
        "argument",
        "at",
        "attempt",
        "call",
        "gives_up_at",
        "is_local",
        "objection",
        "overlapped_failure",
        "place",
        "reply",
        "request",
    )

    def __init__(self, request: Request, call: ToolCall, attempt: Attempt) -> None:
        self.request = request
        self.call = call
        self.attempt = attempt
        self.argument = request.argument
        self.objection: AgentGuardError | None = None
        self.reply: Any = None
        self.at: float | None = None
        self.place: Place | None = None
        self.gives_up_at: float | None = None
        self.is_local = self.overlapped_failure = False

    def join_line(self, weight: int = 0, blocks: Sequence[object] = ()) -> Place:
        """Take a place in the line for this state. Admission leaves it again."""
        self.place = Place(self.request.cell.id, self.call, weight, blocks)
        return self.place.__enter__()

    def leave_line(self) -> None:
        if self.place is not None:
            self.place.__exit__()
            self.place = self.gives_up_at = None


class Requester:
    """A gate on one tool.

    Attributes:
        varies_by_session: Whether its requests depend on the call's session.
        varies_by_call: Whether they depend on more, so that they cannot be kept.
    """

    varies_by_session = False
    varies_by_call = False

    async def requests(self, call: ToolCall) -> Sequence[Request]:
        raise NotImplementedError

    def is_settled_for(self, call: ToolCall) -> bool:
        """Whether the requests for this call hold for the session's later calls too."""
        return not self.varies_by_call


class Gate(StatefulLayer):
    """Base of the layers that decide, by one state, whether an attempt may run."""

    per_attempt: ClassVar[bool] = True

    def request(self, cell: Cell, tool: Tool) -> Request:
        """Return what this tool's attempts ask of that state."""
        raise NotImplementedError

    def requester(self, tool: Tool) -> Requester:
        """Called once, when a tool is decorated."""
        return ScopedRequester(self, self.scope(tool))


class ScopedRequester(Requester):
    def __init__(self, gate: Gate, scope: Scope) -> None:
        self._gate = gate
        self._scope = scope
        self.varies_by_session = gate.per in ("session", "tenant")
        self.varies_by_call = callable(gate.per)

    async def requests(self, call: ToolCall) -> Sequence[Request]:
        return [self._gate.request(await self._scope.cell(call), self._scope.tool)]
