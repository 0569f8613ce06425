from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from agentguard.algorithms.ledger import UNLIMITED, Allowance, Ledger
from agentguard.algorithms.steps import ADMIT, APPLY, apply_steps

PERIOD = 100


def allowance(cost, period=0):
    limits = (cost,) + (UNLIMITED,) * 5
    return Allowance(limits, (cost // 2, *limits[1:]), period)


class LedgerModel(RuleBasedStateMachine):
    """Checks three ledgers against a journal of every charge."""

    def __init__(self):
        super().__init__()
        self.books = [(Ledger(), rules) for rules in (allowance(60), allowance(25))]
        self.books.append((Ledger(), allowance(20, PERIOD)))
        self.now, self.journal, self.open, self.alerts = 1, [], [], []

    def total(self, book):
        is_periodic = self.books[book][1].period
        return sum(
            entry["amount"]
            for entry in self.journal
            if book in entry["books"]
            and (not is_periodic or entry["at"] // PERIOD == self.now // PERIOD)
        )

    def apply(self, chosen, operation, argument, mode):
        books = enumerate(self.books[book] for book in chosen)
        steps = [(place, operation, *book, argument, True, True) for place, book in books]
        return apply_steps(steps, self.now, self.now, mode) or {}

    def note_alerts(self, chosen, notices):
        for place, notice in notices:
            book = chosen[place]
            alert = book, self.now // PERIOD if self.books[book][1].period else 0
            assert notice.is_alert
            assert alert not in self.alerts
            assert notice.used == self.total(book) >= self.books[book][1].marks[0]
            self.alerts.append(alert)

    @rule(seconds=st.sampled_from([1, 60, 99]))
    def wait(self, seconds):
        self.now += seconds

    @rule(chosen=st.lists(st.integers(0, 2), min_size=1, unique=True), amount=st.integers(1, 12))
    def reserve(self, chosen, amount):
        fits = all(self.total(book) + amount <= self.books[book][1].limits[0] for book in chosen)
        replies = self.apply(chosen, Ledger.charge, (((0, amount),), True), ADMIT)
        notices = [(place, notice) for place in replies for notice in replies[place].notices]
        assert any(reply.is_refused for reply in replies.values()) != fits
        if fits:
            self.journal.append({"books": chosen, "amount": amount, "at": self.now})
            self.open.append(self.journal[-1])
            self.note_alerts(chosen, notices)
        else:
            assert notices[-1][1].used == self.total(chosen[notices[-1][0]])

    @precondition(lambda self: self.open)
    @rule(which=st.integers(0, 9), actual=st.integers(0, 14))
    def settle(self, which, actual):
        entry = self.open.pop(which % len(self.open))
        difference = actual - entry["amount"]
        order = ((0, difference),), entry["at"]
        replies = self.apply(entry["books"], Ledger.correct, order, APPLY)
        notices = [(place, notice) for place in replies for notice in replies[place]]
        at = self.now if difference > 0 else entry["at"]
        self.journal.append({**entry, "amount": difference, "at": at})
        self.note_alerts(entry["books"], notices)

    @invariant()
    def agrees(self):
        for book, (ledger, rules) in enumerate(self.books):
            assert ledger.read(self.now, rules).cost == self.total(book)


TestLedger = LedgerModel.TestCase
