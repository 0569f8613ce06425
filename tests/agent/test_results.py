"""What a model reads of a result, or of an error."""

import base64
import collections
import dataclasses
import datetime
import json
import re
import sqlite3
import subprocess

import pytest

from agentguard import Toolbox, current_call, kit, run_agent, session
from agentguard.agent import anthropic_model
from tests.support.llm_server import LLMServer, Reply

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 40
ENCODED = base64.b64encode(PNG).decode()
Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Page:
    day: datetime.date
    shot: bytes


def box_of(value, **options):
    def tool():
        if isinstance(value, Exception):
            raise value
        return value

    return Toolbox([tool], **options)


def text_of(value, **options):
    return box_of(value, **options).call("tool").text


def test_tables_and_arrays_become_json():
    numpy, pandas = pytest.importorskip("numpy"), pytest.importorskip("pandas")
    days = pandas.to_datetime(["2024-01-15", None])
    frame = pandas.DataFrame({"day": days, "n": [1, 2], "x": [0.1, None]}, index=["a", "b"])
    assert json.loads(text_of(frame)) == {
        "columns": ["index", "day", "n", "x"],
        "rows": [["a", "2024-01-15T00:00:00", 1, 0.1], ["b", None, 2, None]],
    }
    assert json.loads(text_of({"a": numpy.arange(2000)})) == {"a": list(range(2000))}
    assert text_of(pandas.Series([3], name="n")) == '{"columns":["n"],"rows":[[3]]}'
    assert text_of({numpy.int64(1): numpy.float32(0.5)}) == '{"1":0.5}'


def test_rows_keep_their_names():
    db = sqlite3.connect(":memory:")
    db.row_factory = sqlite3.Row
    assert text_of(db.execute("select 1 as id").fetchall()) == '[{"id":1}]'
    assert text_of(Point(1, 2)) == text_of([Point(1, 2)])[1:-1] == '{"x":1,"y":2}'
    db.close()


@pytest.mark.parametrize(
    "value",
    [
        PNG,
        Page(datetime.date.min, PNG),
        f"See data:image/png;base64,{ENCODED} here",
        {"screenshot": ENCODED},
        [{"type": "image", "data": ENCODED, "mimeType": "image/jpeg"}],
    ],
    ids=type,
)
def test_an_image_becomes_a_note_and_an_attachment(value):
    seen = box_of(value).call("tool")
    assert "[image/png, 10,248 bytes" in seen.text and len(seen.text) < 120
    assert seen.attachments == (("image/png", ENCODED),)


def test_each_provider_gets_its_own_block():
    call = {"type": "function_call", "name": "tool", "call_id": "c"}
    (result,) = box_of(PNG).call_all({"output": [call]})
    assert result["output"][1]["image_url"] == f"data:image/png;base64,{ENCODED}"
    with LLMServer(Reply(calls=[("tool", {})]), Reply("Done")) as server:
        run_agent(anthropic_model(server.anthropic(), "claude-haiku-4-5"), box_of(PNG), "Go")
        assert f"'data': '{ENCODED}'" in str(server.requests[-1])


@pytest.mark.parametrize("limit", [300, 2000])
def test_a_long_result_keeps_whole_lines_or_items_at_both_ends(limit):
    rows = [{"id": n, "tags": ["a,b", "]"]} for n in range(1000)]
    lines = "\n".join(map(json.dumps, rows))
    for value, unit in ((lines, "lines"), (rows, "items"), ({"n": 1, "rows": rows}, "items")):
        text = text_of(value, max_result_length=limit)
        head, missing, tail = re.split(rf"\n\[truncated: (\d+) {unit} omitted.*\]\n", text)
        kept = json.loads(head + tail) if unit == "items" else None
        if kept is None:
            kept = [json.loads(line) for line in f"{head}\n{tail}".splitlines()]
        kept = kept["rows"] if isinstance(kept, dict) else kept
        assert (kept[0], kept[-1], len(kept) + int(missing)) == (rows[0], rows[-1], 1000)
        assert all(row in rows for row in kept) and len(text) <= limit


def test_a_kept_result_is_paged_and_searched_in_its_own_session_alone():
    whole = "".join(f"line {n}\n" for n in range(500))
    box = box_of(whole, max_result_length=400, keep_results=True)
    with session("ours"):
        id = re.search(r'id="(\w+)"', box.call("tool").text)[1]
        read = ""
        while len(read) < len(whole):
            page = box.call("read_result", {"id": id, "offset": len(read)}).text
            read += page.partition("\n[more from")[0]
        assert read == whole
        found = box.call("read_result", {"id": id, "search": "LINE 250"}).text
        assert found == f"offset {whole.index('line 250')}: line 250\n"
    with session("theirs"):
        assert not box.call("read_result", {"id": id}).ok


def test_a_caution_survives_the_cut():
    def tool():
        kit.caution_model(current_call(), "This may be stale.")
        return "x" * 1000

    text = Toolbox([tool], max_result_length=200).call("tool").text
    assert text.endswith("x\nThis may be stale.") and len(text) <= 200


def test_a_failed_process_shows_the_lines_that_explain_it():
    noise = "compiling\n" * 5000
    key = "-----BEGIN PRIVATE KEY-----\nMIIEvQ\n"
    output = f"token=hunter2\n{noise}\x1b[31merror: no ';' in /srv/a/b.c\n{noise}stopped\n{key}"
    text = text_of(subprocess.CalledProcessError(2, "make", stderr=output.encode()))
    assert "error: no ';'" in text and "stopped" in text and len(text) < 2500
    assert not any(part in text for part in ("hunter2", "MIIEvQ", "/srv", "\x1b"))


def test_a_message_that_is_a_report_comes_whole_without_frames_or_values():
    frame = '  File "/srv/a.py", line 1, in f\n    secret_call()'
    error = RuntimeError(f"Query failed\n{frame}\nno column revenu\n[parameters: ('Ada',)]")
    assert text_of(error).splitlines()[1:-1] == ["no column revenu"]
