"""Of the live workers that declare a schedule or a limit, the one that started last wins."""

import contextlib
import json
from datetime import UTC, datetime, timedelta

import pytest

from queue_runtime import Call, ConcurrencyLimit
from queue_runtime.testing import harness
from tests.support.statements import containing, record_transactions
from tests.support.waiting import eventually

START = datetime(2026, 3, 7, 12, tzinfo=UTC)


@contextlib.asynccontextmanager
async def version(db, number, *, declares=True, **options):
    """A worker that starts at second `number`, and has that number in both of its declarations."""
    runtime = db.runtime()
    if declares:
        runtime.schedule("s", Call(f"tick{number}"), every=1000 * number)
        runtime.task(lambda: None, name="work", limits=[ConcurrencyLimit("slots", number)])
    async with (
        harness(runtime, db.url, now=START + timedelta(seconds=number)),
        runtime.worker(poll_interval=0.01, lease=3600, **options) as worker,
    ):
        yield worker


@pytest.fixture
def stored(runtime):
    async def stored(number):
        (schedule,), (limit,) = await runtime.schedules.list(), await runtime.limits.list()
        found = (schedule.kind, schedule.every.total_seconds(), limit.limit)
        return found == (f"tick{number}", 1000 * number, number)

    return stored


@pytest.fixture
def several_checks(monkeypatch):
    transactions = record_transactions(monkeypatch)

    async def several_checks():
        transactions.clear()
        await eventually(lambda: len(containing(transactions, "SELECT id, stopped")) > 12)
        return containing(transactions, "INSERT INTO", "queue_runtime_limits")

    return several_checks


async def test_a_canary_wins_while_it_lives_and_no_longer(db, stored, several_checks):
    async with version(db, 1), version(db, 2), version(db, 3, declares=False):
        async with version(db, 4):
            assert not await several_checks(), "the limit was rewritten"
            assert await stored(4)
        await eventually(lambda: stored(2))
        await several_checks()
        assert await stored(2)


async def test_a_pause_and_an_override_outlast_a_canary(db, runtime, stored):
    async with version(db, 1):
        async with version(db, 2):
            await runtime.schedules.pause("s")
            await runtime.limits.override("slots", 1)
        await eventually(lambda: stored(1))
        (schedule,), (limit,) = await runtime.schedules.list(), await runtime.limits.list()
        assert schedule.paused and limit.overridden


def sign_on(db, number):
    """A worker that declares the schedule, and never fires or stores it."""
    profile = {"hostname": "h", "pid": 1, "queues": {}, "kinds": [], "can_lead": False}
    at = int(START.timestamp() + number) * 10**6
    db.sql(
        "INSERT INTO queue_runtime_workers (id, format, profile, schedules, started_at, seen_at,"
        " expires_at) VALUES ('other', 3, ?, ?, ?, ?, ?)",
        *(json.dumps(profile), "\ns\n", at, at, at + 10**12),
    )


async def test_a_schedule_fires_again_when_a_worker_that_declares_it_comes_back(db, runtime):
    async with version(db, 1):
        pass
    async with version(db, 1500, declares=False):
        await eventually(lambda: db.sql("SELECT declared FROM queue_runtime_schedules") == [(2,)])
        assert await runtime.jobs.count() == 0
        sign_on(db, 1500)
        (job,) = await eventually(runtime.jobs.list)
    assert job.run_at == START + timedelta(seconds=1001)
