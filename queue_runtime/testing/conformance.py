"""The tests that every driver must pass."""

import asyncio
import contextlib
import itertools
import tempfile
from collections.abc import AsyncIterator, Awaitable
from contextlib import AbstractAsyncContextManager
from datetime import UTC, datetime, timedelta
from typing import Any
from unittest import SkipTest

from queue_runtime.api.runtime import Runtime
from queue_runtime.driver import Access, Batch, Statement, WouldWait, load_driver
from queue_runtime.errors import (
    ConfigurationError,
    Contended,
    DatabaseError,
    DatabaseUnavailable,
    InvalidInput,
)
from queue_runtime.model.call import Call
from queue_runtime.model.limits import ConcurrencyLimit, RateLimit
from queue_runtime.model.policy import Constant
from queue_runtime.model.unique import Unique
from queue_runtime.operations.jobs.before_commit import with_effects
from queue_runtime.storage import migrations, rows
from queue_runtime.storage.notifier import Notifier
from queue_runtime.storage.operation import Operation, clock, query
from queue_runtime.storage.store import BoundDriver, Store
from queue_runtime.testing.harness import harness
from queue_runtime.values import moment
from queue_runtime.worker.context import Context

_PATIENCE = 30
_TEXT = "'; -- %s ? $1 :name {jobs} \\ \" \n \N{SNOWMAN} \N{GRINNING FACE}"
_NOW = datetime(2030, 1, 1, tzinfo=UTC)


@contextlib.asynccontextmanager
async def _store(url: str) -> AsyncIterator[Store]:
    driver = load_driver(url)
    database = await driver.open(size=4, timeout=None, create=True)
    async with contextlib.aclosing(
        Store(BoundDriver(driver, with_effects, notify=True), database, Notifier())
    ) as store:
        await store.write(migrations.migrate)
        yield store


def _add_queue(name: str, announce: tuple[str, ...] = ()) -> Operation[None]:
    sql = "INSERT INTO {queues} (name) VALUES (:name) RETURNING name"
    yield Statement(sql, {"name": name}, announce)


async def _queues(store: Store) -> list[str]:
    return sorted(name for (name,) in await store.read(query("SELECT name FROM {queues}")))


async def _fails(call: Awaitable[object], error: type[Exception]) -> bool:
    try:
        await call
    except error:
        return True
    return False


class _RollBack(Exception):
    pass


