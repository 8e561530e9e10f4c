"""Finding jobs by their arguments, by text, and by the cause of their failure."""

import asyncio
import contextlib
import uuid

import pydantic
import pytest

from queue_runtime import Call, Discard, InvalidInput, JobNotFound
from queue_runtime.model.causes import cause_of
from queue_runtime.operations.admin.scan import FEW
from queue_runtime_drivers.sqlite.connection import Connection
from tests.support.statements import record_transactions
from tests.support.waiting import soon

ARGUMENTS = {
    "a": {"order": 4711},
    "b": {"order": 47110},
    "c": {"cart": {"order": 4711, "items": [{"sku": "X-1"}, 7]}},
    "d": {"order": "4711", "name": "Zoë", "rate": "50% off_"},
    "e": {"order": 4711.0, "flag": True, "none": None, "a.b": 0.0},
    "f": {"note": 'say "order":4711\nfor C:\\dir', "flag": 1, "city": "ДЛЯ 東京"},
}


async def kinds_of(runtime, **filter):
    kinds = "".join(job.kind for job in await runtime.jobs.list(**filter))
    assert await runtime.jobs.count(**filter) == len(kinds) == len(await runtime.jobs.ids(**filter))
    return kinds


async def test_arguments_are_matched_by_place_and_value(runtime):
    await runtime.enqueue_many(Call(kind, args) for kind, args in ARGUMENTS.items())
    for args, kinds in (
        ({"order": 4711}, "ae"),
        ({"order": 4711.0}, "ae"),
        ({"order": "4711"}, "d"),
        ({"order": 471}, ""),
        ({"Order": 4711}, ""),
        ({"cart.order": 4711}, "c"),
        ({"cart": {"order": 4711}}, "c"),
        ({"cart.items.0.sku": "X-1", "cart.items.1": 7}, "c"),
        ({"cart.items": [{"sku": "X-1"}, 7]}, "c"),
        ({"cart.items": [7]}, ""),
        ({"name": "Zoë"}, "d"),
        ({"name": "zoë"}, ""),
        ({"name": "Zo%"}, ""),
        ({"flag": True}, "e"),
        ({"flag": 1}, "f"),
        ({"none": None}, "e"),
        ({"a.b": 0}, "e"),
        ({"note": ARGUMENTS["f"]["note"]}, "f"),
        ({"order": 4711, "flag": True}, "e"),
        ({}, "abcdef"),
    ):
        assert await kinds_of(runtime, args=args) == kinds, args


async def test_text_is_just_text_in_any_case(runtime):
    await runtime.enqueue_many(Call(kind, args) for kind, args in ARGUMENTS.items())
    for search, kinds in (
        ("4711", "abcdef"),
        ("47110", "b"),
        ("%", "d"),
        ("_", "d"),
        ("4_11", ""),
        ("Zoë", "d"),
        ("ZOË", "d"),
        ("Zoe", ""),
        ("для", "f"),
        ("東京", "f"),
        ('"order":4711', "f"),
        ("1\nfor c:\\d", "f"),
        ("\\", "f"),
        ("nfor", ""),
        ("sku", "c"),
        (["zoë", "off"], "d"),
        (["zoë", "sku"], ""),
        ("'; --", ""),
    ):
        assert await kinds_of(runtime, search=search) == kinds, search


@pytest.fixture
def fail(t):
    """Discards a job for each message, and gives their ids."""

    @t.runtime.task
    async def work(n: int) -> None:
        raise Discard(messages[n])

    async def fail(*new):
        calls = [work.call(n) for n in range(len(messages), len(messages) + len(new))]
        messages.extend(new)
        handles = await t.runtime.enqueue_many(calls)
        await t.drain()
        return [handle.id for handle in handles]

    messages = []
    return fail


async def test_search_reads_the_whole_of_the_latest_error_and_no_other(t):
    @t.runtime.task(name="w", max_attempts=2, context=True)
    async def work(ctx) -> None:
        raise ValueError(['Earlier {"message":"x"', 'one\nSecond "line", Zoë'][ctx.job.attempt - 1])

    await work.enqueue()
    for _ in range(2):
        await t.drain(raise_errors=False)
        await t.advance(3600)
    for search, kinds in ('second "LINE", zoë', "w"), ("earlier", ""), ("Traceback", ""):
        assert await kinds_of(t.runtime, search=search) == kinds, search


