import contextlib
import signal
import struct

import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.multiprocess import MultiProcessCollector

from queue_runtime import Call, Runtime, Snooze
from queue_runtime.prometheus import Metrics
from tests.support.processes import line_from
from tests.support.waiting import eventually, reaches


@pytest.fixture
def registry():
    return CollectorRegistry()


@pytest.fixture
def value(registry):
    return lambda name, **labels: registry.get_sample_value(f"queue_runtime_{name}", labels)


async def test_outcomes_runs_and_waits_are_measured(t, registry, value):
    @t.runtime.task(max_attempts=2)
    async def work(how: str):
        if how != "well":
            raise Snooze(86400) if how == "later" else RuntimeError

    await t.runtime.enqueue_many(map(work.call, ["well", "well", "badly", "later"]))
    await t.advance(20)
    async with Metrics(registry).watch(t.runtime):
        await t.drain(raise_errors=False)
        await eventually(lambda: value("job_wait_seconds_sum", queue="default") == 80)
        await t.advance(60)
        await t.drain(raise_errors=False)
    labels = {"queue": "default", "kind": "work"}
    for outcome, count in {"completed": 2, "failed": 1, "discarded": 1, "snoozed": 1}.items():
        assert value("job_outcomes_total", outcome=outcome, **labels) == count
    assert value("job_run_seconds_count", **labels) == 5
    assert value("job_wait_seconds_count", queue="default") == 5


async def test_depth_and_oldest_wait_follow_the_database_back_to_zero(t, registry, value):
    await t.runtime.enqueue_many([Call("a"), Call("a"), Call("a", delay=500)])
    await t.advance(90)
    async with Metrics(registry).watch(t.runtime, every=0.01):
        assert value("queue_depth", queue="default", state="available") == 2
        assert value("queue_depth", queue="default", state="scheduled") == 1
        assert value("queue_oldest_wait_seconds", queue="default") == 90
        assert value("queue_workers", queue="default") == 0
        await t.runtime.jobs.delete_many(kinds=["a"])
        await eventually(lambda: value("queue_oldest_wait_seconds", queue="default") == 0)
        await eventually(lambda: value("queue_depth", queue="default", state="available") == 0)


async def test_leadership_is_a_gauge(runtime, registry, value):
    async with Metrics(registry).watch(runtime, every=None), runtime.worker():
        await eventually(lambda: value("leader") == 1)
    assert (value("leader"), value("leader_elections_total")) == (0, 1)


async def test_rescues_are_counted(runtime, processes, registry, value):
    job = await runtime.enqueue(Call("stuck"))
    doomed = await processes.script("""
        runtime = Runtime()

        @runtime.task
        async def stuck():
            say("running")
            await asyncio.Future()

        asyncio.run(runtime.work(lease=0.5))
    """)
    await line_from(doomed)
    await reaches(job, "running")
    doomed.send_signal(signal.SIGKILL)
    async with Metrics(registry).watch(runtime), runtime.worker(poll_interval=0.05):
        await eventually(lambda: value("job_rescues_total", queue="default") == 1)


async def test_labels_are_bounded_and_totals_stay_true(t, registry, value):
    await t.runtime.enqueue_many(Call(f"k{n}", queue=f"q{n}") for n in range(10))
    async with Metrics(registry, max_queues=2, max_kinds=3).watch(t.runtime):
        for id in range(1, 11):
            await t.runtime.jobs.cancel(id)
    labels = [sample.labels for metric in registry.collect() for sample in metric.samples]
    assert {each["queue"] for each in labels if "queue" in each} == {"q0", "q1", "__other__"}
    assert {each["kind"] for each in labels if "kind" in each} == {"k0", "k1", "k2", "__other__"}
    assert value("queue_depth", queue="__other__", state="available") == 8
    assert (
        value("job_outcomes_total", queue="__other__", kind="__other__", outcome="cancelled") == 7
    )


async def test_a_failed_reading_is_a_gauge_and_not_an_error(db, runtime, tmp_path, registry, value):
    metrics = Metrics(registry)
    await runtime.enqueue(Call("a"))
    await metrics.refresh(runtime)
    assert value("database_up") == 1
    await metrics.refresh(Runtime(f"sqlite:///{tmp_path}/gone.db", migrate=False))
    assert value("database_up") == 0
    assert value("queue_depth", queue="default", state="available") == 1


async def test_stuck_jobs_add_up_across_processes_and_depth_does_not(runtime, processes, tmp_path):
    (folder := tmp_path / "metrics").mkdir()
    await runtime.enqueue_many([Call("hang"), Call("hang"), Call("other")])
    source = """
        from queue_runtime.prometheus import Metrics

        runtime = Runtime()
        runtime.task(lambda: time.sleep(60), name="hang", timeout=0.01)

        async def main():
            async with Metrics().watch(runtime, every=0.1), runtime.worker(concurrency=1):
                await asyncio.sleep(60)

        asyncio.run(main())
    """
    for _ in range(2):
        await processes.script(source, PROMETHEUS_MULTIPROC_DIR=str(folder))
    MultiProcessCollector(merged := CollectorRegistry(), str(folder))

    def read(name, **labels):
        with contextlib.suppress(struct.error):  # a process is just making its file
            return merged.get_sample_value(f"queue_runtime_{name}", {"queue": "default", **labels})

    await eventually(lambda: read("jobs_stuck") == 2)
    await eventually(lambda: read("queue_depth", state="available") == 1)