class DriverConformance:
    """Subclass this as `Test...`, with a pytest fixture `url` that names an empty database."""

    def transaction(self, url: str) -> AbstractAsyncContextManager[object]:
        """Override this to test `tx=`: give an application's connection, in a transaction.

        It commits when the block ends, and rolls back if the block raises.
        """
        raise SkipTest("override transaction() to test tx=")

    async def test_migrations_apply_once(self, url: str) -> None:
        async with _store(url) as store:
            status = await store.write(migrations.migrate)
        assert (status.version, status.pending) == (status.latest, [])

    async def test_parameters_round_trip(self, url: str) -> None:
        sql = "SELECT :number, :fraction, :text, :nothing, :text"
        values = {"number": 2**63 - 1, "fraction": 0.1, "text": _TEXT, "nothing": None}
        async with _store(url) as store:
            (row,) = await store.read(query(sql, **values))
        assert list(row) == [*values.values(), _TEXT]

    async def test_a_batch_is_a_table_in_the_order_given(self, url: str) -> None:
        columns = (("n", int), ("fraction", float), ("words", str), ("same", str))
        given = [(3, 0.5, _TEXT, "x"), (-(2**63), None, None, "x"), (2, 1e-7, "[1]", "x")]
        async with _store(url) as store:
            for some in (given, given[:1], given[:1] * 2):
                batch = Batch.of_rows(columns, some)
                found = await store.read(query("SELECT * FROM :batch AS batch", batch=batch))
                assert list(map(tuple, found)) == some

    async def test_lists_and_subqueries_select_rows(self, url: str) -> None:
        sql = """
            SELECT name FROM {queues} WHERE name IN {SELECT name FROM {queues} WHERE name IN :some}
        """
        async with _store(url) as store:
            await store.write(lambda: _add_queue(_TEXT))
            assert [row[0] for row in await store.read(query(sql, some=["a", _TEXT]))] == [_TEXT]
            assert not await store.read(query(sql, some=[]))

    async def test_the_clock_is_in_microseconds_since_1970(self, url: str) -> None:
        async with _store(url) as store:
            now = moment(await store.read(clock()))
        assert abs((now - datetime.now(UTC)).total_seconds()) < 3600

    async def test_ids_are_never_given_twice(self, url: str) -> None:
        async with _store(url) as store:
            taken = await asyncio.gather(*(store.write(lambda: rows.next_ids(5)) for _ in range(8)))
        assert len({id for ids in taken for id in ids}) == 40

    async def test_a_failed_transaction_leaves_nothing(self, url: str) -> None:
        def refused() -> Operation[None]:
            yield from _add_queue("a")
            yield from query("SELECT no_such_column FROM {queues}")

        def raising() -> Operation[None]:
            yield from _add_queue("b")
            raise InvalidInput("from the operation")

        async with _store(url) as store:
            failures = await asyncio.gather(
                store.write(refused), store.write(raising), return_exceptions=True
            )
            assert isinstance(failures[0], DatabaseError)
            assert isinstance(failures[1], InvalidInput)
            assert await _queues(store) == []

    async def test_a_cancelled_caller_leaves_no_lock_and_no_half(self, url: str) -> None:
        def pair(number: int) -> Operation[None]:
            yield from _add_queue(f"{number}a")
            yield from query("UPDATE {leader} SET term = term + 1")
            yield from _add_queue(f"{number}b")

        async with _store(url) as store:
            for number in range(30):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(number / 10_000):
                        await store.write(lambda: pair(number))  # noqa: B023
            await store.write(lambda: pair(30))
            names = await _queues(store)
        assert "30b" in names
        assert {name[:-1] for name in names if "a" in name} == {n[:-1] for n in names if "b" in n}

    async def test_listeners_hear_what_commits_and_nothing_else(self, url: str) -> None:
        def rolled_back() -> Operation[None]:
            yield from _add_queue("a", announce=("rolled back",))
            raise InvalidInput("from the operation")

        heard: asyncio.Queue[str | None] = asyncio.Queue()
        async with _store(url) as store, asyncio.timeout(_PATIENCE):
            listening = asyncio.create_task(store.bound.driver.listen(heard.put_nowait))
            try:
                assert await heard.get() is None
                with contextlib.suppress(InvalidInput):
                    await store.write(rolled_back)
                await store.write(lambda: _add_queue("b", ("committed",)), Access.ONE_WRITE)
                assert "committed" in (await heard.get() or "")
            finally:
                listening.cancel()
                await asyncio.wait([listening])

    async def test_an_unknown_transaction_is_refused(self, url: str) -> None:
        try:
            load_driver(url).adopt(object())
        except InvalidInput:
            return
        raise AssertionError("adopt took an object that is no connection")

    async def test_two_workers_run_each_job_once_in_order_and_within_limits(self, url: str) -> None:
        runtime: Runtime[Any] = Runtime(url)
        ran: list[int] = []
        running: set[int] = set()

        @runtime.task
        async def plain(number: int) -> None:
            ran.append(number)

        @runtime.task(limits=[ConcurrencyLimit("two", 2)], unique=Unique(), max_attempts=1)
        async def limited(number: int) -> int:
            running.add(number)
            await asyncio.sleep(0)
            at_once = len(running)
            running.remove(number)
            return at_once

        async with runtime.worker(), runtime.worker(), asyncio.timeout(_PATIENCE):
            grouped = [plain.using(group="g").call(number) for number in range(20)]
            tree = plain.call(999).with_children(grouped, map(plain.call, range(20, 300)))
            root = await runtime.enqueue(tree)
            handles = await runtime.enqueue_many(limited.call(n % 10) for n in range(20))
            assert max([await handle.result() for handle in handles]) <= 2
            await root.result()
        assert len({handle.id for handle in handles}) == 10
        assert sorted(ran) == [*range(300), 999]
        assert [number for number in ran if not 20 <= number < 300] == [*range(20), 999]

    async def test_a_join_finds_rows_and_every_lock_clause_runs(self, url: str) -> None:
        def locking(clause: str) -> Operation[list[str]]:
            found = yield from query(
                "SELECT name FROM {queues} WHERE name IN {SELECT wanted FROM :batch AS batch}"
                f" {clause}",
                batch=Batch.of_rows((("wanted", str),), [("a",), ("c",)]),
            )
            return [name for (name,) in found]

        join = "SELECT name FROM :batch AS batch JOIN {queues} ON {name = wanted}"
        async with _store(url) as store:
            for name in "ab":
                await store.write(lambda: _add_queue(name))  # noqa: B023
            for clause in ("{for_update}", "{skip_locked}", "{pin}", "{skip_pinned}"):
                assert await store.write(lambda: locking(clause)) == ["a"]  # noqa: B023
            batch = Batch.of_rows((("wanted", str),), [("b",), ("c",)])
            assert [name for (name,) in await store.read(query(join, batch=batch))] == ["b"]

    async def test_a_closed_database_refuses_calls(self, url: str) -> None:
        async with _store(url) as store:
            pass
        assert await _fails(_queues(store), DatabaseUnavailable)
        assert await _fails(store.write(lambda: _add_queue("a")), DatabaseUnavailable)

    async def test_a_write_in_the_caller_is_done_whole_or_not_begun(self, url: str) -> None:
        async with _store(url) as store:
            queries = store.bound.queries(_add_queue("a"), set())
            try:
                store.database.write_in_caller(queries)
            except WouldWait:
                await store.database.run(queries, Access.TRANSACTION)
            assert await _queues(store) == ["a"]

    async def test_contending_transactions_lose_no_update(self, url: str) -> None:
        def count() -> Operation[int]:
            ((term,),) = yield from query("SELECT term FROM {leader} {for_update}")
            yield from query("UPDATE {leader} SET term = :next", next=term + 1)
            return int(term)

        async with _store(url) as one, _store(url) as other, asyncio.timeout(_PATIENCE):
            terms = await asyncio.gather(*(store.write(count) for store in (one, other) * 15))
        assert sorted(terms) == list(range(min(terms), min(terms) + 30))

    async def test_contending_producers_store_one_job_for_a_unique_key(self, url: str) -> None:
        runtimes: list[Runtime[Any]] = [Runtime(url), Runtime(url)]
        tasks = [one.task(lambda n: n, name="once", unique=Unique()) for one in runtimes]
        async with runtimes[0], runtimes[1], asyncio.timeout(_PATIENCE):
            await asyncio.gather(*(task.enqueue(n) for n in range(10) for task in tasks * 2))
            assert await runtimes[0].jobs.count() == 10

    async def test_a_lock_that_the_application_holds_is_skipped_or_reported(self, url: str) -> None:
        skip, wait = "SELECT id FROM {leader} {skip_locked}", "UPDATE {leader} SET term = 0"

        async with _store(url) as store, self.transaction(url) as tx, asyncio.timeout(_PATIENCE):
            adopted = await store.bound.adopt(tx, sync=False)
            await store.bound.write_in(adopted, query(wait), Access.TRANSACTION)
            assert await store.read(query("SELECT id FROM {leader}")), "a reader must not wait"
            if not store.bound.has_one_writer:
                assert not await store.write(lambda: query(skip))
                assert await _fails(store.write(lambda: query(wait), patient=False), Contended)
            else:
                async with contextlib.aclosing(await store.another(1, 0.1)) as hasty:
                    assert await _fails(hasty.write(lambda: query(wait)), DatabaseUnavailable)

    async def test_jobs_commit_and_roll_back_with_a_transaction(self, url: str) -> None:
        runtime: Runtime[Any] = Runtime(url)
        echo = runtime.task(lambda text: text, name="echo")
        kinds = (echo, echo.using(group="g"), echo.using(unique=Unique()))
        async with runtime, asyncio.timeout(_PATIENCE):
            with contextlib.suppress(_RollBack):
                async with self.transaction(url) as tx:
                    await runtime.enqueue_many([task.call("undone") for task in kinds], tx)
                    raise _RollBack
            async with self.transaction(url) as tx:
                handles = [await runtime.enqueue(task.call(_TEXT), tx) for task in kinds]
                assert await runtime.jobs.count() == 0
            async with runtime.worker(poll_interval=0.05):
                assert [await handle.result() for handle in handles] == [_TEXT] * 3
            assert await runtime.jobs.count() == 3

    async def test_a_job_completes_with_its_handlers_transaction(self, url: str) -> None:
        async with self.transaction(url):
            runtime: Runtime[Any] = Runtime(url)

        @runtime.task(context=True, backoff=Constant(0), max_attempts=2)
        async def work(ctx: Context[Any]) -> int:
            async with self.transaction(url) as tx:
                await ctx.complete(ctx.job.attempt, tx=tx)
                if ctx.job.attempt == 1:
                    raise _RollBack
            return 0

        async with runtime.worker(poll_interval=0.05), asyncio.timeout(_PATIENCE):
            assert await (await work.enqueue()).result() == 2

    async def test_a_workflow_runs_each_step_once_across_its_waits(self, url: str) -> None:
        runtime: Runtime[Any] = Runtime(url)
        ran: list[str] = []

        async def note(text: str) -> str:
            ran.append(text)
            return text

        @runtime.task
        async def double(number: int) -> int:
            return 2 * number

        @runtime.task(context=True)
        async def flow(ctx: Context[Any]) -> list[Any]:
            first = await ctx.step("first", note, _TEXT)
            await ctx.sleep("night", timedelta(hours=8))
            reply = await ctx.wait("reply", str)
            children = await ctx.gather("children", map(double.call, (1, 2)))
            return [first, await ctx.step("last", note, reply), *(c.value for c in children)]

        async with harness(runtime, url, now=_NOW) as test, asyncio.timeout(_PATIENCE):
            handle = await flow.enqueue()
            await test.drain()
            await runtime.jobs.signal(handle.id, "reply", "yes")
            await test.drain()
            assert ran == [_TEXT]
            await test.advance(timedelta(hours=8))
            await test.drain()
            assert await handle.result() == [_TEXT, "yes", 2, 4]
        assert ran == [_TEXT, "yes"]

    async def test_a_schedule_fires_once_a_tick_and_its_jobs_are_pruned(self, url: str) -> None:
        runtime: Runtime[Any] = Runtime(url)
        ticks: list[datetime] = []

        @runtime.task(keep=60, limits=[RateLimit("slow", 1)])
        async def tick() -> None:
            ticks.append(await runtime.database.now())

        async with harness(runtime, url, now=_NOW) as test, asyncio.timeout(_PATIENCE):
            await runtime.schedules.put("hourly", tick.call(), cron="30 * * * *")
            for minutes in (30, 0, 60, 10):
                await test.advance(timedelta(minutes=minutes))
                await test.drain()
            assert ticks == [_NOW + timedelta(minutes=minutes) for minutes in (30, 90)]
            assert await runtime.jobs.count() == 0

    async def test_failures_are_found_grouped_and_retried(self, url: str) -> None:
        runtime: Runtime[Any] = Runtime(url)

        @runtime.task(max_attempts=1)
        async def fail(name: str) -> None:
            raise ValueError('a "quoted" \\ word')

        async with runtime, asyncio.timeout(_PATIENCE):
            await runtime.enqueue_many(map(fail.call, ("Alice", "Bob")))
            await runtime.work(until_idle=True)
            (group,) = await runtime.jobs.failures()
            assert (group.count, "quoted" in repr(group)) == (2, True)
            assert [job.args for job in await runtime.jobs.list(search="aLICE")] == [
                {"name": "Alice"}
            ]
            assert await runtime.jobs.retry_many(states=["discarded"]) == 2

    async def test_a_queue_is_copied_in_and_out_with_its_ids(self, url: str) -> None:
        try:
            load_driver(url).bulk()
        except ConfigurationError as error:
            raise SkipTest(str(error)) from None
        with tempfile.TemporaryDirectory() as folder:
            urls = (f"sqlite:///{folder}/first.db", url, f"sqlite:///{folder}/last.db")
            first: Runtime[Any] = Runtime(urls[0])
            await first.enqueue_many([Call("k", {"text": _TEXT})] * 3)
            jobs = list(await first.jobs.list())
            for source, target in itertools.pairwise(urls):
                await Runtime(source).database.copy_to(target)
            last: Runtime[Any] = Runtime(urls[2])
            assert list(await last.jobs.list()) == jobs
            assert (await last.enqueue(Call("k"))).id > max(job.id for job in jobs)
