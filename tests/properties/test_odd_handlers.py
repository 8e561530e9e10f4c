"""Odd handlers, decorators, hooks and exceptions, in seeded combinations, on one slot."""

import asyncio
import contextlib
import functools
import random
from collections import Counter

import pytest

from queue_runtime import Cancel, Discard, Middleware, Retry, Snooze
from tests.support.oddities import ODD_ERRORS, plainly_wrapped
from tests.support.waiting import eventually, soon

OUTCOMES = {"job_completed", "job_failed", "job_discarded", "job_cancelled", "job_snoozed"}


class ForgetfulSnooze(Snooze):
    def __init__(self):
        pass


ERRORS = [
    *ODD_ERRORS.values(),
    ForgetfulSnooze,
    StopIteration,
    asyncio.CancelledError,
    Cancel,
    Discard,
    lambda: Retry(3600),
    lambda: Snooze(3600),
    lambda: BaseExceptionGroup("group", [SystemExit(), ODD_ERRORS["NoAttributes"]()]),
]
VALUES = [None, 1, object(), float("nan"), "\ud800", {1: {2}}]


def handlers(act):
    def plain():
        return act()

    async def awaiting():
        await asyncio.sleep(0)
        return act()

    async def cancelling_itself():
        asyncio.current_task().cancel()
        return act()

    async def hanging():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return act()

    async def raising_twice():
        try:
            raise ODD_ERRORS["NoText"]
        finally:
            act()

    return [plain, awaiting, cancelling_itself, hanging, raising_twice]


def awaited(fn):
    @functools.wraps(fn)
    async def wrapper():
        result = fn()
        return await result if asyncio.iscoroutine(result) else result

    return wrapper


DECORATORS = [lambda fn: fn, plainly_wrapped, awaited, functools.partial]


def an_act(choose):
    error, value = choose([*ERRORS, None, None, None]), choose(VALUES)

    def act():
        if error:
            raise error()
        return value

    return act


class OddHooks(Middleware):
    def __init__(self, choose):
        self.choose = choose

    async def around(self, ctx, call_next):
        how = self.choose(["call"] * 5 + ["skip", "swallow", "after"])
        if how == "swallow":
            with contextlib.suppress(Exception):
                return await call_next()
        elif how != "skip":
            result = await call_next()
            return an_act(self.choose)() if how == "after" else result
        return None

    def on_error(self, job, error):
        hook = self.choose(handlers(an_act(self.choose)))
        return hook()


@pytest.mark.parametrize("seed", range(2))
async def test_each_job_gets_one_outcome_and_frees_its_slot(db, seed):
    choose = random.Random(seed).choice
    runtime = db.runtime(middleware=[OddHooks(choose)] * seed)
    tasks = [
        runtime.task(
            choose(DECORATORS)(choose(handlers(an_act(choose)))),
            name=f"odd{i}",
            timeout=0.02,
            max_attempts=1,
            backoff=choose([lambda job, error: 3600, lambda job, error: error.missing]),
        )
        for i in range(120)
    ]
    outcomes = Counter()
    async with runtime, runtime.events() as events:
        handles = await runtime.enqueue_many(task.call() for task in tasks)
        # A hook that hangs keeps its slot for a second.
        async with runtime.worker(concurrency=20 if seed else 1, grace=0) as worker:
            while len(outcomes) < len(handles):
                event = await soon(anext(events))
                if event.type in OUTCOMES:
                    outcomes[event.job.id] += 1
            await eventually(lambda: worker.health().running == {"default": 0})
        assert outcomes == {handle.id: 1 for handle in handles}
        assert await runtime.jobs.count(states=["running", "available"]) == 0
