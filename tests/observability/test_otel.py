import asyncio
import json
from types import SimpleNamespace

import pytest
from opentelemetry import trace
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import InMemoryLogRecordExporter, SimpleLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import generate_latest

from agentguard import (
    Budget,
    CircuitBreaker,
    Cost,
    RateLimiter,
    Toolbox,
    guard,
    run_agent,
    session,
)
from agentguard.agent import ToolRequest
from agentguard.observability.otel import instrument
from agentguard.testing import Fault, ScriptedModel, inject_faults
from tests.support.kinds import Gate, attempt, call, until


def find(x: int = 0):
    """Find a thing.

    At length.
    """
    return x


@pytest.fixture
def otel():
    spans, reader, logs = (
        InMemorySpanExporter(),
        InMemoryMetricReader(),
        InMemoryLogRecordExporter(),
    )
    providers = {
        "tracer_provider": TracerProvider(shutdown_on_exit=False),
        "meter_provider": MeterProvider([reader], shutdown_on_exit=False),
        "logger_provider": LoggerProvider(shutdown_on_exit=False),
    }
    providers["tracer_provider"].add_span_processor(SimpleSpanProcessor(spans))
    providers["logger_provider"].add_log_record_processor(SimpleLogRecordProcessor(logs))

    def points(name):
        data = reader.get_metrics_data()
        metrics = data.resource_metrics[0].scope_metrics[0].metrics if data else ()
        return [p for metric in metrics if metric.name == name for p in metric.data.data_points]

    with instrument(**providers):
        yield SimpleNamespace(
            providers=providers,
            tracer=providers["tracer_provider"].get_tracer("test"),
            spans=spans.get_finished_spans,
            logs=logs.get_finished_logs,
            points=points,
        )


def test_one_span_covers_a_call_and_its_retries(otel, kind, clock):
    tool = guard(kind.make(find), max_retries=2, cost=0.01)
    with session("chat", tenant="acme"), inject_faults(tool, Fault(ConnectionError, delay=3)):
        call(tool, 1)
    (span,) = otel.spans()
    assert (span.name, span.kind) == ("execute_tool find", trace.SpanKind.INTERNAL)
    assert span.status.is_ok
    attributes = dict(span.attributes)
    assert attributes.pop("agentguard.call.id")
    assert attributes == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "find",
        "gen_ai.tool.type": "function",
        "gen_ai.tool.description": "Find a thing.",
        "gen_ai.conversation.id": "chat",
        "agentguard.tenant": "acme",
        "agentguard.outcome": "succeeded",
        "agentguard.attempts": 2,
        "agentguard.cost": 0.02,
    }
    (event,) = span.events
    assert (event.name, event.attributes["error.type"]) == (
        "agentguard.retrying",
        "ConnectionError",
    )
    (duration,) = otel.points("gen_ai.execute_tool.duration")
    assert duration.sum == pytest.approx(clock.elapsed)
    assert (duration.explicit_bounds[0], duration.explicit_bounds[-1]) == (0.01, 81.92)
    assert otel.points("agentguard.cost")[0].value == 0.02


def test_a_refusal_is_an_event_with_its_figures(otel, clock):
    tool = guard(find, rate_limit=RateLimiter(calls_per_minute=1))
    tool()
    attempt(tool)
    span = otel.spans()[1]
    assert not span.status.is_ok and span.attributes["error.type"] == "rate_limited"
    assert dict(span.events[0].attributes) == {"code": "rate_limited", "retry_after": 60}
    outcomes = {
        p.attributes["agentguard.outcome"]: p.value for p in otel.points("agentguard.calls")
    }
    assert outcomes == {"succeeded": 1, "refused": 1}


def test_no_value_or_message_leaves_the_process(otel, kind, clock):
    def leaky(word: str):
        raise ValueError(f"cannot use {word}")

    attempt(kind.guard(leaky, max_retries=1, fallback=kind.make(leaky)), "private")
    attempt(kind.guard(leaky), "private")
    assert [span.attributes["error.type"] for span in otel.spans()] == [
        "fallbacks_failed",
        "ValueError",
    ]
    record = otel.logs()[1].log_record
    assert record.event_name == "gen_ai.execute_tool.exception"
    assert record.span_id == otel.spans()[1].context.span_id
    assert "private" not in "".join(item.to_json() for item in (*otel.spans(), *otel.logs()))


