"""Copying a whole queue between databases, in every direction."""

import asyncio
import json
import signal
from contextlib import closing

import pytest

from queue_runtime import (
    Call,
    ConfigurationError,
    Context,
    Continue,
    DatabaseError,
    QueueError,
    SchemaError,
    Unique,
)
from queue_runtime.storage import copier, migrations
from queue_runtime.testing import harness
from tests.support import databases
from tests.support.command_line import command_line
from tests.support.release import ReleasedError, ReleasedProcess
from tests.support.waiting import soon
from tests.upgrades.application import THEN, tasks
from tests.upgrades.schemas import load, schema_of
from tests.upgrades.test_stored_data import check_flows_run_to_their_end, check_runs_to_its_end

LOCAL = {"migrations", "workers", "leader", "messages"}
AWKWARD = {
    int: [1, -1, 7],
    float: [0.1 + 0.2, 5e-324, 1.7976931348623157e308],
    str: ["", "é€𝄞 '\"\\u0041 :a {jobs} %s\n", "x"],
}


@pytest.fixture
def other(db, request, tmp_path):
    """A database of the other kind, unless the test asks for one."""
    if getattr(request, "param", None) == db.name == "postgres":
        yield (second := databases.Postgres())
        second.drop()
    elif getattr(request, "param", None) == "sqlite" or db.name == "postgres":
        (tmp_path / "other").mkdir()
        yield databases.SQLite(tmp_path / "other")
    else:
        yield request.getfixturevalue("postgres")


def table_names(db):
    dialect = db.runtime()._connections.bind().driver.dialect
    names = [name for m in migrations.between(dialect, 0, 1000) for name in m.new_tables()]
    return [f"queue_runtime_{name}" for name in names if name not in LOCAL]


def contents(db, names):
    with closing(db.connect()) as connection:
        found = {}
        for name in names:
            cursor = connection.execute(f"SELECT * FROM {name}")
            columns = [column[0] for column in cursor.description]
            found[name] = sorted(sorted(zip(columns, map(repr, r), strict=True)) for r in cursor)
        return found


async def fill(db, count=4100):
    """By default, more than a page."""
    return await db.runtime().enqueue_many([Call("echo", {"value": n}) for n in range(count)])


def once(word, action):
    """A `progress` that acts on the first sentence with this word."""
    actions = [action]
    return lambda sentence: word in sentence and actions and actions.pop()()


@pytest.mark.parametrize("other", ["sqlite", "postgres"], indirect=True)
async def test_what_the_release_stored_runs_to_its_end_in_the_copy(db, other):
    load(db)
    stored = ["queue_runtime_jobs", "queue_runtime_migrations", "queue_runtime_steps"]
    before = schema_of(db), contents(db, stored)
    await db.runtime().database.copy_to(other.url, keep_source_open=True)
    assert (schema_of(db), contents(db, stored)) == before
    runtime = other.runtime()
    runtime.include(tasks())
    async with harness(runtime, other.url, now=THEN) as t:
        await check_runs_to_its_end(t)


async def test_flows_and_held_jobs_of_an_older_schema_go_on_in_the_copy(db, other):
    load(db, "002-held")
    await db.runtime().database.copy_to(other.url)
    await check_flows_run_to_their_end(other)


async def test_undos_and_deadlines_go_on_in_the_copy(db, other):
    refunds = []

    def with_tasks(runtime):
        refund = runtime.task(lambda order: refunds.append(order), name="refund")

        @runtime.task(context=True, deadline=100)
        async def fulfil(ctx: Context, order: int) -> None:
            await ctx.using(undo=lambda paid: refund.call(int(paid))).step("charge", str, order)
            await ctx.wait("packed")

        return runtime, fulfil

    source, fulfil = with_tasks(db.runtime())
    async with harness(source, db.url) as t:
        cancelled, waiting = [await fulfil.enqueue(order) for order in (1, 2)]
        await t.drain()
        await cancelled.cancel()
        now = t.now
    await db.runtime().database.copy_to(other.url)
    async with harness(with_tasks(other.runtime())[0], other.url, now=now) as t:
        await t.drain()
        assert refunds == [1]
        await t.advance(100)
        await t.drain(raise_errors=False)
        assert (refunds, (await t.runtime.jobs.get(waiting.id)).state) == ([1, 2], "discarded")


