"""The forms that a tool's responses take: text, a list, one sort of object or another.

Each form is learned apart, so whatever an outage sends during warm-up cannot loosen the shape of
the real answers.
"""

from collections.abc import Mapping
from typing import Any

from agentguard.verification import error_text
from agentguard.verification.comparison import DOUBT, confidence
from agentguard.verification.error_payloads import MAX_ENVELOPE_KEYS, Envelope
from agentguard.verification.findings import Finding, error_finding
from agentguard.verification.reported import has_flag
from agentguard.verification.shape import Shape
from agentguard.verification.values import KINDS, NULL, OBJECT, OTHER, STRING, a

TEXT, LOG, PAGE = "text", "log", "HTML page"
NOTICE, APOLOGY = "message without data", "message of failure"
EMPTY_BODY, EMPTY_OBJECT = "empty body", "empty object"
RECORDS = (OBJECT, "object (2)", "object (3)", "object (4)")
TEXTS = (TEXT, LOG, PAGE, APOLOGY, EMPTY_BODY)
KIND_OF = (
    {kind: kind for kind in KINDS if kind != STRING}
    | dict.fromkeys(TEXTS, STRING)
    | dict.fromkeys((*RECORDS, NOTICE, EMPTY_OBJECT), OBJECT)
)
"""Every form, and the type of a response that has it."""

LIKE_AN_OUTAGE = (NOTICE, APOLOGY, PAGE, EMPTY_BODY)
"""Forms that become normal by recurring between other responses, never by lasting."""

OUTAGE_DOUBT = 6
"""What looks like an outage needs less evidence than a change: 9 responses, by default."""

_DATA_RANK = 3
_RANKS = {NOTICE: 2, APOLOGY: 1, PAGE: 1, EMPTY_BODY: 0, EMPTY_OBJECT: 0, NULL: 0, OTHER: -1}
"""Forms that say less than data does. They are no evidence against a form that says more."""


def form_of(kind: str, value: Any, envelope: Envelope | None, known: Mapping[str, Shape]) -> str:
    if kind is OBJECT:
        return _form_of_object(value, envelope is not None and envelope.is_notice(), known)
    if kind is not STRING:
        return kind
    if not value:
        return EMPTY_BODY
    if error_text.is_page(value):
        return PAGE
    if error_text.is_output(value):
        return LOG
    return APOLOGY if error_text.is_apology(value) else TEXT


def _form_of_object(record: Mapping[Any, Any], is_notice: bool, known: Mapping[str, Shape]) -> str:
    """An object belongs with the first sort that it shares a required field with."""
    notices = known.get(NOTICE)
    if notices and record and record.keys() <= notices.fields.keys():
        return NOTICE
    for form in RECORDS:
        shape = known.get(form)
        if shape is None:
            continue
        if is_notice:
            if shape.required.issuperset(record):
                return form
        elif not record.keys().isdisjoint(shape.required) or not shape.has_fixed_keys():
            return form
    if is_notice:
        return NOTICE
    return next((form for form in RECORDS if form not in known), OBJECT) if record else EMPTY_OBJECT


def find_other_form(form: str, value: Any, known: Mapping[str, Shape]) -> Finding | None:
    """Weigh a form that is not yet normal against the forms that the tool has shown."""
    least_rank = _DATA_RANK if form == OTHER else min(_RANKS.get(form, _DATA_RANK) + 1, _DATA_RANK)
    rivals = {
        other: shape.seen
        for other, shape in known.items()
        if other != form and _RANKS.get(other, _DATA_RANK) >= least_rank
    }
    evidence = sum(rivals.values())
    is_more_text = form in (TEXT, LOG) and (TEXT in known or LOG in known)
    is_mostly_pages = form == PAGE and PAGE in known and known[PAGE].seen > evidence
    if not evidence or is_more_text or is_mostly_pages:
        return None
    usual = max(rivals, key=rivals.__getitem__)
    text = f"the response was {name(usual)} in {rivals[usual]} responses, now {name(form)}"
    if form in (*RECORDS, NOTICE) and usual in RECORDS and rivals[usual] >= 3:
        gone = [f"`{key}`" for key in sorted(known[usual].required) if key not in value]
        text += f" with {', '.join(gone[:5])} missing" if gone else ""
    doubt = OUTAGE_DOUBT if form in LIKE_AN_OUTAGE and form != EMPTY_BODY else DOUBT
    is_of_known_type = any(KIND_OF[other] == KIND_OF[form] for other in rivals)
    is_sure = form in (NOTICE, PAGE, EMPTY_BODY) or not (is_of_known_type or form == NULL)
    return Finding(text, confidence(evidence, doubt), is_failure=form != APOLOGY, is_sure=is_sure)


def find_complaint(form: str, value: Any, known: Mapping[str, Shape]) -> Finding | None:
    """Take a response that does not fit, and has the words of a failure, for an error."""
    if form == PAGE:
        if any(map(error_text.sounds_like_failure, error_text.headlines(value))):
            return Finding("the response reads as an HTML error page")
    elif form in (TEXT, APOLOGY):
        if TEXT not in known and LOG not in known and error_text.sounds_like_failure(value):
            what = "the response reads as an error message"
            return error_finding(what, error_text.shown_status(value), value)
    elif form in (*RECORDS, NOTICE) and len(value) <= MAX_ENVELOPE_KEYS and not has_flag(value):
        envelope = Envelope(value)
        required = known[form].required if form in known else frozenset()
        # A record that has only lost a field or two is still that record.
        is_record = required and 2 * len(value.keys() & required) >= len(required)
        if (envelope.is_bare() or not is_record) and envelope.sounds_like_failure():
            what = "the response reads as an error and lacks the usual fields"
            return error_finding(what, envelope.status(), envelope.message())
    return None


def name(form: str) -> str:
    return form if form == TEXT else a(OBJECT if form in RECORDS else form)
