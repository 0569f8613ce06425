"""State in Redis or Valkey. Each Lua file mirrors the state machine of the same name."""
