"""Words a validator's findings for people and models, without the values, which may be secret."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from agentguard._support.redaction import printable
from agentguard.arguments.shapes import Shape
from agentguard.errors import ValidationError

Path: TypeAlias = tuple[Any, ...]

MISSING = "is missing"
UNEXPECTED = "is not expected"
MAX_PROBLEMS = 100
_MAX_IN_MESSAGE = 10


class Fault(NamedTuple):
    """Something wrong at a place in a value."""

    path: Path
    rule: str = ""
    """The rule that it breaks, or "" if it is of the wrong type."""


class Problem(NamedTuple):
    field: str
    expected: str
    got: str
    rule: str = ""

    def sentence(self, noun: str) -> str:
        subject = f"{noun} '{self.field}'" if self.field else noun
        if self.rule == MISSING:
            return f"{subject} is missing, expected {self.expected}"
        if self.rule == UNEXPECTED and self.expected == "none":
            return f"{subject} is not expected; there are no names to give, so send {{}}"
        if self.rule == UNEXPECTED:
            return f"{subject} is not expected; the names are {self.expected}"
        return f"{subject} {self.rule or f'expected {self.expected}, got {self.got}'}"

    def details(self) -> dict[str, str]:
        details = {"field": self.field, "expected": self.expected, "got": self.got}
        return (
            details | {"rule": self.rule} if self.rule not in ("", MISSING, UNEXPECTED) else details
        )


def missing(field: str, expected: str) -> Problem:
    return Problem(field, expected, "nothing", MISSING)


def unexpected(field: str, value: Any, known: Iterable[str]) -> Problem:
    return Problem(printable(field, 60), ", ".join(known) or "none", type_name(value), UNEXPECTED)


def type_name(value: Any) -> str:
    return "None" if value is None else type(value).__name__


def problems_of(name: str, value: Any, shape: Shape, faults: Iterable[Fault]) -> list[Problem]:
    """Return one problem for each place, and none for a place that has a more exact one inside."""
    found: dict[str, Problem] = {}
    for fault in faults:
        problem = _locate(name, value, shape, fault)
        if problem.field not in found or (problem.rule and not found[problem.field].rule):
            found[problem.field] = problem
        if len(found) >= MAX_PROBLEMS:
            break
    if len(found) < 2:
        return list(found.values())
    return [
        problem
        for field, problem in found.items()
        if problem.rule or not any(other.startswith((f"{field}.", f"{field}[")) for other in found)
    ]


def validation_error(
    tool_name: str, problems: Sequence[Problem], *, stage: str = "input", noun: str = ""
) -> ValidationError:
    noun = noun or ("argument" if stage == "input" else "result")
    sentences = [problem.sentence(noun) for problem in problems[:_MAX_IN_MESSAGE]]
    if len(problems) > _MAX_IN_MESSAGE:
        sentences.append(f"and {len(problems) - _MAX_IN_MESSAGE} more")
    return ValidationError(
        "; ".join(sentences),
        tool_name=tool_name,
        errors=[problem.details() for problem in problems[:MAX_PROBLEMS]],
        stage=stage,
        is_failure=stage == "output",
    )


def _locate(field: str, value: Any, shape: Shape, fault: Fault) -> Problem:
    for position, step in enumerate(fault.path, 1):
        is_last = position == len(fault.path)
        if isinstance(value, list | tuple) and isinstance(step, int):
            field, shape = f"{field}[{step}]", shape.item(step)
            if step >= len(value):
                return missing(field, shape.description)
            value = value[step]
        elif is_last and fault.rule == MISSING:
            return missing(_member(field, step), shape.member(step).description)
        elif isinstance(value, dict) and step in value:
            if is_last and fault.rule == UNEXPECTED:
                return unexpected(_member(field, step), value[step], sorted(shape.properties))
            # The keys of a map are data too, so only names that the schema knows are shown.
            field = _member(field, step) if step in shape.properties else f"{field}[*]"
            value, shape = value[step], shape.member(step)
        elif step == "[key]":
            return Problem(field, "a valid key", "another key", "has a key of the wrong form")
        elif step in shape.properties:
            field, value, shape = (
                _member(field, step),
                getattr(value, step, None),
                shape.member(step),
            )
        # Any other step is the label of a union's alternative, and no place in the value.
    got = type_name(value)
    if not fault.rule and any(type(choice) is type(value) for choice in shape.choices):
        got = f"another {got}"
    return Problem(field, shape.description, got, fault.rule)


def _member(field: str, name: Any) -> str:
    return f"{field}.{name}" if field else str(name)
