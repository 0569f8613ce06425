import os

import pytest

from tests.support import databases

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)


@pytest.fixture(autouse=True)
def _no_waiting(clock):
    pass


@pytest.fixture(scope="session")
def postgres():
    with databases.postgres() as port:
        yield port


@pytest.fixture(scope="session")
def mariadb():
    with databases.mariadb() as port:
        yield port
