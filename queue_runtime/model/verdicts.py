"""What a handler raises to decide its job's fate."""

from queue_runtime.model.values import Duration, seconds


class Retry(Exception):
    """Fail this attempt, and run the next after `delay` (by default, the task's backoff)."""

    def __init__(self, delay: Duration | None = None) -> None:
        super().__init__(delay)
        self.delay = None if delay is None else seconds(delay, "Retry's delay")

    def __str__(self) -> str:
        return "the handler asked to be retried"


class Snooze(Exception):
    """Run again after `delay`. This attempt is not counted."""

    def __init__(self, delay: Duration) -> None:
        super().__init__(delay)
        self.delay = seconds(delay, "Snooze's delay")


class Discard(Exception):
    """End the job as `discarded` now, because no retry can help."""

    def __init__(self, reason: str = "discarded by its handler") -> None:
        super().__init__(reason)


class Cancel(Exception):
    """End the job as `cancelled`, because it is no longer wanted."""

    def __init__(self, reason: str = "cancelled by its handler") -> None:
        super().__init__(reason)
