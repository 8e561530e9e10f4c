"""`raise Continue`: one job going on with new arguments, and when a flow ought to.

Each replay loads all that its job has stored, so a flow's total cost grows with the square of its
calls. A new generation starts with none.
"""

from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from queue_runtime.errors import InvalidInput
from queue_runtime.model.call import Call
from queue_runtime.model.definition import Definition
from queue_runtime.model.new_jobs import JobBuilder
from queue_runtime.model.outcomes import Continued
from queue_runtime.model.row import Row
from queue_runtime.model.scope import group_name, headers_of
from queue_runtime.model.workflows.records import Record
from queue_runtime.values import refuse

SLOW_CALLS = 500
SLOW_SIZE = 5_000_000
"""A history with that many calls, or this much text, makes replays slow."""

REMEDY = "Have its handler `raise Continue(task.call(...))` now and then, to start a new history"

_CHANGEABLE = ("priority", "max_attempts", "cost", "tags")
_TIMES = ("run_at", "due_at")


class Continue(BaseException):
    """Go on as the same job with this call's arguments, no stored calls and no used attempts.

    It is a kind of return and not an error, so `except Exception` does not catch it.
    """

    def __init__(self, call: Call[Any]) -> None:
        if not isinstance(call, Call):
            raise refuse("Continue's argument", "a Call, as made by task.call(...)", call)
        super().__init__(call)
        self.call = call


def asked_for(error: BaseException) -> Continue | None:
    """A task group may have wrapped it. Any other error beside it comes first."""
    if issubclass(type(error), Continue):
        return error  # type: ignore[return-value]
    if type(error) is BaseExceptionGroup:
        found = list(map(asked_for, error.exceptions))
        return None if None in found else found[0]
    return None


def next_generation(job: Row, task: Definition, call: Call[Any], max_payload: int) -> Continued:
    if task.batch_size:
        raise InvalidInput("it is about one job, so a batch handler cannot raise it")
    if call.kind not in task.kinds or call.children:
        raise InvalidInput(
            f"the same job goes on, so it takes a call of {task.name!r} with no children, and not"
            f" this one of {call.kind!r}. To hand over to another task, enqueue it and return"
        )
    own = task.options.columns
    given = {k: v for k, v in call._options.columns.items() if k not in own or own[k] != v}
    given.pop("kind", None)
    given.pop("unique", None)  # the job keeps its key, whatever the arguments
    as_called = replace(job, group_key=group_name(job))
    for name, value in given.items():
        if name not in (*_CHANGEABLE, *_TIMES) and value != getattr(as_called, name, ()):
            raise InvalidInput(
                f"a job keeps its {name.removesuffix('_key')}. Its call may only set delay, run_at,"
                f" {', '.join(_CHANGEABLE)}"
            )
    columns = {name: given[name] for name in _CHANGEABLE if name in given}
    builder = JobBuilder(dict.fromkeys(task.kinds, task), max_payload)
    cost = columns.get("cost", job.cost)
    call = call.using(unique=None, headers=headers_of(job))  # a limit's key may have its tenant
    new = builder.build(call if cost is None else call.using(cost=cost)).row
    columns |= {"args": new.args, "gate": new.gate}
    if task.fair_by and job.fair_key == task.fair_key(job.args) and new.fair_key is not None:
        columns["fair_key"] = new.fair_key
    return Continued(columns, given.get("run_at") or 0, given.get("due_at"))


def slow_calls(records: Collection[Record]) -> int | None:
    """How many calls a history has, if it makes replays slow."""
    is_slow = len(records) >= SLOW_CALLS or sum(len(r.result or "") for r in records) >= SLOW_SIZE
    return len(records) if is_slow else None
