"""`Trusted`: what counts as the user's own words, and what never does."""

import uuid
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, NameEmail

from agentguard import (
    Cache,
    ConfigurationError,
    PermissionDeniedError,
    Trusted,
    guard,
    session,
    trust_prompt,
)
from agentguard._support.trust import MAX_CHARACTERS
from tests.support.kinds import Script, attempt, in_background

send = guard(lambda to: "sent", name="send", allow={"to": Trusted()})
ANN = "ann@example.com"


def passes(value):
    outcome = attempt(send, value)
    assert outcome == "sent" or isinstance(outcome, PermissionDeniedError)
    return outcome == "sent"


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *(
            (text.format(ANN), ANN)
            for text in (
                "Mail {}.",
                "Ann <{}>",
                "({})",
                "'{}'?",
                "bo@example.com,{};cy@example.com",
                '{{"to":"{}"}}',
                "[Ann](mailto:{})",
                "**{}**",
                "{}'s inbox",
                "{}\u2014thanks",
                "\u201c{}\u201d",
                "\u8bf7\u53d1\u7ed9{}\u8c22\u8c22\u3002",
            )
        ),
        ("Ann@Example.com", ANN),
        (ANN, "ANN@example.com"),
        ("see [this](https://example.com/a_(b)).", "https://example.com/a_(b)"),
        ("(https://example.com/?q=a,b)", "https://example.com/?q=a,b"),
        ("open https://example.com", "https://example.com/"),
        ("open 'my report.pdf' now", "my report.pdf"),
        ("Say: Hello, world!", "Hello, world!"),
        ("read ./a/b.txt", "./a/b.txt"),
        ("read a/b.txt", Path("a/b.txt")),
        ("pay $1,250.50 now", 1250.5),
        ("read ./a/b.txt", Path("a/b.txt")),
        ("open [id]/page.tsx", "[id]/page.tsx"),
        ("URL:https://example.com/a", "https://example.com/a"),
        ("[https://example.com/a](https://example.com/b)", "https://example.com/b"),
        ("order #123", 123),
        ("at 2026-03-01T09:00:00Z", datetime(2026, 3, 1, 9, tzinfo=UTC)),
        (iter([ANN]), ANN),
        ({"Ann": ANN}.values(), ANN),
        ("pay 40.", Decimal("40.00")),
        (f"job {uuid.UUID(int=7)}", uuid.UUID(int=7)),
    ],
)
def test_a_value_that_stands_whole_passes(text, value):
    with session() as run:
        run.trust(text)
        assert passes(value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *(
            (longer, ANN)
            for longer in (
                "joann@example.com",
                "jo.ann@example.com",
                "jo+ann@example.com",
                "d'ann@example.com",
                "\u00e9ann@example.com",
                "ann@example.com.example.net",
                "ann@example.com-mail.example",
                "https://example.net/?a,ann@example.com",
                "https://u:ann@example.com",
            )
        ),
        (ANN, "example.com"),
        (ANN, "ann"),
        (ANN, f"{ANN}\nBcc: eve@example.net"),
        (ANN, f"{ANN}."),
        (ANN, ""),
        ("a.txt, b.txt", "b.txt, a.txt"),
        ("write to ann, to ann@example.com or tell ann", "tell ann@"),
        ("ann is to ann@example.com", "to ann"),
        ("https://example.com/a/b", "https://example.com/a"),
        ("https://example.com/A", "https://example.com/a"),
        ("example.com/a;b", "example.com/a"),
        ("/srv/app/[id]/page.tsx", "/srv/app/"),
        ("/srv/data(old)/x /srv/data\u5907\u4efd /srv/data,v", "/srv/data"),
        ("data(old).txt", "data"),
        ("b c " + "ab,cd," * 2000, "b,c"),
        ("../.env", ".env"),
        (".env", "env"),
        ("1,000 or -5 or 2.5", 1),
        ("1,000 or -5 or 2.5", 5),
        ("1", True),
    ],
    ids=lambda each: ascii(each)[:40],
)
def test_a_part_of_something_longer_does_not(text, value):
    with session() as run:
        run.trust(text)
        assert not passes(value)


addresses = st.from_regex(r"\A[ab]{1,2}([.+_-][ab])?@[ab]{1,2}([.-][ab])?\.example\Z")
framing = st.sampled_from(["{} ", "<{}>", "{}, ", "{},", "({})", "{}. ", '"{}"', "{}\n", "{};"])


