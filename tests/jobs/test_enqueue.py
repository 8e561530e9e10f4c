import asyncio
import contextlib
import dataclasses
import enum
import uuid
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import msgspec
import pydantic
import pytest

from queue_runtime import Call, DatabaseError, DatabaseUnavailable, InvalidInput, Runtime
from tests.support.processes import output_of
from tests.support.waiting import eventually, soon


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Line:
    price: Decimal
    colour: Colour


class Order(msgspec.Struct):
    id: uuid.UUID
    lines: list[Line]
    label: bytes


class Customer(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True)
    name: str = pydantic.Field(alias="fullName")
    since: datetime


def nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


@pytest.fixture
def echo(runtime):
    @runtime.task
    async def echo(value=None):
        return value

    return echo


async def test_arguments_and_results_keep_their_types(runtime):
    @runtime.task
    async def pair(order: Order, *, customer: Customer) -> tuple[Order, Customer]:
        return order, customer

    order = Order(uuid.uuid4(), [Line(Decimal("0.10"), Colour.RED)], b"\0\xff")
    customer = Customer(fullName="Zoë", since=datetime.now(UTC))
    handle = await pair.enqueue(order, customer=customer)
    await runtime.work(until_idle=True)
    assert await handle.result() == (order, customer)


async def test_every_kind_of_parameter_works(runtime):
    @runtime.task
    async def spread(a: int, /, b: int = 2, *rest: int, self: str = "s", **more: Decimal) -> str:
        return repr((a, b, rest, self, more))

    few, many = await spread.enqueue(1), await spread.enqueue(1, 3, 4, 5, self="x", k=Decimal(6))
    await runtime.work(until_idle=True)
    assert await few.result() == "(1, 2, (), 's', {})"
    assert await many.result() == "(1, 3, (4, 5), 'x', {'k': Decimal('6')})"
    assert (await few.job()).args == {"a": 1}


@pytest.mark.parametrize(
    "value", ["a\0b", 2**70, "'; DROP TABLE x; --", 0.1, nested(99)], ids=range(5)
)
async def test_awkward_values_round_trip(runtime, echo, value):
    handles = [await echo.enqueue(value), *await runtime.enqueue_many(map(echo.call, [value, 1]))]
    await runtime.work(until_idle=True)
    assert [await handle.result() for handle in handles] == [value, value, 1]


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("\ud800", "surrogate"),
        ([float("nan")], "nan"),
        ({"x": float("inf")}, "inf"),
        (object(), "no JSON form"),
        (nested(100), "deeper than 100"),
        (nested(5000), "deeper than 100"),
        (Login(password="hunter2"), "SecretStr"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_what_would_not_round_trip_is_refused(value, cause):
    with pytest.raises(InvalidInput, match=cause):
        Call("kind", {"value": value})


@dataclasses.dataclass
class NotedLine(Line):
    note: str


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"data": "test"}, "text would be read as base64"),
        ({"text": b"hello"}, "bytes would come back as base64"),
        ({"anything": {"nested": [Colour.RED]}}, "a Colour would arrive as plain JSON"),
        ({"lines": [NotedLine(Decimal(1), Colour.RED, "gift")]}, r"as a Line, without \['note']"),
    ],
)
def test_what_its_annotation_would_spoil_is_refused(arguments, cause):
    @Runtime().task
    async def work(data: bytes = b"", text: str = "", lines: tuple[Line, ...] = (), anything=None):
        pass

    with pytest.raises(InvalidInput, match=cause):
        work.call(**arguments)


