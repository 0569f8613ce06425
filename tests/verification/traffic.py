"""Made-up APIs with the habits of real ones: ids, heavy tails, optional parts and variants."""

import random

from agentguard import ResponseVerifier

BAD_GATEWAY = "<html><head><title>502 Bad Gateway</title></head><body>nginx</body></html>"
WORDS = "alpha brook cedar delta ember fjord grove heron inlet juniper kelp larch".split()  # noqa: SIM905


def words(rng, count):
    return " ".join(rng.choices(WORDS, k=count))


def order(rng):
    return {
        "id": rng.randrange(10**9),
        "status": rng.choice(["paid", "shipped", "failed"]),
        "total": round(rng.uniform(20, 200), 2),
        "coupon": rng.choice([None, "SPRING"]),
        "customer": {"name": words(rng, 2), "vip": rng.random() < 0.2},
        "items": [
            {"sku": words(rng, 1), "price": rng.randint(5, 90)} for _ in range(rng.randint(1, 4))
        ],
    }


def search(rng):
    hits = [
        {
            "title": rng.choice(["Error handling", "Why builds fail", words(rng, 3)]),
            "stars": int(rng.paretovariate(0.7)) - 1,
            "bytes": int(rng.lognormvariate(9, 3)),
            "score": rng.gauss(0, 1),
            **({"licence": {"key": "mit"}} if rng.random() < 0.6 else {}),
        }
        for _ in range(rng.choice([0, 1, 3, 20]))
    ]
    return {"hits": hits, "total": len(hits), "next": rng.choice([None, "abc"]), "error": None}


def quotes(rng):
    names = ("".join(rng.choices("ABCDEFGH", k=3)) for _ in range(rng.randint(1, 5)))
    return {name: {"bid": rng.lognormvariate(4, 1), "venue": "X"} for name in names}


def wallet(rng):
    cards = {f"card_{rng.randrange(10**4, 10**7)}": {"brand": "visa"} for _ in range(2)}
    return {"owner": words(rng, 1), "cards": cards}


def feed(rng):
    sorts = rng.choices(["push", "comment", "fork", "release"], [70, 25, 4, 1], k=2)
    return [{"type": sort, "actor": words(rng, 1), "payload": {sort: 1}} for sort in sorts]


def lookup(rng):
    return rng.choices([order(rng), None, "No matching order"], [80, 10, 10])[0]


def log_tail(rng):
    levels = rng.choices(["INFO", "WARNING", "ERROR"], [7, 2, 1], k=rng.randint(1, 3))
    return "\n".join(f"{level}: {words(rng, 4)}" for level in levels)


def grep(rng):
    return rng.choices([f"main.py:3: {words(rng, 3)}", "", "x.py:9: raise ValueError"], [6, 3, 1])[
        0
    ]


def page(rng):
    title = rng.choice([words(rng, 3), "How to fix a 502 Bad Gateway", "Errors and exceptions"])
    return f"<!DOCTYPE html><html><title>{title}</title><body>{words(rng, 50)}</body></html>"


APIS = [order, search, quotes, wallet, feed, lookup, log_tail, grep, page]


def responses(api=order, count=30, seed=0):
    rng = random.Random(seed)
    return [api(rng) for _ in range(count)]


def trained(api=order, count=30, tool_name="", **settings):
    verifier = ResponseVerifier(**settings)
    for response in responses(api, count):
        verifier.verify(response, tool_name=tool_name)
    return verifier


def an_order(without=None, seed=99, **fields):
    return {k: v for k, v in (order(random.Random(seed)) | fields).items() if k != without}


def flags(verifier, stream, **options):
    return [verifier.verify(response, **options).is_anomalous for response in stream]


def verdicts(verifier, stream, **options):
    results = [verifier.verify(response, **options) for response in stream]
    assert not any(result.is_anomalous and result.is_suspect for result in results)
    return [
        "rejected" if r.is_anomalous else "suspect" if r.is_suspect else "fine" for r in results
    ]