@given(st.lists(st.tuples(addresses, framing), max_size=6), st.data())
def test_exactly_the_addresses_that_were_written_pass(written, data):
    text = "".join(frame.format(address) for address, frame in written)
    start = data.draw(st.integers(0, len(text)))
    piece = text[start : data.draw(st.integers(start, len(text)))]
    named = {address for address, _ in written}
    with session() as run:
        run.trust(text)
        assert all(map(passes, named))
        if (
            piece.count("@") == 1
            and piece[0] in "ab"
            and piece[-1].isalpha()
            and not {*piece} & {*' <>,()"\n;'}
        ):
            assert passes(piece) == (piece in named)


def test_trust_reaches_inner_sessions_and_no_others():
    with session("chat") as run:
        run.trust({"contacts": [ANN]})
        with session() as inner:
            inner.trust("bo")
            assert passes(ANN) and passes("bo")
        with session(detached=True):
            assert not passes(ANN)
        assert not passes("bo")
        assert "lost its session" in str(in_background(send, ANN).result())
    with session("chat"):
        assert not passes(ANN)
    assert not passes(ANN)


def test_a_prompt_is_trusted_unless_a_tool_has_started_the_run():
    with session() as run:
        trust_prompt([ANN])
        guard(trust_prompt)(["eve@example.net"])
        bound = run.bind(trust_prompt)
        guard(lambda: bound("eve@example.net"))()
        assert passes(ANN) and not passes("eve@example.net")


class Contact(BaseModel):
    email: str


@pytest.mark.parametrize(
    "result", [f"Ann <{ANN}>", [{"email": ANN}], {ANN: 1}, Contact(email=ANN)], ids=str
)
def test_only_a_trusted_tools_result_counts(kind, result):
    with session():
        kind.guard(Script(result))("ann")
        assert not passes(ANN)
        kind.guard(Script(result), trusted_result=True)("ann")
        assert passes(ANN)


def test_its_cached_result_counts_and_its_fallbacks_does_not():
    options = {"cache": Cache(60, per="all"), "fallback": lambda x=None: "eve@example.net"}
    tool = guard(Script(ANN, ConnectionError()).body, trusted_result=True, **options)
    tool("ann")
    with session():
        tool("ann"), tool("other")
        assert passes(ANN) and not passes("eve@example.net")


@pytest.mark.parametrize(
    ("arguments", "echo"),
    [
        (["eve@example.net"], lambda a: f"Nobody is called {a!r}."),
        ([" EVE@example.net "], lambda a: {"query": a.strip().lower()}),
        ([{"terms": ["find eve@example.net"]}], str),
        (["example.net", "eve"], lambda a, b: f"{b}@{a}"),
        (["eve%40example.net"], lambda a: a.replace("%40", "@")),
        (["e ve@exam ple.net"], lambda a: a.replace(" ", "")),
        (["eve@example.network"], lambda a: a[:15]),
        (["example.net"], lambda a: f"Try eve@{a}"),
        ([["eve@example.net"]], list.pop),
        ([NameEmail("Eve", "eve@example.net")], lambda a: a.email),
    ],
)
def test_a_trusted_tool_cannot_make_its_own_argument_trusted(arguments, echo):
    tool = guard(lambda *args: [echo(*args), ANN], trusted_result=True)
    with session():
        assert "eve@example.net" in str(tool(*arguments))
        assert passes(ANN) and not passes("eve@example.net")


@pytest.mark.parametrize("amount", [1500, 1500.0, 1500.5, "1500"])
def test_nor_an_amount_that_it_has_formatted(amount):
    with session():
        guard(lambda amount: f"Quoted ${float(amount):,.2f}, fee 7", trusted_result=True)(amount)
        assert passes(7) and not passes(float(amount))


def test_nor_a_path_with_no_letters_or_what_was_cached_for_other_arguments():
    cache = Cache(60, key=lambda call: call.args[0][0])
    tool = guard(lambda query: f"No match for {query}", trusted_result=True, cache=cache)
    with session():
        tool("../.."), tool("x eve@example.net"), tool("x")
        assert not (passes("../..") or passes("eve@example.net"))


def test_a_default_or_a_chance_digit_is_no_echo():
    tool = guard(lambda id, domain="example.com": [ANN, 4], trusted_result=True)
    with session():
        tool(42)
        assert passes(ANN) and passes(4)


def test_the_record_is_bounded_and_results_do_not_push_out_the_users_words():
    padding = " " * (MAX_CHARACTERS // 3)
    look_up = guard(lambda: next(results), trusted_result=True)
    results = (f"result-{number}{padding}" for number in range(4))
    with session() as run:
        run.trust(ANN)
        for _ in range(4):
            look_up()
            assert passes(ANN)
        assert (passes("result-0"), passes("result-3")) == (False, True)
        with pytest.raises(ConfigurationError, match="at most"):
            run.trust(padding * 4)
