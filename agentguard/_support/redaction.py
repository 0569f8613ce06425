"""Makes other people's text fit to pass on to a model or a log."""

import functools
import re

MAX_LINE = 300
REDACTED = "[redacted]"
SECRET_NAME = (
    r"pass(?:word|wd|phrase)|pwd|secret|token(?!s)|(?:api|access|private|secret)[-_ ]?key"
    r"|authorization|credentials?|cookie|signature"
)

_IN_A_URL = r"(?<=:/)(/?)[^/\s]{1,512}@", rf"\1{REDACTED}@"
_OF_A_KNOWN_FORM = (
    r"\b(?:[spr]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|AIza)[\w-]{8,}"
    r"|\bA[KS]IA[A-Z0-9]{12,}|\beyJ[\w-]{4,}(?:\.[\w-]*){0,2}"
    r"|(?s:-----BEGIN [A-Z ]{0,32}PRIVATE KEY(?:.*?-----END [A-Z ]{0,32}KEY-----|.*))",
    REDACTED,
)
_SECRETS = (
    _IN_A_URL,
    (
        r"(?i)\b(bearer|basic)\s+(?=[\w.~+/-]{0,512}[\d=]|[\w.~+/-]{16})[\w.~+/=-]+",
        rf"\1 {REDACTED}",
    ),
    (
        rf"""(?i)((?:{SECRET_NAME})[\w-]{{0,32}}["']?\s{{0,4}}[=:]\s{{0,4}})"""
        r"""(?:"[^"]*"?|'[^']*'?|(?:(?:bearer|basic|token)\s+)?[^\s,;&)}]+)""",
        rf"\1{REDACTED}",
    ),
    _OF_A_KNOWN_FORM,
)
# A result is read and parsed, so these spare ordinary words and cursors, and keep quotes.
_NO_CURSOR = r"(?<!page)(?<!page_)(?<!next)(?<!next_)(?<!sync)(?<!sync_)(?<!tion)(?<!tion_)"
_FIELD = rf"(?:{_NO_CURSOR}token|(?!token)(?:{SECRET_NAME}))"
_IS = r"""[ \t]{0,4}[=:][ \t]{0,4}"""
_SECRETS_IN_A_RESULT = (
    _IN_A_URL,
    _OF_A_KNOWN_FORM,
    (r"(?im)^([ \t<>]{0,8}[\w-]{0,8}(?:cookie|authorization): ?)[^\s\"'].*", rf"\1{REDACTED}"),
    (r"(?i)\b(bearer|basic) +(?=[\w.~+/-]{0,512}[\d=])[\w.~+/=-]{8,}", rf"\1 {REDACTED}"),
    (
        rf"""(?i)({_FIELD}["']?{_IS})(["'])(?:\\.|(?!\2)[^\\\n])*+\2?""",
        rf"\1\2{REDACTED}\2",
    ),
    (rf'(?i)({_FIELD}"{_IS})-?\d[\d.]*', rf'\1"{REDACTED}"'),
    (
        rf"""(?i)({_FIELD}{_IS})(?:(?:bearer|basic|token) +)?[^\s"'=,;&)}}][^\s,;&)}}"']*""",
        rf"\1{REDACTED}",
    ),
)
_LOCATIONS = (
    (r"""(?<=[\w/])\?[\w.%\[\]-]+=[^\s'"]*""", f"?{REDACTED}"),
    (r"""(['"])(?:~?/|[A-Za-z]:[\\/]|\\\\)[^'"]+\1""", r"\1[path]\1"),
    (
        r"""(?:file://|\b[A-Za-z]:[\\/](?!/)|\\\\(?=\w))[^\s'"]+"""
        r"""|(?<![\w/.\]])(?:~|\.{1,2})?/[\w.@+-]+(?:/[^\s'",:;)]*|\.\w+)""",
        "[path]",
    ),
)


@functools.cache
def _compiled(rules: tuple[tuple[str, str], ...]) -> list[tuple[re.Pattern[str], str]]:
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


def _apply(rules: tuple[tuple[str, str], ...], text: str) -> str:
    for pattern, replacement in _compiled(rules):
        text = pattern.sub(replacement, text)
    return text


def redact_secrets(text: str) -> str:
    """Return `text` with whatever looks like a credential replaced."""
    return _apply(_SECRETS, text)


@functools.lru_cache(maxsize=1024)
def names_a_secret(name: str) -> bool:
    """Whether a field of this name holds a credential, as `db_password` or `apiKey` does."""
    return re.search(rf"(?i){_FIELD}$", name[-32:]) is not None


def redact_result(text: str) -> str:
    """Like `redact_secrets`, for text that should stay fit to use."""
    return _apply(_SECRETS_IN_A_RESULT, text)


def printable(text: str, limit: int = MAX_LINE) -> str:
    """Return at most `limit` characters of `text`, with control characters escaped."""
    if len(text) > limit:
        text = text[: limit - 3] + "..."
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def redact_line(text: str) -> str:
    """Return the first line of `text`, without credentials, query strings or file paths."""
    # Cut generously first, so that no secret is cut down to something that no rule knows.
    lines = text[: MAX_LINE * 4].strip().splitlines()
    return printable(_apply(_LOCATIONS, redact_secrets(lines[0]))) if lines else ""


def describe_error(error: BaseException) -> str:
    """Return the error's type and redacted first line."""
    try:
        line = redact_line(str(error))
    except Exception:  # A broken __str__ must not replace the error that it describes.
        line = ""
    return f"{type(error).__name__}: {line}" if line else type(error).__name__
