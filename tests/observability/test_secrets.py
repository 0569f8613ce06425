from typing import NamedTuple

from agentguard import Recorder, configure, guard


class Login(NamedTuple):
    user: str
    password: str


def test_secrets_in_named_tuples_and_under_other_common_names_stay_out_of_the_trace(tmp_path):
    configure(record=Recorder(tmp_path / "traces.db", arguments=True))
    names = {
        "access_tokens": ["HIDDEN"],
        "db_pass": "HIDDEN",
        "jwt": "HIDDEN",
        "openai_key": "HIDDEN",
    }
    guard(lambda **arguments: None)(login=Login("shown", "HIDDEN"), **names)
    configure(record=None)
    written = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert (b"shown" in written, b"HIDDEN" in written) == (True, False)
