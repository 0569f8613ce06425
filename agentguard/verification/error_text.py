"""Recognise errors in text and in HTML, with no knowledge of the tool."""

import re
from http import HTTPStatus

from agentguard.verification.findings import Finding, error_finding, failed_command

HEAD = 16_384
"""Characters at the start of a page that are searched for its title and heading."""

SHORT = 300
"""Characters up to which a text may be a bare complaint and not a document."""

_STATUS_OF = {status.phrase.lower(): status.value for status in HTTPStatus if status >= 400} | {
    "service temporarily unavailable": 503,
    "gateway time-out": 504,
}
_PHRASE = "|".join(map(re.escape, _STATUS_OF))
_CODE = r"[45]\d\d"
# Alone, these words are as likely to be a state or a title.
_LONE_PHRASE = rf"(?!(?:gone|locked|conflict|too early)\b)(?:{_PHRASE})"
_STATUS_LINE = (
    rf"(?:http(?:/[\d.]+)?(?: error| status)?|error(?: code)?|status(?: code)?)[ :]+{_CODE}"
    rf"(?:\W+(?:{_PHRASE})\b.*|\s*[-:(.\u2013].*)?"
    rf"|{_CODE}\W+(?:{_PHRASE}|(?:client |server )?error|page not found)(?:\s*[-:(.!].*)?"
    rf"|{_LONE_PHRASE}(?:\W+{_CODE}\)?|[.!]?|[.,:] (?:please )?(?:try|retry)\b.*)"
)
_IS_STATUS_LINE = re.compile(_STATUS_LINE, re.I).fullmatch
_SHOWN_STATUS = re.compile(
    rf"\b(?:http(?:/[\d.]+)?|status|code|error|returned)\W{{1,3}}({_CODE})\b(?![.,]?\d| [a-z])"
    rf"|\b(?:http|status|status code) ({_CODE})\b"
    rf"|\b({_CODE})\W+(?:{_PHRASE}|(?:client |server )?error)\b"
    rf"|(?:^|: )({_LONE_PHRASE})(?! \w)",
    re.I,
).search

_ANNOUNCES_ERROR = re.compile(
    r"(?i:(?:an? )?(?:(?:api|http|tool|server|internal|unexpected|unknown|fatal|request|network"
    r"|connection|validation|database|execution) )?(?:error|exception)"
    r"(?: (?:has )?occurred[^:]{0,60}| \(?-?\d+\)?"
    r"| (?:during|while|when|in|on|from|(?!handl|track|monitor|correct|report|logg)\w+ing)"
    r"(?: [^:]{1,80})?(?=:))?"
    r"(?::|!|\.?$| - )|fatal:)"
    r"|[\w.]*[a-zA-Z](?:Error|Exception)(?::|\()"
    r"|Traceback \(most recent call last\)"
).match
_IS_REFUSAL = re.compile(
    r"(?:invalid|unknown|unsupported|missing required) (?:\w+ )?"
    r"(?:action|argument|command|credentials|id|input|key|parameter|query|request|token)s?"
    r"(?:[.!]?|: .*| ['\"].*)"
    r"|(?:failed|unable) to (?:connect|fetch|retrieve|get|load|parse|process|execute|reach)\b.*"
    r"|(?:access|permission) denied(?:[.!]?|: .*)"
    r"|(?:api )?(?:rate limit|quota) (?:exceeded|reached)(?:[.!]?|[.,:] .*| for .*)"
    r"|(?:request|connection|authentication) (?:failed|refused|timed out)"
    r"(?:[.!]?|[.,:] .*| with .*)"
    r"|(?!no )[\w#'-]+(?: [\w#'-]+)? (?:not found|does not exist)[.!]?"
    r"|upstream (?:connect error|request timeout).*|no healthy upstream"
    r"|something went wrong(?:[.!]?|[.,!] please .*)",
    re.I,
).fullmatch
_FAILURE_WORDS = re.compile(
    r"(?<![a-z])(?<!no )(?<!without )(?<!\b0 )"
    r"(?:errors?|exception|fail(?:ed|ure)?|invalid|denied|forbidden|unauthori[sz]ed|unavailable"
    r"|unable|cannot|can't|could ?n[o']t|must|need to|required?s?|missing|expired|exceeded|refused"
    r"|timed?[ -]?out|maintenance|overloaded|throttled|too many|(?:rate|query)[ _]limit(?:ed)?"
    r"|try again|went wrong|bad (?:credentials|gateway|request)|(?:is|are|temporarily) down"
    r"|not[ _](?:found|allowed|permitted|authenticated|authori[sz]ed|available|exist))(?![a-z])",
    re.I,
).search

