"""Turns a function and its checked keywords into a tool and its layers, in order."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from agentguard._support.locking import LOCK
from agentguard._support.parameters import Parameters
from agentguard.arguments import CustomValidators, OutputValidators, ValidateOutput, validation_of
from agentguard.core.body import Body, body_handler
from agentguard.core.callbacks import require_callable_from
from agentguard.core.layer import Handler, ResultCheck
from agentguard.core.pricing import FREE
from agentguard.core.runtime import RUNTIME
from agentguard.core.streams import Pump, item_handler
from agentguard.core.tool import Tool
from agentguard.core.wrappers import chain_of, guarded_function
from agentguard.errors import ConfigurationError
from agentguard.kit.admission import Admission, Repeats
from agentguard.kit.gates import Gate
from agentguard.kit.session_limits import SessionLimits
from agentguard.layers import permissions
from agentguard.layers.budget import Spending
from agentguard.layers.fallback import Fallback
from agentguard.layers.loop_detection import LoopGuard
from agentguard.layers.retry import Retry
from agentguard.layers.timeout import Deadline, Timeout

_CONTRADICTIONS = (
    ("at_most_once", "cache", "a result that expires or is evicted would run the tool again"),
    ("at_most_once", "fallback", "the fallback would act after an attempt that may have acted"),
)


class Chain:
    """A tool inside its layers. Each guarded function has one, which a test may assemble anew.

    Attributes:
        own: The checked keywords that it was guarded with.
        policy: Those of its policy.
        code: Its guarded function's, by which that is known.
    """

    code: Any = None
    own: Mapping[str, Any]
    policy: Mapping[str, Any]
    tool: Tool
    handler: Any
    exposure: int
    has_listeners: bool

    def __init__(
        self,
        function: Callable[..., Any],
        own: Mapping[str, Any],
        policy: Mapping[str, Any],
        id: str | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        self.body = Body(function)
        self._assemble(function, own, policy, id, parameters)
        with LOCK:
            self.tally = RUNTIME.tallies[self.tool.name]
            RUNTIME.chains.add(self)
        for override in tuple(RUNTIME.overrides):
            override(self)

    def reassemble(self, own: Mapping[str, Any], policy: Mapping[str, Any]) -> None:
        self._assemble(self.tool.function, own, policy, self.tool.id, self.tool.parameters)

    def assembly(self) -> tuple[Any, ...]:
        """Return what `restore` takes to put back the layers as they are now."""
        return self.own, self.policy, self.tool, self.handler, self.exposure, self.has_listeners

    def restore(self, assembly: tuple[Any, ...]) -> None:
        self.own, self.policy, self.tool, self.handler, self.exposure, self.has_listeners = assembly

    def __reduce__(self) -> tuple[Any, ...]:
        recipe = self.tool.function, dict(self.own), dict(self.policy), self.tool.id
        return Chain, recipe, {"code": self.code}

    def _assemble(
        self,
        function: Callable[..., Any],
        own: Mapping[str, Any],
        policy: Mapping[str, Any],
        id: str | None,
        parameters: Parameters | None,
    ) -> None:
        options = {**policy, **own}
        price = options.get("cost") or FREE
        once, has_retry_left = price.take_over_retries(function)
        defaults = {}
        if has_retry_left:  # They happen here instead, where the budgets see them.
            defaults = {"idempotent": True, "retry": Retry(100, 0.5, 60, on=has_retry_left)}
            if self.body.function is function:
                self.body.function = once
        tool = Tool.of(function, price, own, {**defaults, **policy}, id=id, parameters=parameters)
        _reject_contradictions(tool)
        checks = _result_checks(options)
        tool = dataclasses.replace(tool, validation=validation_of(tool), result_checks=checks)
        require_callable_from(tool, "the cost", *price.callbacks)
        layers = [layer for layer in _layers(tool) if layer]
        handler: Handler = (item_handler if tool.is_stream else body_handler)(tool, self.body)
        exposure = price.exposure
        for layer in reversed(layers):
            exposure |= getattr(layer, "exposure", 0)
            if not callable(handler := layer.wrap(handler, tool)):
                raise ConfigurationError(f"{type(layer).__name__}.wrap must return a handler")
        self.restore((own, policy, tool, handler, exposure, bool(options.get("on_event"))))


def _layers(tool: Tool) -> Iterator[Any]:
    """Yield the layers, outermost first, and something falsy for each one that is switched off."""
    get = tool.options.get
    own = get("layers") or ()
    per_attempt = [layer for layer in own if getattr(layer, "per_attempt", False)]
    inside = [layer for layer in per_attempt if not isinstance(layer, Gate)]
    gates = [*map(get, ("circuit_breaker", "rate_limit", "concurrency_limit")), *per_attempt]
    spending = Spending(get("budget") or (), tool)
    requesters = [gate.requester(tool) for gate in gates if isinstance(gate, Gate)]
    admission = Admission([*requesters, SessionLimits(), spending], tool, always_holds=bool(inside))
    trusting = get("trusted_result") and permissions.TrustResults()

    yield LoopGuard()  # Outside validation, so that it sees invalid calls too.
    yield tool.validation
    yield get("custom_validators") and CustomValidators(tool.options["custom_validators"])
    yield from (layer for layer in own if layer not in per_attempt)
    yield get("allow") and permissions.Permissions(tool)
    yield not tool.is_stream and get("redact")
    yield get("fallback") and Fallback(_fallbacks(tool), Admission([spending], tool).check)
    yield not tool.is_stream and trusting  # Its cached results count, and a fallback's do not.
    # The deadline starts here so that it covers waiting for a duplicate. Approval stops its clock.
    yield get("deadline") and Deadline(tool.options["deadline"])
    yield from map(get, ("cache", "at_most_once", "approval", "retry"))
    yield admission
    yield from inside
    yield inside and Repeats(admission)
    yield from (Pump(), get("redact"), trusting) if tool.is_stream else ()
    yield from tool.result_checks
    yield tool.price.layer
    yield tool.time_limit and Timeout(get("timeout"))


def _fallbacks(tool: Tool) -> list[Callable[..., Any]]:
    """Another model's `create` spends money just as the tool does, so it cannot run bare."""
    metering = {keyword: tool.options.get(keyword) for keyword in ("name", "cost", "budget")}
    return [
        guarded_function(Chain(other, metering, {}))
        if tool.price.covers(other) and chain_of(other) is None
        else other
        for other in tool.options["fallback"]
    ]


