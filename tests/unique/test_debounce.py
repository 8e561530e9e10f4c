"""`Unique(replace=True)`: the latest arguments always run last, and never beside their twin."""

import asyncio
from datetime import timedelta

import pytest

from queue_runtime import Call, Constant, Context, InvalidInput, Snooze, Unique
from tests.support.processes import line_from, output_of
from tests.support.transactions import application
from tests.support.waiting import reaches, soon

DEBOUNCE = Unique(key="k", replace=True)


class Index:
    """A debounced task whose first version runs until `finish` says how it ends."""

    def __init__(self, runtime):
        self.ran = []
        self.started = asyncio.Event()
        self.finish = asyncio.get_running_loop().create_future()

        @runtime.task(unique=DEBOUNCE, backoff=Constant(60))
        async def index(version: int) -> None:
            self.ran.append(version)
            if version == 0:
                self.started.set()
                await self.finish

        self.task = index

    async def start(self):
        handle = await self.task.enqueue(0)
        await soon(self.started.wait())
        return handle


@pytest.fixture
async def index(t):
    return Index(t.runtime)


async def test_an_enqueue_replaces_a_waiting_jobs_arguments_options_and_due_time(t, index):
    first = await index.task.using(delay=10, tags=["old"], metadata={"a": 1}).enqueue(1)
    await t.advance(9)
    second = await index.task.using(delay=10, priority=2, queue="other").enqueue(2)
    assert (second.id, second.outcome, second.reason) == (first.id, "replaced", None)
    job = await first.job()
    assert (job.priority, job.queue, job.tags, job.metadata) == (2, "other", [], {})
    await t.advance(9)
    await t.drain()
    assert index.ran == []
    await t.advance(1)
    await t.drain()
    assert index.ran == [2]
    assert (await index.task.enqueue(3)).outcome == "inserted"


async def test_max_delay_counts_from_the_first_enqueue(t, index):
    bounded = index.task.using(unique=Unique(key="k", replace=True, max_delay=20), delay=10)
    start, due = t.now, []
    for version in range(1, 5):
        job = await (await bounded.enqueue(version)).job()
        due.append((job.run_at - start).total_seconds())
        await t.advance(6)
    assert due == [10, 16, 20, 20]


async def test_a_pause_outlasts_a_replacement(t, index):
    handle = await index.task.enqueue(1)
    await t.runtime.jobs.pause(handle.id)
    await index.task.enqueue(2)
    await t.drain()
    assert index.ran == []
    await t.runtime.jobs.resume(handle.id)
    await t.drain()
    assert index.ran == [2]


async def test_a_replacement_keeps_its_place_in_its_group(t, index):
    grouped = index.task.using(group="g")
    await grouped.enqueue(1)
    await grouped.using(unique=None).enqueue(2)
    await grouped.enqueue(3)
    await t.drain(repair=False)
    assert index.ran == [3, 2]


async def test_a_job_in_backoff_is_replaced_and_starts_its_attempts_again(t, index):
    index.finish.set_exception(RuntimeError("failed"))
    handle = await index.task.enqueue(0)
    await t.drain(raise_errors=False)
    assert (await index.task.enqueue(1)).outcome == "replaced"
    await t.drain()
    job = await handle.job()
    assert (index.ran, job.state, job.attempt, len(job.errors)) == ([0, 1], "completed", 1, 1)


async def test_while_it_runs_enqueues_make_one_follow_up_that_waits_for_it(t, index):
    async with t.runtime.worker():
        running = await index.start()
        first, second = await index.task.enqueue(1), await index.task.enqueue(2)
        assert (first.outcome, second.outcome) == ("inserted", "replaced")
        assert running.id != first.id == second.id
        await soon((await index.task.using(unique=None).enqueue(9)).result())
        why = await t.runtime.jobs.explain(first.id)
        assert (why.reason, why.blocked_by) == ("twin", running.id)
        index.finish.set_result(None)
        await soon(first.result())
    assert (index.ran, (await running.job()).state) == ([0, 9, 2], "completed")


@pytest.mark.parametrize("ending", [RuntimeError("failed"), Snooze(5), "shutdown"], ids=repr)
async def test_a_job_that_would_run_again_is_superseded_by_its_follow_up(t, index, ending):
    async with t.runtime.worker(grace=0):
        old, new = await index.start(), await index.task.enqueue(1)
        if ending != "shutdown":
            index.finish.set_exception(ending)
            await soon(new.result())
    await t.advance(3600)
    await t.drain()
    job = await old.job()
    assert (index.ran, job.state) == ([0, 1], "cancelled")
    assert "superseded" in job.errors[-1].message


async def test_the_follow_up_of_a_cancelled_job_runs_after_its_own_delay(t, index):
    async with t.runtime.worker():
        old, new = await index.start(), await index.task.using(delay=30).enqueue(1)
        await old.cancel()
        await reaches(new, "scheduled", run_at=t.now + timedelta(seconds=30))
        assert (await index.task.enqueue(2)).id == new.id
        await soon(new.result())
    assert index.ran == [0, 2]


