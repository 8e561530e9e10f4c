"""The tests that every driver must pass."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Any

from queue_runtime.api.runtime import Runtime
from queue_runtime.driver import Access, Batch, Statement, load_driver
from queue_runtime.errors import DatabaseError, InvalidInput
from queue_runtime.model.limits import ConcurrencyLimit
from queue_runtime.model.unique import Unique
from queue_runtime.operations.jobs.before_commit import with_effects
from queue_runtime.storage import migrations, rows
from queue_runtime.storage.notifier import Notifier
from queue_runtime.storage.operation import Operation, clock, query
from queue_runtime.storage.store import BoundDriver, Store
from queue_runtime.values import moment

_PATIENCE = 30
_TEXT = "'; -- %s ? $1 :name {jobs} \\ \" \n \N{SNOWMAN} \N{GRINNING FACE}"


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


class DriverConformance:
    """Subclass this as `Test...`, with a pytest fixture `url` that names an empty database."""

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
