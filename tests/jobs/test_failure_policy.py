"""Which errors are retried, when a job expires or times out, and what follows a discard."""

import asyncio
from datetime import datetime, timedelta

import pytest

from queue_runtime import (
    Call,
    ConcurrencyLimit,
    ConfigurationError,
    Constant,
    Context,
    Discard,
    InvalidInput,
    Job,
    JobCancelled,
    JobFailed,
    Retry,
    Tasks,
    Unique,
)
from tests.support.waiting import eventually, reaches, soon

ERRORS = {
    "listed": ConnectionError(),
    "subclass": BrokenPipeError(),
    "both": ConnectionRefusedError(),
    "other": KeyError("other"),
    "asked": Retry(),
    "listed group": ExceptionGroup("", [ConnectionError(), BrokenPipeError()]),
    "mixed group": ExceptionGroup("", [ConnectionError(), KeyError("other")]),
}


@pytest.mark.parametrize(
    ("options", "discarded"),
    [
        ({"retry_on": (ConnectionError,)}, {"other", "mixed group"}),
        ({"discard_on": [LookupError]}, {"other", "mixed group"}),
        (
            {"retry_on": OSError, "discard_on": ConnectionRefusedError},
            {"both", "other", "mixed group"},
        ),
        ({"retry_on": ()}, set(ERRORS) - {"asked"}),
    ],
)
async def test_an_error_that_is_ruled_out_discards_at_once(t, options, discarded):
    @t.runtime.task(**options)
    async def fail(name: str):
        raise ERRORS[name]

    await t.runtime.enqueue_many(map(fail.call, ERRORS))
    await t.drain(raise_errors=False)
    jobs = {job.args["name"]: job for job in await t.runtime.jobs.list()}
    assert {name for name, job in jobs.items() if job.state != "retryable"} == discarded
    assert (jobs["other"].state, jobs["other"].attempt) == ("discarded", 1)
    assert jobs["other"].errors[0].message == "KeyError: 'other'"


def test_wrong_options_are_refused_by_name():
    for wrong in ("ValueError", ValueError(), [ValueError, int]):
        with pytest.raises(InvalidInput, match="retry_on must be an exception class"):
            Tasks().task(print, retry_on=wrong)
    for name, wrong in [
        ("expires", 0),
        ("expires", datetime.fromisoformat("2030-01-01")),
        ("timeout", "soon"),
    ]:
        with pytest.raises(InvalidInput, match=name):
            Call("a", **{name: wrong})


@pytest.fixture
def ran():
    return []


@pytest.fixture
def note(t, ran):
    @t.runtime.task(expires=600, backoff=Constant(3600))
    async def note(name: str):
        ran.append(name)
        if ran == ["flaky"]:
            raise Retry

    return note


async def test_a_job_that_has_not_started_in_time_is_cancelled_whatever_it_waits_for(t, note, ran):
    far = note.using(delay=9999, expires=None).call("far")
    late = [
        note.call("available"),
        note.using(paused=True).call("paused"),
        note.using(after=far).call("dependant"),
        note.using(queue="unserved").call("unserved"),
        note.using(delay=9999, expires=t.now + timedelta(seconds=5)).call("by a time"),
    ]
    spared = [far, note.using(delay=1).call("due later"), note.using(expires=601).call("longer")]
    handles = await t.runtime.enqueue_many([*late, *spared])
    assert "It expires at" in str(await t.runtime.jobs.explain(handles[1].id))
    await t.advance(600)
    await t.drain(["default"])
    assert sorted(ran) == ["due later", "longer"]
    for handle in handles[: len(late)]:
        with pytest.raises(JobCancelled, match="expired: it had not started by") as error:
            await handle.result()
        assert (error.value.job.attempt, error.value.job.attempted_at) == (0, None)

    await t.runtime.jobs.retry(handles[0].id)
    await t.drain()
    assert ran[-1] == "available"


async def test_a_job_that_has_started_no_longer_expires(t, note, ran):
    handle = await note.enqueue("flaky")
    assert (await handle.job()).start_by == t.now + timedelta(seconds=600)
    await t.drain()
    await t.advance(3600)
    await t.drain()
    assert (await handle.job()).state == "completed"


async def test_a_new_due_time_moves_the_deadline_and_each_tick_has_its_own(t, note, ran):
    moved = await note.enqueue("moved")
    await t.runtime.jobs.update(moved.id, run_at=t.now + timedelta(seconds=1000))
    await t.runtime.schedules.put(
        "ticks", note.using(expires=500).call("tick"), every=500, missed="all"
    )
    await t.advance(1500)
    await t.drain()
    assert sorted(ran) == ["moved", "tick"]
    assert await t.runtime.jobs.count(states=["cancelled"]) == 2


async def test_with_no_leader_a_worker_still_never_starts_an_expired_job(t):
    batches = []

    @t.runtime.batch(limits=[ConcurrencyLimit("one", 1)])
    async def send(items: list[str]):
        batches.append(items)

    stale, fresh = await t.runtime.enqueue_many([send.using(expires=1).call("a"), send.call("b")])
    await t.advance(1)
    async with t.runtime.worker(leader=False):
        await soon(fresh.result())
        assert (await reaches(stale, "cancelled")).attempt == 0
    assert batches == [["b"]]


