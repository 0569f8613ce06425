"""Spans, metrics and exception events, by OpenTelemetry's conventions for generative AI."""

import functools
import json
import types
from collections.abc import Awaitable, Generator, Iterator
from typing import Any, Self

from agentguard._support import collector
from agentguard._support.values import NO_VALUE
from agentguard.core import settings
from agentguard.core.call import ToolCall
from agentguard.core.events import Event
from agentguard.core.layer import Handler
from agentguard.core.origin import models_call_id
from agentguard.core.runtime import RUNTIME
from agentguard.core.sync import original
from agentguard.core.tool import namesake_of
from agentguard.core.usage import to_dollars
from agentguard.core.waiting import clean_up
from agentguard.errors import AgentGuardError
from agentguard.observability.endings import (
    IMPLIED_EVENTS,
    SUCCEEDED,
    attempts_of,
    cost_of,
    ending_of,
    names_of,
    refused_early,
)
from agentguard.observability.payloads import arguments_of, result_of, safe_copy
from agentguard.observability.stats import UNKNOWN, stats

try:
    from opentelemetry import context, logs, metrics, trace
except ImportError as error:
    raise ImportError("tracing needs: pip install 'opentelemetry-api>=1.46'") from error

_BUCKETS = [0.01 * 2**power for power in range(14)]
_CALL_ID = "agentguard.call.id"
_TOOL_NAME = "gen_ai.tool.name"
_OPERATION = "gen_ai.operation.name"
_CIRCUIT_STATES = ("closed", "half_open", "open")
_ERRORS = ("failed", "declined", "refused")

_current: "Instrumentation | None" = None


@settings.checked
def instrument(
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
    logger_provider: logs.LoggerProvider | None = None,
    arguments: bool = False,
    results: bool = False,
) -> "Instrumentation":
    """Report every guarded call to OpenTelemetry, in place of any earlier `instrument()`.

    Args:
        tracer_provider: For spans. This and the next two default to the global ones.
        meter_provider: For metrics.
        logger_provider: For the `gen_ai.execute_tool.exception` event.
        arguments: Put each call's arguments on its span, with secrets redacted.
        results: Put its result there too.

    Returns:
        A handle whose `stop()` ends it, as does leaving it as a context manager.
    """
    global _current
    instrumentation = Instrumentation(
        trace.get_tracer("agentguard", tracer_provider=tracer_provider),
        metrics.get_meter("agentguard", meter_provider=meter_provider),
        logs.get_logger("agentguard", logger_provider=logger_provider),
        settings.flag("arguments", arguments),
        settings.flag("results", results),
    )
    if _current is not None:
        _current.stop()
    _current = instrumentation
    RUNTIME.attach(**instrumentation.hooks)
    return instrumentation


