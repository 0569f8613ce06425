"""Judges a call's arguments by their rules, and refuses it or has a person asked."""

import operator
from collections.abc import Mapping
from typing import Any

from agentguard import kit
from agentguard.errors import PermissionDeniedError
from agentguard.kit import COLLECTIONS, NO_VALUE, Handler, Tool, ToolCall
from agentguard.layers.permissions.places import Place
from agentguard.layers.permissions.rules import Breach, as_rule

_MAX_DEPTH = 64


class Permissions:
    """The rules in one tool's `allow=`."""

    def __init__(self, tool: Tool) -> None:
        self._checks = [
            _Check(Place(text, tool), rule) for text, rule in tool.options["allow"].items()
        ]
        # The others must judge the values that the tool will get.
        self._checks.sort(key=lambda check: not check.rule.rewrites)
        for check in self._checks:
            kit.require_callable_from(tool, "a rule", *check.rule.callbacks)
        needs_session = any(check.rule.needs_session for check in self._checks)
        self.exposure = kit.lost_sessions.SCOPES if needs_session else 0

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        approval = tool.options.get("approval")
        asks = approval and approval.on_breach and not tool.observing
        once_approved = approval.hold(inner, tool) if approval and asks else None

        async def run(call: ToolCall) -> Any:
            if breaches := await self.examine(call):
                if once_approved:
                    call.breaches = tuple(breaches)
                    return await once_approved(call)
                for breach in breaches:
                    call.refuse(breach)
            return await inner(call)

        return run

    async def examine(self, call: ToolCall) -> list[PermissionDeniedError]:
        """Put the values on the call as they were judged, and return the breaches."""
        breaches: list[PermissionDeniedError] = []
        arguments = call.arguments
        for check in self._checks:
            place = check.place
            value = arguments.get(place.name)
            if value is not None and not place.is_default(value):
                judged = await check.judge(call, value, place.path, breaches, {}, 0)
                if judged is not value:
                    arguments[place.name] = judged
                    place.put(call, judged)
        return breaches


class _Check:
    def __init__(self, place: Place, given: Any) -> None:
        self.place = place
        self.rule = as_rule(given)
        self._given = given

    async def judge(
        self,
        call: ToolCall,
        value: Any,
        path: tuple[str, ...],
        breaches: list[PermissionDeniedError],
        seen: dict[tuple[int, int], tuple[Any, Any]],
        depth: int,
    ) -> Any:
        """Return the value as it was judged. What the caller passed is never changed."""
        if value is None:
            return None
        judged: Any
        if depth > _MAX_DEPTH:
            judged = Breach(value, "is circular, or nested too deeply")
        elif isinstance(value, COLLECTIONS) and not (path and hasattr(value, "_fields")):
            if (key := (id(value), len(path))) not in seen:  # Parts may be shared.
                items = [await self.judge(call, x, path, breaches, seen, depth + 1) for x in value]
                is_same = all(map(operator.is_, items, value))
                seen[key] = value, value if is_same else kit.with_items(value, items)
            return seen[key][1]
        elif not path:
            judged = await self.rule.judge(call, value, value)
        elif type(value) in kit.SCALARS:
            judged = Breach(value, "is not in a form in which it can be checked")
        else:
            part = self._part_of(call, value, path[0])
            if (
                judged := await self.judge(call, part, path[1:], breaches, seen, depth + 1)
            ) is part:
                return value
            if isinstance(value, Mapping):
                return {**value, path[0]: judged}
            return kit.with_fields(value, {path[0]: judged})
        if type(judged) is not Breach:
            return judged
        error = self._error(call, judged)
        if depth > _MAX_DEPTH:  # Nobody could be shown what it holds.
            raise error
        breaches.append(error)
        return value if call.tool.observing else judged.value

    def _part_of(self, call: ToolCall, record: Any, name: str) -> Any:
        if isinstance(record, Mapping):
            return record.get(name)
        if (part := getattr(record, name, NO_VALUE)) is not NO_VALUE:
            return part
        if self.place.is_declared or getattr(record, "model_extra", None) is not None:
            return None
        raise self.place.unknown(call.tool, name, list(kit.fields_of(record) or ()))

    def _error(self, call: ToolCall, breach: Breach) -> PermissionDeniedError:
        return PermissionDeniedError(
            f"'{call.tool_name}' was denied: its argument '{self.place.text}' {breach.reason}",
            tool_name=call.tool_name,
            parameter=self.place.text,
            rule=self._given,
            reason=breach.reason,
            value=breach.value,
        )
