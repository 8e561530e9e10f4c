import pytest
from shop import tasks
from shop.models import Order

from queue_runtime.django import runtime
from queue_runtime.django.testing import harness


@pytest.fixture
def queue(db):
    with harness() as t:
        yield t


@pytest.mark.parametrize("task", [tasks.ship, tasks.ship_async])
def test_a_handler_sees_the_tests_rows(queue, task):
    assert runtime.jobs.count_sync() == 0
    task.enqueue_sync(Order.objects.create().pk)
    queue.drain()
    assert Order.objects.get().state == "shipped"


@pytest.mark.parametrize("again", range(2))
def test_committed_jobs_are_flushed(transactional_db, again):
    assert runtime.jobs.count_sync() == 0
    tasks.ship.enqueue_sync(1)


def test_the_database_must_be_asked_for():
    with pytest.raises(RuntimeError, match="Database access not allowed"), harness():
        pass
