"""Follows an error back through those that led to it."""

import inspect
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

_MAX_LINKS = 64
_HOLDERS = ("orig", "inner_exception", "original_error", "cause", "reason")


def attribute(owner: Any, *path: str) -> Any:
    """Follow attributes, or a dict's keys. Return None where the path ends early."""
    for name in path:
        try:
            owner = owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)
        except Exception:  # A property that raises must not replace the error being read.
            return None
    return owner


def wrapped_by(error: BaseException) -> BaseException | None:
    """Return the error that this one was made from on purpose."""
    held = [attribute(error, name) for name in _HOLDERS]
    candidates = [*held, error.__cause__, *error.args[:2], attribute(error, "kwargs", "error")]
    return next((c for c in candidates if isinstance(c, BaseException) and c is not error), None)


def handled_during(error: BaseException) -> BaseException | None:
    """Return the error that was being handled when this one was raised, within the same attempt."""
    earlier = error.__context__
    if earlier is None or (handler := handler_of(earlier)) is None:
        return earlier
    # A frame that is still running belongs to the caller, who called from an `except` block.
    is_the_callers = any(f is handler for f, _ in traceback.walk_stack(inspect.currentframe()))
    return None if is_the_callers else earlier


def handler_of(error: BaseException) -> FrameType | None:
    """Return the frame that caught the error."""
    return None if error.__traceback__ is None else error.__traceback__.tb_frame


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def lineage_of(error: BaseException) -> list[BaseException]:
    """Return the error, and then each one that the one before was made from or raised over."""
    links = [error]
    while (link := wrapped_by(links[-1]) or handled_during(links[-1])) is not None:
        if len(links) == _MAX_LINKS or any(link is known for known in links):
            break
        links.append(link)
    return links


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yield the error, and all that led to it: causes, contexts and the members of groups."""
    unseen = [error]
    seen: set[int] = set()
    while unseen and len(seen) < _MAX_LINKS**2:
        if id(link := unseen.pop()) not in seen:
            seen.add(id(link))
            yield link
            members = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
            earlier = (*members, handled_during(link), link.__cause__, wrapped_by(link))
            unseen += [other for other in earlier if other is not None]
