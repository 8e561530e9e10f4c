"""What a handler can do in a child process."""

import logging
import os
import threading

import pytest

from queue_runtime import Call, Constant, Middleware, ProcessPool, Unique
from queue_runtime.logs import JobFilter
from queue_runtime.testing import harness
from tests.processes import handlers
from tests.processes.handlers import Page
from tests.support.waiting import eventually, reaches, soon

ONE = ProcessPool(size=1)
on_sqlite = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


async def test_values_middleware_batches_and_logs_work_in_one_reused_child(db, caplog):
    runtime = db.runtime(middleware=[handlers.SetsTenant()])
    pid, upper, whoami, chatty = (
        runtime.task(getattr(handlers, name), process=True)
        for name in ("pid", "upper", "whoami", "chatty")
    )
    dependency = runtime.task(handlers.dependency, process=True, context=True)
    lengths = runtime.batch(process=True, max_attempts=1)(handlers.lengths)
    caplog.handler.addFilter(JobFilter())
    caplog.set_level(logging.INFO, "parser")
    words = await runtime.enqueue_many(map(lengths.call, ["ab", "", "abc"]))
    async with runtime.worker(process_pool=ONE, deps={"name": "copied"}):
        first = await soon((await pid.enqueue()).result())
        large = Page(1, "é" * 2_000_000)
        assert await (await upper.enqueue(large)).result() == Page(1, "É" * 2_000_000)
        me = await whoami.using(metadata={"tenant": "acme"}).enqueue()
        assert await me.result() == (me.id, "acme")
        assert await (await dependency.enqueue()).result() == "copied"
        await (talker := await chatty.enqueue(7)).result()
        assert await (await pid.enqueue()).result() == first != os.getpid()
        assert [await words[0].result(), await words[2].result()] == [2, 3]
        await reaches(words[1], "discarded")
    (record,) = [record for record in caplog.records if record.name == "parser"]
    assert (record.getMessage(), record.n, record.job_id) == ("page 7 is odd", 7, talker.id)
    assert record.process == first and "KeyError: 7" in record.exc_text
    assert record.exc_info[0] is KeyError and record.exc_info[1].args == (7,)
    assert "in chatty" in logging.Formatter().formatException(record.exc_info)


@on_sqlite
async def test_a_child_keeps_tenants_apart_and_enters_the_hooks_of_steps(db):
    runtime = db.runtime(middleware=[handlers.KeepsTenantsApart()])
    runtime.include(handlers.tasks)
    flow = runtime.task(handlers.enqueues_in_a_step, process=True, context=True, max_attempts=1)
    async with runtime.worker(process_pool=ONE):
        for tenant, outcome in [("a", "inserted"), ("b", "inserted"), ("a", "duplicate")]:
            handle = await flow.using(headers={"tenant": tenant}).enqueue()
            assert await soon(handle.result()) == (outcome, "send")


async def test_steps_children_sleeps_signals_and_enqueues_work_on_the_tests_clock(db, tmp_path):
    runtime = db.runtime()
    runtime.include(handlers.tasks)
    workflow = runtime.task(handlers.workflow, process=True, context=True, backoff=Constant(0))
    async with harness(runtime, db.url) as t, runtime.worker(process_pool=ONE) as worker:
        handle = await workflow.enqueue(tmp_path / "log")
        await handle.signal("go", 3)
        await soon(worker.wait(until_idle=True))
        assert not (await handle.job()).finalized_at
        await t.advance(3600)
        *values, enqueued = await soon(handle.result())
        assert await soon(handlers.double.handle(enqueued).result()) == 8
        assert (await runtime.jobs.get(enqueued)).created_at == t.now
    assert values == [1, 4, 3] and (tmp_path / "log").read_text() == "ran\n"


@on_sqlite
async def test_errors_and_control_flow_mean_what_they_do_in_the_worker(db):
    errors = []

    class Collect(Middleware):
        def on_error(self, job, error):
            errors.append(error)

    runtime = db.runtime(middleware=[Collect()])
    end = runtime.task(handlers.end, process=True, context=True, discard_on=handlers.Unreadable)
    async with runtime, runtime.worker(process_pool=ONE):
        job = await reaches(await end.enqueue("raise"), "discarded", attempt=1)
        assert job.errors[0].message == "Unreadable: a.pdf at page 2"
        assert "raise Unreadable" in job.errors[0].traceback
        job = await reaches(await end.enqueue("sys.exit"), "retryable")
        assert job.errors[0].message == "SystemExit: 2"
        await reaches(await end.enqueue("snooze"), "scheduled", metadata={"reached": "snooze"})
        await reaches(await end.enqueue("cancel"), "cancelled")
    assert [type(error) for error in errors] == [handlers.Unreadable, SystemExit]
    assert str(errors[0]) == "a.pdf at page 2" and "in end" in str(errors[0].__cause__)


