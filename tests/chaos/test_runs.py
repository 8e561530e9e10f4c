"""Short fault runs, with real processes."""

import pytest

from tests.chaos.run import Plan, run
from tests.support.cluster import HOW_TO_GET_POSTGRES, find_binaries


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, missing):
    if request.param == "postgres" and find_binaries() is None:
        missing(f"Postgres was not found: {HOW_TO_GET_POSTGRES}")
    return request.param


def broken_rules(result):
    return {problem.partition(":")[0] for problem in result.problems}


async def sabotaged(monkeypatch, folder, how, database, **plan):
    monkeypatch.setenv("SABOTAGE", how)
    return await run(Plan(database, seed=1, worker_module="tests.chaos.sabotaged", **plan), folder)


@pytest.mark.parametrize(
    "database", ["sqlite", pytest.param("postgres", marks=pytest.mark.long)], indirect=True
)
@pytest.mark.timeout(300)
async def test_every_promise_survives_a_killed_worker(database, tmp_path):
    """The lease is long, since a worker that is starved for a whole one repeats its jobs."""
    plan = Plan(database, jobs=100, faults=1, seed=1, lease=5, only=("kill_worker",))
    assert (await run(plan, tmp_path)).problems == []


@pytest.mark.long
@pytest.mark.timeout(300)
async def test_every_promise_survives_each_kind_of_fault(database, tmp_path):
    result = await run(Plan(database, jobs=1000, faults=6, seed=1), tmp_path)
    assert result.problems == []


@pytest.mark.usefixtures("released")
@pytest.mark.long
async def test_every_promise_survives_a_deploy_over_the_release(database, tmp_path):
    plan = Plan(database, jobs=400, faults=2, seed=1, lease=5, only=("kill_worker",), released=True)
    assert (await run(plan, tmp_path)).problems == []


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
@pytest.mark.long
async def test_the_checker_catches_a_broken_fence(database, monkeypatch, tmp_path):
    """On SQLite the frozen worker might hold the write lock, and then loses no job."""
    load = {"jobs": 150, "mix": {"slow": 1}, "faults": 2, "only": ("freeze_worker",), "lease": 1}
    result = await sabotaged(monkeypatch, tmp_path, "fence", database, **load)
    assert "outcome" in broken_rules(result)


@pytest.mark.long
async def test_the_checker_catches_a_dropped_wake(monkeypatch, tmp_path):
    load = {"jobs": 400, "mix": {"grouped": 1}, "faults": 1, "only": ("kill_worker",)}
    result = await sabotaged(monkeypatch, tmp_path, "wake", "sqlite", patience=1, **load)
    assert "stuck" in broken_rules(result)
