"""What some tests need beyond the `test` extra. CI has it all, so there a lack is a failure."""

import importlib
import os

import pytest


def lacking(what):
    (pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip)(what)


def module(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        lacking(f"{name} is not installed; it is in the `clients` extra")
