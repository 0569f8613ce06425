"""Reads from a call whether it failed, changed something or waited. Each is only a hint."""

import re
from typing import Any

_HEAD = 200
_FAILS = re.compile(
    r"(?<!no )(?<!\b0 )(?<!without )(?:error\b|exception\b|\btraceback|\bfail(?:ed|ure)\b)"
    r"(?![\"']?[:=] ?(?:null|none|false|0\b|\"\"|''|\[\]))"
    r"|\b(?:denied|refused|forbidden|unauthori[sz]ed|invalid|unavailable|cannot|could not"
    r"|unable to|timed out|no such|not (?:found|allowed|permitted)|does(?: not|n't) exist)\b"
).search
_MAY_FAIL = re.compile(
    "error|exception|traceback|fail|denied|refused|forbidden|una|invalid|no|timed|n't"
).search
"""Far quicker than the full pattern, on the many texts that have none of its words."""
_ERROR_KEYS = frozenset(
    {"error", "errors", "is_error", "isError", "exit", "exit_code", "exitCode", "returncode"}
)
_FAILED = frozenset({"error", "failed"})
_SUCCESS_KEYS = frozenset({"ok", "success"})
_EDITS = re.compile(
    r"(?<![a-z])(?:edit|write|patch|replace|insert|append|apply|create|update|delete|save|set"
    r"|install|fix|mv|cp|rm|sed -i|checkout)(?![a-z])|[^2]> ?[\w.]|<<|\n",
    re.I,
).search
_WAITS = re.compile(r"sleep|wait", re.I).search


def reports_failure(result: Any) -> bool:
    """Whether a result that was returned, and not raised, tells of a failure."""
    if type(result) is str:
        head = result[:_HEAD].lstrip().partition("\n")[0].lower()
        return _MAY_FAIL(head) is not None and _FAILS(head) is not None
    if type(result) is not dict:
        return False
    for key, value in result.items():
        if key == "status":
            if type(value) is str and value in _FAILED:
                return True
        elif key in _SUCCESS_KEYS:
            if value is False:
                return True
        elif key in _ERROR_KEYS and type(value) in (str, int, bool, dict, list) and value:
            return True
    return False


def may_be_edit(name: str, inputs: dict[str, Any], result: Any) -> bool:
    """Whether a call that succeeded seems to have been made for its effect."""
    return result is None or (type(result) is str and not result) or _says(_EDITS, name, inputs)


def is_wait(name: str, inputs: dict[str, Any]) -> bool:
    return _says(_WAITS, name, inputs)


def _says(search: Any, name: str, inputs: dict[str, Any]) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return any(search(text[:_HEAD]) for text in (words, *_texts(inputs)))


def _texts(inputs: dict[str, Any], depth: int = 1) -> list[str]:
    texts = [value for value in inputs.values() if type(value) is str]
    for value in inputs.values() if depth else ():
        if type(value) is dict and len(value) <= _HEAD:
            texts += _texts(value, depth - 1)
    return texts
