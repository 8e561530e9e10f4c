import json

from queue_runtime import Call


async def test_jobs_are_found_and_changed_by_argument_and_by_text(cli, runtime):
    arguments = [{"order": 4711}, {"order": 47110}, {"order": "A-1", "to": "Zoë"}]
    await runtime.enqueue_many(Call("a", args) for args in arguments)

    async def found(*options):
        return [job["id"] for job in await cli.json("jobs", "list", *options)]

    assert await found("--arg", "order=4711") == [1]
    assert await found("--arg", "order=A-1", "--arg", "to=Zoë") == [3]
    assert await found("--search", "4711", "--within", "5s") == [2, 1]
    assert "NAME=VALUE" in await cli.error("jobs", "list", "--arg", "4711", status=2)
    assert "a filter" in await cli.error("jobs", "cancel", "--search", "", status=2)
    assert await cli("jobs", "cancel", "--search", "zoë") == "Cancelled 1 job.\n"
    assert "was cancelled" in await cli("jobs", "explain", "#3")


async def test_a_job_is_watched_from_another_process_and_its_logs_are_read(db, cli, start):
    from tests.cli import shop

    runtime = db.runtime(job_logs="INFO")
    runtime.include(shop.tasks)
    job = await runtime.enqueue(shop.send.call("a\x1b@b"))
    watcher = await start(db, "jobs", "watch", job.id, "--json")
    await watcher.says("available")
    await runtime.work(until_idle=True)
    assert await watcher.exits() == 0
    assert json.loads(watcher.output.splitlines()[-1])["state"] == "completed"
    assert "attempt 1 INFO shop: sending to a\\x1b@b\n" in await cli("jobs", "logs", job.id)


async def test_a_graph_is_listed(cli, runtime):
    first = Call("first")
    await runtime.enqueue_many([first, Call("second", after=first)])
    assert (await cli("jobs", "graph", 1)).split()[-4:] == ["2", "second", "pending", "1"]