async def test_kept_signals_and_generations_go_on_in_the_copy(db, other):
    def with_task(runtime):
        @runtime.task(context=True, unique=Unique(by=["user"]))
        async def cart(ctx: Context, user: int, first: str = "") -> list:
            item = await ctx.wait("add", str)
            if not first:
                raise Continue(cart.call(user, item))
            return [first, item, ctx.job.generation]

        return runtime, cart

    source, cart = with_task(db.runtime())
    await cart.by_key(user=7).signal("add", "a", start=cart.call(7))
    await source.work(until_idle=True)
    for item in "bc":
        await cart.by_key(user=7).signal("add", item, start=cart.call(7, "restarted"))
    await cart.by_key(user=8).signal("add", "kept")
    await source.database.copy_to(other.url)
    target, cart = with_task(other.runtime())
    await cart.enqueue(8, "new")
    await target.work(until_idle=True)
    results = [job.result for job in await target.jobs.list()]
    assert sorted(results) == [["a", "b", 1], ["new", "kept", 0], ["restarted", "c", 0]]


async def test_every_column_of_every_table_arrives_exactly(db, other):
    """The rows are made from the schema, so this covers whatever a migration adds."""
    await db.runtime().database.migrate()
    names = table_names(db)
    async with db.runtime().database._unchecked(create=False) as store:
        ours = copier.Tables(store)
        for name in names:
            table = await ours.describe(name.removeprefix("queue_runtime_"))
            page = [[AWKWARD[cls][n] for _, cls in table.columns] for n in (0, 1, 2)]
            await ours.insert(table, page)
    await db.runtime().database.copy_to(other.url)
    assert contents(other, names) == contents(db, names)
    assert {len(rows) for rows in contents(other, names).values()} == {3}


async def test_ids_go_on_from_the_last_that_was_ever_used(db, other):
    *_, last = await fill(db)
    await db.runtime().jobs.delete(last.id)
    said = []
    assert (await db.runtime().database.copy_to(other.url, progress=said.append))["jobs"] == 4099
    assert {"Copying jobs: 4,000 of 4,099.", "Verifying jobs: 4,099 of 4,099."} <= set(said)
    assert (await other.runtime().enqueue(Call("echo"))).id == last.id + 1


