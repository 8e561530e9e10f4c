import pytest

from tests.support.processes import line_from
from tests.support.waiting import eventually, soon

SLOW = {"poll_interval": 600, "lease": 2000}


async def test_the_first_worker_leads_and_keeps_leading_past_its_term(runtime):
    async with runtime.worker(lease=1) as first, runtime.worker(poll_interval=0.02) as second:
        assert (first.is_leader, second.is_leader) == (True, False)
        elected = await runtime.database.now()

        async def term_has_passed():
            assert not second.is_leader
            return (await runtime.database.now() - elected).total_seconds() > 1.3

        await eventually(term_has_passed)
        assert (await runtime.workers.leader()).id == first.id


@pytest.mark.listens
async def test_a_stopping_leader_has_a_successor_without_waiting_for_a_poll(db):
    async with db.runtime().worker(**SLOW) as first, db.runtime().worker(**SLOW) as second:
        await first.stop()
        await eventually(lambda: second.is_leader)
        assert not first.is_leader


async def test_a_dead_leader_is_replaced_when_its_term_ends(runtime, processes):
    process = await processes.script("""
        async def main():
            async with Runtime().worker(lease=1) as worker:
                say(worker.is_leader)
                await asyncio.Future()

        asyncio.run(main())
    """)
    assert await line_from(process) == "True"
    async with runtime.worker(poll_interval=0.05) as successor:
        process.kill()
        await eventually(lambda: successor.is_leader)


@pytest.mark.parametrize("notify", [True, False])
async def test_a_leader_resigns_on_request(db, notify):
    runtime = db.runtime(notify=notify)
    async with (
        runtime.worker() as first,
        db.runtime(notify=notify).worker(poll_interval=0.02) as second,
    ):
        assert await runtime.workers.request_resign()
        await eventually(lambda: second.is_leader)
        assert not first.is_leader


async def test_a_lone_leader_that_resigned_returns(runtime):
    async with runtime.worker(poll_interval=0.02), runtime.events() as events:
        await runtime.workers.request_resign()
        types = [(await soon(anext(events))).type for _ in range(2)]
    assert types == ["leader_resigned", "leader_elected"]


async def test_a_worker_can_opt_out(runtime):
    ping = runtime.task(lambda: "pong", name="ping")
    async with runtime.worker(leader=False, poll_interval=0.02) as worker:
        assert await soon((await ping.enqueue()).result()) == "pong"
        assert not worker.is_leader
        assert await runtime.workers.leader() is None
        assert not await runtime.workers.request_resign()
