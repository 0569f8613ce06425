"""The layer: declared contract, then errors that need no history, then the learned baseline."""

import functools
import json
import logging
import re
from collections.abc import Collection, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from agentguard._support.locking import LOCK
from agentguard._support.redaction import redact_line
from agentguard.core import settings
from agentguard.core.call import ToolCall
from agentguard.core.events import emit
from agentguard.core.layer import ResultCheck
from agentguard.core.origin import caution_model
from agentguard.core.runtime import PerRuntime
from agentguard.errors import AnomalousResponseError
from agentguard.kit import Portable
from agentguard.verification import error_payloads, forms, reading, reported
from agentguard.verification.baseline import Baseline
from agentguard.verification.contract import Contract
from agentguard.verification.error_text import find_text_error
from agentguard.verification.findings import Finding, HallucinationResult, summarize
from agentguard.verification.values import LIST, OBJECT, STRING, UNREAD

MAX_TOOLS = 1000

_NAMES_A_QUOTING_TOOL = re.compile(
    r"(?:^|[_. -])(?:bash|shell|sh|terminal|grep|pytest|editor"
    r"|(?:run|exec|execute)_?(?:command|cmd|code|python|script|tests?)|(?:read|view|open)_?file)"
    r"(?:$|[_. -])",
    re.I,
).search


