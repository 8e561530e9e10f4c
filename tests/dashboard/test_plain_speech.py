"""A page says only what happened, and a button acts on what was meant."""

import asyncio

import pytest

from queue_runtime import Call, Discard, Unique
from tests.dashboard.reading import follow, form_of, get, post, press, text_of


async def test_a_form_that_two_servers_are_sent_acts_once(db, t, client, connect, send):
    await t.runtime.schedules.put("ping", send.call("a@b"), every=60)
    other = await connect(db.runtime(), allow_anyone=True)
    form = form_of(await client.get("/schedules"), "Run now")
    pages = await asyncio.gather(client.post(**form), other.post(**form))
    assert all("Enqueued job 1 for" in text_of(page) for page in pages)
    assert sum("sent twice, and acted once" in text_of(page) for page in pages) == 1
    assert await t.runtime.jobs.count() == 1

    call = {"json": {"name": "ping"}, "headers": {"Idempotency-Key": "k"}}
    answers = [(await c.post("/api/schedules/trigger", **call)).json() for c in (client, other)]
    assert answers == [{"id": 2, "outcome": "inserted"}] * 2

    await t.advance(2 * 86400)
    await t.drain()
    assert db.sql("SELECT name FROM queue_runtime_entries") == []


async def test_a_form_that_was_refused_can_be_sent_again(t, client, send):
    once = send.using(unique=Unique())
    first = await once.enqueue("a@b")
    await first.cancel()
    form = form_of(await client.get(f"/jobs/{first.id}"), "Retry")
    rival = await once.enqueue("a@b")
    assert "holds its unique key" in text_of(await client.post(**form), 409)
    assert ">Retry<" not in (await client.get(f"/jobs/{first.id}")).text
    await rival.cancel()
    assert "is now available" in text_of(await client.post(**form))


async def test_a_group_shows_its_messages_and_is_split_by_them(t, client):
    @t.runtime.task
    async def charge(card: str) -> None:
        raise Discard(f"declined\nfor card '{card}'")

    cards = ["visa"] * 3 + ["amex"] * 2 + list("abcde")
    await t.runtime.enqueue_many(map(charge.call, cards))
    await t.drain()
    (group,) = (await get(client, "/failures"))["failures"]
    assert (group["distinct"], list(group["messages"].values())) == (7, [3, 2, 1, 1, 1])
    page = await follow(client, await client.get("/failures"), "Show more messages")
    assert "1 declined | for card 'e'" in text_of(page)
    await press(client, await follow(client, page, "Retry these"), "Retry 3 jobs")
    assert [job.args["card"] for job in await t.enqueued()] == ["visa"] * 3


async def test_a_job_that_still_runs_is_not_called_cancelled(t, client):
    started, finish = asyncio.Event(), asyncio.Event()

    @t.runtime.task
    async def stubborn() -> None:
        started.set()
        try:
            await finish.wait()
        finally:
            await finish.wait()

    await stubborn.enqueue()
    await stubborn.using(delay=60).enqueue()
    async with t.runtime.worker():
        await started.wait()
        page = await client.get("/jobs/confirm?verb=cancel&kinds=stubborn")
        assert "1 of them is running" in text_of(page)
        done = await press(client, page, "Cancel 2 jobs")
        assert "Cancelled 1 job. Asked 1 running job to stop." in text_of(done)
        assert "running asked to stop" in text_of(await client.get("/jobs"))
        assert "Nothing was changed: job 1 is running" in text_of(
            await client.post("/jobs/1/cancel")
        )
        assert await post(client, "/jobs/cancel", ids=[1]) == {"changed": 0, "stopping": 1}
        finish.set()


async def test_a_retry_that_can_do_nothing_says_why_before_and_after(t, client, send):
    calls = [send.using(unique=Unique()).call(to) for to in "ab"]
    await t.runtime.enqueue_many(calls)
    await t.runtime.enqueue(Call("next", after=[1]))
    await t.runtime.enqueue(Call("next", after=[3]))
    await t.drain(raise_errors=False)
    stale = await client.get("/jobs/confirm?verb=retry&kinds=send")
    rival, _ = await t.runtime.enqueue_many(calls)

    because = f"because job {rival.id} holds its unique key"
    done = text_of(await press(client, stale, "Retry 2 jobs")).replace(" ,", ",")
    assert f"Retried 0 jobs. Left 2, such as job 1, {because}" in done
    page = text_of(await client.get("/jobs/confirm?verb=retry&ids=1&ids=2"))
    assert "No job to retry" in page and because in page
    chain = await post(client, "/jobs/retry", ids=[3, 4])
    assert ["cancelled with job 1," in why for why in chain["obstacles"].values()] == [True] * 2


async def test_a_retry_by_kind_offers_only_failures(t, client, send):
    await t.runtime.enqueue_many(
        [send.call("x"), send.call("a@b"), send.using(delay=99).call("a@b")]
    )
    await t.drain(raise_errors=False)
    page = await client.get("/jobs/confirm?verb=retry&kinds=send")
    assert "1 completed job" in text_of(page) and "1 job that has not failed" in text_of(page)
    await press(client, page, "Retry 1 job")
    states = [job.state for job in await t.runtime.jobs.list()]
    assert states == ["available", "completed", "scheduled"]


async def test_a_delete_says_which_jobs_are_still_needed(t, client, send):
    await t.runtime.enqueue(Call("root").with_children([send.call("a@b")]))
    read = await send.enqueue("a@b")
    await t.runtime.enqueue(Call("next", after=[read]))
    await t.drain()
    assert await post(client, "/jobs/delete", kinds=["send"]) == {
        "changed": 0,
        "obstacles": {"2": "its parent needs it", "3": "a dependant needs it"},
    }


@pytest.mark.parametrize("what", ["queue", "schedule"])
async def test_pausing_and_resuming_say_when_they_did_nothing(t, client, what):
    await t.runtime.schedules.put("daily", Call("report"), cron="@daily")
    for verb, said in [
        ("resume", f"Nothing was changed: {what} daily had not been paused."),
        ("pause", f"Paused {what} daily."),
        ("pause", f"Nothing was changed: {what} daily had already been paused."),
        ("resume", f"Resumed {what} daily."),
    ]:
        assert said in text_of(await client.post(f"/{what}s/{verb}?name=daily"))
