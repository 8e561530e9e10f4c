"""Each item is stored once and in order, whatever happens to the run that emits it."""

import asyncio
import random
from contextlib import closing, suppress
from decimal import Decimal

import pytest

from queue_runtime import Call, ClaimLost, Constant, Context, Continue, InvalidInput, State
from tests.streams.reading import LiveReader, items_of, shown, values_of
from tests.support.processes import line_from
from tests.support.statements import containing, record_transactions
from tests.support.waiting import eventually, reaches, soon

AT_ONCE = {"context": True, "backoff": Constant(0)}


async def test_values_keep_their_order_their_types_and_their_stream(t):
    values = ["a\nb\0", None, 1, {"x": [1.5]}, Decimal("1.10"), b"\xff"]

    @t.runtime.task(context=True)
    async def talk(ctx: Context):
        for value in values:
            await ctx.emit(value)
        await ctx.step("note", ctx.emit, "done", stream="log")

    handle = await talk.enqueue()
    await t.drain()
    items = await items_of(handle)
    assert [(i.value, i.step, i.reset) for i in items] == [(v, None, False) for v in values]
    assert [(i.value, i.step) for i in await items_of(handle, str, name="log")] == [
        ("done", "note")
    ]
    assert await items_of(handle, name="unused") == []


async def test_a_plain_def_emits_from_its_thread_and_from_its_steps(t):
    @t.runtime.task(context=True)
    def talk(ctx: Context):
        ctx.emit_sync(1)
        ctx.step_sync("middle", ctx.emit_sync, 2)
        ctx.sleep_sync("nap", 5)
        ctx.emit_sync(3)

    handle = await talk.enqueue()
    await t.drain()
    await t.advance(5)
    await t.drain()
    items = await asyncio.to_thread(lambda: list(handle.stream_sync(int)))
    assert [(item.value, item.step) for item in items] == [
        (1, None),
        (2, "middle"),
        (3, "(part 3)"),
    ]


async def test_a_replay_repeats_nothing_and_reads_no_item_even_if_values_differ(t, monkeypatch):
    runs = 0

    @t.runtime.task(context=True)
    async def talk(ctx: Context):
        nonlocal runs
        runs += 1
        for n in range(3):
            await ctx.emit(f"before {n} in run {runs}")
            await ctx.step(f"step {n}", ctx.emit, f"step {n}")
            await ctx.emit(f"waiting {n} in run {runs}")
            await ctx.wait(f"go {n}", signal="go")

    handle = await talk.enqueue()
    transactions = record_transactions(monkeypatch)
    for _ in range(3):
        await t.drain()
        await handle.signal("go")
    await t.drain()
    assert not containing(transactions, "SELECT", "FROM queue_runtime_stream_items")
    assert not containing(transactions, "SELECT", '".queue_runtime_stream_items WHERE')
    assert await values_of(handle) == [
        text
        for n in range(3)
        for text in (f"before {n} in run {n + 1}", f"step {n}", f"waiting {n} in run {n + 1}")
    ]


@pytest.mark.parametrize("own_retries", [False, True])
async def test_a_step_that_runs_again_replaces_what_it_emitted(runtime, own_retries):
    tries = 0

    @runtime.task(**AT_ONCE)
    async def talk(ctx: Context):
        async def answer():
            nonlocal tries
            tries += 1
            await ctx.emit(f"try {tries}")
            await reader.sees(f"try {tries}")
            if tries < 3:
                raise ConnectionError

        await ctx.emit("question")
        await (ctx.using(max_attempts=3) if own_retries else ctx).step("answer", answer)

    reader = LiveReader(handle := await talk.enqueue())
    async with runtime.worker():
        live = await reader.to_the_end()
    assert [i.value for i in live] == ["question", "try 1", None, "try 2", None, "try 3"]
    assert shown(live) == await values_of(handle) == ["question", "try 3"]
    for place, item in enumerate(live, 1):
        resumed = await items_of(handle, after=item.cursor)
        assert shown(live[:place] + resumed) == ["question", "try 3"]


async def test_a_try_that_emits_nothing_still_drops_the_last(t):
    @t.runtime.task(**AT_ONCE)
    async def talk(ctx: Context):
        async def answer():
            if ctx.job.attempt == 1:
                await ctx.emit("half")
                raise ConnectionError

        await ctx.step("answer", answer)

    handle = await talk.enqueue()
    await t.drain(raise_errors=False)
    assert await values_of(handle) == []


@pytest.mark.parametrize(
    ("first", "second", "live"),
    [
        ("ab", "abc", ["a", "b", "c"]),
        ("ab", "axy", ["a", "b", None, "a", "x", "y"]),
    ],
)
async def test_a_retry_with_no_steps_never_splices_two_answers(runtime, first, second, live):
    @runtime.task(**AT_ONCE)
    async def talk(ctx: Context):
        for letter in first if ctx.job.attempt == 1 else second:
            await ctx.emit(letter)
        if ctx.job.attempt == 1:
            await reader.sees("b")
            raise ConnectionError

    reader = LiveReader(handle := await talk.enqueue())
    async with runtime.worker():
        assert [item.value for item in await reader.to_the_end()] == live
    assert shown(reader.items) == await values_of(handle) == list(second)


