"""How long a failed job waits before its next attempt."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from queue_runtime.model.job import Job
from queue_runtime.model.values import Duration, refuse, seconds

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
