"""Gives the verdict on an error. Every layer that goes by one asks here."""

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeGuard

from agentguard._support import frameworks
from agentguard.errors import (
    AgentGuardError,
    AnomalousResponseError,
    ConfigurationError,
    ModelRetry,
    ToolTimeoutError,
    UnexpectedModelBehavior,
    ValidationError,
)
from agentguard.failures import clients, replies
from agentguard.failures.chains import causes, handler_of, lineage_of, package_of, wrapped_by
from agentguard.failures.clients import Reading
from agentguard.failures.requests import may_be_about_a_request, request_behind
from agentguard.failures.verdict import VERDICTS, Effect, Failure, Outcome, Verdict, unwell
from agentguard.failures.waits import wait_asked_by

Ignore: TypeAlias = type[Exception] | Callable[[Exception], Any]

_REFUSED = Verdict(Outcome.REFUSED, Effect.UNLIKELY)
_INTERRUPTED = Verdict(Outcome.INTERRUPTED, Effect.UNLIKELY)
_ANSWERED = VERDICTS[Failure.REJECTED]
_UNANSWERED = (Failure.NO_ANSWER, Failure.TIMED_OUT)
_GRAVEST_FIRST = (Outcome.INTERRUPTED, Outcome.FAILED, Outcome.DECLINED, Outcome.REFUSED)
_TRANSPORTS = clients.PACKAGES | sys.stdlib_module_names | {"anyio", "aiohappyeyeballs"}


def judge(
    error: BaseException, now: float, ignore: Sequence[Ignore] = (), *, asks_a_model: bool = False
) -> Verdict:
    """Judge an error that a tool has raised.

    Args:
        error: As the tool raised it.
        now: In seconds since the epoch, for waits that are given as a moment.
        ignore: The tool's errors that are answers: classes, or predicates.
        asks_a_model: The tool is a model call, and so safe to repeat after a 5xx or a reset.
    """
    if isinstance(error, AgentGuardError) and not isinstance(error, ExceptionGroup):
        return _judge_ours(error)
    if not isinstance(error, Exception) or isinstance(error, ConfigurationError):
        return _INTERRUPTED
    if frameworks.is_control_flow(error):
        outcome = Outcome.DECLINED if frameworks.is_feedback(error) else Outcome.INTERRUPTED
        effect = Effect.NONE if frameworks.stops_before_acting(error) else Effect.UNLIKELY
        return _after_doubt(Verdict(outcome, effect), error)
    if isinstance(error, ModelRetry) or _is_ignored(error, ignore):
        return _after_doubt(_ANSWERED, error)
    if isinstance(error, ExceptionGroup):
        members = [judge(e, now, ignore, asks_a_model=asks_a_model) for e in error.exceptions]
        return _together(members)
    return _judge_theirs(error, now, asks_a_model)


def _judge_ours(error: AgentGuardError) -> Verdict:
    if _is_rejection(error) or (isinstance(error, ToolTimeoutError) and error.started):
        if (reading := clients.read(error)) and reading.failure is Failure.MISTAKE:
            return VERDICTS[Failure.MISTAKE].at_least(Effect.POSSIBLE)
        if error.is_failure:
            return unwell(Effect.POSSIBLE, getattr(error, "retry_after", None))
        return _ANSWERED.at_least(Effect.POSSIBLE)
    return unwell(Effect.POSSIBLE) if isinstance(error, UnexpectedModelBehavior) else _REFUSED


def _judge_theirs(error: Exception, now: float, asks_a_model: bool) -> Verdict:
    links = lineage_of(error)
    first, last, reading = _decisive(links)
    if len(links) == 1 and not asks_a_model and not may_be_about_a_request(error):
        return VERDICTS[reading.failure]._replace(retry_after=reading.wait)
    own = links[first : last + 1] + _transport_errors(links[last:], reading)
    waits = (wait_asked_by(link, now, is_throttled=False) for link in own)
    wait = next((wait for wait in (reading.wait, *waits) if wait is not None), None)
    failure = replies.refined(reading.failure, links[last], wait)
    if failure is Failure.THROTTLED and wait is None:
        wait = wait_asked_by(links[last], now, is_throttled=True)
    verdict = VERDICTS[failure]._replace(retry_after=wait)
    headers = replies.headers_of(links[last])
    if "false" in (headers.get("x-should-retry"), headers.get("stripe-should-retry")):
        verdict = verdict._replace(can_retry=False)

    request = request_behind(own)
    is_reset_or_5xx = failure is Failure.NO_ANSWER
    if asks_a_model or request.asks_a_model:
        is_harmless = is_reset_or_5xx or replies.status_of(links[last]) == 504
    else:
        is_harmless = is_reset_or_5xx and request.is_safe
    if is_harmless:
        verdict = verdict._replace(effect=Effect.UNLIKELY)
    elif request.was_redirected:
        verdict = verdict.at_least(Effect.UNLIKELY if request.is_safe else Effect.POSSIBLE)
    if first or request.was_sent_before:  # A tool's own error may follow other work.
        verdict = verdict.at_least(Effect.TURNED_AWAY)
    return _after_doubt(verdict, error, own)


