"""No generated flow takes both sides of a decision, and some do once any rule of replay is broken.

`make flows` runs 20,000 on each database.
"""

import asyncio
import collections
import contextlib
import os
import random
import sys
from pathlib import Path

import pytest

from queue_runtime import Call, JobStateError
from tests.workflows.generated import program

FLOWS = int(os.environ.get("QUEUE_RUNTIME_TEST_FLOWS", "60"))
SEED = os.environ.get("QUEUE_RUNTIME_TEST_SEED", "1")
AT_ONCE = 20


async def keep_a_worker(db, *arguments):
    while True:
        worker = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "tests.workflows.generated", *map(str, arguments)),
            env={**os.environ, "QUEUE_RUNTIME_URL": db.url},
            cwd=Path(__file__).parents[2],
        )
        try:
            assert await worker.wait() == -9
        finally:
            if worker.returncode is None:
                worker.kill()
                await worker.wait()


async def ending_of(runtime, flow):
    """None if the flow ends as it should."""
    is_sync, nodes, signals = program(SEED, flow)
    job = await runtime.enqueue(Call("sync" if is_sync else "async", {"flow": flow}))
    for name in signals:
        await asyncio.sleep(random.uniform(0, 0.1))
        with contextlib.suppress(JobStateError):
            await job.signal(name, True)
    for _ in range(600):
        if (state := (await job.job()).state) == "completed":
            return None
        if state in ("pending", "discarded"):
            why = await runtime.jobs.explain(job.id)
            if why.reason in ("diverged", "discarded"):
                is_fickle = nodes[0][0] == "fickle" and f"{nodes[0][1]} later" in str(why)
                return None if is_fickle else f"flow {flow}: {why}"
        await asyncio.sleep(0.2)
    return f"flow {flow}: {await runtime.jobs.explain(job.id)}"


async def faults(db, runtime, folder, flows, *broken_rule):
    db.sql("CREATE TABLE books (entry text)")
    where = (db.path, "books") if db.name == "sqlite" else (db.dsn, f'"{db.schema}".books')
    numbers, found = iter(range(flows)), []

    async def one_after_another():
        for flow in numbers:
            if ending := await ending_of(runtime, flow):
                found.append(ending)

    async with asyncio.TaskGroup() as group:
        worker = group.create_task(keep_a_worker(db, folder, SEED, *where, *broken_rule))
        await asyncio.gather(*(one_after_another() for _ in range(AT_ONCE)))
        worker.cancel()

    sides = collections.defaultdict(set)
    for line in (folder / "sides").read_text().splitlines():
        decision, _, side = line.rpartition(",")
        sides[decision].add(side)
    assert len(sides) > flows / 2
    found += [f"{decision} took {taken}" for decision, taken in sides.items() if len(taken) > 1]
    booked = collections.Counter(entry for (entry,) in db.sql("SELECT entry FROM books"))
    for flow in range(flows):
        nodes = program(SEED, flow)[1]
        for entry in (f"{flow} {name}" for kind, name, _ in nodes if kind == "book"):
            if booked[entry] != 1 and (booked[entry] or nodes[0][0] != "fickle"):
                found.append(f"{entry} was booked {booked[entry]} times")
    return found


@pytest.mark.timeout(0)
async def test_no_flow_takes_both_sides(db, runtime, tmp_path):
    assert await faults(db, runtime, tmp_path, FLOWS) == []


@pytest.mark.long
@pytest.mark.timeout(0)
@pytest.mark.parametrize(
    ("rule", "fault"),
    [
        (1, "late|in time"),
        (2, "race|diverged"),
        (3, "try|diverged"),
        (4, "undone|undo"),
        (5, "booked 0 times"),
        (6, "cut off"),
        (7, "fickle"),
    ],
)
async def test_breaking_a_rule_shows(postgres, tmp_path, rule, fault):
    async with postgres.runtime() as runtime:
        found = await faults(postgres, runtime, tmp_path, 100, rule)
    assert any(word in line for word in fault.split("|") for line in found), found
