"""A `Depends` parameter is filled for each run, and cleaned up before the outcome is stored."""

import asyncio
import contextlib
import contextvars
import functools
import sqlite3
import threading
import time
from typing import Annotated

import fastapi
import fastapi.security
import pytest

from queue_runtime import Call, ConfigurationError, Context, Depends, InvalidInput, Runtime, Snooze
from tests.support.waiting import reaches, soon


def transactions(log):
    """A provider in each style, which logs how its block ended."""

    @contextlib.contextmanager
    def transaction():
        log.append("begin")
        try:
            yield "tx"
        except BaseException as error:
            log.append(type(error).__name__)
            raise
        log.append("commit")

    def generator():
        with transaction() as tx:
            yield tx

    async def async_generator():
        with transaction() as tx:
            yield tx

    return [
        generator,
        async_generator,
        transaction,
        contextlib.asynccontextmanager(async_generator),
    ]


def in_both_styles(runtime, provider, body, **options):
    """An `async def` task and a plain one."""

    @runtime.task(**options)
    async def on_loop(value=Depends(provider)):
        return body(value)

    @runtime.task(**options)
    def on_thread(value=Depends(provider)):
        return body(value)

    return on_loop, on_thread


async def test_each_kind_of_provider_serves_each_kind_of_handler(t):
    log = []

    async def coroutine():
        return "tx"

    class Instance:
        def __call__(self):
            return "tx"

    def placeholder(): ...

    tasks = in_both_styles(t.runtime, placeholder, lambda value: log.append("run") or value)
    plain = [lambda: "tx", coroutine, Instance(), functools.partial(str, "tx")]
    for provider in [*plain, *transactions(log)]:
        t.runtime.dependency_overrides[placeholder] = provider
        for task in tasks:
            log.clear()
            handle = await task.enqueue()
            await t.drain()
            job = await handle.job()
            assert (job.args, job.result) == ({}, "tx")
            assert log == (["run"] if provider in plain else ["begin", "run", "commit"])


@pytest.mark.parametrize(("error", "state"), [(KeyError(), "retryable"), (Snooze(9), "scheduled")])
async def test_a_provider_sees_the_error_and_cannot_swallow_it(t, error, state):
    log = []

    for index, outer in enumerate(transactions(log)[:2]):

        def swallows(tx=Depends(outer)):
            with contextlib.suppress(Exception):
                yield

        async def swallows_too(tx=Depends(swallows)):
            with contextlib.suppress(Exception):
                yield

        @t.runtime.task(name=f"fails{index}")
        async def fails(value=Depends(swallows_too)):
            raise error

        handle = await fails.enqueue()
        await t.drain(raise_errors=False)
        assert (await handle.job()).state == state
    assert log == ["begin", type(error).__name__] * 2


async def test_a_commit_that_fails_fails_the_attempt_and_comes_before_the_outcome(t):
    seen = []

    def session(ctx: Context):
        yield
        seen.append(t.runtime.jobs.get_sync(ctx.job.id).state)
        raise ConnectionError("the commit failed")

    handles = [await task.enqueue() for task in in_both_styles(t.runtime, session, str)]
    await t.drain(raise_errors=False)
    assert seen == ["running"] * 2
    for handle in handles:
        job = await handle.job()
        assert (job.state, job.errors[0].message) == (
            "retryable",
            "ConnectionError: the commit failed",
        )


async def test_a_suspension_ends_a_provider_normally(t):
    log = []
    generator, async_generator, *_ = transactions(log)

    @t.runtime.task
    async def child() -> int:
        return 1

    @t.runtime.task(context=True)
    async def parent(ctx: Context, a=Depends(generator), b=Depends(async_generator)) -> int:
        return (await ctx.gather("children", [child.call()]))[0].value

    handle = await parent.enqueue()
    await t.drain()
    assert await handle.result() == 1
    assert log == ["begin", "begin", "commit", "commit"] * 2


async def test_nothing_is_committed_if_a_thread_returns_because_it_has_timed_out(runtime):
    log = []
    generator, *_ = transactions(log)

    @runtime.task(context=True, timeout=0.05, max_attempts=1)
    def slow(ctx: Context, tx=Depends(generator)):
        while not ctx.cancelled:
            time.sleep(0.005)

    handle = await slow.enqueue()
    async with runtime.worker():
        job = await reaches(handle, "discarded")
    assert "timed out" in job.errors[0].message
    assert log == ["begin", "CancelledError"]


