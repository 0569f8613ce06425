"""What the checks find, and the result that users see."""

from dataclasses import dataclass

MAX_SIGNALS = 10


@dataclass(frozen=True, slots=True)
class HallucinationResult:
    """The verdict on one response. It names paths and faults, never the response's values.

    Attributes:
        is_anomalous: Whether the response should be rejected.
        confidence: From 0 to 1, how strong the evidence of a fault is.
        reason: The signal that decided the verdict, or a sentence saying that there is none.
        signals: Up to ten things that were noticed, strongest first, also below the threshold.
        is_suspect: Whether it is unusual, but not rejected. Never true with `is_anomalous`.
    """

    is_anomalous: bool
    confidence: float
    reason: str
    signals: tuple[str, ...] = ()
    is_suspect: bool = False


@dataclass(slots=True)
class Finding:
    """One fault. `is_failure` is false where the service worked and its answer was "no"."""

    text: str
    confidence: float = 1.0
    is_failure: bool = True
    status: int | None = None
    retry_after: float | None = None
    detail: str = ""
    """The service's own words, which only the model's feedback may show."""
    is_sure: bool = True
    """False for what is only unusual, which makes a response suspect and does not reject it."""


NOTHING_UNUSUAL = HallucinationResult(False, 0.0, "nothing unusual")


def error_finding(
    what: str, status: int | None, detail: str = "", confidence: float = 0.95
) -> Finding:
    """Describe an error that the service reported, a failure only with a 408, 429 or 5xx."""
    if status is None:
        return Finding(what, confidence, is_failure=False, detail=detail)
    is_failure = status in (408, 429) or status >= 500
    return Finding(f"{what} (status {status})", confidence, is_failure, status, detail=detail)


def failed_command(evidence: str) -> Finding:
    """It is only suspect: tests that fail end so too, and the caller needs their output."""
    return Finding(f"the command failed, by {evidence}", 0.95, is_failure=False, is_sure=False)


def summarize(
    findings: list[Finding], odd_latency: str | None, threshold: float, reject_suspect: bool
) -> HallucinationResult:
    """Put the deciding finding first, and give the verdict.

    Faults in one response tend to share a cause, so the strongest counts and they do not add up.
    An odd latency is reported and has no weight: a cache hit or a slow network breaks nothing.
    """
    if not findings and not odd_latency:
        return NOTHING_UNUSUAL
    findings.sort(key=lambda f: (not (f.is_sure and f.confidence >= threshold), -f.confidence))
    signals = list(dict.fromkeys(finding.text for finding in findings))[:MAX_SIGNALS]
    if odd_latency:
        signals[MAX_SIGNALS - 1 :] = [odd_latency]
    confidence = findings[0].confidence if findings else 0.0
    is_noticed = confidence >= threshold
    is_rejected = is_noticed and (reject_suspect or findings[0].is_sure)
    is_suspect = is_noticed and not is_rejected
    return HallucinationResult(is_rejected, confidence, signals[0], tuple(signals), is_suspect)
