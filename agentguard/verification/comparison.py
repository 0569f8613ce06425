"""Compare a response with a learned shape, changing nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from agentguard.verification.error_payloads import is_data_key
from agentguard.verification.findings import Finding
from agentguard.verification.shape import VARIANT_KEYS, Shape, is_name
from agentguard.verification.values import (
    BOOLEAN,
    LIST,
    MAX_DEPTH,
    MAX_FIELDS,
    MAX_ITEMS,
    NON_FINITE,
    NULL,
    NUMBER,
    OBJECT,
    OTHER,
    STRING,
    Allowance,
    a,
    classify,
)

MISSING, OUT_OF_SCALE = "missing", "out of scale"
_ONLY_UNUSUAL = (MISSING, NULL, NON_FINITE, OUT_OF_SCALE)

DOUBT = 13
"""Responses at which confidence in a rule is one half. The default threshold is passed at 20."""

LOOSE = 5
"""How many times more evidence is needed where a tool has already shown that it varies."""


@dataclass(slots=True)
class Change:
    """A way in which a response departs from all that came before."""

    path: str
    fault: str
    finding: Finding


def confidence(responses: float, doubt: float = DOUBT) -> float:
    """After n responses without an exception, the odds of an innocent one fall as 1/n."""
    return responses / (responses + doubt)


class Comparison(Allowance):
    """One pass over a response."""

    __slots__ = (
        "changes",
        "has_new_part",
        "is_new",
        "lacks_fields",
        "numbers",
        "responses",
        "visited",
    )

    def __init__(self, shape: Shape, value: Any) -> None:
        super().__init__()
        self.changes: dict[tuple[str, str], Change] = {}
        self.visited: set[Shape] = set()
        self.numbers: list[tuple[Shape, float]] = []
        """Numbers a little outside their range, which is to be widened."""
        self.is_new = False
        """Whether the shape has more to learn from the response than counts and ranges."""
        self.responses = shape.seen
        self.has_new_part = self.lacks_fields = False
        self._compare(shape, value, MAX_DEPTH)
        if self.has_new_part:
            self._excuse_other_sort()

    def _excuse_other_sort(self) -> None:
        """Damage takes away. Fields traded for a new structure are another sort of answer."""
        missing = [change.finding for change in self.changes.values() if change.fault == MISSING]
        gone = [finding for finding in missing if not finding.is_sure]
        for finding in gone if len(gone) > 1 else ():
            finding.confidence /= 2

    def _compare(self, shape: Shape, value: Any, depth: int) -> None:
        kind, value = classify(value)
        if kind not in shape.kinds:
            self._retyped(shape, kind)
            return
        if kind is NULL:
            return
        self.visited.add(shape)
        if kind is NUMBER:
            self._compare_number(shape, value)
        elif not depth or self.left <= 0:
            return
        elif kind is OBJECT:
            self._compare_object(shape, value, depth - 1)
        elif kind is LIST and value:
            self._compare_all(shape.items, value, depth - 1)

    def _compare_all(self, shape: Shape | None, values: Any, depth: int) -> None:
        if shape is None:
            self.is_new = True
            return
        for value in self.sample(values):
            self._compare(shape, value, depth)

    def _compare_object(self, shape: Shape, record: Mapping[Any, Any], depth: int) -> None:
        if shape.is_map or len(record) > MAX_FIELDS:
            if record:
                self._compare_all(shape.entries, list(islice(record.values(), MAX_ITEMS)), depth)
            self._compare_keys(shape, record)
            return
        fields = shape.fields
        required = shape.required
        for key in () if VARIANT_KEYS.isdisjoint(required) else VARIANT_KEYS & required:
            label = fields.get(key)
            if label and label.variants and label.is_new_variant(record.get(key)):
                # Another sort of record owes nothing to the sorts seen so far.
                self.is_new = True
                return
        self.left -= len(record)
        visit = self.visited.add
        entries = []
        for key, value in record.items():
            child = fields.get(key)
            cls = type(value)
            if child is None:
                if is_name(key):
                    self.is_new = True
                    self.has_new_part |= cls in (dict, list) and bool(value) and is_data_key(key)
                else:
                    entries.append(value)
            # Most of a response is plain scalars that fit, so they are settled without a call.
            elif (
                (cls is str and STRING in child.kinds)
                or (cls is bool and BOOLEAN in child.kinds)
                or (cls is int and child.scale.low <= value <= child.scale.high)
            ):
                visit(child)
            elif cls is dict and depth and self.left > 0 and OBJECT in child.kinds:
                visit(child)
                self._compare_object(child, value, depth - 1)
            elif value is not None or NULL not in child.kinds:
                self._compare(child, value, depth)
        if entries:
            self._compare_all(shape.entries, entries, depth)
        if not record.keys() >= required:
            self._compare_keys(shape, record)

    def _compare_keys(self, shape: Shape, record: Mapping[Any, Any]) -> None:
        required = shape.required
        if record.keys() >= required:
            return
        self.lacks_fields = True
        for key in sorted(key for key in required if key not in record):
            if child := shape.fields.get(key):
                seen = shape.seen - child.since
                evidence = seen / LOOSE if child.since else seen
                self._note(
                    child, MISSING, evidence, f"was present in {seen} responses, now missing"
                )

    def _compare_number(self, shape: Shape, number: float) -> None:
        scale = shape.scale
        if scale.low <= abs(number) <= scale.high or (not number and scale.has_zero):
            return
        decades = scale.decades_out(number)
        if not decades or shape.is_id():
            self.numbers.append((shape, number))
            return
        size = "larger" if decades > 0 else "smaller"
        text = f"is about 10^{abs(decades):.0f} times {size} than in any of {shape.seen} responses"
        self._note(shape, OUT_OF_SCALE, shape.seen, text)

    def _retyped(self, shape: Shape, kind: str) -> None:
        self.is_new = True
        # A field that has only been null, or what could not be read, has yet to show its type.
        if known := sorted(
            shape.kinds - {NULL, OTHER} if kind in (LIST, OBJECT) else shape.kinds - {NULL}
        ):
            # The cells of a table have no one type, unless long experience says so.
            is_loose = len(known) > 1 or shape.path.endswith("[][]")
            evidence = shape.seen / LOOSE if is_loose else shape.seen
            if not is_loose and kind is not NULL:
                # An innocent change of type is rare, so a field that is seldom filled soon counts.
                evidence = min(evidence * LOOSE, self.responses) if evidence >= 3 else evidence
            was = " or ".join(map(a, known))
            self._note(shape, kind, evidence, f"was {was} in {shape.seen} responses, now {a(kind)}")

    def _note(self, shape: Shape, fault: str, evidence: float, text: str) -> None:
        self.is_new = True
        # A field that came late has been absent before, whatever the baseline was saved as.
        is_breach = shape.is_declared and not (fault == MISSING and shape.since)
        # A key seen in a few responses may be a user's data, and proves nothing anyway.
        if (evidence >= 3 or is_breach) and (shape.path, fault) not in self.changes:
            subject = f"`{shape.path}`" if shape.path else "the response"
            finding = Finding(
                f"{subject} {text}",
                1.0 if is_breach else confidence(evidence),
                is_sure=shape.is_declared or fault not in _ONLY_UNUSUAL,
            )
            self.changes[shape.path, fault] = Change(shape.path, fault, finding)