async def test_what_follows_a_forgotten_failure_is_not_taken_for_a_repeat(t):
    @t.runtime.task(**AT_ONCE)
    async def talk(ctx: Context):
        async def shaky():
            if ctx.job.attempt == 1:
                raise ConnectionError

        await ctx.emit("begun")
        try:
            await ctx.step("shaky", shaky)
        except ConnectionError:
            await ctx.emit("failed")
            raise
        if ctx.job.attempt == 2:
            raise ConnectionError
        await ctx.emit("done")

    handle = await talk.enqueue()
    await t.drain(raise_errors=False)
    assert await values_of(handle) == ["begun", "done"]


async def test_generated_flows_show_each_item_once_wherever_they_fail(t):
    failed = set()

    def maybe_fail(seed, place):
        if random.Random(f"{seed} {place}").random() < 0.15 and (seed, place) not in failed:
            failed.add((seed, place))
            raise ConnectionError

    def plan(seed):
        return random.Random(seed).choices(["emit", "emit", "step", "pair", "sleep"], k=8)

    @t.runtime.task(max_attempts=99, **AT_ONCE)
    async def flow(ctx: Context, seed: int, generation: int = 0):
        async def say(text):
            maybe_fail(seed, text)
            await ctx.emit(text)

        async def two(place):
            await say(f"{place} a")
            await say(f"{place} b")

        async def branch(name, place):
            await ctx.step(name, two, place)
            await ctx.emit(f"{place} c")

        for n, kind in enumerate(plan(seed)):
            place = f"{generation} {n}"
            if kind == "emit":
                await say(place)
            elif kind == "step":
                await ctx.step(str(n), two, place)
            elif kind == "pair":
                await asyncio.gather(*(branch(f"{n}{s}", f"{place}{s}") for s in "xy"))
            else:
                await ctx.sleep(str(n), 1)
        if not generation:
            raise Continue(flow.call(seed, 1))

    endings = {
        "emit": [""],
        "step": [" a", " b"],
        "pair": [f"{side} {part}" for side in "xy" for part in "abc"],
        "sleep": [],
    }
    readers = [LiveReader(await flow.enqueue(seed)) for seed in range(10)]
    while await t.enqueued():
        await t.drain(raise_errors=False)
        await t.advance(1)
    for seed, reader in enumerate(readers):
        wanted = [
            f"{generation} {n}{ending}"
            for generation in (0, 1)
            for n, kind in enumerate(plan(seed))
            for ending in endings[kind]
        ]
        live = shown(await reader.to_the_end())
        assert sorted(live) == wanted
        assert [text[:3] for text in live] == [text[:3] for text in wanted]
    assert len(failed) > 10


KILLED = """
    runtime = Runtime()

    @runtime.task(context=True, process=True)
    def talk(ctx: Context) -> None:
        def answer():
            for word in ("one", "two", "three"):
                ctx.emit_sync(f"{word} {ctx.job.attempt}")
                if ctx.job.attempt == 1 and word == "two":
                    time.sleep(60)

        ctx.emit_sync("question")
        ctx.step_sync("answer", answer)

    if __name__ == "__main__":
        say("ready")
        asyncio.run(runtime.work(lease=2, poll_interval=0.1))
"""


async def test_a_child_process_that_is_killed_mid_answer_leaves_one_answer(runtime, processes):
    reader = LiveReader(handle := await runtime.enqueue(Call("talk", {})))
    await line_from(worker := await processes.script(KILLED))
    await reader.sees("two 1")
    worker.kill()
    await processes.script(KILLED)
    whole = ["question", "one 2", "two 2", "three 2"]
    assert shown(await reader.to_the_end()) == await values_of(handle) == whole


async def test_a_step_is_never_stored_before_its_items(db, runtime):
    @runtime.task(context=True)
    async def talk(ctx: Context):
        async def many():
            for n in range(500):
                await ctx.emit(n)

        await ctx.step("many", many)
        return db.sql("SELECT count(*) FROM queue_runtime_stream_items")[0][0]

    async with runtime.worker():
        assert await soon((await talk.enqueue()).result()) == 500