def _result_checks(options: Mapping[str, Any]) -> tuple[ResultCheck, ...]:
    validators = options.get("output_validators")
    checks = (
        validators and OutputValidators(validators),
        options.get("verify_response"),
        options.get("validate_output") and ValidateOutput(),
    )
    return tuple(check for check in checks if check)


def _reject_contradictions(tool: Tool) -> None:
    options = tool.options
    for first, second, reason in _CONTRADICTIONS:
        if options.get(first) and options.get(second):
            raise ConfigurationError(
                f"'{tool.name}' cannot have both {first} and {second}: {reason}"
            )
    for keyword in ("cache", "at_most_once"):
        if tool.is_stream and options.get(keyword):
            raise ConfigurationError(
                f"'{tool.name}' is a stream, whose items cannot be kept for a later call, so it "
                f"cannot have {keyword}; return a list instead"
            )
    for other in (tool.is_stream and options.get("redact") and options.get("fallback")) or ():
        if not (chain_of(other) and chain_of(other).tool.options.get("redact")):
            raise ConfigurationError(
                f"'{tool.name}' is a stream, so its redact= cannot reach a fallback's items; "
                "guard the fallback with redact= too"
            )
    if options.get("schema") is not None and options.get("validate_input") is False:
        raise ConfigurationError(f"'{tool.name}' has a schema, but validate_input=False")
