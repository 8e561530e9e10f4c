"""Where the queue's calls go in a Django project: through Django's connection, as queries do.

So a call sees and joins the caller's `atomic()`. A worker has connections of its own, as does a
call that waits for a job.
"""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from asgiref.sync import sync_to_async
from django.db import connections
from django.utils.connection import ConnectionProxy

from queue_runtime.client.connections import Connections
from queue_runtime.client.session import Session
from queue_runtime.django.database.addresses import (
    IN_MEMORY,
    credentials_of,
    has_own_credentials,
    url_of,
)
from queue_runtime.django.database.in_tests import BorrowingDriver, SharedConnection, SharingDriver
from queue_runtime.driver import Access, Credentials, Driver, anchored
from queue_runtime.errors import (
    ConfigurationError,
    DatabaseMissing,
    InvalidInput,
    JobNotFound,
    SchemaError,
)
from queue_runtime.model.row import Row
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, Reader, Work
from queue_runtime.storage.store import BoundDriver
from queue_runtime.sync import background, forms
from queue_runtime.sync.calls import waiting_call
from queue_runtime.sync.threads import in_thread, on_event_loop

T = TypeVar("T")

NOT_THE_TESTS = (
    "Django has made no test database, and a test must not touch the real one;"
    " use a TestCase, or pytest-django's `db` fixture"
)
_IN_MEMORY = (
    "Django's database is in memory; in a test, make the call inside"
    " `with queue_runtime.django.testing.harness():`"
)


def tests_are_running() -> bool:
    """Django's test runner and pytest-django both call `setup_test_environment`."""
    utils = sys.modules.get("django.test.utils")
    return utils is not None and hasattr(utils._TestState, "saved_data")


