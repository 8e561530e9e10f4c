"""Failure policy: which errors are retried, how long a job may wait, what follows a discard."""

from collections.abc import Iterable
from functools import lru_cache
from typing import TypeAlias

import msgspec
from msgspec import Struct

from queue_runtime.model.payloads import read
from queue_runtime.model.row import Row
from queue_runtime.model.values import refuse

FORMAT = 2
"""The first version whose workers know of dependencies and failure policy."""


class Policy(Struct, frozen=True, omit_defaults=True):
    """The options that few jobs have. They share one column, so that other jobs pay nothing."""

    after_failure: str | None = None
    """Set if and only if the job has dependencies."""
    timeout: float | None = None
    """Seconds that replace the task's timeout. With 0 there is none."""
    expires: int | None = None
    """How long after its due time the job may still start."""

    @property
    def stored(self) -> str | None:
        return None if self == Policy() else msgspec.json.encode(self).decode()


def policy_of(row: Row) -> Policy:
    return _decoded(row.policy)


@lru_cache(1024)
def _decoded(text: str | None) -> Policy:
    policy: Policy = read(text, Policy, Policy())
    return policy


def has_dependencies(row: Row) -> bool:
    return row.policy is not None and policy_of(row).after_failure is not None


def deadline(row: Row, due: int) -> int | None:
    """When a job that has not started expires, if it is due at this time."""
    expires = policy_of(row).expires if row.policy else None
    return row.start_by if expires is None else due + expires


def has_expired(row: Row, now: int) -> bool:
    return row.start_by is not None and row.start_by <= now


def was_claimed_too_late(row: Row) -> bool:
    """A claim does not look at deadlines, so a worker must not start such a job."""
    return has_expired(row, row.attempted_at or 0)


class Hook(Struct, frozen=True):
    """The job that a discard enqueues. Its one argument, `parameter`, is the discarded job."""

    row: Row
    parameter: str
    follows_queue: bool
    """Whether it goes to the discarded job's queue, having been given none of its own."""


ErrorClasses: TypeAlias = type[BaseException] | Iterable[type[BaseException]]


class ErrorRule:
    """`retry_on` and `discard_on`. An error that is in both is discarded."""

    def __init__(self, retry_on: object = None, discard_on: object = None) -> None:
        self._retry_on = _classes(BaseException if retry_on is None else retry_on, "retry_on")
        self._discard_on = _classes(() if discard_on is None else discard_on, "discard_on")

    def retries(self, error: type[BaseException]) -> bool:
        return issubclass(error, self._retry_on) and not issubclass(error, self._discard_on)


def _classes(given: object, what: str) -> tuple[type[BaseException], ...]:
    classes = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in classes):
        raise refuse(what, "an exception class, or a tuple of them", given)
    return classes
