"""One job per key: who holds it, for how long, and what a duplicate is told."""

import logging
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pytest

from queue_runtime import (
    Call,
    ConfigurationError,
    Constant,
    Context,
    Discard,
    InvalidInput,
    Runtime,
    Unique,
    UniqueConflict,
)
from tests.support.transactions import application
from tests.support.waiting import eventually, reaches

DAY = 86400
LETS_GO = Unique(key="k", states=[])
"""A job with this does not hold its key while it waits to retry."""


@pytest.fixture
def work(t):
    @t.runtime.task(backoff=Constant(10))
    async def work(does: str = "succeed") -> None:
        if does != "succeed":
            raise Discard("no good") if does == "discard" else RuntimeError("failed")

    return work


def told(handle):
    return handle.id, handle.outcome, handle.reason


async def test_how_a_call_is_written_does_not_change_its_key(t):
    @t.runtime.task(unique=Unique())
    async def pay(amount: Decimal, at: datetime, extra: dict, note: str = "none") -> None: ...

    noon = datetime(2026, 1, 1, 12, tzinfo=UTC)
    same_instant = noon.astimezone(timezone(timedelta(hours=-7)))
    amount, extra = Decimal("1.5"), {"a": [1, {"b": 2}], "z": 0}
    first = await pay.enqueue(amount, noon, extra)
    for same in (
        pay.call(extra=extra, at=noon, amount=amount),
        pay.call(amount, noon, extra, note="none"),
        pay.call(Decimal("1.500"), same_instant, {"z": 0, "a": [1, {"b": 2}]}),
        pay.using(queue="other", priority=1, delay=5, tags=["x"]).call(amount, noon, extra),
        Call("pay", {"amount": "1.50", "at": noon.isoformat(), "extra": extra}),
    ):
        assert told(await t.runtime.enqueue(same)) == (first.id, "duplicate", "unfinished")
    for different in (
        pay.call(amount, noon, {"a": [1, {"b": 3}], "z": 0}),
        pay.call(amount, noon, extra, note="other"),
        pay.using(unique=None).call(amount, noon, extra),
    ):
        assert (await t.runtime.enqueue(different)).outcome == "inserted"


async def test_a_key_comes_from_chosen_arguments_or_a_string_and_is_scoped_by_kind(t):
    by, key = Unique(by=["user.id"]), Unique(key="7")
    handles = await t.runtime.enqueue_many(
        [
            Call("a", {"user": {"id": 7, "name": "x"}, "n": 1}, unique=by),
            Call("a", {"user": {"id": 7, "name": "y"}, "n": 2}, unique=by),
            Call("a", {"user": {"id": 8}}, unique=by),
            Call("a", {"n": 1}, unique=key),
            Call("a", {"n": 2}, unique=key),
            Call("b", {"n": 1}, unique=key),
        ]
    )
    assert [h.outcome == "inserted" for h in handles] == [True, False, True, True, False, True]


async def test_every_unfinished_state_holds_the_key(t, work):
    @t.runtime.task(unique=Unique())
    async def again() -> str:
        return (await again.enqueue()).outcome

    running = await again.enqueue()
    retrying = await work.using(unique=Unique()).enqueue("fail")
    await t.drain(raise_errors=False)
    assert await running.result() == "duplicate"
    assert (await work.using(unique=Unique()).enqueue("fail")).id == retrying.id
    for options in ({}, {"delay": 5}, {"paused": True}, {"group": "g"}):
        call = Call("k", unique=Unique(key=str(options)), **options)
        assert (await t.runtime.enqueue(call)).id == (await t.runtime.enqueue(call)).id


async def test_by_default_no_finished_or_deleted_job_blocks(t, work):
    unique = work.using(unique=Unique(key="k"))
    for does in ("succeed", "discard"):
        assert (await unique.enqueue(does)).outcome == "inserted"
        await t.drain()
    for end in (t.runtime.jobs.cancel, t.runtime.jobs.delete):
        handle = await unique.enqueue()
        assert handle.outcome == "inserted"
        await end(handle.id)
    assert (await unique.enqueue()).outcome == "inserted"


async def test_a_period_slides_from_the_holders_creation(t, work):
    hourly = work.using(unique=Unique(period=3600))
    first = await hourly.enqueue()
    await t.advance(1000)
    await t.drain()
    await t.advance(2599)
    assert told(await hourly.enqueue()) == (first.id, "duplicate", "period")
    await t.advance(1)
    second = await hourly.enqueue()
    assert (second.outcome, (await first.job()).state) == ("inserted", "completed")
    await t.advance(DAY)
    assert told(await hourly.enqueue()) == (second.id, "duplicate", "unfinished")


async def test_a_failure_inside_a_period_does_not_block(t, work):
    hourly = work.using(unique=Unique(period=3600))
    await hourly.enqueue("discard")
    await t.drain()
    assert (await hourly.enqueue("discard")).outcome == "inserted"


