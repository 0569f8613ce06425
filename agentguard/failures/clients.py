"""The table of clients: what each one's errors say happened. None of them is imported."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from agentguard.errors import ConfigurationError
from agentguard.failures import readers
from agentguard.failures.databases import read_database_error
from agentguard.failures.replies import status_of
from agentguard.failures.verdict import Failure


class Client(NamedTuple):
    """One family of clients.

    Attributes:
        packages: Where its error classes are defined.
        classes: The names of those that mean each failure. The nearest base class decides.
        wrappers: Those that only pass on another error. The failure holds if that one says nothing.
        read: Looks inside an error, before its status or its class does.
    """

    packages: str
    classes: dict[Failure, str]
    wrappers: str = ""
    read: Callable[[BaseException], readers.Reading] | None = None


_STANDARD_LIBRARY = (
    Client(
        "builtins",
        {
            Failure.NOT_SENT: "ConnectionRefusedError",
            Failure.NO_ANSWER: "ConnectionResetError ConnectionAbortedError BrokenPipeError "
            "EOFError",
            Failure.TIMED_OUT: "TimeoutError",
            Failure.MISTAKE: "FileNotFoundError FileExistsError IsADirectoryError "
            "NotADirectoryError PermissionError",
            Failure.BUG: "LookupError TypeError AttributeError NameError ArithmeticError "
            "AssertionError UnicodeError ImportError SyntaxError RecursionError MemoryError "
            "NotImplementedError StopIteration StopAsyncIteration",
        },
        read=readers.built_in,
    ),
    Client("socket", {Failure.NOT_SENT: "gaierror"}),
    Client("ssl", {Failure.NOT_SENT: "SSLCertVerificationError", Failure.NO_ANSWER: "SSLError"}),
    Client("http", {Failure.REJECTED: "InvalidURL", Failure.NO_ANSWER: "HTTPException"}),
    Client("subprocess", {Failure.TIMED_OUT: "TimeoutExpired"}, read=readers.exit_status),
    Client(
        "json simplejson pydantic_core yaml tomllib _csv xml binascii struct zlib gzip zipfile",
        {
            Failure.BUG: "JSONDecodeError ValidationError YAMLError TOMLDecodeError ExpatError "
            "Error error BadGzipFile BadZipFile"
        },
    ),
)
_OVER_HTTP = (
    Client("urllib", {Failure.NO_ANSWER: "ContentTooShortError"}, read=readers.urllib),
    Client(
        "httpx httpx2 httpcore httpcore2",
        {
            Failure.NOT_SENT: "ConnectError ConnectTimeout PoolTimeout ProxyError",
            Failure.TIMED_OUT: "TimeoutException",
            Failure.NO_ANSWER: "NetworkError ProtocolError",
            Failure.BUG: "DecodingError StreamError",
            Failure.REDIRECTED: "TooManyRedirects",
            Failure.REJECTED: "UnsupportedProtocol InvalidURL",
        },
    ),
    Client(
        "urllib3",
        {
            Failure.NOT_SENT: "ConnectTimeoutError EmptyPoolError",
            Failure.TIMED_OUT: "TimeoutError",
            Failure.NO_ANSWER: "ProtocolError IncompleteRead InvalidChunkLength MaxRetryError "
            "SSLError ProxyError",
            Failure.BUG: "DecodeError",
            Failure.REJECTED: "LocationValueError",
        },
        wrappers="MaxRetryError SSLError ProxyError",
        read=readers.urllib3,
    ),
    Client(
        "requests",
        {
            Failure.NOT_SENT: "ConnectTimeout",
            Failure.TIMED_OUT: "Timeout",
            Failure.NO_ANSWER: "ChunkedEncodingError RetryError",
            Failure.UNKNOWN: "ConnectionError",
            Failure.BUG: "ContentDecodingError JSONDecodeError",
            Failure.REDIRECTED: "TooManyRedirects",
            Failure.REJECTED: "MissingSchema InvalidSchema InvalidURL InvalidHeader",
        },
        wrappers="ConnectionError RetryError",
    ),
    Client(
        "aiohttp",
        {
            Failure.NOT_SENT: "ClientConnectorError ConnectionTimeoutError",
            Failure.TIMED_OUT: "ServerTimeoutError",
            Failure.NO_ANSWER: "ClientConnectionError ClientPayloadError",
            Failure.BUG: "ContentTypeError",
            Failure.REDIRECTED: "TooManyRedirects InvalidUrlRedirectClientError "
            "NonHttpUrlRedirectClientError",
            Failure.REJECTED: "InvalidURL NonHttpUrlClientError",
        },
    ),
    Client(
        "openai anthropic groq",
        {
            Failure.TIMED_OUT: "APITimeoutError",
            Failure.NO_ANSWER: "APIConnectionError",
            Failure.BUG: "APIResponseValidationError",
        },
        wrappers="APITimeoutError APIConnectionError",
        read=readers.model_sdk,
    ),
    Client(
        "google",
        {Failure.TIMED_OUT: "RetryError", Failure.BUG: "DecodeError UnknownApiResponseError"},
        read=readers.google,
    ),
    Client(
        "botocore",
        {
            Failure.NOT_SENT: "EndpointConnectionError ConnectTimeoutError ProxyConnectionError",
            Failure.TIMED_OUT: "ReadTimeoutError",
            Failure.NO_ANSWER: "HTTPClientError IncompleteReadError SSLError",
            Failure.BUG: "ResponseParserError ChecksumError FlexibleChecksumError",
            Failure.REJECTED: "ParamValidationError",
        },
        wrappers="SSLError",
        read=readers.botocore,
    ),
    Client(
        "azure",
        {
            Failure.NOT_SENT: "ServiceRequestError",
            Failure.TIMED_OUT: "ServiceResponseTimeoutError",
            Failure.NO_ANSWER: "ServiceResponseError IncompleteReadError HttpResponseError",
            Failure.BUG: "DecodeError DeserializationError",
            Failure.REDIRECTED: "TooManyRedirectsError",
            Failure.CONFLICT: "ResourceExistsError",
            Failure.REJECTED: "ResourceNotFoundError ResourceModifiedError "
            "ClientAuthenticationError",
        },
        wrappers="ServiceRequestError",
    ),
    Client(
        "stripe",
        {
            Failure.NO_ANSWER: "APIConnectionError APIError",
            Failure.REJECTED: "StripeErrorWithParamCode AuthenticationError PermissionError",
        },
        wrappers="APIConnectionError",
        read=readers.stripe,
    ),
    Client("slack_sdk", {Failure.REJECTED: "SlackRequestError"}, read=readers.slack),
    Client(
        "github",
        {Failure.BUG: "BadAttributeException"},
        read=readers.github,
    ),
)
_OTHERS = (
    Client("grpc", {Failure.NO_ANSWER: "RpcError"}, read=readers.grpc),
    Client(
        "redis valkey",
        {
            Failure.UNAVAILABLE: "BusyLoadingError ReadOnlyError OutOfMemoryError TryAgainError "
            "ClusterDownError WatchError MaxConnectionsError MaxClientsReachedError "
            "AuthenticationError MasterNotFoundError",
            Failure.TIMED_OUT: "TimeoutError",
            Failure.NO_ANSWER: "ConnectionError InvalidResponse",
            Failure.MISTAKE: "ResponseError DataError",
        },
        read=readers.redis,
    ),
    Client(
        "sqlalchemy",
        {
            Failure.UNAVAILABLE: "TimeoutError",
            Failure.NO_ANSWER: "DBAPIError DisconnectionError",
            Failure.MISTAKE: "IntegrityError ProgrammingError DataError NotSupportedError "
            "StatementError NoResultFound MultipleResultsFound NoSuchTableError",
        },
        wrappers="DBAPIError",
    ),
    Client("mcp", {}, read=readers.json_rpc),
    Client("agentguard", {}, read=readers.tool_result),
)


_BY_PACKAGE = {
    package: client
    for client in (*_STANDARD_LIBRARY, *_OVER_HTTP, *_OTHERS)
    for package in client.packages.split()
}
HTTP_PACKAGES = frozenset(package for client in _OVER_HTTP for package in client.packages.split())
PACKAGES = frozenset(_BY_PACKAGE)

_REGISTERED: weakref.WeakKeyDictionary[type, Callable[[Any], Any]] = weakref.WeakKeyDictionary()


class Reading(NamedTuple):
    """What one error says, apart from those around it."""

    failure: Failure
    is_local: bool = False
    """It is of a general class, which any code may raise."""
    is_wrapper: bool = False
    wait: float | None = None


def register_client(error_type: type[Exception], read: Callable[[Any], Any]) -> None:
    """Teach the layers what another client's errors mean. It wins over the built-in table.

    Args:
        error_type: The base class of that client's errors.
        read: `f(error)` that returns a `Failure` or an HTTP status, or a pair of that and the
            seconds to wait. None leaves the error to the built-in rules.

    Raises:
        ConfigurationError: They are not an exception class and a function.
    """
    if not (isinstance(error_type, type) and issubclass(error_type, Exception) and callable(read)):
        raise ConfigurationError("register_client takes an Exception class and a function")
    _REGISTERED[error_type] = read


def read(error: BaseException) -> Reading | None:
    """Return what the error itself says, or None if it tells nothing."""
    bases = type(error).__mro__
    for base in bases if _REGISTERED else ():
        if base in _REGISTERED and (reading := _ask_user(_REGISTERED[base], error)):
            return reading
    nearest, is_local, by_its_class = _look_up(bases)
    with contextlib.suppress(Exception):  # An error that was made by hand may lack its parts.
        if nearest.read and (said := nearest.read(error)):
            return Reading(_failure(said), is_local)
    status = status_of(error)
    if status is not None and (status >= 400 or not is_local):
        return Reading(Failure.of_status(status))
    if failure := read_database_error(error):
        return Reading(failure)
    return by_its_class


@functools.lru_cache(maxsize=512)
def _look_up(bases: tuple[type, ...]) -> tuple[Client, bool, Reading | None]:
    """Return a class's client, whether that is the standard library, and what the class says."""
    rows = [(base, _BY_PACKAGE.get(base.__module__.partition(".")[0])) for base in bases]
    known = [(base.__name__, row) for base, row in rows if row is not None]
    nearest = known[0][1]
    is_local = nearest in _STANDARD_LIBRARY
    for name, row in known:
        for failure, names in row.classes.items():
            if name in names.split():
                return nearest, is_local, Reading(failure, is_local, name in row.wrappers.split())
    return nearest, is_local, None


def _ask_user(read: Callable[[Any], Any], error: BaseException) -> Reading | None:
    try:
        if (said := read(error)) is None:
            return None
        said, wait = said if isinstance(said, tuple) else (said, None)
        return Reading(_failure(said), wait=None if wait is None else max(0.0, float(wait)))
    except Exception as problem:  # The tool's own error must still arrive.
        note(error, f"The reader given to register_client failed with {problem!r}.")
        return Reading(Failure.BUG)


def _failure(said: Failure | int) -> Failure:
    return said if isinstance(said, Failure) else Failure.of_status(int(said))


def note(error: BaseException, text: str) -> None:
    """Add a note to the error, once."""
    if text not in getattr(error, "__notes__", ()):
        with contextlib.suppress(AttributeError):  # The exception may be frozen.
            error.add_note(text)
