"""The leader's row. Leadership saves work and guards nothing: two leaders at once are harmless."""

from queue_runtime.driver import Statement
from queue_runtime.storage.effects import Topic
from queue_runtime.storage.operation import Operation, query


def stand(worker: str, term: int) -> Operation[bool]:
    """Renew this worker's term, or take a vacant one. Gives whether it leads."""
    found = yield from query(
        """
        UPDATE {leader} SET worker = :worker, expires_at = {now} + :term, resign = NULL,
            term = term + CASE WHEN worker = :worker THEN 0 ELSE 1 END
        WHERE id IN {
            SELECT id FROM {leader}
            WHERE (worker = :worker AND resign IS NULL) OR expires_at <= {now} {skip_locked}
        } RETURNING id
        """,
        worker=worker,
        term=term,
    )
    return bool(found) or bool(
        (
            # A follower's attempt, or an operator's open transaction, may have had the row locked.
            yield from query(
                "SELECT 1 FROM {leader} WHERE worker = :worker AND resign IS NULL", worker=worker
            )
        )
    )


def resign(worker: str) -> Operation[None]:
    yield Statement(
        "UPDATE {leader} SET worker = NULL, expires_at = 0, resign = NULL WHERE worker = :worker"
        " RETURNING id",
        {"worker": worker},
        announce=[Topic.CONTROL],
    )


def request_resign() -> Operation[bool]:
    found = yield Statement(
        "UPDATE {leader} SET resign = 1 WHERE expires_at > {now} RETURNING id",
        announce=[Topic.CONTROL],
    )
    return bool(found)