async def test_a_listed_final_state_holds_the_key_for_as_long_as_the_job_is_stored(t, work):
    once = work.using(unique=Unique(states=["discarded"]))
    holder = await once.enqueue("discard")
    await t.drain()
    await t.advance(400 * DAY)
    assert told(await once.enqueue("discard")) == (holder.id, "duplicate", "state")
    await t.runtime.jobs.delete(holder.id)
    assert (await once.enqueue("discard")).outcome == "inserted"


@pytest.mark.parametrize("ending", ["discard", "cancel"])
async def test_a_cooldown_blocks_from_the_end_and_then_revives_the_row(t, work, ending):
    feed = work.using(unique=Unique(key="feed", cooldown=60))
    holder = await feed.enqueue("discard")
    await t.advance(1000)
    await (t.drain() if ending == "discard" else holder.cancel())
    await t.advance(59)
    assert told(await feed.enqueue()) == (holder.id, "duplicate", "cooldown")
    await t.advance(1)
    assert told(await feed.enqueue()) == (holder.id, "revived", None)
    await t.drain()
    assert await holder.result() is None
    assert (await feed.enqueue()).outcome == "inserted"  # success has no cooldown


async def test_a_revived_row_is_a_new_job_in_every_column_but_its_id_and_token(db, t):
    @t.runtime.task(context=True, max_attempts=1)
    async def messy(ctx: Context, n: int) -> None:
        await ctx.step("step", lambda: n)
        await ctx.progress(1, 2)
        await ctx.update_metadata(seen=True)
        raise RuntimeError("failed")

    unique = Unique(key="k", cooldown=1)
    old = messy.using(unique=unique, tags=["old"], priority=5, group="g", queue="old")
    holder = await old.enqueue(1)
    await t.drain(raise_errors=False)
    await t.advance(1)
    call = messy.using(unique=unique, delay=5).call(2)

    def columns():
        (row,) = db.sql("SELECT * FROM queue_runtime_jobs")
        return row

    assert (await t.runtime.enqueue(call)).outcome == "revived"
    assert await t.runtime.jobs.steps(holder.id) == []
    revived = columns()
    assert db.sql("SELECT token FROM queue_runtime_jobs") == [(1,)]
    await t.runtime.jobs.delete(holder.id)
    await t.runtime.enqueue(call)
    db.sql("UPDATE queue_runtime_jobs SET id = ?, token = 1", holder.id)
    assert revived == columns()


async def test_a_manual_retry_ignores_cooldowns(t, work):
    earlier = await work.using(unique=Unique(key="k")).enqueue("discard")
    await t.drain()
    cooling = await work.using(unique=Unique(key="k", cooldown=DAY)).enqueue("discard")
    await t.drain()
    for handle in (cooling, earlier):
        assert (await t.runtime.jobs.retry(handle.id)).state == "available"
        assert (await work.using(unique=Unique(key="k")).enqueue()).id == handle.id
        await t.drain()


async def test_pruning_spares_a_row_inside_its_period_or_cooldown(t):
    @t.runtime.task(keep=0)
    async def work(fail: bool) -> None:
        if fail:
            raise Discard("no good")

    await t.runtime.queues.update("default", retention=0)
    cooling = work.using(unique=Unique(cooldown=100))
    await work.using(unique=Unique(key="hourly", period=100)).enqueue(False)
    await cooling.enqueue(True)
    await (await cooling.enqueue(False)).cancel()
    await work.enqueue(True)
    await t.drain()

    async def pruned_down_to(count):
        async def check():
            return await t.runtime.jobs.count() <= count

        async with t.runtime.worker(poll_interval=0.01):
            await eventually(check)
        return await t.runtime.jobs.count() == count

    await t.advance(99)
    assert await pruned_down_to(3)
    await t.advance(1)
    assert await pruned_down_to(0)


async def test_a_duplicate_is_logged_once_and_a_batch_in_one_summary(t, caplog):
    call = Call("k", {"secret": "hidden"}, unique=Unique())
    with caplog.at_level(logging.INFO, "queue_runtime"):
        holder = await t.runtime.enqueue(call)
        await t.runtime.enqueue(call)
        await t.runtime.enqueue_many([call, Call("other"), call])
    held = f"duplicate of 'k': job {holder.id} holds its key (unfinished)"
    assert [(record.levelname, record.message) for record in caplog.records] == [
        ("INFO", f"skipped a {held}"),
        ("INFO", f"skipped 2 of 3 jobs, first a {held}"),
    ]


@pytest.mark.parametrize("together", [True, False])
async def test_a_batch_behaves_as_if_enqueued_one_by_one(t, work, together):
    def call(key, does="succeed", **rule):
        return work.using(unique=Unique(key=key, **rule)).call(does)

    done, cooled = await t.runtime.enqueue_many(
        [call("done", period=DAY), call("cooled", "discard", cooldown=1)]
    )
    await t.drain()
    await t.advance(1)
    calls = [call("new", "first"), call("done"), call("cooled"), call("new", "second")]
    calls += [call("cooled"), call("done"), *(call("bounce", n, replace=True) for n in "abc")]
    if together:
        handles = await t.runtime.enqueue_many(calls)
    else:
        handles = [await t.runtime.enqueue(call) for call in calls]
    new, bounce = handles[0], handles[6]
    assert list(map(told, handles)) == [
        (new.id, "inserted", None),
        (done.id, "duplicate", "period"),
        (cooled.id, "revived", None),
        (new.id, "duplicate", "unfinished"),
        (cooled.id, "duplicate", "unfinished"),
        (done.id, "duplicate", "period"),
        (bounce.id, "inserted", None),
        (bounce.id, "replaced", None),
        (bounce.id, "replaced", None),
    ]
    assert [(await h.job()).args["does"] for h in (new, bounce)] == ["first", "c"]


