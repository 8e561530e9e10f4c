"""Every test that takes `db` or `runtime` runs once on SQLite and once on Postgres."""

import os

import pytest

from queue_runtime.testing import harness
from tests.support import databases
from tests.support.cluster import HOW_TO_GET_POSTGRES, Cluster, find_binaries
from tests.support.processes import Processes

POSTGRES_URL = "QUEUE_RUNTIME_TEST_POSTGRES_URL"
NO_POSTGRES = f"Postgres was not found, so its tests were SKIPPED: {HOW_TO_GET_POSTGRES}"


def pytest_configure(config):
    """With several test processes, the first starts the server and the others inherit its URL."""
    os.environ.pop("QUEUE_RUNTIME_URL", None)
    if not os.environ.get(POSTGRES_URL) and find_binaries():
        cluster = Cluster(fsync="off", max_connections=300).__enter__()
        config.add_cleanup(cluster.__exit__)
        os.environ[POSTGRES_URL] = cluster.url


def pytest_terminal_summary(terminalreporter):
    if not os.environ.get(POSTGRES_URL):
        terminalreporter.write_line(NO_POSTGRES, yellow=True, bold=True)


@pytest.fixture
def missing():
    """Skips a test whose surroundings are not installed. In CI that is a failure."""
    return pytest.fail if os.environ.get("QUEUE_RUNTIME_TEST_STRICT") else pytest.skip


@pytest.fixture
def sqlite(tmp_path):
    return databases.SQLite(tmp_path)


@pytest.fixture
def postgres(missing):
    if not os.environ.get(POSTGRES_URL):
        missing(NO_POSTGRES)
    database = databases.Postgres()
    yield database
    database.drop()


@pytest.fixture(params=["sqlite", "postgres"])
def db(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def runtime(db):
    """An open runtime with no tasks, on the real clock."""
    async with db.runtime() as runtime:
        yield runtime


@pytest.fixture
async def t(db):
    """The harness, whose `t.runtime` is on a clock that the test sets."""
    async with harness(db.runtime(), db.url) as t:
        yield t


@pytest.fixture
async def processes(db, tmp_path):
    processes = Processes(tmp_path, db.url)
    yield processes
    await processes.kill_all()
