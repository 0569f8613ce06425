"""The vocabulary that every layer shares: calls, sessions, errors, events and drivers."""