async def test_a_worker_claims_only_as_many_as_it_has_processes_for(runtime, tmp_path):
    busy = runtime.task(handlers.busy, process=True, context=True)
    runtime.task(lambda: "done", name="plain")
    go = tmp_path / "go"
    calls = [busy.using(queue=queue).call(go) for queue in ("default", "other") for _ in range(5)]
    handles = await runtime.enqueue_many(calls)
    async with runtime.worker(["default", "other"], process_pool=ProcessPool(size=2)):
        assert await soon((await runtime.enqueue(Call("plain"))).result()) == "done"

        async def reporting():
            running = await runtime.jobs.list(states=["running"])
            return [job.progress for job in running] == [(1, 2)] * 2

        await eventually(reporting)
        waiting = await runtime.jobs.explain(handles[-1].id)
        assert waiting.reason == "slots_busy" and "child process" in waiting.message
        assert [worker.processes for worker in await runtime.workers.list()] == [2]
        go.touch()
        for handle in handles:
            await reaches(handle, "completed", attempt=1)


@on_sqlite
async def test_priority_holds_between_tasks_with_and_without_a_process(runtime):
    pid, plain = runtime.task(handlers.pid, process=True), runtime.task(lambda: None, name="plain")
    calls = [(pid, plain)[n % 3 % 2].using(priority=-n).call() for n in range(9)]
    handles = await runtime.enqueue_many(calls)
    async with runtime.events() as events:
        await soon(runtime.work(until_idle=True, concurrency=1, process_pool=ONE))
    started = [event.job.id async for event in events if event.type == "job_started"]
    assert started == [handle.id for handle in reversed(handles)]


@on_sqlite
async def test_deps_that_cannot_be_copied_are_made_in_the_child(runtime):
    dependency = runtime.task(handlers.dependency, process=True, context=True, max_attempts=1)
    deps = {"name": "mine", "lock": threading.Lock()}
    async with runtime.worker(process_pool=ONE, deps=deps):
        job = await reaches(await dependency.enqueue(), "discarded")
    assert "ProcessPool(deps=)" in job.errors[0].message
    async with runtime.worker(process_pool=ProcessPool(1, deps=handlers.make_deps), deps=deps):
        assert (await soon((await dependency.enqueue()).result())).startswith("made in")


async def test_a_def_has_the_main_thread_and_leaves_nothing_to_the_next_job(
    runtime, tmp_path, monkeypatch, caplog
):
    (tmp_path / "sets_a_variable.py").write_text("import os; os.environ['SET_ON_IMPORT'] = 'kept'")
    monkeypatch.syspath_prepend(tmp_path)
    look, meddle, own_loop, filtered = (
        runtime.task(getattr(handlers, name), process=True)
        for name in ("surroundings", "meddle", "own_loop", "filtered")
    )
    alarmed = runtime.task(handlers.alarmed, process=True, context=True)
    calls = [look.call(), meddle.call(str(tmp_path)), look.call(), alarmed.call(), own_loop.call()]
    handles = await runtime.enqueue_many([*calls, filtered.call()])

    def only_in_the_worker(record):
        record.msg = record.msg.replace("secret", "***")
        return True

    logger = logging.getLogger("filtered")
    monkeypatch.setattr(logger, "filters", [*logger.filters, only_in_the_worker])
    await soon(runtime.work(until_idle=True, process_pool=ONE))
    before, _, after, rang, thread, _ = [await handle.result(timeout=0) for handle in handles]
    assert after == [*before[:-1], "kept"]
    assert rang == ["rang", "MainThread", "MainThread", "on the loop"] and thread == "MainThread"
    assert [r.getMessage() for r in caplog.records if r.name == "filtered"] == ["[acme] the ***"]


async def test_a_child_process_takes_kept_signals_answers_and_continues(db):
    runtime = db.runtime()
    counter = runtime.task(handlers.counter, process=True, context=True, unique=Unique(by=[]))
    async with runtime, runtime.worker(process_pool=ONE):
        await counter.by_key().signal("add", 1)
        total, pid = await (await counter.enqueue()).ask("add", 2)
    assert total == 3 and pid != os.getpid()


async def test_the_running_step_is_shown_even_while_it_blocks_the_child(db, tmp_path):
    runtime = db.runtime()
    flow = runtime.task(handlers.slow_step, process=True, context=True)
    async with runtime.worker(process_pool=ONE):
        handle = await flow.enqueue(tmp_path / "go")
        await eventually(lambda: runtime.jobs.running_steps(handle.id))
        running = await runtime.jobs.running_steps(handle.id)
        assert list(running) == ["slow"]
        assert (await handle.job()).attempted_at <= running["slow"] <= await runtime.database.now()
        assert "in step 'slow'" in str(await runtime.jobs.explain(handle.id))
        (tmp_path / "go").touch()
        await soon(handle.result())
