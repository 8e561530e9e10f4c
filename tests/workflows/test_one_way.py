"""What a handler was given is history: every replay is given the same, in the same order."""

import asyncio
import contextlib
import time

import anyio
import httpx
import pytest
import requests

from queue_runtime import Constant, Context, SignalTimeout, Snooze, StepFailed
from queue_runtime.testing import harness
from tests.support.waiting import eventually, reaches, soon


class Declined(Exception):
    pass


def once(done, name, then):
    """A step's function that misbehaves on its first call alone."""

    async def fn():
        done.append(name)
        if done.count(name) == 1:
            await then()

    return fn


async def decline():
    raise Declined


async def hang():
    await asyncio.Event().wait()


async def run_for(t, seconds=3):
    for _ in range(seconds):
        await soon(t.drain(raise_errors=False))
        await t.advance(1)


@pytest.mark.parametrize("how", ["raise", "wrap", "group", "after a sleep", "timeout", "snooze"])
async def test_a_final_failure_that_escapes_discards_the_job_at_once(t, done, how):
    async def snooze():
        raise Snooze(0)

    async def run_out():
        limits[-1].reschedule(0)
        await hang()

    ship, limits = once(done, "ship", {"timeout": run_out, "snooze": snooze}.get(how, decline)), []

    @t.runtime.task(context=True, backoff=Constant(0))
    async def order(ctx: Context):
        try:
            async with asyncio.timeout(600) as limit:
                limits.append(limit)
                await ctx.step("ship", ship)
        except Exception as error:
            await ctx.step("refund", done.append, "refund")
            if how == "after a sleep":
                await ctx.sleep("nap", 1)
            if how == "wrap":
                raise RuntimeError from error
            if how == "group":
                raise ExceptionGroup("all", [error]) from None
            raise

    handle = await order.enqueue()
    await run_for(t, 2)
    job = await handle.job()
    assert (job.state, len(job.errors), done) == ("discarded", 1, ["ship", "refund"])
    assert "from_step='ship'" in job.errors[0].message
    await t.runtime.jobs.retry(job.id, from_step="ship")
    await t.drain()
    assert ((await handle.job()).state, done[2:]) == ("completed", ["ship"])


@pytest.mark.parametrize("error", [Snooze(0), ConnectionError()], ids=["snooze", "error"])
async def test_a_failure_stays_once_the_handler_has_gone_on(t, done, error):
    card, errors = once(done, "card", decline), [error]

    @t.runtime.task(context=True, backoff=Constant(0))
    async def order(ctx: Context):
        try:
            await ctx.step("card", card)
        except Declined:
            await ctx.step("invoice", done.append, "invoice")
            if errors:
                raise errors.pop()  # noqa: B904

    handle = await order.enqueue()
    await t.drain(raise_errors=False)
    assert ((await handle.job()).state, done) == ("completed", ["card", "invoice"])


@pytest.mark.parametrize("how", ["own error", "snooze", "gather", "group", "timeout"])
async def test_a_failure_that_nothing_rests_on_runs_again(t, done, how):
    card = once(done, "card", hang if how == "timeout" else decline)

    @t.runtime.task(context=True, backoff=Constant(0))
    async def order(ctx: Context):
        async def busy():
            for n in range(5):
                await ctx.step(f"other {n}", asyncio.sleep, 0)

        if how == "gather":
            await asyncio.gather(ctx.step("card", card), busy())
        elif how == "group":
            async with asyncio.TaskGroup() as group:
                group.create_task(ctx.step("card", card))
                group.create_task(busy())
        elif how == "timeout":
            async with asyncio.timeout(0.05 if not done else None):
                await ctx.step("card", card)
        else:
            try:
                await ctx.step("card", card)
            except Declined:
                raise Snooze(0) if how == "snooze" else RuntimeError from None

    handle = await order.enqueue()
    await t.drain(raise_errors=False)
    assert ((await handle.job()).state, done) == ("completed", ["card", "card"])


async def test_a_timeout_of_a_wait_that_escapes_discards_the_job_at_once(t):
    @t.runtime.task(context=True, backoff=Constant(0))
    async def order(ctx: Context):
        await ctx.wait("approval", timeout=0)

    handle = await order.enqueue()
    with pytest.raises(SignalTimeout):
        await t.drain()
    job = await handle.job()
    assert (job.state, len(job.errors)) == ("discarded", 1)


