"""Adapters that make models of the SDKs' clients. They import no SDK."""
