"""Undo, and the check before a deploy. Their worker runs in this process."""

import statistics
import time

import psutil

from queue_runtime import Context

_STEPS = 10
_ROUNDS = 5


async def _number(value: int) -> int:
    return value


async def undoable_steps(trial, jobs):
    """Flows of ten steps, with and without undos in turn."""
    runtime, count = trial.contender.runtime, trial.scaled(jobs)

    @runtime.task
    async def take_back(value: int) -> None:
        raise RuntimeError("a flow that completes was undone")

    @runtime.task(context=True)
    async def flow(ctx: Context, undoable: bool) -> None:
        for n in range(_STEPS):
            await (ctx.using(undo=take_back.call) if undoable else ctx).step(f"s{n}", _number, n)

    took = {False: [], True: []}
    for undoable in [False, True] * _ROUNDS:
        await runtime.enqueue_many(flow.call(undoable) for _ in range(count))
        start = time.monotonic(), time.process_time()
        await runtime.work(until_idle=True)
        took[undoable].append((time.monotonic() - start[0], time.process_time() - start[1]))
    stored = await trial.database.value("SELECT count(undo) FROM queue_runtime_steps")
    if stored != count * _STEPS * _ROUNDS:
        raise RuntimeError(f"{stored} undos were stored, not {count * _STEPS * _ROUNDS}")
    (plain, plain_cpu), (undo, undo_cpu) = (
        map(statistics.median, zip(*took[undoable], strict=True)) for undoable in (False, True)
    )
    return {
        "jobs": count,
        "rate": count * _STEPS / undo,
        "rate_ratio": plain / undo,
        "cpu_ratio": plain_cpu / undo_cpu,
    }


async def check_replay(trial, flows):
    """Flows that wait after five steps. The memory is what the second half adds to the first."""
    runtime, count = trial.contender.runtime, trial.scaled(flows)

    @runtime.task(context=True)
    async def waiting(ctx: Context, order: int) -> None:
        for n in range(5):
            await ctx.step(f"s{n}", _number, order)
        await ctx.wait("go")

    ids = [handle.id for handle in await runtime.enqueue_many(map(waiting.call, range(count)))]
    await runtime.work(until_idle=True)
    start, passed, sizes = (time.monotonic(), time.process_time()), 0, []
    for half in (ids[: count // 2], ids[count // 2 :]):
        passed += sum(report.ok for report in await runtime.jobs.check_replay(ids=half))
        sizes.append(psutil.Process().memory_info().rss)
    if passed != count:
        raise RuntimeError(f"{passed} of {count} flows passed the check")
    return {
        "jobs": count,
        "seconds": time.monotonic() - start[0],
        "cpu_seconds": time.process_time() - start[1],
        "growth_mb": (sizes[1] - sizes[0]) / 2**20,
    }
