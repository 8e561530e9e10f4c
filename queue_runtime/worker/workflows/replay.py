"""The named calls of one run of a handler. Each gives what it gave before, or does its work."""

import asyncio
import contextlib
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from queue_runtime.errors import (
    ClaimLost,
    DatabaseUnavailable,
    InvalidInput,
    SignalTimeout,
    StepFailed,
)
from queue_runtime.model import graphs
from queue_runtime.model.call import Call, calls_in
from queue_runtime.model.outcomes import NewJob, Suspended
from queue_runtime.model.unique import rule_of
from queue_runtime.model.workflows import stored_errors
from queue_runtime.model.workflows.records import (
    OPEN,
    PLAIN_FAILURES,
    ROUNDS,
    Record,
    StepKind,
    StepState,
    forgotten_failures,
)
from queue_runtime.model.workflows.retries import StepPolicy
from queue_runtime.model.workflows.signal_types import signal_codec
from queue_runtime.operations.workflows import dependencies, trees
from queue_runtime.sync.forms import call_back
from queue_runtime.values import Duration, check_name, micros, timestamp
from queue_runtime.worker.attempt.attempt import Attempt
from queue_runtime.worker.attempt.handler import Suspension, contained
from queue_runtime.worker.workflows import children
from queue_runtime.worker.workflows.children import Child, Rounds
from queue_runtime.worker.workflows.functions import Action
from queue_runtime.worker.workflows.journal import Journal
from queue_runtime.worker.workflows.tries import Tries, enclosing_step
from queue_runtime.worker.workflows.turns import Turns
from queue_runtime.worker.workflows.waits import Parked, Waits