@pytest.mark.parametrize("ending", ["step", "complete"])
async def test_a_handler_may_emit_much_inside_its_own_transaction(db, runtime, ending):
    db.sql("CREATE TABLE orders (id integer)")

    @runtime.task(context=True)
    def talk(ctx: Context):
        def write(connection):
            connection.execute("INSERT INTO orders VALUES (1)")
            for _ in range(30 if ending == "step" else 3):
                ctx.emit_sync("x" * 10_000)

        with closing(db.connect()) as connection:
            if ending == "step":
                ctx.step_sync("write", write, connection)
            else:
                write(connection)
                ctx.complete_sync(tx=connection)
            connection.commit()

    async with runtime.worker():
        handle = await talk.enqueue()
        assert len(await values_of(handle)) == (30 if ending == "step" else 3)
    assert (await handle.job()).attempt == 1


async def test_a_run_that_has_lost_its_claim_stores_nothing_and_is_told(db, runtime):
    told = asyncio.Event()

    @runtime.task(context=True)
    async def talk(ctx: Context):
        await ctx.step("first", ctx.emit, "held")
        db.sql("UPDATE queue_runtime_jobs SET token = token + 1, worker = 'another'")
        with suppress(ClaimLost):
            while True:
                await ctx.emit("lost")
        told.set()

    handle = await talk.enqueue()
    async with runtime.worker(poll_interval=60):
        await soon(told.wait())
    assert [i.value for i in (await runtime.jobs.streams(handle.id))["default"]] == ["held"]


async def test_a_handler_waits_for_a_database_that_has_fallen_behind(db, runtime):
    emitted, may_go = 0, asyncio.Event()

    @runtime.task(context=True)
    async def talk(ctx: Context):
        nonlocal emitted
        await may_go.wait()
        for _ in range(100):
            emitted += 1
            await ctx.emit("x" * 10_000)

    async with runtime.worker():
        await reaches(handle := await talk.enqueue(), State.RUNNING)
        with closing(db.connect()) as locker:
            locker.execute("UPDATE queue_runtime_jobs SET priority = 1")
            may_go.set()
            await eventually(lambda: emitted)
            for _ in range(10):
                await asyncio.sleep(0)
            assert emitted == 20
        assert len(await values_of(handle)) == 100


async def test_many_jobs_share_their_writes(t, monkeypatch):
    @t.runtime.task(context=True)
    async def talk(ctx: Context):
        for n in range(20):
            await ctx.emit(n)

    await t.runtime.enqueue_many([talk.call()] * 50)
    transactions = record_transactions(monkeypatch)
    await t.drain()
    assert 0 < len(containing(transactions, "INSERT", "stream_items")) < 25


@pytest.mark.parametrize(
    ("emit", "message"),
    [
        (lambda ctx: ctx.emit(object()), "the emitted value cannot be stored"),
        (lambda ctx: ctx.emit("x" * 17_000_000), "past the limit of 16,777,216"),
        (lambda ctx: ctx.emit("x" * 1000), "limit of 1,000 bytes. Give its task keep_items="),
        (lambda ctx: ctx.emit(1, stream=""), "a stream's name must be"),
        (lambda ctx: ctx.emit(1, stream=[]), "a stream's name must be"),
    ],
)
async def test_what_cannot_be_emitted_is_refused_and_the_rest_is_kept(t, emit, message):
    @t.runtime.task(context=True, max_stream_bytes=1000)
    async def talk(ctx: Context):
        await ctx.emit("before")
        with pytest.raises(InvalidInput, match=message):
            await emit(ctx)
        await ctx.emit("after")

    handle = await talk.enqueue()
    await t.drain()
    assert await values_of(handle) == ["before", "after"]


async def test_dropped_and_pruned_items_do_not_count_against_the_limit(t):
    @t.runtime.task(keep_items=5, max_stream_bytes=1000, **AT_ONCE)
    async def endless(ctx: Context, turn: int = 0):
        for n in range(30):
            await ctx.emit(turn * 30 + n)
        if turn < 2:
            raise Continue(endless.call(turn + 1))

    @t.runtime.task(max_stream_bytes=1000, **AT_ONCE)
    async def retried(ctx: Context):
        async def answer():
            await ctx.emit("x" * 600)
            if ctx.job.attempt < 3:
                raise ConnectionError

        await ctx.step("answer", answer)

    handles = await endless.enqueue(), await retried.enqueue()
    await t.drain(raise_errors=False)
    assert await values_of(handles[0]) == [85, 86, 87, 88, 89]
    assert await values_of(handles[1]) == ["x" * 600]
    assert (await handles[1].job()).attempt == 3


async def test_the_check_before_a_deploy_emits_nothing(t):
    is_deployed = False

    @t.runtime.task(context=True)
    async def talk(ctx: Context):
        if is_deployed:
            await ctx.emit("new", stream="other")
        await ctx.step("first", ctx.emit, "old")
        await ctx.wait("go")

    handle = await talk.enqueue()
    await t.drain()
    before, is_deployed = await t.runtime.jobs.streams(handle.id), True
    assert [report.ok for report in await t.runtime.jobs.check_replay()] == [True]
    assert await t.runtime.jobs.streams(handle.id) == before
