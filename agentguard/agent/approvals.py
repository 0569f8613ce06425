"""A reply's tool calls, paused because some of them need approval."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from agentguard.agent.observation import Observation
from agentguard.agent.replies import ToolRequest
from agentguard.agent.transcript import Message, tool_message
from agentguard.core import settings
from agentguard.errors import ApprovalDeniedError, ApprovalRequired


@dataclass
class Progress:
    """The calls of one reply, and the answers so far by position."""

    requests: Sequence[ToolRequest]
    answers: dict[int, Observation] = field(default_factory=dict)

    def observations(self) -> list[Observation]:
        return [self.answers[position] for position in sorted(self.answers)]

    def __getstate__(self) -> dict[str, Any]:
        # A result that cannot be pickled must not lose the fact that its call has finished.
        answers = {at: replace(seen, value=None, error=None) for at, seen in self.answers.items()}
        return {"requests": self.requests, "answers": answers}


class PendingApprovals(ApprovalRequired):
    """Some of a reply's calls need approval. Those before the first have finished; the rest wait.

    `approval_id`, `arguments` and `tool_name` are those of the first pending call.

    Attributes:
        pending: An `ApprovalRequired` for each call that waits.
        approval_ids: Their ids, for `session(approved=...)`.
        observations: The outcomes of the calls that have finished.
        messages: From a run: the conversation so far, to resume it with.
    """

    def __init__(self, progress: Progress, waiting: Mapping[int, ApprovalRequired]) -> None:
        first = next(iter(waiting.values()))
        names = ", ".join(f"'{error.tool_name}'" for error in waiting.values())
        super().__init__(
            f"approval is needed for {names}; once it is given, resume inside "
            "session(approved=error.approval_ids)",
            tool_name=first.tool_name,
            approval_id=first.approval_id,
            arguments=first.arguments,
        )
        self.progress = progress
        self.messages: list[Message] = []
        self._waiting = dict(waiting)

    @property
    def pending(self) -> list[ApprovalRequired]:
        return [each for error in self._waiting.values() for each in _spread(error)]

    @property
    def approval_ids(self) -> list[str]:
        return [error.approval_id for error in self.pending]

    @property
    def observations(self) -> list[Observation]:
        return self.progress.observations()

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"approval_ids": self.approval_ids}

    def deny(self, approval_id: str) -> None:
        """Refuse a pending call. On resuming, the model is told so, and the call does not run.

        Raises:
            ConfigurationError: No pending call has this id.
        """
        if approval_id not in self.approval_ids:
            raise settings.invalid("approval_id", "one of approval_ids", approval_id)
        for position, asked in list(self._waiting.items()):
            if any(each.approval_id == approval_id for each in _spread(asked)):
                del self._waiting[position]
                self._answer_with_denial(position, asked)

    def _answer_with_denial(self, position: int, asked: ApprovalRequired) -> None:
        denial = ApprovalDeniedError(
            f"approval of '{asked.tool_name}' was denied",
            tool_name=asked.tool_name,
            approval_id=asked.approval_id,
            arguments=asked.arguments,
        )
        request = self.progress.requests[position]
        seen = Observation(False, denial.feedback, None, denial, request.name, request.id)
        self.progress.answers[position] = seen
        if self.messages:
            self.messages.append(tool_message(seen))


def _spread(error: ApprovalRequired) -> list[ApprovalRequired]:
    """A tool that runs an agent of its own may wait for several approvals."""
    return error.pending if isinstance(error, PendingApprovals) else [error]
