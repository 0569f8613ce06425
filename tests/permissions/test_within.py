"""`Within`, held to what the file system itself does."""

import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from agentguard import (
    ConfigurationError,
    Hosts,
    PermissionDeniedError,
    Trusted,
    Within,
    guard,
    session,
)
from tests.support.kinds import attempt

LINKS = {
    "out": "../reports-private",
    "leak.txt": "../reports-private/a.txt",
    "here": ".",
    "deep": "sub/sub",
    "loop": "loop",
    "dangling": "../reports-private/new.txt",
}
STEPS = [*LINKS, "sub", "a.txt", "..", "..", ".", "", "missing", "reports", "reports-private"]


@pytest.fixture
def reports(tmp_path, monkeypatch):
    """Each `a.txt` says whether it is inside."""
    root = tmp_path.resolve() / "reports"
    for folder in (root / "sub/sub", root / "sub", root, root.parent / "reports-private"):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "a.txt").write_text("outside" if "private" in folder.name else "inside")
    (root.parent / "a.txt").write_text("outside")
    for name, target in LINKS.items():
        (root / name).symlink_to(target)
    monkeypatch.chdir(root)
    return root


def read(path):
    return Path(path).read_text()


@settings(max_examples=1500)
@given(
    steps=st.lists(st.sampled_from(STEPS), max_size=5), last=st.sampled_from(["a.txt", "leak.txt"])
)
def test_a_tool_reads_all_that_is_inside_and_nothing_else(reports, steps, last):
    path = "/".join([str(reports), *steps, last])
    really, guarded = (
        attempt(read, path),
        attempt(guard(read, allow={"path": Within(reports)}), path),
    )
    assert guarded != "outside"
    if really == "inside":
        assert guarded == "inside"
    if really == "outside":
        assert isinstance(guarded, PermissionDeniedError)


@pytest.mark.parametrize(
    "path",
    [
        "dangling",
        "out/new.txt",
        "missing/../loop/../dangling",
        "../reports2",
        "",
        "a\0",
        "a/" * 3000,
        7,
    ],
    ids=lambda path: repr(path)[:30],
)
def test_a_tool_makes_nothing_outside(reports, path):
    with pytest.raises(PermissionDeniedError):
        guard(lambda path: None, allow={"path": Within(reports)})(path)


def test_the_tool_gets_the_path_that_was_judged_in_the_form_that_was_sent(reports):
    tool = guard(
        lambda path, *more, to=None: (path, more, to),
        allow=dict.fromkeys(("path", "more", "to"), Within(reports)),
    )
    judged = reports / "sub/new.txt"
    assert tool("deep/../new.txt", Path("sub/new.txt"), b"here", to=["."]) == (
        str(judged),
        (judged, os.fsencode(reports)),
        [str(reports)],
    )


def test_a_path_inside_a_record_is_replaced_in_a_copy(reports):
    class Job(BaseModel, frozen=True):
        options: dict

    job = Job(options={"file": "here/a.txt"})
    tool = guard(lambda job: job, allow={"job.options.file": Within(reports)})
    assert tool(job) == Job(options={"file": str(reports / "a.txt")})
    assert job.options == {"file": "here/a.txt"}


def test_a_predicate_beside_it_judges_the_resolved_path_and_trust_the_one_that_was_sent(reports):
    (reports / "notes.md").symlink_to("a.txt")
    rule = (lambda path: path.endswith(".md")) & Within(reports)
    assert isinstance(attempt(guard(read, allow={"path": rule}), "notes.md"), PermissionDeniedError)
    with session() as run:
        run.trust("Read a.txt, please.")
        assert guard(read, allow={"path": Within(reports) & Trusted()})("a.txt") == "inside"


def test_so_does_a_rule_on_the_whole_record(reports):
    (reports / "notes.md").symlink_to("a.txt")
    allow = {"job": lambda job: job["path"].endswith(".md"), "job.path": Within(reports)}
    assert attempt(guard(lambda job: job, allow=allow), {"path": "notes.md"}).parameter == "job"


def test_a_url_is_no_path(reports):
    tool = guard(lambda source: source, allow={"source": Within(reports) | Hosts("example.com")})
    assert tool("https://example.com/a") == "https://example.com/a"
    assert isinstance(attempt(tool, "https://example.net/a"), PermissionDeniedError)


def test_the_folder_may_be_a_link_or_the_root(reports):
    for folder in ("deep", "/"):
        assert guard(read, allow={"path": Within(folder)})("sub/sub/a.txt") == "inside"


@pytest.mark.parametrize("folders", [(), ("",), (None,), (["/srv"],)], ids=str)
def test_it_needs_folders(folders):
    with pytest.raises(ConfigurationError):
        Within(*folders)
