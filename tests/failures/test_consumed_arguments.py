"""A retry or a fallback never gets an argument that an attempt has used up."""

import io
import os
import tempfile
from dataclasses import dataclass

import pytest

from agentguard import Retry, guard
from tests.support.kinds import attempt


@dataclass
class Attachment:
    file: object


def flaky(read):
    bodies = []

    def upload(source):
        bodies.append(read(source))
        if len(bodies) == 1:
            raise ConnectionError("not yet")
        return bodies

    return upload


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda file: file, lambda file: file),
        (lambda file: {"files": [("a.txt", file)]}, lambda form: form["files"][0][1]),
        (Attachment, lambda attachment: attachment.file),
    ],
)
@pytest.mark.parametrize("open_file", [io.BytesIO, tempfile.NamedTemporaryFile])
def test_a_file_is_rewound_to_where_it_stood(kind, wrap, unwrap, open_file):
    with open_file() as file:
        file.write(b"header report")
        file.seek(7)
        upload = kind.guard(flaky(lambda source: unwrap(source).read()), max_retries=1)
        assert upload(wrap(file)) == [b"report", b"report"]


def pipe():
    reading, writing = os.pipe()
    os.write(writing, b"report")
    os.close(writing)
    return open(reading, "rb")


def read_and_close(file):
    with file:
        return file.read()


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda: (row for row in "ab"), next),
        (lambda: iter([1, 2]), list),
        (lambda: map(str, [1, 2]), list),
        (pipe, read_and_close),
        (lambda: io.BytesIO(b"report"), read_and_close),
    ],
)
def test_what_cannot_be_rewound_is_not_retried_and_the_note_says_why(single, make, read):
    options = {"max_retries": 1, "read_only": True, "fallback": lambda source: "nothing"}
    error = attempt(single.guard(flaky(read), **options), source=make())
    assert isinstance(error, ConnectionError)
    assert "its argument 'source'" in error.__notes__[0]


@pytest.mark.parametrize("make", [lambda: (row for row in "ab"), lambda: iter([1, 2])])
def test_an_iterator_that_was_not_touched_is_retried(make):
    assert guard(flaky(lambda source: None), max_retries=1)(make()) == [None, None]


def test_a_fallback_gets_the_whole_file():
    upload = guard(flaky(lambda file: file.read()), fallback=lambda source: source.read())
    assert upload(io.BytesIO(b"report")) == b"report"


def test_a_client_with_a_read_method_is_no_file():
    class Vault:
        def read(self):
            return "secret"

    assert guard(flaky(Vault.read), max_retries=1)(Vault()) == ["secret", "secret"]


def test_a_file_that_a_plain_object_holds_is_rewound():
    class Attachment:
        def __init__(self):
            self.file, self.numbers = io.BytesIO(b"abc"), iter(range(9))

    read = []

    @guard(retry=Retry(1, initial_delay=0))
    def upload(attachment):
        read.append(attachment.file.read())
        raise ConnectionRefusedError

    with pytest.raises(ConnectionRefusedError):
        upload(Attachment())
    assert read == [b"abc", b"abc"]
