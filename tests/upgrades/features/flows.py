"""Sleeps, signals, a step's retries and caught failures."""

from contextlib import suppress

from queue_runtime import Constant, Context, Reason, Tasks
from tests.support.waiting import eventually, soon

tasks = Tasks()


def fail_at_first(calls: list[str], name: str) -> str:
    calls.append(name)
    if calls.count(name) == 1:
        raise ConnectionError
    return name


calls: list[str] = []


@tasks.task(context=True)
async def suspend(ctx: Context, how: str) -> object:
    if how == "sleep":
        return await ctx.sleep(how, 0.05)
    if how == "wait":
        return await ctx.wait(how)
    if how == "retry":
        return await ctx.using(backoff=Constant(0.05)).step(how, fail_at_first, calls, how)
    with suppress(ConnectionError):
        return await ctx.step(how, fail_at_first, calls, how)
    await ctx.gather("nothing", [])
    return "kept its branch"


async def use(runtime):
    calls.clear()
    results = {"sleep": None, "wait": "sent", "retry": "retry", "catch": "kept its branch"}
    handles = {how: await runtime.enqueue(suspend.call(how)) for how in results}
    for handle in handles.values():

        async def is_held(id=handle.id):
            return (await runtime.jobs.explain(id)).reason == Reason.UPGRADE

        await eventually(is_held)
    await handles["wait"].signal("wait", "sent")
    waiting = await runtime.enqueue(suspend.call("wait"))

    yield [*handles.values(), waiting]

    assert {how: await soon(handle.result()) for how, handle in handles.items()} == results
    assert (await runtime.jobs.explain(waiting.id)).reason == Reason.SIGNAL
    await waiting.signal("wait", "later")
    assert await soon(waiting.result()) == "later"
