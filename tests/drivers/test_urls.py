import asyncio
import threading
import traceback
from urllib.parse import quote

import psycopg
import pytest
import sqlalchemy

from queue_runtime import Call, ConfigurationError, DatabaseError, InvalidInput, QueueError, Runtime
from queue_runtime.driver import url_text
from queue_runtime_drivers.postgres.address import Address, Host
from tests.support.cluster import free_port
from tests.support.command_line import command_line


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
    assert Address.parse(f"postgres://u@localhost/db?{query}").options["sslmode"] == mode


@pytest.mark.parametrize(
    "url",
    [
        "host=127.0.0.1 port={port} dbname=postgres user=postgres",
        "host = '{folder}'\tport={port} user=postgres sslmode=require password='a \\' b'",
        "postgresql://postgres@127.0.0.1/postgres?port={port}",
        "postgresql://nobody@127.0.0.1:{closed}/other?port={port}&dbname=postgres&user=postgres",
        "postgresql://postgres@/?hostaddr=127.0.0.1&port={port}",
        "postgresql://postgres@localhost:{port}?hostaddr=127.0.0.1&sslcertmode=allow",
        "postgresql:///postgres?host=127.0.0.1,127.0.0.1&port={closed},{port}&user=postgres",
        "postgresql://postgres@{escaped}:{port}/postgres",
    ],
)
async def test_what_libpq_opens_leads_to_the_same_database(server, cluster, url):
    escaped = quote(str(cluster.folder), safe="")
    url = url.format(port=cluster.port, closed=free_port(), folder=cluster.folder, escaped=escaped)
    job = await Runtime(url, schema=server.schema).enqueue(Call("k"))
    with psycopg.connect(url) as libpq:
        assert libpq.execute(f"SELECT id FROM {server.schema}.queue_runtime_jobs").fetchall() == [
            (job.id,)
        ]


async def test_the_command_line_takes_keywords(server, cluster):
    url = (
        f"host=127.0.0.1 port={cluster.port} password=hunter2 user=postgres schema={server.schema}"
    )
    await server.runtime().enqueue(Call("found_me"))
    assert "found_me" in command_line(url, "jobs", "list").stdout
    report = command_line(url, "doctor").stdout
    assert "password=***" in report
    assert "hunter2" not in report


@pytest.mark.parametrize("query", ["host=a:1&host=b:2", "host=a:1,b:2", "host=a,b&port=1,2"])
def test_several_hosts_are_read_as_sqlalchemy_writes_them(query):
    url = f"postgresql+asyncpg://u@/db?{query}"
    for text in (url, url_text(sqlalchemy.make_url(url))):
        assert Address.parse(text).hosts == (Host("a", 1), Host("b", 2))


def test_a_sqlalchemy_url_keeps_its_password_and_its_odd_characters():
    odd = "a b+c/d?e=f@g%41:é"
    url = sqlalchemy.URL.create("postgresql", odd, odd, "::1", 6, odd, {"application_name": odd})
    address = Address.parse(url_text(url))
    assert address.hosts == (Host("::1", 6),)
    assert address.options == dict.fromkeys(("user", "password", "dbname", "application_name"), odd)
    assert url_text(sqlalchemy.make_url("sqlite:///:memory:")) == "sqlite:///:memory:"
    with pytest.raises(InvalidInput, match="a string or a SQLAlchemy URL, not a bytes"):
        url_text(b"postgresql://")


def test_a_plus_is_a_space_only_where_urlencode_is_likely_to_have_written_it():
    query = "://h/d?password=a+b&options=-c+jit%3Doff&schema=my+jobs"
    plain, sqlalchemys = (
        Address.parse(f"postgres{query}"),
        Address.parse(f"postgres+psycopg{query}"),
    )
    assert (plain.options["options"], plain.schema) == ("-c jit=off", "my jobs")
    assert (plain.options["password"], sqlalchemys.options["password"]) == ("a+b", "a b")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("mysql://user:hunter2@localhost/db", "no driver for the URL scheme 'mysql'"),
        ("jobs.db", "not a database URL"),
        ("host=127.0.0.1 password='hun port=ter2' port={port}", r"password=\*\*\* port=\d"),
        ("host=127.0.0.1 password=hun ter2 port={port}", "no known keyword=value at character 29"),
        ("host=127.0.0.1 port={port} password='hunter2", "no known keyword=value"),
        ("Server=127.0.0.1;Password=hunter2", "no known keyword=value at character 1;"),
        ("host=127.0.0.1 port=99999 password=hunter2", "from 1 to 65535"),
        ("host=127.0.0.1 port=1,2 password=hunter2", "same number of servers"),
        ("hostaddr=localhost password=hunter2", "must be an IP address"),
        ("host=127.0.0.1 port={port} sslcertmode=require", "cannot enforce sslcertmode"),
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