async def test_duplicates_never_abort_the_applications_transaction(db, runtime):
    db.sql("CREATE TABLE orders (id integer)")
    async with application(db) as app:
        await app.execute("INSERT INTO orders VALUES (1)")
        calls = [Call("work", unique=Unique(key=key)) for key in "kkj"]
        k, again, j = await runtime.enqueue_many(calls, app.tx)
        await app.commit()
    assert k.id == again.id != j.id
    assert (await runtime.jobs.count(), db.sql("SELECT id FROM orders")) == (2, [(1,)])


async def test_a_due_retry_whose_key_was_taken_is_discarded_and_says_why(t, work):
    retrying = await work.using(unique=LETS_GO).enqueue("fail")
    await t.drain(raise_errors=False)
    twin = await work.using(unique=LETS_GO, delay=DAY).enqueue()
    assert twin.outcome == "inserted"
    await t.advance(10)
    await t.drain()
    job = await reaches(retrying, "discarded", attempt=1)
    assert f"unique key was taken by job {twin.id}" in job.errors[-1].message


async def test_of_two_due_retries_with_one_key_the_earlier_takes_it(t, work):
    handles = []
    for _ in range(2):
        handles.append(await work.using(unique=LETS_GO, max_attempts=2).enqueue("fail"))
        await t.drain(raise_errors=False)
        await t.advance(1)
    await t.advance(10)
    await t.drain(raise_errors=False)
    first, second = [await handle.job() for handle in handles]
    assert (first.attempt, second.attempt, second.state) == (2, 1, "discarded")


@pytest.mark.parametrize("does", ["fail", "discard"])
async def test_a_manual_retry_names_the_holder_and_goes_through_once_it_is_gone(t, work, does):
    failed = await work.using(unique=LETS_GO).enqueue(does)
    await t.drain(raise_errors=False)
    twin, before = await work.using(unique=LETS_GO).enqueue(), await failed.job()
    with pytest.raises(UniqueConflict, match=f"job {twin.id} holds its unique key") as raised:
        await t.runtime.jobs.retry(failed.id)
    assert await t.runtime.jobs.retry_many(ids=[failed.id]) == 0
    assert (raised.value.holder_id, await failed.job()) == (twin.id, before)
    await twin.cancel()
    assert (await t.runtime.jobs.retry(failed.id)).state == "available"
    assert (await work.using(unique=LETS_GO).enqueue()).id == failed.id


@pytest.mark.parametrize("rule", [{}, {"cooldown": 1}, {"cooldown": DAY}])
async def test_a_bulk_retry_of_twins_restores_one(t, work, rule):
    for unique in (Unique(key="k"), Unique(key="k", **rule)):
        await (await work.using(unique=unique).enqueue()).cancel()
    await t.advance(10)
    assert await t.runtime.jobs.retry_many(states=["cancelled"]) == 1
    assert len(await t.enqueued()) == 1


@pytest.mark.parametrize("rule", [{}, {"cooldown": DAY}, {"states": ["discarded"]}])
async def test_a_clone_takes_the_key_and_a_second_one_names_it(t, work, rule):
    unique = work.using(unique=Unique(key="k", **rule))
    failed = await unique.enqueue("discard")
    await t.drain()
    before = await failed.job()
    clone = await t.runtime.jobs.clone(failed.id)
    assert told(await unique.enqueue()) == (clone.id, "duplicate", "unfinished")
    with pytest.raises(UniqueConflict, match=f"cannot be cloned: job {clone.id} holds"):
        await t.runtime.jobs.clone(failed.id)
    assert await failed.job() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": ["a"], "key": "k"}, "not both"),
        ({"by": 5}, "a list of argument names"),
        ({"key": ""}, "non-empty string"),
        ({"key": "a\0"}, "NUL"),
        ({"key": "é" * 501}, "1,000 bytes"),
        ({"states": "completed"}, "a list of job states"),
        ({"states": ["done"]}, "a list of job states"),
        ({"states": 5}, "a list of job states"),
        ({"period": -1}, "period must be"),
        ({"max_delay": 5}, "needs replace=True"),
        ({"replace": True, "states": []}, '"retryable"'),
    ],
)
def test_a_bad_rule_is_refused_where_it_is_written(options, message):
    with pytest.raises(InvalidInput, match=message):
        Unique(**options)


def test_by_must_name_an_argument_of_the_task():
    with pytest.raises(ConfigurationError, match="which takes: user_id"):

        @Runtime().task(unique=Unique(by=["user"]))
        async def work(user_id: int) -> None: ...
