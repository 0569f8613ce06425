"""Reads the errors of DB-API drivers, which share their class names and little else."""

from agentguard.failures.chains import attribute
from agentguard.failures.verdict import Failure

# Even a connection that was never made frees no key here: the tool may have acted elsewhere.
_TRY_LATER = Failure.UNAVAILABLE

_BY_SQLSTATE = {
    "08001": _TRY_LATER,
    "08004": _TRY_LATER,
    "25006": _TRY_LATER,  # A replica, after a failover.
    "40003": Failure.NO_ANSWER,
    "55P03": _TRY_LATER,
    "57014": Failure.TIMED_OUT,
    "57P03": _TRY_LATER,
    "HYT00": Failure.TIMED_OUT,
    "08": Failure.NO_ANSWER,
    "28": _TRY_LATER,
    "40": _TRY_LATER,  # A deadlock or a serialisation failure, and so rolled back.
    "53": _TRY_LATER,
    "57": Failure.NO_ANSWER,
    "58": Failure.NO_ANSWER,
    "XX": Failure.NO_ANSWER,
}
_BY_MYSQL_CODE = {
    **dict.fromkeys((1040, 1045, 1203, 1205, 1213, 1290, 2002, 2003, 2005), _TRY_LATER),
    **dict.fromkeys((1053, 1152, 1158, 1159, 1160, 1161, 1927, 4031), Failure.NO_ANSWER),
    **dict.fromkeys(range(2006, 2100), Failure.NO_ANSWER),
    **dict.fromkeys((1317, 1969, 3024), Failure.TIMED_OUT),
}
_BY_SQLITE_CODE = {
    **dict.fromkeys(("BUSY", "LOCKED", "PROTOCOL", "FULL", "NOMEM"), _TRY_LATER),
    **dict.fromkeys(("IOERR", "CORRUPT", "INTERRUPT"), Failure.NO_ANSWER),
}
_MISTAKES = frozenset({"IntegrityError", "ProgrammingError", "DataError", "NotSupportedError"})
_NOT_CONNECTED = (
    "connection failed",
    "connection to server",
    "could not connect",
    "translate host",
)


def read_database_error(error: BaseException) -> Failure | None:
    """Return what happened, or None if this is no driver's error."""
    names = {base.__name__ for base in type(error).__mro__}
    is_dbapi = "Error" in names and not names.isdisjoint(("DatabaseError", "InterfaceError"))
    if not (is_dbapi or "PostgresError" in names):
        return None
    if isinstance(name := attribute(error, "sqlite_errorname"), str):
        return _BY_SQLITE_CODE.get(name.split("_")[1], Failure.MISTAKE)
    code = error.args[0] if error.args else None
    if isinstance(code, int) and 1000 <= code < 5000:
        return _BY_MYSQL_CODE.get(code, Failure.MISTAKE)
    state = attribute(error, "sqlstate") or attribute(error, "pgcode") or code
    if isinstance(state, str) and len(state) == 5 and state[-1].isdigit():
        return _BY_SQLSTATE.get(state) or _BY_SQLSTATE.get(state[:2], Failure.MISTAKE)
    if names & _MISTAKES:
        return Failure.MISTAKE
    text = str(error).lower()
    was_connecting = "ConnectionTimeout" in names or any(part in text for part in _NOT_CONNECTED)
    return _TRY_LATER if was_connecting or "deadlock" in text else Failure.NO_ANSWER
