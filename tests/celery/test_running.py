import logging
import threading
import time
from contextlib import closing
from contextvars import ContextVar

import pytest
from celery import Task, chain, signals
from celery.exceptions import (
    Ignore,
    MaxRetriesExceededError,
    Reject,
    SoftTimeLimitExceeded,
    TaskRevokedError,
    TimeLimitExceeded,
)
from celery.worker.request import Request
from celery.worker.state import successful_requests

from queue_runtime import Call, ConfigurationError, Context, InvalidInput, JobFailed
from queue_runtime.celery import call, transaction
from tests.support.waiting import PATIENCE


def spin():
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        time.sleep(0.01)


def test_a_failure_is_a_dead_letter_whose_retry_resumes_the_chain(app, runtime, add, drain):
    @app.task(name="divide")
    def divide(a, b):
        return a / b

    result = chain(divide.s(6, 0), add.s(1))()
    drain()
    (job,) = runtime.jobs.list_sync()
    assert (job.state, job.attempt) == ("discarded", 1)
    assert job.errors[0].message == "ZeroDivisionError: division by zero"
    assert "a / b" in job.errors[0].traceback
    assert isinstance(app.AsyncResult(result.parent.id).result, ZeroDivisionError)

    runtime.jobs.retry_sync(job.id, {**job.args, "args": [6, 3]})
    drain()
    assert result.get() == 3


def test_celerys_retries_are_attempts_of_one_job_however_many(app, runtime, working):
    seen = []

    @app.task(name="flaky", bind=True, max_retries=22, default_retry_delay=0)
    def flaky(self):
        seen.append((self.request.retries, self.request.delivery_info["redelivered"]))
        raise self.retry()

    with working(), pytest.raises(MaxRetriesExceededError):
        flaky.delay().get(PATIENCE)
    (job,) = runtime.jobs.list_sync(kinds=["flaky"])
    assert seen == [(n, False) for n in range(23)]
    assert (job.state, len(job.errors)) == ("discarded", 23)


def test_a_retry_waits_for_its_countdown(app, runtime, drain):
    @app.task(name="fetch", autoretry_for=[OSError], retry_kwargs={"countdown": 600})
    def fetch():
        raise OSError("no route")

    result = fetch.delay()
    drain()
    (job,) = runtime.jobs.list_sync()
    assert (result.state, job.state) == ("RETRY", "retryable")
    assert job.errors[0].message == "Retry: Retry in 600s: OSError('no route')"
    assert 590 < (job.run_at - job.attempted_at).total_seconds() < 630


def test_what_takes_a_tasks_place_survives_its_rollback(db, app, drain):
    ended = []

    @app.task(name="again", bind=True, default_retry_delay=0)
    def again(self, how):
        if self.request.retries:
            return ended.append(how)
        with closing(db.connect()) as never_committed, transaction(never_committed):
            if how == "replace":
                raise self.replace(again.s(how).set(retries=1))
            self.retry(["changed"] if how == "change" else None, throw=how != "swallow")
        return None

    for how in ("retry", "change", "swallow", "replace"):
        again.delay(how)
    drain()
    assert sorted(ended) == ["changed", "replace", "retry", "swallow"]


def test_ignore_and_reject(app, runtime, working):
    @app.task(name="picky", bind=True)
    def picky(self, how):
        if self.request.delivery_info["redelivered"]:
            return "second time"
        raise Ignore() if how == "ignore" else Reject("no", requeue=how == "requeue")

    ignored, rejected, requeued = map(picky.delay, ["ignore", "reject", "requeue"])
    with working():
        assert requeued.get(PATIENCE) == "second time"
    assert (ignored.state, rejected.state) == ("PENDING", "FAILURE")
    states = [job.state for job in runtime.jobs.list_sync(kinds=["picky"])]
    assert states == ["completed", "discarded", "completed"]


def test_base_classes_and_signals_hear_everything_once(app, drain, connect):
    heard = []

    class Watched(Request):
        def on_failure(self, *args, **kwargs):
            heard.append("request")
            super().on_failure(*args, **kwargs)

    class Audited(Task):
        Request = Watched

        def __call__(self, *args):
            heard.append("call")
            return super().__call__(*args)

        def on_failure(self, error, *_):
            heard.append(repr(error))

    @app.task(name="audited", base=Audited, bind=True)
    def audited(self):
        raise ValueError(self.request.id)

    names = "worker_init worker_process_init worker_ready task_received task_prerun task_failure"
    names += " task_postrun worker_shutting_down worker_process_shutdown worker_shutdown"
    for name in names.split():
        connect(getattr(signals, name), lambda name=name, **_: heard.append(name))
    audited.apply_async(task_id="order-7")
    drain()
    assert heard.index("worker_ready") < heard.index("worker_shutting_down")
    heard.remove("worker_ready")
    assert heard.pop(heard.index("task_postrun") + 1) == "request"
    expected = names.replace("worker_ready", "").split()
    assert heard == [*expected[:4], "call", "ValueError('order-7')", *expected[4:]]