class ResponseVerifier(ResultCheck, Portable):
    """Rejects error pages, error payloads, and responses that break a contract or a habit.

    What is only unusual, such as a field's first absence, is suspect: it passes with a caution.
    It learns each tool apart, in this process's memory, and is safe to share between threads.

    Args:
        required_fields: Paths that must be present, such as `"user.id"` or `"items[].price"`.
        response_patterns: Regular expressions that must all be found in its text or JSON.
        expected_latency_ms: The least and the most milliseconds that a call may take.
        threshold: The confidence, above 0 and at most 1, from which a response is rejected or
            suspect.
        learn: False leaves the baseline as it is: empty, or as it was loaded.
        baseline: The path of a saved baseline, or what `export_baseline` returned.
        reject_suspect: Also reject what is only unusual.

    Raises:
        ConfigurationError: A setting is impossible, or the baseline cannot be read.
    """

    @settings.checked
    def __init__(
        self,
        required_fields: Collection[str] = (),
        response_patterns: Collection[str | re.Pattern[str]] = (),
        expected_latency_ms: tuple[float, float] | None = None,
        threshold: float = 0.6,
        learn: bool = True,
        *,
        baseline: str | PathLike[str] | Mapping[str, Any] | None = None,
        reject_suspect: bool = False,
    ) -> None:
        self._contract = Contract(required_fields, response_patterns, expected_latency_ms)
        self._threshold = settings.number("threshold", threshold, at_most=1)
        self._learns = settings.flag("learn", learn)
        self._rejects_suspect = settings.flag("reject_suspect", reject_suspect)
        self._loaded: dict[str, Any] | None = None
        if baseline is not None:
            from agentguard.verification import baseline_file

            self._loaded = baseline_file.read(baseline)
        self._learned = PerRuntime(functools.partial(_baselines_from, self._loaded))

    def verify(
        self,
        response: Any,
        *,
        tool_name: str = "",
        elapsed_ms: float | None = None,
        learn: bool = True,
    ) -> HallucinationResult:
        """Judge one response, whatever it is, without raising for it.

        Args:
            response: What the tool returned.
            tool_name: Whose baseline to use.
            elapsed_ms: How many milliseconds the call took, if known.
            learn: False changes nothing in the baseline.

        Raises:
            ConfigurationError: `elapsed_ms` is negative or not finite.
        """
        if elapsed_ms is not None and not (type(elapsed_ms) is float and 0 <= elapsed_ms < 1e300):
            elapsed_ms = settings.number("elapsed_ms", elapsed_ms, zero=True)
        return self._judge(response, tool_name, elapsed_ms, learn and self._learns, None)[0]

    async def check(self, call: ToolCall, value: Any, elapsed: float | None) -> Any:
        """Return a guarded call's value, or raise `AnomalousResponseError`."""
        name = call.tool_name
        # The wait for one item of a stream is not the latency of a call.
        elapsed_ms = None if elapsed is None or call.tool.is_stream else elapsed * 1000
        result, findings = self._judge(value, name, elapsed_ms, self._learns, call)
        if result.is_anomalous:
            cause = findings[0]
            error = AnomalousResponseError(
                f"The response of '{name}' was rejected: {result.reason}. "
                "It is kept as this error's `response`.",
                tool_name=name,
                result=result,
                response=value,
                is_failure=cause.is_failure,
                status=cause.status,
                retry_after=cause.retry_after,
                detail=redact_line(cause.detail),
            )
            call.refuse(error)
        elif result.is_suspect:
            emit("response_suspect", call, logging.INFO, reason=result.reason)
            if not call.tool.observing:
                caution_model(call, f"Caution: {result.reason}. Check this before you rely on it.")
        return value

    def export_baseline(self) -> dict[str, Any]:
        """Return what has been learned as JSON-safe data: paths, types and counts, no values."""
        from agentguard.verification import baseline_file

        with LOCK:
            return baseline_file.dump(self._learned.get())

    def save_baseline(self, path: str | PathLike[str]) -> None:
        """Write what has been learned as indented JSON, for `ResponseVerifier(baseline=path)`.

        Raises:
            OSError: The file cannot be written.
        """
        Path(path).write_text(json.dumps(self.export_baseline(), indent=2) + "\n", encoding="utf-8")

    def reset(self) -> None:
        """Forget what has been learned, and go back to the loaded baseline if there is one."""
        self._learned.set(_baselines_from(self._loaded))

    def _judge(
        self, response: Any, name: str, elapsed_ms: float | None, learn: bool, call: ToolCall | None
    ) -> tuple[HallucinationResult, list[Finding]]:
        baseline = self._learned.get().get(name) or (self._add_tool(name) if learn else Baseline())
        try:
            findings = self._find(response, name, baseline, learn, call)
        except reading.BrokenResponse as broken:
            findings = [broken.finding]
        except Exception as error:  # The value's own code failed, or another thread changed it.
            text = f"the response could not be read ({type(error).__name__})"
            findings = [Finding(text, 1.0 if self._contract.reads_body else 0.0)]
        if not self._contract.is_empty:
            findings += self._contract.check_latency(elapsed_ms)
        odd_latency = None if elapsed_ms is None else baseline.odd_latency(elapsed_ms)
        result = summarize(findings, odd_latency, self._threshold, self._rejects_suspect)
        if learn and elapsed_ms is not None and not result.is_anomalous:
            baseline.add_latency(elapsed_ms)
        return result, findings

    def _find(
        self, response: Any, name: str, baseline: Baseline, learn: bool, call: ToolCall | None
    ) -> list[Finding]:
        contract = self._contract
        is_piece = call is not None and call.tool.is_stream
        body = reading.body_of(response, contract.reads_body)
        is_quoted = isinstance(response, str) and (baseline.returns_output() or _quotes(name))
        try:
            kind, value = reading.decode(body, contract.has_fields, is_piece)
        except reading.BrokenResponse as broken:  # The first lines of a file of JSON, perhaps.
            broken.finding.is_sure = not is_quoted or contract.reads_body
            raise
        envelope = error = None
        if kind is OBJECT:
            envelope = error_payloads.open_envelope(value)
            error = reported.find_in_object(value, envelope)
        elif kind is STRING:
            error = find_text_error(value, is_quoted, is_piece)
        elif kind is LIST and value:
            error = reported.find_in_list(value)
        if error and is_quoted and (kind is not STRING or value.startswith("<")):
            error.is_sure = False
        breaches = list(contract.check_body(body, value)) if contract.reads_body else []
        if breaches and not error:
            error = forms.find_complaint(forms.form_of(kind, value, envelope, {}), value, {})
        if error:
            # It breaks the contract by being an error, and "user not found" stays an answer.
            if breaches:
                error.confidence, error.is_sure = 1.0, True
            if error.is_sure or (is_piece and kind is STRING):
                return [error, *breaches]
        if breaches or value is UNREAD or (is_piece and kind is STRING):
            return breaches
        is_retry = call is not None and call.retry > 0
        findings, adopted = baseline.review(
            kind,
            value,
            envelope,
            self._threshold,
            learn=learn and not error,
            is_retry=is_retry,
            is_piece=is_piece,
            is_quoted=is_quoted,
        )
        if error:  # Where it is of the wrong type too, it is no quotation.
            error.is_sure = any(f.is_sure and f.confidence >= self._threshold for f in findings)
            return [error, *findings]
        if adopted:
            emit("response_change_adopted", call, logging.WARNING, tool=name, changes=adopted[:10])
        return findings

    def _add_tool(self, name: str) -> Baseline:
        with LOCK:
            baselines = self._learned.get()
            if len(baselines) >= MAX_TOOLS and name not in baselines:
                del baselines[min(baselines, key=lambda other: baselines[other].responses())]
            return baselines.setdefault(name, Baseline())


@functools.lru_cache(maxsize=MAX_TOOLS)
def _quotes(tool_name: str) -> bool:
    """Whether its name shows, before its results can, that it runs commands or reads files."""
    return _NAMES_A_QUOTING_TOOL(str(tool_name)) is not None


def _baselines_from(loaded: dict[str, Any] | None) -> dict[str, Baseline]:
    if loaded is None:
        return {}
    from agentguard.verification import baseline_file

    return baseline_file.load(loaded)
