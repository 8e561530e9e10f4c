import contextlib
import os
import time

import pytest

from queue_runtime import (
    ConfigurationError,
    Context,
    Extension,
    InvalidInput,
    Job,
    ProcessPool,
    Unique,
)


async def test_an_extension_loads_tasks_and_surrounds_the_worker(runtime):
    seen = []

    @contextlib.contextmanager
    def noted(name):
        seen.append(f"enter {name}")
        yield
        seen.append(f"leave {name}")

    class Late(Extension):
        def load(self):
            runtime.task(lambda: None, name="late")
            return ["more"]

        def around_process(self, *, is_child):
            return noted(f"process {is_child}")

        def around_worker(self):
            return noted(f"worker {len(runtime.workers.list_sync())}")

    runtime.extend(Late())
    assert runtime.kinds == []
    async with runtime.worker():
        (worker,) = await runtime.workers.list()
    assert (sorted(worker.queues), worker.kinds) == (["default", "more"], ["late"])
    assert seen == [
        "enter process False",
        "enter worker 1",
        "leave worker 1",
        "leave process False",
    ]
    with pytest.raises(InvalidInput, match="Extension"):
        runtime.extend(Late)


async def test_an_entry_commits_with_its_jobs_success_or_not_at_all(t):
    @t.runtime.task(max_attempts=1)
    def report(name: str, result: int | None = None) -> int | None:
        Extension.put_with_success(name, "done", keep=60)
        assert not t.runtime.entries.get_sync([name])
        return 1 // result if result is not None else None

    await report.enqueue("nothing")
    await report.enqueue("value", 1)
    await report.using(group="ordered").enqueue("tied", 1)
    await report.enqueue("failure", 0)
    await t.drain(raise_errors=False)
    await t.runtime.entries.put("value", "too late", keep=60)
    found = await t.runtime.entries.get(["nothing", "value", "tied", "failure"])
    assert found == dict.fromkeys(["nothing", "value", "tied"], "done")
    with pytest.raises(InvalidInput, match="in a handler"):
        Extension.put_with_success("outside", "", keep=None)


@pytest.mark.parametrize("options", [{}, {"group": "ordered"}, {"unique": Unique(period=60)}])
@pytest.mark.parametrize(
    ("change", "state"),
    [
        ("cancel_requested = 1", "cancelled"),
        ("token = token + 1, state = 'discarded', finalized_at = 1", "discarded"),
    ],
)
async def test_a_success_that_is_not_accepted_leaves_no_entry(t, db, options, change, state):
    @t.runtime.task(context=True, unique=options.get("unique"))
    def report(ctx: Context, name: str) -> None:
        Extension.put_with_success(name, "done", keep=60)
        if name == "late":
            db.sql(f"UPDATE queue_runtime_jobs SET {change} WHERE id = {ctx.job.id}")

    await report.using(group=options.get("group")).enqueue("in time")
    late = await report.using(group=options.get("group")).enqueue("late")
    await t.drain(raise_errors=False)
    assert (await late.job()).state == state
    assert await t.runtime.entries.get(["in time", "late"]) == {"in time": "done"}


def pid(isolated: bool, seconds: float = 0) -> int:
    time.sleep(seconds)
    return os.getpid()


def is_isolated(job):
    return job.args["isolated"]


async def test_a_function_picks_the_jobs_that_need_a_child_process(runtime):
    task = runtime.task(pid, process=is_isolated, max_attempts=1)
    async with runtime.worker(process_pool=ProcessPool(size=1)):
        assert await (await task.enqueue(False)).result() == os.getpid()
        hung = await task.using(timeout=0.2).enqueue(True, 60)
        assert await (await task.enqueue(True)).result() != os.getpid()
        async for job in hung.watch():
            last = job
    assert last.errors[-1].message == "TimeoutError: the handler timed out after 0.2 s"


async def test_a_job_fails_with_the_cause_if_its_child_cannot_start(sqlite):
    runtime = sqlite.runtime()
    task = runtime.task(lambda: None, name="local", process=bool, max_attempts=1)
    async with runtime.worker(process_pool=ProcessPool(size=1)) as worker:
        handle = await task.enqueue()
        await worker.wait(until_idle=True)
        assert "a child process could not start" in (await handle.job()).errors[-1].message


async def test_tasks_can_share_a_discard_hook(t):
    heard = []

    def fail() -> None:
        raise ValueError

    first, second, third = (t.runtime.task(fail, name=n, queue=n, max_attempts=1) for n in "abc")

    @first.on_discard
    def hear(job: Job) -> None:
        heard.append(job.kind)

    second.on_discard(hear)
    with pytest.raises(ConfigurationError, match="not the on_discard"):
        third.on_discard(first)
    for task in (first, second, third):
        await task.enqueue()
    await t.drain(raise_errors=False)
    assert sorted(heard) == ["a", "b"]
    assert await t.runtime.jobs.count(kinds=[hear.name], queues=["b"]) == 1


async def test_an_ampersand_makes_both_day_fields_count(t):
    task = t.runtime.task(lambda: None, name="unlucky")
    schedule = await t.runtime.schedules.put("unlucky", task.call(), cron="0 0 13 * &friday")
    assert (schedule.next_run_at.day, schedule.next_run_at.weekday()) == (13, 4)
    with pytest.raises(InvalidInput, match="no day matches"):
        await t.runtime.schedules.put("never", task.call(), cron="0 0 1 * &5#2")
