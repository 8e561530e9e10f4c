"""`tx=` must lead to the runtime's database, since a job in another would never run."""

import sqlite3
from contextlib import closing
from importlib.util import find_spec

import asyncpg
import pytest
from sqlalchemy import Column, Integer, MetaData, Table, orm
from sqlalchemy.ext.asyncio import AsyncSession

from queue_runtime import Call, InvalidInput, Runtime
from tests.support import databases
from tests.support.cluster import Cluster, free_port
from tests.support.processes import output_of
from tests.support.transactions import application, connect_asyncpg, sqlalchemy_engine
from tests.support.waiting import eventually

pytestmark = pytest.mark.no_tables

KINDS = ["asyncpg", "psycopg", "psycopg2", "django", "sqlalchemy-psycopg_async-session"]
ORDERS, USERS = (Table(name, MetaData(), Column("id", Integer)) for name in ("orders", "users"))


async def test_a_connection_to_the_other_kind_of_database_is_refused(sqlite, postgres):
    for ours, theirs, kinds in (
        (sqlite, postgres, ["asyncpg", "psycopg2", "django", "sqlalchemy-asyncpg-session"]),
        (postgres, sqlite, ["sqlite3", "aiosqlite", "django", "sqlalchemy-pysqlite-connection"]),
    ):
        for kind in kinds:
            async with application(theirs, kind) as app:
                with pytest.raises(InvalidInput, match=f"(?i)to {theirs.name}, but .* {ours.name}"):
                    await app.enqueue_many(ours.runtime(), [Call("k")])


async def test_a_connection_to_another_sqlite_file_is_refused(sqlite, tmp_path):
    for path, named in ((tmp_path / "other.db", "other.db"), (":memory:", "a memory database")):
        refused = pytest.raises(InvalidInput, match=f"{named}, but the runtime uses")
        with closing(sqlite3.connect(path)) as connection, refused:
            await sqlite.runtime().enqueue(Call("k"), connection)


@pytest.mark.direct
async def test_another_database_or_server_that_has_the_tables_is_refused(postgres, monkeypatch):
    with Cluster(fsync="off") as cluster:
        cluster.run("createdb", "-h", cluster.folder, "-p", str(cluster.port), "-Upostgres", "shop")
        monkeypatch.setenv(databases.POSTGRES_URL, cluster.url)
        theirs = databases.Postgres()
        await theirs.runtime().database.migrate()
        for url, found in (
            (cluster.url.removesuffix("postgres") + "shop", "the database 'postgres', but"),
            (postgres.dsn, "database 'postgres'"),
        ):
            for kind in KINDS:
                async with application(theirs, kind) as app:
                    runtime = Runtime(url, schema=theirs.schema)
                    for _ in range(2):
                        with pytest.raises(InvalidInput, match=found):
                            await app.enqueue_many(runtime, [Call("k")])
                    await app.commit()
        async with postgres.runtime() as runtime, application(theirs) as app:
            with pytest.raises(InvalidInput, match="must share one database"):
                await app.enqueue_many(runtime, [Call("k")])
        assert theirs.sql("SELECT * FROM queue_runtime_jobs") == []


async def test_a_connection_is_checked_once_however_often_its_pool_lends_it(postgres):
    statements = []

    async def log(connection):
        connection.add_query_logger(lambda logged: statements.append(logged.query))

    pool = connect_asyncpg(postgres, asyncpg.create_pool, min_size=1, max_size=1, init=log)
    async with postgres.runtime() as runtime, pool:
        for _ in range(3):
            async with pool.acquire() as connection:
                await runtime.enqueue(Call("k"), connection)
    await eventually(lambda: sum("INSERT" in sql for sql in statements) == 3)
    assert sum("current_database" in sql for sql in statements) == 1


async def test_a_runtime_that_cannot_connect_checks_the_name_alone(postgres):
    await postgres.runtime().database.migrate()
    nowhere = f"postgresql://127.0.0.1:{free_port()}"
    with closing(postgres.connect()) as connection:
        with pytest.raises(InvalidInput, match="must share one database"):
            Runtime(f"{nowhere}/other", schema=postgres.schema).enqueue_sync(Call("k"), connection)
        runtime = Runtime(f"{nowhere}/{connection.info.dbname}", schema=postgres.schema)
        runtime.enqueue_sync(Call("k"), connection)
        connection.commit()
    assert await postgres.runtime().jobs.count() == 1


@pytest.mark.parametrize("db", ["postgres"], indirect=True)
async def test_greenlets_can_be_the_first_to_use_a_runtime(db, runtime, processes, missing):
    if not find_spec("gevent"):
        missing("gevent is not installed")
    source = """if True:
        from gevent import monkey; monkey.patch_all()
        import gevent, psycopg, queue_runtime, sys
        runtime = queue_runtime.Runtime()

        def enqueue(connection):
            with connection:
                runtime.enqueue_sync(queue_runtime.Call("k"), connection)

        connections = [psycopg.connect(sys.argv[1]) for _ in range(10)]
        gevent.joinall([gevent.spawn(enqueue, c) for c in connections], raise_error=True)
    """
    await output_of(await processes.python("-c", source, db.dsn, cold=True))
    assert await runtime.jobs.count() == 10


async def test_a_session_whose_binds_are_one_engine_uses_it(db, runtime):
    drivers = ("pysqlite", "aiosqlite") if db.name == "sqlite" else ("psycopg", "asyncpg")
    engine, async_engine = (sqlalchemy_engine(db, driver) for driver in drivers)
    scoped = orm.scoped_session(orm.sessionmaker(binds={ORDERS: engine, USERS: engine}))
    for session in (scoped, scoped()):
        runtime.enqueue_sync(Call("undone"), session)
        session.close()
    async with AsyncSession(binds={ORDERS: async_engine}) as session:
        await runtime.enqueue(Call("kept"), session)
        await session.commit()
    assert [job.kind for job in await runtime.jobs.list()] == ["kept"]


async def test_a_session_with_several_engines_or_none_is_told_what_to_pass(sqlite):
    ours, other = (sqlalchemy_engine(sqlite, "pysqlite") for _ in range(2))
    with pytest.raises(InvalidInput, match="a session with no engines"):
        await sqlite.runtime().enqueue(Call("k"), AsyncSession())
    with orm.Session(binds={ORDERS: ours, USERS: other}) as session:
        with pytest.raises(InvalidInput, match=r"2 engines .* session.connection"):
            sqlite.runtime().enqueue_sync(Call("k"), session)
        sqlite.runtime().enqueue_sync(Call("k"), session.connection(bind_arguments={"bind": ours}))
        session.commit()
    assert await sqlite.runtime().jobs.count() == 1
