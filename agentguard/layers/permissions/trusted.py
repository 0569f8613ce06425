"""The rule for values that came from the user, and the layer that adds a tool's results to them."""

import datetime
import enum
import os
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
_SHORT = 3  # So few letters are part of an argument by chance.
_MAX_COMPARISONS = 20_000_000


class Trusted(Rule):
    """Passes a value that stands whole in what the session trusts.

    That is what `run.trust(...)` was given, the user's prompt, and the results of tools with
    `trusted_result=True`.
    """

    needs_session = True

    async def judge(self, call: ToolCall, value: Any, sent: Any) -> Any:
        for spelling in (sent,) if type(sent) is str else _spellings(sent):
            if kit.is_trusted(call.session, spelling):
                return value
        return Breach(value, "did not come from the user or from a trusted tool")

    def __repr__(self) -> str:
        return "Trusted()"


class TrustResults:
    """Has the session trust a tool's results, except for what only echoes its arguments."""

    exposure = kit.lost_sessions.SCOPES

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        declared = tool.parameters.signature.parameters
        defaults = {name: parameter.default for name, parameter in declared.items()}
        # With a key of the user's, a cached result may echo some other call's arguments.
        has_own_key = getattr(tool.options.get("cache"), "key", None) is not None

        async def run(call: ToolCall) -> Any:
            if (session := call.session) is None:
                return await inner(call)
            # Before it runs, since the tool may change its arguments.
            given = [
                value for name, value in call.inputs.items() if value is not defaults.get(name)
            ]
            sent = kit.texts_in(given, with_reprs=True)
            echoes = _Echoes([text for text in sent if not kit.is_trusted(session, text)])
            value = await inner(call)
            record = kit.trust_of(session).returned
            for text in () if has_own_key and not call.attempts else kit.texts_in(value):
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
        for start, end in kit.token_spans(text):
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
        if self._words.issuperset(words) or (len(letters) > _SHORT and letters in self._letters):
            return True
        return any(place in letters for place in self._places)


def _words_of(text: str) -> list[str]:
    """Without case or accents."""
    if not text.isascii():
        letters = unicodedata.normalize("NFKD", text)
        text = "".join(each for each in letters if not unicodedata.combining(each))
    return _WORD.findall(text.casefold())


def _spellings(value: Any) -> tuple[str | Decimal, ...]:
    """Return how a person may have written what validation has made into this value."""
    if isinstance(value, enum.Enum):
        return _spellings(value.value)
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        number = Decimal(repr(value) if isinstance(value, float) else value)
        return (number,) if number.is_finite() else ()
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    if isinstance(value, os.PathLike):
        return text, f"{text}/", *(() if os.path.isabs(text) else (f"./{text}", f"./{text}/"))
    if isinstance(value, datetime.datetime):
        return text, value.isoformat(), value.isoformat().replace("+00:00", "Z")
    return (text, text.upper()) if type(value).__name__ == "UUID" else (text,)
