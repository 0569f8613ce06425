"""Turns checked keywords into a tool's layers, in order."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agentguard.arguments import (
    CustomValidators,
    OutputValidators,
    ValidateArguments,
    ValidateBySchema,
    ValidateOutput,
)
from agentguard.core.body import body_handler
from agentguard.core.callbacks import require_callable_from
from agentguard.core.events import Announce
from agentguard.core.layer import Handler, Layer, ResultCheck
from agentguard.core.pricing import FREE
from agentguard.core.streams import Pump, item_handler
from agentguard.core.tool import Tool
from agentguard.errors import ConfigurationError
from agentguard.layers.budget import Spending
from agentguard.layers.fallback import Fallback
from agentguard.layers.loop_detection import LoopGuard
from agentguard.layers.timeout import Deadline, Timeout

_VALIDATION = (ValidateArguments, ValidateBySchema)
_CONTRADICTIONS = (
    ("at_most_once", "cache", "a result that expires or is evicted would run the tool again"),
    ("at_most_once", "fallback", "the fallback would act after an attempt that may have acted"),
)


def assemble(tool: Tool, options: Mapping[str, Any]) -> None:
    """Set the tool's facts from the options, and compose its chains."""
    _reject_contradictions(tool, options)
    if options.get("injected"):
        tool.parameters = tool.parameters.with_injected(options["injected"])
    tool.price = options.get("cost") or FREE
    tool.idempotent = options.get("idempotent") or options.get("read_only", False)
    tool.polled = options.get("polled", False)
    tool.observing = options.get("mode") == "observe"
    tool.at_most_once = bool(options.get("at_most_once"))
    tool.has_fallback = bool(options.get("fallback"))
    tool.has_approval = bool(options.get("approval"))
    tool.ignore = options.get("ignore") or ()
    tool.listeners = options.get("on_event") or ()
    tool.attempt_limit = min(filter(None, map(options.get, ("timeout", "deadline"))), default=0.0)
    require_callable_from(tool, "the cost", *tool.price.callbacks)

    layers = [layer for layer in _layers(tool, options) if layer]
    tool.exposure = tool.price.exposure
    for layer in layers:
        tool.exposure |= getattr(layer, "exposure", 0)
    tool.result_checks = tuple(layer for layer in layers if isinstance(layer, ResultCheck))
    tool.chain = tool.full_chain = _compose(layers, tool)
    tool.after_error = None
    # The user's own layers are promised a single `wrap`, so with any of them there is one chain.
    if not tool.listeners and not options.get("layers"):
        _add_short_chain(tool, layers, options)


def _add_short_chain(tool: Tool, layers: list[Layer], options: Mapping[str, Any]) -> None:
    """Compose what a successful call needs if it has no session and no listener."""
    get = options.get
    idle = {Announce, LoopGuard} | (set() if get("budget") or get("cost") else {Spending})
    layers = [layer for layer in layers if type(layer) not in idle]
    tool.chain = _compose(layers, tool)
    if get("cache") and not get("custom_validators") and not get("schema"):
        tool.recall = options["cache"].shortcut(tool)


def _layers(tool: Tool, options: Mapping[str, Any]) -> Iterator[Any]:
    """Yield the layers, outermost first, and something falsy for each one that is switched off."""
    get = options.get
    own_layers = get("layers") or ()
    spending = Spending(get("budget") or (), tool)
    yield Announce()
    if get("validate_input", not tool.price.is_model_call):
        schema = get("schema")
        validation = ValidateArguments(tool) if schema is None else ValidateBySchema(tool, schema)
        tool.check_arguments = validation.examine
        yield validation
    yield get("custom_validators") and CustomValidators(options["custom_validators"])
    yield LoopGuard()
    yield from (layer for layer in own_layers if not getattr(layer, "per_attempt", False))
    yield get("fallback") and Fallback(options["fallback"], tool, spending)
    # The deadline starts here so that it covers waiting for a duplicate. Approval stops its clock.
    yield get("deadline") and Deadline(options["deadline"])
    yield from map(get, ("cache", "at_most_once", "approval", "retry"))
    yield from map(get, ("circuit_breaker", "rate_limit", "concurrency_limit"))
    yield spending
    yield from (layer for layer in own_layers if getattr(layer, "per_attempt", False))
    yield tool.is_stream and Pump()
    yield get("output_validators") and OutputValidators(options["output_validators"], tool)
    yield get("verify_response")
    yield get("validate_output") and ValidateOutput(tool)
    yield tool.price.layer
    yield (get("timeout") or get("deadline")) and Timeout(get("timeout"))


def _compose(layers: Sequence[Any], tool: Tool, inner: Handler | None = None) -> Handler:
    handler = inner or (item_handler(tool) if tool.is_stream else body_handler(tool))
    for layer in reversed(layers):
        handler = layer.wrap(handler, tool)
        if not callable(handler):
            raise ConfigurationError(f"{type(layer).__name__}.wrap must return a handler")
    return handler


def _reject_contradictions(tool: Tool, options: Mapping[str, Any]) -> None:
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
    if options.get("schema") is not None and options.get("validate_input") is False:
        raise ConfigurationError(f"'{tool.name}' has a schema, but validate_input=False")
