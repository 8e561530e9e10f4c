"""A Postgres server that these tests may stop, reconfigure and put behind a pooler."""

from contextlib import ExitStack

import pytest

from tests.support import databases
from tests.support.cluster import HOW_TO_GET_POSTGRES, Cluster, find_binaries
from tests.surroundings.installs import Missing
from tests.surroundings.pgbouncer import pgbouncer


@pytest.fixture(scope="session")
def any_cluster():
    if find_binaries() is None:
        yield None
        return
    with Cluster(fsync="off", autovacuum="off") as cluster:
        yield cluster


@pytest.fixture
def cluster(any_cluster, missing):
    return any_cluster or missing(f"Postgres was not found: {HOW_TO_GET_POSTGRES}")


@pytest.fixture
def server(cluster, monkeypatch):
    monkeypatch.setenv(databases.POSTGRES_URL, cluster.url)
    for elsewhere in (databases.POOLER_URL, databases.LISTEN_URL):
        monkeypatch.delenv(elsewhere, raising=False)
    return databases.Postgres()


@pytest.fixture
def pooler(server, cluster, missing):
    """Call it with PgBouncer's settings, for a URL that leads through one to `server`."""

    def start(**settings):
        try:
            return server.url_through(stack.enter_context(pgbouncer(cluster, **settings)))
        except Missing as error:
            missing(str(error))

    with ExitStack() as stack:
        yield start
