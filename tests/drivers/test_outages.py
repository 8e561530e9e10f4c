"""Broken links and servers. Each test has its own link, to a server that it may stop."""

import asyncio
import shutil
from contextlib import closing

import psycopg
import pytest

from queue_runtime import (
    Call,
    ConfigurationError,
    DatabaseError,
    DatabaseUnavailable,
    Runtime,
    Unique,
)
from tests.support.proxy import Proxy
from tests.support.waiting import eventually, reaches, soon

QUICK = {"lease": 2, "poll_interval": 0.05}
LISTENERS = "FROM pg_stat_activity WHERE starts_with(query, 'LISTEN')"


@pytest.fixture
async def link(cluster):
    async with Proxy(cluster.port) as proxy:
        yield proxy


class App:
    """`held` runs until `release` is set. Both tasks note each of their runs."""

    def __init__(self, url, **options):
        self.runtime = Runtime(url, **options)
        self.runs = []
        self.release = asyncio.Event()

        @self.runtime.task
        async def note(text: str) -> str:
            self.runs.append(text)
            return text

        @self.runtime.task
        async def held(text: str) -> str:
            self.runs.append(text)
            await self.release.wait()
            return text

        self.note, self.held = note, held


def set_read_only(cluster, value):
    options = "-c default_transaction_read_only=off"
    with psycopg.connect(cluster.url, autocommit=True, options=options) as connection:
        connection.execute(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
        connection.execute("SELECT pg_reload_conf()")


def reports(messages, *words):
    return any(all(word in message for word in words) for message in messages)


async def test_listening_resumes_after_its_backend_is_killed(server):
    app = App(server.url)
    async with app.runtime.worker(poll_interval=3600, lease=7200):
        (killed,) = await eventually(lambda: server.sql(f"SELECT pid {LISTENERS}"))
        server.sql("SELECT pg_terminate_backend(?, 10000)", *killed)
        for text in ("perhaps before it is back", "certainly afterwards"):
            await reaches(await App(server.url).note.enqueue(text), "completed")


@pytest.mark.long
async def test_jobs_run_by_polling_while_the_listeners_link_is_silent(server, link):
    app = App(server.url, listen_url=link.url)
    async with app.runtime.worker(**QUICK) as worker:
        assert await app.runtime.database.notification_delay(30) is not None
        link.silence()
        await reaches(await App(server.url).note.enqueue("unheard"), "completed")
        await eventually(lambda: reports(worker.health().warnings, "listening"))
        assert worker.health().ok

        link.resume(old=False)
        assert await app.runtime.database.notification_delay(30) is not None
        assert not reports(worker.health().warnings, "listening")


@pytest.mark.parametrize("outage", ["restart", "crash", "read-only", "silence"])
async def test_outcomes_and_schedules_resume_after_an_outage(server, cluster, link, outage):
    """The outage outlasts the lease, and health names it meanwhile."""
    begin, end = {
        "restart": (cluster.stop, cluster.start),
        "crash": (lambda: cluster.stop("immediate"), cluster.start),
        "read-only": (lambda: set_read_only(cluster, "on"), lambda: set_read_only(cluster, "off")),
        "silence": (link.silence, link.resume),
    }[outage]
    cause = {"read-only": "read-only", "silence": "no answer"}.get(outage, link.address)
    app = App(server.url_through(link.url))
    app.runtime.schedule("tick", app.note.call("tick"), every=1)
    async with app.runtime.worker(lease=1, poll_interval=0.05) as worker:
        job = await app.held.enqueue("held")
        await eventually(lambda: "held" in app.runs)
        begin()
        try:
            await eventually(lambda: reports(worker.health().faults, "renewing the lease", cause))
            app.release.set()
            await eventually(lambda: reports(worker.health().faults, "lease has lapsed"))
            assert not worker.health().ok
            ticks = app.runs.count("tick")
        finally:
            end()
        await eventually(lambda: worker.health().ok)
        await eventually(lambda: app.runs.count("tick") > ticks)
        stored = await reaches(App(server.url).held.handle(job.id), "completed")
    assert (stored.result, stored.attempt, app.runs.count("held")) == ("held", 1, 1)


async def test_a_leader_that_outlasts_an_outage_still_rescues(db, processes):
    app = App(db.url)
    app.release.set()
    job = await app.held.enqueue("orphan")
    doomed = await processes.script(
        """
        runtime = Runtime()

        @runtime.task
        async def held(text: str) -> None:
            await asyncio.Future()

        asyncio.run(runtime.work(lease=2, leader=False))
        """
    )
    await reaches(job, "running")
    async with app.runtime.worker(lease=1, poll_interval=0.05) as worker:
        await eventually(lambda: worker.is_leader)
        with closing(db.connect()) as application:
            sqlite = db.name == "sqlite"
            lock = "BEGIN IMMEDIATE" if sqlite else "LOCK queue_runtime_leader IN SHARE MODE"
            await asyncio.to_thread(application.execute, lock)  # it may wait for the worker
            await eventually(lambda: not worker.is_leader)
            await asyncio.sleep(0.1)  # each duty finds that the term is over
        doomed.kill()
        await reaches(job, "completed", attempt=2)


@pytest.mark.parametrize("group", [None, "in order"])
async def test_a_claim_whose_reply_is_lost_is_given_back_at_no_cost(server, link, group):
    app = App(server.url_through(link.url))
    job = await App(server.url).note.using(max_attempts=1, group=group).enqueue("claimed twice")
    lost = link.lose_reply(r"SET\s+state = 'running'", containing=b"claimed twice")
    async with app.runtime.worker(poll_interval=0.05, lease=3600):
        await soon(lost)
        stored = await reaches(job, "completed")
    assert (stored.attempt, len(stored.attempted_by), app.runs) == (1, 2, ["claimed twice"])


async def test_an_outcome_whose_reply_is_lost_is_stored_once(server, link):
    app = App(server.url_through(link.url))
    producer = App(server.url).note.using(group="in order")
    jobs = [await producer.enqueue(text) for text in ("first", "second")]
    lost = link.lose_reply("SET state = 'completed'")
    async with app.runtime.worker(poll_interval=0.05):
        await soon(lost)
        assert [(await reaches(job, "completed")).attempt for job in jobs] == [1, 1]
    assert app.runs == ["first", "second"]


async def test_an_enqueue_whose_reply_is_lost_raises_and_is_not_repeated(server, link):
    app = App(server.url_through(link.url))
    async with app.runtime:
        link.lose_reply("INSERT INTO .*queue_runtime_jobs")
        together = [app.note.enqueue(text) for text in "abc"]
        errors = await asyncio.gather(*together, return_exceptions=True)
        assert [type(error) for error in errors] == [DatabaseUnavailable] * 3
        assert sorted(job.args["text"] for job in await app.runtime.jobs.list()) == ["a", "b", "c"]


async def test_a_unique_key_makes_an_unanswered_enqueue_safe_to_repeat(server, link):
    app = App(server.url_through(link.url))
    once = app.note.using(unique=Unique())
    async with app.runtime:
        link.lose_reply("INSERT INTO .*queue_runtime_jobs")
        with pytest.raises(DatabaseUnavailable):
            await once.enqueue("once")
        assert (await once.enqueue("once")).outcome == "duplicate"
        assert await app.runtime.jobs.count() == 1


async def test_a_call_on_a_silent_link_gives_up_and_the_next_one_reconnects(server, link):
    await App(server.url).note.enqueue("stored")
    async with App(server.url_through(link.url), timeout=1).runtime as runtime:
        link.silence()
        with pytest.raises(DatabaseUnavailable, match="no answer in time"):
            await soon(runtime.jobs.count())
        link.resume(old=False)
        assert await runtime.jobs.count() == 1


async def test_a_second_host_is_reached_when_the_first_is_silent(server, cluster, link):
    link.silence()
    hosts = f"postgresql://postgres@{link.address},127.0.0.1:{cluster.port}/postgres"
    async with Runtime(server.url_through(f"{hosts}?connect_timeout=1")) as runtime:
        assert await runtime.jobs.count() == 0


async def test_an_old_snapshot_is_reported_until_it_ends(server):
    app = App(server.url)
    async with app.runtime.worker(poll_interval=0.05) as worker:
        with closing(server.connect()) as report:
            report.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            ((backend,),) = report.execute("SELECT pg_backend_pid()")
            with psycopg.connect(server.dsn, autocommit=True) as others:
                others.execute(
                    "DO $$ BEGIN FOR i IN 1..2000 LOOP PERFORM txid_current(); COMMIT; END LOOP;"
                    " END $$"
                )
            words = ("old transaction", f"backend {backend}")
            await eventually(lambda: reports(worker.health().warnings, *words))
            assert reports(await app.runtime.database.warnings(), *words)
            await reaches(await app.note.enqueue("meanwhile"), "completed")
        await eventually(lambda: not worker.health().warnings)
        assert not await app.runtime.database.warnings()


async def test_a_server_with_no_room_to_start_a_backend_is_unavailable(server, cluster, missing):
    """A backend that finds no cache of the catalog writes one, and dies if it cannot."""
    prlimit = shutil.which("prlimit") or missing("prlimit was not found: it is in util-linux")
    postmaster = (cluster.data / "postmaster.pid").read_text().split()[0]
    app = App(server.url)
    (cluster.data / "global" / "pg_internal.init").unlink(missing_ok=True)
    cluster.run(prlimit, "--pid", postmaster, "--fsize=0:")
    try:
        with pytest.raises(DatabaseUnavailable, match="could not write init file"):
            await app.note.enqueue("with no room")
    finally:
        cluster.run(prlimit, "--pid", postmaster, "--fsize=unlimited:")
    await app.note.enqueue("with room")
    assert server.sql("SELECT count(*) FROM queue_runtime_jobs") == [(1,)]


async def test_a_server_that_turns_a_role_away_is_not_unavailable(server):
    app = App(server.url.replace("postgres@", "stranger@"))
    with pytest.raises(DatabaseError, match="stranger") as raised:
        await app.note.enqueue("refused")
    assert isinstance(raised.value, ConfigurationError)
    assert not isinstance(raised.value, DatabaseUnavailable)


async def test_a_transaction_is_accepted_after_the_server_has_restarted(server, cluster):
    async with server.runtime() as runtime:
        cluster.stop()
        cluster.start()
        with closing(server.connect()) as connection:
            runtime.enqueue_sync(Call("k"), connection)
            connection.commit()
        assert server.sql("SELECT kind FROM queue_runtime_jobs") == [("k",)]


CALLS = {
    "read": lambda runtime: runtime.jobs.count(),
    "write": lambda runtime: runtime.enqueue(Call("k")),
}


@pytest.mark.parametrize("call", CALLS)
async def test_a_connection_that_ended_while_the_loop_was_busy_fails_no_call(server, call):
    async with server.runtime() as runtime:
        server.end_backends()
        await CALLS[call](runtime)
        assert await runtime.jobs.count() == (call == "write")


@pytest.mark.parametrize("call", CALLS)
async def test_a_connection_that_the_server_is_about_to_close_fails_no_call(server, link, call):
    async with Runtime(server.url_through(link.url)) as runtime:
        link.silence()
        server.end_backends()
        await eventually(lambda: link.deliver_part(1000))  # its last words, but not the close
        link.resume(old=False)
        await server.runtime().jobs.count()  # the loop reads them meanwhile
        await CALLS[call](runtime)
        assert await runtime.jobs.count() == (call == "write")
