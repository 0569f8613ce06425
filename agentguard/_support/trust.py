"""A bounded record of texts, which says whether a value stands whole in one of them."""

import collections
import re
import threading
from collections.abc import Iterator
from decimal import Decimal

from agentguard._support.tokens import is_whole, token_spans

MAX_CHARACTERS = 4_000_000
_CHARACTERS_PER_TEXT = 32  # So that many short texts are bounded too.
_MAX_PLACES = 32
_NUMBER = re.compile(r"-?(?:\d{1,40}|\d{1,3}(?:,\d{3}){1,12})(?:\.\d{1,40})?", re.ASCII)
_BARE_SITE = re.compile(r"https?://[^/?#]+")


class TrustedTexts:
    """The oldest texts go first. They are split into tokens only once something is looked up."""

    def __init__(self) -> None:
        self._texts: collections.OrderedDict[str, set[str | Decimal] | None]
        self._texts = collections.OrderedDict()
        self._tokens: collections.Counter[str | Decimal] = collections.Counter()
        self._size = 0
        self._unread: dict[str, None] = {}
        self._lock = threading.Lock()

    def add(self, text: str) -> None:
        """Remember a text, unless it is longer than the whole record."""
        with self._lock:
            if text in self._texts:
                self._texts.move_to_end(text)
            elif len(text) <= MAX_CHARACTERS:
                self._texts[text] = self._unread[text] = None
                self._size += len(text) + _CHARACTERS_PER_TEXT
            while self._size > MAX_CHARACTERS and len(self._texts) > 1:
                self._forget_oldest()

    def holds(self, value: str | Decimal) -> bool:
        if self._unread:
            self._index()
        if value in self._tokens:
            return True
        if not isinstance(value, str):
            return False
        return (_is_address(value) and value.lower() in self._tokens) or self._holds_phrase(value)

    def _holds_phrase(self, phrase: str) -> bool:
        words = {phrase[start:end] for start, end in token_spans(phrase)}
        if not words or not all(word in self._tokens for word in words):
            return False
        with self._lock:
            texts = [text for text, tokens in self._texts.items() if tokens and words <= tokens]
        for text in texts:
            start = -1
            for _ in range(_MAX_PLACES):
                if (start := text.find(phrase, start + 1)) < 0:
                    break
                if is_whole(text, start, start + len(phrase)):
                    return True
        return False

    def _index(self) -> None:
        with self._lock:
            for text in self._unread:
                written = {text[start:end] for start, end in token_spans(text)}
                self._texts[text] = tokens = {*written, *_other_spellings(written)}
                self._tokens.update(tokens)
            self._unread.clear()

    def _forget_oldest(self) -> None:
        text, tokens = self._texts.popitem(last=False)
        self._unread.pop(text, None)
        self._size -= len(text) + _CHARACTERS_PER_TEXT
        for token in tokens or ():
            self._tokens[token] -= 1
            if not self._tokens[token]:
                del self._tokens[token]


def _other_spellings(tokens: set[str]) -> Iterator[str | Decimal]:
    for token in tokens:
        if _is_address(token):
            yield token.lower()
        elif _NUMBER.fullmatch(token):
            yield Decimal(token.replace(",", ""))
        elif _BARE_SITE.fullmatch(token):
            yield token + "/"


def _is_address(token: str) -> bool:
    """Whether it is an e-mail address, in which case does not matter."""
    return "@" in token and token.isascii() and "/" not in token
