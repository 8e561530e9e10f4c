"""Several worker processes at once, with the repair sweep off, so that a lost wake stays lost.

Handlers append to one file, whose order is the order in which things really happened.
QUEUE_RUNTIME_TEST_SEED chooses another workload.
"""

import asyncio
import os
import random
import time
from collections import Counter, defaultdict
from functools import partial

import pytest

from queue_runtime import Call, JobNotFound, JobStateError, State
from tests.support.processes import line_from
from tests.support.waiting import PATIENCE, eventually, soon

SEED = int(os.environ.get("QUEUE_RUNTIME_TEST_SEED", "1"))
UNFINISHED = [State.AVAILABLE, State.SCHEDULED, State.RETRYABLE, State.PENDING, State.RUNNING]
RATE, BURST = 25, 4

WORKER = f"""
import logging
from contextlib import contextmanager

runtime = Runtime()
diary = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
one = ConcurrencyLimit("one", 1)
tenants = ConcurrencyLimit("tenants", 2, by="tenant")
api = RateLimit("api", {RATE}, burst={BURST}, by="tenant")

@contextmanager
def noted(ctx):
    ids = " ".join(str(job.id) for job in ctx.jobs)
    os.write(diary, f"start {{ids}}\\n".encode())
    try:
        yield
    finally:
        os.write(diary, f"end {{ids}}\\n".encode())

async def work(ctx, tenant: str = "", fails: int = 0):
    with noted(ctx):
        await asyncio.sleep(0.003)
        if ctx.job.attempt <= fails:
            raise Retry(0.01 * (ctx.job.id % 2))

for name, limits in dict(free=[], alone=[one], slots=[tenants], both=[tenants, api]).items():
    runtime.task(work, name=name, context=True, limits=limits)

@runtime.batch(size=4, context=True, limits=[tenants])
async def batch(ctx, item: list[dict]):
    with noted(ctx):
        await asyncio.sleep(0.003)
        return [Retry(0) if j.attempt <= i["fails"] else None for j, i in zip(ctx.jobs, item)]

@runtime.task(context=True)
async def parent(ctx):
    with noted(ctx):
        return [child.state for child in await ctx.children()]

@runtime.task(context=True)
async def fan(ctx):
    return [child.state for child in await ctx.gather("parts", [Call("free")] * 2)]

async def main():
    async with runtime.worker(["default", "other"], concurrency=4, repair=False):
        say("ready")
        await asyncio.to_thread(sys.stdin.read)

logging.disable(logging.ERROR)
asyncio.run(main())
"""


class Crew:
    def __init__(self, runtime, processes, diary):
        self._runtime, self._processes, self._diary = runtime, processes, diary

    async def start(self, size):
        self._workers = [await self._processes.script(WORKER, self._diary) for _ in range(size)]
        for worker in self._workers:
            await line_from(worker)

    async def finish(self):
        """Once no job is left: all jobs, and the diary as ("start" or "end", the run's jobs)."""
        jobs = self._runtime.jobs

        left, changed_at = None, time.monotonic()
        while count := await jobs.count(states=UNFINISHED):
            if count != left:
                left, changed_at = count, time.monotonic()
            elif time.monotonic() > changed_at + PATIENCE:
                stuck = [str(await jobs.explain(j.id)) for j in await jobs.list(states=UNFINISHED)]
                pytest.fail(f"with seed {SEED}, jobs are stuck: {stuck}")
            await asyncio.sleep(0.05)
        await soon(asyncio.gather(*(worker.communicate(b"") for worker in self._workers)))
        by_id = {job.id: job for job in await jobs.list(limit=10_000)}
        entries = map(str.split, self._diary.read_text().splitlines())
        return by_id, [(edge, [int(id) for id in ids]) for edge, *ids in entries]


@pytest.fixture
def crew(runtime, processes, tmp_path):
    return Crew(runtime, processes, tmp_path / "diary")


def most_at_once(diary, keys_of):
    """By key, the most runs that overlapped. A batch is one run."""
    running, most = Counter(), Counter()
    for edge, ids in diary:
        for key in {keys_of(id) for id in ids} - {None}:
            running[key] += 1 if edge == "start" else -1
            most[key] = max(most[key], running[key])
    return most


@pytest.mark.long
async def test_four_processes_never_run_two_jobs_under_a_limit_of_one(runtime, crew):
    await crew.start(4)
    await runtime.enqueue_many(Call("alone", queue=q) for q in ["default", "other"] * 25)
    jobs, diary = await crew.finish()

    assert most_at_once(diary, lambda id: "one") == {"one": 1}
    assert sorted(id for edge, (id,) in diary if edge == "start") == sorted(jobs)


