"""Where the state machines' state lives."""
