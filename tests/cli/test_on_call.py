"""What whoever is on call asks: why a change did nothing, which task is slow, who waits."""

from queue_runtime import Call, Context, Discard, RateLimit, Unique


async def test_a_typed_number_finds_its_text_and_a_query_finds_a_task(cli, runtime):
    await runtime.enqueue_many(Call("ship", {"order": order}) for order in (4713, "4713", 47130))
    assert await cli("jobs", "count", "--arg", "order=4713") == "2\n"
    assert await cli("jobs", "count", "--arg", 'order="4713"') == "1\n"
    assert await cli("jobs", "count", "--query", "SHIP #3") == "1\n"
    assert "matches every job" in await cli.error("jobs", "delete", "--query", " ", "--yes")


async def test_a_group_is_split_and_a_retry_says_what_it_left(cli, runtime):
    @runtime.task(unique=Unique())
    async def charge(card: str) -> None:
        raise Discard(f"no card '{card}'")

    await runtime.enqueue_many([charge.call("visa"), charge.call("amex")])
    await runtime.work(until_idle=True)
    assert "no card 'amex'" in await cli("jobs", "failures", "--split")
    rival = await charge.enqueue("amex")
    result = await cli.run("jobs", "retry", "--message", "no card 'amex'")
    assert result.stdout == "Retried 0 jobs.\n"
    assert result.stderr == f"Job 2 was left, because job {rival.id} holds its unique key.\n"


async def test_tokens_for_a_new_key_are_noted_and_taken_back(cli, runtime):
    @runtime.task(limits=[RateLimit("credits", 0, by="user")])
    async def render(user: str) -> None: ...

    await runtime.limits.add_tokens("credits", 1, "ada")
    assert "is new" in (await cli.run("limits", "add-tokens", "credits", 9, "--key", "ad")).stderr
    await cli("limits", "remove-tokens", "credits", 7, "--key", "ad")
    found = await cli.json("limits", "keys", "credits", "--search", "ad")
    assert [(key["key"], key["tokens"]) for key in found] == [("ad", 2), ("ada", 1)]
    assert "Nothing was changed" in await cli("limits", "reset", "credits")


async def test_tasks_and_doctor_name_a_task_that_fails(cli, runtime):
    @runtime.task
    async def charge() -> None:
        raise Discard("no")

    assert "No task has run" in await cli("tasks")
    await runtime.enqueue_many([charge.call()] * 6)
    await runtime.work(until_idle=True)
    assert (await cli("tasks", "charge")).splitlines()[1].split()[:5] == [
        "charge",
        "now",
        "0",
        "0",
        "100%",
    ]
    (task,) = await cli.json("tasks", "--last", "5m", "--history")
    assert (task["now"]["failed"], len(task["history"])) == (6, 5)
    assert "task 'charge' is failing: 6 of its last 6" in await cli("doctor")


async def test_a_waiting_flow_is_found_and_answered(cli, runtime):
    @runtime.task(context=True)
    async def review(ctx: Context) -> None:
        await ctx.wait("editor", int, signal="score")

    await review.enqueue()
    await runtime.work(until_idle=True)
    assert await cli.json("jobs", "waits") == [{"jobs": 1, "reason": "signal", "name": "score"}]
    assert "signal score" in await cli("jobs", "list", "--waiting-for", "score")
    assert "for a whole number" in await cli("jobs", "show", 1)
    assert "must be a whole number" in await cli.error("jobs", "answer", 1, "editor", "high")
    await cli("jobs", "answer", 1, "editor", 7)
    assert "already has an answer" in await cli.error("jobs", "answer", 1, "editor", 8)
