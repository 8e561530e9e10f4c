import asyncio
import threading

import pytest

from queue_runtime import Call, ConfigurationError, InvalidInput, Runtime, Tasks
from tests.support.processes import output_of
from tests.support.waiting import eventually

pytestmark = pytest.mark.no_tables


async def test_the_url_is_read_from_the_environment_when_it_opens(db, monkeypatch):
    runtime = Runtime()
    with pytest.raises(ConfigurationError, match="QUEUE_RUNTIME_URL"):
        await runtime.jobs.count()
    monkeypatch.setenv("QUEUE_RUNTIME_URL", db.url)
    await runtime.enqueue(Call("kind"))
    assert await db.runtime().jobs.count() == 1


async def test_open_nests_and_takes_another_url_only_from_the_outside(db):
    runtime = Runtime("sqlite:///:memory:")
    async with runtime.open(db.url):
        async with runtime, runtime.open(db.url):
            await runtime.enqueue(Call("kind"))
        assert await runtime.jobs.count() == 1
        with pytest.raises(ConfigurationError, match="already open"):
            await runtime.open("sqlite:///:memory:").__aenter__()
    assert await runtime.jobs.count() == 0


def test_a_runtime_can_be_reopened_on_another_event_loop(db):
    runtime = db.runtime()
    ping = runtime.task(lambda: "pong", name="ping")

    async def once():
        async with runtime.worker():
            return await (await ping.enqueue()).result()

    assert [asyncio.run(once()) for _ in range(2)] == ["pong", "pong"]


async def test_nothing_stays_open_after_a_call_or_a_worker(db):
    runtime, threads = db.runtime(), set(threading.enumerate())
    await asyncio.gather(*(runtime.enqueue(Call("kind")) for _ in range(20)))
    await runtime.work(until_idle=True)
    await eventually(lambda: {t for t in threading.enumerate() if t.daemon} <= threads)
    if db.name == "postgres" and db.url.startswith(db.dsn):
        open_ones = "SELECT 1 FROM pg_stat_activity WHERE application_name = ?"
        await eventually(lambda: not db.sql(open_ones, db.schema))


async def test_a_memory_database_is_private_and_lasts_as_long_as_its_runtime():
    first, second = Runtime("sqlite:///:memory:"), Runtime("sqlite:///:memory:")
    await first.enqueue(Call("kind"))
    assert [await first.jobs.count(), await second.jobs.count()] == [1, 0]


async def test_a_forked_child_makes_connections_of_its_own(runtime, processes):
    process = await processes.script("""
        import threading, warnings
        warnings.simplefilter("ignore")
        runtime = Runtime()
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(runtime.__aenter__(), loop).result()
        runtime.enqueue_sync(Call("before"))
        if os.fork() == 0:
            runtime.enqueue_sync(Call("child"))
            os._exit(0)
        os.wait()
        runtime.enqueue_sync(Call("after"))
    """)
    await output_of(process)
    assert [job.kind for job in await runtime.jobs.list()] == ["before", "child", "after"]


async def test_included_tasks_belong_to_the_runtime_even_if_added_later(runtime):
    tasks = Tasks()
    early = tasks.task(lambda: "early", name="early")
    with pytest.raises(ConfigurationError, match=r"runtime\.include"):
        await early.enqueue()
    runtime.include(tasks)
    late = tasks.task(lambda: "late", name="late")
    handles = [await early.enqueue(), await late.enqueue()]
    await runtime.work(until_idle=True)
    assert [await handle.result() for handle in handles] == ["early", "late"]


def test_a_task_is_named_for_its_function_and_names_cannot_clash():
    runtime = Runtime()

    @runtime.task
    def ping():
        return "pong"

    assert (ping.name, ping.fn()) == ("ping", "pong")
    with pytest.raises(ConfigurationError, match="two tasks are named 'ping'"):
        runtime.task(lambda: None, name="other", aliases=["ping"])


async def test_the_usual_mistakes_say_what_to_do(sqlite, caplog):
    runtime = sqlite.runtime()
    await runtime.work(until_idle=True)
    assert "is the module that defines them imported?" in caplog.text
    ping = runtime.task(lambda: None, name="ping")
    with pytest.raises(InvalidInput, match=r"await ping\.enqueue"):
        ping()
    with pytest.raises(InvalidInput, match=r"task\.call"):
        await runtime.enqueue(ping)
    with pytest.raises(InvalidInput, match="did you mean 'max_attempts'"):
        runtime.task(max_attempt=3)(lambda: None)
    with pytest.raises(InvalidInput, match="did you mean 'concurrency'"):
        await runtime.work(concurency=3)
    with pytest.warns(RuntimeWarning, match="Task.enqueue' was never awaited"):
        ping.enqueue()