async def test_a_calls_timeout_replaces_the_tasks_and_outlasts_a_clone(runtime):
    @runtime.task(timeout=0.01, max_attempts=1)
    async def slow(seconds: float):
        await asyncio.sleep(seconds)

    async with runtime.worker():
        await soon((await slow.using(timeout=None).enqueue(0.05)).result())
        await soon((await slow.using(timeout=timedelta(minutes=1)).enqueue(0.05)).result())
        first = await slow.using(timeout=0.02).enqueue(60)
        await reaches(first, "discarded")
        with pytest.raises(JobFailed, match=r"timed out after 0\.02 s"):
            await soon(slow.handle((await runtime.jobs.clone(first.id)).id).result())


@pytest.fixture
def told():
    return []


def hooked(runtime, told, **options):
    @runtime.task(**{"max_attempts": 2, "backoff": Constant(10), "aliases": ["old"], **options})
    async def parse(n: int):
        if n:
            raise Discard("hopeless") if n == 2 else ValueError("broken")

    @parse.on_discard
    async def mark_failed(job):
        told.append(job)

    return parse


async def test_a_hook_is_given_each_discarded_job_and_no_other(t, told):
    parse = hooked(t.runtime, told)
    calls = [parse.call(0), parse.using(queue="other", tags=["x"]).call(1), parse.call(2)]
    _, last_failure, hopeless = await t.runtime.enqueue_many(calls)
    await (await parse.enqueue(1)).cancel()
    await t.drain(raise_errors=False)
    assert told == [await hopeless.job()]
    await t.advance(10)
    await t.drain(["other"], raise_errors=False)
    assert told[1:] == [await last_failure.job()]


async def test_a_hook_follows_bad_arguments_from_a_producer_that_lacks_the_task(db, t, told):
    hooked(t.runtime, told)
    async with db.runtime() as stranger:
        await stranger.enqueue(Call("old", {"n": "one"}, run_at=t.now))
    await t.drain(raise_errors=False)
    assert [job.args for job in told] == [{"n": "one"}]
    assert "do not decode" in told[0].errors[-1].message


async def test_a_hook_follows_a_unique_conflict(t, told):
    parse = hooked(t.runtime, told, unique=Unique(key="k", states=[]))
    first = await parse.enqueue(1)
    await t.drain(raise_errors=False)
    await parse.using(delay=99).enqueue(0)
    await t.advance(10)
    await t.drain()
    assert [job.id for job in told] == [first.id]


async def test_a_leader_that_lacks_the_task_stores_the_hook_with_a_crashed_jobs_discard(
    db, runtime, told
):
    parse = hooked(runtime, told, max_attempts=1)
    await runtime.work(until_idle=True)
    handle = await parse.enqueue(0)
    db.sql(
        "UPDATE queue_runtime_jobs SET state = 'running', worker = 'dead', attempt = 1, token = 1,"
        " attempted_at = 1, lease = 1"
    )
    async with db.runtime() as stranger, stranger.worker(poll_interval=0.02):
        await reaches(handle, "discarded")
        assert await runtime.jobs.count(kinds=["parse.on_discard"]) == 1
    await runtime.work(until_idle=True)
    assert [job.id for job in told] == [handle.id]


async def test_a_hook_takes_task_options_and_never_triggers_itself(t, told):
    tasks = Tasks()

    @tasks.task
    def parse():
        raise Discard

    @parse.on_discard(name="alert", queue="alerts", max_attempts=2, priority=-1, context=True)
    async def alert(ctx: Context, failed: Job):
        told.append((ctx.job.queue, ctx.job.priority, ctx.job.max_attempts, failed.kind))
        raise Discard

    t.runtime.include(tasks)
    await parse.enqueue()
    await t.drain()
    assert told == [("alerts", -1, 2, "parse")]
    assert [job.kind for job in await t.runtime.jobs.list()] == ["parse", "alert"]
    with pytest.raises(ConfigurationError, match="already has"):
        parse.on_discard(name="second")(lambda job: None)
    with pytest.raises(ConfigurationError, match="one parameter"):
        alert.on_discard(lambda: None)
    with pytest.raises(ConfigurationError, match="cannot be unique"):
        alert.on_discard(unique=Unique())(lambda job: None)
    with pytest.raises(ConfigurationError, match="cannot expire"):
        alert.on_discard(expires=60)(lambda job: None)
    with pytest.raises(ConfigurationError, match="cannot have fair_by"):
        alert.on_discard(fair_by="job.kind")(lambda job: None)


async def test_a_tenants_hooks_take_that_tenants_turns(t):
    order = []

    @t.runtime.task(fair_by="tenant")
    async def parse(tenant: str) -> None:
        raise Discard

    @parse.on_discard(queue="alerts")
    async def alert(job: Job) -> None:
        order.append(job.args["tenant"])

    await t.runtime.queues.pause("alerts")
    for tenants in (["large"] * 10, ["small"]):
        await t.runtime.enqueue_many(map(parse.call, tenants))
        await t.drain(raise_errors=False)
    await t.runtime.queues.resume("alerts")
    await t.runtime.work({"alerts": 1}, until_idle=True)
    assert len(order) == 11 and order.index("small") < 2


async def test_a_hook_that_has_left_the_code_is_forgotten_with_its_last_worker(db, runtime, told):
    def declared():
        return db.sql("SELECT kind FROM queue_runtime_discard_hooks WHERE kind = 'parse'")

    hooked(runtime, told)
    async with db.runtime() as newer:
        newer.task(lambda n: None, name="parse")
        async with newer.worker(poll_interval=0.01):
            async with runtime.worker(lease=0.5):
                assert declared()
            await eventually(lambda: not declared())