def http_error(library):
    url, headers = "https://ada:hunter2@pay.test/charge?key=hunter2", {"Set-Cookie": "hunter2"}
    if library == "httpx":
        request = httpx.Request("POST", url, headers={"Authorization": "hunter2"})
        response = httpx.Response(402, request=request, headers=headers)
    else:
        response = requests.Response()
        response.status_code, response.url = 402, url
        response.headers.update(headers)
    with pytest.raises((httpx.HTTPStatusError, requests.HTTPError)) as raised:
        response.raise_for_status()
    raised.value.headers = raised.value.extra = headers
    return raised.value


@pytest.mark.parametrize("library", ["httpx", "requests"])
@pytest.mark.parametrize("options", [{}, {"max_attempts": 1}], ids=["plain", "retries"])
async def test_an_http_status_reads_the_same_in_a_replay(db, t, done, library, options):
    async def charge():
        raise http_error(library)

    @t.runtime.task(context=True)
    async def order(ctx: Context):
        try:
            await ctx.using(**options).step("charge", charge)
        except (httpx.HTTPStatusError, requests.HTTPError, StepFailed) as error:
            response = (error.__cause__ if options else error).response
            done.append((response.status_code, bool(response)))
        await ctx.sleep("nap", 1)

    handle = await order.enqueue()
    await run_for(t, 2)
    assert ((await handle.job()).state, done) == ("completed", [(402, library == "httpx")] * 2)
    assert "hunter2" not in str(db.sql("SELECT error FROM queue_runtime_steps"))


async def by_timeout(call, seconds):
    async with asyncio.timeout(seconds):
        await call


async def by_anyio(call, seconds):
    with anyio.fail_after(seconds):
        await call


async def by_wait(call, seconds):
    task = asyncio.create_task(call)
    if not (await asyncio.wait([task], timeout=seconds))[0]:
        task.cancel()
        raise TimeoutError


async def around_gather(call, seconds):
    await by_timeout(asyncio.gather(call), seconds)


TIMEOUTS = [by_timeout, asyncio.wait_for, by_anyio, by_wait, around_gather]


@pytest.mark.parametrize("limit", TIMEOUTS)
async def test_a_timeout_that_fired_fires_again_without_the_wait(t, done, limit):
    ship = once(done, "ship", hang)

    @t.runtime.task(context=True)
    async def order(ctx: Context):
        try:
            await limit(ctx.step("ship", ship), 600 if done else 0.1)
        except TimeoutError:
            await ctx.step("refund", done.append, "refund")
        await ctx.sleep("nap", 1)

    handle = await order.enqueue()
    await run_for(t, 2)
    assert (await handle.job()).state == "completed"
    assert done in (["ship", "refund"], ["refund"])  # on a busy machine it fires before the step


async def left_by_wait(ctx, ship, seconds, pause):
    task = asyncio.create_task(ctx.step("ship", ship))
    done, _ = await asyncio.wait([task], timeout=seconds)
    return bool(done), task


async def left_by_shield(ctx, ship, seconds, pause):
    task = asyncio.create_task(ctx.step("ship", ship))
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.shield(task), seconds)
    return task.done(), task


async def left_by_a_race(ctx, ship, seconds, pause):
    task, timer = map(asyncio.create_task, (ctx.step("ship", ship), asyncio.sleep(seconds)))
    done, _ = await asyncio.wait([task, timer], return_when=asyncio.FIRST_COMPLETED)
    timer.cancel()
    return task in done, task


async def between_calls(ctx, ship, seconds, pause):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(600) as limit:
            await ctx.step("pack", int)
            limit.reschedule(asyncio.get_running_loop().time() + seconds)
            await asyncio.sleep(pause)
            return True, None
    return False, None


async def the_outer_of_two(ctx, ship, seconds, pause):
    with anyio.move_on_after(seconds):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(300):
                await ctx.step("ship", ship)
        return True, None
    return False, None


