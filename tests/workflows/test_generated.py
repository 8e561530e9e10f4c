"""No generated flow takes both sides of a decision, and some do once any rule of replay is broken.

`make flows` runs 20,000 on each database. They come in batches, each with its own database and
worker. Many flows run at once, since they then share their worker's commits and restarts.
"""

import asyncio
import collections
import contextlib
import os
import random
import re
import sys
import time
from pathlib import Path

import pytest

from queue_runtime import Call, JobFailed, JobStateError, Unique
from tests.workflows.generated import program

FLOWS = int(os.environ.get("QUEUE_RUNTIME_TEST_FLOWS", "30"))
SEED = os.environ.get("QUEUE_RUNTIME_TEST_SEED", "1")
FIRST = int(os.environ.get("QUEUE_RUNTIME_TEST_FIRST_FLOW", "0"))
BATCH = 1_000
AT_ONCE = int(os.environ.get("QUEUE_RUNTIME_TEST_FLOWS_AT_ONCE", min(max(FLOWS // 3, 30), 120)))
RESTART_DELAY = max(AT_ONCE - 30, 0) / 15
"""Longer with more flows at once, so that each is interrupted about as often."""
PATIENCE = 120
"""Flows are stuck once none of their batch has ended for this long."""


async def keep_a_worker(db, *arguments):
    worker = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "tests.workflows.generated", *map(str, arguments)),
        env={**os.environ, "QUEUE_RUNTIME_URL": db.url},
        cwd=Path(__file__).parents[2],
        stdin=asyncio.subprocess.PIPE,
    )
    try:
        raise AssertionError(f"the worker exited with {await worker.wait()}")
    finally:
        worker.stdin.close()
        await worker.wait()


async def ending_of(runtime, flow):
    """None if the flow ends as it should."""
    is_sync, nodes, signals = program(SEED, flow)
    call = Call("sync" if is_sync else "async", {"flow": flow}, unique=Unique(by=["flow"]))
    by_key, kept = runtime.by_key(call.kind, flow=flow), int(flow % 4 == 1)
    for name in signals[:kept]:
        await by_key.signal(name, True)
    job = await runtime.enqueue(call)
    for name in signals[kept:]:
        await asyncio.sleep(random.uniform(0, 0.1 + RESTART_DELAY / 3))
        with contextlib.suppress(JobStateError):
            await random.choice([job, by_key]).signal(name, True)
    if ("ask", "question", []) in nodes and await by_key.ask(
        "question", flow, int, None
    ) != flow + 1:
        return f"flow {flow} gave another's reply"
    is_fickle = nodes[0][0] == "fickle"
    patience = 1 + RESTART_DELAY / 2 if is_fickle else 40  # a divergence is found only by asking
    while True:
        with contextlib.suppress(TimeoutError, JobFailed):
            return await job.result(patience)
        patience *= 1.5
        why = await runtime.jobs.explain(job.id)
        if why.reason in ("diverged", "discarded"):
            return (
                None if is_fickle and f"{nodes[0][1]} later" in str(why) else f"flow {flow}: {why}"
            )


def booking_faults(db, flow):
    nodes = program(SEED, flow)[1]
    for entry in (f"{flow} {name}" for kind, name, _ in nodes if kind == "book"):
        count = len(db.sql("SELECT 1 FROM books WHERE entry = ?", entry))
        if count != 1 and (count or nodes[0][0] != "fickle"):
            yield f"flow {entry} was booked {count} times"


async def faults(db, runtime, folder, flows, *broken_rule, stop_at=None, on_ending=None):
    db.sql("CREATE TABLE books (entry text)")
    where = (db.path, "books") if db.name == "sqlite" else (db.dsn, f'"{db.schema}".books')
    numbers, found, sides = iter(flows), [], collections.defaultdict(set)
    under_way, ended_at = set(), time.monotonic()
    (folder / "sides").touch()

    def both_sides():
        for line in written.readlines():
            decision, _, side = line.strip().rpartition(",")
            if sides[decision] and side not in sides[decision]:
                yield f"flow {decision} took {side} as well as {sides[decision]}"
            sides[decision].add(side)

    def report(ended, faults):
        found.extend(faults)
        if on_ending:
            on_ending(ended, faults)

    async def one_after_another():
        nonlocal ended_at
        for flow in numbers:
            under_way.add(flow)
            ending = await ending_of(runtime, flow)
            under_way.remove(flow)
            ended_at = time.monotonic()
            report(1, [*([ending] if ending else booking_faults(db, flow)), *both_sides()])

    def is_over():
        is_shown = stop_at and any(re.search(stop_at, fault) for fault in found)
        return is_shown or time.monotonic() - ended_at > PATIENCE

    with (folder / "sides").open() as written:
        async with asyncio.TaskGroup() as group:
            arguments = folder, SEED, *where, RESTART_DELAY, *broken_rule
            worker = group.create_task(keep_a_worker(db, *arguments))
            runners = [group.create_task(one_after_another()) for _ in range(AT_ONCE)]
            while (await asyncio.wait(runners, timeout=0.5))[1] and not is_over():
                pass
            for task in (*runners, worker):
                task.cancel()
        report(0, list(both_sides()))
    if not stop_at:
        for flow in under_way:
            job = await runtime.by_key(
                "sync" if program(SEED, flow)[0] else "async", flow=flow
            ).job()
            report(1, [f"flow {flow} is stuck: {job and await runtime.jobs.explain(job.id)}"])
        assert len(sides) > len(flows) / 2
    return found


@pytest.fixture
def progress(db, tmp_path_factory, capfd):
    """Prints each fault at once, and a count that the batches of all processes add to."""
    folder = tmp_path_factory.getbasetemp()
    tally = (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / f"{db.name}.tally"

    def say(*lines):
        with capfd.disabled():
            print("", *lines, sep="\n", file=sys.stderr, flush=True)

    def on_ending(ended, faults):
        with tally.open("ab", buffering=0) as file:
            file.write(b"." * ended + b"F" * len(faults))
        for fault in faults:
            flow = re.match(r"flow (\d+)", fault)[1]
            say(
                f"{db.name}: {fault}",
                f"  Its program: {program(SEED, int(flow))[1]}",
                f"  To run it again, among others: QUEUE_RUNTIME_TEST_SEED={SEED}"
                f" QUEUE_RUNTIME_TEST_FIRST_FLOW={flow} pytest {__file__} -k {db.name}",
            )
        marks = tally.read_bytes()
        if faults or (ended and marks.count(b".") % 250 == 0):
            say(f"{db.name}: {marks.count(b'.'):,} of {FLOWS:,} flows, {marks.count(b'F')} faults")

    return on_ending


@pytest.mark.timeout(0)
@pytest.mark.parametrize(
    ("db", "first"),
    [
        (name, first)
        for first in range(FIRST, FIRST + FLOWS, BATCH)
        for name in ("sqlite", "postgres")
    ],
    indirect=["db"],
)
async def test_no_flow_takes_both_sides(db, runtime, tmp_path, progress, first):
    flows = range(first, min(first + BATCH, FIRST + FLOWS))
    assert await faults(db, runtime, tmp_path, flows, on_ending=progress) == []


@pytest.mark.long
@pytest.mark.timeout(0)
@pytest.mark.parametrize(
    ("rule", "fault"),
    [
        (1, "took (late|in time)"),
        (2, "took"),
        (3, "try.* took"),
        (4, "stop.* took|by way of .n\\d+ undo"),
        (5, "booked 0 times"),
        (6, "beside.* took"),
        (7, "fickle.* took"),
    ],
)
async def test_breaking_a_rule_shows(postgres, tmp_path, rule, fault):
    async with postgres.runtime() as runtime:
        found = await faults(postgres, runtime, tmp_path, range(400), rule, stop_at=fault)
    assert any(re.search(fault, line) for line in found), found
