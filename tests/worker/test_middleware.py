from contextvars import ContextVar

import pytest

from queue_runtime import Discard, InvalidInput, Middleware, Snooze

tenant = ContextVar("tenant", default=None)


class Tenancy(Middleware):
    def on_enqueue(self, call):
        return call.using(headers={**call.headers, "tenant": tenant.get() or ""})

    async def around(self, ctx, call_next):
        if name := ctx.job.headers["tenant"]:
            tenant.set(name)
        return await call_next()


async def test_context_variables_reach_threads_and_never_the_next_job(db):
    runtime = db.runtime(middleware=[Tenancy()])
    whose = runtime.task(lambda: tenant.get(), name="whose")
    token = tenant.set("acme")
    handles = [await whose.enqueue(), whose.enqueue_sync()]
    tenant.reset(token)
    handles.append(await whose.enqueue())
    await runtime.work(until_idle=True, concurrency=1)
    assert [await handle.result() for handle in handles] == ["acme", "acme", None]


async def test_the_first_middleware_is_the_outermost(db):
    class Wrap(Middleware):
        def __init__(self, name):
            self.name = name

        async def around(self, ctx, call_next):
            return f"{self.name}({await call_next()})"

    runtime = db.runtime(middleware=[Wrap("outer"), Wrap("inner")])
    handle = await runtime.task(lambda: "handler", name="ping").enqueue()
    await runtime.work(until_idle=True)
    assert await handle.result() == "outer(inner(handler))"


async def test_on_error_hears_of_failures_and_cannot_change_them(db, caplog):
    heard = []

    class Broken(Middleware):
        def on_error(self, job, error):
            raise RuntimeError("in the hook")

    class Reporting(Middleware):
        async def on_error(self, job, error):
            heard.append((job.kind, type(error)))

    runtime = db.runtime(middleware=[Broken(), Reporting()])

    @runtime.task(max_attempts=1)
    async def fail(how: int):
        raise [KeyError(), Discard(), Snooze(600)][how]

    await runtime.enqueue_many(map(fail.call, range(3)))
    await runtime.work(until_idle=True)
    assert heard == [("fail", KeyError), ("fail", Discard)]
    assert [job.state for job in await runtime.jobs.list()] == ["discarded"] * 2 + ["scheduled"]
    assert "in the hook" in caplog.text


async def test_an_on_enqueue_that_returns_nothing_is_named(sqlite):
    class Forgetful(Middleware):
        def on_enqueue(self, call):
            pass

    runtime = sqlite.runtime(middleware=[Forgetful()])
    with pytest.raises(InvalidInput, match=r"Forgetful\.on_enqueue must return the Call"):
        await runtime.task(lambda: None, name="ping").enqueue()
