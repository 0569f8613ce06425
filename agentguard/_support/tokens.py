"""Finds the whole words, numbers, paths and addresses in what a person wrote."""

import functools
import re
from collections.abc import Iterator

_MAX_CHUNK = 4096
_WIDE = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # Scripts that are written without spaces.
_BREAKS = (
    r'\s<>"`\u201c\u201d\u00ab\u00bb\u2014\u2026'
    r"\u3001\u3002\u300a-\u3011\uff01\uff08\uff09\uff0c\uff1a\uff1b\uff1f"
)
_CHUNK = re.compile(rf"[^{_BREAKS}]+")
_BREAK = re.compile(rf"[{_BREAKS}]")
_LINK = re.compile(r"\]\(")
_SLASH = re.compile(r"[/\\]")
_SCHEME = re.compile(r"(?<![A-Za-z0-9+.-])https?://")
# A comma between digits is part of the number.
_BETWEEN_WORDS = (
    rf"(?<!\d),|,(?!\d)|[;|]|(?<=[{_WIDE}])(?=[A-Za-z0-9])|(?<=[A-Za-z0-9])(?=[{_WIDE}])"
)
_AROUND_ADDRESSES = (
    rf"{_BETWEEN_WORDS}|[()\[\]]|(?<![\w:.-])[A-Za-z]{{1,20}}:(?=[\w.+-]{{1,64}}@)|['\u2019]s$"
)
_OPENERS = "([{'*#$\u20ac\u00a3\u00a5\u2018\u00bf\u00a1"
_CLOSERS = "'*.,;:!?\u2019\u20ac"
_PAIRS = {")": "(", "]": "[", "}": "{"}
_compiled = functools.cache(re.compile)  # Those with wide scripts would slow down the import.

Span = tuple[int, int]


def token_spans(text: str, start: int = 0, end: int | None = None) -> Iterator[Span]:
    """Yield where each token begins and ends, without the punctuation around it."""
    for chunk in _CHUNK.finditer(text, start, len(text) if end is None else end):
        if chunk[0].isascii() and chunk[0].isalnum():
            yield chunk.span()
        else:
            for first, last in _pieces(_LINK, text, *chunk.span()):
                yield from _tokens_in(text, first, last)


def is_whole(text: str, start: int, end: int) -> bool:
    """Whether this stretch of the text cuts no token in two."""
    before = text[max(0, start - _MAX_CHUNK) : start][::-1]
    after = text[end : end + _MAX_CHUNK]
    left, right = (len(_BREAK.split(side, maxsplit=1)[0]) for side in (before, after))
    spans = token_spans(text, start - left, end + right)
    is_seen_whole = max(left, right) < _MAX_CHUNK
    return is_seen_whole and not any(a < start < b or a < end < b for a, b in spans)


def _tokens_in(text: str, start: int, end: int) -> Iterator[Span]:
    """Nothing divides a path or a URL."""
    if slash := _SLASH.search(text, start, end):
        url = _SCHEME.search(text, start, slash.end() + 1)
        yield from _tokens_in(text, start, url.start()) if url else ()
        yield from _trimmed(text, url.start() if url else start, end)
        return
    divider = _compiled(_AROUND_ADDRESSES if text.find("@", start, end) >= 0 else _BETWEEN_WORDS)
    for first, last in _pieces(divider, text, start, end):
        yield from _trimmed(text, first, last)


def _pieces(divider: re.Pattern[str], text: str, start: int, end: int) -> Iterator[Span]:
    for found in divider.finditer(text, start, end):
        yield start, found.start()
        start = found.end()
    yield start, end


def _trimmed(text: str, start: int, end: int) -> Iterator[Span]:
    token = text[start:end].lstrip(_OPENERS)
    start = end - len(token)
    token = token.rstrip(_CLOSERS)
    for _ in range(4):  # A bracket belongs to a token only if it was opened there.
        if (last := token[-1:]) in _PAIRS and token.count(last) > token.count(_PAIRS[last]):
            token = token[:-1].rstrip(_CLOSERS)
    if token:
        yield start, start + len(token)
