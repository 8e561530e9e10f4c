"""How a call of a handler can end."""

from typing import Any, NamedTuple, TypeAlias

from msgspec import Struct

from queue_runtime.model.outcomes import Outcome
from queue_runtime.model.row import Row


class Returned(Struct):
    value: Any = None


class Raised(Struct):
    error: BaseException


class Decided(Struct):
    """The outcome is known, and needs no judging."""

    outcome: Outcome


Ending: TypeAlias = Returned | Raised | Decided


class Fates(NamedTuple):
    """An outcome for each claimed job, and the errors of those that failed."""

    outcomes: list[Outcome]
    errors: list[tuple[Row, BaseException]]


class Suspension(BaseException):
    """Unwinds a handler whose job will wait. `except Exception` does not catch it."""


class Contained(Exception):
    """Carries a `SystemExit` or the like, which would end the event loop if a task raised it."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(f"{type(error).__name__} was raised")
        self.error = self.__cause__ = error


def contained(error: BaseException) -> BaseException:
    is_fatal = issubclass(type(error), SystemExit | KeyboardInterrupt | GeneratorExit)
    return Contained(error) if is_fatal else error
