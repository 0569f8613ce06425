"""What a session's calls have brought, and when one more would be a loop."""

from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import Any, NamedTuple

from agentguard.errors import AgentGuardError, LoopDetectedError
from agentguard.layers.loop_detection import signs
from agentguard.layers.loop_detection.likeness import digest

MAX_CALLS = 256
"""Different calls that are remembered, which bounds the length of a cycle."""

_MAX_WHOLE = 12
"""The latest calls, whose arguments and results are kept until a repeat needs them read."""

_GRACE = 3
"""Further failures that a run may have while its errors keep changing, which is progress."""

_MAX_ANSWERS = 4
_MAX_HASHED = 65_536
_SHORT_ANSWER = 200


class _Call:
    """One tool with one set of arguments."""

    first: Any
    """Its first result, in a tuple. Later the hash of its text, or None."""
    answers: tuple[int | None, ...] = ()
    """Digests of its latest results. Empty until it is repeated, which most calls never are."""
    repeats = 1
    """Runs since it last brought news, or had a fresh chance to."""
    streak = 1
    """Runs with no news from any call between them."""
    turn: int
    """The turn in which it last ran."""


class _Idle(NamedTuple):
    """A call that brought nothing new."""

    name: str
    is_same_error: bool


class History:
    """Judges progress. A call is news unless its result, or its tool's error, has come before.

    An edit or a pause gives every call a fresh chance: its next run is not held against it.
    """

    def __init__(self, max_repeats: int, max_failures: int, poll_interval: float) -> None:
        self._max_repeats, self._max_failures = max_repeats, max_failures
        self._poll_interval = poll_interval
        self._max_idle = max(2 * max_repeats - 1, 2)
        self._calls: OrderedDict[Hashable, _Call] = OrderedDict()
        self._whole: deque[_Call] = deque()
        self._errors: OrderedDict[Hashable, int] = OrderedDict()
        """For each tool's error, the turn in which it last came."""
        self._window: deque[_Idle | None] = deque(maxlen=self._max_idle + 2)
        self._failing: list[tuple[str, bool]] = []
        """Each failure since the last success: the tool, and whether its error was a new one."""
        self._maybe_edits: deque[tuple[int, str, dict[str, Any], Any]] = deque(maxlen=_MAX_WHOLE)
        self._turn = 0
        """Counts the calls that have ended. The three below are turns too."""
        self._last_news = self._last_edit = self._last_chance = 0
        self._last_active = float("inf")

    def admit(self, key: Hashable, name: str, now: float) -> None:
        """Raise `LoopDetectedError` if the call would only go on with a loop."""
        if now - self._last_active >= self._poll_interval:
            self._last_chance = self._turn + 1
        self._last_active = now
        if (known := self._calls.get(key)) is not None:
            if self._maybe_edits:
                self._find_edit()
            if known.turn < self._last_chance:
                return
            if known.repeats >= self._max_repeats or any(self._window):
                self._refuse_repeat(known, name)
        if self._failing:
            self._refuse_failing(name)

    def record_unread(self, now: float) -> None:
        """Note a call whose result is not compared, and so may have been news."""
        self._last_chance = self._turn = self._turn + 1
        self._failing, self._last_active = [], now
        self._window.append(None)

    def record(
        self, key: Hashable, name: str, inputs: dict[str, Any], kept: Any, raised: bool, now: float
    ) -> None:
        """Note a snapshot of what a call returned or raised."""
        turn = self._turn = self._turn + 1
        has_failed = raised or signs.reports_failure(kept)
        is_news, idle = True, None
        if (known := self._calls.get(key)) is None:
            known = self._add(key, kept)
            if not has_failed:
                self._maybe_edits.append((turn, name, inputs, kept))
        elif self._has_answered_so(known, kept):
            is_news = False
            self._calls[key] = self._calls.pop(key, known)  # Now the last to be forgotten.
            if known.turn >= self._last_chance:
                idle = self._count_repeat(known, name)
        if idle is None and known.repeats > 1:
            known.repeats = known.streak = 1
        if has_failed:
            if is_news and self._is_same_error(name, kept):
                is_news, idle = False, _Idle(name, is_same_error=True)
            if idle or (raised and is_news):
                self._note_failure(name, is_news)
        elif self._failing:
            self._failing = []
        if is_news:
            self._last_news = turn
        known.turn = turn
        self._window.append(idle)
        took, self._last_active = now - self._last_active, now
        if took >= 1 and not raised and self._has_waited(name, inputs, kept, took):
            self._last_chance = turn + 1

    def judge_invalid(self, error: AgentGuardError, fault: Hashable) -> AgentGuardError:
        """Note a call that could not run. Return its error, or a loop's if it keeps coming.

        It is judged once it is known to be invalid, so a corrected call is never refused for it.
        """
        name, key = error.tool_name, (error.tool_name, fault)
        self._turn += 1
        if known := self._calls.get(key):
            self._window.append(self._count_repeat(known, name))
        else:
            known, self._last_news = self._add(key, None), self._turn
            self._window.append(None)
        known.turn = self._turn
        is_stuck = known.repeats > 1 and len(self._idle()) > self._max_idle
        if known.streak <= self._max_repeats and not is_stuck:
            return error
        message = f"'{name}' has been called {known.repeats} times with the same mistake"
        return LoopDetectedError(
            message, tool_name=name, repeats=known.repeats, cycle=[name], advice=error.feedback
        )

    def _add(self, key: Hashable, kept: Any) -> _Call:
        call, whole = _Call(), self._whole
        call.first, call.turn = (kept,), self._turn
        self._calls[key] = call
        whole.append(call)
        if len(whole) > _MAX_WHOLE:
            old = whole.popleft()
            text = old.first and old.first[0]
            old.first = hash(text) if type(text) is str and len(text) <= _MAX_HASHED else None
            if len(self._calls) > MAX_CALLS:
                self._calls.popitem(False)
        return call

    def _count_repeat(self, call: _Call, name: str) -> _Idle:
        call.repeats += 1
        call.streak = call.streak + 1 if call.turn >= self._last_news else 1
        return _Idle(name, is_same_error=False)

    def _idle(self) -> list[_Idle]:
        return list(filter(None, self._window))

    def _note_failure(self, name: str, is_new: bool) -> None:
        self._failing = [*self._failing, (name, is_new)][-self._max_failures - _GRACE :]

    def _has_answered_so(self, call: _Call, kept: Any) -> bool:
        first, call.first = call.first, None
        answer = digest(kept)
        answers = (digest(first[0]),) if type(first) is tuple else call.answers
        is_same = answer in answers or (type(kept) is str and first == hash(kept))
        call.answers = answers if answer in answers else (answer, *answers[: _MAX_ANSWERS - 1])
        return is_same and answer is not None

    def _is_same_error(self, name: str, kept: Any) -> bool:
        if (error := digest(kept)) is None:
            return False
        self._find_edit()
        turn = self._errors.pop((name, error), -1)
        if len(self._errors) >= MAX_CALLS:
            self._errors.popitem(False)
        self._errors[name, error] = self._turn
        return turn >= self._last_edit

    def _find_edit(self) -> None:
        """Look through the new calls for an edit. It is put off until a repeat makes it matter."""
        calls = list(self._maybe_edits)
        self._maybe_edits.clear()
        for turn, name, inputs, kept in reversed(calls):
            if signs.may_be_edit(name, inputs, kept):
                self._last_edit, self._last_chance = turn, max(turn, self._last_chance)
                return

    def _has_waited(self, name: str, inputs: dict[str, Any], kept: Any, took: float) -> bool:
        # A slow call with much to say, such as a test run, was working and not waiting.
        is_brief = type(kept) is not str or len(kept) <= _SHORT_ANSWER
        return (took >= self._poll_interval and is_brief) or signs.is_wait(name, inputs)

    def _refuse_repeat(self, call: _Call, name: str) -> None:
        most = self._max_repeats
        idle = [idle.name for idle in self._idle()]
        if call.repeats >= most and call.streak >= most - 1 and call.turn >= self._last_news:
            message = f"'{name}' has run {call.repeats} times with the same arguments and results"
        elif len(idle) >= self._max_idle and call.repeats >= most - 2:
            message = (
                f"'{name}' has already run with these arguments, and {len(idle)} of the last "
                f"{len(self._window)} calls brought nothing new"
            )
        else:
            return
        cycle = list(dict.fromkeys([*idle, name]))
        if len(cycle) > 1:
            message += f" (the calls that repeat are to {', '.join(cycle)})"
        advice = (
            "Use the result that you have. If you are waiting for it to change, let "
            f"{self._poll_interval:g} seconds pass first."
        )
        raise LoopDetectedError(
            message, tool_name=name, repeats=call.repeats, cycle=cycle, advice=advice
        )

    def _refuse_failing(self, name: str) -> None:
        """Refuse once. The agent has then been told, and its next arguments may be the cure."""
        failing = [tool for tool, _ in self._failing]
        new_errors = sum(is_new for _, is_new in self._failing)
        allowed = self._max_failures + (_GRACE if new_errors >= _GRACE else 0)
        idle = self._idle()
        if len(failing) >= allowed and name in failing:
            message = f"The last {len(failing)} calls have all failed, so '{name}' did not run"
        elif len(idle) >= max(self._max_idle, self._max_failures) and (name, True) in idle:
            failing = [each.name for each in idle]
            message = f"'{name}' keeps giving the same error, whatever its arguments"
        else:
            return
        self._failing = []
        self._window.clear()
        advice = "Read the last error, and remove its cause or use another tool."
        raise LoopDetectedError(
            message, tool_name=name, repeats=len(failing), cycle=failing, advice=advice
        )