def _decisive(links: list[BaseException]) -> tuple[int, int, Reading]:
    """Return the first link that says anything, the one that says most, and what that says."""
    found: tuple[int, int, Reading] | None = None
    is_meant = True
    for place, link in enumerate(links):
        is_meant = is_meant and (not place or link is wrapped_by(links[place - 1]))
        if found is not None and not (is_meant or _was_caught_by_a_client(link)):
            break
        if (reading := clients.read(link)) is None:
            continue
        is_a_look_up = reading.is_local and reading.failure in (Failure.BUG, Failure.MISTAKE)
        if is_a_look_up and (found is not None or not is_meant):  # It has been dealt with.
            continue
        found = place if found is None else found[0], place, reading
        if not reading.is_wrapper:
            break
        is_meant = True
    return found or (0, 0, Reading(Failure.UNKNOWN))


def _transport_errors(links: list[BaseException], reading: Reading) -> list[BaseException]:
    """Return the errors after the first that are only the client's own wrapping of it."""
    wrapping: list[BaseException] = []
    for outer, link in itertools.pairwise(links):
        # A timeout in connecting comes from the socket's own timeout, say.
        is_the_sockets = link is wrapped_by(outer) and isinstance(link, OSError)
        never_sent = is_the_sockets and reading.failure is Failure.NOT_SENT and not reading.is_local
        if isinstance(link, AgentGuardError) or not (never_sent or _was_caught_by_a_client(link)):
            break
        wrapping.append(link)
    return wrapping


def _was_caught_by_a_client(error: BaseException) -> bool:
    handler = handler_of(error)
    return handler is not None and package_of(handler) in _TRANSPORTS


def _after_doubt(
    verdict: Verdict, error: BaseException, judged: Sequence[BaseException] = ()
) -> Verdict:
    """Raise the effect if anything else in this attempt was sent and got no clear answer."""
    seen = {id(link) for link in judged}
    for link in causes(error):
        if id(link) in seen:
            continue
        if _is_rejection(link) or (isinstance(link, ToolTimeoutError) and link.started):
            return verdict.at_least(Effect.POSSIBLE)
        links = lineage_of(link)
        first, last, reading = _decisive(links)
        if first or isinstance(link, AgentGuardError):
            continue
        own = links[: last + 1] + _transport_errors(links[last:], reading)
        seen.update(map(id, own))
        request = request_behind(own)
        was_served = reading.failure is Failure.REDIRECTED or request.was_redirected
        is_unreadable = reading.failure is Failure.BUG and not reading.is_local
        if reading.failure in _UNANSWERED or was_served or is_unreadable:
            only_read = request.is_safe and reading.failure is not Failure.TIMED_OUT
            verdict = verdict.at_least(Effect.UNLIKELY if only_read else Effect.POSSIBLE)
    return verdict


def _together(verdicts: list[Verdict]) -> Verdict:
    outcomes = {verdict.outcome for verdict in verdicts}
    gravest = next(outcome for outcome in _GRAVEST_FIRST if outcome in outcomes)
    deciding = [verdict for verdict in verdicts if verdict.outcome is gravest]
    waits = [verdict.retry_after for verdict in deciding if verdict.retry_after is not None]
    return Verdict(
        gravest,
        max(Effect.UNLIKELY, *(verdict.effect for verdict in verdicts)),  # Others may have ended.
        all(verdict.can_retry for verdict in deciding),
        max(waits, default=None),
        all(verdict.suits_fallback for verdict in deciding),
        any(verdict.is_throttled for verdict in deciding),
    )


def _is_ignored(error: Exception, ignore: Sequence[Ignore]) -> bool:
    for rule in ignore:
        try:
            if isinstance(error, rule) if isinstance(rule, type) else rule(error):
                return True
        except Exception as problem:  # The tool's own error must still arrive.
            clients.note(error, f"ignore= failed with {type(problem).__name__}, so it was skipped.")
    return False


def _is_rejection(error: BaseException) -> TypeGuard[AnomalousResponseError | ValidationError]:
    is_output = isinstance(error, ValidationError) and error.stage == "output"
    return is_output or isinstance(error, AnomalousResponseError)
