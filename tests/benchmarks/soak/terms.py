"""What the service promises, and what its providers charge."""

import os

# A short run, or one on a busy machine, needs a lower one for any tenant to reach it.
TENANT_BUDGET = float(os.environ.get("SOAK_TENANT_BUDGET", "0.35"))
SEARCH_FEE = 0.002
MODEL = "gpt-4o"
INPUT_PRICE, OUTPUT_PRICE = 2.5e-6, 10e-6
CALLS_PER_SECOND, BURST = 20, 5
APPROVAL_ABOVE = 100

GUARDS = (
    "budget",
    "at-most-once",
    "approval",
    "rate-limit",
    "tenant-scope",
    "verifier",
    "cache-size",
    "time-left",
)
"""What `--without` can switch off."""