@pytest.mark.parametrize("place", ["handler", "branch"])
@pytest.mark.parametrize(
    "limit", [left_by_wait, left_by_shield, left_by_a_race, between_calls, the_outer_of_two]
)
async def test_a_timeout_is_history_though_the_next_step_fails(t, done, limit, place):
    may_ship = asyncio.Event()

    async def decide(ctx):
        is_replay = bool(done)
        seconds, pause = (600, 0.3) if is_replay else (0.1, 600)
        is_in_time, task = await limit(ctx, may_ship.wait, seconds, pause)
        done.append(is_in_time)

        async def refund():
            may_ship.set()
            await (task or asyncio.sleep(0))
            assert is_replay

        await ctx.step(f"after {is_in_time}", refund)

    @t.runtime.task(context=True, backoff=Constant(0))
    async def order(ctx: Context):
        await (decide(ctx) if place == "handler" else asyncio.gather(decide(ctx)))
        await ctx.sleep("nap", 1)

    handle = await order.enqueue()
    await run_for(t, 2)
    assert ((await handle.job()).state, done) == ("completed", [False] * 3)
    assert all(step.kind != "timeout" for step in await t.runtime.jobs.steps(handle.id))


async def test_a_retry_from_a_step_forgets_the_timeout_around_it(t, done):
    @t.runtime.task(context=True)
    async def order(ctx: Context) -> bool:
        ship, seconds = (int, 600) if done else (hang, 0.1)
        done.append("run")
        return (await the_outer_of_two(ctx, ship, seconds, 0))[0]

    handle = await order.enqueue()
    await soon(t.drain())
    assert await handle.result(0) is False
    await t.runtime.jobs.retry(handle.id, from_step="ship")
    await soon(t.drain())
    assert await handle.result(0) is True


@pytest.mark.parametrize("passes", [10, 13, 16])
async def test_a_sleep_that_begins_while_other_waits_are_read_gets_its_deadline(t, passes):
    @t.runtime.task(context=True)
    async def order(ctx: Context):
        async def run_out(limit):
            for _ in range(passes):
                await asyncio.sleep(0)
            limit.reschedule(0)

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as limit:
                timer = asyncio.create_task(run_out(limit))
                await ctx.wait("approval")
        await timer
        await ctx.sleep("nap", 1)

    handle = await order.enqueue()
    await soon(t.drain())
    assert (await t.runtime.jobs.steps(handle.id))[-1].due_at is not None


@pytest.mark.parametrize("limit", TIMEOUTS)
async def test_a_timeout_does_not_fire_while_its_call_waits_for_its_place(t, done, limit):
    @t.runtime.task(context=True)
    async def order(ctx: Context):
        is_replay, first_is_done = bool(done), asyncio.Event()

        async def first():
            await asyncio.sleep(0.15 if is_replay else 0)
            await ctx.step("first", int)
            first_is_done.set()

        second = limit(ctx.step("second", first_is_done.wait), 0.05 if is_replay else 600)
        await asyncio.gather(first(), second)
        done.append("in time")
        await ctx.sleep("nap", 1)

    handle = await order.enqueue()
    await run_for(t, 2)
    assert ((await handle.job()).state, done) == ("completed", ["in time"] * 2)


@pytest.mark.parametrize("limit", TIMEOUTS)
@pytest.mark.parametrize("passes", [0, 1, 4])
async def test_a_busy_worker_does_not_time_out_a_stored_call(sqlite, done, limit, passes):
    async def block_the_loop():
        for _ in range(passes):
            await asyncio.sleep(0)
        time.sleep(0.03)

    async with harness(sqlite.runtime(), sqlite.url) as t:

        @t.runtime.task(context=True)
        async def order(ctx: Context):
            async def branch():
                await ctx.step("before", int)
                blocking = asyncio.create_task(block_the_loop())
                await limit(ctx.step("it", int), 0.02 if done else 600)
                await blocking

            await asyncio.gather(branch())
            done.append("in time")
            await ctx.sleep("nap", 1)

        handle = await order.enqueue()
        await run_for(t, 2)
        job = await handle.job()
    assert (job.state, job.errors, done) == ("completed", [], ["in time"] * 2)


async def by_as_completed(call, seconds):
    for first in asyncio.as_completed([call], timeout=seconds):
        await first


