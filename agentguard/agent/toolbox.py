"""A set of tools that answers whatever a model sends."""

import copy
import difflib
import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, Unpack

from cachetools import LRUCache

from agentguard._support.locking import LOCK
from agentguard._support.redaction import printable
from agentguard.agent.approvals import PendingApprovals, Progress
from agentguard.agent.bridges import perform, side_by_side
from agentguard.agent.entry import MAX_ITEMS, Entry
from agentguard.agent.observation import Observation, fit, render
from agentguard.agent.reading import CUT_OFF, read_arguments, unreadable
from agentguard.agent.replies import ToolRequest, read_reply, result_messages
from agentguard.agent.schemas import FORMS, Form, api_name, in_form
from agentguard.core import settings
from agentguard.core.events import emit
from agentguard.core.origin import called_by_model
from agentguard.core.reports import report_bad_arguments
from agentguard.core.sync import original, run_sync
from agentguard.errors import (
    AgentGuardError,
    ApprovalRequired,
    ConfigurationError,
    UnknownToolError,
    ValidationError,
)
from agentguard.failures import feedback_for, signal_in
from agentguard.guard import ensure_guarded
from agentguard.layers.loop_detection import as_loop_if_repeated
from agentguard.policy import Options, Policy
from agentguard.sessions import current_session

_Function = TypeVar("_Function", bound=Callable[..., Any])
_REMEMBERED_APPROVALS = 1024


