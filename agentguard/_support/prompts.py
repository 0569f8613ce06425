"""Finds what the user wrote in a conversation, for `Trusted()`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_RESULTS = ("tool_result", "_output")


def users_words(messages: Iterable[Any]) -> Iterator[str]:
    """Yield the text of the user's messages, which are plain text or in a provider's form.

    A tool can put content in the user's role, with its result or just after it. That is left out,
    and so are our own corrections, which may quote the model.
    """
    follows_a_tool = False
    for message in messages:
        if isinstance(message, str):
            yield message
            continue
        if not isinstance(message, Mapping):
            follows_a_tool = False
            continue
        content = message.get("content")
        blocks = content if isinstance(content, list | tuple) else [content]
        if message.get("role") == "tool" or any(map(_is_a_result, (message, *blocks))):
            follows_a_tool = True
        elif message.get("role") != "user":
            follows_a_tool = False
        elif not (follows_a_tool or message.get("is_correction")):
            yield from filter(None, map(_text_of, blocks))


def _is_a_result(block: Any) -> bool:
    return isinstance(block, Mapping) and str(block.get("type")).endswith(_RESULTS)


def _text_of(block: Any) -> str | None:
    if isinstance(block, Mapping) and block.get("type") in ("text", "input_text"):
        block = block.get("text")
    return block if isinstance(block, str) else None
