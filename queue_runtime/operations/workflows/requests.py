"""Requests: signals whose senders wait for a reply.

A reply commits with the record of the handler's `reply`. It has a table of its own, since the job
may continue or be deleted before its asker looks.
"""

from collections.abc import Sequence
from typing import NamedTuple

from queue_runtime.driver import Batch
from queue_runtime.model.workflows.records import Record, StepKind
from queue_runtime.storage.effects import Effects, Topic
from queue_runtime.storage.operation import Operation, delete_batch, execute, query
from queue_runtime.values import SECOND

_KEPT_FOR = 3600 * SECOND
_REPLIES = (("asked", str), ("payload", str), ("refuses", int))


def store_replies(records: Sequence[Record]) -> Operation[None]:
    """The first reply to a request stands."""
    replies = [(r.request, r.result, int(r.kind == StepKind.REJECT)) for r in records]
    yield from execute(
        f"""
        INSERT INTO {{replies}} (request, value, is_refusal, expires_at)
        SELECT asked, payload, refuses, {{now}} + {_KEPT_FOR} FROM :replies AS new WHERE true
        ON CONFLICT (request) DO NOTHING
        """,
        replies=Batch.of_rows(_REPLIES, replies),
    )
    yield Effects(topics=(Topic.REPLY,))


class Status(NamedTuple):
    """What has become of a request. Its signal is gone if `job` is None."""

    reply: str | None
    is_refusal: int | None
    job: int | None
    taken_by: str | None
    misfit: str | None
    is_passed_on: int
    """Whether it goes to a new job, if this one ends without reading it."""
    job_is_alive: int

    @property
    def is_over(self) -> bool:
        may_be_read = self.job_is_alive or (self.is_passed_on and self.taken_by is None)
        return self.reply is not None or self.misfit is not None or not may_be_read


def statuses(requests: Sequence[str]) -> Operation[dict[str, Status]]:
    """One statement, so that a job's end is never seen without the reply that came before it."""
    found = yield from query(
        """
        SELECT asked, reply.value, is_refusal, job_id, taken_by, sent.error,
            CASE WHEN flow_key IS NULL THEN 0 ELSE 1 END,
            (SELECT count(*) - count(finalized_at) FROM {jobs} WHERE id = sent.job_id)
        FROM :requests AS wanted LEFT JOIN {replies} AS reply ON {reply.request = asked}
        LEFT JOIN {signals} AS sent ON {sent.request = asked}
        """,
        requests=Batch((("asked", str),), [requests]),
    )
    return {request: Status(*values) for request, *values in found}


def withdraw(request: str) -> Operation[None]:
    """Or the requests of those who have given up would fill the job's share of unread signals."""
    yield from execute(
        """
        UPDATE {signals} SET taken_by = '', error = 'its asker stopped waiting'
        WHERE id IN {
            SELECT id FROM {signals} WHERE request = :request AND taken_by IS NULL {skip_locked}
        }
        """,
        request=request,
    )


def forget_expired() -> Operation[bool]:
    """Gives whether there may be more."""
    return delete_batch("{replies}", "request", "expires_at <= {now}")
