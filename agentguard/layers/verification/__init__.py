"""Catches tools that fail without raising."""

from agentguard.layers.verification.findings import HallucinationResult
from agentguard.layers.verification.verifier import VERIFIERS, ResponseVerifier

__all__ = ["VERIFIERS", "HallucinationResult", "ResponseVerifier"]
