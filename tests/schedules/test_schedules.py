"""Schedules, on a clock that the test sets."""

import dataclasses
import json
from datetime import UTC, datetime, timedelta

import pytest

from queue_runtime import Call, ConfigurationError, InvalidInput, NotFound, Runtime, Tasks, Unique
from queue_runtime.testing import harness
from tests.support.transactions import application
from tests.support.waiting import eventually

START = datetime(2026, 3, 7, 12, tzinfo=UTC)
HOUR = 3600
TICK = Call("tick")


def deploy(db, seconds=0, call=TICK, **when):
    """A version of the application that starts this long after `START`, and declares `when`."""
    runtime = db.runtime()
    if when:
        runtime.schedule("s", call, **when)
    return harness(runtime, db.url, now=START + timedelta(seconds=seconds))


async def ticks(t):
    """Let a worker catch up, and give when each job so far was due, in seconds after `START`."""
    await t.drain()
    return [(job.run_at - START).total_seconds() for job in await t.runtime.jobs.list(limit=1000)]


async def test_a_tick_enqueues_the_call_with_its_options(db):
    tasks, ran = Tasks(), []

    @tasks.task(queue="chores", keep=None)
    async def clean(days: int) -> None:
        ran.append(days)

    tasks.schedule("nightly", clean.using(tags=["t"], delay=5).call(30), cron="@daily")
    runtime = db.runtime()
    runtime.include(tasks)
    async with harness(runtime, db.url, now=START) as t:
        await t.advance(12 * HOUR - 1)
        assert await ticks(t) == []
        await t.advance(6)
        assert await ticks(t) == await ticks(t) == [12 * HOUR + 5]
        (job,), (schedule,) = await runtime.jobs.list(), await runtime.schedules.list()
    assert (ran, job.queue, job.tags) == ([30], "chores", ["t"])
    assert (schedule.kind, schedule.queue, schedule.args) == ("clean", "chores", {"days": 30})
    assert (schedule.cron, schedule.every, schedule.declared) == ("@daily", None, True)
    assert (schedule.last_run_at.day, schedule.next_run_at.day) == (8, 9)


@pytest.mark.parametrize(
    ("cron", "day", "fires"),
    [("30 2 * * *", "2026-03-08", "07:00"), ("30 1 * * *", "2026-11-01", "05:30")],
)
async def test_a_daily_schedule_fires_once_on_the_night_the_clocks_change(db, cron, day, fires):
    night = (datetime.fromisoformat(f"{day}T05:00Z") - START).total_seconds()
    async with deploy(db, night, cron=cron, tz="America/New_York") as t:
        for _ in range(4):
            await t.advance(40 * 60)
            await t.drain()
        due = [job.run_at for job in await t.runtime.jobs.list()]
    assert due == [datetime.fromisoformat(f"{day}T{fires}Z")]


async def test_an_interval_longer_than_the_time_between_restarts_still_fires(db):
    for seconds in range(0, 22, 3):
        async with deploy(db, seconds, every=10) as t:
            fired = await ticks(t)
    assert fired == [10, 20]


@pytest.mark.parametrize("when", [{"every": 60}, {"cron": "* * * * *"}])
async def test_a_clock_that_is_set_back_repeats_no_tick(db, when):
    for seconds, fired in ((0, []), (60, [60]), (30, [60]), (61, [60]), (120, [60, 120])):
        async with deploy(db, seconds, **when) as t:
            assert await ticks(t) == fired


@pytest.mark.parametrize(
    ("missed", "hours"), [("once", [500]), ("skip", []), ("all", range(1, 501))]
)
async def test_after_downtime_missed_decides_what_is_made_up_for(db, missed, hours):
    async with deploy(db, cron="@hourly", missed=missed) as t:
        await t.advance(500.5 * HOUR)
        assert await ticks(t) == [hour * HOUR for hour in hours]
        await t.advance(0.5 * HOUR)
        await t.drain()
        assert await t.runtime.jobs.count() == len(hours) + 1


