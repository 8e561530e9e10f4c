"""A job that a forked child is told was stored, is stored."""

import sys

import pytest

from queue_runtime import Call
from tests.support.processes import line_from, output_of

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="there is no fork")

QUIET = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}  # about forking with threads


def kinds(db):
    return sorted(kind for (kind,) in db.sql("SELECT kind FROM queue_runtime_jobs"))


async def test_a_handlers_child_outlives_the_worker_and_loses_nothing(db, processes):
    """SQLite's log is deleted by whoever seems to be last, unless the child has its own lock."""
    process = await processes.script(
        """
        runtime = Runtime()
        worker_stopped, tell_child = os.pipe()

        async def child():
            async with runtime:
                await runtime.enqueue(Call("child"))
                os.read(worker_stopped, 1)
                for _ in range(3):
                    say("waiting")
                    sys.stdin.readline()
                    await runtime.enqueue(Call("child"))

        @runtime.task
        def forks() -> None:
            if os.fork() == 0:
                asyncio.run(child())
                os._exit(0)

        forks.enqueue_sync()
        asyncio.run(runtime.work(until_idle=True))
        os.write(tell_child, b"x")
        assert os.wait()[1] == 0
        """,
        **QUIET,
    )
    for _ in range(3):
        assert await line_from(process) == "waiting"
        await db.runtime().enqueue(Call("other"))
        process.stdin.write(b"\n")
    await output_of(process)
    assert kinds(db) == ["child"] * 4 + ["forks"] + ["other"] * 3


async def test_forks_in_the_middle_of_other_threads_calls_harm_neither_side(db, processes):
    process = await processes.script(
        """
        import threading
        runtime, done, sent = Runtime(), threading.Event(), []

        def keep_busy():
            while not done.wait(0.001):
                sent.append(runtime.enqueue_sync(Call("parent")))

        runtime.enqueue_sync(Call("first"))
        threads = [threading.Thread(target=keep_busy) for _ in range(3)]
        for thread in threads:
            thread.start()
        for _ in range(4):
            if os.fork() == 0:
                runtime.enqueue_sync(Call("child"))
                sys.exit()  # with every finalizer, and none may touch the parent's connections
            assert os.wait()[1] == 0
        assert all(thread.is_alive() for thread in threads)
        done.set()
        for thread in threads:
            thread.join()
        say(len(sent))
        """,
        **QUIET,
    )
    sent = int(await output_of(process))
    assert kinds(db) == ["child"] * 4 + ["first"] + ["parent"] * sent


@pytest.mark.parametrize("db", ["postgres"], indirect=True)
async def test_a_fork_waits_for_the_background_loop_to_let_go_of_a_librarys_lock(db, processes):
    process = await processes.script(
        """
        import ssl, threading
        lock, taken, forking = threading.Lock(), threading.Event(), threading.Event()
        make = ssl.SSLContext.__new__

        def with_a_lock_like_openssls(*args):
            with lock:
                if not taken.is_set():
                    taken.set()
                    forking.wait()
                return make(*args)

        ssl.SSLContext.__new__ = with_a_lock_like_openssls
        runtime = Runtime()
        thread = threading.Thread(target=runtime.enqueue_sync, args=[Call("parent")])
        thread.start()
        taken.wait()
        sys.setswitchinterval(60)  # the other thread goes on only if the fork waits
        forking.set()
        if os.fork() == 0:
            os._exit(lock.locked())
        say(os.wait()[1])
        thread.join()
        """,
        **QUIET,
    )
    assert int(await output_of(process)) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows a process its locks")
@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_a_child_with_the_applications_own_sqlite_connection_is_refused(db, processes):
    process = await processes.script(
        """
        import sqlite3
        runtime = Runtime()
        runtime.enqueue_sync(Call("parent"))
        own = sqlite3.connect(sys.argv[1])
        own.execute("SELECT * FROM queue_runtime_jobs").fetchall()
        if os.fork() == 0:
            for tx in (None, own):
                try:
                    runtime.enqueue_sync(Call("child"), tx)
                except ConfigurationError as error:
                    say(error)
            os._exit(0)
        os.wait()
        """,
        db.path,
        **QUIET,
    )
    assert (await output_of(process)).count("was forked while a connection to") == 2
    assert kinds(db) == ["parent"]
