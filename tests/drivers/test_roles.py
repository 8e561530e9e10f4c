"""A Postgres role that may read and write rows, and do nothing else."""

import re
import secrets

import psycopg
import pytest

from queue_runtime import (
    ConcurrencyLimit,
    Constant,
    Context,
    DatabaseError,
    Runtime,
    SchemaError,
    Unique,
)
from tests.support.waiting import eventually, soon


@pytest.fixture
def role(postgres):
    """The role's name, and its URL. It leads straight to the server: no pooler knows the role."""
    name, password = f"{postgres.schema}_role", secrets.token_hex(8)
    postgres.sql(f"CREATE ROLE {name} LOGIN PASSWORD '{password}'")
    dsn = re.sub(r"://([^/]*@)?", f"://{name}:{password}@", postgres.dsn, count=1)
    yield name, dsn
    postgres.sql(f"DROP OWNED BY {name}")
    postgres.sql(f"DROP ROLE {name}")


@pytest.mark.parametrize("migrate", [True, False])
async def test_a_role_without_ddl_rights_works_on_a_migrated_database(postgres, role, migrate):
    name, dsn = role
    await postgres.runtime().database.migrate()
    schema = postgres.schema
    postgres.sql(f"GRANT USAGE ON SCHEMA {schema} TO {name}")
    postgres.sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {name}")
    postgres.sql(f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA {schema} TO {name}")
    with pytest.raises(psycopg.errors.InsufficientPrivilege), psycopg.connect(dsn) as connection:
        connection.execute(f"CREATE TABLE {schema}.more (id integer)")
    runtime = Runtime(postgres.url_through(dsn), migrate=migrate)

    @runtime.task(context=True, limits=[ConcurrencyLimit("one", 1)], backoff=Constant(0.01))
    async def part(ctx: Context, number: int) -> int:
        stored = await ctx.step("only", lambda: number)
        if ctx.job.attempt == 1:
            raise ValueError("once")
        return stored

    @runtime.task(context=True, keep=0.01)
    async def total(ctx: Context) -> None:
        parts = await ctx.gather("parts", [part.using(group="g").call(n) for n in (1, 2)])
        totals.append(sum(child.value for child in parts))

    async def ran_and_was_pruned():
        return totals and not await runtime.jobs.count()

    totals = []
    async with runtime.worker(poll_interval=0.05):
        await runtime.schedules.put("yearly", total.call(), cron="@yearly")
        await runtime.schedules.trigger("yearly")
        await eventually(ran_and_was_pruned)
        await runtime.queues.pause("other")
        assert await soon((await part.using(unique=Unique()).enqueue(7)).result()) == 7
        assert await runtime.workers.leader()
        await runtime.database.warnings()
    assert totals == [3]


async def test_such_a_role_is_told_what_is_wrong_before_the_database_is_migrated(postgres, role):
    url = postgres.url_through(role[1])
    with pytest.raises(DatabaseError, match=r"could not create .* permission denied"):
        await Runtime(url).jobs.count()
    with pytest.raises(SchemaError, match="queue-runtime migrate"):
        await Runtime(url, migrate=False).jobs.count()