@pytest.mark.parametrize(
    ("args", "kwargs", "cause"),
    [
        (["1", 2], {}, r"Expected `int`, got `str` - at `\$.a`"),
        ([1], {}, "missing a required argument: 'b'"),
        ([1, 2, 3], {}, "too many"),
        ([], {"a": 1, "c": 2}, "unknown field `c`"),
    ],
)
def test_wrong_arguments_are_refused_at_the_call(args, kwargs, cause):
    @Runtime().task
    async def add(a: int, b: int): ...

    with pytest.raises(InvalidInput, match=cause):
        add.call(*args, **kwargs)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"queue": "q" * 129}, "128 characters"),
        ({"queue": ""}, "non-empty"),
        ({"queue": "a\0"}, "NUL"),
        ({"group": "é" * 501}, "1,000 bytes"),
        ({"tags": ["t" * 1001]}, "1,000 bytes"),
        ({"tags": "one"}, "list of strings"),
        ({"priority": 2**31}, "whole number"),
        ({"max_attempts": 0}, "whole number from 1"),
        ({"delay": -1}, "duration"),
        ({"delay": float("inf")}, "duration"),
        ({"run_at": datetime(2030, 1, 1)}, "naive"),  # noqa: DTZ001
        ({"delay": 1, "run_at": datetime.now(UTC)}, "not both"),
        ({"metadata": {1: 2}}, "string"),
        ({"prority": 1}, "did you mean 'priority'"),
        ({"tx": object()}, "never carries a transaction"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(InvalidInput, match=cause):
        Call("kind", **options)


async def test_arguments_may_be_as_large_as_the_limit_and_no_larger(runtime, echo):
    fits = "x" * (16 * 1024 * 1024 - len('{"value":""}'))
    with pytest.raises(InvalidInput, match="past the limit of 16,777,216"):
        await runtime.enqueue_many([echo.call(1), echo.call(fits + "x")])
    assert await runtime.jobs.count() == 0
    assert (await (await echo.enqueue(fits)).job()).args == {"value": fits}


async def test_options_are_stored_and_later_ones_win(t):
    task = t.runtime.task(lambda: None, name="ping", queue="mail", priority=3, max_attempts=5)
    first = task.using(run_at=t.now + timedelta(days=1), tags=["b", "a", "b"], priority=1)
    job = await (await first.using(delay=30, metadata={"k": [None]}).enqueue()).job()
    assert (job.queue, job.priority, job.max_attempts, job.state) == ("mail", 1, 5, "scheduled")
    assert (job.created_at, job.run_at) == (t.now, t.now + timedelta(seconds=30))
    assert (job.tags, job.metadata) == (["b", "a"], {"k": [None]})
    assert (await (await task.enqueue()).job()).priority == 3


async def test_a_time_is_the_same_instant_in_another_time_zone(runtime, echo, processes):
    at = datetime(2040, 1, 1, 12, 0, 0, 123456, timezone(timedelta(hours=5, minutes=45)))
    handle = await echo.using(run_at=at).enqueue()
    source = f"say(asyncio.run(Runtime().jobs.get({handle.id})).run_at.isoformat())"
    process = await processes.script(source, TZ="America/Los_Angeles")
    assert datetime.fromisoformat((await output_of(process)).strip()) == at


async def test_a_call_by_name_takes_on_its_task_when_the_runtime_knows_it(runtime):
    @runtime.task(queue="maths", max_attempts=2)
    async def double(n: int): ...

    job = await (await runtime.enqueue(Call("double", {"n": 1}, priority=4))).job()
    assert (job.queue, job.max_attempts, job.priority) == ("maths", 2, 4)
    with pytest.raises(InvalidInput, match="Expected `int`"):
        await runtime.enqueue(Call("double", {"n": "one"}))


async def test_enqueue_many_gives_handles_in_order_across_statements(runtime, echo):
    handles = await runtime.enqueue_many(echo.using(priority=-n % 7).call(n) for n in range(5200))
    jobs = await runtime.jobs.list(limit=10_000)
    assert [(job.id, job.args["value"]) for job in jobs] == [
        (h.id, n) for n, h in enumerate(handles)
    ]
    assert await runtime.enqueue_many([]) == []


def refuse_inserts_with_priority_13(db):
    if db.name == "postgres":
        db.sql("ALTER TABLE queue_runtime_jobs ADD CHECK (priority <> 13)")
    else:
        db.sql(
            "CREATE TRIGGER refuse BEFORE INSERT ON queue_runtime_jobs WHEN new.priority = 13"
            " BEGIN SELECT RAISE(ABORT, 'unlucky'); END"
        )


async def test_enqueue_many_stores_all_or_nothing(db, runtime, echo):
    refuse_inserts_with_priority_13(db)
    with pytest.raises(DatabaseError):
        await runtime.enqueue_many([echo.call()] * 5100 + [echo.using(priority=13).call()])
    assert await runtime.jobs.count() == 0


async def test_concurrent_enqueues_share_a_commit(runtime, echo):
    handles = await asyncio.gather(*map(echo.enqueue, range(100)))
    jobs = {job.id: job for job in await runtime.jobs.list()}
    assert [jobs[handle.id].args["value"] for handle in handles] == list(range(100))
    assert len({job.created_at for job in jobs.values()}) == 1


async def test_one_refused_call_in_a_shared_commit_fails_only_its_caller(db, runtime, echo):
    refuse_inserts_with_priority_13(db)
    calls = [echo.using(priority=n).enqueue() for n in range(20)]
    answers = await asyncio.gather(*calls, return_exceptions=True)
    assert [n for n, answer in enumerate(answers) if isinstance(answer, DatabaseError)] == [13]
    assert await runtime.jobs.count() == 19


async def test_cancelled_enqueues_leak_no_connection_and_no_lock(db, runtime, echo):
    async def impatient(n):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(n / 20_000):
                await runtime.enqueue_many([echo.using(group="g").call()] * (1 + n % 2))

    await asyncio.gather(*map(impatient, range(200)))
    handle = await soon(echo.using(group="g").enqueue("after"))
    await runtime.work(until_idle=True)
    assert await soon(handle.result()) == "after"
    if db.name == "postgres":
        busy = "SELECT 1 FROM pg_stat_activity WHERE application_name = ? AND state <> 'idle'"
        await eventually(lambda: not db.sql(busy, db.schema))


async def test_enqueue_sync_works_in_threads_and_in_a_running_loop(runtime, echo):
    in_threads = await asyncio.gather(*(asyncio.to_thread(echo.enqueue_sync, n) for n in range(8)))
    in_loop = echo.enqueue_sync(8)
    await runtime.work(until_idle=True)
    assert [await handle.result() for handle in [*in_threads, in_loop]] == list(range(9))


def test_enqueue_sync_needs_no_event_loop(db):
    runtime = db.runtime()
    handles = runtime.enqueue_many_sync([Call("a"), Call("b")])
    assert [asyncio.run(handle.job()).kind for handle in handles] == ["a", "b"]


async def test_waiting_on_ones_own_sqlite_transaction_names_the_cause(sqlite):
    async with sqlite.runtime(timeout=0.05) as runtime:
        with contextlib.closing(sqlite.connect()) as application:
            application.execute("BEGIN IMMEDIATE")
            with pytest.raises(DatabaseUnavailable, match="pass it as tx="):
                await runtime.enqueue(Call("kind"))
