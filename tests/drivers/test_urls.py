import asyncio
import threading
import traceback

import pytest

from queue_runtime import Call, ConfigurationError, DatabaseError, QueueError, Runtime
from queue_runtime_drivers.postgres.address import Address
from tests.support.cluster import free_port


@pytest.mark.parametrize(
    "url", ["sqlite:///{name}", "sqlite:///{path}", "sqlite+aiosqlite:///{path}"]
)
async def test_sqlite_urls_follow_sqlalchemy(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "my jobs #1.db"
    await Runtime(url.format(name=path.name, path=path)).enqueue(Call("kind"))
    assert path.exists()


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+asyncpg", "postgresql+psycopg"])
async def test_postgres_urls_work_as_providers_print_them(postgres, scheme):
    extras = "&connect_timeout=10&channel_binding=prefer&keepalives=1&keepalives_idle=30&ssl=prefer"
    url = scheme + postgres.url[postgres.url.index("://") :] + extras
    assert await Runtime(url).jobs.count() == 0
    assert await Runtime(url + "&pgbouncer=true").jobs.count() == 0


@pytest.mark.parametrize(
    ("query", "mode"),
    [("ssl=require", "require"), ("sslmode=require&channel_binding=require", "verify-full")],
)
def test_a_security_setting_is_kept_or_made_stronger(query, mode):
    assert f"sslmode={mode}" in Address.parse(f"postgres://u@localhost/db?{query}").dsn


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("mysql://user:hunter2@localhost/db", "no driver for the URL scheme 'mysql'"),
        ("jobs.db", "not a database URL"),
        ("host=localhost password=hunter2", "not a database URL"),
        ("sqlite://jobs.db", "write sqlite:///relative.db"),
        ("sqlite:///{tmp}/missing/jobs.db", "does not exist"),
        ("sqlite:///{tmp}/notes.txt", "not a database"),
        ("sqlite:///{tmp}", "unable to open"),
        ("sqlite:///{tmp}/jobs.db?cache=shared", "unknown option 'cache'"),
        ("postgresql://user:hunter2@127.0.0.1:{port}/db", r"user:\*\*\*@127.0.0.1"),
        ("postgresql://user:hun/ter2#@hunter2@127.0.0.1:{port}/db", r"user:\*\*\*@127.0.0.1"),
        ("postgresql://127.0.0.1:{port}/db?password=hunter2", r"password=\*\*\*"),
        ("postgresql://user:hunter2@127.0.0.1:port/db", "no valid host and port"),
        ("postgresql://user:hunter2@127.0.0.1:{port}/db?sslmode=always", "sslmode"),
        ("postgresql://user:hunter2@127.0.0.1:{port}/db?gssencmode=require", "cannot enforce"),
    ],
)
async def test_a_url_that_cannot_work_gives_one_line_and_no_password(tmp_path, url, cause):
    (tmp_path / "notes.txt").write_text("These are somebody's notes. " * 20)
    runtime = Runtime(url.format(tmp=tmp_path, port=free_port()))
    with pytest.raises(QueueError, match=cause) as raised:
        await runtime.jobs.count()
    assert "\n" not in str(raised.value)
    assert "ter2" not in "".join(traceback.format_exception(raised.value)) + repr(runtime)


def test_a_file_that_cannot_be_opened_leaves_no_thread_to_raise_later(tmp_path, monkeypatch):
    raised, before = [], set(threading.enumerate())
    monkeypatch.setattr(threading, "excepthook", raised.append)
    for _ in range(100):  # the thread's end races the closing of the loop
        with pytest.raises(DatabaseError, match="unable to open"):
            asyncio.run(Runtime(f"sqlite:///{tmp_path}").jobs.count())
    for thread in set(threading.enumerate()) - before:
        thread.join()
    assert raised == []


@pytest.mark.direct
async def test_a_missing_postgres_database_is_named(postgres):
    url = postgres.dsn.partition("?")[0].rpartition("/")[0] + "/no_such_database"
    with pytest.raises(DatabaseError, match='"no_such_database" does not exist'):
        await Runtime(url).jobs.count()


async def test_a_schema_name_cannot_carry_sql(postgres):
    with pytest.raises(ConfigurationError, match="letters, digits"):
        await Runtime(postgres.dsn, schema='x"; DROP TABLE y; --').jobs.count()
