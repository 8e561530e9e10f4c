from decimal import Decimal

from queue_runtime import Call, Unique
from tests.dashboard.reading import follow, get, links_of, post, press, text_of
from tests.support.waiting import eventually


async def test_a_job_is_paused_resumed_cancelled_retried_cloned_and_deleted(t, client, send):
    id = (await send.enqueue("a@b")).id
    assert (await post(client, f"/jobs/{id}/pause"))["job"]["paused"]
    assert (await post(client, f"/jobs/{id}/resume"))["job"]["state"] == "available"
    assert (await post(client, f"/jobs/{id}/cancel"))["job"]["state"] == "cancelled"
    clone = (await post(client, f"/jobs/{id}/clone", args={"to": "c@d"}))["job"]
    assert (await post(client, f"/jobs/{id}/retry"))["job"]["state"] == "available"
    assert f"Deleted job {id}." in text_of(await client.post(f"/jobs/{id}/delete"))
    assert [(job.id, job.args) for job in await t.enqueued()] == [(clone["id"], {"to": "c@d"})]
    assert "Deleted" not in text_of(await client.get("/jobs"))


async def test_edit_and_retry_runs_the_job_with_its_new_arguments(t, client, send):
    job = await send.enqueue("nobody")
    await t.drain(raise_errors=False)
    assert '"to": "nobody"' in text_of(await client.get(f"/jobs/{job.id}/edit"))
    page = await client.post(f"/jobs/{job.id}/retry", data={"args": '{"to": "å@b"}'})
    assert f"Job {job.id} is now available." in text_of(page)
    await t.drain()
    assert await job.result() == "sent to å@b"


async def test_a_bad_edit_changes_nothing_and_keeps_what_was_typed(t, client, send):
    job = await send.enqueue("nobody")
    await t.drain(raise_errors=False)
    for typed, cause in [('{"to": ', "JSON object"), ("", "JSON object"), ('{"to": 5}', "str")]:
        text = text_of(await client.post(f"/jobs/{job.id}/retry", data={"args": typed}), 400)
        assert cause in text
        assert f"as a JSON object {typed}".strip() in text
    assert (await job.job()).state == "discarded"


async def test_retry_all_retries_one_group_of_failures_alone(t, client, send):
    await t.runtime.enqueue_many(send.call(to) for to in ["x &=+", "x &=+", "y"])
    await t.drain(raise_errors=False)
    page = await follow(client, await client.get("/failures"), "Retry all")
    page = await press(client, page, "Retry 2 jobs")
    assert page.url.path == "/admin/queue/failures"
    assert "Retried 2 jobs." in text_of(page)
    assert [job.args["to"] for job in await t.enqueued()] == ["x &=+"] * 2


async def test_bulk_changes_take_a_filter(t, client):
    await t.runtime.enqueue_many(Call(kind, {}) for kind in "aabb")
    assert await post(client, "/jobs/cancel", kinds=["a"]) == {"changed": 2}
    assert await post(client, "/jobs/delete", states=["cancelled"]) == {"changed": 2}
    assert [job.kind for job in await t.runtime.jobs.list()] == ["b", "b"]


async def test_a_missing_or_mistyped_filter_deletes_nothing(t, client):
    await t.runtime.enqueue(Call("a", {}))
    assert "needs a filter" in (await post(client, "/jobs/delete", 400))["error"]
    assert "needs a filter" in text_of(await client.post("/jobs/delete", data={"ids": ""}), 400)
    assert "queue" in (await post(client, "/jobs/delete", 400, kinds=["a"], queue="x"))["error"]
    assert await post(client, "/jobs/delete", kinds=["a"], ids=[]) == {"changed": 0}
    assert await t.runtime.jobs.count() == 1


async def test_a_retry_whose_unique_key_is_taken_is_a_conflict(client, send):
    once = send.using(unique=Unique())
    first = await once.enqueue("a@b")
    await first.cancel()
    second = await once.enqueue("a@b")
    assert f"job {second.id} holds" in (await post(client, f"/jobs/{first.id}/retry", 409))["error"]


