"""`runtime.database`: the schema, and the health of the database itself."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from datetime import datetime
from functools import partial

from queue_runtime.client.connections import Connections
from queue_runtime.client.events import logger
from queue_runtime.driver import Access, Statement, is_temporary, load_driver, redact, url_text
from queue_runtime.errors import ConfigurationError, DatabaseMissing, SchemaError
from queue_runtime.operations.admin import checks
from queue_runtime.operations.admin.checks import Finding
from queue_runtime.operations.jobs.before_commit import with_effects
from queue_runtime.operations.workers import activity
from queue_runtime.operations.workers.activity import Activity, TaskActivity
from queue_runtime.storage import copier, migrations
from queue_runtime.storage.migrations import SchemaStatus
from queue_runtime.storage.migrator import Migrator
from queue_runtime.storage.notifier import Notifier
from queue_runtime.storage.operation import Operation, clock
from queue_runtime.storage.store import BoundDriver, Store
from queue_runtime.sync.forms import sync_form, to_loop
from queue_runtime.values import (
    Duration,
    check_int,
    check_name,
    check_queue,
    moment,
    refuse,
    seconds,
)


class DatabaseAdmin:
    def __init__(self, connections: Connections) -> None:
        self._connections = connections

    @property
    def url(self) -> str:
        """The URL in use, without its password."""
        return redact(self._connections.bind().driver.url)

    async def status(self) -> SchemaStatus:
        """The schema's version. This never creates or changes anything."""
        try:
            async with self._unchecked(create=False) as store:
                return await store.read(migrations.full_status())
        except DatabaseMissing:
            return migrations.status_at(self._connections.bind().driver.dialect, 0)

    status_sync = sync_form(status)

    async def migrate(
        self, *, to: int | None = None, progress: Callable[[str], object] | None = None
    ) -> SchemaStatus:
        """Apply what is pending, even with `migrate=False`. Gives the status from before.

        It stops at version `to`, and returns once the indexes are built. `progress` is given a
        sentence for each step and each wait, which otherwise go to the log.
        """
        target = migrations.target(self._connections.bind().driver.dialect, to)
        async with self._unchecked(create=True) as store:
            before = await store.read(migrations.full_status())
            if to is not None and to < before.version:
                raise SchemaError(
                    f"the schema is already at version {before.version}, and cannot go back to"
                    f" {to}; no migration goes down, so restore a backup instead"
                )
            migrator = Migrator(store, progress)
            await migrator.change_tables(target)
            await migrator.build_indexes()
            return before

    migrate_sync = sync_form(migrate)

    async def copy_to(
        self,
        url: str,
        *,
        keep_source_open: bool = False,
        progress: Callable[[str], object] | None = None,
    ) -> dict[str, int]:
        """Copy the whole queue, with its ids, into a database that has no jobs. Gives row counts.

        This database must have no live workers. Afterwards it refuses workers and producers until
        `reopen`, unless `keep_source_open`. Nothing can open the other one until the copy has been
        verified. After any failure, call this again.
        """
        if is_temporary(url_text(url)):
            raise ConfigurationError("a copy in a :memory: database would end with this call")
        target = BoundDriver(load_driver(url_text(url)), with_effects, notify=False)
        async with (
            self._unchecked(create=False, timeout=copier.TIMEOUT) as ours,
            _store_on(target, create=True, timeout=copier.TIMEOUT) as theirs,
        ):
            copy = copier.Copier(ours, theirs, progress or partial(logger.info, "%s"))
            return await copy.run(close_source=not keep_source_open)

    copy_to_sync = sync_form(copy_to)

    async def reopen(self) -> bool:
        """Let a queue that `copy_to` has closed be used again. Gives whether it was closed."""
        async with self._unchecked(create=False) as store:
            return await store.write(copier.Tables(store).reopen)

    reopen_sync = sync_form(reopen)

    def migration_sql(
        self, after: int = 0, *, to: int | None = None, online: bool = False
    ) -> Sequence[str]:
        """The statements that take the schema from version `after` to `to`, or the latest. No I/O.

        They run in one transaction, which stops the queue while it builds indexes. The `online`
        form does not stop it. That has its own BEGIN and COMMIT, so run it outside a transaction.
        """
        driver = self._connections.bind().driver
        # A new driver, since one that has met a server may have adapted its SQL to it.
        dialect = load_driver(driver.url, schema=driver.schema).dialect
        form = migrations.online_script if online else migrations.script
        statements = form(dialect, check_int(after, "after", 0), migrations.target(dialect, to))
        return [dialect.render(sql, {}).sql for sql in statements]

    async def now(self) -> datetime:
        """The database's clock, which decides what is due."""
        return moment(await self._connections.read(clock()))

    now_sync = sync_form(now)

    async def activity(self, minutes: int = 60, *, queue: str | None = None) -> Sequence[Activity]:
        """Attempts per minute, oldest first, for up to a day."""
        queue = None if queue is None else check_queue(queue)
        return await self._connections.read(
            activity.recent(check_int(minutes, "minutes", 1, 1440), queue)
        )

    activity_sync = sync_form(activity)

    async def task_activity(
        self, minutes: int = 15, *, kinds: Iterable[str] | None = None, history: bool = False
    ) -> Sequence[TaskActivity]:
        """Each task's figures for the last `minutes`, up to a day, and for the day before those.

        Past an hour the period is counted in tens of minutes, and past six hours in hours.
        """
        if isinstance(kinds, str):
            raise refuse("kinds", "a list", kinds)
        names = None if kinds is None else [check_name(kind, "kind") for kind in kinds]
        read = activity.of_tasks(check_int(minutes, "minutes", 1, 1440), names, history)
        return await self._connections.read(read)

    task_activity_sync = sync_form(task_activity)

    async def warnings(self) -> Sequence[str]:
        """Known risks of this installation, and what is slowing it down now."""
        async with self._unchecked(create=False) as store:
            return await _warnings(store, with_risks=True)

    warnings_sync = sync_form(warnings)

    async def check(self, *, thorough: bool = False) -> Sequence[Finding]:
        """What stops or slows jobs now, problems first. It is cheap enough to poll.

        `thorough` reads every waiting job instead of a sample, and adds the installation's risks.
        """
        async with self._connections.session() as session:
            store = session.store
            warnings = await _warnings(store, with_risks=thorough)
            findings = [Finding("database", "warning", warning) for warning in warnings]
            findings += await store.read(checks.examine(thorough))
            findings += await store.read(checks.examine_tasks())
        return sorted(findings, key=lambda finding: finding.state != "problem")

    check_sync = sync_form(check)

    async def notification_delay(self, timeout: Duration = 2) -> float | None:
        """The seconds that a notification takes to arrive. None means that workers must poll."""
        topic, arrived = f"probe:{secrets.token_hex(4)}", asyncio.Event()

        def probe() -> Operation[None]:
            yield Statement("", announce=[topic])

        async with self._connections.session() as session:
            outsider = Store(session.bound, session.store.database, Notifier())
            loop = asyncio.get_running_loop()
            session.listener.start()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds(timeout, "timeout")):
                    await session.listener.listening.wait()
                    with session.store.notifier.subscribed(topic, arrived.set):
                        sent = loop.time()
                        await outsider.write(probe, Access.TRANSACTION)
                        await arrived.wait()
                    return loop.time() - sent
        return None

    notification_delay_sync = sync_form(notification_delay)

    def _unchecked(
        self, create: bool, timeout: float | None = None
    ) -> contextlib.AbstractAsyncContextManager[Store]:
        return _store_on(self._connections.bind(), create, timeout or self._connections.timeout)


@contextlib.asynccontextmanager
async def _store_on(
    bound: BoundDriver, create: bool, timeout: float | None
) -> AsyncIterator[Store]:
    """A connection that does not mind which schema it finds."""
    await to_loop()
    database = await bound.driver.open(size=1, timeout=timeout, create=create)
    async with contextlib.aclosing(Store(bound, database, Notifier())) as store:
        yield store


async def _warnings(store: Store, *, with_risks: bool) -> list[str]:
    driver = store.bound.driver
    slowdowns = await driver.slowdowns(store.database)
    risks = driver.risks() if with_risks else []
    return [*risks, *slowdowns, *await store.read(_unfinished_upgrade())]


def _unfinished_upgrade() -> Operation[list[str]]:
    try:
        status = yield from migrations.full_status()
    except SchemaError as error:
        return [str(error)]
    return [
        f"the index {name} is not built yet, which slows workers; run `queue-runtime migrate`"
        for name in status.unbuilt
    ]
