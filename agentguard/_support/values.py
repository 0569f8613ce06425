"""The plainest values, and the absence of one."""

from typing import Any, Final

SCALARS: Final[frozenset[type]] = frozenset({str, int, float, bool, bytes, type(None)})

NO_VALUE: Final[Any] = object()
"""Stands where None could be a value."""