def test_arguments_and_results_are_opt_in_and_redacted(otel):
    with instrument(**otel.providers, arguments=True, results=True):
        guard(lambda user, password: {"token": "t", "n": 1})("me", "hunter2")
    (span,) = otel.spans()
    arguments = json.loads(span.attributes["gen_ai.tool.call.arguments"])
    assert arguments == {"user": "me", "password": "[redacted]"}
    assert json.loads(span.attributes["gen_ai.tool.call.result"]) == {"token": "[redacted]", "n": 1}


@pytest.mark.parametrize("timeout", [None, 30])
def test_the_tools_own_spans_are_children(otel, kind, timeout):
    with otel.tracer.start_as_current_span("request"):
        kind.guard(lambda: otel.tracer.start_span("query").end(), timeout=timeout)()
    query, ours, request = otel.spans()
    assert query.parent.span_id == ours.context.span_id
    assert ours.parent.span_id == request.context.span_id


async def test_a_streams_span_stays_out_of_its_consumer(otel, caplog):
    @guard
    async def stream():
        with otel.tracer.start_as_current_span("inner"):
            for _ in range(3):
                await asyncio.sleep(0)
                yield trace.get_current_span().name

    items = stream()
    with otel.tracer.start_as_current_span("consumer") as consumer:
        assert await anext(items) == "inner"
        assert trace.get_current_span() is consumer
    assert await asyncio.ensure_future(anext(items)) == "inner"
    await items.aclose()
    assert [span.name for span in otel.spans()] == ["consumer", "inner", "execute_tool stream"]
    assert not trace.get_current_span().is_recording() and not caplog.records


async def test_a_cancelled_call_ends_its_span_and_is_no_error(otel):
    task = asyncio.ensure_future(guard(asyncio.sleep)(60))
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    (span,) = otel.spans()
    assert span.status.is_ok and span.attributes["agentguard.outcome"] == "interrupted"


def test_carries_the_models_id_for_the_call(otel):
    Toolbox([find]).call("find", {}, call_id="call_7")
    assert otel.spans()[0].attributes["gen_ai.tool.call.id"] == "call_7"


def test_adds_to_a_frameworks_span_instead_of_repeating_it(otel):
    @guard
    def countdown(n: int):
        return n and countdown(n - 1)

    theirs = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "countdown"}
    with otel.tracer.start_as_current_span("tools/call", attributes=theirs):
        countdown(1)
    assert [(span.name, span.attributes["agentguard.attempts"]) for span in otel.spans()] == [
        ("execute_tool countdown", 1),
        ("tools/call", 1),
    ]


def test_made_up_tool_names_share_one_series(otel):
    for name in ("a", "b"):
        Toolbox([find]).call(name, {})
    (point,) = otel.points("agentguard.calls")
    assert (point.attributes["gen_ai.tool.name"], point.value) == ("(unknown)", 2)


def test_a_model_call_is_not_taken_for_a_tool(otel):
    run_agent(ScriptedModel(ToolRequest("find", {}), "Done", cost=0.5), Toolbox([find]), "Go")
    operations = [span.attributes.get("gen_ai.operation.name") for span in otel.spans()]
    assert operations == [None, "execute_tool", None]
    assert [point.count for point in otel.points("gen_ai.execute_tool.duration")] == [1]
    assert otel.points("agentguard.cost")[0].value == 1


def test_counts_a_cost_when_it_has_settled(otel):
    gate = Gate()
    attempt(guard(gate.hold, timeout=0.05, cost=Cost(1, actual=lambda value: 0.25)))
    assert len(otel.spans()) == 1
    gate.open()
    until(lambda: otel.points("agentguard.cost"))
    assert otel.points("agentguard.cost")[0].value == 0.25


def test_stopping_ends_the_spans(otel):
    instrument(**otel.providers).stop()
    guard(find)()
    assert not otel.spans()


def test_prometheus_gets_the_metrics_through_the_exporter():
    provider = MeterProvider([PrometheusMetricReader()], shutdown_on_exit=False)
    tool = guard(find, name="shown", cost=0.25, budget=Budget(1), circuit_breaker=CircuitBreaker(1))
    with instrument(meter_provider=provider), inject_faults(tool, OSError):
        attempt(tool)
        lines = [line for line in generate_latest().decode().splitlines() if '"shown"' in line]
    provider.shutdown()

    def value(name, label=""):
        (line,) = [line for line in lines if line.startswith(name + "{") and label in line]
        return float(line.rpartition(" ")[2])

    assert value("gen_ai_execute_tool_duration_seconds_count", 'error_type="OSError"') == 1
    assert value("agentguard_calls_total") == 1
    assert value("agentguard_cost_total") == 0.25
    assert value("agentguard_circuit_state", '"open"') == 1
    assert value("agentguard_budget_remaining") == 0.75
