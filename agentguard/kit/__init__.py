"""What layers are written with. The built-in ones use nothing else, and yours may use it all."""

from agentguard._support.copies import is_immutable, private_copy
from agentguard._support.entries import current_session
from agentguard._support.fingerprint import digest
from agentguard._support.frameworks import (
    is_control_flow,
    is_control_value,
    is_error_value,
    is_pause,
    is_pause_value,
)
from agentguard._support.identity import identity, name_of
from agentguard._support.ids import unique_id
from agentguard._support.leaves import COLLECTIONS, fields_of, texts_in, with_fields, with_items
from agentguard._support.locking import LOCK
from agentguard._support.loops import running_loop
from agentguard._support.redaction import REDACTED, describe_error, names_a_secret, redact_result
from agentguard._support.tokens import token_spans
from agentguard._support.values import NO_VALUE, SCALARS
from agentguard.algorithms.machine import Machine
from agentguard.core import lost_sessions, settings
from agentguard.core.attempt import Attempt
from agentguard.core.bookmarks import Bookmarks
from agentguard.core.call import ToolCall, callers_of, new_call
from agentguard.core.callbacks import consult, invoke, require_callable_from
from agentguard.core.deadlines import clocks_stopped, time_to_wait
from agentguard.core.events import emit, is_heard
from agentguard.core.keys import KeyMaker
from agentguard.core.layer import Handler, Layer, ResultCheck
from agentguard.core.origin import caution_model, is_made_by_model, models_mark
from agentguard.core.runtime import RUNTIME, PerRuntime
from agentguard.core.session import Session, key_part
from agentguard.core.substitutes import Substitute
from agentguard.core.sync import original
from agentguard.core.timeouts import in_time, under_deadline
from agentguard.core.tool import Tool
from agentguard.core.trust import is_trusted, trust_of
from agentguard.core.usage import Amounts, Remaining, Usage, to_dollars, to_picos
from agentguard.core.verdicts import calls_for_fallback, verdict_on
from agentguard.core.waiting import Place, clean_up, round_up, run_off_loop, sleep, wake_first
from agentguard.failures import Effect, Outcome, Verdict, causes, note
from agentguard.kit.blocks import BlockGate
from agentguard.kit.gates import Failures, Gate, Permit, Request, Requester
from agentguard.kit.portable import Portable
from agentguard.kit.session_limits import Limiter
from agentguard.kit.shares import Share
from agentguard.kit.state import (
    Per,
    Scope,
    StatefulLayer,
    check_per,
    find_memory_of,
    memory_of,
    scope_key,
    session_of,
)
from agentguard.stores.base import Cell, Step, Store
from agentguard.stores.opening import default_store

__all__ = [
    "COLLECTIONS",
    "LOCK",
    "NO_VALUE",
    "REDACTED",
    "RUNTIME",
    "SCALARS",
    "Amounts",
    "Attempt",
    "BlockGate",
    "Bookmarks",
    "Cell",
    "Effect",
    "Failures",
    "Gate",
    "Handler",
    "KeyMaker",
    "Layer",
    "Limiter",
    "Machine",
    "Outcome",
    "Per",
    "PerRuntime",
    "Permit",
    "Place",
    "Portable",
    "Remaining",
    "Request",
    "Requester",
    "ResultCheck",
    "Scope",
    "Session",
    "Share",
    "StatefulLayer",
    "Step",
    "Store",
    "Substitute",
    "Tool",
    "ToolCall",
    "Usage",
    "Verdict",
    "callers_of",
    "calls_for_fallback",
    "causes",
    "caution_model",
    "check_per",
    "clean_up",
    "clocks_stopped",
    "consult",
    "current_session",
    "default_store",
    "describe_error",
    "digest",
    "emit",
    "fields_of",
    "find_memory_of",
    "identity",
    "in_time",
    "invoke",
    "is_control_flow",
    "is_control_value",
    "is_error_value",
    "is_heard",
    "is_immutable",
    "is_made_by_model",
    "is_pause",
    "is_pause_value",
    "is_trusted",
    "key_part",
    "lost_sessions",
    "memory_of",
    "models_mark",
    "name_of",
    "names_a_secret",
    "new_call",
    "note",
    "original",
    "private_copy",
    "redact_result",
    "require_callable_from",
    "round_up",
    "run_off_loop",
    "running_loop",
    "scope_key",
    "session_of",
    "settings",
    "sleep",
    "texts_in",
    "time_to_wait",
    "to_dollars",
    "to_picos",
    "token_spans",
    "trust_of",
    "under_deadline",
    "unique_id",
    "verdict_on",
    "wake_first",
    "with_fields",
    "with_items",
]