async def test_a_search_pages_in_every_order_and_goes_on_where_its_time_ran_out(runtime):
    calls = [Call("k", {"n": n % 2, "rare": n % 600 == 7}, priority=-n % 5) for n in range(1900)]
    await runtime.enqueue_many(calls)
    jobs = await runtime.jobs.list(limit=2000)

    async def pages(**options):
        found = [await runtime.jobs.list(**options)]
        while cursor := found[-1].cursor:
            found.append(await runtime.jobs.list(after=cursor, **options))
        return found, [job.id for page in found for job in page]

    odd = [job for job in jobs if job.args["n"]]
    for sort, key in (("id", lambda j: j.id), ("-priority", lambda j: (-j.priority, -j.id))):
        _, ids = await pages(args={"n": 1}, sort=sort, limit=200)
        assert ids == [job.id for job in sorted(odd, key=key)]

    rare = [job.id for job in jobs if job.args["rare"]]
    for narrowed in ({}, {"states": ["available"]}):
        found, ids = await pages(args={"rare": True}, sort="-id", within=0, **narrowed)
        assert ids == rare[::-1]
        assert jobs[0].id < found[0].looked_to < jobs[-1].id
        assert found[-1].looked_to is None


async def test_jobs_are_paged_by_their_wait_and_their_run_time(db, runtime):
    await runtime.enqueue_many([Call("k")] * 4)
    for id, waited, ran in (1, 5, 20), (2, 30, 1), (3, 10, 10):
        db.sql(
            "UPDATE queue_runtime_jobs SET state = 'completed', attempted_at = run_at + ?,"
            " finalized_at = run_at + ? WHERE id = ?",
            *(waited, waited + ran, id),
        )
    for sort, ids in ("-wait", [2, 3, 1, 4]), ("-run_time", [1, 3, 2, 4]):
        first = await runtime.jobs.list(sort=sort, limit=2)
        rest = await runtime.jobs.list(sort=sort, after=first.cursor)
        assert [job.id for job in first + rest] == ids


async def test_bulk_changes_take_the_same_filters(db, runtime):
    await runtime.enqueue_many(Call(kind, args) for kind, args in ARGUMENTS.items())
    assert await runtime.jobs.cancel_many(args={"order": 4711}) == 2
    with contextlib.closing(db.connect()) as tx:
        assert await runtime.jobs.delete_many(search="ZOË", tx=tx) == 1
        tx.commit()
    assert await kinds_of(runtime, states=["available"]) == "bcf"
    for nothing in ({"args": {}}, {"search": ""}, {"search": []}):
        with pytest.raises(InvalidInput, match="matches every job"):
            await runtime.jobs.delete_many(**nothing)


async def test_a_bad_argument_or_search_is_refused(runtime):
    for given, message in (
        ({"args": ["order"]}, "args must be a mapping"),
        ({"args": {1: 2}}, "name of an argument"),
        ({"args": {"a": object()}}, "filter args"),
        ({"search": 4711}, "must be text"),
        ({"search": "x" * 2000}, "at most 1,000 bytes"),
        ({"search": "a\0"}, "NUL"),
        ({"within": 1, "sort": "priority"}, "sorted by id"),
    ):
        with pytest.raises(InvalidInput, match=message):
            await runtime.jobs.list(**given)


class Order(pydantic.BaseModel):
    id: int
    email: str


def invalid(**fields):
    with pytest.raises(pydantic.ValidationError) as caught:
        Order(**fields)
    return f"ValidationError: {caught.value}"


