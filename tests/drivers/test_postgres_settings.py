"""Settings that come from outside the URL: libpq's files and variables, the role, the session."""

import traceback
from contextlib import closing

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

from queue_runtime import Call, ConfigurationError, Context, InvalidInput, Runtime
from queue_runtime.driver import Access, Query, load_driver
from queue_runtime_drivers.postgres.address import Address
from tests.support import databases
from tests.support.cluster import free_port
from tests.support.transactions import application
from tests.support.waiting import soon

pytestmark = pytest.mark.direct


@pytest.fixture
def services(tmp_path, monkeypatch):
    monkeypatch.setenv("PGSERVICEFILE", str(file := tmp_path / "services.conf"))
    monkeypatch.setenv("PGSYSCONFDIR", str(tmp_path))
    file.touch()
    return file


def entry(name, **keywords):
    return f"[{name}]\n" + "".join(f"{key}={value}\n" for key, value in keywords.items())


def by_search_path(db):
    return f"{db.dsn}{'&' if '?' in db.dsn else '?'}options=-csearch_path%3D{db.schema}"


@pytest.mark.parametrize("named_in", ["keywords", "url", "environment", "system file"])
async def test_a_service_gives_all_of_its_settings(postgres, services, monkeypatch, named_in):
    await postgres.runtime().enqueue(Call("k"))
    keywords = conninfo_to_dict(postgres.dsn) | {"options": f"-c search_path={postgres.schema}"}
    file = services.with_name("pg_service.conf") if named_in == "system file" else services
    file.write_text(f"# ours\n{entry('app2', port=1)}\n{entry('app', **keywords)}[last]\nport=2")
    url = "service=app" if named_in == "keywords" else "postgresql://?service=app"
    if named_in == "environment":
        monkeypatch.setenv("PGSERVICE", "app")
        url = "postgresql://"
    assert await Runtime(url, migrate=False).jobs.count() == 1


def test_the_url_beats_the_service_which_beats_the_environment(services, monkeypatch):
    services.write_text(entry("app", user="a", password="50%(x)s #1", application_name="b"))
    monkeypatch.setenv("PGAPPNAME", "c")
    monkeypatch.setenv("PGOPTIONS", "-c jit=off")
    assert Address.parse("service=app user=u").options == {
        "user": "u",
        "password": "50%(x)s #1",
        "application_name": "b",
        "options": "-c jit=off",
    }


def test_no_security_setting_is_dropped_wherever_it_is_given(services, monkeypatch):
    services.write_text(entry("bound", channel_binding="require") + entry("no", sslmode="disable"))
    assert Address.parse("service=bound").options["sslmode"] == "verify-full"
    assert Address.parse("postgresql://?service=no&ssl=require").options["sslmode"] == "require"
    monkeypatch.setenv("PGCHANNELBINDING", "require")
    assert Address.parse("dbname=d").options["sslmode"] == "verify-full"
    monkeypatch.setenv("PGREQUIREAUTH", "scram-sha-256")
    with pytest.raises(ConfigurationError, match="cannot enforce require_auth"):
        Address.parse("dbname=d")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[ap]\ndbname=d", "'app' is not defined in"),
        ("[app]\npassword=hun\nter2", "line 3 of"),
        ("[app]\nhunter2=x", "line 2 of"),
        (None, "cannot be read"),
    ],
)
def test_a_service_that_cannot_be_read_is_refused(services, text, cause):
    services.write_text(text) if text else services.unlink()
    with pytest.raises(ConfigurationError, match=cause) as raised:
        load_driver("service=app")
    assert "ter2" not in "".join(traceback.format_exception(raised.value))


async def test_failures_are_grouped_without_standard_conforming_strings(postgres):
    runtime = Runtime(f"{postgres.url}&standard_conforming_strings=off")

    @runtime.task(max_attempts=1)
    async def fail() -> None:
        raise ValueError('a "quoted" \\ word')

    await fail.enqueue()
    await runtime.work(until_idle=True)
    (found,) = await runtime.jobs.failures()
    assert [found] == list(await postgres.runtime().jobs.failures())
    assert "quoted" in repr(found)