class Replay:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._row = attempt.rows[0]
        self._services = attempt.services
        self._journal = Journal(attempt)
        self._waits = Waits(attempt, self._journal)
        self._turns = Turns(attempt, self._waits)
        self._rounds = Rounds(self._row.id)
        self._loading: asyncio.Task[None] | None = None
        self._is_loaded = self._row.token == 1
        self._names: dict[str, None] = {}
        self._errors: dict[str, Exception] = {}
        """The plain failures that this run's steps have raised."""
        self._steps_under_way = 0
        self._gathering = False
        attempt.on_handler_end = self._close

    async def step(self, name: str, action: Action, policy: StepPolicy) -> Any:
        if policy.has_retries:
            self._refuse_in_steps(f"step {name!r}, which has retries of its own,")
        self._steps_under_way += 1
        try:
            with self._attempt.stepping(), self._turns.call():
                record = await self._begin(name, StepKind.STEP)
                error = None
                if record.state in OPEN:
                    tries = Tries(self._attempt, self._journal, self._turns, record, policy)
                    if self._row.token > 1:  # it may have lost a race that is being replayed
                        await self._turns.give_way()
                    await tries.run(action)
                    record, error = tries.record, tries.error
                    await self._turns.take()
        except SystemExit as exit:  # a step may be a task of its own
            raise contained(exit) from exit
        finally:
            self._steps_under_way -= 1
        if record.state == StepState.COMPLETED:
            return action.decode(record.result or "")  # the same value now as in a replay
        stored = record.error or ""
        if record.state in PLAIN_FAILURES:
            self._errors[name] = stored_errors.decode(stored) if error is None else error
            raise self._errors[name]
        failed = StepFailed(name, record.attempts or 1, stored_errors.describe(stored))
        raise failed from stored_errors.decode(stored)

    async def sleep(self, name: str, duration: Duration | None, until: datetime | None) -> None:
        if (duration is None) == (until is None):
            raise InvalidInput(f"sleep {name!r} needs either a duration or until=, and not both")
        delay = None if duration is None else micros(duration, "a sleep's duration")
        due_at = None if until is None else timestamp(until, "until")
        self._refuse_in_steps("ctx.sleep")
        with self._turns.call():
            record = await self._begin(name, StepKind.SLEEP)
            if record.state in OPEN:
                due_at = due_at if record.due_at is None else record.due_at
                await self._park(Parked(replace(record, due_at=due_at), delay))

    async def wait(self, name: str, type: Any, signal: str | None, timeout: Duration | None) -> Any:
        delay = None if timeout is None else micros(timeout, "a wait's timeout")
        signal = name if signal is None else check_name(signal, "a signal's name")
        codec = signal_codec(type)
        self._refuse_in_steps("ctx.wait")
        with self._turns.call():
            record = await self._begin(name, StepKind.WAIT)
            if record.state in OPEN:
                record = await self._park(
                    Parked(replace(record, signal=signal), delay, codec.decode)
                )
        if record.state == StepState.TIMED_OUT:
            raise SignalTimeout(f"wait {name!r} timed out before a signal {signal!r} came")
        return codec.decode(record.result or "")

    async def run(self, name: str, call: Call[Any]) -> Any:
        self._refuse_in_steps("ctx.run")
        for child in await self._round(name, StepKind.RUN, calls_in([call])):
            return child.value
        raise InvalidInput(f"the child of {name!r} has been deleted; retry this job from that step")

    async def gather(self, name: str, calls: Iterable[Call[Any]]) -> list[Child[Any]]:
        self._refuse_beside_steps()
        if self._gathering:
            refusal = InvalidInput(
                "concurrent gathers are not supported; pass all of the calls to one ctx.gather"
            )
            self._attempt.decide(refusal)
            raise refusal
        self._gathering = True
        try:
            return await self._round(name, StepKind.GATHER, calls)
        finally:
            self._gathering = False

    async def _round(
        self, name: str, kind: StepKind, calls: Iterable[Call[Any]]
    ) -> list[Child[Any]]:
        if self._row.unique_rule and rule_of(self._row).replace:
            raise InvalidInput(
                f"a debounced job cannot use ctx.{kind}: a newer call would replace it"
            )
        with self._turns.call():
            record = await self._begin(name, kind)
            if record.state not in OPEN and name not in self._rounds.unfinished:
                return self._rounds[name]
            new_jobs = None if record.position else await self._built(calls)
            if kind == StepKind.GATHER:
                self._refuse_beside_steps()
            await self._park(Parked(record, children=new_jobs))
            if name in self._rounds.unfinished:
                return await self._rounds.reread(name, self._services)
            return self._rounds[name]

    async def _built(self, calls: Iterable[Call[Any]]) -> tuple[NewJob, ...]:
        await asyncio.sleep(0)  # so that whatever was started beside this shows itself
        listed = await call_back(lambda: calls_in(calls))  # a lazy query may belong to a thread
        store = self._services.store
        above = await store.read(trees.ancestors(self._row)) if self._row.parent_id else []
        builder = self._services.registry.builder
        new_jobs = tuple(builder.build_all(listed, (*reversed(above), self._row)))
        if named := graphs.existing(new_jobs):
            await store.read(dependencies.check_gather(self._row.id, named))
        return new_jobs

    async def _park(self, parked: Parked) -> Record:
        parked.record = replace(parked.record, state=StepState.WAITING)
        parked.must_suspend = self._journal.awaits_provider and parked.record.kind not in ROUNDS
        return await self._turns.park(parked)

    async def _begin(self, name: str, kind: StepKind) -> Record:
        """Claim the name for this run. A record that is finished is given in its turn."""
        decided = self._attempt.decided
        if decided is not None:  # the handler caught it, and must not go on
            raise decided if isinstance(decided, BaseException) else Suspension
        if self._attempt.phase.is_over:  # the step would run, but could not be stored
            raise ClaimLost(f"the handler of job {self._row.id} has ended, so no step can begin")
        if check_name(name, "a step's name") in self._names:
            raise InvalidInput(
                f"the name {name!r} is repeated in this job; each step, sleep, wait and gather"
                " needs its own. In a loop, put the count in the name"
            )
        self._names[name] = None
        if not self._is_loaded:
            self._loading = self._loading or asyncio.create_task(self._load())
            await asyncio.shield(self._loading)
        if (record := self._journal.records.get(name)) is None:
            return Record(name, kind, StepState.WAITING)
        if record.kind != kind:
            raise InvalidInput(
                f"the name {name!r} was a {record.kind} in an earlier run of this job"
            )
        if record.state not in OPEN:
            await self._turns.take(record.position)
        return record

    async def _load(self) -> None:
        await self._journal.load()
        if self._row.is_parent and any(r.kind in ROUNDS for r in self._journal.records.values()):
            kept = children.kept_rounds(self._services.store).take(self._row.id)
            self._rounds = await kept.refreshed(self._services)
        self._is_loaded = True

    def _refuse_in_steps(self, what: str) -> None:
        if outer := enclosing_step(self._attempt):
            raise InvalidInput(
                f"{what} cannot be nested in a step: suspending the job would interrupt {outer!r}."
                " Call it from the handler, or from a plain function that the handler awaits"
            )

    def _refuse_beside_steps(self) -> None:
        if self._steps_under_way:
            raise InvalidInput(
                "ctx.gather cannot be nested in a step or run beside one. Await the step first,"
                " or use ctx.run for each child"
            )

    async def _close(self, error: BaseException | None) -> None:
        """The handler has ended. A suspension stores what is left along with its outcome."""
        self._turns.close()
        attempt = self._attempt
        if isinstance(attempt.decided, Suspended) and error is None:
            children.kept_rounds(self._services.store).keep(self._rounds)
            return
        if attempt.completed_itself and error is None:
            return
        if error is None:
            self._waits.abandon_all()
            self._journal.drop_plain_failures()
        forgotten: set[str] = set()
        if error is not None and not attempt.phase.interrupted:
            last = next(reversed(self._names), "")
            forgotten = forgotten_failures(self._journal.records, self._errors, last, error)
        with contextlib.suppress(ClaimLost, DatabaseUnavailable):
            await self._journal.close(forgotten)
