"""The errors' public import path."""

from agentguard.errors import *  # noqa: F403
from agentguard.errors import __all__ as __all__