@pytest.mark.parametrize(
    ("tenths", "first_page"), [([0, 0, 4, 4, 4, 12, 0], 4), ([4, 12, 0], 1), ([12, 0], 1)]
)
async def test_large_jobs_make_short_pages(db, other, tenths, first_page):
    calls = [Call("echo", {"value": "x" * (n * copier.PAGE_SIZE // 10)}) for n in tenths]
    await db.runtime(max_payload=2 * copier.PAGE_SIZE).enqueue_many(calls)
    said = []
    await db.runtime().database.copy_to(other.url, progress=said.append)
    copied = [int(text.split()[2]) for text in said if "Copying jobs" in text]
    assert (copied[0], copied[-1]) == (first_page, len(tenths))


async def test_a_target_with_jobs_and_a_source_with_workers_are_refused(db, other):
    await fill(db, 1)
    async with db.runtime().worker() as worker:
        with pytest.raises(ConfigurationError, match=f"live workers .{worker.id}"):
            await db.runtime().database.copy_to(other.url)
    async with other.runtime().worker():
        with pytest.raises(ConfigurationError, match="live workers"):
            await db.runtime().database.copy_to(other.url)
    theirs = await other.runtime().enqueue(Call("theirs"))
    with pytest.raises(ConfigurationError, match="has jobs"):
        await db.runtime().database.copy_to(other.url)
    assert (await theirs.job()).kind == "theirs"


async def test_a_queue_is_not_copied_onto_itself_by_another_url(db):
    await db.runtime().queues.pause("kept")
    alias = f"{db.url}?timeout=9" if db.name == "sqlite" else f"{db.url}&connect_timeout=9"
    with pytest.raises(ConfigurationError, match="the same queue"):
        await db.runtime().database.copy_to(alias)
    assert (await db.runtime().queues.get("kept")).paused


@pytest.mark.parametrize(
    ("when", "write"),
    [
        ("Copying jobs", lambda runtime: runtime.enqueue_sync(Call("echo"))),
        ("Verifying jobs", lambda runtime: runtime.jobs.cancel_sync(1)),
    ],
)
async def test_a_write_to_the_source_is_noticed_and_a_rerun_has_it(db, other, when, write):
    await fill(db)
    with pytest.raises(DatabaseError, match="was written to during the copy"):
        progress = once(when, lambda: write(db.runtime()))
        await db.runtime().database.copy_to(other.url, progress=progress)
    with pytest.raises(SchemaError, match="has not finished"):
        await other.runtime().jobs.count()
    await db.runtime().database.copy_to(other.url)
    assert contents(other, table_names(db)) == contents(db, table_names(db))


async def test_afterwards_the_source_refuses_workers_and_producers_until_it_is_reopened(db, other):
    (job,) = await fill(db, 1)
    schema = schema_of(db)
    async with db.runtime() as leftover:
        leftover.task(lambda value=None: value, name="echo")
        said = []
        await db.runtime().database.copy_to(other.url, progress=said.append)
        assert "Rereading" not in " ".join(said)
        for write in (
            lambda: leftover.enqueue(Call("echo")),
            lambda: leftover.jobs.signal(job.id, "go"),
            lambda: leftover.jobs.delete(job.id),
            lambda: leftover.schedules.put("s", Call("echo"), every=60),
            lambda: leftover.work(until_idle=True),
            lambda: db.runtime().enqueue(Call("echo")),
            lambda: db.runtime().database.migrate(),
        ):
            with pytest.raises(QueueError, match=r"was closed when .* `queue-runtime reopen`"):
                await write()
        assert "Reopened" in (await asyncio.to_thread(command_line, db.url, "reopen")).stdout
        assert schema_of(db) == schema
        await leftover.work(until_idle=True)
    assert (await job.result(), await db.runtime().database.reopen()) == (0, False)


async def test_a_released_producer_that_is_left_over_is_refused_too(db, other, old):
    await old.run("await stack.enter_async_context(runtime)")
    await db.runtime().database.copy_to(other.url)
    with pytest.raises(ReleasedError, match="queue-runtime reopen"):
        await old.run("await echo.enqueue()")


async def test_a_write_just_before_the_source_closes_is_noticed_and_leaves_it_open(db, other):
    await fill(db, 1)
    late = once("Closing", lambda: db.runtime().enqueue_sync(Call("echo")))
    with pytest.raises(DatabaseError, match="was written to during the copy"):
        await db.runtime().database.copy_to(other.url, progress=late)
    assert await db.runtime().jobs.count() == 2


async def test_a_closed_source_can_be_copied_again(db, other):
    await fill(db, 1)
    await db.runtime().database.copy_to(other.url)
    other.drop()
    assert (await db.runtime().database.copy_to(other.url))["jobs"] == 1


async def test_a_backup_leaves_the_source_open(db, other):
    await fill(db, 1)
    await asyncio.to_thread(command_line, "", "copy", db.url, other.url, "--keep-source-open")
    await fill(db, 1)
    assert [await one.runtime().jobs.count() for one in (db, other)] == [2, 1]


async def test_the_application_may_write_to_its_own_tables(db, other):
    await fill(db, 1)
    progress = once("Copying", lambda: db.sql("CREATE TABLE orders (id integer)"))
    await db.runtime().database.copy_to(other.url, progress=progress)
    assert await other.runtime().jobs.count() == 1


async def test_a_row_that_is_damaged_in_the_target_fails_the_copy(db, other):
    await fill(db)
    damage = once("Copying", lambda: other.sql("UPDATE queue_runtime_jobs SET args = '{}'"))
    with pytest.raises(DatabaseError, match="differs from what was written"):
        await db.runtime().database.copy_to(other.url, progress=damage)


async def test_a_job_that_is_enqueued_into_the_target_meanwhile_is_never_wiped(db, other):
    await fill(db)
    async with other.runtime() as theirs:
        with pytest.raises(DatabaseError, match="differs"), closing(other.connect()) as tx:
            intrude = once(
                "Copying", lambda: (theirs.enqueue_sync(Call("late"), tx=tx), tx.commit())
            )
            await db.runtime().database.copy_to(other.url, progress=intrude)
    with pytest.raises(ConfigurationError, match="enqueued during an earlier copy"):
        await db.runtime().database.copy_to(other.url)


async def test_after_a_kill_no_code_opens_the_target_until_a_rerun(db, other, processes, released):
    await fill(db, 4101)
    source = (
        "Runtime().database.copy_to_sync(sys.argv[1], progress=lambda _: os.kill(os.getpid(), 9))"
    )
    assert await soon((await processes.script(source, other.url)).wait()) == -signal.SIGKILL
    with pytest.raises(SchemaError, match="run `queue-runtime copy` again"):
        await other.runtime().database.migrate()
    async with ReleasedProcess(other.url) as old:
        with pytest.raises(ReleasedError, match="SchemaError"):
            await old.run("await runtime.jobs.count()")
        done = await asyncio.to_thread(command_line, "", "copy", db.url, other.url, "--json")
        assert json.loads(done.stdout)["jobs"] == await other.runtime().jobs.count() == 4101
        assert "Verifying jobs: 4,101 of 4,101" in done.stderr
        assert await old.run("return await runtime.jobs.count()") == 4101


async def test_a_source_that_cannot_be_copied_whole_is_refused(db, other):
    with pytest.raises((SchemaError, ConfigurationError), match=r"no (queue-runtime t|database)"):
        await db.runtime().database.copy_to(other.url)
    await fill(db, 1)
    db.sql("ALTER TABLE queue_runtime_jobs ADD COLUMN mine text")
    with pytest.raises(SchemaError, match="'mine'"):
        await db.runtime().database.copy_to(other.url)
    db.sql("INSERT INTO queue_runtime_migrations VALUES (900, '900_later', 1)")
    with pytest.raises(SchemaError, match="upgrade queue-runtime"):
        await db.runtime().database.copy_to(other.url)
