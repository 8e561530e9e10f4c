"""One job holds up no other for long, and what it costs follows the work that there is to do."""

import asyncio
from contextlib import closing

import pytest

from queue_runtime import Call, ConcurrencyLimit, Context, Discard
from queue_runtime.storage.rows import CLAIM_BYTES
from tests.support.statements import containing, record_transactions
from tests.support.waiting import eventually, reaches, soon


@pytest.fixture
def transactions(monkeypatch):
    return record_transactions(monkeypatch)


def chain_of(first, follower, length, width=1):
    calls = [first]
    for _ in range(length):
        after = calls[-width:]
        calls += [follower.using(after=after).call() for _ in range(width)]
    return calls


@pytest.mark.parametrize(("width", "lengths"), [(1, (20, 200)), (2, (8, 40))])
async def test_no_commit_grows_with_the_graph_that_a_discard_cancels(
    runtime, transactions, width, lengths
):
    @runtime.task
    async def work():
        raise Discard("hopeless")

    longest = []
    for length in lengths:
        *_, tail = await runtime.enqueue_many(chain_of(work.call(), work, length, width))
        transactions.clear()
        await soon(runtime.work(until_idle=True))
        longest.append(max(map(len, transactions)))
        assert "hopeless" in (await tail.job()).errors[-1].message
    assert longest[1] <= longest[0] + 3


async def test_a_flow_suspends_on_any_number_of_runs_in_as_many_statements(runtime, transactions):
    @runtime.task(context=True)
    async def flow(ctx: Context, count: int):
        await asyncio.gather(*(ctx.run(f"r{n}", Call("elsewhere")) for n in range(count)))

    sizes = []
    async with runtime.worker():
        for count in (20, 200):
            transactions.clear()
            await reaches(await flow.enqueue(count), "pending")
            (suspension,) = containing(transactions, "INSERT INTO", "jobs", "parent_id")
            sizes.append(len(suspension))
    assert abs(sizes[0] - sizes[1]) <= 2  # a claim may share the commit


async def test_a_cancelled_chain_is_pruned_in_one_pass(runtime, transactions):
    @runtime.task(keep=0.01)
    async def work(): ...

    head, *_ = await runtime.enqueue_many(chain_of(work.using(paused=True).call(), work, 200))
    await head.cancel()

    async def is_empty():
        return not await runtime.jobs.count()

    async with runtime.worker(poll_interval=0.02):
        await eventually(is_empty)
    assert len(containing(transactions, "DELETE FROM", "queue_runtime_jobs WHERE id")) == 1


@pytest.mark.parametrize(
    "how",
    [
        "plain",
        *(
            pytest.param(how, marks=pytest.mark.long)
            for how in ("limited", "batch", "grouped batch")
        ),
    ],
)
async def test_a_claim_stops_at_a_number_of_bytes_and_keeps_the_order(db, how, transactions):
    runtime, size, seen = db.runtime(max_payload=CLAIM_BYTES), CLAIM_BYTES // 2, []

    async def one(text: str):
        seen.append([text[0]])

    async def many(texts: list[str]):
        seen.append([text[0] for text in texts])

    limits = [ConcurrencyLimit("roomy", 100)] * (how == "limited")
    work = runtime.batch()(many) if "batch" in how else runtime.task(one, limits=limits)
    work = work.using(group="g") if "grouped" in how else work
    async with runtime:
        await runtime.enqueue_many(work.call(letter * size) for letter in "abc")
        await soon(runtime.work(until_idle=True))

    assert [letter for run in seen for letter in run] == list("abc")
    claims = [rows for t in transactions for sql, rows in t if "state = 'running', token" in sql]
    assert [rows for rows in claims if rows] == [2, 1]


@pytest.mark.direct
@pytest.mark.one_server
async def test_under_an_old_snapshot_a_group_does_not_pass_all_its_former_members(postgres):
    runtime, jobs = postgres.runtime(), 300

    @runtime.task
    async def work(): ...

    def entries_read():
        """A backend reports them as it ends. Each job is updated three times."""
        return postgres.sql(
            "SELECT idx_tup_read FROM pg_stat_user_indexes JOIN pg_stat_user_tables USING (relid)"
            " WHERE indexrelid = to_regclass('queue_runtime_jobs_group')"
            f" AND n_tup_upd >= {3 * jobs}"
        )

    await runtime.enqueue_many([work.using(group="g").call()] * jobs)
    with closing(postgres.connect()) as old:
        old.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        old.execute("SELECT count(*) FROM queue_runtime_jobs")
        await runtime.work(until_idle=True, poll_interval=600)
    await eventually(entries_read)
    ((entries,),) = entries_read()
    assert 3 * jobs < entries < 200 * jobs  # from the front, it would be 750 for each job


@pytest.mark.parametrize("how", ["reconciled", "still stored"])
async def test_a_job_that_joins_at_the_front_of_a_long_group_goes_next(db, runtime, how):
    order, has_joined = [], asyncio.Event()

    @runtime.task
    async def work(n: int):
        order.append(n)
        if n == 60:
            await has_joined.wait()

    grouped = work.using(group="g")
    early = await grouped.using(paused=True).enqueue(-1)
    await runtime.enqueue_many(map(grouped.call, range(63)))
    async with runtime.worker(poll_interval=600):
        await eventually(lambda: 60 in order)
        with closing(db.connect()) as tx:
            await runtime.jobs.resume(early.id, tx=tx if how == "still stored" else None)
            tx.execute("UPDATE queue_runtime_nudges SET due_at = due_at + 3600000000")
            tx.commit()
        has_joined.set()
        await eventually(lambda: 62 in order)
    assert order[60:] == [60, -1, 61, 62]


async def test_a_worker_on_the_same_loop_hands_results_over_with_no_read(runtime, transactions):
    may_end = asyncio.Semaphore(0)

    @runtime.task
    async def work(n: int) -> tuple[int, str]:
        await may_end.acquire()
        return n, "done"

    def reads():
        return [
            rows for t in transactions for sql, rows in t if sql.startswith("SELECT wanted, id")
        ]

    async with runtime.worker():
        for n in range(8):
            before, waiting = len(reads()), asyncio.create_task((await work.enqueue(n)).result())
            await eventually(lambda before=before: len(reads()) > before)
            may_end.release()
            assert await soon(waiting) == (n, "done")
            assert await runtime.jobs.count(states=["completed"]) == n + 1
    assert sum(reads()) < 8  # a poll may come first now and then


async def test_fair_keys_take_turns_behind_many_jobs_that_no_worker_serves(runtime):
    order, may_go = [], asyncio.Event()

    @runtime.task(fair_by="key")
    async def work(key: str):
        order.append(key)
        if len(order) == 150:
            await may_go.wait()

    await runtime.enqueue_many([Call("unserved", fair_key="other")] * 300)
    await runtime.enqueue_many([work.call("old")] * 160)
    async with runtime.worker(concurrency=1):
        await eventually(lambda: len(order) == 150)
        *_, last = await runtime.enqueue_many([work.call("new")] * 5)
        await reaches(last, "available")
        may_go.set()
        await eventually(lambda: len(order) == 165)
    assert order[150:160] == ["old", "new"] * 5