async def test_failures_are_grouped_by_cause_and_each_filter_hits_exactly_its_group(t, fail):
    groups = [
        await fail(*(f"order {n} was rejected" for n in range(300))),
        await fail(*(invalid(id=n) for n in range(5))),
        await fail(*(invalid(id=text, email="a") for text in ("x", "it's", "z z", ""))),
        await fail("boom", "boom", "boom"),
        await fail("boom\nin the night", "boom\nin the night"),
        await fail("order 7 was refused"),
    ]
    found = await t.runtime.jobs.failures()
    assert [await t.runtime.jobs.ids(error=group.error) for group in found] == groups
    assert [(g.count, g.latest_id) for g in found] == [(len(ids), ids[-1]) for ids in groups]
    assert (found[0].error, found[0].example) == (
        "order <*> was rejected",
        "order 299 was rejected",
    )
    assert found[-1].error == "order 7 was refused"
    assert await t.runtime.jobs.ids(error="order 207 was rejected") == [groups[0][207]]
    assert await t.runtime.jobs.count(error="boom") == 5
    assert await t.runtime.jobs.retry_many(error=found[1].error) == 5
    assert await t.runtime.jobs.ids(states=["available"]) == groups[1]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (f"no invoice {uuid.UUID(int=2**120)}", f"no invoice {uuid.UUID(int=2**128 - 1)}"),
        ("ORD-17 is 3.5 s late at 2030-01-01T09:00:00Z", "ORD-2 is -1 s late at 2031-02-02 10:11"),
        ("user 'alice' isn't known", "user 'bob b' isn't known"),
        ("bounced: ann@a.org", "bounced: bo.b+x@b.co.uk"),
        ("[Errno 2] No such file: /tmp/a.pdf", "[Errno 2] No such file: /srv/b/c.txt"),
        ("'404 Not Found' for 'https://a.io/x?q'", "'404 Not Found' for 'https://a.io/y/z'"),
        ("KeyError: 17", "KeyError: 'a-9f3'"),
        ("DETAIL: Key (name)=(ann) exists", "DETAIL: Key (name)=(bob) exists"),
        ("NotFound: Order 404 Not Found", "NotFound: Order 417 Not Found"),
        ("Order 404 Not Found", "Order 7 Not Found"),
        ("Invoice 503 Is Overdue", "Invoice 502 Is Overdue"),
        ("it returned 503 rows", "it returned 402 rows"),
        ("KeyError: 404", "KeyError: 17"),
        ("status 'fraud' for 'ann'", "status 'fraud' for 'bob'"),
        ("zip_code 10115 is unknown", "zip_code 20095 is unknown"),
    ],
)
def test_values_do_not_split_a_cause(one, other):
    assert cause_of(one) == cause_of(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("HTTP 404", "HTTP 503"),
        ("status 'timeout'", "status 'fraud'"),
        ('its state was "on hold"', 'its state was "closed"'),
        ("{'decline_code': 'lost_card'}", "{'decline_code': 'try_again'}"),
        ("status_code=503", "status_code=402"),
        ("gateway returned 503", "gateway returned 402"),
        ("responded with 503 for order 7", "responded with 402 for order 7"),
        ("HTTPError: 502 Server Error: None", "HTTPError: 503 Server Error: None"),
        ("the call failed (503)", "the call failed (402)"),
        ("ffmpeg exited with 1", "ffmpeg exited with 137"),
        ("got '404 Not Found' from it", "got '410 Gone' from it"),
        ("KeyError: 'name'", "KeyError: 'email'"),
        ("S3Error: no", "EC2Error: no"),
        ("'NoneType' object has no attribute 'a'", "'NoneType' object has no attribute 'b'"),
        ("Expected `int` - at `$.a[0].b`", "Expected `int` - at `$.a[0].c`"),
        ("1 error\nitems.0.price\n  required", "1 error\nitems.0.name\n  required"),
        ("1 error\naddress1\n  required", "1 error\naddress2\n  required"),
        ("no answer from https://pay.io/a", "no answer from https://mail.io/a"),
    ],
)
def test_names_and_statuses_tell_causes_apart(one, other):
    assert cause_of(one) != cause_of(other)


@pytest.mark.parametrize(
    "sizes",
    [(1000, 10_000), pytest.param((FEW + 1000, 2 * FEW), marks=pytest.mark.long)],
    ids=["few", "many"],
)
async def test_a_bulk_change_does_the_same_work_for_each_job_however_many_match(
    sqlite, monkeypatch, sizes
):
    connect, instructions = Connection.__init__, []

    def counting(connection, *args):
        connect(connection, *args)
        connection.set_progress_handler(lambda: instructions.append(1), 100)

    monkeypatch.setattr(Connection, "__init__", counting)
    costs = []
    async with sqlite.runtime() as runtime:
        for size in sizes:
            await runtime.enqueue_many([Call("k")] * size)
            sqlite.sql("UPDATE queue_runtime_jobs SET state = 'discarded', finalized_at = 1")
            instructions.clear()
            assert await runtime.jobs.delete_many(states=["discarded"], queues=["default"]) == size
            costs.append(len(instructions) / size)
    assert 0 < costs[1] < 1.1 * costs[0]


async def test_a_watcher_sees_each_change_from_another_runtime_until_the_end(db, runtime):
    async with db.runtime() as other:
        job = await runtime.enqueue(Call("k"))
        changes = job.watch()
        assert (await soon(anext(changes))).state == "available"
        await other.jobs.update(job.id, priority=3)
        await other.jobs.update(job.id, metadata={"page": 1})
        assert (await soon(anext(changes))).metadata == {"page": 1}
        db.sql("UPDATE queue_runtime_jobs SET progress = '[1,4]'")
        assert (await soon(anext(changes))).progress == (1, 4)
        await other.jobs.cancel(job.id)
        assert [job.state async for job in changes] == ["cancelled"]
        assert [job.state async for job in job.watch()] == ["cancelled"]


async def test_a_watcher_is_told_when_its_job_is_deleted(runtime):
    job = await runtime.enqueue(Call("k"))
    changes = job.watch()
    await anext(changes)
    await runtime.jobs.delete(job.id)
    with pytest.raises(JobNotFound):
        await soon(anext(changes))


async def test_a_thousand_watchers_share_their_queries(runtime, monkeypatch):
    handles = await runtime.enqueue_many([Call("k")] * 1000)
    transactions = record_transactions(monkeypatch)
    watchers = [handle.watch() for handle in handles]
    await asyncio.gather(*map(anext, watchers))
    await runtime.jobs.cancel_many(kinds=["k"])

    async def rest(watcher):
        return [job.state async for job in watcher]

    assert await soon(asyncio.gather(*map(rest, watchers))) == [["cancelled"]] * 1000
    assert sum(map(len, transactions)) < 100
