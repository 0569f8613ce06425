"""Finds the whole words, numbers and addresses in what a person wrote."""

import re
from collections.abc import Iterator

_WIDE = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # Scripts that are written without spaces.
_BREAKS = r'\s<>"`\u201c\u201d\u00ab\u00bb\u2026\u3001\u3002\u300a-\u3011\uff01\uff08\uff09\uff0c\uff1a\uff1b\uff1f'  # noqa: E501
_CHUNK = re.compile(rf"[^{_BREAKS}]+")
_BREAK = re.compile(rf"[{_BREAKS}]")
# Inside a URL nothing divides, and a comma between digits is part of the number.
_DIVIDER = re.compile(
    r"(?<!\d),|,(?!\d)|[;|()\[\]{}]|(?<![\w/:.-])[A-Za-z]{1,20}:(?=[\w.+-]{1,64}@)"
    rf"|(?<=[{_WIDE}])(?=[A-Za-z0-9])|(?<=[A-Za-z0-9])(?=[{_WIDE}])"
)
_URL_START = re.compile(r"://|(?<=[A-Za-z])\.[A-Za-z]{2,24}/")
_OPENERS = "'*$\u20ac\u00a3\u00a5\u2018\u00bf\u00a1"
_CLOSERS = "'*.,;:!?\u2019\u20ac"
_PAIRS = {")": "(", "]": "[", "}": "{"}

Span = tuple[int, int]


def token_spans(text: str, start: int = 0, end: int | None = None) -> Iterator[Span]:
    """Yield where each token begins and ends, without the punctuation around it."""
    for chunk in _CHUNK.finditer(text, start, len(text) if end is None else end):
        first, last = chunk.span()
        if chunk[0].isascii() and chunk[0].isalnum():
            yield first, last
            continue
        url = _URL_START.search(text, first, last)
        for divider in _DIVIDER.finditer(text, first, url.start() if url else last):
            yield from _trimmed(text, first, divider.start())
            first = divider.end()
        yield from _trimmed(text, first, last)


def is_whole(text: str, start: int, end: int) -> bool:
    """Whether this stretch of the text cuts no token in two."""
    first = start
    while first and not _BREAK.match(text, first - 1):
        first -= 1
    last = found.start() if (found := _BREAK.search(text, end)) else len(text)
    return not any(a < start < b or a < end < b for a, b in token_spans(text, first, last))


def _trimmed(text: str, start: int, end: int) -> Iterator[Span]:
    token = text[start:end].lstrip(_OPENERS)
    start = end - len(token)
    token = token.rstrip(_CLOSERS)
    for _ in range(4):  # A bracket belongs to a URL only if it was opened there.
        if (last := token[-1:]) in _PAIRS and token.count(last) > token.count(_PAIRS[last]):
            token = token[:-1].rstrip(_CLOSERS)
    if token:
        yield start, start + len(token)
