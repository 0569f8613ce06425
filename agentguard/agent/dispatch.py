"""Takes a model's call from its name and raw arguments to an observation."""

import contextvars
import difflib
import logging
from collections.abc import Collection, Sequence
from typing import Any

from agentguard._support.locking import LOCK
from agentguard._support.redaction import printable
from agentguard.agent.bridges import perform
from agentguard.agent.entry import MAX_ITEMS, Entry
from agentguard.agent.fitting import fit
from agentguard.agent.kept_results import KeptResults
from agentguard.agent.observation import Observation
from agentguard.agent.reading import CUT_OFF, unreadable
from agentguard.agent.rendering import written
from agentguard.arguments.intent import report
from agentguard.arguments.names import tool_meant
from agentguard.core.events import emit
from agentguard.core.origin import called_by_model
from agentguard.core.reports import report_bad_arguments
from agentguard.core.sync import original
from agentguard.errors import AgentGuardError, ModelRetry, UnknownToolError, ValidationError
from agentguard.failures import feedback_for, signal_in
from agentguard.layers.loop_detection import as_loop_if_repeated
from agentguard.sessions import current_session

_RETRIES = contextvars.ContextVar("agentguard.model_retries", default=0)


def model_retries() -> int:
    """Return how often in a row the running tool has raised `ModelRetry` in this run or session."""
    return _RETRIES.get()


class Dispatch:
    """A toolbox's tools, and the one way to them.

    Attributes:
        entries: The tools by their own names.
        by_api_name: The same by the names that the model APIs are given.
    """

    def __init__(self, max_length: int, max_model_retries: int, kept: KeptResults | None) -> None:
        self.entries: dict[str, Entry] = {}
        self.by_api_name: dict[str, Entry] = {}
        self.max_model_retries = max_model_retries
        self._max_length = max_length
        self._kept = kept
        self._has_counts = False

    def find(self, name: Any) -> Entry | None:
        """Return the tool that a model means by this name."""
        if not isinstance(name, str):
            return None
        if entry := self.entries.get(name) or self.by_api_name.get(name):
            return entry
        if meant := tool_meant(name, self.entries):
            return self.entries[meant]
        return self.by_api_name.get(tool_meant(name, self.by_api_name) or "")

    async def observe(
        self, asked: Any, sent: Any, call_id: str | None, is_async: bool, cut_off: bool = False
    ) -> Observation:
        """Run the call if it can be run. Only what is meant for the program is raised."""
        if (entry := self.find(asked)) is None:
            unknown = unknown_tool(asked, offered(self.entries))
            return refused(as_loop_if_repeated(unknown), call_id)
        name = entry.tool.name
        if asked != name and asked not in self.by_api_name:
            report(name, None, [("tool_name", ())])
        try:
            if cut_off:
                raise unreadable(name, CUT_OFF)
            args, kwargs = entry.bind(sent)
        except ValidationError as error:
            report_bad_arguments(error)
            return refused(as_loop_if_repeated(error), call_id)
        if entry.tool.is_async == is_async:
            return await self._run(entry, args, kwargs, call_id)
        return await perform(
            lambda: self._run(entry, args, kwargs, call_id),
            is_async=entry.tool.is_async,
            caller_is_async=is_async,
        )

    def is_out_of_retries(self, tool_name: str) -> bool:
        return self._retries().get(tool_name, 0) > self.max_model_retries

    async def _run(
        self, entry: Entry, args: list[Any], kwargs: dict[str, Any], call_id: str | None
    ) -> Observation:
        name = entry.tool.name
        retries = self._retries().get(name, 0) if self._has_counts else 0
        token = _RETRIES.set(retries) if retries != _RETRIES.get() else None
        try:
            with called_by_model(call_id) as cautions:
                value, has_more = await entry.run(args, kwargs)
        except Exception as error:
            if (signal := signal_in(error)) is not None:
                raise signal from signal.__cause__
            cause: Any = original(error)
            if isinstance(cause, ModelRetry):
                cautions += self._count_retry(name)
            text = self._fitted(feedback_for(cause), cautions)
            return Observation(False, text, None, cause, name, call_id)
        finally:
            if token is not None:
                _RETRIES.reset(token)
        if retries:
            self._retries().pop(name, None)
        text, attachments = written(value)
        if has_more:
            cautions.append(f"[truncated: these are the first {MAX_ITEMS:,} items]")
        text = self._fitted(text, cautions)
        return Observation(True, text, value, None, name, call_id, attachments)

    def _fitted(self, text: str, cautions: list[str]) -> str:
        """The result gives way to the cautions, so that no cut loses them."""
        if not cautions and len(text) <= self._max_length and text.isascii():
            return text
        ending = fit(with_cautions("", cautions), self._max_length // 2)
        room = self._max_length - len(ending)
        advice = self._kept.keep(text) if self._kept and len(text) > room else ""
        return fit(text, room, advice) + ending

    def _retries(self) -> dict[str, int]:
        session = current_session()
        return session.state.get(self, {}) if session else {}

    def _count_retry(self, name: str) -> list[str]:
        count, self._has_counts = 1, True
        if (session := current_session()) is not None:
            with LOCK:
                counts = session.state.setdefault(self, {})
                count = counts[name] = counts.get(name, 0) + 1
        emit("model_retry", None, logging.DEBUG, tool=name, count=count)
        stop = f"'{name}' has turned down {count} calls in a row. Stop, and tell the user."
        return [stop] if count > self.max_model_retries else []


def offered(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Return those that the current session allows."""
    session = current_session()
    return {name: e for name, e in entries.items() if session is None or session.allows(e.tool)}


def with_cautions(text: str, cautions: Sequence[str]) -> str:
    """Return a result's text, followed by the lines that layers have left for the model."""
    return "\n".join([text, *dict.fromkeys(cautions)])


def unknown_tool(name: Any, known: Collection[str]) -> UnknownToolError:
    """Announce a call of a tool that does not exist, and return its error."""
    shown = printable(name if isinstance(name, str) else "", 80)
    by_spelling = {each.casefold(): each for each in known}
    spellings = (shown.casefold(), shown.casefold().rpartition(".")[2])
    close = [c for s in spellings for c in difflib.get_close_matches(s, by_spelling, n=1)]
    hint = f" Did you mean '{by_spelling[close[0]]}'?" if close else ""
    error = UnknownToolError(
        f"There is no tool named '{shown}'.{hint}", tool_name=shown, available=list(known)
    )
    emit("unknown_tool", None, logging.WARNING, tool=shown, code=error.code)
    return error


def refused(error: AgentGuardError, call_id: str | None) -> Observation:
    return Observation(False, error.feedback, None, error, error.tool_name, call_id)
