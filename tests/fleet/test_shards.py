"""One worker and one dashboard for several runtimes."""

import asyncio
import sys
import threading

import httpx
import pytest

from queue_runtime import Call, ConfigurationError, Context, DatabaseError, Runtime, Shards, Tasks
from queue_runtime.dashboard import create_app
from tests.support import databases
from tests.support.cluster import free_port
from tests.support.processes import output_of
from tests.support.statements import record_transactions
from tests.support.waiting import eventually, reaches, soon

on_sqlite = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


@pytest.fixture
def tasks():
    return Tasks()


@pytest.fixture
def places(db, tmp_path):
    """Three databases, or three schemas of one."""
    found = {}
    for name in ("north", "south", "west"):
        (tmp_path / name).mkdir()
        found[name] = databases.SQLite(tmp_path / name) if db.name == "sqlite" else type(db)()
    yield found
    for place in found.values():
        place.drop()


@pytest.fixture
def runtimes(places, tasks):
    found = {name: place.runtime() for name, place in places.items()}
    for runtime in found.values():
        runtime.include(tasks)
    return found


def unreachable():
    return Runtime(f"postgresql://postgres@127.0.0.1:{free_port()}/postgres")


async def test_shards_share_their_slots_and_each_job_stays_in_its_own(runtimes, tasks):
    running, most, go = set(), [], asyncio.Event()

    @tasks.task(context=True)
    async def first(ctx: Context, n: int) -> None:
        running.add((ctx.shard, n))
        most.append(len(running))
        await go.wait()
        running.remove((ctx.shard, n))
        await second.enqueue(ctx.shard)

    @tasks.task
    async def second(shard: str) -> None: ...

    for runtime in runtimes.values():
        await runtime.enqueue_many(map(first.call, range(10)))
    async with Shards(runtimes).worker(concurrency=4) as worker:
        await eventually(lambda: len(running) == 4)
        assert worker.health().running == {"default": 4}
        watchdogs = [t for t in threading.enumerate() if t.name == "queue-runtime-watchdog"]
        assert len(watchdogs) < len(runtimes)
        go.set()
        await soon(worker.wait(until_idle=True))
    assert max(most) == 4
    for name, runtime in runtimes.items():
        assert await runtime.jobs.count(states=["completed"]) == 20
        assert await runtime.jobs.count(args={"shard": name}) == 10


async def test_a_shard_that_is_down_stops_no_other(runtimes, tasks):
    task = tasks.task(lambda: 1, name="one")
    job = await runtimes["west"].enqueue(task.call())
    async with Shards({"down": unreachable(), **runtimes}).worker() as worker:
        assert await soon(job.result()) == 1
        health = worker.health()
        assert health.ok and any(w.startswith("down: not started") for w in health.warnings)
        with pytest.raises(DatabaseError, match="shard 'down' did not start"):
            await soon(worker.wait(until_idle=True))


async def test_a_resting_shard_runs_what_arrives_and_what_falls_due(runtimes, tasks, monkeypatch):
    task, north = tasks.task(lambda: 1, name="one"), runtimes["north"]
    transactions = record_transactions(monkeypatch)

    def at_rest():
        polls = [t for t in transactions[-12:] if any("'vacancy'" in sql for sql, _ in t)]
        return len(transactions) > 12 and not polls

    async with Shards(runtimes).worker(poll_interval=0.03):
        for call in (task.call(), task.using(delay=0.5).call()):
            transactions.clear()
            await eventually(at_rest)
            assert [worker.is_late for worker in await north.workers.list()] == [False]
            await reaches(await north.enqueue(call), "completed")


@on_sqlite
async def test_what_shards_cannot_do_is_refused(runtimes, places, tasks):
    with pytest.raises(ConfigurationError, match="are one queue"):
        async with Shards({"a": places["west"].runtime(), "b": places["west"].runtime()}).worker():
            pass
    tasks.task(sys.getrecursionlimit, name="apart", process=True)
    with pytest.raises(ConfigurationError, match="cannot share child processes"):
        async with Shards(runtimes).worker():
            pass


@on_sqlite
async def test_the_worker_command_takes_a_mapping(
    runtimes, places, processes, tmp_path, monkeypatch
):
    urls = {name: place.url for name, place in places.items()}
    (tmp_path / "tenants.py").write_text(
        "from queue_runtime import Runtime\n"
        f"shards = {{name: Runtime(url) for name, url in {urls!r}.items()}}\n"
        "for runtime in shards.values():\n"
        "    runtime.task(lambda: None, name='a')\n"
    )
    jobs = [await runtime.enqueue(Call("a")) for runtime in runtimes.values()]
    command = "-m queue_runtime worker tenants:shards --until-idle --metrics-port 0 --log-jobs"
    monkeypatch.chdir(tmp_path)
    await output_of(await processes.python(*command.split()))
    assert [(await job.job()).state for job in jobs] == ["completed"] * 3


async def test_one_dashboard_lists_the_shards_and_acts_in_one(runtimes):
    for runtime in runtimes.values():
        await runtime.enqueue(Call("a"))
    app = create_app({**runtimes, "down town": unreachable()}, token="secret")
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://test", follow_redirects=True
    ) as client:
        for path in ("/", "/api/shards", "/shards/north/api/jobs"):
            assert (await client.get(path)).status_code == 401
        assert 'href="/shards/down%20town/"' in (await client.get("/?token=secret")).text
        listed = {one["name"]: one for one in (await client.get("/api/shards")).json()["shards"]}
        assert listed["south"]["counts"]["available"] == 1
        assert listed["down town"]["findings"][0]["state"] == "problem"
        assert 'href="/shards/south/jobs/1"' in (await client.get("/shards/south/jobs")).text
        assert (await client.get("/shards/east/")).status_code == 404
        await client.post("/shards/south/api/jobs/1/cancel", json={})
    states = [(await runtime.jobs.get(1)).state for runtime in runtimes.values()]
    assert states == ["available", "cancelled", "available"]
