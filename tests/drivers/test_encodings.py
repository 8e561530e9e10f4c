"""Postgres databases whose encoding is not UTF8."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from queue_runtime import Call, Context, Unique
from queue_runtime_drivers.postgres.encodings import escaping
from tests.support import databases
from tests.support.command_line import command_line
from tests.support.transactions import application
from tests.support.waiting import reaches

ODD = r"é€я語갂〜¥😀 \u20ac \€ \\€ \u005c"


@pytest.fixture
def db(request, server, cluster, monkeypatch):
    encoding = getattr(request, "param", "LATIN1")
    create = f"CREATE DATABASE {server.schema} TEMPLATE template0 ENCODING {encoding}"
    cluster.run("psql", cluster.url, "-c", create)
    monkeypatch.setenv(databases.POSTGRES_URL, cluster.url.removesuffix("postgres") + server.schema)
    return databases.Postgres()


@pytest.mark.parametrize(
    "db", ["LATIN1", "WIN1251", "EUC_JP", "EUC_KR", "SQL_ASCII"], indirect=True
)
async def test_every_text_arrives_as_it_was_sent(db, runtime):
    @runtime.task(name=ODD, queue=ODD, context=True, max_attempts=1)
    async def echo(ctx: Context, text: str, fail: bool) -> str:
        text = await ctx.step(ODD, lambda: text)
        if fail:
            raise ValueError(text)
        return text

    marked = echo.using(tags=[ODD], metadata={ODD: ODD}, group=ODD, unique=Unique(key=ODD))
    returns, fails = await marked.enqueue(ODD, False), await echo.enqueue(ODD, True)
    async with application(db, "psycopg") as app:
        assert (await marked.using(tx=app.tx).enqueue(ODD, False)).id == returns.id
    async with runtime.worker([ODD], poll_interval=0.05):
        job = await reaches(returns, "completed", result=ODD, tags=[ODD], kind=ODD, queue=ODD)
        assert (await reaches(fails, "discarded")).errors[-1].message == f"ValueError: {ODD}"
    assert await runtime.jobs.list(tags_any=[ODD], metadata={ODD: ODD}) == [job]


async def test_a_transaction_stores_json_that_means_the_same_to_anyone(db, runtime):
    for kind in ("asyncpg", "psycopg_async", "psycopg2", "django"):
        async with application(db, kind) as app:
            await app.enqueue_many(runtime, [Call("café", {"text": ODD})])
            await app.commit()
    stored = db.sql("SELECT kind, args FROM queue_runtime_jobs")
    assert [(kind, json.loads(args)) for kind, args in stored] == [("café", {"text": ODD})] * 4


def test_the_command_line_stores_and_shows_an_error_that_the_encoding_lacks(db, tmp_path):
    (tmp_path / "app.py").write_text(
        "from queue_runtime import Runtime\n"
        "runtime = Runtime()\n"
        "@runtime.task(max_attempts=1)\n"
        "def charge() -> None: raise ValueError('5 \\u20ac short')\n"
    )
    job = db.runtime().enqueue_sync(Call("charge"))
    assert not command_line(
        db.url, "worker", "app:runtime", "--until-idle", cwd=tmp_path
    ).returncode
    assert "5 € short" in command_line(db.url, "jobs", "show", str(job.id)).stdout


pieces = st.sampled_from(["\\", "u", "20ac", "005c", "00e9", "ud83d", "ude00", "€", "é", "😀", '"'])


@given(st.lists(pieces | st.just("\\u")).map("".join))
def test_no_text_is_mistaken_for_an_escape(text):
    stored = []

    def echo(sql, args):
        stored.extend(args)
        return [args]

    values = (text, json.dumps(text, ensure_ascii=False))
    assert escaping(echo, "LATIN1")("", values) == [values]
    assert all(ord(character) < 256 for character in stored[0])
    assert json.loads(stored[1]) == text