@pytest.mark.parametrize("limit", [*TIMEOUTS, by_as_completed])
async def test_nor_does_one_that_stalls_for_seconds_in_every_pass(sqlite, done, limit, monkeypatch):
    loop, stalled = asyncio.get_running_loop(), [0]
    monkeypatch.setattr(loop, "time", lambda: time.monotonic() + stalled[0])

    def stall(passes):
        stalled[0] += 1.1
        if passes:
            loop.call_soon(stall, passes - 1)

    async with harness(sqlite.runtime(), sqlite.url) as t:

        @t.runtime.task(context=True)
        async def order(ctx: Context):
            if done:
                loop.call_soon(stall, 14)
            await asyncio.gather(limit(ctx.step("it", int), 2 if done else 600))
            done.append("in time")
            await ctx.sleep("nap", 1)

        handle = await order.enqueue()
        await t.drain()
        await t.advance(1)
        await t.drain()
        job = await handle.job()
    assert (job.state, job.errors, done) == ("completed", [], ["in time"] * 2)


async def test_a_branch_with_io_between_its_steps_beats_a_sleep_in_every_replay(t, done):
    @t.runtime.task(context=True)
    async def order(ctx: Context):
        async def work():
            await ctx.step("one", int)
            await asyncio.sleep(0.02)
            await ctx.step("two", int)

        tasks = [asyncio.create_task(work()), asyncio.create_task(ctx.sleep("deadline", 1))]
        finished, (loser,) = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        done.append(tasks[0] in finished)
        await ctx.sleep("nap", 2)

    handle = await order.enqueue()
    await run_for(t)
    assert ((await handle.job()).state, done) == ("completed", [True, True])


@pytest.mark.parametrize("is_sync", [False, True])
@pytest.mark.parametrize("stop", ["shutdown", "cancel"])
async def test_only_a_cancel_lets_an_interrupted_handler_begin_a_step(runtime, done, stop, is_sync):
    async def flow(ctx: Context):
        try:
            await ctx.step("ship", once(done, "ship", hang))
        except asyncio.CancelledError:
            await ctx.step("undo", done.append, "undo")
            raise

    def blocking_flow(ctx: Context):
        try:
            done.append("ship")
            while done.count("ship") == 1:
                ctx.step_sync(f"part {len(parts)}", parts.append, None)
        except asyncio.CancelledError:
            ctx.step_sync("undo", done.append, "undo")
            raise

    parts = []
    task = runtime.task(context=True, name="flow")(blocking_flow if is_sync else flow)
    async with runtime.worker(grace=0):
        handle = await task.enqueue()
        await eventually(lambda: done)
        if stop == "cancel":
            await handle.cancel()
            await reaches(handle, "cancelled")
    await runtime.work(until_idle=True)
    assert done == ["ship", "undo" if stop == "cancel" else "ship"]


@pytest.mark.parametrize("limit", TIMEOUTS)
async def test_a_short_timeout_around_a_wait_fires(t, limit):
    @t.runtime.task(context=True)
    async def order(ctx: Context) -> str:
        with contextlib.suppress(TimeoutError):
            return await limit(ctx.wait("approval"), 0.05)
        await ctx.sleep("nap", 1)
        return "late"

    handle = await order.enqueue()
    await soon(t.drain())
    await handle.signal("approval", "yes")
    await run_for(t, 2)
    assert await handle.result(0) == "late"


@pytest.mark.parametrize("limit", TIMEOUTS)
async def test_a_timeout_that_could_never_fire_is_refused(t, limit):
    @t.runtime.task(context=True)
    async def order(ctx: Context):
        with contextlib.suppress(Exception):
            await limit(ctx.wait("approval"), 86_400)

    handle = await order.enqueue()
    await soon(t.drain())
    job = await handle.job()
    assert (job.state, "ctx.wait(..., timeout=)" in job.errors[0].message) == ("discarded", True)


@pytest.mark.parametrize("how", ["gather", "task", "group", "anyio"])
async def test_code_beside_a_wait_ends_before_the_job_suspends(t, done, how):
    async def beside():
        await asyncio.sleep(0.05)
        done.append("ended")

    @t.runtime.task(context=True)
    async def order(ctx: Context):
        if how == "gather":
            await asyncio.gather(beside(), ctx.wait("go"))
        elif how == "task":
            task = asyncio.create_task(beside())
            await ctx.wait("go")
            await task
        elif how == "group":
            async with asyncio.TaskGroup() as group:
                group.create_task(beside())
                await ctx.wait("go")
        else:
            async with anyio.create_task_group() as group:
                group.start_soon(beside)
                group.start_soon(ctx.wait, "go")

    handle = await order.enqueue()
    await soon(t.drain())
    assert ((await t.runtime.jobs.explain(handle.id)).reason, done) == ("signal", ["ended"])


