"""What is stored for a step's undo, and the key by which a step's effect can be made once only.

An undo is stored as the job that it would become, so any process can enqueue it. It is made from a
result, which the flow may never get: a child may outlive it, and a crash may cut a step short. So
the record says `UNKNOWN` from the call's start, and the undo job then replays the flow to ask.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias
from uuid import UUID

import msgspec
from msgspec.structs import replace

from queue_runtime.errors import InvalidInput
from queue_runtime.model.call import Call
from queue_runtime.model.new_jobs import JobBuilder
from queue_runtime.model.outcomes import NewJob
from queue_runtime.model.row import Policy, Row, Wait, policy_of
from queue_runtime.model.scope import may_share_a_group
from queue_runtime.values import refuse

Undo: TypeAlias = Callable[[Any], Call[Any]]
"""Is given a step's result."""

_FINISHING_ATTEMPTS = 5
"""Few, since a step may fail for good, and the earlier steps' undos wait for it."""

encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(NewJob).decode


def call_for(undo: Undo, result: object) -> Call[Any]:
    if not isinstance(call := undo(result), Call):
        raise refuse("what an undo gives", "a Call, as made by task.call(...)", call)
    if call.children or call._options.after:
        raise InvalidInput(
            f"an undo is one job, so this call of {call.kind!r} cannot have children or `after`."
            " Have its task gather them"
        )
    return call


def job_for(call: Call[Any], lineage: Sequence[Row], builder: JobBuilder) -> NewJob:
    """`lineage` ends with the flow. The undo has its headers and its fair key, as a child would.

    Nothing may keep an undo from running, so it is neither unique nor expires. The groups of its
    lineage wait for it, so it does not queue in those.
    """
    call = builder.completed(call)
    options, own = call._options, call._options.row
    if options.unique or options.columns.get("expires") or not call._definition:
        call = call.using(unique=None, expires=None)
    if any(may_share_a_group(own, job) for job in lineage):
        call = call.using(group=None)
    return builder.build(call, (lineage[-1],))


def recalling(flow: Row, step: str, *, has_child: bool) -> NewJob:
    """The job that asks `flow`'s handler for an undo, once it has the call's result."""
    same = ("kind", "queue", "args", "priority", "headers")
    row = Row(**{name: getattr(flow, name) for name in same})
    if has_child:
        policy = Policy(after_failure="run", recalls=step)
        return NewJob(replace(row, policy=policy.stored, waits=Wait.DEPENDENCIES))
    policy = Policy(timeout=policy_of(flow).timeout, recalls=step)
    return NewJob(replace(row, policy=policy.stored, max_attempts=_FINISHING_ATTEMPTS))


def idempotency_key(installation: str, job: Row, name: str) -> str:
    """It is written as a UUID, which every provider takes. The recipe is stored format."""
    parts = [installation, job.id, job.created_at, job.generation or 0, job.restarts or 0, name]
    return str(UUID(bytes=hashlib.sha256(encode(parts)).digest()[:16], version=4))
