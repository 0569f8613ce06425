"""Finds out what a failed request was, and whether others went before it.

Many clients leave that off their errors, so it is also read from their frames in the traceback.
"""

import re
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from agentguard._support.frameworks import lineage
from agentguard.failures.chains import attribute, package_of
from agentguard.failures.clients import HTTP_PACKAGES

_SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE"})
_METHODS = _SAFE_METHODS | {"POST", "PUT", "PATCH", "DELETE"}
_FOLLOWS_REDIRECTS = ("resolve_redirects", "http_error_302")
_MODEL_SDKS = frozenset({"openai", "anthropic", "groq", "litellm", "mistralai", "cohere", "ollama"})
_MODEL_ENDPOINT = re.compile(
    r"(?:/completions|/v1/messages|/responses|/embeddings|[gG]enerateContent|[eE]mbedContents?"
    r"|/model/.+/(?:converse|invoke)[\w-]*)(?:\?|$)"
)
_MODEL_OPERATIONS = ("Converse", "InvokeModel")


class Request(NamedTuple):
    """What is known of a request.

    Attributes:
        is_safe: Its method is one that only reads.
        asks_a_model: It has no effect but its cost.
        was_redirected: An earlier request was served, and led to this one.
        was_sent_before: The client had tried already, and how that ended is not known.
    """

    is_safe: bool
    asks_a_model: bool
    was_redirected: bool
    was_sent_before: bool


def may_be_about_a_request(error: BaseException) -> bool:
    """False for a built-in error that holds nothing, and that no client has raised."""
    if type(error).__module__ != "builtins" or vars(error):
        return True
    return not _packages_behind(error).isdisjoint(HTTP_PACKAGES | _MODEL_SDKS)


def request_behind(links: Sequence[BaseException]) -> Request:
    """Describe the request that these errors, each made from the next, are about."""
    requests: list[Any] = []
    history: list[Any] = []
    was_redirected = False
    for link in links:
        response = attribute(link, "response")
        requests += [attribute(owner, "request") for owner in (link, response)]
        requests.append(attribute(link, "request_info"))
        history += _history_of(link) + _history_of(response)
        for function, names in _client_frames(link):
            was_redirected |= function in _FOLLOWS_REDIRECTS
            requests += [names, *map(names.get, ("request", "req", "request_dict"))]
            for owner in (names, names.get("retries"), names.get("redirect_settings")):
                history += _history_of(owner)
    requests += history + [
        attribute(e, name) for e in history for name in ("request", "http_request")
    ]
    methods = {_method_of(request) for request in requests if request is not None} & _METHODS
    if any(map(_was_rewritten, requests)):
        methods, was_redirected = {"POST"}, True
    return Request(
        is_safe=bool(methods) and methods <= _SAFE_METHODS,
        asks_a_model=any(map(_asks_a_model, links)),
        was_redirected=was_redirected or any(_status(earlier) // 100 == 3 for earlier in history),
        was_sent_before=any(map(_had_no_answer, history)) or any(map(_was_retried, links)),
    )


def _client_frames(error: BaseException) -> Iterator[tuple[str, dict[str, Any]]]:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if package_of(frame) in HTTP_PACKAGES:
            yield frame.f_code.co_name, dict(frame.f_locals)


def _packages_behind(error: BaseException) -> set[str]:
    return {package_of(frame) for frame, _ in traceback.walk_tb(error.__traceback__)}


def _history_of(owner: Any) -> list[Any]:
    history = attribute(owner, "history")
    return list(history) if isinstance(history, list | tuple) else []


def _method_of(request: Any) -> str:
    method = attribute(request, "method") or attribute(request, "verb")
    if type(request).__module__ == "urllib.request":
        method = request.get_method()
    return method.upper() if isinstance(method, str) else ""


def _was_rewritten(request: Any) -> bool:
    """azure-core follows a 303 by making a GET of the very request, which keeps its body."""
    is_azures = type(request).__module__.startswith("azure.")
    return is_azures and _method_of(request) == "GET" and bool(attribute(request, "body"))


def _status(earlier: Any) -> int:
    for path in (("status_code",), ("status",), ("http_response", "status_code")):
        if isinstance(status := attribute(earlier, *path), int):
            return status
    return 0


def _had_no_answer(earlier: Any) -> bool:
    """For an entry in the history of urllib3's own retries."""
    error = attribute(earlier, "error")
    was_sent = error is not None and "urllib3.ConnectTimeoutError" not in lineage(error.__class__)
    return was_sent or _status(earlier) >= 500


def _was_retried(error: BaseException) -> bool:
    header = attribute(error, "request", "headers", "get")
    count = header("x-stainless-retry-count") if callable(header) else None
    count = count or attribute(error, "response", "ResponseMetadata", "RetryAttempts")
    return count not in (None, 0, "0")


def _asks_a_model(error: BaseException) -> bool:
    if str(attribute(error, "operation_name")).startswith(_MODEL_OPERATIONS):
        return True
    url = attribute(error, "request", "url") or attribute(error, "response", "url") or ""
    packages = _packages_behind(error) | {type(error).__module__.partition(".")[0]}
    # Other services have a `/responses` too, so the path alone says nothing.
    is_sdk = bool(packages & (_MODEL_SDKS | {"google", "botocore"}))
    return is_sdk and _MODEL_ENDPOINT.search(str(url)) is not None
