"""This code beside the real release, as during a rolling deploy."""

import asyncio
import contextlib
import json
import signal

import pytest

from queue_runtime import Call, Context, Reason
from tests.support.command_line import command_line
from tests.support.release import ReleasedError
from tests.support.waiting import eventually, reaches, soon
from tests.upgrades import features
from tests.upgrades.features.holding import marked

REFUSED = "upgrade queue-runtime"


@pytest.fixture
def new(db):
    runtime = db.runtime()

    @runtime.task
    async def echo(value: object = None) -> object:
        return value

    return runtime


async def is_held(runtime, handle):
    return (await runtime.jobs.explain(handle.id)).reason == Reason.UPGRADE


async def test_each_new_feature_is_held_until_the_released_worker_has_gone(db, old, new):
    old_id = await old.start_worker()
    for module in features.modules():
        if hasattr(module, "tasks"):
            new.include(module.tasks)
    async with new.worker(poll_interval=0.05, repair=False):
        uses = [module.use(new) for module in features.modules()]
        held = [handle for use in uses for handle in await anext(use)]
        for handle in held:
            await eventually(lambda handle=handle: is_held(new, handle))
        ids = [handle.id for handle in held]
        await old.run(
            f"""
            for id in {ids}:
                await runtime.jobs.pause(id)
                await runtime.jobs.resume(id)
            await runtime.jobs.list()
            await (await echo.enqueue()).result()
            """
        )
        for handle in held:
            assert old_id in str(await new.jobs.explain(handle.id))
            assert old_id not in (await handle.job()).attempted_by
        # The release rewrites a wake-up that it does not know for as long as that is due.
        unknown = "subject NOT IN ('parent', 'orphans', 'group', 'limit')"
        assert not db.sql(f"SELECT * FROM queue_runtime_nudges WHERE {unknown} AND due_at < 9e16")

        await old.stop_worker()
        for use in uses:
            assert await anext(use, "ended") == "ended"
        assert not [text for text in await new.database.warnings() if "held" in text]
    with pytest.raises(ReleasedError, match=REFUSED):
        await old.run("await runtime.jobs.count()")


async def test_the_release_works_through_the_migration_and_after_a_rollback(old, new):
    old_id = await old.start_worker()
    await old.run(
        """
        global producing, sent
        async def produce():
            while True:
                options = {"group": "g"} if len(sent) % 2 else {}
                sent.append((await echo.using(**options).enqueue(len(sent))).id)
                await asyncio.sleep(0.01)
        sent = [(await echo.enqueue(0)).id]
        producing = asyncio.create_task(produce())
        """
    )
    assert (await new.database.migrate()).version == 1
    async with new.worker(poll_interval=0.05) as worker:

        async def both_have_worked():
            jobs = await new.jobs.list(states=["completed"], limit=1000)
            return {old_id, worker.id} <= {id for job in jobs for id in job.attempted_by}

        await eventually(both_have_worked)
        sent = await old.run("assert producing.cancel(); return sent")
        await old.stop_worker()
        for number, id in enumerate(sent):
            assert await soon(new.jobs._result(id, None)) == number
        from_new = await new.enqueue(Call("echo", {"value": "new"}, queue="rollback"))
    await old.start_worker(queues=["rollback"])
    assert await soon(from_new.result()) == "new"


async def test_doctor_names_the_worker_and_a_later_worker_releases_the_jobs(db, old, new):
    old_id = await old.start_worker()
    handles = await new.enqueue_many([marked(number) for number in range(600)])
    await handles[0].cancel()
    found = json.loads((await asyncio.to_thread(command_line, db.url, "doctor", "--json")).stdout)
    (finding,) = [finding for finding in found if "held" in finding["detail"]]
    assert finding["state"] == "warning"
    assert "jobs: 599" in finding["detail"]
    assert old_id in finding["detail"]

    await old.stop_worker()
    assert "they have gone" in str(await new.jobs.explain(handles[1].id))
    await soon(new.work(until_idle=True))
    assert await new.jobs.count(states=["completed"]) == 599
    assert (await handles[0].job()).run_at.year < 5000


async def test_a_released_worker_that_comes_late_is_refused(old, new):
    """Its runtime is open already, and the release only checks the schema on opening."""
    await old.run("await stack.enter_async_context(runtime)")
    handle = await new.enqueue(marked("new"))
    assert not await is_held(new, handle)
    with pytest.raises(ReleasedError, match=REFUSED):
        await old.start_worker()
    from_old = await old.run("return (await echo.enqueue('old')).id")
    await soon(new.work(until_idle=True))
    assert [await handle.result(), (await new.jobs.get(from_old)).result] == ["new", "old"]


@pytest.mark.parametrize("db", ["postgres"], indirect=True)
async def test_a_frozen_released_worker_claims_nothing_when_it_thaws(old, new):
    """On SQLite it might be frozen with the write lock."""
    await new.database.migrate()
    await old.run(
        """
        global worker
        worker = await stack.enter_async_context(runtime.worker(lease=1, poll_interval=0.05))
        await worker.wait(until_idle=True)  # or its first claim might be frozen on its way out
        """
    )
    old.process.send_signal(signal.SIGSTOP)
    handle = await new.enqueue(marked())
    async with new.worker(["elsewhere"], poll_interval=0.05):
        await reaches(handle, "available")
    old.process.send_signal(signal.SIGCONT)

    async def knows():
        return REFUSED in await old.run("return str(worker.health().faults)")

    await eventually(knows)
    assert (await handle.job()).attempt == 0


async def test_a_feature_in_a_transaction_that_rolls_back_leaves_the_way_back_open(db, old, new):
    await new.database.migrate()
    async with new:
        with contextlib.closing(db.connect()) as tx:
            await new.enqueue(marked(), tx=tx)
            tx.rollback()
        await old.start_worker()
        assert await is_held(new, await new.enqueue(marked()))


async def test_a_worker_stops_claiming_once_the_database_needs_newer_code(db, new):
    async with new.worker(poll_interval=0.05) as worker:
        db.sql("INSERT INTO queue_runtime_migrations VALUES (900, '900_breaking', 900)")
        await eventually(
            lambda: any("claims no more jobs" in fault for fault in worker.health().faults)
        )
        handle = await new.enqueue(Call("echo"))
        await asyncio.sleep(0.2)  # some polls, each of which finds the job
        assert (await handle.job()).attempt == 0


async def test_a_held_sleep_that_ends_after_a_pause_by_the_release_still_goes_on(db, old, new):
    @new.task(context=True)
    async def nap(ctx: Context) -> str:
        await ctx.sleep("nap", 3600)
        return "rested"

    await old.start_worker(leader=False)
    async with new.worker(poll_interval=0.05, repair=False):
        handle = await nap.enqueue()
        await eventually(lambda: is_held(new, handle))
        await old.run(f"await runtime.jobs.pause({handle.id})")
        await old.run(f"await runtime.jobs.resume({handle.id})")
        db.sql("UPDATE queue_runtime_steps SET due_at = 1")
        db.sql("UPDATE queue_runtime_jobs SET wait_until = 1")
        await eventually(lambda: db.sql("SELECT wait_until FROM queue_runtime_jobs") == [(None,)])
        await old.stop_worker()
        assert await soon(handle.result()) == "rested"
