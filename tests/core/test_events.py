"""Events and the log, with I3 and X3."""

import logging
import subprocess
import sys

import pytest
import structlog

from agentguard import (
    Budget,
    CircuitBreaker,
    ConfigurationError,
    ModelRetry,
    configure,
    feedback_for,
    guard,
)
from tests.support.kinds import Script, attempt


def test_listeners_hear_what_happened_in_order(kind, clock, events):
    own = []
    breaker = CircuitBreaker(failure_threshold=2, recovery_timeout=10)
    script = Script(OSError(), OSError(), "fine")
    tool = kind.guard(script, max_retries=1, circuit_breaker=breaker, on_event=[own.append])
    attempt(tool), attempt(tool)
    clock.advance(10)
    tool()
    assert [event.name for event in own] == [
        "retrying",
        "circuit_opened",
        "call_failed",
        "call_refused",
        "circuit_half_opened",
        "circuit_closed",
        "call_succeeded",
    ]
    assert events == own
    assert (own[3].tool_name, own[3].data["code"]) == ("tool", "circuit_open")


def test_configure_reaches_tools_that_are_already_decorated_and_can_be_undone():
    tool, seen = guard(lambda: 1), []
    configure(on_event=[seen.append])
    tool()
    configure(on_event=None)
    tool()
    assert [event.name for event in seen] == ["call_succeeded"]


def test_a_listener_that_raises_does_not_fail_the_call(kind, caplog):
    seen = []
    assert kind.guard(Script("fine"), on_event=[lambda event: 1 / 0, seen.append])() == "fine"
    assert len(seen) == 1
    assert "ZeroDivisionError" in caplog.text


def test_an_async_listener_is_refused():
    async def listen(event): ...

    with pytest.raises(ConfigurationError, match="plain functions"):
        configure(on_event=listen)


def test_a_success_logs_nothing_and_a_failure_goes_to_the_standard_logger(kind, caplog):
    caplog.set_level(logging.DEBUG, "agentguard")
    tool = kind.guard(Script("fine", OSError("down")))
    tool()
    assert caplog.records == []
    attempt(tool)
    [record] = caplog.records
    assert (record.name, record.levelname) == ("agentguard", "WARNING")
    assert "OSError: down" in record.getMessage()


def test_a_configured_structlog_gets_the_events(caplog):
    capture = structlog.testing.LogCapture()
    structlog.configure(processors=[capture])
    try:
        guard(lambda: 1, name="paid", cost=1, budget=Budget(max_cost=1))()
    finally:
        structlog.reset_defaults()
    [entry] = capture.entries
    assert (entry["event"], entry["tool"], entry["spent"]) == ("budget_alert", "paid", 1.0)
    assert caplog.records == []


def test_prints_nothing_opens_nothing_and_leaves_logging_alone():
    program = """
import logging, sys
import agentguard
assert not {"pydantic", "structlog", "tenacity", "asyncio"} & sys.modules.keys()
import structlog
touched = []
def audit(event, args):
    if event.startswith(("socket.", "sqlite3.")) or (event == "open" and "w" in str(args[1])):
        touched.append(event)
sys.addaudithook(audit)
@agentguard.guard(retry=agentguard.Retry(1, 0), timeout=20)
def tool(a: int): raise OSError
try: tool("1")
except OSError: pass
assert not touched and not logging.root.handlers and not structlog.is_configured()
"""
    done = subprocess.run([sys.executable, "-B", "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


@pytest.mark.parametrize(
    "text",
    [
        "cannot reach postgres://admin:HIDDEN@db.internal/orders",
        "cannot reach redis://:p@ssHIDDEN@db.internal/0",
        "401 with Authorization: Bearer HIDDEN123456",
        "headers {'x-api-key': 'HIDDEN value'}",
        'bad body {"password": "HIDDEN"}',
        "bad setting AWS_SECRET_ACCESS_KEY=HIDDEN",
        "incorrect key sk-proj-HIDDEN0123456789",
        "key AKIAHIDDEN0123456789 has expired",
        "token eyJhbGciOiJ9.HIDDEN.sig was refused",
        "500 for url 'https://api.test/v1/search?q=HIDDEN&page=2'",
        "No such file: '/home/HIDDEN user/notes.txt'",
        "cannot open /srv/HIDDEN/app.db: locked",
        r"cannot open C:\Users\HIDDEN\app.db",
        "first line\nHIDDEN on the second",
    ],
)
def test_credentials_and_paths_reach_neither_the_log_nor_the_model(text, caplog):
    error = attempt(guard(Script(RuntimeError(text)).body), "HIDDEN argument")
    assert str(error) == text
    assert "RuntimeError" in caplog.text
    assert "HIDDEN" not in caplog.text + feedback_for(error)


@pytest.mark.parametrize(
    "text", ["order 12/05/2024 and/or 3/4 not found", "max_tokens: 5 for https://api.test/v1/chat"]
)
def test_ordinary_words_are_not_redacted(text):
    assert text in feedback_for(RuntimeError(text))


def test_a_tools_text_cannot_steer_a_terminal_or_flood_the_model():
    feedback = feedback_for(RuntimeError("\x1b[2J" + "x" * 10**6))
    assert "\x1b" not in feedback
    assert len(feedback) < 500
    assert feedback_for(ModelRetry("Use an id.")) == "Use an id."
