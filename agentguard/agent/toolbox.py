"""A set of tools that answers whatever a model sends."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, Unpack

from cachetools import LRUCache

from agentguard._support.locking import LOCK
from agentguard.agent import ordering
from agentguard.agent.approvals import PendingApprovals, Progress
from agentguard.agent.dispatch import Dispatch, offered
from agentguard.agent.entry import Entry
from agentguard.agent.kept_results import KeptResults
from agentguard.agent.observation import Observation
from agentguard.agent.replies import ToolRequest, read_reply, result_messages
from agentguard.agent.schemas import FORMS, Form, api_name, in_form
from agentguard.core import settings
from agentguard.core.sync import run_sync
from agentguard.errors import ConfigurationError
from agentguard.guard import ensure_guarded
from agentguard.policy import Options, Policy
from agentguard.sessions import current_session

_Function = TypeVar("_Function", bound=Callable[..., Any])
_REMEMBERED_APPROVALS = 1024
_WHY_NOT = {"refused": "was refused by the provider", "failed": "was not finished"}


class Toolbox:
    """Describes tools to a model, and turns each call it makes into an `Observation`.

    Only `ApprovalRequired`, `ConfigurationError`, cancellation, exit signals and a framework's
    control flow are raised from a call. Every other failure becomes text for the model.

    Args:
        tools: Functions of any kind, guarded or plain.
        policy: Applies to every tool. A tool's own settings win.
        max_result_length: The most characters that the model reads of one result.
        keep_results: Keep the whole of longer results for the session, and offer the model a
            `read_result` tool that pages through them and searches them.
        max_model_retries: How often in a row a tool may raise `ModelRetry`. Once more, and the
            model is told to stop, and `run_agent` ends.
    """

    @settings.checked
    def __init__(
        self,
        tools: Iterable[Callable[..., Any]] = (),
        policy: Policy | None = None,
        *,
        max_result_length: int = 20_000,
        keep_results: bool = False,
        max_model_retries: int = 3,
    ) -> None:
        if not (policy is None or isinstance(policy, Policy)):
            raise settings.invalid("policy", "a Policy(...)", policy)
        if not isinstance(tools, Iterable):
            raise settings.invalid("tools", "a list of functions", tools)
        self._policy = policy
        if not isinstance(keep_results, bool):
            raise settings.invalid("keep_results", "True or False", keep_results)
        shortest = 200 if keep_results else 100  # The note must have room for the result's id.
        length = settings.count("max_result_length", max_result_length, minimum=shortest)
        retries = settings.count("max_model_retries", max_model_retries, minimum=0)
        kept = KeptResults(length) if keep_results else None
        self._dispatch = Dispatch(length, retries, kept)
        self._entries, self._by_api_name = self._dispatch.entries, self._dispatch.by_api_name
        self._paused: LRUCache[str, Progress] = LRUCache(_REMEMBERED_APPROVALS)
        for tool in tools:
            self.add(tool)
        if kept is not None:  # It reads our own memory, so the policy is not for it.
            self._enter(Entry(ensure_guarded(kept.read_result, read_only=True), None))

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
        self._enter(Entry(ensure_guarded(function, **options), description))
        return function

    def _enter(self, entry: Entry) -> None:
        name = entry.tool.name
        if name in self._entries or name == "<lambda>":
            raise ConfigurationError(
                f"'{name}' is no name of its own in this Toolbox; use add(function, name=...)"
            )
        self._entries[name] = self._by_api_name[api_name(name)] = entry

    def schemas(self, form: Form = "openai", *, strict: bool = False) -> list[dict[str, Any]]:
        """Return the tools' definitions.

        Args:
            form: `"openai"`, `"openai-responses"`, `"anthropic"`, `"gemini"` or `"mcp"`.
            strict: Use OpenAI's or Anthropic's strict mode, for each tool that it can describe.

        Raises:
            ConfigurationError: A required parameter cannot be written as JSON.
        """
        if form not in FORMS:
            raise settings.invalid("form", f"one of {', '.join(map(repr, FORMS))}", form)
        if strict and form in ("gemini", "mcp"):
            raise ConfigurationError(f"the form '{form}' has no strict mode")
        entries = self._entries if form == "mcp" else self._by_api_name
        if len(entries) < len(self._entries):
            lost = next(n for n, e in self._entries.items() if e not in entries.values())
            raise ConfigurationError(
                f"'{lost}' and another tool are both '{api_name(lost)}' to this API; rename one"
            )
        return [
            in_form(form, name, *copy.deepcopy(e.definition), strict)
            for name, e in offered(entries).items()
        ]

    def call(self, name: str, arguments: Any = None, *, call_id: str | None = None) -> Observation:
        """Run one call. `arguments` is a dict or the model's text, and `call_id` its id."""
        return run_sync(self._dispatch.observe(name, arguments, call_id, False))

    async def acall(
        self, name: str, arguments: Any = None, *, call_id: str | None = None
    ) -> Observation:
        """Like `call`. A sync tool runs in a thread."""
        return await self._dispatch.observe(name, arguments, call_id, True)

    def call_all(self, reply: Any, *, resume: PendingApprovals | None = None) -> list[Any]:
        """Run a reply's tool calls in order, and return the messages that answer them.

        Adjacent `read_only` calls run together. No call runs if the provider refused the reply,
        or did not finish it.

        Args:
            reply: An OpenAI chat, OpenAI responses or Anthropic response, or its message.
            resume: The error that paused this reply. Its finished calls do not run again.

        Raises:
            PendingApprovals: Some calls need approval. Those before the first have finished.
            GatewayError: The response holds an error in place of a reply.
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
        if read.stop in ("refused", "failed"):
            text = f"This call did not run, because the reply {_WHY_NOT[read.stop]}."
            unrun = [Observation(False, text, None, None, c.name, c.id) for c in read.tool_calls]
            return result_messages(form, unrun)
        progress = self._progress_of(read.tool_calls, resume)
        try:
            await ordering.finish(self._dispatch, progress, is_async)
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