class Toolbox:
    """Describes tools to a model, and turns each call it makes into an `Observation`.

    Only `ApprovalRequired`, `ConfigurationError`, cancellation, exit signals and a framework's
    control flow are raised from a call. Every other failure becomes text for the model.

    Args:
        tools: Functions of any kind, guarded or plain.
        policy: Applies to every tool. A tool's own settings win.
        max_result_length: The most characters that the model reads of one result.
    """

    @settings.checked
    def __init__(
        self,
        tools: Iterable[Callable[..., Any]] = (),
        policy: Policy | None = None,
        *,
        max_result_length: int = 20_000,
    ) -> None:
        if not (policy is None or isinstance(policy, Policy)):
            raise settings.invalid("policy", "a Policy(...)", policy)
        if not isinstance(tools, Iterable):
            raise settings.invalid("tools", "a list of functions", tools)
        self._policy = policy
        self._max_length = settings.count("max_result_length", max_result_length, minimum=100)
        self._entries: dict[str, Entry] = {}
        self._by_api_name: dict[str, Entry] = {}
        self._paused: LRUCache[str, Progress] = LRUCache(_REMEMBERED_APPROVALS)
        for tool in tools:
            self.add(tool)

    @property
    def names(self) -> list[str]:
        """The tools' names, in the order that they were added."""
        return list(self._entries)

    def add(
        self, function: _Function, /, *, description: str | None = None, **options: Unpack[Options]
    ) -> _Function:
        """Add a tool and return `function` as it was, so that this also serves as a decorator.

        Args:
            function: The tool. With `schema=`, it is called as `function(**arguments)`.
            description: What the model is told of it, in place of its docstring.
            options: Keywords of `guard`, such as `name=` and `schema=`.

        Raises:
            ConfigurationError: The name is taken, or an option is wrong.
        """
        if not callable(function):
            raise settings.invalid("each tool", "a function", function)
        if self._policy is not None:
            own = options.get("policy")
            options["policy"] = self._policy.replace(**own.options) if own else self._policy
        if options.get("schema") is not None:
            options.setdefault("validate_input", True)
        entry = Entry(ensure_guarded(function, **options), description)
        name = entry.tool.name
        if name in self._entries or name == "<lambda>":
            raise ConfigurationError(
                f"'{name}' is no name of its own in this Toolbox; use add(function, name=...)"
            )
        self._entries[name] = self._by_api_name[api_name(name)] = entry
        return function

    def schemas(self, form: Form = "openai") -> list[dict[str, Any]]:
        """Return the tools' definitions for `"openai"`, `"openai-responses"`, `"anthropic"` or
        `"mcp"`.

        Raises:
            ConfigurationError: A required parameter cannot be written as JSON.
        """
        if form not in FORMS:
            raise settings.invalid("form", f"one of {', '.join(map(repr, FORMS))}", form)
        entries = self._entries if form == "mcp" else self._by_api_name
        if len(entries) < len(self._entries):
            lost = next(n for n, e in self._entries.items() if e not in entries.values())
            raise ConfigurationError(
                f"'{lost}' and another tool are both '{api_name(lost)}' to this API; rename one"
            )
        offered = {name: entry for name, entry in entries.items() if _is_offered(entry)}
        return [in_form(form, name, *copy.deepcopy(e.definition)) for name, e in offered.items()]

    def call(self, name: str, arguments: Any = None, *, call_id: str | None = None) -> Observation:
        """Run one call. `arguments` is a dict or the model's text, and `call_id` its id."""
        return run_sync(self._observe(name, arguments, call_id, False))

    async def acall(
        self, name: str, arguments: Any = None, *, call_id: str | None = None
    ) -> Observation:
        """Like `call`. A sync tool runs in a thread."""
        return await self._observe(name, arguments, call_id, True)

    def call_all(self, reply: Any, *, resume: PendingApprovals | None = None) -> list[Any]:
        """Run a reply's tool calls concurrently, and return the messages that answer them.

        Args:
            reply: An OpenAI chat, OpenAI responses or Anthropic response, or its message.
            resume: The error that paused this reply. Its finished calls do not run again.

        Raises:
            PendingApprovals: Some calls need approval. The others have finished.
        """
        return run_sync(self._call_all(reply, resume, False))

    async def acall_all(self, reply: Any, *, resume: PendingApprovals | None = None) -> list[Any]:
        """Like `call_all`. Sync tools run in threads."""
        return await self._call_all(reply, resume, True)

    def __repr__(self) -> str:
        return f"Toolbox({', '.join(self._entries)})"

    async def _call_all(
        self, reply: Any, resume: PendingApprovals | None, is_async: bool
    ) -> list[Any]:
        form, read = read_reply(reply)
        progress = self._progress_of(read.tool_calls, resume)
        try:
            await self._finish(progress, is_async)
        except PendingApprovals as pause:
            with LOCK:
                self._paused.update(dict.fromkeys(pause.approval_ids, progress))
            raise
        except ConfigurationError as error:  # What the other calls did must not be lost with it.
            vars(error)["observations"] = [seen for _, seen in sorted(progress.answers.items())]
            raise
        return result_messages(form, progress.observations())

    def _progress_of(
        self, requests: Sequence[ToolRequest], resume: PendingApprovals | None
    ) -> Progress:
        if resume is not None:
            if not isinstance(resume, PendingApprovals) or resume.progress.requests != requests:
                raise ConfigurationError("resume= must be the error that this very reply raised")
            return resume.progress
        # A forgotten `resume=` must not repeat what the finished calls did.
        session = current_session()
        with LOCK:
            for approval_id in session.approved if session else ():
                paused = self._paused.get(approval_id)
                if paused is not None and paused.requests == requests:
                    return paused
        return Progress(requests)

    async def _finish(self, progress: Progress, is_async: bool) -> None:
        """Run the calls that have no answer yet. All of them end before anything is raised."""
        waiting: dict[int, ApprovalRequired] = {}

        async def answer(position: int, is_async: bool) -> None:
            asked = progress.requests[position]
            try:
                progress.answers[position] = await self._observe(
                    asked.name, asked.arguments, asked.id, is_async, asked.cut_off
                )
            except ApprovalRequired as error:
                waiting[position] = error

        left = [at for at in range(len(progress.requests)) if at not in progress.answers]
        if len(left) == 1:
            await answer(left[0], is_async)
        elif left:
            works = [functools.partial(answer, position, True) for position in left]
            together = functools.partial(side_by_side, works)
            for ending in await perform(together, is_async=True, caller_is_async=is_async):
                ending.result()
        if waiting:
            raise PendingApprovals(progress, dict(sorted(waiting.items())))

    async def _observe(
        self, name: Any, sent: Any, call_id: str | None, is_async: bool, cut_off: bool = False
    ) -> Observation:
        name = name if isinstance(name, str) else ""
        entry = self._entries.get(name) or self._by_api_name.get(name.strip())
        if entry is None:
            unknown = self._unknown(name)
            emit("unknown_tool", None, logging.WARNING, tool=unknown.tool_name, code=unknown.code)
            return _refused(as_loop_if_repeated(unknown), call_id)
        name = entry.tool.name
        try:
            if cut_off:
                raise unreadable(name, CUT_OFF)
            kwargs = read_arguments(name, sent)
            args = entry.bind(kwargs)
        except ValidationError as error:
            report_bad_arguments(error)
            return _refused(as_loop_if_repeated(error), call_id)

        async def run() -> Observation:
            try:
                with called_by_model(call_id):
                    value, has_more = await entry.run(args, kwargs)
            except Exception as error:
                if (signal := signal_in(error)) is not None:
                    raise signal from signal.__cause__
                cause: Any = original(error)
                text = fit(feedback_for(cause), self._max_length)
                return Observation(False, text, None, cause, name, call_id)
            note = f"[truncated: these are the first {MAX_ITEMS:,} items]\n" if has_more else ""
            text = fit(note + render(value), self._max_length)
            return Observation(True, text, value, None, name, call_id)

        return await perform(run, is_async=entry.tool.is_async, caller_is_async=is_async)

    def _unknown(self, name: str) -> UnknownToolError:
        shown = printable(name, 80)
        names = [name for name, entry in self._entries.items() if _is_offered(entry)]
        by_spelling = {known.casefold(): known for known in names}
        # Models put a namespace in front, as in "functions.search".
        spellings = (shown.casefold(), shown.casefold().rpartition(".")[2])
        close = [c for s in spellings for c in difflib.get_close_matches(s, by_spelling, n=1)]
        hint = f" Did you mean '{by_spelling[close[0]]}'?" if close else ""
        return UnknownToolError(
            f"There is no tool named '{shown}'.{hint}", tool_name=shown, available=names
        )


def _is_offered(entry: Entry) -> bool:
    return (session := current_session()) is None or session.allows(entry.tool)


def _refused(error: AgentGuardError, call_id: str | None) -> Observation:
    return Observation(False, error.feedback, None, error, error.tool_name, call_id)
