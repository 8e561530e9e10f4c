"""The options of `ctx.using`, and a step's own retries."""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from msgspec import Struct
from msgspec.structs import replace

from queue_runtime.errors import InvalidInput
from queue_runtime.model.control_flow import Cancel, Discard, Retry, Snooze
from queue_runtime.model.policy import Backoff, ErrorRule
from queue_runtime.model.undo import Undo
from queue_runtime.values import Duration, check_int, refuse, seconds


class StepOptions(TypedDict, total=False):
    """Any option but `tx` and `undo` gives the step retries of its own."""

    tx: object
    undo: Undo | None
    max_attempts: int | None
    backoff: Backoff | None
    timeout: Duration | None
    retry_on: type[Exception] | Iterable[type[Exception]] | None


class StepPolicy(Struct, frozen=True):
    """Where `max_attempts` or `backoff` is None, the job's applies."""

    tx: object = None
    undo: Undo | None = None
    max_attempts: int | None = None
    backoff: Backoff | None = None
    timeout: float | None = None
    retry_on: ErrorRule | None = None

    def using(self, options: Mapping[str, Any]) -> "StepPolicy":
        return replace(self, **{name: _checked(name, value) for name, value in options.items()})

    @property
    def has_retries(self) -> bool:
        return (self.max_attempts, self.backoff, self.timeout, self.retry_on) != (None,) * 4

    def covers(self, error: Exception) -> bool:
        """Whether the error is the step's to deal with, rather than its job's."""
        return self.has_retries and not isinstance(error, Snooze | Cancel | Discard)

    def retries(self, error: Exception, attempts: int, default_attempts: int) -> bool:
        wanted = (
            self.retry_on is None or isinstance(error, Retry) or self.retry_on.retries(type(error))
        )
        return wanted and attempts < (self.max_attempts or default_attempts)


PLAIN = StepPolicy()


def _checked(name: str, value: Any) -> Any:
    if name not in StepPolicy.__struct_fields__:
        known = ", ".join(StepPolicy.__struct_fields__)
        raise InvalidInput(f"ctx.using has no option {name!r}; it takes {known}")
    if value is None or name == "tx":
        return value
    if name == "undo":
        if not callable(value) or hasattr(value, "enqueue"):
            raise refuse(name, "a function from a result to a Call, such as task.call", value)
        return value
    if name == "max_attempts":
        return check_int(value, name, 1)
    if name == "timeout":
        return seconds(value, name, positive=True)
    if name == "backoff":
        if not callable(value):
            raise refuse(name, "a function or a curve such as Constant(5)", value)
        return value
    return ErrorRule(value)
