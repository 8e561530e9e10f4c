"""The answer to "why is this job not running?"."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from queue_runtime.model.row import Row
from queue_runtime.values import moment


class Reason(StrEnum):
    """What `explain` found."""

    READY = "ready"
    RUNNING = "running"
    NOT_DUE = "not_due"
    BACKING_OFF = "backing_off"
    JOB_PAUSED = "job_paused"
    QUEUE_PAUSED = "queue_paused"
    NO_WORKER = "no_worker"
    UNKNOWN_KIND = "unknown_kind"
    NO_LEADER = "no_leader"
    SLOTS_BUSY = "slots_busy"
    SUSPECT = "suspect"
    CHILDREN = "children"
    DEPENDENCIES = "dependencies"
    SLEEPING = "sleeping"
    SIGNAL = "signal"
    DIVERGED = "diverged"
    UNDO = "undo"
    TWIN = "twin"
    GROUP = "group"
    FAIR_SHARE = "fair_share"
    LIMIT = "limit"
    UPGRADE = "upgrade"
    COMPLETED = "completed"
    CANCELLED = "cancelled"
    DISCARDED = "discarded"


@dataclass(frozen=True, slots=True)
class Explanation:
    """Its `str()` is a sentence. `blocked_by` is a job's id; `until`, when it should clear."""

    reason: Reason
    message: str
    blocked_by: int | None = None
    limit: str | None = None
    until: datetime | None = None

    def __str__(self) -> str:
        return self.message


def say(
    job: Row,
    reason: Reason,
    text: str,
    *,
    blocked_by: int | None = None,
    limit: str | None = None,
    until: int | None = None,
) -> Explanation:
    """`text` goes on from "Job 7"."""
    return Explanation(reason, f"Job {job.id} {text}.", blocked_by, limit, moment(until))


def time_text(stamp: int) -> str:
    return f"{moment(stamp):%Y-%m-%d %H:%M:%S} UTC"
