"""A flow as text, which a test can keep and put into another database."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from queue_runtime.errors import InvalidInput
from queue_runtime.model.row import SUSPENDED, Row, State, Wait
from queue_runtime.model.workflows.records import Record
from queue_runtime.operations.workflows import steps, trees
from queue_runtime.operations.workflows.steps import StepWrite
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, clock

_CALL = ("kind", "queue", "args", "priority", "max_attempts", "metadata", "tags", "headers")
_PAST = ("token", "attempt", "attempted_at", "attempted_by", "generation", "created_at", "progress")
_TREE = ("id", "parent_id", "round", "is_parent")
_END = ("state", "finalized_at", "result", "error", "errors")


class Saved(Struct, forbid_unknown_fields=True):
    """The flow comes first, and its descendants follow."""

    jobs: list[Row]
    calls: list[list[Record]]


def save(id: int) -> Operation[str]:
    flow = replace((yield from rows.get(id)), parent_id=None, round=None)
    below = yield from trees.descendants([id])
    jobs = [flow, *(yield from rows.fetch([child.id for child in below]))]
    calls = yield from steps.load_together([job.id for job in jobs])
    saved = Saved(list(map(_untied, jobs)), [list(records.values()) for records in calls])
    return msgspec.json.format(msgspec.json.encode(saved)).decode() + "\n"


def _untied(job: Row) -> Row:
    """Keys, groups, limits and dependencies mean nothing in another database."""
    row = Row(**{name: getattr(job, name) for name in (*_CALL, *_PAST, *_TREE)})
    if job.is_final:
        return replace(row, **{name: getattr(job, name) for name in _END})
    if job.waits in SUSPENDED:
        return replace(row, state=State.PENDING, waits=Wait(job.waits), wait_until=job.wait_until)
    return row


def parse(text: str) -> Saved:
    try:
        saved = msgspec.json.decode(text, type=Saved)
    except (msgspec.DecodeError, TypeError) as error:
        raise InvalidInput(f"this is not a flow that save_flow gave: {error}") from None
    if not saved.jobs or len(saved.jobs) != len(saved.calls):
        raise InvalidInput("this is not a flow that save_flow gave: a part is missing")
    return saved


def load(saved: Saved) -> Operation[int]:
    """Gives the flow's new id. Its idempotency keys change, so its calls pass for other code's."""
    fresh, now = (yield from rows.next_ids(len(saved.jobs))), (yield from clock())
    ids = dict(zip((job.id for job in saved.jobs), fresh, strict=True))
    jobs = [
        replace(job, id=ids[job.id], parent_id=ids.get(job.parent_id or 0), run_at=now)
        for job in saved.jobs
    ]
    yield from rows.insert(jobs)
    yield from steps.insert(
        [
            StepWrite(job.id, job.token, [replace(r, code=None, request=None) for r in records])
            for job, records in zip(jobs, saved.calls, strict=True)
        ]
    )
    return fresh[0]
