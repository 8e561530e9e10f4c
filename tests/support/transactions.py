"""Every kind of object that `tx=` takes, behind one interface."""

import asyncio
import inspect
import sqlite3
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, closing

import aiosqlite
import asyncpg
import psycopg
import sqlalchemy
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as sqlalchemy_asyncio

from tests.support.databases import on_citus


class Application:
    """An application's connection. `tx` is what it would pass, and nothing has run on it yet."""

    def __init__(self, tx, execute=None, commit=None, rollback=None):
        self.tx = tx
        self._execute = execute or tx.execute
        self._commit = commit or tx.commit
        self._rollback = rollback or tx.rollback

    async def run(self, fn, *args):
        result = fn(*args)
        return await result if inspect.isawaitable(result) else result

    async def execute(self, sql):
        await self.run(self._execute, sql)

    async def commit(self):
        await self.run(self._commit)

    async def rollback(self):
        await self.run(self._rollback)

    async def enqueue_many(self, runtime, calls):
        return await runtime.enqueue_many(calls, tx=self.tx)


class SyncApplication(Application):
    async def enqueue_many(self, runtime, calls):
        return await self.run(runtime.enqueue_many_sync, calls, self.tx)


class DjangoApplication(SyncApplication):
    """Django refuses to run on an event loop, so all of it happens on one other thread."""

    def __init__(self, db, thread):
        self._db = db
        self._thread = thread

    async def run(self, fn, *args):
        return await asyncio.wrap_future(self._thread.submit(fn, *args))

    def begin(self):
        from django.db import transaction

        self.tx = django_connection(self._db)
        self._atomic = transaction.atomic(self.tx.alias)
        self._atomic.__enter__()

    def _execute(self, sql):
        with self.tx.cursor() as cursor:
            cursor.execute(sql)

    def _commit(self):
        self._atomic.__exit__(None, None, None)

    def _rollback(self):
        self._atomic.__exit__(RuntimeError, RuntimeError(), None)


def django_connection(db):
    """This thread's connection to the database, under a new alias."""
    import django
    from django.conf import settings
    from django.db import connections

    if not settings.configured:
        settings.configure(USE_TZ=True)
        django.setup()
    if db.name == "sqlite":
        config = {"ENGINE": "django.db.backends.sqlite3", "NAME": db.path}
    else:
        options = psycopg.conninfo.conninfo_to_dict(db.dsn, options=f"-c search_path={db.schema}")
        name = options.pop("dbname")
        config = {"ENGINE": "django.db.backends.postgresql", "NAME": name, "OPTIONS": options}
    alias = uuid.uuid4().hex
    connections.settings[alias] = connections.configure_settings({"default": config})["default"]
    return connections[alias]


def connect_asyncpg(db, connect=asyncpg.connect, **options):
    return connect(db.dsn, server_settings={"search_path": db.schema}, **options)


def connect_psycopg_async(db, **options):
    return psycopg.AsyncConnection.connect(db.dsn, options=f"-c search_path={db.schema}", **options)


def connect_psycopg2(db):
    """Its rows are dictionaries, as many applications have them."""
    import psycopg2.extras

    options = f"-c search_path={db.schema}"
    return psycopg2.connect(db.dsn, options=options, cursor_factory=psycopg2.extras.RealDictCursor)


def sqlalchemy_engine(db, driver, **options):
    """The driver "psycopg_async" is psycopg under an async engine."""
    if db.name == "sqlite":
        url, arguments = f"sqlite+{driver}:///{db.path}", {}
    else:
        url = sqlalchemy.make_url(db.dsn).set(drivername=f"postgresql+{driver}")
        arguments = {"options": f"-c search_path={db.schema}"}
        if driver == "asyncpg":
            arguments = {"server_settings": {"search_path": db.schema}}
    is_sync = driver in ("pysqlite", "psycopg", "psycopg2")
    create = sqlalchemy.create_engine if is_sync else sqlalchemy_asyncio.create_async_engine
    return create(url, connect_args=arguments, poolclass=sqlalchemy.NullPool, **options)


