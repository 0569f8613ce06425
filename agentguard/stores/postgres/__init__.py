"""State in Postgres."""