class DjangoConnections(Connections):
    mistake: str | None = None
    """What is wrong with the settings. Every call raises it, and `manage.py check` shows it."""
    shared: SharedConnection | None = None
    """The test's connection, while a harness is open."""

    def use(self, alias: str) -> None:
        self.alias = alias
        self.django: Any = ConnectionProxy(connections, alias)
        """Django's connection on whichever thread uses this."""
        self._name_at_start = connections.settings[alias]["NAME"]
        self._stand_ins: dict[object, BoundDriver] = {}

    def prepare(self, connection: Any, **signal: Any) -> None:
        """Have `atomic()` on SQLite take the write lock as it begins, unless the settings choose.

        Otherwise a block that reads and then writes fails whenever a worker commits in between.
        """
        if connection.alias == self.alias and connection.vendor == "sqlite":
            connection.transaction_mode = connection.transaction_mode or "IMMEDIATE"

    @property
    def is_test_database(self) -> bool:
        """A test runner renames the database, unless it is in memory or has the test's name."""
        entry = connections.settings[self.alias]
        renamed = entry["NAME"] != self._name_at_start or entry["NAME"] == entry["TEST"]["NAME"]
        return tests_are_running() and (renamed or self.configured_url() == IN_MEMORY)

    def configured_url(self) -> str:
        if self.mistake:
            raise ConfigurationError(self.mistake)
        url = url_of(self.django)
        return self._anchored.get(url) or self._anchored.setdefault(url, anchored(url))

    def _credentials_for(self, url: str) -> Credentials | None:
        if url == self.url and not self.password and has_own_credentials(connections[self.alias]):
            return self._ask_backend
        return super()._credentials_for(url)

    async def _ask_backend(self) -> Mapping[str, str]:
        return await in_thread(
            lambda: credentials_of(connections.create_connection(self.alias)),
            "queue-runtime-password",
        )

    def bind(self, url: str | None = None) -> BoundDriver:
        self.url = self.configured_url()
        bound = super().bind(url)
        if bound.driver.url != self.url or isinstance(bound.driver, BorrowingDriver):
            return bound
        if not (stand_in := self._stand_in_for(bound.driver)):
            return bound
        key = (self.url, self.clock, self.shared)
        return self._stand_ins.setdefault(key, replace(bound, driver=stand_in))

    def _stand_in_for(self, real: Driver) -> Driver | None:
        if self.shared:
            return SharingDriver(real, self.shared)
        if real.url == IN_MEMORY:
            return BorrowingDriver(real, self.alias, _IN_MEMORY)
        if tests_are_running() and not self.is_test_database:
            return BorrowingDriver(real, self.alias, NOT_THE_TESTS)
        return None

    def share(self, shared: SharedConnection | None) -> None:
        self.shared = shared
        self._stand_ins.clear()

    def joined(self, tx: object) -> object:
        if tx is None and self._goes_through_django():
            in_block = forms.on_callers_thread() and not self.django.get_autocommit()
            return self.django if in_block or tests_are_running() or self.url == IN_MEMORY else None
        return tx

    def or_djangos(self, tx: object) -> object:
        """Django's connection even outside `atomic()`, which saves opening another."""
        return self.django if tx is None and self._goes_through_django() else tx

    async def read(self, operation: Operation[T]) -> T:
        if not self._goes_through_django():
            return await super().read(operation)
        return await _on_djangos_thread(lambda: self._read_in(self.django, operation))

    @contextlib.asynccontextmanager
    async def reader(self) -> AsyncIterator[Reader]:
        if self._goes_through_django():
            yield self
        else:
            async with super().reader() as own:
                yield own

    async def final_row(self, id: int, timeout: float | None) -> Row:
        """Inside `atomic()`, a wait that could never end is refused."""
        if self.joined(None) is None:
            return await super().final_row(id, timeout)
        if (row := await self.read(rows.get(id))).is_final:
            return row
        holds_the_lock = forms.on_callers_thread() and not self.django.get_autocommit()
        if not (holds_the_lock and self.bind().has_one_writer):
            with contextlib.suppress(JobNotFound):
                return await super().final_row(id, timeout)
        raise InvalidInput(
            f"no worker can run job {id} until this transaction ends; wait for its result after"
            " the atomic() block, or in a test, drain the harness first"
        )

    async def _read_in(self, tx: object, operation: Operation[T]) -> T:
        bound = self.bind()
        adopted = await bound.adopt(tx, sync=True)
        await self._check_schema(bound, adopted, True)
        return await bound.run_in(adopted, operation)

    async def write(
        self, work: Work[T], tx: object = None, access: Access = Access.TRANSACTION
    ) -> T:
        if self.or_djangos(tx) is not self.django:
            return await super().write(work, tx, access)
        return await _on_djangos_thread(lambda: self._write_in(self.django, work, access))

    async def _check_schema(self, *args: Any) -> None:
        with _naming_manage_py():
            await super()._check_schema(*args)

    async def _join(self, session: Session) -> Session:
        with _naming_manage_py():
            return await super()._join(session)

    def _new_session(self, bound: BoundDriver, migrate: bool | None = None) -> Session:
        return super()._new_session(bound, False if self.shared else migrate)

    def _goes_through_django(self) -> bool:
        loop = on_event_loop()
        if forms.on_callers_thread():
            possible = loop is None  # Django refuses to block an event loop, as in a notebook
        else:
            assert loop
            possible = loop not in self._open_on() and background.kept_on(loop) is None
        # The runtime may have been opened on another database, as by `--url`.
        return possible and self.bind().driver.url == self.url

    def _open_on(self) -> list[asyncio.AbstractEventLoop]:
        return [loop for loop, session in list(self._open_sessions().items()) if session.blocks]


async def _on_djangos_thread(call: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """That is the caller's thread, or for async code the one that the async ORM uses."""
    if forms.on_callers_thread() or waiting_call():
        return await forms.in_caller(call())
    return await sync_to_async(lambda: forms.block(call()))()


@contextlib.contextmanager
def _naming_manage_py() -> Iterator[None]:
    try:
        yield
    except (SchemaError, DatabaseMissing) as error:
        raise type(error)(
            str(error).replace("queue-runtime migrate", "manage.py migrate")
        ) from None
