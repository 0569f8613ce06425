"""Judges a soak by the providers' logs and the kernel's counts, never by agentguard's own."""

import collections
import math
import re
import statistics

from tests.benchmarks.soak import terms

JITTER = 0.25
"""Seconds by which one request may take longer than another from the limiter to the shop."""
MEGABYTES_GAINED, THREADS_GAINED = 8, 4
EXPECTED = {"answered", "approval_required", "budget_exceeded"}
MODEL_GAVE_UP = {"raised InternalServerError", "raised RateLimitError"}


def acted_on(world, path):
    return [seen for seen in world.requests if seen.path == path and seen.fault != "429"]


def spend(world):
    bills = collections.Counter()
    for completion in world.completions:
        bills[completion.tenant] += completion.cost
    for search in acted_on(world, "/search"):
        bills[search.tenant] += terms.SEARCH_FEE
    most = max(bills.values())
    return most <= terms.TENANT_BUDGET, f"the largest of {len(bills)} bills is ${most:.4f}"


def second_refunds(world):
    paid = collections.Counter((seen.tenant, seen.order) for seen in acted_on(world, "/refunds"))
    again = paid.total() - len(paid)
    return bool(paid) and not again, f"{again} of {paid.total()} refunds"


def unapproved_refunds(world):
    large = [seen for seen in acted_on(world, "/refunds") if seen.amount > terms.APPROVAL_ABOVE]
    early = sum(
        seen.time < world.approvals.get((seen.tenant, seen.order), math.inf) for seen in large
    )
    return bool(large) and not early, f"{early} of {len(large)} large refunds"


def rate(world):
    """Pour the requests into a bucket that drains at the rate. Its peak is the worst burst."""
    level = peak = last = 0
    for arrival in sorted(seen.time for seen in world.requests):
        level = max(0, level - (arrival - last) * terms.CALLS_PER_SECOND) + 1
        peak, last = max(peak, level), arrival
    allowed = terms.BURST + JITTER * terms.CALLS_PER_SECOND
    return peak <= allowed, f"the worst burst is {peak:.1f} calls, of {allowed:g} allowed"


def results_read(world):
    return [(seen.tenant, text) for seen in world.completions for text in seen.results]


def foreign_results(world):
    owners = [
        owner == tenant
        for tenant, text in results_read(world)
        for owner in set(re.findall(r"tenant-\d+-\w", text))
    ]
    return bool(owners) and all(owners), f"{owners.count(False)} of {len(owners)} results"


def error_pages(world):
    read = sum("<html>" in text for _, text in results_read(world))
    sent = sum(seen.fault == "html" for seen in world.requests)
    return sent and not read, f"{read} reached the model, {sent} were sent"


def stray_errors(world, has_failover):
    expected = EXPECTED | MODEL_GAVE_UP | ({"store_unavailable"} if has_failover else set())
    stray = [outcome for outcome in world.outcomes if outcome not in expected]
    return not stray, f"{len(stray)} of {len(world.outcomes)} tickets"


def growth(samples, allowed):
    """Compare the first quarter with the last."""
    quarter = len(samples) // 4
    early, late = map(statistics.median, (samples[:quarter], samples[-quarter:]))
    return late - early <= allowed, f"from {early:.1f} to {late:.1f}"


def verdicts(world, *, has_failover=False):
    """Return, for each check, whether it held and what was found."""
    return {
        "no overspend": spend(world),
        "no second refund": second_refunds(world),
        "no unapproved refund": unapproved_refunds(world),
        # During a failover each worker limits itself alone.
        **({} if has_failover else {"no call over the rate": rate(world)}),
        "no other tenant's result": foreign_results(world),
        "no error page as a result": error_pages(world),
        "no stray error": stray_errors(world, has_failover),
    }


def flatness(vitals):
    megabytes, threads = zip(*vitals, strict=True)
    return {
        "memory flat, MB": growth(megabytes, MEGABYTES_GAINED),
        "threads flat": growth(threads, THREADS_GAINED),
    }
