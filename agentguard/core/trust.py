"""What a session trusts: the user's own words, and the results of tools that are marked so."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from agentguard._support.entries import current_session
from agentguard._support.prompts import users_words
from agentguard._support.trust import TrustedTexts
from agentguard.core.context import CURRENT


class Trust:
    """The two are bounded apart, so that no flood of results pushes out what the user said."""

    def __init__(self) -> None:
        self.said = TrustedTexts()
        self.returned = TrustedTexts()


def trust_of(session: Any) -> Trust:
    """Return the record that a session adds to."""
    state = session.owner.state
    trust: Trust = state.get(Trust) or state.setdefault(Trust, Trust())
    return trust


def is_trusted(session: Any, value: str | Decimal) -> bool:
    """Whether the value stands whole in what this session, or one around it, trusts."""
    while session is not None:
        trust = session.state.get(Trust)
        if trust is not None and (trust.said.holds(value) or trust.returned.holds(value)):
            return True
        session = session.parent
    return False


def trust_prompt(messages: Iterable[Any]) -> None:
    """Have the current session trust what the user wrote, unless a tool has started this run.

    Args:
        messages: The user's texts, or a conversation in OpenAI's or Anthropic's form.
    """
    if CURRENT.get() is None and (session := current_session()) is not None:
        for text in users_words([messages] if isinstance(messages, str) else messages):
            trust_of(session).said.add(text)
