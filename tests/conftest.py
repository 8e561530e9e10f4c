"""Every test that takes `db` or `runtime` runs once on SQLite and once on Postgres."""

import gc
import os
from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings

from queue_runtime.testing import harness
from tests.support import databases, release
from tests.support.cluster import HOW_TO_GET_POSTGRES, Cluster, find_binaries
from tests.support.databases import LISTEN_URL, POOLER_URL, POSTGRES_URL
from tests.support.processes import Processes
from tests.support.ready_made import ReadyMade

NO_POSTGRES = f"Postgres was not found, so its tests were SKIPPED: {HOW_TO_GET_POSTGRES}"

_UNHURRIED = {"deadline": None, "suppress_health_check": list(HealthCheck), "print_blob": True}
settings.register_profile("quick", max_examples=100, derandomize=True, database=None, **_UNHURRIED)
settings.register_profile("long", max_examples=2500, derandomize=False, **_UNHURRIED)


def pytest_configure(config):
    """With several test processes, the first starts the server and the others inherit its URL."""
    config.addinivalue_line("markers", "direct: needs its own backends, which a pooler shares")
    config.addinivalue_line("markers", "listens: needs notifications, which no pooler passes on")
    config.addinivalue_line("markers", "one_server: reads plans, which on Citus the nodes make")
    config.addinivalue_line("markers", "long: is left to `make test-long`")
    settings.load_profile(config.getoption("--hypothesis-profile") or "quick")
    os.environ.pop("QUEUE_RUNTIME_URL", None)
    if not os.environ.get(POSTGRES_URL) and find_binaries():
        cluster = Cluster(fsync="off", max_connections=300).__enter__()
        config.add_cleanup(cluster.__exit__)
        os.environ[POSTGRES_URL] = cluster.url


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk thousands of test items
    gc.set_threshold(20_000)  # and young objects are mostly gone by then


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log lone surrogates, which cannot be sent from one test process to another."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("one_server") and databases.on_citus():
        pytest.skip("on Citus")
    if POOLER_URL in os.environ:
        if item.get_closest_marker("direct"):
            pytest.skip("behind a pooler")
        if item.get_closest_marker("listens") and LISTEN_URL not in os.environ:
            pytest.skip("behind a pooler, with no listen_url")


def pytest_terminal_summary(terminalreporter):
    if not os.environ.get(POSTGRES_URL):
        terminalreporter.write_line(NO_POSTGRES, yellow=True, bold=True)


@pytest.fixture(scope="session")
def missing():
    """Skips a test whose surroundings are not installed. In CI that is a failure."""
    return pytest.fail if os.environ.get("QUEUE_RUNTIME_TEST_STRICT") else pytest.skip


@pytest.fixture
def released(missing):
    try:
        return release.install()
    except release.NoHistory as error:
        missing(str(error))


@pytest.fixture(scope="session")
def ready_made(tmp_path_factory):
    with closing(ReadyMade(tmp_path_factory.mktemp("ready-made"))) as ready_made:
        yield ready_made


@pytest.fixture
def needs_tables(request):
    """Whether the test would begin by making the queue's tables."""
    return not {"runtime", "t"}.isdisjoint(request.fixturenames)


@pytest.fixture
def sqlite(tmp_path, ready_made, needs_tables):
    return ready_made.sqlite(tmp_path) if needs_tables else databases.SQLite(tmp_path)


@pytest.fixture
def postgres(missing, ready_made, needs_tables):
    if not os.environ.get(POSTGRES_URL):
        missing(NO_POSTGRES)
    if needs_tables:
        with ready_made.postgres() as database:
            yield database
    else:
        yield (database := databases.Postgres())
        database.drop()


@pytest.fixture(params=["sqlite", "postgres"])
def db(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def whole_db_url(db):
    """For an application with tables of its own: on Postgres, a database instead of a schema."""
    with db.whole() as url:
        yield url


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
