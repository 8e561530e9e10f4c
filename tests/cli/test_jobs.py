import re

import pytest

from queue_runtime import Call
from tests.support.waiting import eventually


@pytest.fixture
async def history(cli, runtime):
    """Job 1 completed, 2 and 3 were discarded, and 4 waits in a queue that nobody serves."""
    await runtime.enqueue_many(
        [
            Call("stepped", tags=["a", "b"]),
            Call("fail", {"message": "no stock"}, max_attempts=1, metadata={"shop": 7}),
            Call("fail", {"message": "no stock"}, max_attempts=1, priority=2, tags=["b"]),
            Call("other", queue="far", group="g"),
        ]
    )
    await cli.work()


async def states(runtime):
    return [job.state for job in await runtime.jobs.list()]


async def test_list_is_newest_first_and_pages(cli, history):
    first = await cli.run("jobs", "list", "-n", 3)
    assert [line.split()[0] for line in first.stdout.splitlines()] == ["ID", "4", "3", "2"]
    assert re.search(r'2 +fail +default +discarded +1/1 .*{"message": "no stock"}', first.stdout)
    (rest,) = await cli.json("jobs", "list", "--after", first.stderr.split()[-1])
    assert (rest["id"], rest["progress"]) == (1, {"done": 1, "total": 2})


async def test_each_filter_narrows_a_list(cli, history):
    for words, ids in {
        "--state completed,discarded": [1, 2, 3],
        "--kind stepped --kind other": [1, 4],
        "--queue far": [4],
        "--priority 2": [3],
        "--tag a --tag b": [1],
        "--any-tag a --any-tag b": [1, 3],
        "--group g": [4],
        '--metadata {"shop":7}': [2],
        "--parent 1": [],
        "--created-after 1h": [1, 2, 3, 4],
        "--created-before 1h": [],
        "--finalized-after 2000-01-01T00:00Z --kind fail": [2, 3],
        "--finalized-before 2000-01-01T00:00Z": [],
    }.items():
        jobs = await cli.json("jobs", "list", "--sort", "id", *words.split())
        assert [job["id"] for job in jobs] == ids, words
    assert "not one of available" in await cli.error("jobs", "list", "--state", "dead", status=2)


async def test_failures_are_grouped_by_an_error_that_filters_take(cli, history):
    (group,) = await cli.json("jobs", "failures")
    assert (group["count"], group["error"]) == (2, "RuntimeError: no stock")
    assert await cli("jobs", "count", "--error", group["error"]) == "2\n"


async def test_show_has_errors_steps_progress_and_the_explanation(cli, history):
    failed = await cli("jobs", "show", 2)
    assert failed.startswith("Job 2 was discarded")
    assert "raise RuntimeError(message)" in failed
    assert re.search(r"(?s)progress +1 of 2.*Step charge.*ch_1", await cli("jobs", "show", 1))
    job = await cli.json("jobs", "show", 1)
    assert (job["steps"][0]["result"], job["explanation"]["reason"]) == ("ch_1", "completed")


async def test_explain_says_why_a_job_waits(cli, history):
    assert "no live worker serves queue 'far'" in await cli("jobs", "explain", 4)
    assert (await cli.json("jobs", "explain", 4))["reason"] == "no_worker"


async def test_tree_shows_descendants_in_order(cli, runtime):
    await runtime.enqueue(Call("a").with_children(Call("b").with_children(Call("c")), Call("d")))
    drawn = re.sub(r"\d+ | (pending|available) {}", "", await cli("jobs", "tree", 1))
    assert drawn == "a\n├─ b\n│  └─ c\n└─ d\n"
    tree = await cli.json("jobs", "tree", 1)
    assert tree["children"][0]["children"][0]["job"]["kind"] == "c"


async def test_a_job_that_does_not_exist_is_an_error(cli, runtime):
    for verb in ("show", "explain", "tree", "cancel", "retry", "clone", "delete", "pause"):
        assert "job 99 does not exist" in await cli.error("jobs", verb, 99)


async def test_cancel_takes_an_id_ids_or_a_filter(cli, runtime):
    await runtime.enqueue_many(Call(kind) for kind in "aaabc")
    assert await cli("jobs", "cancel", 1) == "Job 1 is cancelled.\n"
    assert "job 99 does not exist" in await cli.error("jobs", "cancel", 5, 99)
    assert await cli.json("jobs", "cancel", 2, 3) == {"changed": 2}
    assert await cli("jobs", "cancel", "--kind", "b") == "Cancelled 1 job.\n"
    assert await states(runtime) == ["cancelled"] * 4 + ["available"]


async def test_a_change_needs_ids_or_a_filter(offline):
    for verb in ("cancel", "retry", "delete"):
        assert "give the ids of jobs, or a filter" in await offline.error("jobs", verb, status=2)
        assert "or a filter" in await offline.error("jobs", verb, "--metadata", "{}", status=2)


async def test_a_retry_by_filter_leaves_completed_jobs_unless_asked(cli, runtime, history):
    assert await cli.json("jobs", "retry", "--queue", "default") == {"changed": 2}
    assert (await states(runtime))[:3] == ["completed", "available", "available"]
    assert await cli.json("jobs", "retry", "--state", "completed") == {"changed": 1}


async def test_retry_and_clone_can_correct_the_arguments(cli, history):
    good, bad = ("--args", '{"message": "x"}'), ("--args", "{}", "--app", cli.app)
    for verb, id in (("clone", 5), ("retry", 2)):
        assert "message" in await cli.error("jobs", verb, 2, *bad)
        job = await cli.json("jobs", verb, 2, *good)
        assert (job["id"], job["state"], job["args"]) == (id, "available", {"message": "x"})
    assert "one job" in await cli.error("jobs", "retry", 2, 3, *good, status=2)


async def test_a_bulk_delete_needs_confirmation(cli, runtime):
    await runtime.enqueue_many(Call(kind) for kind in "aabbcd")
    for answer in ("n\n", "\n", ""):
        refused = await cli.run("jobs", "delete", "--kind", "a", input=answer, status=1)
        assert "Delete 2 jobs" in refused.stderr
        assert "pass --yes" in refused.stderr
    assert await runtime.jobs.count() == 6
    assert "Deleted 2 jobs." in await cli("jobs", "delete", "--kind", "a", input="y\n")
    assert await cli.json("jobs", "delete", 3, 4, "--yes") == {"changed": 2}
    assert await cli("jobs", "delete", 5) == "Deleted job 5.\n"
    assert [job.kind for job in await runtime.jobs.list()] == ["d"]


async def test_a_job_is_paused_resumed_and_updated(cli, runtime):
    await runtime.enqueue(Call("a", priority=5))
    assert await cli("jobs", "pause", 1) == "Job 1 is pending, and paused.\n"
    assert await cli("jobs", "resume", 1) == "Job 1 is available.\n"
    job = await cli.json("jobs", "update", 1, "--priority", 0, "--run-at", "2100-01-01T00:00Z")
    assert (job["priority"], job["state"]) == (0, "scheduled")
    assert job["run_at"] == "2100-01-01T00:00:00+00:00"


async def test_a_narrow_terminal_loses_no_column(sqlite, terminal):
    kind = "k" * 100
    await sqlite.runtime().enqueue(Call(kind, {"sku": 7}))
    _, screen = await terminal(sqlite, "jobs", "list")
    await eventually(lambda: kind in screen() and '{"sku": 7}' in screen())