async def test_a_pause_survives_a_deploy_and_its_ticks_are_not_made_up_for(db):
    async with deploy(db, every=10, missed="all") as t:
        assert (await t.runtime.schedules.pause("s")).paused
    async with deploy(db, 35, Call("changed"), every=10, missed="all") as t:
        assert await ticks(t) == []
        assert not (await t.runtime.schedules.resume("s")).paused
        assert await ticks(t) == []
        await t.advance(5)
        assert await ticks(t) == [40]
        assert len(await t.enqueued("changed")) == 1


@pytest.mark.parametrize("when", [{"every": 60}, {"cron": "* * * * *"}])
async def test_a_pause_of_many_ticks_is_not_made_up_for_either(db, when):
    async with deploy(db, missed="all", **when) as t:
        await t.runtime.schedules.pause("s")
        await t.advance(24 * HOUR + 30)
        await t.runtime.schedules.resume("s")
        await t.advance(30)
        assert await ticks(t) == [24 * HOUR + 60]


async def test_a_changed_timetable_starts_from_the_deploy(db):
    async with deploy(db, every=10):
        pass
    async with deploy(db, 15, every=100) as t:
        assert await ticks(t) == []
        await t.advance(100)
        assert await ticks(t) == [115]


async def test_a_schedule_removed_from_the_code_stops_and_is_forgotten_after_a_month(db):
    async with deploy(db, every=10) as t:
        await t.advance(10)
        assert await ticks(t) == [10]
    async with deploy(db, 100) as t:
        assert await ticks(t) == [10]
        (schedule,) = await t.runtime.schedules.list()
        assert (schedule.declared, schedule.active) == (True, False)
        await t.advance(timedelta(days=31))

        async def forgotten():
            return not await t.runtime.schedules.list()

        async with t.runtime.worker():
            await eventually(forgotten)


async def test_a_leader_fires_what_only_another_worker_declares(db):
    async with deploy(db, every=10) as new, new.runtime.worker(leader=False), deploy(db, 10) as old:
        assert await ticks(old) == [10]


async def test_a_schedule_that_is_put_lives_in_the_database_until_it_is_deleted(db):
    async with deploy(db) as t:
        await t.runtime.schedules.put("s", Call("first"), every=timedelta(seconds=10))
        await t.advance(5)
        stored = await t.runtime.schedules.put("s", Call("second", {"a": 1}), every=10)
        assert (stored.declared, stored.active, stored.args) == (False, True, {"a": 1})
    async with deploy(db, 10) as t:
        assert await ticks(t) == [10]
        await t.runtime.schedules.delete("s")
        await t.advance(10)
        assert await ticks(t) == [10]
        assert (len(await t.enqueued("second")), await t.runtime.schedules.list()) == (1, [])


async def test_a_declared_schedule_cannot_be_replaced_or_deleted_while_it_is_in_use(db):
    async with deploy(db, every=10) as app, deploy(db) as operator:
        async with app.runtime.worker():
            for schedules in (app.runtime.schedules, operator.runtime.schedules):
                for change in (schedules.put("s", TICK, every=1), schedules.delete("s")):
                    with pytest.raises(InvalidInput, match="declared in code; pause it"):
                        await change
        await operator.runtime.schedules.delete("s")
        assert await operator.runtime.schedules.list() == []


async def test_trigger_enqueues_now_even_when_paused_and_moves_no_tick(db):
    async with deploy(db, 0, Call("tick", unique=Unique()), every=10) as t:
        before = await t.runtime.schedules.pause("s")
        first, second = [await t.runtime.schedules.trigger("s") for _ in range(2)]
        assert ((await first.job()).state, second.outcome) == ("available", "duplicate")
        assert await t.runtime.schedules.list() == [dataclasses.replace(before, last_run_at=t.now)]


async def test_a_unique_call_skips_ticks_while_its_last_job_is_unfinished(db, caplog):
    caplog.set_level("INFO", "queue_runtime")
    async with deploy(db, 0, Call("tick", unique=Unique()), every=10) as t:
        for _ in range(2):
            await t.advance(10)
            assert await ticks(t) == [10]
    assert "schedule 's' skipped a duplicate of job" in caplog.text