def test_celerys_worker_state_notes_a_success(add, drain):
    result = add.delay(1, 1)
    drain()
    assert result.id in successful_requests


def test_a_rate_limit_is_one_of_the_runtimes(app, runtime, drain):
    slow = app.task(lambda: None, name="slow", rate_limit="2/h")
    results = [slow.delay(), slow.delay()]
    drain()
    assert sorted(result.state for result in results) == ["PENDING", "SUCCESS"]
    (limit,) = runtime.limits.list_sync()
    assert (limit.name, limit.rate, limit.per) == ("slow", 1, 1800)


def test_a_revoked_or_expired_task_never_runs(app, runtime, drain, connect):
    ran, heard = [], []
    note = app.task(lambda n: ran.append(n), name="note")
    connect(signals.task_revoked, lambda expired, **_: heard.append(expired))
    app.control.revoke("not-sent-yet")
    stamped = note.s(4).set(countdown=86400)
    stamped.stamp(batch="june")
    results = [
        note.apply_async([0], task_id="not-sent-yet"),
        note.delay(1),
        note.apply_async([2], countdown=86400),
        note.apply_async([3], expires=-1),
        stamped.delay(),
    ]
    app.control.revoke([results[1].id, results[2].id])
    assert results[2].state == "REVOKED"
    app.control.revoke_by_stamped_headers({"batch": ["june"]})
    note.delay("spared")
    drain()
    assert (ran, sorted(heard)) == (["spared"], [False] * 4 + [True])
    assert {result.state for result in results} == {"REVOKED"}

    cancelled = runtime.jobs.list_sync(states=["cancelled"])
    assert len(cancelled) == 5
    runtime.jobs.retry_sync(cancelled[1].id)
    drain()
    assert ran == ["spared", 1]


def test_a_running_task_is_stopped_only_by_terminate(app, runtime, add, working):
    started = threading.Event()

    @app.task(name="endless", track_started=True)
    def endless():
        started.set()
        spin()

    with working() as worker:
        result = chain(endless.s(), add.si(1, 1))().parent
        assert started.wait(PATIENCE)
        result.revoke()
        assert result.state == "STARTED"
        result.revoke(terminate=True)
        with pytest.raises(TaskRevokedError):
            result.get(PATIENCE)
        worker.wait_sync(until_idle=True)
    assert [job.state for job in runtime.jobs.list_sync(kinds=["endless", "add"])] == ["cancelled"]


def test_a_task_that_a_deploy_interrupts_runs_again(app, runtime, drain):
    started = threading.Event()

    @app.task(name="slow", bind=True)
    def slow(self):
        if not self.request.delivery_info["redelivered"]:
            started.set()
            spin()

    result = slow.delay()
    with runtime.worker_sync(grace=0, process_pool=False):
        assert started.wait(PATIENCE)
    assert result.state == "PENDING"
    drain()
    (job,) = runtime.jobs.list_sync()
    assert (result.state, job.attempt, len(job.attempted_by)) == ("SUCCESS", 1, 2)


def test_time_limits_hold_without_child_processes_too(app, working):
    endless = app.task(spin, name="endless")
    with working():
        soft, hard = (endless.apply_async(**{n: 0.1}) for n in ("soft_time_limit", "time_limit"))
        assert isinstance(soft.get(PATIENCE, propagate=False), SoftTimeLimitExceeded)
        assert isinstance(hard.get(PATIENCE, propagate=False), TimeLimitExceeded)


def test_a_flow_runs_celery_tasks_as_children(app, runtime, add, fail, working):
    quiet = app.task(lambda: "quiet", name="quiet", ignore_result=True)

    @app.task(name="roundabout", bind=True, default_retry_delay=0)
    def roundabout(self):
        raise self.replace(quiet.s()) if self.request.retries else self.retry()

    @runtime.task(context=True)
    async def flow(ctx: Context) -> list:
        calls = [call(add.s(1, 2)), Call("add", {"args": [3, 4]}), call(roundabout.s())]
        results = [child.value for child in await ctx.gather("all", calls)]
        try:
            await ctx.run("fail", call(fail.s()))
        except JobFailed as failed:
            results.append(failed.job.errors[-1].message)
        return results

    with working():
        result = flow.enqueue_sync().result_sync(PATIENCE)
    assert result == [3, 7, "quiet", "KeyError: 'no such order'"]
    with pytest.raises(InvalidInput, match="one task"):
        call(add.s(1, 1) | add.s(1))


