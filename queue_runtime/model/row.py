"""A job as it is stored. The fields are the columns of the jobs table."""

from enum import IntEnum, StrEnum
from functools import lru_cache
from operator import attrgetter

import msgspec
from msgspec import Struct

from queue_runtime.arguments.payloads import read
from queue_runtime.values import SECOND


class State(StrEnum):
    """Where a job is in its life. The last three states are final."""

    AVAILABLE = "available"
    SCHEDULED = "scheduled"
    RETRYABLE = "retryable"
    PENDING = "pending"
    RUNNING = "running"
    COMPLETED = "completed"
    CANCELLED = "cancelled"
    DISCARDED = "discarded"


FINAL = (State.COMPLETED, State.CANCELLED, State.DISCARDED)
DEAD = (State.CANCELLED, State.DISCARDED)
DELAYED = (State.SCHEDULED, State.RETRYABLE)

DEFAULT_KEEP = 86400 * SECOND
HISTORY = 100
"""How many errors and workers a job remembers."""


class Wait(StrEnum):
    """What a pending job waits for. A pause is a flag of its own, so neither undoes the other."""

    CHILDREN = "children"
    DEPENDENCIES = "dependencies"
    DIVERGED = "diverged"
    DUPLICATE = "twin"
    FAIR_SHARE = "fair"
    GROUP = "group"
    LIMIT = "limit"
    SIGNAL = "signal"
    SLEEP = "sleep"
    UNDO = "undo"


SUSPENDED = (Wait.CHILDREN, Wait.SIGNAL, Wait.SLEEP)
"""What a handler can suspend its job for."""


class Standing(IntEnum):
    """A job's rank in its group's order. Among equals, `place` and then `id` decide."""

    STARTED = 0
    OFFERED = 1
    WAITING = 2


class Row(Struct, omit_defaults=True, gc=False):
    """Times and durations are microseconds, flags are 0 or 1, and payloads are JSON text."""

    id: int = 0
    kind: str = ""
    queue: str = "default"
    state: str = State.AVAILABLE
    priority: int = 0
    args: str = ""
    attempt: int = 0
    max_attempts: int = 20
    token: int = 0
    created_at: int = 0
    run_at: int = 0
    attempted_at: int | None = None
    attempted_by: str | None = None
    keep: int | None = DEFAULT_KEEP
    worker: str | None = None
    lease: int | None = None
    finalized_at: int | None = None
    expires_at: int | None = None
    result: str | None = None
    error: str | None = None
    errors: str | None = None
    metadata: str | None = None
    tags: str | None = None
    progress: str | None = None
    headers: str | None = None
    cancel_requested: int | None = None
    paused: int | None = None
    waits: str | None = None
    unique_key: str | None = None
    unique_rule: str | None = None
    held_key: str | None = None
    held_until: int | None = None
    group_key: str | None = None
    place: int | None = None
    standing: int | None = None
    gate: str | None = None
    cost: float | None = None
    slots: str | None = None
    parent_id: int | None = None
    round: str | None = None
    is_parent: int | None = None
    due_at: int | None = None
    """The time that the job is due, while `run_at` holds something else."""
    wait_until: int | None = None
    """When a suspended job's first sleep or timeout ends."""
    diverged_in: str | None = None
    """A digest of the code whose replay did not match this job's history."""
    waits_for: int | None = None
    """The dependency that a pending job watches, or the job whose failure cancelled this one."""
    awaited: int | None = None
    """Whether a dependant has watched this job, so that its end must wake others."""
    policy: str | None = None
    start_by: int | None = None
    """When the job expires. The end of its first attempt clears this."""
    crashes: int | None = None
    """How many workers have died under this job since it last survived an attempt."""
    fair_key: str | None = None
    weight: float | None = None
    turn: int | None = None
    """Its place in fair share's order, which `run_at` holds too. See `fair_share`."""
    rota: str | None = None
    """The limit among whose jobs that turn counts, or "" among those that have none."""
    paid: str | None = None
    """The gates at which it has spent added tokens. It does not pay there again."""
    generation: int | None = None
    """How often it has continued."""
    slow_calls: int | None = None
    """How many calls its history had when it last suspended, if that makes replays slow."""
    tick: int | None = None
    """The tick of the schedule that it was enqueued for."""
    by_name: str | None = None
    """Set while a job that was sent by name lacks its task's options. See `published`."""
    deadline: int | None = None
    """When it is discarded unless it is final. A duration is fixed here by its first attempt."""
    undo_of: int | None = None
    """The flow whose step this job undoes."""
    awaits_undo: int | None = None
    """The flow whose undo jobs must end before this one starts, or lets go of its key and group."""
    skips_undo: int | None = None
    restarts: int | None = None
    """How often it has begun again with new idempotency keys."""
    deleted_children: str | None = None
    """The ids of those from `with_children` that have been deleted. Its handler is still told."""

    @property
    def is_final(self) -> bool:
        return self.finalized_at is not None

    @property
    def due(self) -> int:
        return self.run_at if self.due_at is None else self.due_at

    @property
    def is_plain(self) -> bool:
        """Whether no gate, tree, dependant or undo ties this job to another."""
        return not (
            self.group_key
            or self.gate
            or self.slots
            or self.parent_id
            or self.is_parent
            or self.awaited
            or self.undo_of
        )


claim_order = attrgetter("priority", "run_at", "id")


class Failure(Struct, frozen=True, omit_defaults=True):
    """One entry of `Row.errors`."""

    message: str
    traceback: str | None = None
    attempt: int = 0
    at: int = 0
    step: str | None = None
    is_final: bool = False
    """Whether the step's failure is history, so that a plain retry would meet it again."""


class Policy(Struct, frozen=True, omit_defaults=True):
    """The options that few jobs have. They share one column, so that other jobs pay nothing."""

    after_failure: str | None = None
    """Set if and only if the job has dependencies."""
    timeout: float | None = None
    """Seconds that replace the task's timeout. With 0 there is none."""
    expires: int | None = None
    """How long after its due time the job may still start."""
    deadline: int | None = None
    """How long after its first start the job may still be unfinished."""
    on_incomplete: str | None = None
    """The kind of the hook that follows its discard, its cancel or its early deletion."""
    recalls: str | None = None
    """The `ctx.run` whose undo this job is to become, once a replay has given that."""

    @property
    def stored(self) -> str | None:
        return None if self == Policy() else msgspec.json.encode(self).decode()


def policy_of(row: Row) -> Policy:
    return _decoded(row.policy)


@lru_cache(1024)
def _decoded(text: str | None) -> Policy:
    policy: Policy = read(text, Policy, Policy())
    return policy


def deadline_of(row: Row) -> int | None:
    """A claim does not set it, so during the first attempt it is worked out."""
    if row.deadline is None and row.policy and row.state == State.RUNNING:
        allowed = policy_of(row).deadline
        return allowed and (row.attempted_at or 0) + allowed
    return row.deadline