class Instrumentation:
    """What `instrument` has switched on."""

    def __init__(
        self,
        tracer: trace.Tracer,
        meter: metrics.Meter,
        logger: logs.Logger,
        arguments: bool,
        results: bool,
    ) -> None:
        self._tracer, self._logger = tracer, logger
        self._arguments, self._results = arguments, results
        self._spans: dict[ToolCall, trace.Span] = {}
        self.hooks: dict[str, Any] = {"listener": self._hear, "watcher": self._watch}
        self._duration = meter.create_histogram(
            "gen_ai.execute_tool.duration",
            "s",
            "Duration of tool calls, with their retries",
            explicit_bucket_boundaries_advisory=_BUCKETS,
        )
        self._calls = meter.create_counter("agentguard.calls", "{call}", "Calls, by outcome")
        self._events = meter.create_counter("agentguard.events", "{event}", "Retries and the like")
        self._cost = meter.create_counter("agentguard.cost", "{USD}", "What calls were charged")
        # A meter keeps the first callback of a name, so these belong to no one instrumentation.
        meter.create_observable_gauge(
            "agentguard.circuit.state", [_circuits], description="1 for the state it is in"
        )
        meter.create_observable_gauge(
            "agentguard.budget.remaining", [_budgets], description="What is left of each limit"
        )

    def stop(self) -> None:
        """Report no further calls."""
        global _current
        RUNTIME.detach(**self.hooks)
        if _current is self:
            _current = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    async def _watch(self, call: ToolCall, proceed: Handler) -> Any:
        attributes = self._attributes(call)
        if borrowed := _frameworks_span(call):
            borrowed.set_attributes(attributes)
        name = f"{attributes.get(_OPERATION, 'guard')} {call.tool_name}"
        span = self._spans[call] = borrowed or self._tracer.start_span(name, attributes=attributes)
        began, failure = RUNTIME.clock.now(), None
        try:
            value = await _inside(span, proceed, call)
            if self._results and (result := result_of(call, value)) is not NO_VALUE:
                span.set_attribute("gen_ai.tool.call.result", json.dumps(safe_copy(result)))
            return value
        except BaseException as error:
            failure = original(error)
            raise
        finally:
            del self._spans[call]
            end = functools.partial(self._end, call, span, not borrowed, failure, began)
            failure = None  # Its traceback leads back to this frame.
            await clean_up(call, end)

    async def _end(
        self, call: ToolCall, span: trace.Span, is_ours: bool, error: Any, began: float
    ) -> None:
        self._report_ending(call, span, error, RUNTIME.clock.now() - began)
        if is_ours:
            span.end()
        if call.attempt is not None:
            await call.attempt.when_finished(lambda *_: self._count_cost(call))

    def _attributes(self, call: ToolCall) -> dict[str, Any]:
        tenant, session = names_of(call.session)
        attributes = {
            _CALL_ID: call.call_id,
            "agentguard.tenant": tenant,
            "gen_ai.conversation.id": "" if session.startswith("~") else session,
        }
        if not call.tool.price.is_model_call:
            description = (namesake_of(call.tool.function).__doc__ or "").strip().partition("\n")[0]
            attributes |= {
                _OPERATION: "execute_tool",
                _TOOL_NAME: call.tool_name,
                "gen_ai.tool.type": "function",
                "gen_ai.tool.description": description,
                "gen_ai.tool.call.id": models_call_id(call) or "",
            }
        if self._arguments:
            attributes["gen_ai.tool.call.arguments"] = json.dumps(safe_copy(arguments_of(call)))
        return {name: value for name, value in attributes.items() if value}

    def _report_ending(
        self, call: ToolCall, span: trace.Span, error: BaseException | None, elapsed: float
    ) -> None:
        outcome, code = ending_of(call, error)
        ending = {"agentguard.outcome": outcome}
        if outcome == SUCCEEDED and code:
            ending["agentguard.answered_by"] = code
        labels = {_TOOL_NAME: call.tool_name}
        if outcome in _ERRORS:
            labels["error.type"] = ending["error.type"] = code
            # No message and no stack trace: either may quote an argument.
            span.set_status(trace.StatusCode.ERROR, code)
            if outcome == "refused":
                span.add_event("agentguard.refused", _figures_of(error) | {"code": code})
            self._logger.emit(
                event_name="gen_ai.execute_tool.exception",
                severity_number=logs.SeverityNumber.WARN,
                context=trace.set_span_in_context(span),
                attributes={**labels, "exception.type": type(error).__name__},
            )
        figures = {
            "agentguard.attempts": attempts_of(call),
            "agentguard.cost": to_dollars(cost_of(call)),
        }
        span.set_attributes({**ending, **figures})
        self._calls.add(1, labels | ending)
        if not call.tool.price.is_model_call:
            labels["gen_ai.tool.type"] = "function"
            self._duration.record(elapsed, labels, trace.set_span_in_context(span))

    async def _count_cost(self, call: ToolCall) -> None:
        if cost := cost_of(call):
            self._cost.add(to_dollars(cost), {_TOOL_NAME: call.tool_name})

    def _hear(self, event: Event) -> None:
        if tool := refused_early(event):
            code = event.data["code"]
            self._calls.add(
                1, {_TOOL_NAME: tool, "agentguard.outcome": "refused", "error.type": code}
            )
            trace.get_current_span().add_event(
                "agentguard.refused", {_TOOL_NAME: tool, "code": code}
            )
        if tool or event.name in IMPLIED_EVENTS:
            return
        self._events.add(1, {_TOOL_NAME: event.tool_name, "agentguard.event": event.name})
        if event.call is not None and (span := self._spans.get(event.call)):
            data = {k: v for k, v in event.data.items() if isinstance(v, str | int | float)}
            if "error" in data:
                data["error.type"] = str(data.pop("error")).partition(":")[0]
            span.add_event(f"agentguard.{event.name}", data)


@types.coroutine
def _inside(span: trace.Span, proceed: Handler, call: ToolCall) -> Generator[Any, Any, Any]:
    """Run the call with the span current only while it runs, so a stream's consumer is outside."""
    current = trace.set_span_in_context(span)
    steps = _steps(proceed(call))
    resume: Any = steps.send
    message: Any = None
    while True:
        token = context.attach(current)
        try:
            signal = resume(message)
        except StopIteration as done:
            return done.value
        finally:
            current = context.get_current()
            context.detach(token)
            message = None
        try:
            resume, message = steps.send, (yield signal)
        except BaseException as error:
            if collector.is_closing_us():  # Which may set no context variable.
                steps.close()
                raise
            resume, message = steps.throw, error


async def _steps(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def _frameworks_span(call: ToolCall) -> trace.Span | None:
    """Return the span that MCP, pydantic-ai or the Anthropic SDK has opened for this very call."""
    span = trace.get_current_span()
    known = getattr(span, "attributes", None) or {}
    is_same = known.get(_OPERATION) == "execute_tool" and known.get(_TOOL_NAME) == call.tool_name
    return span if is_same and _CALL_ID not in known and span.is_recording() else None


def _figures_of(error: BaseException | None) -> dict[str, Any]:
    state = vars(error) if isinstance(error, AgentGuardError) else {}
    return {name: value for name, value in state.items() if type(value) in (int, float)}


def _circuits(_: metrics.CallbackOptions) -> Iterator[metrics.Observation]:
    for name, tool in stats()["tools"].items() if _current else ():
        for state in _CIRCUIT_STATES if tool["circuit"] in _CIRCUIT_STATES else ():
            labels = {_TOOL_NAME: name, "agentguard.circuit.state": state}
            yield metrics.Observation(int(tool["circuit"] == state), labels)


def _budgets(_: metrics.CallbackOptions) -> Iterator[metrics.Observation]:
    if _current is None:
        return
    now = stats()
    owners = {name: tool["budgets"] for name, tool in now["tools"].items()} | {"": now["budgets"]}
    least: dict[tuple[str, ...], float] = {}
    for tool, budgets in owners.items():
        for budget in budgets:
            for resource, left in ({} if budget["left"] == UNKNOWN else budget["left"]).items():
                key = tool, budget["name"] or "", budget["per"], resource
                least[key] = min(left, least.get(key, left))
    names = _TOOL_NAME, *(f"agentguard.budget.{part}" for part in ("name", "per", "resource"))
    for labels, left in least.items():
        yield metrics.Observation(left, dict(zip(names, labels, strict=True)))
