"""Keeps a broad `except` from swallowing what a signal handler raised, such as a time limit."""

import contextlib
import inspect
import itertools
import traceback
from collections.abc import Iterator

_DRIVERS = ("redis", "psycopg", "socket", "ssl")


def pass_on_signal(error: BaseException) -> None:
    """Raise the error if a signal handler did, or the handler's own if a driver has wrapped it."""
    link: BaseException | None = error
    while link is not None:
        if _is_from_handler(link):
            raise link from None
        link = link.__context__
        if link is None or link.__traceback__ is None:
            return
        catcher = link.__traceback__.tb_frame.f_globals.get("__name__", "")
        if catcher.partition(".")[0] not in _DRIVERS:
            return


@contextlib.contextmanager
def errors_ignored() -> Iterator[None]:
    """Like `suppress(Exception)`, except for a signal handler's."""
    try:
        yield
    except Exception as error:
        pass_on_signal(error)


def _is_from_handler(error: BaseException) -> bool:
    """The type says nothing, but a handler is given a signal and the frame that it interrupts."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    for interrupted, frame in itertools.pairwise(frames):
        given = inspect.getargvalues(frame)
        arguments = [given.locals.get(name) for name in given.args]
        if type(rest := given.locals.get(given.varargs or "")) is tuple:
            arguments += rest
        if any(type(a) is int and b is interrupted for a, b in itertools.pairwise(arguments)):
            return True
    return False
