"""Every test that takes `db` or `runtime` runs once on SQLite and once on Postgres."""

import asyncio
import gc
import os
import shutil
import signal
import tempfile
from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings

from queue_runtime.testing import harness
from tests.support import databases, release
from tests.support.again_on_postgres import repeats_among
from tests.support.cluster import HOW_TO_GET_POSTGRES, Cluster, find_binaries
from tests.support.databases import LISTEN_URL, POOLER_URL, POSTGRES_URL
from tests.support.processes import Processes
from tests.support.ready_made import ReadyMade
from tests.support.waiting import end_tasks

NO_POSTGRES = f"Postgres was not found, so its tests were SKIPPED: {HOW_TO_GET_POSTGRES}"
ABOUT_CONNECTING = {"django", "drivers", "examples", "fleet", "sync", "upgrades"}
"""In these folders a test makes its own connections and, unless it takes a runtime, its tables."""

_UNHURRIED = {"deadline": None, "suppress_health_check": list(HealthCheck), "print_blob": True}
settings.register_profile("quick", max_examples=50, derandomize=True, database=None, **_UNHURRIED)
settings.register_profile("long", max_examples=2500, derandomize=False, **_UNHURRIED)


def pytest_configure(config):
    """With several test processes, the first starts the server and the others inherit its URL."""
    config.addinivalue_line("markers", "direct: needs its own backends, which a pooler shares")
    config.addinivalue_line("markers", "listens: needs notifications, which no pooler passes on")
    config.addinivalue_line("markers", "one_server: reads plans, which on Citus the nodes make")
    config.addinivalue_line("markers", "long: is left to `make test-long`")
    config.addinivalue_line("markers", "again_on_postgres: is left to `make test-long` too")
    config.addinivalue_line("markers", "no_tables: begins with a database that has none")
    gc.set_threshold(50_000)  # young objects are mostly gone by then
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # a shell's background jobs pass that on
        signal.signal(signal.SIGINT, signal.default_int_handler)
    _keep_files_in_memory(config)
    settings.load_profile(config.getoption("--hypothesis-profile") or "quick")
    os.environ.pop("QUEUE_RUNTIME_URL", None)
    if not os.environ.get(POSTGRES_URL) and find_binaries():
        cluster = Cluster(fsync="off", full_page_writes="off", max_connections=300).__enter__()
        config.add_cleanup(cluster.__exit__)
        os.environ[POSTGRES_URL] = cluster.url


def _keep_files_in_memory(config):
    """SQLite would wait for the disk at every commit. Set TMPDIR to keep the files of a run."""
    has_room = os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 4 * 2**30
    if has_room and "TMPDIR" not in os.environ:
        folder = tempfile.mkdtemp(prefix="tests-", dir="/dev/shm")
        os.chmod(folder, 0o1777)  # servers run as another user
        os.environ["TMPDIR"] = tempfile.tempdir = folder
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in repeats_among(items):
        item.add_marker("again_on_postgres")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk thousands of test items


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Garbage that piled up would be collected in one long pause, in some test with a lease."""
    result = yield
    gc.collect(1)
    return result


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
async def shared_loop():
    """All tests run on one loop, so that connections and a browser can outlast a test."""
    return asyncio.get_running_loop()


@pytest.fixture(autouse=True)
def no_task_is_left(shared_loop):
    earlier = asyncio.all_tasks(shared_loop)
    yield
    shared_loop.run_until_complete(end_tasks(earlier))


@pytest.fixture(scope="session")
def ready_made(tmp_path_factory, shared_loop):
    with closing(ReadyMade(tmp_path_factory.mktemp("ready-made"), shared_loop)) as ready_made:
        yield ready_made


@pytest.fixture
def needs_tables(request):
    """Whether the test would begin by making the queue's tables."""
    if not {"runtime", "t"}.isdisjoint(request.fixturenames):
        return True
    is_marked = request.node.get_closest_marker("no_tables")
    return not (is_marked or request.path.parent.name in ABOUT_CONNECTING)


@pytest.fixture
def sqlite(tmp_path, ready_made, needs_tables):
    return ready_made.sqlite(tmp_path) if needs_tables else databases.SQLite(tmp_path)


@pytest.fixture
def postgres(request, missing, ready_made, needs_tables):
    if not os.environ.get(POSTGRES_URL):
        missing(NO_POSTGRES)
    if needs_tables:
        is_direct = request.node.get_closest_marker("direct")
        connected = not (is_direct or request.path.parent.name in ABOUT_CONNECTING)
        with ready_made.postgres(connected=connected) as database:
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
