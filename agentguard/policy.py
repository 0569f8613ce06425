"""`guard`'s keywords: their types, their checks, and `Policy`, which holds them for reuse."""

import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypedDict, Unpack

from agentguard._support.kinds import Kind, kind_of
from agentguard.core import settings
from agentguard.core.call import ToolCall
from agentguard.core.events import Listener, check_listeners
from agentguard.core.layer import Layer
from agentguard.core.pricing import Price
from agentguard.core.settings import Duration
from agentguard.errors import ConfigurationError
from agentguard.failures import Ignore
from agentguard.kit import Gate
from agentguard.layers.approval import Approval
from agentguard.layers.at_most_once import AtMostOnce
from agentguard.layers.budget import Budget
from agentguard.layers.cache import Cache
from agentguard.layers.circuit_breaker import CircuitBreaker
from agentguard.layers.concurrency_limit import ConcurrencyLimiter
from agentguard.layers.permissions import Rule, as_rule
from agentguard.layers.rate_limit import RateLimiter
from agentguard.layers.retry import Retry

if TYPE_CHECKING:
    from agentguard.verification import ResponseVerifier


class Options(TypedDict, total=False):
    """The keywords of `guard` and `Policy`. None switches off what a policy would switch on."""

    validate_input: bool
    schema: Mapping[str, Any] | None
    custom_validators: Sequence[Callable[[ToolCall], Any]] | None
    allow: Mapping[str, Rule | Callable[[Any], Any]] | None
    fallback: Callable[..., Any] | Sequence[Callable[..., Any]] | None
    cache: Cache | None
    at_most_once: bool | AtMostOnce | None
    approval: bool | Approval | None
    deadline: Duration | None
    retry: Retry | None
    max_retries: int | None
    circuit_breaker: CircuitBreaker | None
    rate_limit: RateLimiter | None
    concurrency_limit: ConcurrencyLimiter | None
    budget: Budget | Sequence[Budget] | None
    output_validators: Sequence[Callable[[ToolCall, Any], Any]] | None
    verify_response: "bool | ResponseVerifier | None"
    validate_output: bool
    timeout: Duration | None
    name: str | None
    cost: float | Decimal | Price | None
    idempotent: bool
    read_only: bool
    trusted_result: bool
    redact: bool | str | re.Pattern[str] | Sequence[str | re.Pattern[str]] | None
    polled: bool
    ignore: Ignore | Sequence[Ignore] | None
    injected: Sequence[str] | None
    layers: Sequence[Layer | Gate] | None
    on_event: Listener | Sequence[Listener] | None
    mode: Literal["enforce", "observe"]
    policy: "Policy | None"


class Policy:
    """`guard`'s keywords as one frozen value, for `guard(policy=...)`, where its own keywords win.

    Its limiters and budgets are shared by its tools. An unnamed breaker is for each tool alone.

    Raises:
        ConfigurationError: A keyword is misspelt, or its value is impossible.
    """

    __slots__ = ("options",)
    options: Mapping[str, Any]

    def __init__(self, **options: Unpack[Options]) -> None:
        checked = check_options("Policy", options)
        base = checked.pop("policy", None)
        merged = {**(base.options if base else {}), **checked}
        object.__setattr__(self, "options", MappingProxyType(merged))

    def replace(self, **changes: Unpack[Options]) -> "Policy":
        """Return a policy with these keywords changed. It shares the other layers with this one."""
        return Policy(**{"policy": self, **changes})  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name == "max_retries" and self.options.get("retry"):
            return self.options["retry"].max_retries
        if name in _CHECKS:
            return self.options.get(name)
        raise AttributeError(name)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError("a Policy is frozen; use replace()")

    def __copy__(self) -> "Policy":
        return self

    def __repr__(self) -> str:
        return f"Policy({', '.join(self.options)})"