_LEVEL = r"(?:TRACE|DEBUG|INFO|NOTICE|WARN|WARNING|ERROR|CRITICAL|FATAL)\b"
_STAMP = r"\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:|(?:[A-Z][a-z]{2} +\d+ )?\d\d:\d\d:\d\d"
_STARTS_AS_LOG = re.compile(rf"\[?(?:{_STAMP}|{_LEVEL}(?!: |$))|(?!ERROR|FATAL){_LEVEL}").match
_HAS_LOG_LINE = re.compile(rf"\n\[?(?:{_STAMP}|{_LEVEL})").search
_HAS_OUTPUT = re.compile(
    r"\n(?:[\w./-]{1,200}\.[a-z]{1,4}(?::\d+|$)|\.?/[\w.-]+/|[-dl][-r][-w][-xs]\S{6} |diff --git "
    r"| *\d+(?:\t|:[ \t]{2})|\s*(?:def|class|function|func|fn) \w+ ?[(:{<]|(?:from \S+ )?import \w"
    r"|#include|#!/|[ \t]{2,}(?:return\b|[\w.]+ = |[\w.]+\(.*[,;)]$)|={5,} \w)",
    re.M,
).search
_TRACEBACK = "Traceback (most recent call last)"
_ENDS_TRACEBACK = re.compile(r"\n[ \t][^\n]*\n[\w.]+(?:: [^\n]*)?\Z").search
_TESTS_PASSED = re.compile(
    r"\n(?:OK(?: \(.*\))?|PASS|=* ?\d+ passed\b(?!.*(?:fail|error)).*)\Z"
).search
_ENDS_WITH_EXIT_CODE = re.compile(
    r"(?:^|\n)\W?(?:(?:the )?(?:command|process) (?:\w+ )?with )?exit(?:ed with)?[ _]"
    r"(?:code|status)[:= ]+(-?\d+)\W{0,2}\Z",
    re.I,
).search
_IS_DIAGNOSTIC = re.compile(
    r"[\w./-]+: .*(?:command not found|No such file or directory|Permission denied|syntax error"
    r"|(?:invalid|unrecognized) option|: not found)"
).match

_IS_PAGE = re.compile(
    r"(?:<\?xml[^>]*>\s*)?(?:<!--.{0,500}?-->\s*)?<(?:!doctype html|html|head|body|title)\b",
    re.I | re.S,
).match
_TITLE = re.compile(r"<title[^<>]{0,200}>([^<]{1,200})<", re.I).search
_HEADING = re.compile(r"<h1[^<>]{0,200}>(?:\s*<\w[^<>]{0,200}>)?([^<]{1,200})<", re.I).search
_TITLE_PARTS = re.compile(r" [-|\u00b7\u2013\u2014] ").split
_IS_ERROR_TITLE = re.compile(
    rf"{_STATUS_LINE}|{_CODE}(?:: .*)?|page not found|access denied|just a moment\W*"
    r"|(?:application |server |internal |runtime |proxy |database )?error(?: page)?"
    r"(?:: .*| \(\d+\).*)?"
    r"|attention required!|whitelabel error page|.{0,20}something went wrong.{0,10}"
    r"|(?:site |we are |we're )?(?:down for|under|scheduled) maintenance\W*",
    re.I,
).fullmatch
_IS_XML_ERROR = re.compile(
    r"(?:<\?xml[^>]*>\s*)?<(?:error(?:response)?\b|(?:\w+:)?envelope\b.{0,1000}?<(?:\w+:)?fault\b)",
    re.I | re.S,
).match