async def test_no_limit_is_passed_no_order_broken_and_no_job_stuck(db, runtime, crew):
    planned, disturbed = {}, set()

    async def produce(name):
        """Each producer has groups of its own, so that their order is known."""
        chance = random.Random(f"{SEED} {name}")
        async with db.runtime() as producer:
            for _ in range(18):
                plans = [plan(name, chance) for _ in range(chance.randint(1, 5))]
                handles = await producer.enqueue_many(map(call_for, plans))
                planned.update((h.id, plan) for h, plan in zip(handles, plans, strict=True))
                await asyncio.sleep(chance.uniform(0, 0.02))
                if chance.random() < 0.5:
                    await disturb(producer, chance.choice(handles).id, chance)

    def plan(name, chance):
        return {
            "kind": chance.choice(["free", "slots", "both", "batch", "batch"]),
            "queue": chance.choice(["default", "other"]),
            "group": chance.choice([None, f"{name}1", f"{name}2"]),
            "priority": chance.randint(0, 2),
            "args": {"tenant": chance.choice("xy"), "fails": chance.choice([0] * 6 + [1, 2, 3])},
        }

    def call_for(plan):
        args = {"item": plan["args"]} if plan["kind"] == "batch" else plan["args"]
        options = {name: plan[name] for name in ("queue", "group", "priority")}
        return Call(plan["kind"], args, max_attempts=3, **options)

    async def disturb(producer, id, chance):
        disturbed.add(id)
        try:
            await chance.choice([producer.jobs.cancel] * 3 + [producer.jobs.delete])(id)
        except (JobStateError, JobNotFound):
            disturbed.remove(id)

    await crew.start(3)
    await asyncio.gather(*map(produce, "abc"))
    jobs, diary = await crew.finish()

    def tenant_of(id):
        return None if planned[id]["kind"] == "free" else planned[id]["args"]["tenant"]

    def group_of(id):
        return planned[id]["group"] and (planned[id]["queue"], planned[id]["group"])

    assert max(most_at_once(diary, tenant_of).values()) <= 2
    assert max(most_at_once(diary, group_of).values()) == 1
    assert [key.in_use for key in await runtime.limits.keys("tenants")] == [0, 0]

    # A job may follow a later one of its group only if they first ran in one batch.
    starts, first_run = defaultdict(list), {}
    for run, ids in enumerate(ids for edge, ids in diary if edge == "start"):
        assert ids == sorted(ids) or not group_of(ids[0])
        for id in ids:
            starts[group_of(id)].append(id)
            first_run.setdefault(id, run)
    for ids in (ids for group, ids in starts.items() if group):
        assert list(dict.fromkeys(ids)) == sorted(set(ids))
        assert [first_run[id] for id in ids] == sorted(first_run[id] for id in ids)

    runs = Counter(id for ids in starts.values() for id in ids)
    for id in planned.keys() - disturbed:
        fails = planned[id]["args"]["fails"]
        expected = ("discarded", 3) if fails == 3 else ("completed", fails + 1)
        assert (jobs[id].state, runs[id]) == expected

    began = min(job.created_at for job in jobs.values())
    for tenant in "xy":
        paid = [j for j in jobs.values() if j.kind == "both" and tenant_of(j.id) == tenant]
        assert_within_rate(paid, began)


def assert_within_rate(jobs, began):
    for count, start in enumerate(sorted(j.attempted_at for j in jobs if j.attempted_at), 1):
        assert count <= BURST + RATE * (start - began).total_seconds() + 0.01


async def test_three_processes_share_one_bucket(runtime, crew):
    await crew.start(3)
    await runtime.enqueue_many([Call("both", {"tenant": "x"})] * 20)
    jobs, _ = await crew.finish()

    assert_within_rate(jobs.values(), min(job.created_at for job in jobs.values()))


async def test_siblings_that_finish_at_once_wake_their_parent_exactly_once(runtime, crew):
    await crew.start(3)
    family = Call("parent").with_children(Call("free", queue=q) for q in ["default", "other"] * 3)
    await runtime.enqueue_many([Call("parent").with_children([family] * 3)] * 8)
    jobs, diary = await crew.finish()

    assert sorted(id for edge, (id,) in diary if edge == "start") == sorted(jobs)
    for job in (job for job in jobs.values() if job.kind == "parent"):
        assert job.result == ["completed"] * (6 if job.parent_id else 3)
        assert len(job.attempted_by) == 1


async def test_a_cancel_that_races_the_children_leaves_nothing_behind(runtime, crew):
    chance = random.Random(SEED)
    tree = Call("parent", queue="nobody").with_children(
        Call("fan"), Call("slots"), Call("parent").with_children(Call("free"))
    )

    async def cancel_soon():
        for turn in range(8):
            root = await runtime.enqueue(tree)
            if turn == 0:  # however slow the workers are, some cancels meet a tree under way
                done = partial(runtime.jobs.count, parent_id=root.id, states=["completed"])
                await eventually(done)
            await asyncio.sleep(chance.uniform(0, 0.08))
            await root.cancel()

    await crew.start(2)
    await asyncio.gather(*(cancel_soon() for _ in range(4)))
    jobs, diary = await crew.finish()

    assert {job.state for job in jobs.values() if not job.parent_id} == {"cancelled"}
    assert {job.state for job in jobs.values()} <= {"cancelled", "completed"}
    assert max(Counter(ids[0] for edge, ids in diary if edge == "start").values()) == 1
    assert not any(key.in_use for key in await runtime.limits.keys("tenants"))