async def _sqlalchemy(stack, db, driver, form, **options):
    engine = sqlalchemy_engine(db, driver, **options)
    if isinstance(engine, sqlalchemy.Engine):
        cls, session, scoped = SyncApplication, orm.Session, orm.scoped_session
    else:
        cls, session = Application, sqlalchemy_asyncio.AsyncSession
        scoped = sqlalchemy_asyncio.async_scoped_session
    if form == "connection":
        tx = engine.connect() if cls is SyncApplication else await engine.connect()
    else:
        tx = session(engine) if form == "session" else scoped(lambda: session(engine), lambda: 1)
    app = cls(tx, lambda sql: tx.execute(sqlalchemy.text(sql)))
    stack.push_async_callback(app.run, tx.close)
    return app


async def _asyncpg(stack, db, pooled=False):
    if pooled:
        pool = await connect_asyncpg(db, asyncpg.create_pool, min_size=1, max_size=1)
        stack.callback(pool.terminate)
        connection = await pool.acquire()
    else:
        connection = await connect_asyncpg(db)
        stack.callback(connection.terminate)
    transaction = connection.transaction()
    await transaction.start()
    return Application(connection, None, transaction.commit, transaction.rollback)


async def _django(stack, db):
    app = DjangoApplication(db, stack.enter_context(ThreadPoolExecutor(1)))
    await app.run(app.begin)
    stack.push_async_callback(app.run, app.tx.close)
    return app


async def _open(stack, db, kind, *details, **options):
    if kind == "sqlalchemy":
        return await _sqlalchemy(stack, db, *details, **options)
    if kind == "asyncpg":
        return await _asyncpg(stack, db, pooled=bool(details))
    if kind == "django":
        return await _django(stack, db)
    if kind == "sqlite3":
        return SyncApplication(stack.enter_context(closing(sqlite3.connect(db.path, **options))))
    if kind == "psycopg":
        return SyncApplication(stack.enter_context(closing(db.connect())))
    if kind == "psycopg2":
        connection = stack.enter_context(closing(connect_psycopg2(db)))
        return SyncApplication(connection, lambda sql: connection.cursor().execute(sql))
    if kind == "aiosqlite":
        connection = await aiosqlite.connect(db.path, **options)
    else:
        connection = await connect_psycopg_async(db, **options)
    stack.push_async_callback(connection.close)
    return Application(connection)


@asynccontextmanager
async def application(db, kind=None, **options):
    """One of `KINDS[db.name]`, by default the database's usual async connection."""
    kind = kind or {"sqlite": "aiosqlite", "postgres": "asyncpg"}[db.name]
    async with AsyncExitStack() as stack:
        yield await _open(stack, db, *kind.split("-"), **options)


def _through_sqlalchemy(*drivers):
    forms = ("connection", "session", "scoped")
    return [f"sqlalchemy-{driver}-{form}" for driver in drivers for form in forms]


KINDS = {
    "sqlite": ["sqlite3", "aiosqlite", "django", *_through_sqlalchemy("pysqlite", "aiosqlite")],
    "postgres": [
        *("asyncpg", "asyncpg-pooled", "psycopg", "psycopg_async", "psycopg2", "django"),
        "sqlalchemy-psycopg2-session",
        *_through_sqlalchemy("asyncpg", "psycopg", "psycopg_async"),
    ],
}


def someone_waits(db):
    """Whether one of the runtime's Postgres connections is waiting for a lock."""
    if on_citus():  # the wait is on the schema's node
        return db.sql("SELECT 1 FROM citus_lock_waits WHERE blocked_statement ~ ?", db.schema)
    return db.sql(
        "SELECT 1 FROM pg_stat_activity WHERE application_name = ? AND wait_event_type = 'Lock'",
        db.schema,
    )