async def test_cancelling_a_follow_up_makes_room_for_another(t, index):
    async with t.runtime.worker():
        await index.start()
        await (await index.task.enqueue(1)).cancel()
        another = await index.task.enqueue(2)
        index.finish.set_result(None)
        await soon(another.result())
    assert (another.outcome, index.ran) == ("inserted", [0, 2])


async def test_the_follow_up_of_a_dead_workers_job_runs_in_its_place(db, t, index):
    old = await index.task.enqueue(1)
    db.sql(
        "UPDATE queue_runtime_jobs SET state = 'running', worker = 'dead', lease = 1000,"
        " attempted_at = created_at, attempt = 1, token = 1"
    )
    new = await index.task.enqueue(2)
    await t.advance(1)
    async with t.runtime.worker(poll_interval=0.05):
        await soon(new.result())
    assert (index.ran, (await old.job()).state) == ([2], "cancelled")


@pytest.mark.parametrize(("ending", "ran"), [("commit", [0, 1]), ("rollback", [0])])
async def test_a_follow_up_whose_transaction_outlasts_its_twin_is_not_stuck(
    db, t, index, ending, ran
):
    async with t.runtime.worker(), application(db) as app:
        old = await index.start()
        await index.task.using(tx=app.tx).enqueue(1)
        index.finish.set_result(None)
        await asyncio.sleep(0.05)  # the outcome meets the lock; the result is the same if not
        await getattr(app, ending)()
        await soon(old.result())
    await t.drain()
    assert (index.ran, await t.enqueued()) == (ran, [])


async def test_a_debounced_job_may_not_gather(t):
    @t.runtime.task(context=True, unique=DEBOUNCE)
    async def parent(ctx: Context) -> None:
        await ctx.gather("parts", [Call("part")])

    await parent.enqueue()
    with pytest.raises(InvalidInput, match=r"a debounced job cannot use ctx\.gather"):
        await t.drain()


async def test_a_call_without_replace_is_a_plain_duplicate(t, index):
    holder = await index.task.enqueue(1)
    assert (await index.task.using(unique=Unique(key="k")).enqueue(2)).outcome == "duplicate"
    assert (await holder.job()).args == {"version": 1}


PRODUCER = """
    async def main():
        async with Runtime() as runtime:
            say("ready")
            sys.stdin.readline()
            for version in range(40):
                await runtime.enqueue(Call(
                    "index",
                    {"producer": sys.argv[1], "version": version},
                    unique=Unique(key="k", replace=True),
                ))
                await asyncio.sleep(0.002)

    asyncio.run(main())
"""


async def test_with_racing_producers_runs_never_overlap_or_go_back(runtime, processes):
    ran, active = [], []

    @runtime.task
    async def index(producer: str, version: int) -> None:
        ran.append((producer, version, len(active)))
        active.append(version)
        await asyncio.sleep(0.005)
        active.pop()
        if version % 3 == 1:
            raise Snooze(0)

    producers = [await processes.script(PRODUCER, name) for name in "ab"]
    async with runtime.worker(repair=False), runtime.worker(repair=False):
        for producer in producers:
            await line_from(producer)
        for producer in producers:
            producer.stdin.write(b"go\n")
        await asyncio.gather(*map(output_of, producers))
    await soon(runtime.work(until_idle=True))

    assert {overlapping for *_, overlapping in ran} == {0}
    for name in "ab":
        versions = [version for producer, version, _ in ran if producer == name]
        assert versions == sorted(versions)
    assert (ran[-1][1], await runtime.jobs.counts(final=False)) == (39, {})


async def test_a_pause_in_the_middle_of_a_batch_outlasts_its_replacement(t):
    calls = [Call("index", unique=DEBOUNCE, paused=paused) for paused in (False, True, False)]
    *_, last = await t.runtime.enqueue_many(calls)
    assert (await last.job()).paused


async def test_a_handler_that_outlives_a_stop_does_not_make_way_for_its_follow_up(runtime):
    started, may_end = asyncio.Event(), asyncio.Event()

    @runtime.task(unique=DEBOUNCE)
    async def index() -> None:
        started.set()
        try:
            await asyncio.Future()
        finally:
            await may_end.wait()

    first = await index.enqueue()
    async with runtime.worker(grace=0):
        await soon(started.wait())
        follow_up = await index.enqueue()
    assert [(await job.job()).state for job in (first, follow_up)] == ["running", "pending"]
    may_end.set()


async def test_the_repair_sweep_frees_a_follow_up_only_once_its_twin_was_deleted_by_hand(
    db, runtime
):
    index = Index(runtime)
    twin = await index.task.enqueue(1)
    other = index.task.using(unique=Unique(key="other", replace=True))
    await other.enqueue(2)
    db.sql("UPDATE queue_runtime_jobs SET state = 'running'")
    stranded, following = await index.task.enqueue(3), await other.enqueue(4)
    db.sql("DELETE FROM queue_runtime_jobs WHERE id = ?", twin.id)

    async with runtime.worker(poll_interval=0.001):
        await soon(stranded.result())
    assert index.ran == [3]
    assert (await runtime.jobs.explain(following.id)).reason == "twin"
