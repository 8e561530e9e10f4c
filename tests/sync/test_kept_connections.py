"""Blocking calls keep their connections, with no set-up, and give them back by themselves."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy

from queue_runtime import Call, DatabaseError, Runtime
from queue_runtime.sync import background
from tests.support.processes import line_from, output_of
from tests.support.waiting import eventually, soon

pytestmark = pytest.mark.direct


def backends(postgres):
    query = "SELECT pid FROM pg_stat_activity WHERE application_name = ?"
    return {pid for (pid,) in postgres.sql(query, postgres.schema)}


def stored(db):
    return db.sql("SELECT count(*) FROM queue_runtime_jobs")[0][0]


async def test_one_connection_serves_call_after_call_until_it_is_idle(postgres):
    runtime = postgres.runtime()
    runtime.enqueue_sync(Call("kind"))
    (first,) = backends(postgres)
    for _ in range(20):
        runtime.enqueue_sync(Call("kind"))
    assert backends(postgres) == {first}
    await eventually(lambda: not backends(postgres))
    assert runtime.enqueue_sync(Call("kind")).id == 22


def test_many_threads_share_the_connections(db):
    runtime = db.runtime(pool_size=3)
    with ThreadPoolExecutor(20) as threads:
        handles = list(threads.map(runtime.enqueue_sync, [Call("kind")] * 200))
    assert len({handle.id for handle in handles}) == stored(db) == 200
    if db.name == "postgres":
        assert len(backends(db)) <= 3


async def test_a_runtime_for_each_call_does_not_use_up_the_server(postgres):
    for _ in range(2 * background.MOST_RUNTIMES):
        postgres.runtime().enqueue_sync(Call("kind"))
    assert len(backends(postgres)) <= background.MOST_RUNTIMES + 1  # one may still be closing


async def test_closing_the_runtime_closes_the_kept_connections_too(postgres):
    runtime = postgres.runtime()
    runtime.enqueue_sync(Call("kind"))
    (kept,) = backends(postgres)
    async with runtime:
        pass

    def has_closed_although_never_idle():
        runtime.enqueue_sync(Call("kind"))
        return kept not in backends(postgres)

    await eventually(has_closed_although_never_idle)


def test_a_connection_that_the_server_ended_is_replaced(postgres):
    runtime = postgres.runtime()
    runtime.enqueue_sync(Call("kind"))
    postgres.end_backends()
    runtime.enqueue_sync(Call("kind"))
    assert stored(postgres) == 2


def test_tables_that_were_dropped_fail_one_call_and_are_made_again(postgres):
    runtime = postgres.runtime()
    runtime.enqueue_sync(Call("kind"))
    postgres.drop()
    with pytest.raises(DatabaseError):
        runtime.enqueue_sync(Call("kind"))
    assert runtime.enqueue_sync(Call("kind")).id == 1


@pytest.mark.parametrize("files", ["jobs.db", "jobs.db*"])
def test_a_job_never_goes_to_a_sqlite_file_that_was_deleted(sqlite, files):
    runtime = sqlite.runtime()
    runtime.enqueue_sync(Call("old"))
    for file in sqlite.path.parent.glob(files):
        file.unlink()
    runtime.enqueue_sync(Call("new"))
    assert sqlite.sql("SELECT kind FROM queue_runtime_jobs") == [("new",)]


def test_a_changed_environment_is_followed(sqlite, postgres, monkeypatch):
    runtime = Runtime()
    for db in (sqlite, postgres, sqlite):
        monkeypatch.setenv("QUEUE_RUNTIME_URL", db.url)
        runtime.enqueue_sync(Call("kind"))
    assert (stored(sqlite), stored(postgres)) == (2, 1)


async def test_it_works_inside_a_running_loop_whether_or_not_that_holds_the_runtime(db):
    runtime = db.runtime()
    runtime.enqueue_sync(Call("kind"))
    async with runtime:
        runtime.enqueue_sync(Call("kind"))
        await asyncio.to_thread(runtime.enqueue_sync, Call("kind"))
    assert stored(db) == 3


def test_a_lazy_iterable_is_read_on_the_callers_thread(sqlite):
    def calls():
        yield Call(threading.current_thread().name)

    sqlite.runtime().enqueue_many_sync(calls())
    assert sqlite.sql("SELECT kind FROM queue_runtime_jobs") == [(threading.current_thread().name,)]


def test_a_sqlalchemy_url_is_opened_with_its_password_and_shown_without(db):
    url = sqlalchemy.make_url(db.url)
    Runtime(url).enqueue_sync(Call("kind"))
    assert stored(db) == 1
    secret = sqlalchemy.make_url("postgresql://ann:hunter2@localhost/db")
    assert repr(Runtime(secret)) == "Runtime('postgresql://ann:***@localhost/db')"


async def test_an_exit_is_tidy_and_a_call_from_atexit_still_works(db, processes):
    process = await processes.script("""
        import atexit
        runtime = Runtime()
        atexit.register(runtime.enqueue_sync, Call("last"))
        runtime.enqueue_sync(Call("first"))
    """)
    await output_of(process)
    if db.name == "sqlite":
        assert not db.path.with_name("jobs.db-wal").exists()
    assert stored(db) == 2


async def test_ctrl_c_ends_a_call_that_waits_and_nothing_holds_up_the_exit(runtime, db, processes):
    blocker = db.connect()
    blocker.execute("BEGIN IMMEDIATE" if db.name == "sqlite" else "LOCK queue_runtime_jobs")
    process = await processes.script("""
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        runtime = Runtime(timeout=100)
        threading.Thread(target=runtime.enqueue_sync, args=[Call("stuck")], daemon=True).start()
        try:
            say("waiting")
            runtime.enqueue_sync(Call("interrupted"))
        except KeyboardInterrupt:
            say("interrupted")
    """)
    assert await line_from(process) == "waiting"
    os.kill(process.pid, signal.SIGINT)
    assert await soon(output_of(process)) == "interrupted\n"
    blocker.close()
