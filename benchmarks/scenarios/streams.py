"""Streams: how soon and how fast items reach readers, and a long conversation with an agent."""

import asyncio
import os
import statistics
import time

from benchmarks.gauges import percentile

STORING_JOBS = 10


async def _delays(handle):
    """Each item is the time of its emit, in the worker's process."""
    return [(time.monotonic() - item.value) * 1000 async for item in handle.stream(float)]


async def latency(trial, items):
    ours = trial.contender
    async with trial.workers() as [worker]:
        await worker.start()
        await _delays(await ours.runtime.enqueue(ours.task.call(5, 0.03)))
        delays = await _delays(
            await ours.runtime.enqueue(ours.task.call(trial.scaled(items), 0.047))
        )
    return {"median_ms": statistics.median(delays), "p99_ms": percentile(delays, 0.99)}


async def many_readers(trial, jobs, seconds):
    """A job that falls behind emits late, so each item is the time at which it was due."""
    ours, jobs, each = trial.contender, trial.scaled(jobs), 50 * seconds
    async with ours.runtime._connections.session() as session:
        reads, read = 0, session.store.read

        def counted(operation):
            nonlocal reads
            reads += 1
            return read(operation)

        session.store.read = counted
        async with trial.workers() as [worker]:
            await worker.start()
            handles = await ours.runtime.enqueue_many([ours.task.call(each, 0.02, True)] * jobs)
            start = time.monotonic()
            delays = await asyncio.gather(*map(_delays, handles))
            took = time.monotonic() - start
    if any(len(some) != each for some in delays):
        raise RuntimeError("a reader was not given each item once")
    return {
        "jobs": jobs,
        "rate": jobs * each / took,
        "median_ms": statistics.median(delay for some in delays for delay in some),
        "last_ms": max(some[-1] for some in delays),
        "queries": reads / took,
    }


async def storing(trial, items):
    """Ten jobs emit as fast as they can, in this process, until all is stored and they end."""
    contender = trial.contender
    each = trial.scaled(items if hasattr(contender, "runtime") else items // 50)
    async with contender.serving_streams() as run:
        await run(10)
        start = time.monotonic()
        await asyncio.gather(*(run(each) for _ in range(STORING_JOBS)))
        return {"rate": STORING_JOBS * each / (time.monotonic() - start)}


async def conversation(trial, turns):
    """The example chat, whose model remembers ten turns. The worker and a reader are counted."""
    os.environ |= {"CHAT_PAUSE": "0", "CHAT_MODEL": ""}
    from examples.chat import flow

    runtime, costs = trial.contender.runtime, []
    runtime.include(flow.tasks)
    handle = await flow.conversation.enqueue("benchmark")
    async with runtime.worker():
        items = handle.stream()
        for _ in range(max(trial.scaled(turns), 15) + 4):
            start = time.process_time()
            await handle.signal("message", "Hello")
            while (await anext(items)).value != {"ended": "answered"}:
                pass
            await asyncio.sleep(0.05)  # the job suspends, as it does while a person types
            costs.append((time.process_time() - start) * 1000)
        await items.aclose()
    early, late = statistics.median(costs[5:14]), statistics.median(costs[-9:])
    return {"early_ms": early, "late_ms": late, "cpu_ratio": late / early}
