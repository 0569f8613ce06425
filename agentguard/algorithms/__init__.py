"""Pure state machines. They are given the time, and do no I/O."""