@pytest.mark.parametrize("how", ["base class", "signal"])
def test_a_call_passes_through_the_applications_sending_code_once(
    app, runtime, drain, connect, how
):
    tenant, sent = ContextVar("tenant"), []

    def stamp(headers, **_):
        sent.append(tenant.get())
        headers["tenant"] = tenant.get()
        return headers

    class Stamped(Task):
        def apply_async(self, *args, **options):
            return super().apply_async(*args, **options, headers=stamp({}))

    base = Stamped if how == "base class" else Task
    whose = app.task(lambda self: self.request.tenant, name="whose", bind=True, base=base)
    if how == "signal":
        connect(signals.before_task_publish, stamp)

    @runtime.task(context=True)
    async def flow(ctx: Context) -> list:
        calls = []
        for name in ("acme", "globex"):
            tenant.set(name)
            calls.append(call(whose.s().set(priority=3)).using(tags=[name]))
        return [await ctx.run("first", calls[0]), await ctx.run("second", calls[1])]

    handle = flow.enqueue_sync()
    drain()
    assert handle.result_sync(0) == sent == ["acme", "globex"]
    jobs = runtime.jobs.list_sync(kinds=["whose"])
    assert [(job.priority, job.tags) for job in jobs] == [(-3, ["acme"]), (-3, ["globex"])]
    with pytest.raises(ConfigurationError, match="put it in beat_schedule"):
        runtime.schedules.put_sync("hourly", call(whose.s()), every=3600)


def test_a_call_is_what_apply_async_returns_and_is_refused_if_that_sends_nothing(app, runtime, add):
    class Picky(Task):
        def apply_async(self, args, kwargs, **options):
            if args:
                add.delay(1, 1)
                return super().apply_async(args, kwargs, **options, queue="chosen")
            return self.AsyncResult("an earlier one")

    picky = app.task(lambda *args: None, name="picky", base=Picky)
    first = call(picky.s(1))
    handles = runtime.enqueue_many_sync([first, call(add.s(2, 2)).using(after=iter([first]))])
    with pytest.raises(InvalidInput, match="sent nothing"):
        runtime.enqueue_sync(call(picky.s()))
    jobs = runtime.jobs.list_sync()
    assert [(job.kind, job.queue, job.state) for job in jobs] == [
        ("add", "celery", "available"),
        ("picky", "chosen", "available"),
        ("add", "celery", "pending"),
    ]
    assert [handle.id for handle in handles] == [job.id for job in jobs[1:]]


def test_a_soft_limit_counts_from_when_the_task_itself_begins(app, drain, connect):
    @app.task(name="careful", soft_time_limit=0.01)
    def careful():
        try:
            spin()
        except SoftTimeLimitExceeded:
            return "caught"

    connect(signals.task_prerun, lambda **_: time.sleep(0.15))
    result = careful.delay()
    drain()
    assert result.result == "caught"


def test_a_setting_that_has_no_effect_is_named(app, add, drain, caplog):
    app.conf.update(worker_max_tasks_per_child=10, worker_lost_wait=1, task_send_sent_event=True)
    app.steps["worker"].add(object)
    with caplog.at_level(logging.WARNING, "queue_runtime"):
        result = add.delay(1, 1)
        drain()
    assert result.get() == 2
    words = [
        "events are dropped",
        "worker_lost_wait",
        "worker_max_tasks_per_child",
        "task_send_sent_event",
        "bootsteps",
    ]
    lines = [line for line in caplog.messages if line.startswith("Celery's")]
    assert all(word in line for word, line in zip(words, lines, strict=True))


def test_a_retry_overrules_earlier_revokes_but_not_later_ones(app, runtime, working, drain):
    started, runs, endings = threading.Event(), [], ["failure", "revoke", "terminate"]

    @app.task(name="poll", bind=True)
    def poll(self, ending):
        runs.append(ending)
        if ending == "terminate" and not started.is_set():
            started.set()
            return spin()
        if ending == "failure" and self.AsyncResult(self.request.id).state == "PENDING":
            raise KeyError(ending)
        raise self.retry(countdown=3600)

    def states():
        return [job.state for job in runtime.jobs.list_sync(kinds=["poll"])]

    failed, revoked, terminated = results = [poll.delay(ending) for ending in endings]
    revoked.revoke()
    with working() as worker:
        assert started.wait(PATIENCE)
        terminated.revoke(terminate=True)
        worker.wait_sync(until_idle=True)
    failed.revoke()
    assert states() == ["discarded", "cancelled", "cancelled"]
    runs.clear()
    for id in runtime.jobs.ids_sync(kinds=["poll"]):
        runtime.jobs.retry_sync(id)
    drain()
    assert (sorted(runs), states()) == (endings, ["retryable"] * 3)
    app.control.revoke([result.id for result in results])
    drain()
    assert (sorted(runs), states()) == (endings, ["cancelled"] * 3)