async def test_a_cancel_during_a_sync_providers_set_up_still_cleans_up(runtime):
    log, entered = [], threading.Event()

    def slow(ctx: Context):
        entered.set()
        while not ctx.cancelled:
            time.sleep(0.005)
        try:
            yield
        finally:
            log.append("closed")

    @runtime.task
    async def never(value=Depends(slow)):
        log.append("ran")

    handle = await never.enqueue()
    async with runtime.worker():
        await soon(asyncio.to_thread(entered.wait))
        await handle.cancel()
        await reaches(handle, "cancelled")
    assert log == ["closed"]


async def test_sync_providers_and_a_def_handler_share_a_thread_and_its_variables(t):
    tenant, user = contextvars.ContextVar("tenant"), contextvars.ContextVar("user")

    def connection():
        token = tenant.set("north")
        with contextlib.closing(sqlite3.connect(":memory:")) as opened:  # refuses other threads
            yield opened
        tenant.reset(token)

    async def signed_in(db=Depends(connection)):
        token = user.set("ann")
        yield
        user.reset(token)

    @t.runtime.task
    def query(db=Depends(connection), _=Depends(signed_in)) -> str:
        return db.execute("SELECT ? || '/' || ?", [tenant.get(), user.get()]).fetchone()[0]

    handles = await t.runtime.enqueue_many([query.call()] * 20)
    await t.drain()
    assert {await handle.result() for handle in handles} == {"north/ann"}


class Mailer:
    def __init__(self, tenant: str, ctx: "Context", port: int = 25):
        self.name = f"{tenant}:{port}:{ctx.job.id}"


Fresh = Annotated[object, fastapi.Depends(object, use_cache=False)]


async def test_nesting_caching_annotations_and_fastapis_own_depends(t):
    def nested(shared=fastapi.Depends(object)):
        return shared

    @t.runtime.task
    async def send(
        fresh: "Fresh",
        tenant: str,
        mailer: Annotated[Mailer, Depends()],
        first=Depends(object),
        port: int = 1,
        *more: int,
        second=Depends(nested),
    ) -> list:
        return [mailer.name, port, more, first is second, first is fresh]

    handle = await send.enqueue("north", 2, 3)
    await t.drain()
    job = await handle.job()
    assert job.args == {"tenant": "north", "port": 2, "more": [3]}
    assert job.result == ["north:2:1", 2, [3], True, False]


async def test_batches_decorated_tasks_and_calls_by_name(t):
    def passes_on(fn):
        return functools.wraps(fn)(lambda *args, **kwargs: fn(*args, **kwargs))

    @t.runtime.batch(context=True)
    def scale(ctx: Context, items: list[int], by=Depends(lambda: 10)) -> list[int]:
        return [item * by for item in items]

    @t.runtime.task
    @passes_on
    async def add(a: int, b=Depends(lambda: 10), c: int = 0) -> int:
        return a + b + c

    calls = [scale.call(1), scale.call(2), add.call(1), add.call(1, 2), Call("add", {"a": 5})]
    handles = await t.runtime.enqueue_many(calls)
    await t.drain()
    assert [await handle.result() for handle in handles] == [10, 20, 11, 13, 15]
    with pytest.raises(InvalidInput, match="'b' has a Depends"):
        add.call(1, b=2)
    with pytest.raises(InvalidInput, match="b"):
        await t.runtime.enqueue(Call("add", {"a": 1, "b": 2}))


async def test_an_override_may_wrap_what_it_replaces(t):
    def real():
        return "real"

    task, _ = in_both_styles(t.runtime, lambda value=Depends(real): value, str)
    t.runtime.dependency_overrides[real] = lambda value=Depends(real): value.upper()
    handle = await task.enqueue()
    await t.drain()
    assert await handle.result() == "REAL"


def hen(value: "Annotated[int, Depends(egg)]"): ...
def egg(value=Depends(hen)): ...


