"""The `session` context manager."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from agentguard._support.entries import current_entry
from agentguard.core import settings
from agentguard.core.lost_sessions import (
    LIMITS_MODEL_CALLS,
    LIMITS_TOOL_CALLS,
    SCOPES,
    SCOPES_BY_TENANT,
)
from agentguard.core.session import Session
from agentguard.core.tool_lists import ToolList
from agentguard.core.usage import Usage
from agentguard.core.wrappers import tool_of
from agentguard.errors import ConfigurationError
from agentguard.layers.budget import Budget, usage_of
from agentguard.layers.concurrency_limit import ConcurrencyLimiter
from agentguard.layers.loop_detection import LoopDetector
from agentguard.layers.rate_limit import RateLimiter
from agentguard.policy import check_budgets


class _MeteredSession(Session):
    @property
    def usage(self) -> Usage:
        return usage_of(self)


@settings.checked
def session(
    id: str | None = None,
    *,
    tenant: str | None = None,
    budget: Budget | Sequence[Budget] | None = None,
    rate_limit: RateLimiter | None = None,
    concurrency_limit: ConcurrencyLimiter | None = None,
    deps: Any = None,
    loop_detector: LoopDetector | bool | None = None,
    approved: Iterable[str] | None = None,
    tools: Iterable[str | Callable[..., Any]] | None = None,
    transparent: bool = False,
    detached: bool = False,
) -> Session:
    """Return a context manager, sync or async, for the calls of one conversation, request or job.

    Sessions nest. A call is charged to every one around it, or to none, and an inner session
    inherits the tenant, the dependencies, the loop detector and the approvals.

    Args:
        id: Entering a session with the same tenant and id again continues its spend, until it has
            been idle for 30 days. Without an id, the session is forgotten when it ends.
        tenant: Whose calls these are, for layers with `per="tenant"`.
        budget: Limits every call in the session. It is this session's own, unless its `per=` says
            otherwise.
        rate_limit: Limits all the tools inside together. It too is this session's own, unless its
            `per=` says otherwise.
        concurrency_limit: The same, for how many run at once.
        deps: Anything that validators and tools need; they find it on `call.deps`.
        loop_detector: Watches all calls. By default only a model's are watched; False, none.
        approved: The `approval_id`s of calls that a person has approved.
        tools: The only tools that may run, as names or functions. An inner list can only narrow it.
        transparent: Share the cached results, at-most-once keys and loop history of the session
            around it. One with `approved` and no id, tenant or deps always does, so that resuming
            a call does not forget what has already been done.
        detached: Begin afresh, as if there were no session around it. It is for a long-lived
            worker that was started during a request.

    Raises:
        ConfigurationError: A setting is impossible. Entering it inside another tenant's session
            raises this too.
    """
    if loop_detector is not None:
        loop_detector = _detector(loop_detector)
    approvals: tuple[str, ...] = ()
    is_unnamed = id is None and tenant is None
    if transparent is not False and settings.flag("transparent", transparent) and not is_unnamed:
        raise ConfigurationError("a transparent session cannot have an id or a tenant of its own")
    if approved is not None:
        given = (approved,) if isinstance(approved, str) else approved
        approvals = tuple([settings.text("each of approved", item) for item in given])
        # Also with no approvals yet: a loop that resumes must see the same keys in every round.
        transparent = transparent or (is_unnamed and deps is None)
    budgets: tuple[Budget, ...] = ()
    if budget is not None:
        budgets = (budget,) if type(budget) is Budget else check_budgets("budget", budget)
    # A transparent one says nothing of who is calling, so it cannot make up for a lost one.
    reach = 0 if transparent and deps is None else SCOPES | SCOPES_BY_TENANT * (tenant is not None)
    for each in budgets:
        reach |= each.reach
    made = _MeteredSession(
        None if id is None else _name("id", id),
        None if tenant is None else _name("tenant", tenant),
        deps,
        budgets,
        loop_detector,
        approvals,
        transparent,
        detached is not False and settings.flag("detached", detached),
        reach,
    )
    if tools is not None:
        listed = tools if isinstance(tools, Iterable) and not isinstance(tools, str) else [tools]
        made.tool_lists = (ToolList(tool_of(entry) or entry for entry in listed),)
        made.reach |= LIMITS_TOOL_CALLS
    if rate_limit is not None:
        _limit(made, "rate_limit", rate_limit, RateLimiter)
        made.reach |= LIMITS_MODEL_CALLS * (rate_limit.max_tokens is not None)
    if concurrency_limit is not None:
        _limit(made, "concurrency_limit", concurrency_limit, ConcurrencyLimiter)
    return made


def current_session() -> Session | None:
    """Return the innermost session that has been entered, or None."""
    current: Session | None = current_entry().session
    return current


def _limit(limited: Session, keyword: str, limiter: Any, kind: type) -> None:
    if not isinstance(limiter, kind):
        raise settings.invalid(keyword, f"a {kind.__name__}(...)", limiter)
    limited.limiters += (limiter,)
    limited.is_limited = True
    limited.reach |= LIMITS_TOOL_CALLS


def _detector(value: Any) -> LoopDetector | bool:
    if not isinstance(value, LoopDetector | bool):
        raise settings.invalid("loop_detector", "a LoopDetector(...) or False", value)
    return LoopDetector() if value is True else value


def _name(keyword: str, value: Any) -> str:
    """Ids often come as integers or UUIDs, and mean the same as their text."""
    is_id = type(value) is int or type(value).__name__ == "UUID"
    return settings.text(keyword, str(value) if is_id else value)
