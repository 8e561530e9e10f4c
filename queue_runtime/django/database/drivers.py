"""Drivers for tests, where connections of the queue's own would see too little or too much."""

import asyncio
import copy
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NoReturn, TypeVar

from queue_runtime.django.database.addresses import IN_MEMORY
from queue_runtime.django.database.shared_connection import SharedConnection
from queue_runtime.driver import (
    Access,
    Adopted,
    Database,
    Driver,
    Placeholder,
    Queries,
    Rows,
    SyncTransaction,
)
from queue_runtime.errors import ConfigurationError

T = TypeVar("T")


def transaction_of(connection: Any) -> SyncTransaction:
    """Django's connection, which is known to lead to the queue's database."""

    def execute(sql: str, args: Sequence[Any]) -> Rows:
        with connection.cursor() as cursor:
            cursor.execute(sql, args)
            return cursor.fetchall() if cursor.description else []

    alone = connection.get_autocommit() and not connection.in_atomic_block
    return SyncTransaction(execute, Placeholder.FORMAT, alone, connection.connection)


class BorrowingDriver(Driver):
    """It works only through Django's connection. `reason` says why it opens none of its own."""

    def __init__(self, real: Driver, alias: str, reason: str = "") -> None:
        super().__init__(real.url, schema=real.schema)
        self.dialect = real.dialect
        self._real, self._alias, self._reason = real, alias, reason

    async def open(self, *, size: int, timeout: float | None, create: bool) -> Database:
        raise ConfigurationError(f"this call needs a connection of its own, but {self._reason}")

    async def listen(self, deliver: Callable[[str | None], None]) -> NoReturn:
        raise NotImplementedError("it is never open")

    def adopt(self, tx: object) -> Adopted:
        if self.url == IN_MEMORY and getattr(tx, "alias", None) == self._alias:
            return transaction_of(tx)  # the real driver tells databases apart by their files
        return self._real.adopt(tx)


class SharingDriver(BorrowingDriver):
    """Each connection that it opens is the test's."""

    def __init__(self, real: Driver, shared: SharedConnection) -> None:
        super().__init__(real, shared.wrapper.alias)
        self._shared = shared
        self.dialect = copy.copy(real.dialect)
        vars(self.dialect)["placeholder"] = Placeholder.FORMAT

    async def open(self, *, size: int, timeout: float | None, create: bool) -> Database:
        return _SharedDatabase(self._shared)

    async def listen(self, deliver: Callable[[str | None], None]) -> NoReturn:
        """Nothing commits in a test, so the database itself announces nothing."""
        listener = partial(asyncio.get_running_loop().call_soon_threadsafe, deliver, None)
        self._shared.listeners.append(listener)
        try:
            deliver(None)
            while True:
                await asyncio.Event().wait()
        finally:
            self._shared.listeners.remove(listener)


class _SharedDatabase(Database):
    def __init__(self, shared: SharedConnection) -> None:
        self._shared = shared
        self._thread = ThreadPoolExecutor(1, "queue-runtime-test")

    async def run(self, queries: Queries[T], access: Access) -> T:
        return await asyncio.wrap_future(self._thread.submit(self._shared.run, queries, access))

    async def close(self) -> None:
        """It waits for what is under way, which must not reach into the next test."""
        ended = self._thread.submit(lambda: None)
        self._thread.shutdown(wait=False)
        await asyncio.wrap_future(ended)