@pytest.mark.parametrize("when", [{"every": 24 * HOUR}, {"cron": "0 12 * * *"}])
@pytest.mark.parametrize(("period", "days"), [(24, [1, 2, 3, 4]), (48, [1, 3])])
async def test_a_unique_period_counts_from_the_tick_however_late_it_fired(db, when, period, days):
    runtime = db.runtime()
    report = runtime.task(lambda: None, name="report", keep=None)
    runtime.schedule("s", report.using(unique=Unique(period=period * HOUR)).call(), **when)
    async with harness(runtime, db.url, now=START) as t:
        for day, late in enumerate((5 * HOUR, 0.002, 0.001, 0), 1):
            await t.advance(START + timedelta(days=day, seconds=late) - t.now)
            fired = await ticks(t)
    assert fired == [day * 24 * HOUR for day in days]


async def test_an_expression_is_listed_as_written_and_stored_as_any_release_reads_it(db):
    async with deploy(db, cron="0 9 * * sat-sun") as t:
        assert [s.cron for s in await t.runtime.schedules.list()] == ["0 9 * * sat-sun"]
    ((stored,),) = db.sql("SELECT timetable FROM queue_runtime_schedules")
    assert json.loads(stored)["cron"] == "0 9 * * 6,0"


async def test_a_tick_whose_key_is_in_an_open_transaction_holds_up_no_other(postgres):
    async with deploy(postgres) as t, application(postgres) as app:
        calls = [Call("tick", {"n": n}, unique=Unique()) for n in range(5)]
        for n, call in enumerate(calls):
            await t.runtime.schedules.put(f"s{n}", call, every=10)
        await t.runtime.enqueue(calls[2], tx=app.tx)
        await t.advance(10)

        async def fired(count):
            return await t.runtime.jobs.count() == count

        async with t.runtime.worker():
            await eventually(lambda: fired(4))
            await app.rollback()
            await eventually(lambda: fired(5))


async def test_a_tick_may_enqueue_a_tree(db):
    async with deploy(db, 0, TICK.with_children(Call("a"), Call("b")), every=10) as t:
        await t.advance(10)
        await t.drain()
        parent, *children = await t.enqueued()
    assert (parent.state, [child.parent_id for child in children]) == ("pending", [parent.id] * 2)


async def test_a_damaged_schedule_is_paused_holds_up_no_other_and_can_be_deleted(db):
    async with deploy(db, every=10) as t:
        schedules = t.runtime.schedules
        await schedules.put("damaged", TICK, every=10)
        db.sql("UPDATE queue_runtime_schedules SET draft = 'nonsense' WHERE name = 'damaged'")
        await t.advance(10)
        assert await ticks(t) == [10]
        assert [(s.name, s.paused) for s in await schedules.list()] == [
            ("damaged", True),
            ("s", False),
        ]
        await schedules.delete("damaged")
        assert len(await schedules.list()) == 1


async def test_a_schedule_locked_on_postgres_holds_up_no_start_and_no_other_schedule(postgres):
    async with deploy(postgres, every=10) as t, application(postgres) as app:
        await t.runtime.schedules.put("other", Call("other"), every=10)
        await t.runtime.schedules.pause("s", tx=app.tx)
        await t.advance(10)
        async with t.runtime.worker():
            await eventually(lambda: t.enqueued("other"))
            await app.rollback()
            await eventually(lambda: t.enqueued("tick"))


async def test_an_unknown_name_is_not_found(runtime):
    for action in ("pause", "resume", "trigger", "delete"):
        with pytest.raises(NotFound, match="no schedule named 'nope'"):
            await getattr(runtime.schedules, action)("nope")


def test_a_bad_schedule_fails_at_its_declaration():
    runtime = Runtime()
    for name, call, when, message in (
        ("s", TICK, {"cron": "0 25 * * *"}, "Bad hour"),
        ("s", TICK, {"cron": "@daily", "tz": "Berlin"}, "no time zone"),
        ("s", "tick", {"every": 1}, "must be a Call"),
        ("s", TICK.using(run_at=START), {"every": 1}, "no run_at"),
        ("a\nb", TICK, {"every": 1}, "on one line"),
    ):
        with pytest.raises(InvalidInput, match=message):
            runtime.schedule(name, call, **when)
    runtime.schedule("s", TICK, every=1)
    with pytest.raises(ConfigurationError, match="two schedules are named 's'"):
        runtime.schedule("s", TICK, every=2)
