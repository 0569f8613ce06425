"""A tool's parameters: their hints, who fills them, and binding arguments to their names."""

import builtins
import copy
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter
from types import SimpleNamespace
from typing import Any

from agentguard._support.frameworks import is_injected
from agentguard._support.kinds import signature_of, underlying

_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


class Parameters:
    """What a function takes and returns."""

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            self.signature = signature_of(function)
        except ValueError:  # Some builtins have none.
            self.signature = _ANY_ARGUMENTS
        self._source = inspect.unwrap(underlying(function))
        self._hints = {
            name: parameter.annotation for name, parameter in self.signature.parameters.items()
        } | {"return": self.signature.return_annotation}
        self._pending = {name for name, hint in self._hints.items() if hint is not Parameter.empty}
        self._declared: frozenset[str] = frozenset()
        self._resolve(_defining_scope(self._source))
        self.receiver = self._find_receiver()
        """The name of `self` or `cls`, for a method."""
        kinds = [parameter.kind for parameter in self.signature.parameters.values()]
        self.has_fixed_names = Parameter.VAR_KEYWORD not in kinds
        is_all_positional = all(kind <= Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
        self.fixed_arity = len(kinds) if is_all_positional else None
        """How many positional arguments make up all of its arguments, if any number does."""

    def with_injected(self, names: Iterable[str]) -> "Parameters":
        """Return these parameters, with the ones named taken as injected whatever their hints."""
        twin = copy.copy(self)
        twin._declared = self._declared | (self.signature.parameters.keys() & names)
        vars(twin).pop("hidden", None)
        return twin

    def hints(self) -> dict[str, Any]:
        """Return the hints by name, and under `"return"`, leaving out any that do not resolve."""
        self._resolve({})
        return {
            name: hint
            for name, hint in self._hints.items()
            if hint is not Parameter.empty and name not in self._pending
        }

    def unresolved(self) -> list[str]:
        return sorted(self._pending - self.injected() - {self.receiver})

    def injected(self) -> frozenset[str]:
        """Return the names of the parameters that a framework fills."""
        self._resolve({})
        return self._declared.union(
            name
            for name, hint in self._hints.items()
            if name != "return"
            and (is_injected(hint) or (name == "callbacks" and "langchain" in repr(hint)))
        )

    @functools.cached_property
    def hidden(self) -> frozenset[str]:
        """The parameters that are not the model's to fill, or to see."""
        return self.injected() | ({self.receiver} if self.receiver else set())

    @functools.cached_property
    def bind(self) -> Callable[..., dict[str, Any]]:
        """A function with this signature that returns its arguments by name.

        It lets the interpreter do the binding, which is ten times as fast as `Signature.bind`.
        """
        parameters = list(self.signature.parameters.values())
        entries = ", ".join(
            f"**{p.name}" if p.kind is p.VAR_KEYWORD else f"{p.name!r}: {p.name}"
            for p in sorted(parameters, key=lambda p: p.kind is not p.VAR_KEYWORD)
        )
        bare = inspect.Signature(
            [p.replace(annotation=p.empty, default=p.empty) for p in parameters]
        )
        scope: dict[str, Any] = {}
        exec(f"def bind{bare}: return {{{entries}}}", scope)  # Holds parameter names only.
        bind = scope["bind"]
        optional = [p for p in parameters if p.default is not p.empty]
        bind.__defaults__ = tuple(p.default for p in optional if p.kind is not p.KEYWORD_ONLY)
        bind.__kwdefaults__ = {p.name: p.default for p in optional if p.kind is p.KEYWORD_ONLY}
        bind.__qualname__ = getattr(self._source, "__qualname__", "tool")
        return typing.cast(Callable[..., dict[str, Any]], bind)

    def _find_receiver(self) -> str | None:
        owner = getattr(self._source, "__qualname__", "").rpartition(".")[0]
        first = next(iter(self.signature.parameters.values()), None)
        if first is None or not owner or owner.endswith("<locals>"):
            return None
        is_receiver = first.name == "self" or (first.name, first.annotation) == ("cls", first.empty)
        return first.name if is_receiver else None

    def _resolve(self, local_names: Mapping[str, Any]) -> None:
        """Resolve each hint on its own, so that one forward reference does not hold up the rest."""
        module_names = getattr(self._source, "__globals__", vars(builtins))
        for name in tuple(self._pending):
            holder = SimpleNamespace(__annotations__={name: self._hints[name]})
            try:
                hints = typing.get_type_hints(holder, module_names, local_names, True)
            except Exception:  # A hint is any expression, and may not be valid yet, or ever.
                continue
            self._hints[name] = hints[name]
            self._pending.discard(name)


def _defining_scope(function: Any) -> dict[str, Any]:
    """Return the local names of the functions and classes that are now defining `function`."""
    enclosing = getattr(function, "__qualname__", "").rpartition(".")[0]
    names = {
        parameter.__name__: parameter for parameter in getattr(function, "__type_params__", ())
    }
    frame: Any = sys._getframe() if enclosing else None
    while frame is not None:
        is_enclosing = f"{enclosing}.".startswith(f"{frame.f_code.co_qualname}.")
        if is_enclosing and frame.f_globals is getattr(function, "__globals__", None):
            names = {**frame.f_locals, **names}
        frame = frame.f_back
    return names
