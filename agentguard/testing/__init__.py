"""Helpers for testing code that uses guarded tools."""

import importlib
from typing import TYPE_CHECKING

# Loaded when first named, because pytest imports this package at the start of every run.
_MODULES = {
    "CapturedCall": "capture",
    "CapturedCalls": "capture",
    "capture_calls": "capture",
    "FakeClock": "clock",
    "Fault": "faults",
    "HTTPFault": "faults",
    "inject_faults": "faults",
    "isolated_state": "isolation",
    "FunctionModel": "models",
    "SchemaModel": "models",
    "ScriptedModel": "models",
    "ReplayCase": "replay",
    "replay_cases": "replay",
    "override": "swapping",
}

if TYPE_CHECKING:
    from agentguard.testing.capture import CapturedCall, CapturedCalls, capture_calls
    from agentguard.testing.clock import FakeClock
    from agentguard.testing.faults import Fault, HTTPFault, inject_faults
    from agentguard.testing.isolation import isolated_state
    from agentguard.testing.models import FunctionModel, SchemaModel, ScriptedModel
    from agentguard.testing.replay import ReplayCase, replay_cases
    from agentguard.testing.swapping import override
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "CapturedCall",
    "CapturedCalls",
    "FakeClock",
    "Fault",
    "FunctionModel",
    "HTTPFault",
    "ReplayCase",
    "SchemaModel",
    "ScriptedModel",
    "capture_calls",
    "inject_faults",
    "isolated_state",
    "override",
    "replay_cases",
]
