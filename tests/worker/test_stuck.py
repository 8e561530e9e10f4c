import threading

from prometheus_client import CollectorRegistry

from queue_runtime.prometheus import Metrics
from tests.support.waiting import eventually, reaches


async def test_threads_past_their_timeout_are_reported_until_they_end(runtime, caplog):
    release, registry = threading.Event(), CollectorRegistry()

    def gauge():
        return registry.get_sample_value("queue_runtime_jobs_stuck", {"queue": "default"})

    @runtime.task(timeout=0.05, max_attempts=1)
    def hang():
        release.wait(60)

    async def is_explained(handle):
        return "is stuck" in str(await runtime.jobs.explain(handle.id))

    async with Metrics(registry).watch(runtime), runtime.worker(concurrency=3) as worker:
        try:
            handles = [await hang.enqueue()]
            (warning,) = await eventually(
                lambda: [w for w in worker.health().warnings if "stuck" in w]
            )
            assert f"job {handles[0].id} ('hang') is stuck: it timed out" in warning
            assert worker.health().ok
            assert "release.wait(60)" in caplog.text
            await eventually(lambda: is_explained(handles[0]))

            handles += await runtime.enqueue_many([hang.call(), hang.call()])
            await eventually(lambda: gauge() == 3)
            health = worker.health()
            assert not health.ok
            assert "every slot of queue 'default' is held by a stuck handler" in health.faults[0]
        finally:
            release.set()
        for handle in handles:
            await reaches(handle, "completed", attempt=1)
        await eventually(lambda: gauge() == 0)
        assert worker.health().ok
        assert not any("stuck" in warning for warning in worker.health().warnings)
