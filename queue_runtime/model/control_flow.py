"""What a handler raises to choose its job's outcome."""

from queue_runtime.model.limits import ConcurrencyLimit, Limit, RateLimit
from queue_runtime.values import Duration, refuse, seconds


class Retry(Exception):
    """Fail this attempt, and run the next after `delay` (by default, the task's backoff).

    Until then, nothing starts on this job's key of the limit `hold`.
    """

    hold: Limit | None = None

    def __init__(self, delay: Duration | None = None, *, hold: Limit | None = None) -> None:
        super().__init__(delay)
        self.delay = None if delay is None else seconds(delay, "Retry's delay")
        self.hold = _checked(hold)

    def __str__(self) -> str:
        return "the handler asked to be retried"


class Snooze(Exception):
    """Run again after `delay`. This attempt is not counted.

    Until then, nothing starts on this job's key of the limit `hold`.
    """

    hold: Limit | None = None

    def __init__(self, delay: Duration, *, hold: Limit | None = None) -> None:
        super().__init__(delay)
        self.delay = seconds(delay, "Snooze's delay")
        self.hold = _checked(hold)


def _checked(hold: object) -> Limit | None:
    if hold is None or isinstance(hold, ConcurrencyLimit | RateLimit):
        return hold
    raise refuse("hold", "a ConcurrencyLimit or a RateLimit", hold)


class Discard(Exception):
    """End the job as `discarded` now, because no retry can help."""

    def __init__(self, reason: str = "discarded by its handler") -> None:
        super().__init__(reason)


class Cancel(Exception):
    """End the job as `cancelled`, because it is no longer wanted."""

    def __init__(self, reason: str = "cancelled by its handler") -> None:
        super().__init__(reason)
