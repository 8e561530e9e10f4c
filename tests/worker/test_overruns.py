"""A thread cannot be stopped, so one that overruns has done its work, unless it was told."""

import threading

import pytest

from queue_runtime import Context, Depends, Discard, Snooze
from tests.support.waiting import eventually, reaches


class Overrun:
    """A handler calls `block`, and goes on once the worker has reported it as past its timeout."""

    def __init__(self):
        self._may_end = threading.Event()
        self.calls = 0

    def block(self):
        self.calls += 1
        self._may_end.wait(60)

    async def begun(self, runtime, task, log):
        """The first job to block. Its timeout may come while its provider still has the thread."""
        handle = await task.enqueue()

        async def blocks():
            if (await handle.job()).state == "discarded":
                assert log in ([], ["rollback"])
                log.clear()
                await runtime.jobs.retry(handle.id)
            return self.calls

        await eventually(blocks)
        return handle

    async def noticed(self, worker, count, reason="it timed out"):
        await eventually(lambda: sum(reason in w for w in worker.health().warnings) == count)

    def end(self):
        self._may_end.set()


def recording(log):
    def transaction():
        try:
            yield
        except BaseException:
            log.append("rollback")
            raise
        log.append("commit")

    return transaction


async def test_how_a_thread_ends_past_its_timeout_stands_unless_it_asked(runtime):
    overrun, log = Overrun(), []
    options = {"timeout": 0.01, "max_attempts": 1}

    @runtime.task(context=True, **options)
    def late(ctx: Context, how: str) -> str:
        overrun.block()
        match how:
            case "discards":
                raise Discard("no such address")
            case "snoozes":
                raise Snooze(3600)
            case "fails":
                raise KeyError(1)
            case "asks" if ctx.cancelled:
                return "half done"
        return "sent"

    @runtime.task(**options)
    def provided(tx=Depends(recording(log))) -> str:  # noqa: B008
        overrun.block()
        return "written"

    @runtime.batch(**options)
    def together(items: list[int]) -> list[int]:
        overrun.block()
        return items

    ways = ["returns", "discards", "snoozes", "fails", "asks"]
    calls = [*map(late.call, ways), together.call(1), together.call(2)]
    async with runtime.worker() as worker:
        written = await overrun.begun(runtime, provided, log)
        returns, discards, snoozes, fails, asks, *batch = await runtime.enqueue_many(calls)
        await overrun.noticed(worker, 7)
        overrun.end()
        await worker.wait(until_idle=True)

    results = [await job.result(timeout=0) for job in (returns, written, *batch)]
    assert results == ["sent", "written", 1, 2]
    assert (overrun.calls, log) == (7, ["commit"])
    await reaches(snoozes, "scheduled", attempt=0)
    assert [(await job.job()).errors[0].message for job in (discards, fails, asks)] == [
        "no such address",
        "KeyError: 1",
        "TimeoutError: the handler timed out after 0.01 s",
    ]


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_a_thread_that_loses_its_job_while_it_overruns_commits_nothing(db, runtime):
    overrun, log = Overrun(), []

    @runtime.task(timeout=0.01, max_attempts=1)
    def provided(tx=Depends(recording(log))) -> None:  # noqa: B008
        overrun.block()

    async with runtime.worker(poll_interval=0.02) as worker:
        handle = await overrun.begun(runtime, provided, log)
        await overrun.noticed(worker, 1)
        db.sql(f"DELETE FROM queue_runtime_jobs WHERE id = {handle.id}")
        await overrun.noticed(worker, 1, "lost its claim")
        overrun.end()
        await eventually(lambda: log)
    assert log == ["rollback"]
