"""Failure policy: what is retried and when, how long a job may wait, and what follows a discard."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

from msgspec import Struct

from queue_runtime.model.job import Job
from queue_runtime.model.row import Row, State, deadline_of, policy_of
from queue_runtime.values import Duration, refuse, seconds

Backoff: TypeAlias = Callable[[Job, BaseException], Duration]


def _delay(wanted: float, cap: float, jitter: float) -> float:
    if not 0 <= jitter <= 1:
        raise refuse("jitter", "a fraction from 0 to 1", jitter)
    # Jitter only shortens a wait, so that the cap holds and capped jobs still spread out.
    return min(wanted, cap) * (1 - jitter * random.random())


class _Curve:
    def __post_init__(self) -> None:
        self.after(1)  # refuses bad settings where they are written, not at the first failure

    def __call__(self, job: Job, error: BaseException) -> float:
        return self.after(max(job.attempt, 1))

    def after(self, attempt: int) -> float:
        raise NotImplementedError


@dataclass(frozen=True)
class Exponential(_Curve):
    """`base`, then twice as long each time up to `cap`, less a random `jitter` fraction."""

    base: Duration = 1
    cap: Duration = 3600
    jitter: float = 0.1

    def after(self, attempt: int) -> float:
        wanted = seconds(self.base, "base") * 2 ** min(attempt - 1, 100)
        return _delay(wanted, seconds(self.cap, "cap"), self.jitter)


@dataclass(frozen=True)
class Linear(_Curve):
    """`step` times the attempt's number up to `cap`, less a random `jitter` fraction."""

    step: Duration = 1
    cap: Duration = 3600
    jitter: float = 0

    def after(self, attempt: int) -> float:
        return _delay(seconds(self.step, "step") * attempt, seconds(self.cap, "cap"), self.jitter)


@dataclass(frozen=True)
class Constant(_Curve):
    """Always `delay`, less a random `jitter` fraction."""

    delay: Duration = 1
    jitter: float = 0

    def after(self, attempt: int) -> float:
        delay = seconds(self.delay, "delay")
        return _delay(delay, delay, self.jitter)


DEFAULT_BACKOFF = Exponential()


def has_dependencies(row: Row) -> bool:
    return row.policy is not None and policy_of(row).after_failure is not None


def start_by(row: Row, due: int) -> int | None:
    """When a job that has not started expires, if it is due at this time."""
    expires = policy_of(row).expires if row.policy else None
    return row.start_by if expires is None else due + expires


def has_expired(row: Row, now: int) -> bool:
    return row.start_by is not None and row.start_by <= now


def was_claimed_too_late(row: Row) -> bool:
    """A claim does not look at expiry, so a worker must not start such a job."""
    return has_expired(row, row.attempted_at or 0)


def is_overdue(row: Row, now: int) -> bool:
    return (at := deadline_of(row)) is not None and at <= now


HOOK_NAMES = {State.DISCARDED: "on_discard", State.CANCELLED: "on_cancel"}


class Hook(Struct, frozen=True):
    """The job that a discard or a cancel enqueues. Its one argument, `parameter`, is that job."""

    row: Row
    parameter: str
    follows_queue: bool
    """Whether it goes to that job's queue, having been given none of its own."""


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
