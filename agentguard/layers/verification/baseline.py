"""What one tool usually returns, and when a change becomes the new normal."""

from dataclasses import dataclass, field
from typing import Any

from agentguard.core.locking import LOCK
from agentguard.layers.verification import error_text
from agentguard.layers.verification.comparison import DOUBT, MISSING, Change, Comparison, confidence
from agentguard.layers.verification.error_payloads import MAX_ENVELOPE_KEYS, Envelope
from agentguard.layers.verification.findings import Finding, error_finding
from agentguard.layers.verification.scale import Scale
from agentguard.layers.verification.shape import MAX_PATHS, Lesson, Shape
from agentguard.layers.verification.sightings import Sightings, digest
from agentguard.layers.verification.values import NULL, OBJECT, STRING, Allowance, a

ADOPT_AT = 3
"""The sighting at which an absence becomes normal. Any other change takes one more."""

FORM_DOUBT = 6
"""As `DOUBT`, for a response of an altogether other form. The default threshold is passed at 9."""

TEXT, LOG, PAGE, NOTICE = "text", "log", "HTML page", "message without data"
EMPTY_BODY, EMPTY_OBJECT = "empty body", "empty object"
RECORDS = (OBJECT, "object (2)", "object (3)", "object (4)")

_DATA_RANK = 3
_RANKS = {NOTICE: 2, PAGE: 1, EMPTY_BODY: 0, EMPTY_OBJECT: 0, NULL: 0}
"""Forms that say less than data does. They are no evidence against a form that says more."""

_LIKE_AN_OUTAGE = (NOTICE, PAGE, EMPTY_BODY)
"""Forms that become normal by recurring between other responses, never by lasting."""


