"""Makes an SDK's method send one request for each attempt, without changing the user's client."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from agentguard.failures import causes
from agentguard.spend.figures import read

Keywords: TypeAlias = Mapping[str, Any]

_SDKS = {
    "openai": None,  # Its client's URL says whom it talks to.
    "anthropic": None,
    "litellm": None,
    "botocore": "aws",
    "google.genai": "google",
    "cerebras": "cerebras",
    "cohere": "cohere",
    "groq": "groq",
    "mistralai": "mistral",
    "ollama": "ollama",
}
_USUAL_RETRIES = 2


class SingleRequest(NamedTuple):
    send: Callable[..., Any]
    retries: Callable[[Keywords], int]
    """How often the SDK would have retried a call with these keywords."""


def without_partials(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def sdk_of(function: Any) -> str | None:
    """Return the package that the function is from, if it is a provider's SDK."""
    module = f"{getattr(without_partials(function), '__module__', '')}."
    return next((name for name in _SDKS if module.startswith(f"{name}.")), None)


def provider_of(method: Any) -> str | None:
    """Return the provider that the method calls: its id in genai-prices, or its URL."""
    if provider := _SDKS.get(sdk_of(method) or ""):
        return provider
    url = read(_bound(method), "__self__", "_client", "base_url")
    return None if url is None else str(url)


def underlying(error: BaseException) -> BaseException:
    """Return the error beneath LiteLLM's, which calls a refused connection or a 529 a 500."""
    if sdk_of(type(error)) != "litellm" or read(error, "status_code") != 500:
        return error
    return next((link for link in causes(error) if sdk_of(type(link)) != "litellm"), error)


def single_request(function: Any) -> SingleRequest | None:
    """Return a form of the function that never retries, if it is an SDK's and might."""
    target = without_partials(function)
    switch_off = _SWITCHES.get(sdk_of(target) or "")
    if switch_off is None or (single := switch_off(target)) is None:
        return None
    arguments, preset = getattr(function, "args", ()), getattr(function, "keywords", {})
    return SingleRequest(
        functools.partial(single.send, *arguments, **preset),
        lambda keywords: single.retries({**preset, **keywords}),
    )


def _bound(method: Any) -> Any:
    return inspect.unwrap(method, stop=inspect.ismethod)


def _by_client(method: Any) -> SingleRequest | None:
    """OpenAI's SDK and those built like it."""
    bound = _bound(method)
    resource = read(bound, "__self__")
    client = read(resource, "_client")
    is_raw = "raw_response_wrapper" in (read(method, "__code__", "co_qualname") or "")
    if not read(client, "max_retries") or not (is_raw or method is bound):
        return None

    def send(*args: Any, **keywords: Any) -> Any:
        twin = copy.copy(client)  # For each call, since a program may give its client a new key.
        if isinstance(getattr(type(client), "max_retries", None), property):
            twin.__class__ = _never_retrying(client.__class__)  # Its setter would change a global.
        twin.max_retries = 0
        own = type(resource)(twin)
        return getattr(own.with_raw_response if is_raw else own, bound.__name__)(*args, **keywords)

    return SingleRequest(send, lambda _: int(client.max_retries))


@functools.cache
def _never_retrying(client_class: Any) -> type:
    return type(client_class.__name__, (client_class,), {"max_retries": 0})


def _botocore(method: Any) -> SingleRequest | None:
    if (client := read(method, "__self__")) is None:
        return None
    given = client.meta.config.retries or {}
    attempts = given.get("total_max_attempts") or (5 if given.get("mode") == "legacy" else 3)

    def send(**keywords: Any) -> Any:
        # botocore has no setting for one request, and no way to copy a client.
        twin = object.__new__(type(client))
        vars(twin).update(vars(client), _endpoint=copy.copy(client._endpoint))
        twin._endpoint._needs_retry = lambda *args, **keywords: False
        return getattr(twin, method.__name__)(**keywords)

    return SingleRequest(send, lambda _: int(attempts) - 1)


def _google(method: Any) -> SingleRequest | None:
    if "config" not in inspect.signature(method).parameters:
        return None

    def send(*args: Any, config: Any = None, **keywords: Any) -> Any:
        from google.genai.types import HttpOptions, HttpRetryOptions

        given = HttpOptions.model_validate(_option(config, "http_options", "httpOptions") or {})
        once = given.model_copy(update={"retry_options": HttpRetryOptions(attempts=1)})
        if isinstance(config, Mapping | None):
            config = {k: v for k, v in (config or {}).items() if k != "httpOptions"}
            config["http_options"] = once
        else:
            config = config.model_copy(update={"http_options": once})
        return method(*args, config=config, **keywords)

    def retries(keywords: Keywords) -> int:
        own = _option(keywords.get("config"), "http_options", "httpOptions")
        options = _option(own, "retry_options", "retryOptions")
        if options is None:
            options = read(method, "__self__", "_api_client", "_http_options", "retry_options")
        attempts = 1 if options is None else read(options, "attempts")
        return 4 if attempts is None else int(attempts) - 1

    return SingleRequest(send, retries)


def _option(owner: Any, name: str, alias: str) -> Any:
    return read(owner, alias) if read(owner, name) is None else read(owner, name)


def _cohere(method: Any) -> SingleRequest:
    def send(*args: Any, request_options: Any = None, **keywords: Any) -> Any:
        options = {**(request_options or {}), "max_retries": 0}
        return method(*args, request_options=options, **keywords)

    def retries(keywords: Keywords) -> int:
        http = read(_bound(method), "__self__", "_raw_client", "_client_wrapper", "httpx_client")
        own = read(keywords.get("request_options"), "max_retries")
        return _first(own, read(http, "base_max_retries"))

    return SingleRequest(send, retries)


def _mistral(method: Any) -> SingleRequest:
    def retries(keywords: Keywords) -> int:
        of_client = read(method, "__self__", "sdk_configuration", "retry_config")
        # Its own limit is a time, and not a count.
        is_on = read(keywords.get("retries", of_client), "strategy") == "backoff"
        return _USUAL_RETRIES if is_on else 0

    return SingleRequest(_overriding(method, retries=None), retries)


def _litellm(function: Any) -> SingleRequest:
    def retries(keywords: Keywords) -> int:
        everywhere = read(sys.modules["litellm"], "num_retries")
        return _first(keywords.get("num_retries"), keywords.get("max_retries"), everywhere)

    return SingleRequest(_overriding(function, num_retries=0, max_retries=0), retries)


def _overriding(function: Any, **fixed: Any) -> Callable[..., Any]:
    return lambda *args, **keywords: function(*args, **(keywords | fixed))


def _first(*counts: Any) -> int:
    return int(next((count for count in counts if isinstance(count, int)), _USUAL_RETRIES))


_SWITCHES: dict[str, Callable[[Any], SingleRequest | None]] = {
    **dict.fromkeys(("openai", "anthropic", "groq", "cerebras"), _by_client),
    "botocore": _botocore,
    "google.genai": _google,
    "cohere": _cohere,
    "mistralai": _mistral,
    "litellm": _litellm,
}