async def test_a_queue_of_any_name_is_paused_and_resumed(t, client):
    await t.runtime.enqueue(Call("a", {}, queue="eu/../mail ü"))
    for paused in (True, False):
        button = links_of(await client.get("/queues"), "action")[-1]
        assert "queue eu/../mail ü." in text_of(await client.post(f"http://test{button}"))
        assert (await t.runtime.queues.get("eu/../mail ü")).paused is paused


async def test_a_schedule_is_paused_triggered_resumed_and_deleted(t, client, send):
    await t.runtime.schedules.put("ping", send.call("a@b"), every=60)
    await post(client, "/schedules/pause", name="ping")
    assert (await t.runtime.schedules.list())[0].paused
    triggered = await post(client, "/schedules/trigger", name="ping")
    assert [job.id for job in await t.enqueued(send)] == [triggered["id"]]
    await post(client, "/schedules/resume", name="ping")
    assert not (await t.runtime.schedules.list())[0].paused
    await post(client, "/schedules/delete", name="ping")
    assert "ping" in (await post(client, "/schedules/pause", 404, name="ping"))["error"]


async def test_a_limit_is_overridden_and_restored(client, export):
    await client.post("/limits/override?name=exports", data={"limit": "0"})
    assert "exports 0 at once overridden" in text_of(await client.get("/limits"))
    assert (await post(client, "/limits/override", name="exports"))["limit"]["limit"] == 2
    await client.post("/limits/override?name=api", data={"limit": "2.5"})
    assert (await get(client, "/limits"))["limits"][0]["rate"] == 2.5


async def test_tokens_let_waiting_jobs_run(t, client, export):
    await t.runtime.enqueue_many([export.call("north")] * 5)
    await t.drain()
    await post(client, "/limits/reset", name="api")
    await t.drain()
    assert len(await t.enqueued()) == 3
    await post(client, "/limits/add-tokens", name="api", tokens=2)
    await t.drain()
    assert len(await t.enqueued()) == 1


async def test_the_leader_is_asked_to_resign(t, client, send):
    assert await post(client, "/workers/resign") == {"asked": False}
    async with t.runtime.worker():
        await eventually(t.runtime.workers.leader)
        assert "Ask to resign" in text_of(await client.get("/workers"))
        assert await post(client, "/workers/resign") == {"asked": True}


async def test_a_bulk_retry_by_kind_takes_only_failures(t, client, send):
    await t.runtime.enqueue_many([send.call("a@b"), send.call("nobody")])
    await send.using(delay=86400).enqueue("a@b")
    await t.drain(raise_errors=False)
    assert (await get(client, "/jobs/confirm", verb="retry", kinds="send"))["count"] == 1
    assert await post(client, "/jobs/retry", kinds=["send"]) == {"changed": 1}
    assert [job.state for job in await t.runtime.jobs.list()] == [
        "completed",
        "available",
        "scheduled",
    ]


async def test_an_empty_condition_never_widens_a_change(t, client, send):
    await send.using(fair_key="acme").enqueue("a@b")
    for condition in ({"fair_key": None}, {"group": ""}, {"q": ""}, {"metadata": {}}):
        refused = await client.post("/api/jobs/delete", json={"kinds": ["send"], **condition})
        assert (refused.status_code, min(condition) in refused.text) == (400, True)
    assert (await client.post("/api/jobs/delete?kinds=send&fair_key=")).status_code == 400
    assert await t.runtime.jobs.count() == 1


async def test_an_edit_and_a_signal_keep_every_digit_of_a_decimal(t, client):
    @t.runtime.task(context=True)
    async def pay(ctx, amount: Decimal) -> list[Decimal]:
        return [amount, await ctx.wait("fee", Decimal)]

    big, job = "98765432109876543.21", await pay.enqueue(Decimal(1))
    await job.cancel()
    await client.post(f"/jobs/{job.id}/retry", data={"args": f'{{"amount": {big}}}'})
    await client.post(
        f"/api/jobs/{job.id}/signal",
        content=f'{{"name": "fee", "value": {big}}}',
        headers={"content-type": "application/json"},
    )
    await t.drain()
    assert await job.result(0) == [Decimal(big)] * 2