@dataclass(slots=True)
class Baseline:
    """One tool's history.

    Each form of response (text, a list, one sort of object) has a shape of its own, so that
    whatever an outage sends during warm-up cannot loosen the shape of the real answers.
    """

    shapes: dict[str, Shape] = field(default_factory=dict)
    accepted: set[str] = field(default_factory=set)
    """The forms that are normal for this tool."""
    latency: Scale = field(default_factory=Scale)
    timed: int = 0
    room: int = MAX_PATHS
    sightings: Sightings = field(default_factory=Sightings)

    def responses(self) -> int:
        return sum(shape.seen for shape in self.shapes.values())

    def returns_logs(self) -> bool:
        logs, texts = self.shapes.get(LOG), self.shapes.get(TEXT)
        return logs is not None and (texts is None or 4 * logs.seen >= texts.seen)

    def odd_latency(self, elapsed_ms: float) -> str | None:
        if self.latency.low <= elapsed_ms <= self.latency.high or self.timed < DOUBT:
            return None
        if elapsed_ms > 10 * self.latency.high:
            return f"over 10 times slower than any of {self.timed} responses"
        if elapsed_ms < self.latency.low / 10 and not self.latency.has_zero:
            return f"over 10 times faster than any of {self.timed} responses"
        return None

    def add_latency(self, elapsed_ms: float) -> None:
        with LOCK:
            self.timed += 1
            self.latency.add(elapsed_ms)

    def review(
        self,
        kind: str,
        value: Any,
        envelope: Envelope | None,
        threshold: float,
        learn: bool,
        is_retry: bool,
    ) -> tuple[list[Finding], list[str]]:
        """Return what is unusual in a response, and the changes that it led us to adopt."""
        form = self._form_of(kind, value, envelope)
        shape = self.shapes.get(form)
        comparison = Comparison(shape, value) if shape else None
        if comparison and not comparison.is_new and form in self.accepted:
            if learn:
                self._count(comparison)
            return [], []

        changes = list(comparison.changes.values()) if comparison else []
        if form not in self.accepted:
            changes += self._other_form(form, kind, value)
        fits = comparison and not changes and not self._is_thin(form, value)
        if not fits and (error := self._complaint(form, kind, value, changes)):
            return [error, *(change.finding for change in changes)], []
        if not learn:
            return [change.finding for change in changes], []

        copy = Allowance().copy(value)
        content = digest(copy) if changes else 0
        with LOCK:
            self.sightings.clock += not is_retry
            strong = [change for change in changes if change.finding.confidence >= threshold]
            ripe = [] if is_retry else [c for c in strong if self._is_adopted(form, c, content)]
            if len(ripe) < len(strong):
                return [change.finding for change in changes], []
            self._learn(form, copy, ripe)
        if ripe:
            return [], [change.finding.text for change in ripe]
        return [change.finding for change in changes], []

    def _form_of(self, kind: str, value: Any, envelope: Envelope | None) -> str:
        if kind is STRING:
            if not value:
                return EMPTY_BODY
            if error_text.is_page(value):
                return PAGE
            return LOG if error_text.is_log(value) else TEXT
        if kind is not OBJECT:
            return kind
        notices = self.shapes.get(NOTICE)
        if (
            notices
            and value
            and len(value) <= len(notices.fields)
            and all(key in notices.fields for key in value)
        ):
            return NOTICE
        is_notice = envelope is not None and envelope.is_notice()
        for form in RECORDS:
            shape = self.shapes.get(form)
            if shape is None:
                break
            if is_notice:
                if shape.required.issuperset(value):
                    return form
            elif not value.keys().isdisjoint(shape.required) or _has_no_fixed_keys(shape):
                return form
        else:
            form = OBJECT
        return NOTICE if is_notice else form if value else EMPTY_OBJECT

    def _other_form(self, form: str, kind: str, value: Any) -> list[Change]:
        """Describe a response whose form is not among the accepted ones."""
        rank = _RANKS.get(form, _DATA_RANK)
        with LOCK:
            rivals = {
                other: shape
                for other, shape in self.shapes.items()
                if other != form and _RANKS.get(other, _DATA_RANK) >= min(rank + 1, _DATA_RANK)
            }
        evidence = sum(shape.seen for shape in rivals.values())
        own = self.shapes.get(form)
        is_prose = form in (TEXT, LOG) and not self.accepted.isdisjoint((TEXT, LOG))
        if not evidence or is_prose or (form == PAGE and own and own.seen > evidence):
            return []
        usual = max(rivals, key=lambda other: rivals[other].seen)
        text = f"the response was {_name(usual)} in {rivals[usual].seen} responses, now "
        if kind is OBJECT and value and usual in RECORDS:
            gone = ", ".join(
                f"`{key}`" for key in sorted(rivals[usual].required)[:5] if key not in value
            )
            text += f"{_name(form)} with {gone} missing" if gone and evidence >= 3 else _name(form)
        else:
            text += _name(form)
        return [Change("", form, Finding(text, confidence(evidence, FORM_DOUBT)))]

    def _is_thin(self, form: str, value: Any) -> bool:
        """Whether an object lacks fields, even if there is too little evidence to say so."""
        return form in RECORDS and not value.keys() >= self.shapes[form].required

    def _complaint(self, form: str, kind: str, value: Any, changes: list[Change]) -> Finding | None:
        """Take a response that does not fit, and has the words of a failure, for an error."""
        certainty = max((change.finding.confidence for change in changes), default=0.0)
        if kind is OBJECT and len(value) <= MAX_ENVELOPE_KEYS:
            envelope = Envelope(value)
            # A record that has only lost a field or two is still that record.
            shape = self.shapes.get(form)
            is_record = (
                shape
                and form in RECORDS
                and not envelope.is_bare()
                and 2 * len(value.keys() & shape.required) >= len(shape.required)
            )
            if not is_record and envelope.sounds_like_failure():
                what = "the response reads as an error and lacks the usual fields"
                return error_finding(what, envelope.status(), envelope.message(), certainty)
        elif form == PAGE and PAGE not in self.accepted:
            if any(map(error_text.sounds_like_failure, error_text.headlines(value))):
                return Finding("the response reads as an HTML error page", certainty)
        elif form == TEXT and error_text.sounds_like_failure(value):
            what = "the response reads as an error message"
            return error_finding(what, error_text.shown_status(value), value, certainty)
        return None

    def _count(self, comparison: Comparison) -> None:
        with LOCK:
            self.sightings.clock += 1
            for shape in comparison.visited:
                shape.seen += 1
            for shape, number in comparison.numbers:
                shape.scale.add(number)

    def _is_adopted(self, form: str, change: Change, content: int) -> bool:
        if change.fault == EMPTY_BODY and self.accepted.isdisjoint((TEXT, LOG)):
            return False
        key = (form, change.path, change.fault)
        if change.fault in _LIKE_AN_OUTAGE:
            return self.sightings.count_episode(key) >= ADOPT_AT
        needed = ADOPT_AT if change.fault in (MISSING, NULL, EMPTY_OBJECT) else ADOPT_AT + 1
        return self.sightings.count(key, content) >= needed

    def _learn(self, form: str, copy: Any, adopted: list[Change]) -> None:
        lesson = Lesson(self.room)
        shape = self.shapes.get(form) or Shape()
        lesson.teach(shape, copy)
        self.shapes[form], self.room = shape, lesson.room
        if (
            form not in _LIKE_AN_OUTAGE
            or adopted
            or self.sightings.count_episode((form, "", form)) > 1
        ):
            self.accepted.add(form)


def _has_no_fixed_keys(shape: Shape) -> bool:
    return all(child.since for key in shape.required if (child := shape.fields.get(key)))


def _name(form: str) -> str:
    return form if form == TEXT else a(OBJECT if form in RECORDS else form)
