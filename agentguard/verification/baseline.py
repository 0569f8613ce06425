"""What one tool usually returns, and when a change becomes the new normal."""

from dataclasses import dataclass, field
from typing import Any

from agentguard._support.locking import LOCK
from agentguard.verification import forms
from agentguard.verification.comparison import DOUBT, MISSING, Change, Comparison, confidence
from agentguard.verification.error_payloads import Envelope
from agentguard.verification.findings import Finding
from agentguard.verification.forms import EMPTY_BODY, LIKE_AN_OUTAGE, LOG, TEXT
from agentguard.verification.scale import Scale
from agentguard.verification.shape import MAX_PATHS, Lesson, Shape
from agentguard.verification.sightings import Sightings, digest
from agentguard.verification.values import NULL, Allowance

ADOPT_AT = 3
"""The sighting at which an absence becomes normal. Any other change takes one more."""

_ABSENCES = (MISSING, NULL, forms.EMPTY_OBJECT)


@dataclass(slots=True)
class Baseline:
    """One tool's history. Responses are read without the lock, and learned from under it."""

    shapes: dict[str, Shape] = field(default_factory=dict)
    """A shape for each form. Replaced when a form is added, never changed."""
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
        *,
        learn: bool,
        is_retry: bool,
        is_piece: bool,
    ) -> tuple[list[Finding], list[str]]:
        """Return what is unusual in a response, and the changes that it led us to adopt."""
        known = self.shapes
        form = forms.form_of(kind, value, envelope, known)
        shape = known.get(form)
        changes: list[Change] = []
        is_familiar = False
        if shape:
            comparison = Comparison(shape, value)
            if not comparison.is_new and (form in self.accepted or len(known) == 1):
                if learn:
                    self._count(form, comparison)
                return [], []
            changes += comparison.changes.values()
            is_familiar = not comparison.lacks_fields
        if form not in self.accepted and (other := forms.find_other_form(form, value, known)):
            changes.append(Change("", form, other))

        findings = [change.finding for change in changes]
        if (changes or not is_familiar) and (error := forms.find_complaint(form, value, known)):
            # Never learned from, even while there is too little evidence to reject it.
            unfamiliar = 0.0 if shape else confidence(self.responses(), forms.OUTAGE_DOUBT)
            error.confidence = max([unfamiliar, *(finding.confidence for finding in findings)])
            return [error, *findings], []
        if is_piece:
            # A stream's last item often differs from the thousand before it.
            changes = [c for c in changes if c.path and c.fault not in _ABSENCES]
            findings = [change.finding for change in changes]
        if not learn:
            return findings, []
        strong = [change for change in changes if change.finding.confidence >= threshold]
        if self._try_to_learn(form, Allowance().copy(value), strong, is_retry) and strong:
            return [], [change.finding.text for change in strong]
        return findings, []

    def _count(self, form: str, comparison: Comparison) -> None:
        with LOCK:
            self.sightings.clock += 1
            if form not in self.accepted:
                self.sightings.count_episode((form, "", form))
            for shape in comparison.visited:
                shape.seen += 1
            for shape, number in comparison.numbers:
                shape.scale.add(number)

    def _try_to_learn(self, form: str, copy: Any, changes: list[Change], is_retry: bool) -> bool:
        """Learn from a response, unless one of its changes has yet to recur often enough."""
        if changes and is_retry:  # Or one call's retries would talk us into it.
            return False
        content = digest(copy) if changes else 0
        with LOCK:
            self.sightings.clock += 1
            verdicts = [self._has_lasted(form, change, content) for change in changes]
            if not all(verdicts):
                return False
            lesson = Lesson(self.room)
            shape = self.shapes.get(form) or Shape()
            lesson.teach(shape, copy)
            self.shapes, self.room = self.shapes | {form: shape}, lesson.room
            if (
                form not in LIKE_AN_OUTAGE
                or any(change.fault == form for change in changes)
                or self.sightings.count_episode((form, "", form)) > 1
            ):
                self.accepted.add(form)
        return True

    def _has_lasted(self, form: str, change: Change, content: int) -> bool:
        if change.fault == EMPTY_BODY and self.accepted.isdisjoint((TEXT, LOG)):
            return False
        key = (form, change.path, change.fault)
        if change.fault in LIKE_AN_OUTAGE:
            return self.sightings.count_episode(key) >= ADOPT_AT
        return self.sightings.count(key, content) >= ADOPT_AT + (change.fault not in _ABSENCES)