def check_options(owner: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options in one form each: tuples for lists, and layer objects for `True`."""
    for name in options.keys() - _CHECKS.keys():
        raise settings.unknown_option(owner, name, list(_CHECKS))
    if options.get("retry") is not None and options.get("max_retries") is not None:
        raise ConfigurationError("give retry= or max_retries=, not both")
    if options.get("read_only") and options.get("idempotent") is False:
        raise ConfigurationError("a read_only tool is idempotent; leave out idempotent=False")
    checked = {
        name: None if value is None and name not in _NEVER_NONE else _CHECKS[name](name, value)
        for name, value in options.items()
    }
    if "max_retries" in checked:
        checked["retry"] = checked.pop("max_retries") or checked.get("retry")
    return checked


def _instance(cls: type, *, switch: bool = False) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        if switch and isinstance(value, bool):
            return cls() if value else None
        if not isinstance(value, cls) or isinstance(value, type):
            raise settings.invalid(name, f"{'True or ' * switch}a {cls.__name__}(...)", value)
        return value

    return check


def _each(check: Callable[[str, Any], Any]) -> Callable[[str, Any], tuple[Any, ...]]:
    return lambda name, value: tuple(check(name, item) for item in settings.several(value))


def _callback(arity: int | None) -> Callable[[str, Any], Any]:
    return lambda name, value: settings.callback(name, value, arity)


def _verifier(name: str, value: Any) -> Any:
    from agentguard.verification import ResponseVerifier

    return _instance(ResponseVerifier, switch=True)(name, value)


def _rules(name: str, value: Any) -> Any:
    if not isinstance(value, Mapping):
        raise settings.invalid(name, "a dict of rules by parameter", value)
    for text, rule in value.items():
        settings.text("each name in allow", text)
        as_rule(rule)
    return dict(value)


def _redaction(name: str, value: Any) -> Any:
    from agentguard.layers.redaction import Redaction

    return None if value is False else Redaction(() if value is True else settings.several(value))


def _ignored(name: str, value: Any) -> Any:
    if isinstance(value, type) or not callable(value):
        return settings.exception_types(name, value)[0]
    if kind_of(value) is not Kind.FUNCTION:
        raise settings.invalid(name, "Exception classes or a plain function", value)
    return settings.callback(name, value)


def _mode(name: str, value: Any) -> Any:
    if value not in ("enforce", "observe"):
        raise settings.invalid(name, "'enforce' or 'observe'", value)
    return value


def _own_layer(name: str, value: Any) -> Any:
    if type(value).__module__.startswith(("agentguard.layers.", "agentguard.verification.")):
        raise ConfigurationError(
            f"pass a {type(value).__name__} by its own keyword, not in layers="
        )
    return value if isinstance(value, Gate) else _instance(Layer)(name, value)


check_budgets = _each(_instance(Budget))

_NEVER_NONE = (
    "validate_input",
    "validate_output",
    "idempotent",
    "read_only",
    "trusted_result",
    "polled",
    "mode",
)
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "validate_input": settings.flag,
    "schema": _instance(Mapping),
    "custom_validators": _each(_callback(1)),
    "allow": _rules,
    "fallback": _each(_callback(None)),
    "cache": _instance(Cache),
    "at_most_once": _instance(AtMostOnce, switch=True),
    "approval": _instance(Approval, switch=True),
    "deadline": settings.seconds,
    "retry": _instance(Retry),
    "max_retries": lambda name, value: Retry(value),
    "circuit_breaker": _instance(CircuitBreaker),
    "rate_limit": _instance(RateLimiter),
    "concurrency_limit": _instance(ConcurrencyLimiter),
    "budget": check_budgets,
    "output_validators": _each(_callback(2)),
    "verify_response": _verifier,
    "validate_output": settings.flag,
    "timeout": settings.seconds,
    "name": settings.text,
    "cost": lambda name, value: value if isinstance(value, Price) else Price(value),
    "idempotent": settings.flag,
    "read_only": settings.flag,
    "trusted_result": settings.flag,
    "redact": _redaction,
    "polled": settings.flag,
    "ignore": _each(_ignored),
    "injected": _each(settings.text),
    "layers": _each(_own_layer),
    "on_event": lambda name, value: check_listeners(value),
    "mode": _mode,
    "policy": _instance(Policy),
}
