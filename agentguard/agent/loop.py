"""A small agent loop with a bound on everything."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypedDict, TypeVar, Unpack, overload

from agentguard._support.kinds import kind_of
from agentguard.agent import ordering, transcript
from agentguard.agent.answers import Answers
from agentguard.agent.approvals import Progress
from agentguard.agent.bridges import perform
from agentguard.agent.metering import Model, metered, own_session
from agentguard.agent.reasoning import without_reasoning
from agentguard.agent.replies import ModelReply, ToolRequest
from agentguard.agent.stray_calls import with_stray_calls
from agentguard.agent.toolbox import Toolbox
from agentguard.agent.transcript import Message
from agentguard.arguments.intent import report
from agentguard.core import settings
from agentguard.core.call import ToolCall
from agentguard.core.events import emit
from agentguard.core.sync import run_sync
from agentguard.core.trust import trust_prompt
from agentguard.core.usage import Usage
from agentguard.errors import (
    AgentGuardError,
    BudgetExceededError,
    ConfigurationError,
    ModelRetry,
    UnexpectedModelBehavior,
)
from agentguard.layers.budget import Budget

_Output = TypeVar("_Output")
Tools = Toolbox | Iterable[Callable[..., Any]] | None

DEFAULT_INSTRUCTIONS = (
    "Use a tool only when it helps. If no tool is needed, answer at once. If none can help, say "
    "so and stop. Never invent a tool's result."
)


@dataclass(frozen=True, slots=True)
class RunResult(Generic[_Output]):
    """A finished run.

    Attributes:
        output: The final answer, as `output_type`.
        messages: The conversation, as JSON data. Pass it as `messages=` to go on with it.
        usage: What this run spent, on the model and on tools.
    """

    output: _Output
    messages: list[Message] = field(repr=False)
    usage: Usage


class RunOptions(TypedDict, total=False):
    max_steps: int
    max_retries_per_step: int
    output_validators: Sequence[Callable[[ToolCall, Any], Any]] | None
    instructions: str | None
    deps: Any
    messages: Sequence[Message] | None
    budget: Budget | Sequence[Budget] | None


@overload
def run_agent(
    model: Model, tools: Tools, prompt: str | None = None, **options: Unpack[RunOptions]
) -> RunResult[str]: ...
@overload
def run_agent(
    model: Model,
    tools: Tools,
    prompt: str | None = None,
    *,
    output_type: type[_Output],
    **options: Unpack[RunOptions],
) -> RunResult[_Output]: ...
@overload
def run_agent(
    model: Model,
    tools: Tools,
    prompt: str | None = None,
    *,
    output_type: Any,
    **options: Unpack[RunOptions],
) -> RunResult[Any]: ...
def run_agent(model: Model, tools: Tools, prompt: str | None = None, **options: Any) -> Any:
    """Let a model call tools until it gives an acceptable answer.

    The run is a session, or part of the one around it. An error that ends it has `messages`.

    Args:
        model: `model(messages, tools)`, sync or async, that returns a `ModelReply` or text.
        tools: A `Toolbox`, or a list of functions.
        prompt: The user's words. Leave it out to resume `messages`.
        max_steps: How many turns the model gets. 10 by default.
        max_retries_per_step: How often a turn is asked for again after an empty, unreadable or
            rejected reply. 1 by default.
        output_type: What pydantic reads the answer as. Text by default.
        output_validators: `[check(call, output)]`, sync or async. `ModelRetry` rejects, and a
            returned answer takes the place of the model's.
        instructions: The system prompt, in place of the default.
        deps: For tools and validators, which find it on `call.deps`.
        messages: An earlier conversation. Calls that it left unanswered run first.
        budget: Limits this run alone.

    Raises:
        UnexpectedModelBehavior: A bound was reached without an answer, or the provider refused.
        BudgetExceededError: The model call, or a tool call, did not fit a session's budget.
        PendingApprovals: Calls need approval. Resume with `messages=error.messages`.
    """
    return run_sync(_run(False, model, tools, prompt, options))


@overload
async def arun_agent(
    model: Model, tools: Tools, prompt: str | None = None, **options: Unpack[RunOptions]
) -> RunResult[str]: ...
@overload
async def arun_agent(
    model: Model,
    tools: Tools,
    prompt: str | None = None,
    *,
    output_type: type[_Output],
    **options: Unpack[RunOptions],
) -> RunResult[_Output]: ...
@overload
async def arun_agent(
    model: Model,
    tools: Tools,
    prompt: str | None = None,
    *,
    output_type: Any,
    **options: Unpack[RunOptions],
) -> RunResult[Any]: ...
async def arun_agent(model: Model, tools: Tools, prompt: str | None = None, **options: Any) -> Any:
    """Like `run_agent`. A sync model, and sync tools, run in threads."""
    return await _run(True, model, tools, prompt, options)


async def _run(
    is_async: bool, model: Model, tools: Tools, prompt: str | None, options: dict[str, Any]
) -> RunResult[Any]:
    known = [*RunOptions.__annotations__, "output_type"]
    for name in options.keys() - known:
        raise settings.unknown_option("run_agent", name, known)
    run = _Run(is_async, model, tools, options)
    with own_session(options.get("deps"), options.get("budget")) as spending:
        try:
            output = await run.to_the_end(prompt)
        except Exception as error:
            if isinstance(error, AgentGuardError) or not hasattr(error, "messages"):
                vars(error)["messages"] = run.messages  # The tools have acted: lose none of it.
            raise
        return RunResult(output, run.messages, spending.usage)


class _Run:
    def __init__(self, is_async: bool, model: Model, tools: Tools, options: dict[str, Any]) -> None:
        self._is_async = is_async
        self._model = metered(model)
        self._model_is_async = kind_of(model).is_async
        self._sees_attachments = hasattr(model, "model_request")
        self._box = tools if isinstance(tools, Toolbox) else Toolbox(tools or ())
        self._dispatch = self._box._dispatch
        self._schemas = self._box.schemas("openai")
        self._max_steps = settings.count("max_steps", options.get("max_steps", 10))
        self._max_retries = settings.count(
            "max_retries_per_step", options.get("max_retries_per_step", 1), minimum=0
        )
        self._answers = Answers(options.get("output_type"), options.get("output_validators"))
        self.messages = transcript.opened(
            options.get("messages") or (), options.get("instructions"), DEFAULT_INSTRUCTIONS
        )

    async def to_the_end(self, prompt: str | None) -> Any:
        if prompt is not None:
            trust_prompt([settings.text("prompt", prompt)])
        trust_prompt(self.messages)
        if left_over := transcript.unanswered_calls(self.messages):
            await self._call_tools(left_over)
        if prompt and not transcript.is_working_on(self.messages, prompt):
            self.messages.append({"role": "user", "content": prompt})
        if self.messages[-1]["role"] in ("system", "assistant"):
            raise ConfigurationError("a run needs a prompt, or unfinished messages= to resume")
        for _ in range(self._max_steps):
            calls, output = await self._step()
            if calls is None:
                return output
            await self._call_tools(calls)
        raise self._giving_up("max_steps", self._max_steps, "the model gave no final answer")

    async def _step(self) -> tuple[Sequence[ToolRequest] | None, Any]:
        """Return the calls to run before the model goes on, or else None and its answer."""
        for retry in range(self._max_retries + 1):
            reply = await self._ask()
            if reply.stop == "refused":
                emit("reply_refused", None, logging.WARNING, reason="refused", retry=retry)
                raise UnexpectedModelBehavior(
                    "the provider refused or filtered the model's reply, so none of it was used; "
                    "change the request, or use another model",
                    messages=self.messages,
                )
            self.messages.append(transcript.assistant_message(reply))
            if reply.tool_calls or reply.stop == "paused":
                return reply.tool_calls, None
            reason, feedback = _fault_of(reply)
            if not reason:
                try:
                    return None, await self._answers.accept(reply.text, retry, self._is_async)
                except ModelRetry as rejection:
                    reason = "rejected"
                    feedback = f"Your answer was rejected: {rejection.message}\nAnswer again."
            emit("reply_refused", None, logging.INFO, reason=reason, retry=retry)
            self.messages.append(transcript.correction(feedback))
        # The feedback is in the messages. It may quote values, which stay out of the error.
        cause = f"the last reply was {reason}"
        raise self._giving_up("max_retries_per_step", self._max_retries, cause)

    async def _ask(self) -> ModelReply:
        messages = transcript.with_instruction(self.messages, self._answers.instruction)
        if not self._sees_attachments:  # They would be counted, or sent, as text.
            messages = [transcript.without_attachments(message) for message in messages]
        reply = await perform(
            lambda: self._model(messages, self._schemas),
            is_async=self._model_is_async,
            caller_is_async=self._is_async,
        )
        return transcript.with_unique_ids(self._chosen(reply), self.messages)

    def _chosen(self, reply: ModelReply) -> ModelReply:
        """Return what the model chose to do or say. The rest must not be there to be resumed."""
        if reply.stop in ("refused", "failed"):
            return ModelReply(stop=reply.stop)
        if reply.tool_calls or "text" in reply.native:  # `text_model` has read its own.
            return reply
        reply = replace(reply, text=without_reasoning(reply.text))
        if reply.cut_off or reply.problem or reply.stop != "end" or not self._schemas:
            return reply
        read = with_stray_calls(reply, self._dispatch.find)
        for call in read.tool_calls:
            if entry := self._dispatch.find(call.name):
                report(entry.tool.name, None, [("call_in_text", ())])
        return read

    async def _call_tools(self, calls: Sequence[ToolRequest]) -> None:
        progress = Progress(calls)
        try:
            await ordering.finish(self._dispatch, progress, self._is_async)
        finally:
            self.messages += map(transcript.tool_message, progress.observations())
            transcript.sort_results(self.messages)
        for seen in progress.observations():
            if isinstance(seen.error, BudgetExceededError) and seen.error.ends_the_run:
                raise seen.error
            if self._dispatch.is_out_of_retries(seen.tool_name):
                limit, cause = self._dispatch.max_model_retries, f"'{seen.tool_name}' asked again"
                raise self._giving_up("max_model_retries", limit, cause) from seen.error

    def _giving_up(self, bound: str, limit: int, cause: str) -> UnexpectedModelBehavior:
        emit("run_gave_up", None, logging.WARNING, bound=bound, limit=limit, cause=cause)
        return UnexpectedModelBehavior(
            f"the run reached {bound}={limit}, and {cause}; see this error's messages",
            messages=self.messages,
        )


def _fault_of(reply: ModelReply) -> tuple[str, str]:
    """Return what is wrong with a reply that calls no tool, and what to tell the model."""
    if reply.stop == "failed":
        return "unfinished", "Your reply broke off, and none of it was used. Reply again."
    if reply.cut_off or reply.stop == "cut off":
        return "cut off", "Your reply was cut off at the length limit. Reply again, more briefly."
    if reply.problem:
        return "unreadable", reply.problem
    if not reply.text.strip():
        return "empty", "Your reply was empty. Call a tool, or give your final answer."
    return "", ""
