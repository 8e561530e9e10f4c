"""`runtime.schedules`."""

from collections.abc import Callable, Mapping, Sequence
from datetime import date
from functools import partial
from typing import Any, TypeVar
from zoneinfo import ZoneInfo

from queue_runtime.api.handle import Handle
from queue_runtime.api.tasks import Declaration
from queue_runtime.client.connections import Connections
from queue_runtime.client.registry import Registry
from queue_runtime.errors import ConfigurationError
from queue_runtime.model.call import Call
from queue_runtime.model.new_jobs import JobBuilder, scope_of
from queue_runtime.model.outcomes import NewJob
from queue_runtime.model.published import ByName
from queue_runtime.model.scope import is_trace_context
from queue_runtime.model.timetable import Missed, Plan, Timetable
from queue_runtime.model.unique import rule_of
from queue_runtime.operations.schedules import stored as schedules
from queue_runtime.operations.schedules import ticks
from queue_runtime.operations.schedules.stored import Schedule
from queue_runtime.operations.unique import Receipt
from queue_runtime.storage.operation import Operation, Work
from queue_runtime.sync.forms import sync_form
from queue_runtime.values import Duration, check_name

T = TypeVar("T")


class Schedules:
    """A name that no schedule has raises `NotFound`."""

    def __init__(
        self,
        connections: Connections,
        registry: Registry,
        declarations: Mapping[str, Declaration],
        handles: Callable[[Sequence[NewJob], Sequence[int | Receipt]], Sequence[Handle[Any]]],
    ) -> None:
        self._connections = connections
        self._declarations = declarations
        self._handles = handles
        self._registry = registry

    async def list(self) -> Sequence[Schedule]:
        """All schedules, by name. It first stores any new ones that this process declares."""
        found = await self._connections.read(schedules.find())
        if self._declarations.keys() <= {schedule.name for schedule in found}:
            return found
        return await self._write(schedules.find, None)

    list_sync = sync_form(list)

    async def put(
        self,
        name: str,
        call: Call[Any],
        *,
        cron: str | None = None,
        every: Duration | None = None,
        tz: str | ZoneInfo = "UTC",
        missed: Missed = "once",
        tx: object = None,
    ) -> Schedule:
        """Create or replace a schedule that lives in the database alone, until it is deleted."""
        self._refuse_declared(name)
        checked = Declaration.checked(name, call, Timetable.checked(cron, every, tz, missed))
        # The ticks belong to whoever puts the schedule. Other middleware would be stale by then.
        owning = [hook for hook in self._registry.on_enqueue if scope_of(hook) not in ((), [])]
        plan = self._plan(checked, [*owning, _without_trace_context] if owning else [])
        if plan.new_job.row.unique_key and rule_of(plan.new_job.row).reach.may_differ is not None:
            raise ConfigurationError(
                f"schedule {name!r} has a unique job, and it is unclear which tenant its key"
                ' belongs to; give each middleware a scope, such as ("tenant",) or ()'
            )
        work = partial(schedules.put_by_hand, plan, self._registry.scope.names)
        return await self._connections.write(work, tx)

    put_sync = sync_form(put)

    async def pause(self, name: str, *, tx: object = None) -> Schedule:
        """The pause survives a deploy. Ticks inside it are not made up for."""
        return await self._write(partial(schedules.pause, _checked(name), True), tx)

    pause_sync = sync_form(pause)

    async def resume(self, name: str, *, tx: object = None) -> Schedule:
        return await self._write(partial(schedules.pause, _checked(name), False), tx)

    resume_sync = sync_form(resume)

    async def trigger(self, name: str, *, tx: object = None) -> Handle[Any]:
        """Enqueue the schedule's job now, even if it is paused. Its ticks do not move."""
        work = partial(schedules.trigger, _checked(name), self._connections.joined(tx) is None)
        new_job, receipt = await self._write(work, tx)
        return self._handles([new_job], [receipt])[0]

    trigger_sync = sync_form(trigger)

    async def backfill(
        self, name: str, start: date, end: date, *, ignore_unique: bool = False, tx: object = None
    ) -> Sequence[Handle[Any]]:
        """Enqueue a job for each past tick from `start` to `end`, whether or not it has fired.

        Each is a time, or a date that stands for that whole day in the schedule's zone.
        """
        work = partial(ticks.backfill, _checked(name), start, end, ignore_unique)
        return self._handles(*await self._write(work, tx))

    backfill_sync = sync_form(backfill)

    async def delete(self, name: str, *, tx: object = None) -> None:
        self._refuse_declared(name)
        await self._connections.write(partial(schedules.delete, name), tx)

    delete_sync = sync_form(delete)

    def _refuse_declared(self, name: str) -> None:
        if _checked(name) in self._declarations:
            raise schedules.declared_in_code(name)

    def _plan(self, declaration: Declaration, hooks: Sequence[Any] = ()) -> Plan:
        registry = self._registry
        builder = JobBuilder(
            registry.definitions, registry.max_payload, hooks, registry.scope, for_schedule=True
        )
        new_job = builder.build(declaration.call)
        if new_job.row.by_name:  # a tick has no caller to refuse
            new_job.row.by_name = ByName.stored(declaration.call._options.columns, None)
        return Plan(declaration.name, new_job, declaration.timetable)

    def _plans(self) -> Sequence[Plan]:
        return [self._plan(declaration) for declaration in self._declarations.values()]

    async def _write(self, work: Work[T], tx: object) -> T:
        """Declared schedules can be managed before any worker has stored them."""
        plans = self._plans()

        def with_declared() -> Operation[T]:
            yield from schedules.put(plans, declared=True, overwrite=False)
            return (yield from work())

        return await self._connections.write(with_declared, tx)


def _without_trace_context(call: Call[Any]) -> Call[Any]:
    kept = {name: value for name, value in call.headers.items() if not is_trace_context(name)}
    return call.using(headers=kept or None)


def _checked(name: str) -> str:
    return check_name(name, "a schedule's name")
