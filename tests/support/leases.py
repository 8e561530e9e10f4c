"""A worker's death, without the process or the wait for its lease."""

from tests.support.waiting import soon


def abandon_all(db):
    """Leave every available job as a worker that died long ago would have."""
    db.sql(
        "UPDATE queue_runtime_jobs SET state = 'running', worker = 'dead', lease = 1, token = 1,"
        " attempt = 1, attempted_at = 1 WHERE state = 'available'"
    )


async def next_event(events, type):
    while (event := await soon(anext(events))).type != type:
        pass
    return event
