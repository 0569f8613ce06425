"""Checks and repairs the keyword arguments of a tool that has a JSON Schema instead of hints."""

import itertools
from collections.abc import Awaitable, Collection, Iterator, Mapping
from typing import Any

from agentguard._support.redaction import printable
from agentguard.arguments.intent import Intent, report
from agentguard.arguments.problems import (
    MAX_PROBLEMS,
    MISSING,
    UNEXPECTED,
    Fault,
    problems_of,
    validation_error,
)
from agentguard.arguments.repair import Repair, Repairs
from agentguard.arguments.shapes import Shape
from agentguard.core import settings
from agentguard.core.call import ToolCall
from agentguard.core.layer import Handler
from agentguard.core.origin import is_made_by_model
from agentguard.core.tool import Tool
from agentguard.errors import ConfigurationError


class ValidateBySchema:
    def __init__(self, name: str, schema: Mapping[str, Any], hidden: Collection[str] = ()) -> None:
        self._name = name
        try:
            import jsonschema
            import referencing
        except ImportError:
            raise ConfigurationError(
                f"'{name}' has a JSON Schema, which needs: pip install jsonschema"
            ) from None
        from agentguard.arguments.patterns import SCHEMA_FORMATS, with_ecma_patterns
        from agentguard.arguments.quick_schema import quick_test

        if not isinstance(schema, Mapping):
            raise settings.invalid("schema", "a JSON Schema", schema)
        dialect: Any = jsonschema.validators.validator_for(schema)
        try:
            dialect.check_schema(dict(schema), format_checker=SCHEMA_FORMATS)
        except jsonschema.SchemaError as error:
            problem = f"{error.json_path}: {printable(error.message)}"
            problem += f" ({printable(str(error.cause))})" if error.cause else ""
            raise ConfigurationError(f"the schema of '{name}' is invalid at {problem}") from None
        # With "$schema", a reference to the root would bring jsonschema's own class back.
        root = {key: value for key, value in schema.items() if key != "$schema"}
        # An empty registry, so that a `$ref` never makes us fetch a URL.
        self._validator = with_ecma_patterns(dialect)(root, registry=referencing.Registry())
        self._shape = Shape.of({"type": "object", **schema})
        self._fits = quick_test(schema)
        self._hidden = hidden

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        def run(call: ToolCall) -> Awaitable[Any]:
            self.examine(call)
            return inner(call)

        return run

    def examine(self, call: ToolCall) -> None:
        sent = call.inputs if call.args else call.kwargs
        sent = {name: value for name, value in sent.items() if name not in self._hidden}
        if self._fits(sent):
            return
        repairs: Repairs | None = [] if is_made_by_model(call) else None
        if (mended := self.check(sent, repairs, mend=not call.args)) is not sent:
            report(self._name, call, repairs or [])
            call.kwargs = {n: v for n, v in call.kwargs.items() if n in self._hidden} | mended

    def check(
        self, sent: dict[str, Any], repairs: Repairs | None = None, *, mend: bool = True
    ) -> dict[str, Any]:
        """Return the arguments, repaired if need be, or raise `ValidationError`.

        `repairs` is None unless a model sent them. It gets the repairs that were made.
        """
        if self._fits(sent):
            return sent
        faults = self._faults(sent)
        repair = Repair(mend=mend and bool(faults))
        mended: dict[str, Any] = repair.value(sent, self._shape)
        if mended is not sent:
            faults = [] if self._fits(mended) else self._faults(mended)
        if repairs is not None:
            known = self._shape.properties
            repairs += [(k, path if path[0] in known else ("*",)) for k, path in repair.made]
            if faults and mend:
                return self.check(Intent(repairs).value(mended, self._shape))
        if faults or repair.faults:
            problems = problems_of("", mended, self._shape, [*repair.faults, *faults])
            raise validation_error(self._name, problems)
        return mended

    def _faults(self, arguments: dict[str, Any]) -> list[Fault]:
        from referencing.exceptions import Unresolvable

        errors = self._validator.iter_errors(arguments)
        try:
            return list(itertools.islice((f for e in errors for f in _read(e)), MAX_PROBLEMS))
        except RecursionError:
            return [Fault((), "is nested too deeply")]
        except (OverflowError, ValueError):  # As `multipleOf` raises for infinity and NaN.
            return [Fault((), "holds a number that is too large, or not finite")]
        except Unresolvable as error:
            raise ConfigurationError(
                f"the schema of '{self._name}' refers to '{error.ref}', which it does not hold"
            ) from None


def _read(error: Any) -> Iterator[Fault]:
    """Word jsonschema's error from the schema alone, since its own message quotes the value."""
    path, keyword, rule = tuple(error.absolute_path), error.validator, error.validator_value
    if keyword == "required":
        yield from (Fault((*path, name), MISSING) for name in rule if name not in error.instance)
    elif keyword == "additionalProperties" and "patternProperties" not in error.schema:
        known = error.schema.get("properties", ())
        yield from (
            Fault((*path, name), UNEXPECTED) for name in error.instance if name not in known
        )
    elif keyword in ("anyOf", "oneOf") and error.context:
        yield from (fault for branch in error.context for fault in _read(branch))
    elif keyword in ("type", "enum", "const"):
        yield Fault(path)
    else:
        yield Fault(path, f"must satisfy {keyword}: {printable(str(rule), 100)}")