def shown_status(text: str) -> int | None:
    """Return the HTTP status that an error's text shows. A bare number may be a price."""
    if match := _SHOWN_STATUS(text[:SHORT]):
        shown = match[match.lastindex or 0]
        return int(shown) if shown.isdigit() else _STATUS_OF.get(shown.lower())
    return None


def sounds_like_failure(text: str) -> bool:
    """Whether a short text has the words of a failure: a hint, never enough by itself."""
    return len(text) <= SHORT and _FAILURE_WORDS(text) is not None


def is_apology(text: str) -> bool:
    """Whether a text is one short sentence with the words of a failure."""
    is_sentence = len(text) <= SHORT // 2 and "\n" not in text and text.count(" ") >= 2
    return is_sentence and sounds_like_failure(text)


def is_page(text: str) -> bool:
    return text.startswith("<") and _IS_PAGE(text) is not None


def is_log(text: str) -> bool:
    return bool(_STARTS_AS_LOG(text) or _HAS_LOG_LINE(text, 0, SHORT))


def is_output(text: str) -> bool:
    """Whether a text looks like a log, source code, a search's hits or a listing of files."""
    head = text[:SHORT]
    return ("\n" in head and _HAS_OUTPUT(f"\n{head}") is not None) or is_log(text)


def headlines(page: str) -> list[str]:
    """Return a page's title and first heading."""
    matches = (_TITLE(page, 0, HEAD), _HEADING(page, 0, HEAD))
    return [" ".join(match[1].split()) for match in matches if match]


def is_error_message(text: str) -> bool:
    """Whether the text is itself an error, as against prose that mentions one."""
    line = text[:SHORT].partition("\n")[0].rstrip()
    if _ANNOUNCES_ERROR(line):
        return True
    if len(text) > SHORT:
        return line.startswith("HTTP/") and _IS_STATUS_LINE(line) is not None
    return bool(_IS_STATUS_LINE(line) or (len(line) == len(text) and _IS_REFUSAL(line)))


def find_text_error(text: str, returns_output: bool, is_piece: bool) -> Finding | None:
    """Look for an error in a stripped text.

    In a log, error lines are data, and so is a word or two of a streamed text. A tool that
    `returns_output`, of commands or from files, may be quoting any error but a bare HTTP status.
    """
    if text.startswith("<"):
        return _find_markup_error(text)
    if "xit" in text[-30:] and (exit_code := _ENDS_WITH_EXIT_CODE(text[-80:])):
        return None if exit_code[1] == "0" else failed_command("its exit code")
    if not is_error_message(text):
        if len(text) > SHORT or is_piece or not _IS_DIAGNOSTIC(text):
            return None
        return failed_command("its words")
    if is_log(text) or (is_piece and text.count(" ", 0, SHORT) < 2) or _TESTS_PASSED(text[-SHORT:]):
        return None
    if _IS_STATUS_LINE(text[:SHORT].partition("\n")[0].rstrip()) or not (
        returns_output or _goes_on_after_error(text)
    ):
        return error_finding("the response is an error message", shown_status(text), text)
    finding = error_finding("the response begins with an error message", shown_status(text), text)
    finding.is_sure = False
    return finding


def _goes_on_after_error(text: str) -> bool:
    if text.startswith(_TRACEBACK):
        return not _ENDS_TRACEBACK(text[-2 * SHORT :])
    # An error's own further lines are few, or are indented, as a stack is.
    return sum(line[:1].strip() != "" for line in text[:HEAD].split("\n", 40)[1:]) > 3


def _find_markup_error(text: str) -> Finding | None:
    if _IS_XML_ERROR(text):
        return error_finding("the response is an XML error", shown_status(text))
    # An article about an error has it in a heading or in part of its title, and is long.
    is_small = len(text) <= HEAD
    if not is_page(text) and not (len(text) <= SHORT and text.startswith(("<h1", "<H1"))):
        return None
    for headline in headlines(text)[: 2 if is_small else 1]:
        parts = _TITLE_PARTS(headline)
        if (is_small or len(parts) == 1) and any(map(_IS_ERROR_TITLE, parts)):
            finding = error_finding("the response is an HTML error page", shown_status(headline))
            finding.is_failure = True
            return finding
    return None
