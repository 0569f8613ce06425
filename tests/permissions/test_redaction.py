"""`redact=`."""

import collections
import dataclasses
import re
import sqlite3

import pytest
from pydantic import BaseModel, Field, computed_field

from agentguard import ConfigurationError, guard
from tests.support.kinds import Script

KEY = "sk-" + "a1" * 12


@dataclasses.dataclass(frozen=True, slots=True)
class Note:
    text: str


class Account(BaseModel):
    api_key: str
    notes: list[Note]


class Login(BaseModel):
    code: str = Field(serialization_alias="password")

    @computed_field
    def link(self) -> str:
        return KEY


def row():
    with sqlite3.connect(":memory:") as database:
        database.row_factory = sqlite3.Row
        found = database.execute("select 'hunter2' as password, 'kept' as name").fetchone()
    database.close()
    return found


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (f"use {KEY} here", "use [redacted] here"),
        ("postgres://app:hunter2@db/x", "postgres://[redacted]@db/x"),
        ("a\n-----BEGIN PRIVATE KEY-----\nxyz\n-----END PRIVATE KEY-----\nb", "a\n[redacted]\nb"),
        (f"\u00e9 {KEY}".encode(), "\u00e9 [redacted]".encode()),
        (
            {"dbPassword": 1234, "next_page_token": "p2"},
            {"dbPassword": "[redacted]", "next_page_token": "p2"},
        ),
        ({KEY: ("card 4111-1111",)}, {"[redacted]": ("card [redacted]",)}),
        (
            Account(api_key="x", notes=[Note(KEY)]),
            Account(api_key="[redacted]", notes=[Note("[redacted]")]),
        ),
        (collections.namedtuple("Login", "user secret")("ann", "x"), ("ann", "[redacted]")),
        ('{"password": "a\\"b", "token": 7}', '{"password": "[redacted]", "token": "[redacted]"}'),
        ("Cookie: a=1; sid=b\nAPI_KEY=c\nd", "Cookie: [redacted]\nAPI_KEY=[redacted]\nd"),
        ("curl -H 'Authorization: Bearer abc'", "curl -H 'Authorization: [redacted]'"),
        (Login(code="x"), {"password": "[redacted]", "link": "[redacted]"}),
        (row(), {"password": "[redacted]", "name": "kept"}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_credentials_and_patterns_are_removed_wherever_they_are(kind, result, expected):
    before = repr(result)
    assert kind.guard(Script(result), redact=[re.compile(r"\d{4}-\d{4}")])() == expected
    assert repr(result) == before


def test_a_result_with_nothing_to_remove_is_the_same_object():
    result = {"max_tokens": 5, "notes": [Note("tea")], "has_password": True, "file": b"\xff"}
    result["text"] = 'The secretary: Ann. Basic responsibilities. {"next_page_token": "p2"}'
    result["others"] = [dict, Account.model_construct(notes=[])]
    assert guard(lambda: result, redact=True)() is result


def test_nothing_leads_back_to_the_original_and_an_iterator_is_not_used_up():
    circular = [KEY]
    circular.append(circular)
    assert guard(lambda: circular, redact=True)() == ["[redacted]", "[redacted]"]
    assert list(guard(lambda: iter([KEY, "b"]), redact=True)()) == ["[redacted]", "b"]


def test_a_fallbacks_result_is_redacted_too_or_the_guard_is_refused(kind):
    options = {"redact": True, "fallback": kind.make(Script(KEY))}
    if kind.is_stream:
        with pytest.raises(ConfigurationError, match="guard the fallback"):
            kind.guard(Script(ConnectionError()), **options)
        options["fallback"] = guard(options["fallback"], redact=True)
    assert kind.guard(Script(ConnectionError()), **options)() == "[redacted]"


@pytest.mark.parametrize("pattern", ["(", "a*", b"a", 7])
def test_a_pattern_that_cannot_work_is_refused(pattern):
    with pytest.raises(ConfigurationError, match="redact"):
        guard(redact=pattern)
