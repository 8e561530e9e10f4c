import os

import pytest
from celery import _state, chord
from celery.exceptions import TimeLimitExceeded, WorkerLostError

from queue_runtime import ProcessPool
from tests.celery.isolated import app, crash, nap, runtime
from tests.support.waiting import PATIENCE


@pytest.fixture
def worker(db):
    with runtime.open_sync(db.url), runtime.worker_sync(process_pool=ProcessPool(size=1)):
        yield
    _state.set_default_app(None)


def test_time_limits_and_crashes_are_kept_to_child_processes(worker):
    assert nap.delay(0).get(PATIENCE) == os.getpid()
    assert nap.apply_async([0], time_limit=60).get(PATIENCE) != os.getpid()
    assert nap.apply_async([600], soft_time_limit=0.05).get(PATIENCE) == "woken"

    result = chord([nap.s(600).set(time_limit=0.1)], nap.si(0), app=app)()
    assert "TimeLimitExceeded" in str(result.get(PATIENCE, propagate=False))
    assert isinstance(result.parent[0].result, TimeLimitExceeded)
    with pytest.raises(WorkerLostError, match="exited with code 3"):
        crash.delay().get(PATIENCE)