@pytest.mark.parametrize("limit", ["statement_timeout", "lock_timeout", "transaction_timeout"])
async def test_the_servers_time_limits_hold_except_for_an_index_build(postgres, limit):
    if not postgres.sql("SELECT 1 FROM pg_settings WHERE name = ?", limit):
        pytest.skip("this Postgres has no such setting")

    def show():
        return (yield Query(f"SHOW {limit}"))[0][0]

    driver = load_driver(f"{postgres.url}&{limit}=7s")
    usual, long = [await driver.open(size=1, timeout=t, create=True) for t in (60, 86400)]
    try:
        for access in (Access.ONE_WRITE, Access.TRANSACTION) * 2:  # they share one connection
            assert await usual.run(show(), access) == "7s"
            assert await long.run(show(), access) in ("0", "86401s")
    finally:
        await usual.close()
        await long.close()


@pytest.fixture
async def neighbour(postgres):
    """A second queue in the same database."""
    other = databases.Postgres()
    for db in (postgres, other):
        await db.runtime().database.migrate()
    yield other
    other.drop()


@pytest.mark.parametrize("kind", ["asyncpg", "psycopg", "django"])
async def test_a_transactions_search_path_never_chooses_the_queue(postgres, neighbour, kind):
    async with application(neighbour, kind) as app:
        await app.enqueue_many(Runtime(by_search_path(postgres)), [Call("k")])
        await app.commit()
    assert [await db.runtime().jobs.count() for db in (postgres, neighbour)] == [1, 0]


async def test_a_job_is_completed_in_its_own_queue_whatever_the_search_path(postgres, neighbour):
    runtime = Runtime(by_search_path(postgres))

    @runtime.task(context=True, max_attempts=1)
    def pay(ctx: Context) -> None:
        with neighbour.connect() as connection:
            ctx.complete_sync(tx=connection)

    await neighbour.runtime().enqueue(Call("theirs"))
    async with runtime.worker():
        await soon((await pay.enqueue()).result())
    assert neighbour.sql("SELECT state FROM queue_runtime_jobs") == [("available",)]


async def test_a_runtime_that_cannot_learn_its_schema_does_not_guess(postgres, neighbour):
    with closing(psycopg.connect(by_search_path(neighbour))) as connection:
        runtime = Runtime(f"postgresql://127.0.0.1:{free_port()}/{connection.info.dbname}")
        with pytest.raises(InvalidInput, match="give it schema="):
            runtime.enqueue_sync(Call("k"), connection)


async def test_a_role_is_assumed_directly_and_through_a_pooler(server, pooler):
    role = f'{server.schema} "owner"'
    quoted = '"' + role.replace('"', '""') + '"'
    server.sql(f"CREATE ROLE {quoted}")
    server.sql(f"CREATE SCHEMA {server.schema} AUTHORIZATION {quoted}")

    def who():
        return (yield Query("SELECT CAST(current_user AS text)"))[0][0]

    async def users(url):
        database = await load_driver(url).open(size=1, timeout=None, create=True)
        try:
            return {await database.run(who(), access) for access in Access}
        finally:
            await database.close()

    pooled = pooler(pool_mode="transaction", default_pool_size=1)
    for url in (pooled, server.url):
        runtime = Runtime(f"{url}&role={role}")
        ping = runtime.task(lambda: "pong", name="ping")
        async with runtime.worker(poll_interval=0.05):
            assert await soon((await ping.enqueue()).result()) == "pong"
        assert await users(f"{url}&role={role}") == {role}
        assert await users(url) == {"postgres"}
    owners = "SELECT DISTINCT tableowner FROM pg_tables WHERE schemaname = ?"
    assert server.sql(owners, server.schema) == [(role,)]
