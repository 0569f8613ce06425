"""Adapters for agent frameworks. Import the module of yours; none is loaded from here."""
