import json
from typing import NamedTuple

import pytest

from agentguard.cli import main


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def data(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def complaint(self):
        assert (self.status, self.out, self.err.count("\n")) == (1, "", 1), self
        return self.err


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in a folder of its own."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return Done(ended.value.code, *capsys.readouterr())

    return run
