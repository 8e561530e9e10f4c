"""A task factory that runs each task's first step at once, on every supported Python."""

import asyncio
import sys


def _begin_at_once(loop, coroutine, **options):
    """For Python 3.11, which has none: this takes the step that the new task has scheduled."""
    task = asyncio.Task(coroutine, loop=loop, **options)
    if not loop.is_running():
        return task
    step = next(
        handle
        for handle in reversed(list(loop._ready))
        if getattr(handle._callback, "__self__", None) is task
    )
    loop._ready.remove(step)
    if creator := asyncio.current_task(loop):
        asyncio.tasks._leave_task(loop, creator)
    try:
        step._run()
    finally:
        if creator:
            asyncio.tasks._enter_task(loop, creator)
    return task


def eager_task_factory(loop, coroutine, **options):
    if sys.version_info < (3, 12):
        return _begin_at_once(loop, coroutine, **options)
    options.pop("eager_start", None)  # uvloop passes None, which would turn it off
    return asyncio.eager_task_factory(loop, coroutine, **options)
