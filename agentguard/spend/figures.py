"""What `LLMCost` needs to know of a call, whatever shape the call has."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from agentguard.core import settings
from agentguard.errors import ConfigurationError


class DefaultCap(int):
    """An output cap that we chose and the user did not, so that a budget may lower it."""


DEFAULT_OUTPUT_CAP: int = DefaultCap(4096)


@dataclass(frozen=True, slots=True)
class ModelRequest:
    """A request that is about to be sent to a model.

    Attributes:
        model: The model's name, by which its price is found.
        prompt: All that the model will read, tools included: text, or JSON-like data.
        max_output_tokens: The most that the model may write, or None if nothing caps it.
        provider: Who serves the model: an id such as `"groq"`, or the API's URL.

    Raises:
        ConfigurationError: The model has no name, or the cap is not a count.
    """

    model: str
    prompt: Any = field(repr=False)
    max_output_tokens: int | None
    provider: str | None = None
    _may_lower_cap: bool = field(default=False, kw_only=True, repr=False, compare=False)

    def __post_init__(self) -> None:
        settings.text("model", self.model)
        if self.max_output_tokens is not None:
            settings.count("max_output_tokens", self.max_output_tokens, minimum=0)
        if self.provider is not None:
            settings.text("provider", self.provider)


@dataclass(frozen=True, slots=True)
class TokenUsage:
    """The tokens that one request used.

    Attributes:
        input_tokens: All that the model read, cached tokens included.
        output_tokens: All that it wrote, reasoning included.
        cache_read_tokens: The part of the input that came from the provider's cache.
        cache_write_tokens: The part of the input that was written to that cache.

    Raises:
        ConfigurationError: A figure is not a count, or the parts are more than the input.
    """

    input_tokens: int
    output_tokens: int
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    _itemised: "Consumption | None" = field(default=None, kw_only=True, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in self.__match_args__:
            object.__setattr__(self, name, settings.count(name, getattr(self, name), minimum=0))
        if self.cache_read_tokens + self.cache_write_tokens > self.input_tokens:
            raise ConfigurationError(
                "input_tokens must include cache_read_tokens and cache_write_tokens"
            )


class Consumption(NamedTuple):
    """All that a request is billed by."""

    tokens: TokenUsage
    extras: tuple[tuple[str, int], ...] = ()
    """Counts that have a rate of their own, such as audio tokens, by genai-prices' names."""
    service: tuple[tuple[str, str], ...] = ()
    """The class of service, such as `("service_tier", "priority")`."""
    model: str | None = None
    """The model that answered, if the response names it."""
    stated_cost: int | None = None
    """What the provider says that it charged, in trillionths of a dollar."""
    others: "tuple[Consumption, ...]" = ()
    """What other models used for the same request."""

    @classmethod
    def of(cls, tokens: TokenUsage) -> "Consumption":
        return tokens._itemised or cls(tokens)

    def as_usage(self) -> TokenUsage:
        """Return the tokens, in a form from which `of` gets all of this back."""
        return replace(self.tokens, _itemised=self)


def read(owner: Any, *path: str) -> Any:
    """Follow the names through an SDK's objects or plain dicts. None if one is missing."""
    for name in path:
        if isinstance(owner, dict):
            owner = owner.get(name)
        elif (extra := getattr(owner, "__pydantic_extra__", None)) is not None:
            owner = vars(owner).get(name, extra.get(name))  # pydantic is slow to miss a name.
        else:
            owner = getattr(owner, name, None)
    return owner


def read_any(owner: Any, *names: str) -> Any:
    """Return the first of these fields that has a value."""
    for name in names:
        if (value := read(owner, name)) is not None:
            return value
    return None


def service_of(*owners: Any) -> tuple[tuple[str, str], ...]:
    return tuple(
        (name, value)
        for owner in owners
        for name in ("service_tier", "speed")
        if isinstance(value := read(owner, name), str)
    )
