"""Keeps the whole of long results, for a model to page through and search."""

import re
import sys

from cachetools import TTLCache

from agentguard._support.ids import unique_id
from agentguard._support.locking import LOCK
from agentguard.errors import ModelRetry
from agentguard.sessions import current_session

MAX_BYTES = 64_000_000
SECONDS_KEPT = 3600

_ROOM_FOR_A_NOTE = 60
_AROUND_A_MATCH = 100


class KeptResults:
    """One toolbox's long results. Each can be read only in the session that got it."""

    def __init__(self, page_length: int) -> None:
        self._room = page_length - _ROOM_FOR_A_NOTE
        self._texts: TTLCache[tuple[str, str], str] = TTLCache(
            MAX_BYTES, SECONDS_KEPT, getsizeof=sys.getsizeof
        )

    def keep(self, text: str) -> str:
        """Return the words that tell the model how to read `text`, or none if it is not kept."""
        session = current_session()
        if session is None or sys.getsizeof(text) > MAX_BYTES:
            return ""
        id = unique_id()[-12:]
        with LOCK:
            self._texts[session.owner_key, id] = text
        return f'; use read_result(id="{id}")'

    def read_result(self, id: str, offset: int = 0, search: str = "") -> str:
        """Read a cut result from a character offset on, or list the places where a text occurs."""
        session = current_session()
        with LOCK:
            text = self._texts.get((session.owner_key, id)) if session else None
        if text is None:
            raise ModelRetry("No result is kept under that id. Call its tool again.")
        if not 0 <= offset < len(text):
            raise ModelRetry(f"The offset must be from 0 to {len(text) - 1}.")
        return self._matches(text, offset, search) if search else self._page(text, offset)

    def _page(self, text: str, offset: int) -> str:
        end = offset + self._room
        if end >= len(text):
            return text[offset:]
        end = text.rfind("\n", offset + self._room // 2, end) + 1 or end
        return f"{text[offset:end]}\n[more from offset={end} of {len(text)}]"

    def _matches(self, text: str, offset: int, search: str) -> str:
        pattern, shown = re.compile(re.escape(search[:200]), re.IGNORECASE), ""
        reach = min(_AROUND_A_MATCH, self._room // 4)
        while match := pattern.search(text, offset):
            earliest, latest = max(0, match.start() - reach), match.end() + reach
            start = text.rfind("\n", earliest, match.start()) + 1 or earliest
            end = text.find("\n", match.end(), latest) + 1 or latest
            line = f"offset {start}: {text[start:end].rstrip()}\n"[: self._room]
            if len(shown) + len(line) > self._room:
                return f"{shown}[more matches from offset={match.start()}]"
            shown, offset = shown + line, end
        return shown or "No match."
