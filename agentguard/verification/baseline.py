"""What one tool usually returns, and when a change becomes the new normal."""

from dataclasses import dataclass, field
from typing import Any

from agentguard._support.locking import LOCK
from agentguard.verification import forms
from agentguard.verification.comparison import DOUBT, MISSING, Change, Comparison, confidence
from agentguard.verification.error_payloads import Envelope
from agentguard.verification.findings import Finding
from agentguard.verification.forms import EMPTY_BODY, LIKE_AN_OUTAGE, LOG, TEXT
from agentguard.verification.recurrences import Recurrences, digest
from agentguard.verification.scale import Scale
from agentguard.verification.shape import MAX_PATHS, Lesson, Shape
from agentguard.verification.values import LIST, NULL, OBJECT, OTHER, STRING, Allowance

ADOPT_AT = 3
"""The occurrence at which an absence becomes normal. Any other change takes one more."""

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
    recurrences: Recurrences = field(default_factory=Recurrences)
    is_declared: bool = False
    """Whether it was loaded, so that a form which it does not accept is a breach."""

    def responses(self) -> int:
        return sum(shape.seen for shape in self.shapes.values())

    def returns_output(self) -> bool:
        """Whether a good part of its texts are logs, code or listings, which may say anything."""
        if (logs := self.shapes.get(LOG)) is None:
            return False
        others = sum(s.seen for form, s in self.shapes.items() if form not in LIKE_AN_OUTAGE)
        return 5 * logs.seen >= others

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
        is_quoted: bool,
    ) -> tuple[list[Finding], list[str]]:
        """Return what is unusual in a response, and the changes that it led us to adopt.

        A response that `is_quoted` is a command's output or a file, which may take any form.
        """
        known = self.shapes
        form = forms.form_of(kind, value, envelope, known)
        shape = known.get(form)
        if kind is STRING and shape and form in self.accepted:  # Text has no parts to compare.
            if learn:
                with LOCK:
                    self.recurrences.clock += 1
                    shape.seen += 1
            return [], []
        changes: list[Change] = []
        is_familiar = False
        if shape:
            comparison = Comparison(shape, value)
            if not comparison.is_new and (
                form in self.accepted or (len(known) == 1 and form in LIKE_AN_OUTAGE)
            ):
                if learn:
                    self._count(form, comparison)
                return [], []
            changes += comparison.changes.values()
            is_familiar = not comparison.lacks_fields
        if form not in self.accepted and (other := self._find_other_form(form, value, is_quoted)):
            changes.append(Change("", form, other))

        findings = [change.finding for change in changes]
        may_complain = (changes or not is_familiar) and not is_quoted
        if may_complain and (error := forms.find_complaint(form, value, known)):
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

    def _find_other_form(self, form: str, value: Any, is_quoted: bool) -> Finding | None:
        finding = forms.find_other_form(form, value, self.shapes)
        if self.is_declared and self._excludes(form):
            text = finding.text if finding else f"the baseline does not accept {forms.name(form)}"
            return Finding(text, is_failure=form != forms.APOLOGY)
        if finding and is_quoted:
            finding.is_sure = False
            return finding if form in LIKE_AN_OUTAGE else None
        return finding

    def _excludes(self, form: str) -> bool:
        # What could not be read when the baseline was saved, such as a table, may be read now.
        if form in (LIST, OBJECT) and OTHER in self.accepted:
            return False
        # These are told apart by their wording alone, so a baseline that takes one takes all.
        if form in (TEXT, LOG, forms.APOLOGY) and not self.accepted.isdisjoint((TEXT, LOG)):
            return False
        # A tool of pages or messages is saved without accepting them, having had one long spell.
        is_usual = form in self.shapes and 2 * self.shapes[form].seen > self.responses()
        return not (is_usual and form in LIKE_AN_OUTAGE)

    def _count(self, form: str, comparison: Comparison) -> None:
        with LOCK:
            self.recurrences.clock += 1
            if form not in self.accepted:
                self.recurrences.count_episode((form, "", form))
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
            self.recurrences.clock += 1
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
                or self.recurrences.count_episode((form, "", form)) > 1
            ):
                self.accepted.add(form)
            if form in (TEXT, LOG, EMPTY_BODY) and self._has_text_that_may_be_empty():
                self.accepted.add(EMPTY_BODY)
        return True

    def _has_text_that_may_be_empty(self) -> bool:
        has_text = TEXT in self.shapes or LOG in self.shapes
        return has_text and EMPTY_BODY in self.shapes and not self.is_declared

    def _has_lasted(self, form: str, change: Change, content: int) -> bool:
        if change.fault == EMPTY_BODY and self.accepted.isdisjoint((TEXT, LOG)):
            return False
        key = (form, change.path, change.fault)
        if change.fault in LIKE_AN_OUTAGE:
            return self.recurrences.count_episode(key) >= ADOPT_AT
        return self.recurrences.count(key, content) >= ADOPT_AT + (change.fault not in _ABSENCES)
