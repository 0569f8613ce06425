"""Shows what the guards did: running totals, OpenTelemetry and recorded traces."""