@pytest.mark.parametrize(
    ("provider", "cause"),
    [(lambda request: 1, "'request' nothing fills"), (egg, r"egg\(\), which needs hen")],
)
async def test_a_provider_that_could_never_run_stops_the_worker_from_starting(
    sqlite, provider, cause
):
    runtime = sqlite.runtime()
    in_both_styles(runtime, provider, str)
    with pytest.raises(ConfigurationError, match=cause):
        await runtime.work(until_idle=True)


def test_mistakes_in_a_signature_are_named():
    with pytest.raises(InvalidInput, match="not the result of a call"):
        Depends({})
    with pytest.raises(ConfigurationError, match="must take a keyword"):
        Runtime().task(lambda value=Depends(dict), /: None, name="task")
    with pytest.raises(ConfigurationError, match="empty Depends"):
        Runtime().task(lambda value=Depends(): None, name="task")


async def test_a_provider_takes_the_jobs_argument_before_its_own_default(t):
    def options(
        dry: bool = fastapi.Query(False),
        size: Annotated[int, fastapi.Query(gt=0)] = 10,
        tags: list[str] = fastapi.Query(default_factory=list),  # noqa: B008
        who: str = fastapi.Header("nobody", alias="tenant"),
        region="eu",
        bound="default",
    ):
        return [dry, size, tags, who, region, bound]

    provided = fastapi.Depends(functools.partial(options, bound="partial"))

    @t.runtime.task
    async def plain(found=provided):
        return found

    @t.runtime.task
    async def given(tenant, dry=True, size=None, bound="job", found=provided, **more):
        return found

    jobs = [
        await plain.enqueue(),
        await given.enqueue("acme"),
        await given.enqueue("acme", False, "3", region="us"),
    ]
    unfit = await given.enqueue("acme", size=0)
    await t.drain()
    assert [await job.result() for job in jobs] == [
        [False, 10, [], "nobody", "eu", "partial"],
        [True, 10, [], "acme", "eu", "partial"],
        [False, 3, [], "acme", "us", "partial"],
    ]
    job = await unfit.job()
    assert (job.state, job.attempt) == ("discarded", 1)
    assert "greater than 0 - at `$.size`" in job.errors[0].message


async def test_providers_of_function_scope_are_cleaned_up_first(t):
    closed = []

    def closing(name):
        def provider():
            yield
            closed.append(name)

        return provider

    early = fastapi.Depends(closing("function"), scope="function")
    late = fastapi.Depends(closing("request"), scope="request")
    plain = Depends(closing("plain"))

    @t.runtime.task
    async def work(a=early, b=late, c=plain): ...

    await work.enqueue()
    await t.drain()
    assert closed == ["function", "plain", "request"]


def connection():
    yield


def outlasting(inner=fastapi.Depends(connection, scope="function")):
    yield


def needs_a_header(token: str = fastapi.Header()): ...


def needs_scopes(scopes: fastapi.security.SecurityScopes): ...


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    ("mark", "cause"),
    [
        (fastapi.Depends(connection, scope="lifespan"), "scope='lifespan'.*deps="),
        (fastapi.Depends(connection, max_concurrency=2), "max_concurrency=2.*ConcurrencyLimit"),
        (fastapi.Depends(outlasting), "would outlast"),
        (fastapi.Depends(needs_a_header), "'token' nothing fills"),
        (fastapi.Security(needs_scopes, scopes=["admin"]), "'scopes' nothing fills"),
    ],
)
async def test_an_option_of_fastapi_that_cannot_be_honoured_is_refused(runtime, mark, cause):
    with pytest.raises(ConfigurationError, match=cause):
        runtime.task(name="work")(lambda value=mark: None)
        await runtime.work(until_idle=True)


@pytest.mark.parametrize("yields", [False, True])
async def test_an_async_handler_sees_the_variable_that_a_sync_provider_set(t, yields):
    tenant = contextvars.ContextVar("tenant", default=None)

    def around():
        token = tenant.set("acme")
        yield
        tenant.reset(token)

    @t.runtime.task
    async def work(_=Depends(around if yields else lambda: tenant.set("acme"))):
        return tenant.get()

    @t.runtime.task
    async def other():
        return tenant.get()

    jobs = [await work.enqueue(), await other.enqueue()]
    await t.drain(concurrency=1)
    assert [await job.result() for job in jobs] == ["acme", None]
