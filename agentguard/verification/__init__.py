"""Catches tools that fail without raising."""

from agentguard.verification.findings import HallucinationResult
from agentguard.verification.verifier import ResponseVerifier

__all__ = ["HallucinationResult", "ResponseVerifier"]
