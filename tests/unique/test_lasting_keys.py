"""A unique key outlasts a rename, an edit and the default `keep`."""

import pytest

from queue_runtime import Call, Discard, InvalidInput, Unique, UniqueConflict
from queue_runtime.testing import harness
from tests.support.waiting import eventually

DAY = 86400


def version(db, unique, name, *aliases):
    runtime = db.runtime()
    return runtime, runtime.task(lambda a, b=0: b, name=name, aliases=aliases, unique=unique)


async def test_a_job_under_an_alias_holds_the_key(db):
    unique = Unique(by=["a"], period=3600)
    _, old = version(db, unique, "old")
    runtime, new = version(db, unique, "new", "old")
    first = await old.enqueue(1)
    assert ((await new.enqueue(1)).id, (await new.enqueue(2)).outcome) == (first.id, "inserted")
    await runtime.work(until_idle=True)
    assert (await new.enqueue(1)).reason == "period"
    async with harness(runtime, db.url) as t:
        await t.advance(3601)
        assert (await (await new.enqueue(1)).job()).kind == "new"


async def test_a_job_under_an_alias_is_debounced(db):
    unique = Unique(by=["a"], replace=True)
    _, old = version(db, unique, "old")
    runtime, new = version(db, unique, "new", "old")
    first = await old.enqueue(1, "stale")
    assert (await new.enqueue(1, "fresh")).outcome == "replaced"
    await runtime.work(until_idle=True)
    assert await first.result() == "fresh"


@pytest.mark.parametrize("action", ["retry", "clone"])
async def test_a_job_under_an_alias_cannot_come_back_beside_a_new_one(db, action):
    _, old = version(db, Unique(), "old")
    runtime, new = version(db, Unique(), "new", "old")
    first = await old.enqueue(1)
    await runtime.work(until_idle=True)
    second = await new.enqueue(1)
    with pytest.raises(UniqueConflict) as conflict:
        await getattr(db.runtime().jobs, action)(first.id)
    assert conflict.value.holder_id == second.id


@pytest.mark.parametrize(
    "handler", [lambda a, b=0, c=1: 0, lambda a, b=0, c=1, d="s3cr3t": 0, lambda a, c=1, b=0: 0]
)
async def test_a_key_outlasts_a_new_parameter_with_a_default(db, handler):
    unique = Unique(period=3600)
    before, old = version(db, unique, "charge")
    after = db.runtime()
    new = after.task(handler, name="charge", unique=unique)
    first = await old.enqueue(1)
    await before.work(until_idle=True)
    await after.work(until_idle=True)
    async with after:
        by_name = await db.runtime().enqueue(Call("charge", {"a": 1}))
        same = [await new.enqueue(1), await new.enqueue(1, c=1), by_name]
        assert [job.id for job in same] == [first.id] * 3
        assert (await new.enqueue(1, c=2)).outcome == "inserted"
        await new.using(unique=Unique(by=["a", "b"])).enqueue(2)
        assert (await new.enqueue(2)).outcome == "inserted"


@pytest.fixture
def send(runtime):
    @runtime.task(unique=Unique())
    async def send(to: str, copies: int = 1) -> None:
        raise Discard

    return send


@pytest.mark.parametrize("action", ["retry", "clone"])
@pytest.mark.parametrize("has_task", [True, False])
async def test_an_edited_job_has_the_key_of_its_new_arguments(db, runtime, send, action, has_task):
    edit = getattr((runtime if has_task else db.runtime()).jobs, action)
    failed = await send.enqueue("typo")
    await runtime.work(until_idle=True)
    taken = await send.enqueue("taken")
    with pytest.raises(UniqueConflict) as conflict:
        await edit(failed.id, {"to": "taken"})
    assert (conflict.value.holder_id, (await failed.job()).args["to"]) == (taken.id, "typo")
    edited = await edit(failed.id, {"to": "right"})
    assert (await send.enqueue("right")).id == edited.id
    assert (await send.enqueue("typo")).outcome == "inserted"


@pytest.mark.parametrize(
    "unique", [Unique(key="fixed"), Unique(by=["to"]), Unique()], ids=["key", "by", "all"]
)
async def test_a_waiting_job_that_is_edited_holds_its_key_at_once(db, runtime, send, unique):
    send = send.using(unique=unique, paused=True)
    job = await send.enqueue("a", 1)
    await db.runtime().jobs.retry(job.id, {"to": "a", "copies": 2})
    assert (await send.enqueue("a", 2)).id == job.id


async def test_an_edit_is_refused_where_the_new_key_cannot_be_known(db, send):
    job = await send.enqueue("a")
    await job.cancel()
    db.sql("""UPDATE queue_runtime_jobs SET args = '{"to":"a"}'""")
    with pytest.raises(InvalidInput, match="without the task 'send'"):
        await db.runtime().jobs.retry(job.id, {"to": "b"})
    assert (await job.job()).state == "cancelled"


async def test_a_hold_with_no_period_outlasts_the_default_keep_but_not_a_chosen_one(t):
    once = Unique(states=["completed"])
    runtime = t.runtime
    tasks = [
        runtime.task(lambda: None, name="declared", unique=once),
        runtime.task(lambda: None, name="per call").using(unique=once),
        runtime.task(lambda: None, name="for a day", unique=once, keep=DAY),
    ]
    for task in tasks:
        await task.enqueue()
    await t.drain()
    await t.advance(30 * DAY)

    async def has_pruned():
        return not await runtime.jobs.count(kinds=["for a day"])

    async with runtime.worker(poll_interval=0.05):
        await eventually(has_pruned)
    assert [(await task.enqueue()).reason for task in tasks] == ["state", "state", None]
