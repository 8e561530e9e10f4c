"""Dependencies, on jobs that the released worker runs and on jobs that are held."""

import pytest

from queue_runtime import Call, JobCancelled
from tests.support.waiting import reaches, soon


def echo(value, **options):
    return Call("echo", {"value": value}, **options)


async def use(runtime):
    paused = await runtime.enqueue(echo("runs meanwhile", paused=True))
    unwanted = await runtime.enqueue(echo("unwanted", delay=3600))
    first = echo("first")
    calls = [first, echo("last", after=[first, paused]), echo("let down", after=unwanted)]
    first, last, let_down = await runtime.enqueue_many(calls)
    await runtime.jobs.resume(paused.id)
    await reaches(paused, "completed")

    yield [first, last, let_down]

    assert await soon(last.result()) == "last"
    assert (await first.job()).finalized_at <= (await last.job()).attempted_at
    assert (await let_down.job()).state == "pending"
    await unwanted.cancel()
    with pytest.raises(JobCancelled, match=f"depends on job {unwanted.id}"):
        await soon(let_down.result())
