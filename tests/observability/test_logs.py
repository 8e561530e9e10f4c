import asyncio
import logging

import pytest

from queue_runtime.logs import JobFilter

logger = logging.getLogger("shop.orders")


@pytest.fixture
def logged(caplog):
    """The job's fields on each of the application's records, by message."""
    filter = JobFilter()
    caplog.handler.addFilter(filter)
    yield lambda: {
        record.message: (record.job_id, record.job_kind, record.job_attempt)
        for record in caplog.records
        if record.name == logger.name
    }
    caplog.handler.removeFilter(filter)


async def test_records_have_their_own_job_in_tasks_and_threads_too(t, logged):
    both = asyncio.Barrier(2)

    async def inner():
        logger.warning("task")

    @t.runtime.task
    async def first():
        await both.wait()
        await asyncio.create_task(inner())

    @t.runtime.task
    async def second():
        await both.wait()
        await asyncio.to_thread(logger.warning, "thread")

    @t.runtime.task
    def third():
        logger.warning("plain")

    await t.runtime.enqueue_many([first.call(), second.call(), third.call()])
    await t.drain()
    logger.warning("outside")
    assert logged() == {
        "task": (1, "first", 1),
        "thread": (2, "second", 1),
        "plain": (3, "third", 1),
        "outside": (None, None, None),
    }


def test_a_field_that_the_caller_gave_is_kept(logged):
    logger.warning("mine", extra={"job_id": 7})
    assert logged() == {"mine": (7, None, None)}


async def test_the_library_leaves_the_logging_set_up_alone(t):
    def set_up():
        loggers = logging.getLogger(), logging.getLogger("queue_runtime")
        return logging.getLogRecordFactory(), [(x.level, *x.handlers, *x.filters) for x in loggers]

    before = set_up()
    async with t.runtime.worker():
        assert set_up() == before