async def test_an_unclear_handler_suspends_at_its_timeout_and_names_the_line(t, caplog):
    @t.runtime.task(context=True, timeout=2, max_attempts=1)
    async def order(ctx: Context):
        approved = asyncio.Event()

        async def approve():
            await ctx.wait("go")
            approved.set()

        await asyncio.gather(approve(), approved.wait())

    handle = await order.enqueue()
    await soon(t.drain())
    assert f"suspends. It was at {__file__}:" in caplog.text
    await handle.signal("go")
    await soon(t.drain())
    assert (await handle.job()).state == "completed"


def test_it_does_so_on_a_clock_that_counts_whole_milliseconds(sqlite):
    async def states():
        runtime = sqlite.runtime()

        @runtime.task(context=True, timeout=2, max_attempts=1)
        async def order(ctx: Context):
            await asyncio.gather(ctx.wait("go"), asyncio.Event().wait())

        async with runtime.worker() as worker:
            for _ in range(15):  # each begins in another millisecond
                await reaches(await order.enqueue(), "running")
            await soon(worker.wait(until_idle=True))
            return {job.state for job in await runtime.jobs.list()}

    with asyncio.Runner(loop_factory=pytest.importorskip("uvloop").new_event_loop) as runner:
        assert runner.run(states()) == {"pending"}


async def test_children_under_a_semaphore_need_no_slot_for_their_parent(t):
    @t.runtime.task
    async def double(n: int) -> int:
        return 2 * n

    @t.runtime.task(context=True)
    async def order(ctx: Context) -> list:
        two_at_once = asyncio.Semaphore(2)

        async def part(n):
            async with two_at_once:
                return await ctx.run(f"part {n}", double.call(n))

        return await asyncio.gather(*map(part, range(5)))

    handle = await order.enqueue()
    await soon(t.drain(concurrency=1))
    assert await handle.result(0) == [0, 2, 4, 6, 8]


async def test_a_child_starts_while_a_step_beside_it_runs(t):
    has_run = asyncio.Event()

    @t.runtime.task
    async def child() -> int:
        has_run.set()
        return 1

    @t.runtime.task(context=True)
    async def order(ctx: Context) -> list:
        return await asyncio.gather(ctx.run("child", child.call()), ctx.step("step", has_run.wait))

    handle = await order.enqueue()
    await soon(t.drain())
    assert await handle.result(0) == [1, True]


@pytest.mark.parametrize("seconds", [0, 1])
async def test_attempts_and_backoff_count_afresh_after_each_sleep(t, done, seconds):
    attempts = []

    def backoff(job, error):
        attempts.append(job.attempt)
        return 0

    @t.runtime.task(context=True, max_attempts=2, backoff=backoff)
    async def subscription(ctx: Context):
        for month in range(4):
            await ctx.step(f"bill {month}", once(done, month, decline))
            await ctx.sleep(f"month {month}", seconds)

    handle = await subscription.enqueue()
    await run_for(t, 1 + 4 * seconds)
    assert ((await handle.job()).state, attempts) == ("completed", [1] * 4)


async def test_results_are_stored_in_the_order_given_before_a_step_rests_on_it(db, t):
    """A step with an undo takes longer from its end to its handler, so another overtakes it."""
    given, stored = [], []
    take_back = t.runtime.task(lambda _: None, name="take back")

    async def rest_on_it():
        sql = "SELECT name FROM queue_runtime_steps WHERE name IN ('a', 'b') ORDER BY sequence"
        stored.extend(name for (name,) in db.sql(sql))

    @t.runtime.task(context=True)
    async def flow(ctx: Context) -> None:
        a_runs, both_end = asyncio.Event(), asyncio.Event()

        async def a():
            a_runs.set()
            await both_end.wait()

        async def b():
            await a_runs.wait()
            both_end.set()
            await asyncio.sleep(0)

        async def branch(name, call):
            await call
            given.append(name)
            if len(given) == 1:
                await ctx.step(f"{name} was first", rest_on_it)

        slower = ctx.using(undo=take_back.call).step("a", a)
        await asyncio.gather(branch("a", slower), branch("b", ctx.step("b", b)))

    await flow.enqueue()
    await t.drain()
    assert stored[0] == given[0]
