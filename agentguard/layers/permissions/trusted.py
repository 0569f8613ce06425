"""The rule for values that came from the user, and the layer that adds a tool's results to them."""

import enum
import re
import unicodedata
from decimal import Decimal
from typing import Any

from agentguard import kit
from agentguard.kit import Handler, Tool, ToolCall
from agentguard.layers.permissions.rules import Breach, Rule

_WORD = re.compile(r"[^\W_]+")
_LOOKS_LIKE_A_PLACE = re.compile(r"\w[.@/]\w")
_ZERO_CENTS = re.compile(r"\.0{1,40}$")
_MAX_COMPARISONS = 20_000_000


class Trusted(Rule):
    """Passes a value that stands whole in what the session trusts.

    That is what `run.trust(...)` was given, the user's prompt, and the results of tools with
    `trusted_result=True`.
    """

    needs_session = True

    async def judge(self, call: ToolCall, value: Any, sent: Any) -> Any:
        if kit.is_trusted(call.session, sent if type(sent) is str else _spelt(sent)):
            return value
        return Breach(value, "did not come from the user or from a trusted tool")

    def __repr__(self) -> str:
        return "Trusted()"


class TrustResults:
    """Has the session trust a tool's results, except for what only echoes its arguments."""

    exposure = kit.lost_sessions.SCOPES

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        async def run(call: ToolCall) -> Any:
            if (session := call.session) is None:
                return await inner(call)
            # Before it runs, since the tool may change its arguments.
            sent = kit.texts_in(list(call.inputs.values()), with_reprs=True)
            echoes = _Echoes([text for text in sent if not kit.is_trusted(session, text)])
            value = await inner(call)
            record = kit.trust_of(session).returned
            for text in kit.texts_in(value):
                record.add(echoes.removed_from(text))
            return value

        return run


class _Echoes:
    """Knows arguments again after a tool has recased, trimmed, decoded, joined or wrapped them."""

    def __init__(self, arguments: list[str]) -> None:
        from urllib.parse import unquote

        text = " ".join(arguments)
        text = text if (decoded := unquote(text)) == text else f"{text} {decoded}"
        words = _words_of(text)
        self._words, self._letters = set(words), "".join(words)
        tokens = {text[start:end] for start, end in kit.token_spans(text)}
        self._places = {"".join(_words_of(t)) for t in tokens if _LOOKS_LIKE_A_PLACE.search(t)}
        self._work_left = _MAX_COMPARISONS

    def removed_from(self, text: str) -> str:
        kept, at = [], 0
        for start, end in kit.token_spans(text) if self._words else ():
            if self._is_one(text[start:end]):
                kept.append(text[at:start])
                at = end
        return " \0 ".join([*kept, text[at:]])

    def _is_one(self, token: str) -> bool:
        self._work_left -= len(self._letters) // 16 + len(self._places) * 16
        if self._work_left < 0:  # Too much to compare, and what is not compared is not trusted.
            return True
        words = _words_of(_ZERO_CENTS.sub("", token))
        letters = "".join(words)
        if self._words.issuperset(words) or letters in self._letters:
            return True
        return any(place in letters for place in self._places)


def _words_of(text: str) -> list[str]:
    """Without case or accents."""
    if not text.isascii():
        letters = unicodedata.normalize("NFKD", text)
        text = "".join(each for each in letters if not unicodedata.combining(each))
    return _WORD.findall(text.casefold())


def _spelt(value: Any) -> str | Decimal:
    if isinstance(value, enum.Enum):
        return _spelt(value.value)
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        number = Decimal(repr(value) if isinstance(value, float) else value)
        return number if number.is_finite() else ""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
