"""Catches tools that fail without raising."""

from agentguard.verification.findings import HallucinationResult
from agentguard.verification.verifier import VERIFIERS, ResponseVerifier

__all__ = ["VERIFIERS", "HallucinationResult", "ResponseVerifier"]
