"""Whatever a handler, its decorators, its hooks or logging do, its job gets an outcome."""

import asyncio
import functools
import logging
import sys
import threading
from contextvars import ContextVar

import pytest

from queue_runtime import Call, Cancel, Context, Discard, Middleware, Retry, Snooze
from queue_runtime.logs import JobFilter
from tests.support.command_line import command_line
from tests.support.oddities import ODD_ERRORS, plainly_wrapped
from tests.support.waiting import eventually, reaches

APP = """
from queue_runtime import Runtime
runtime = Runtime()

@runtime.task
async def add(a: int) -> int:
    return a + 1
"""


async def test_arguments_that_do_not_decode_hold_no_slot_on_the_command_line(db, runtime, tmp_path):
    (tmp_path / "adding.py").write_text(APP)
    bad, good = [await runtime.enqueue(Call("add", {"a": a})) for a in ("two", 2)]
    flags = ("-q", "default=1", "--until-idle")
    done = command_line(db.url, "worker", "adding:runtime", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert ((await bad.job()).state, (await good.job()).result) == ("discarded", 3)
    assert f"[job={bad.id} kind=add attempt=1]" in done.stderr


@pytest.mark.parametrize("error", [KeyError("filter"), SystemExit()], ids=repr)
async def test_logging_that_raises_changes_no_outcome(t, caplog, error):
    def broken(record):
        raise error

    @t.runtime.task(max_attempts=1)
    async def fail():
        raise ValueError("the real cause")

    handle = await fail.enqueue()
    caplog.set_level(logging.DEBUG, "queue_runtime")
    filters = caplog.handler.filters
    filters += [JobFilter(), broken]
    try:
        await t.drain(raise_errors=False)
    finally:
        filters.clear()
    assert [e.message for e in (await handle.job()).errors] == ["ValueError: the real cause"]


async def test_a_hook_that_never_returns_only_delays_the_outcome(db):
    cancelled = []

    class Hanging(Middleware):
        async def on_error(self, job, error):
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.append(job.id)

    runtime = db.runtime(middleware=[Hanging()])

    @runtime.task(max_attempts=1)
    async def divide(by: int) -> float:
        return 1 / by

    async with runtime.worker(concurrency=1, grace=0):
        bad, good = await runtime.enqueue_many([divide.call(0), divide.call(2)])
        assert await good.result() == 0.5
        await reaches(bad, "discarded")
        assert not cancelled
    await eventually(lambda: cancelled == [bad.id])


async def test_an_error_that_cannot_be_read_is_recorded_by_its_type(t):
    @t.runtime.task(max_attempts=1)
    async def fail(name: str):
        raise ODD_ERRORS[name]()

    handles = {name: await fail.enqueue(name) for name in ODD_ERRORS}
    await t.drain(raise_errors=False)
    for name, handle in handles.items():
        (error,) = (await handle.job()).errors
        assert error.message.startswith(name), error
        assert "raise ODD_ERRORS[name]()" in error.traceback


async def test_an_async_handler_under_a_plain_wrapper_times_out_and_is_cancelled(runtime):
    started = asyncio.Event()

    @plainly_wrapped
    async def hang():
        started.set()
        await asyncio.Event().wait()

    timed = runtime.task(hang, name="timed", timeout=0.05, max_attempts=1)
    endless = runtime.task(hang, name="endless")
    async with runtime.worker():
        job = await reaches(await timed.enqueue(), "discarded")
        assert "timed out" in job.errors[0].message
        started.clear()
        handle = await endless.enqueue()
        await started.wait()
        await handle.cancel()
        await reaches(handle, "cancelled")


async def test_middleware_that_hangs_around_a_thread_times_out(db):
    class Hanging(Middleware):
        async def around(self, ctx, call_next):
            await asyncio.Event().wait()

    runtime = db.runtime(middleware=[Hanging()])
    one = runtime.task(lambda: 1, name="one", timeout=0.05, max_attempts=1)
    async with runtime.worker():
        await reaches(await one.enqueue(), "discarded")


@pytest.mark.parametrize("fatal", [KeyboardInterrupt, SystemExit, GeneratorExit])
async def test_an_exit_in_a_step_or_a_thread_fails_the_job_and_spares_the_host(db, fatal):
    class InATask(Middleware):
        async def around(self, ctx, call_next):
            return await asyncio.create_task(call_next())

    runtime = db.runtime(middleware=[InATask()])

    def leave():
        raise fatal("bye")

    async def exit_():
        sys.exit("bye")

    @runtime.task(context=True, max_attempts=1)
    async def flow(ctx: Context, how: str):
        if how == "alone":
            await ctx.step("a", leave)
        await asyncio.gather(ctx.step("b", leave if how == "gathered" else exit_))

    calls = [flow.call("alone"), flow.call("gathered"), runtime.task(leave, max_attempts=1).call()]
    *handles, last = await runtime.enqueue_many([*calls, flow.call("async")])
    await runtime.work(until_idle=True)
    for handle in handles:
        assert (await handle.job()).errors[0].message == f"{fatal.__name__}: bye"
    assert (await last.job()).errors[0].message == "SystemExit: bye"


async def in_task_group(*errors):
    """All of them are raised before the group can cancel any."""

    async def fail(error):
        raise error

    async with asyncio.TaskGroup() as group:
        for error in errors:
            group.create_task(fail(error))


async def test_errors_in_task_groups_keep_their_meaning(t):
    cases = [
        ([Discard("no use")], "discarded", ["no use"]),
        ([KeyError("k"), Discard("no use")], "discarded", ["no use"]),
        ([Cancel("unwanted")], "cancelled", ["unwanted"]),
        ([Snooze(60)], "scheduled", []),
        ([Retry(60)], "retryable", ["Retry: the handler asked to be retried"]),
        ([Snooze(60), KeyError("k")], "retryable", ["KeyError: 'k'"]),
        ([ExceptionGroup("inner", [OSError("down")])], "retryable", ["OSError: down"]),
    ]

    @t.runtime.task
    async def fan(case: int):
        await in_task_group(*cases[case][0])

    handles = await t.runtime.enqueue_many(map(fan.call, range(len(cases))))
    await t.drain(raise_errors=False)
    jobs = [await handle.job() for handle in handles]
    assert [(job.state, [e.message for e in job.errors]) for job in jobs] == [c[1:] for c in cases]
    assert "KeyError" in jobs[1].errors[0].traceback


@pytest.mark.parametrize("where", ["cause", "context", "note", "group"])
async def test_a_large_value_anywhere_in_an_error_stays_out_of_the_log(t, caplog, where):
    @t.runtime.task(max_attempts=1)
    async def fail(text: str):
        error = RuntimeError("short")
        if where == "note":
            error.add_note(text)
        elif where == "group":
            error = ExceptionGroup("both", [error, ValueError(text)])
        else:
            setattr(error, f"__{where}__", ValueError(text))
        raise error

    await fail.enqueue("x" * 1_000_000)
    await t.drain(raise_errors=False)
    assert "RuntimeError: short" in caplog.text
    assert len(caplog.text) < 2000


class Transaction(Middleware):
    def __init__(self, commit=lambda: None):
        self.ends, self.commit = [], commit

    async def around(self, ctx, call_next):
        try:
            result = await call_next()
        except BaseException:
            self.ends.append("rollback")
            raise
        self.commit()
        self.ends.append("commit")
        return result


async def test_to_middleware_a_suspension_ends_normally(db):
    runtime = db.runtime(middleware=[transaction := Transaction()])
    child = runtime.task(lambda: 1, name="child")

    @runtime.task(context=True)
    async def parent(ctx: Context) -> int:
        (done,) = await ctx.gather("one", [child.call()])
        return done.value

    handle = await parent.enqueue()
    await runtime.work(until_idle=True)
    assert await handle.result() == 1
    assert transaction.ends == ["commit"] * 3


async def test_a_commit_that_fails_after_a_suspension_fails_the_attempt(db):
    runtime = db.runtime(middleware=[Transaction(functools.partial(int, "no commit"))])
    child = runtime.task(lambda: 1, name="child")

    @runtime.task(context=True, max_attempts=1)
    async def parent(ctx: Context):
        await ctx.gather("one", [child.call()])

    await parent.enqueue()
    await runtime.work(until_idle=True)
    (job,) = await runtime.jobs.list()
    assert job.state == "discarded" and "no commit" in job.errors[0].message


async def test_jobs_do_not_inherit_the_context_of_whoever_scaled_the_worker(runtime):
    user = ContextVar("user", default="nobody")
    whose = runtime.task(lambda: user.get(), name="whose", queue="later")
    async with runtime.worker("default") as worker:
        user.set("an administrator")
        worker.scale("later", 1)
        assert await (await whose.enqueue()).result() == "nobody"


async def test_threads_are_reused_and_none_waits_for_another(runtime):
    together = threading.Barrier(20)

    @runtime.task
    def meet() -> int:
        together.wait(30)
        return threading.get_ident()

    @runtime.task
    def mark() -> int:
        thread = threading.current_thread()
        thread.uses = getattr(thread, "uses", 0) + 1
        return thread.uses

    async with runtime.worker():
        met = await runtime.enqueue_many([meet.call()] * 20)
        assert len({await handle.result() for handle in met}) == 20
        assert max([await (await mark.enqueue()).result() for _ in range(5)]) > 1
