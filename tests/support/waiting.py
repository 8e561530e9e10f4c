"""Waiting for something to become true, rather than for time to pass."""

import asyncio
import inspect
import time

PATIENCE = 30
"""Seconds after which a wait has failed. It is never a claim about speed."""


async def eventually(check, patience=PATIENCE):
    """Call `check`, which may be async, until it gives something true, and return that."""
    started = time.monotonic()
    while True:
        result = check()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        waited = time.monotonic() - started
        assert waited < patience, f"still {result!r} after {patience} s"
        await asyncio.sleep(min(0.01 + waited / 10, 0.05))  # most checks are queries


async def reaches(handle, state, **fields):
    """The job, once it is in `state` and has these fields."""
    seen = []

    async def check():
        seen[:] = [job := await handle.job()]
        return job.state == state and all(getattr(job, k) == v for k, v in fields.items()) and job

    try:
        return await eventually(check)
    except AssertionError:
        raise AssertionError(f"never reached {state} {fields}: {seen} {seen[0].errors}") from None


async def soon(awaitable):
    return await asyncio.wait_for(awaitable, PATIENCE)


async def end_tasks(spared):
    """Cancel this loop's other tasks and wait for them, as the end of a loop would."""
    left = asyncio.all_tasks() - spared - {asyncio.current_task()}
    for task in left:
        task.cancel()
    await asyncio.gather(*left, return_exceptions=True)
