"""The named calls of one run of a handler. Each gives what it gave before, or does its work."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime
from functools import partial
from typing import Any

from msgspec.structs import replace

from queue_runtime.arguments.payloads import Codec
from queue_runtime.client.events import logger
from queue_runtime.driver import Access
from queue_runtime.errors import (
    ClaimLost,
    DatabaseUnavailable,
    InvalidInput,
    SignalTimeout,
    StepFailed,
)
from queue_runtime.model import generations, graphs, undo
from queue_runtime.model.addresses import Address
from queue_runtime.model.call import Call, calls_in
from queue_runtime.model.control_flow import Discard
from queue_runtime.model.outcomes import Diverged, NewJob, Suspended
from queue_runtime.model.row import State, Wait
from queue_runtime.model.step_policy import StepPolicy
from queue_runtime.model.unique import rule_of
from queue_runtime.model.workflows import stored_errors
from queue_runtime.model.workflows.history import History, fingerprint, stored_arguments
from queue_runtime.model.workflows.records import ROUNDS, UNKNOWN, Record, StepKind, StepState
from queue_runtime.model.workflows.signal_types import schema_text, signal_codec
from queue_runtime.operations.jobs import by_key
from queue_runtime.operations.workflows import dependencies, kept, signals, trees
from queue_runtime.operations.workflows.steps import StepWrite
from queue_runtime.operations.workflows.undo import recalling_job
from queue_runtime.storage.writer import BatchedOperation
from queue_runtime.sync.calls import waiting_call
from queue_runtime.sync.forms import call_back
from queue_runtime.values import Duration, check_name, micros, storable, timestamp
from queue_runtime.worker.attempt.attempt import Attempt, Stop, current_attempt
from queue_runtime.worker.attempt.handler import Suspension, contained
from queue_runtime.worker.attempt.outcomes import cause_of
from queue_runtime.worker.workflows import children
from queue_runtime.worker.workflows.children import Child, Rounds
from queue_runtime.worker.workflows.journal import Journal
from queue_runtime.worker.workflows.requests import Request, is_request, value_type
from queue_runtime.worker.workflows.scheduler import Scheduler
from queue_runtime.worker.workflows.steps import Function, Step, enclosing_step, undo_job
from queue_runtime.worker.workflows.transactions import Watch, is_uncommitted
from queue_runtime.worker.workflows.waits import OpenCall, Parked

_KEPT_SIGNALS = BatchedOperation(kept.any_for, lambda _: Access.READ)

Work = Callable[[OpenCall], Awaitable[None]]
"""What a call does when history has no outcome for it. It leaves one in `call.record`."""


class Replay:
    """Every kind of call goes through `_call`. A new kind needs only its `Work`."""

    def __init__(self, attempt: Attempt, started: float) -> None:
        self._attempt = attempt
        self._row = attempt.rows[0]
        self._services = attempt.services
        self._journal = Journal(attempt)
        self.emitter = self._journal.emitter
        self._scheduler = Scheduler(attempt, self._journal, started)
        self._rounds = Rounds(self._row.id)
        self._reopened: set[str] = set()
        self._is_loaded = self._row.token == 1
        self._loading = asyncio.Lock()
        self._names: set[str] = set()
        self._failures: list[tuple[BaseException, str]] = []
        """What this run's calls have raised, with their names."""
        self._joined: dict[str, tuple[object, asyncio.Task[Any] | None]] = {}
        """The steps whose records are in the application's transactions, and in whose task."""
        self._joiners: set[asyncio.Task[Any] | None] = set()
        self._marked_and_joined: list[str] = []
        self._uncommitted: list[str] = []
        """Those that had yet to commit when the handler last waited."""
        self._steps: set[Step] = set()
        self._started = started
        self._patches: dict[str, bool] = {}
        self._has_begun = False
        """Whether it has come to a call that history has no outcome for."""
        self.is_hopeless: Callable[[BaseException], bool] | None = None
        """Picks the errors that a library in this handler knows no retry can mend."""
        self._has_ended = False
        self._has_returned = False
        attempt.flow = self

    @property
    def is_replaying(self) -> bool:
        history = self._scheduler.history
        return history.next is not None or (history.has_open_calls and not self._has_begun)

    def running_steps(self) -> dict[str, tuple[float, float]]:
        now = time.monotonic()
        running = (step for step in self._steps if step.is_running)
        return {step.name: (step.started - self._started, now - step.started) for step in running}

    @property
    def has_undo_to_store(self) -> bool:
        """Whether a call with an undo is under way, or was left behind since the last write."""
        unstored = [*self._journal.tentative.values(), *self._journal.unstored().records]
        return self._attempt.has_protected_steps or any(r.is_left_to_undo for r in unstored)

    async def load(self) -> None:
        """Before the handler starts, so that none of its own timeouts counts this."""
        async with self._loading:
            if self._is_loaded:
                return
            stored, heads = await self._journal.read()
            self._journal.start_from(stored)
            records = self._journal.records
            if heads:
                await self.emitter.start_from(heads, records.values())
            if self._row.is_parent and any(r.kind in ROUNDS for r in records.values()):
                at_hand = children.kept_rounds(self._services.store).take(self._row.id)
                self._rounds = await at_hand.refreshed(self._services)
            for record in records.values():
                if record.kind in ROUNDS and record.turn is None:  # stored with no count
                    record.children = len(self._rounds[record.name])
            # A round is open again while a child that an operator has retried is unfinished.
            self._reopened = set(self._rounds.unfinished)
            over = [r for r in records.values() if not self._is_reopened(r)]
            self._scheduler.history = History(over, self._journal.code)
            self._is_loaded = True

    async def adopt_kept_signals(self) -> None:
        """Before a flow's first call. Its enqueue has usually done this."""
        job, task, services = self._row, self._attempt.definition, self._services
        if self._journal.records:
            return
        address = Address(task.kinds, job.unique_key or "")
        if task.key_defaults:
            with contextlib.suppress(InvalidInput):
                keyed = address._replace(caller=job).or_shorter(task, task.key_values(job.args))
                address = address._replace(shorter=keyed.shorter)
        if await services.reads.submit(_KEPT_SIGNALS, address):
            await services.store.write(partial(by_key.adopt, address))

    def _is_reopened(self, record: Record) -> bool:
        return record.state == StepState.COMPLETED and record.name in self._reopened

    async def refuse_arguments(self, problem: str) -> Diverged | None:
        """A flow that has started is kept for code that can read its arguments."""
        await self.load()
        return Diverged(problem, self._journal.code) if self._journal.records else None

    async def _call(self, wanted: Record, work: Work) -> Record:
        """Look the call up. Give its outcome in its place in history, or else do its work."""
        if not self._is_loaded:
            await self.load()
        scheduler, name = self._scheduler, check_name(wanted.name, "a step's name")
        call = scheduler.enter(wanted, is_in_thread=waiting_call() is not None)
        try:
            self._look_up(call)
            if name in scheduler.history:
                await scheduler.replay(call)
            if (
                call.record.position
                and call.record.is_result
                and not self._is_reopened(call.record)
            ):
                self.emitter.given(call.record)
                if call.record.inside:
                    await self.emitter.keep_in_order(name)
                return call.record
            if call.record.undone_by:
                raise scheduler.diverge(
                    f"an earlier run left {name!r} behind and undid it, but this one waits for it."
                    f" To make that call anew, retry the job with from_step={name!r}"
                )
            await scheduler.begin(call)
            self._has_begun = True
            if self._row.token > 1 and not call.record.position:
                self._check_new(call)
            self.emitter.go_on()
            await work(call)
            await scheduler.give(call)
            self.emitter.given(call.record)
            return call.record
        except asyncio.CancelledError as cancelled:
            scheduler.give_up(call)
            if call.record.state == StepState.ABANDONED:  # a `TimeoutError` has this as its cause
                self._failures.append((cancelled, name))
                self.emitter.given(call.record)
            raise
        finally:
            scheduler.leave(call)
            if call.record.position:
                scheduler.history.ended(name)

    def _take_name(self, name: str) -> None:
        if name in self._names:
            raise InvalidInput(
                f"the name {name!r} is repeated in this job; each step, sleep, wait and"
                " gather needs its own. In a loop, put the count in the name"
            )
        self._names.add(name)

    def _look_up(self, call: OpenCall) -> None:
        wanted = call.record
        self._take_name(wanted.name)
        # The handler's other threads cannot be watched, so no replay is sure to reach their calls.
        call.is_repeatable = current_attempt.get() is self._attempt and len(self._joiners) < 2
        call.rests_on = next(reversed(self._joined), None)
        if stored := self._journal.records.get(wanted.name):
            if mismatch := self._scheduler.history.mismatch_with(stored, wanted):
                raise self._scheduler.diverge(mismatch)
            self._scheduler.history.made(wanted.name)
            call.is_new = stored.state == StepState.ABANDONED
            call.record = stored
            if (stored.fingerprint, stored.inside) != (wanted.fingerprint, wanted.inside):
                call.record = replace(stored, fingerprint=wanted.fingerprint, inside=wanted.inside)
            if wanted.undo and not stored.undo:
                call.record = replace(call.record, undo=wanted.undo)

    def _check_new(self, call: OpenCall) -> None:
        has_effect = call.record.kind in (StepKind.STEP, *ROUNDS)
        is_checked = has_effect and not (call.record.inside or self._attempt.is_being_cancelled)
        if is_checked and (mismatch := self._scheduler.history.mismatch_of_new(call.record)):
            raise self._scheduler.diverge(mismatch)

    def _decoded(self, record: Record, codec: Codec) -> Any:
        try:
            return codec.decode(record.result or "")
        except Exception as error:  # a model's own validator may raise anything
            raise self._scheduler.diverge(
                f"the stored result of {record.name!r} no longer decodes: {error}"
            ) from error

    async def emit(self, value: object, stream: str) -> None:
        if not self._is_loaded:
            await self.load()
        await self.emitter.emit(value, stream)

    # Steps

    async def step(self, name: str, function: Function, policy: StepPolicy) -> Any:
        if policy.has_retries:
            self._refuse_in_steps(f"step {name!r}, which has retries of its own,")
        if policy.undo:
            self._refuse_if_debounced("an undo")
        attempt = self._attempt
        wanted = Record(name, StepKind.STEP, StepState.WAITING)
        wanted.inside = enclosing_step(attempt)
        wanted.fingerprint = function.fingerprint(attempt.provided)
        step = Step(attempt, self._journal, self._scheduler, function, policy)
        self._steps.add(step)
        try:
            with attempt.stepping():
                record = await self._call(wanted, step.run)
        except SystemExit as exit:  # a step may be a task of its own
            raise contained(exit) from exit
        except asyncio.CancelledError:
            if attempt.phase.stopped is Stop.TIMEOUT:
                attempt.failed_step = attempt.failed_step or name
            raise
        finally:
            self._steps.remove(step)
            if step.joined is not None:
                self._marked_and_joined += [name] * step.is_marked
                self._joined[name] = step.joined, self._branch()
                self._joiners.add(self._branch())
        if record.state == StepState.COMPLETED:
            value = self._decoded(record, function.codec)  # the same value now as in a replay
            if policy.undo and record.undo in (None, UNKNOWN):  # a deploy has given it one
                await self._note_undo(record, policy.undo, value)
            return value
        error = step.error
        if error is None:
            error = stored_errors.decode(record.error or "", partial(self._lacks, name))
        if record.state == StepState.FAILED:
            summary = stored_errors.describe(record.error or "")
            error, error.__cause__ = StepFailed(name, record.attempts or 1, summary), error
        self._failures.append((error, name))
        raise error

    async def _note_undo(self, record: Record, make: undo.Undo, value: object) -> None:
        job = await undo_job(self._attempt, make, value)
        latest = self._journal.records.get(record.name, record)
        self._journal.note(replace(latest, undo=undo.encode(job).decode()))

    def _lacks(self, name: str, detail: str) -> BaseException:
        """The handler has read a detail of a stored error that could not be stored."""
        if self._has_ended:  # it is only being reported
            return AttributeError(f"{detail} was not stored with the error of step {name!r}")
        mismatch = (
            f"the handler read {detail} of the error of step {name!r}, which could not be stored."
            " Read it inside the step, and return or raise what the handler needs"
        )
        self._attempt.decide(Diverged(mismatch, self._journal.code))
        return Suspension()

    async def patched(self, name: str) -> bool:
        """Its answer takes no place in history, since a replay may be the first to ask."""
        await self.load()
        if (answer := self._patches.get(check_name(name, "a patch's name"))) is not None:
            return answer
        self._take_name(name)
        wanted, history = Record(name, StepKind.PATCH), self._scheduler.history
        if not (record := self._journal.records.get(name)):
            record = replace(wanted, result="false" if history.went_further else "true")
            self._journal.note(self._journal.stamped(record))
        elif mismatch := history.mismatch_with(record, wanted):
            raise self._scheduler.diverge(mismatch)
        return self._patches.setdefault(name, record.result == "true")

    # Sleeps and signals

    async def sleep(self, name: str, duration: Duration | None, until: datetime | None) -> None:
        if (duration is None) == (until is None):
            raise InvalidInput(f"sleep {name!r} needs either a duration or until=, and not both")
        delay = None if duration is None else micros(duration, "a sleep's duration")
        due_at = None if until is None else timestamp(until, "until")
        self._refuse_in_steps("ctx.sleep")

        async def work(call: OpenCall) -> None:
            if call.record.due_at is None:
                call.record = replace(call.record, due_at=due_at)
            await self._park(Parked(call, delay))

        await self._call(Record(name, StepKind.SLEEP, StepState.WAITING), work)

    async def wait(
        self,
        name: str,
        type: Any,
        signal: str | None,
        timeout: Duration | None,
        until: datetime | None,
    ) -> Any:
        if timeout is not None and until is not None:
            raise InvalidInput(f"wait {name!r} takes timeout= or until=, and not both")
        due_at = None if until is None else timestamp(until, "until")
        delay = None if timeout is None else micros(timeout, "a wait's timeout")
        signal = name if signal is None else check_name(signal, "a signal's name")
        codec = signal_codec(value_type(type))
        self._refuse_in_steps("ctx.wait")

        async def work(call: OpenCall) -> None:
            call.record = replace(call.record, signal=signal, expects=schema_text(value_type(type)))
            if call.record.due_at is None:
                call.record.due_at = due_at
            await self._park(Parked(call, delay, partial(self._if_signal_fits, codec)))

        record = await self._call(Record(name, StepKind.WAIT, StepState.WAITING), work)
        if self._has_ended and record.signal_id:  # it came too late for the handler to see
            self._journal.note(self._journal.stamped(record.abandoned()))
        if record.state == StepState.TIMED_OUT:
            timed_out = SignalTimeout(f"wait {name!r} timed out before a signal {signal!r} came")
            self._failures.append((timed_out, name))
            raise timed_out
        value = self._decoded(record, codec)
        return Request(value, record, self._attempt, self._reply) if is_request(type) else value

    async def _reply(self, reply: Record) -> None:
        async def work(call: OpenCall) -> None:
            holds_lock = await self._holds_lock()
            record = self._scheduler.finish(call, replace(reply, inside=call.record.inside))
            if holds_lock:
                self._journal.note(record)
            else:
                await self._journal.store(record)

        inside = enclosing_step(self._attempt)
        await self._call(Record(reply.name, reply.kind, StepState.WAITING, inside=inside), work)

    async def _if_signal_fits(self, codec: Codec, record: Record) -> Record | None:
        """One that does not is set aside."""
        if record.signal_id is None:
            return record
        try:
            codec.decode(record.result or "")
        except Exception as error:  # a model's own validator may raise anything
            reason = storable(str(error) if isinstance(error, InvalidInput) else repr(error), 500)
        else:
            return record
        work = partial(signals.set_aside, self._row, record.signal_id, record.name, reason)
        if not await self._services.store.write(work):
            raise self._journal.lose()
        logger.warning("job %d (%r) set a signal aside: %r", self._row.id, self._row.kind, reason)
        return None

    async def _park(self, parked: Parked) -> None:
        parked.holds_lock = await self._holds_lock()
        await self._scheduler.park(parked)

    async def _holds_lock(self) -> bool:
        """Whether the handler has SQLite's write lock, so that nothing can be stored meanwhile."""
        if self._joined:
            branch = self._branch()
            own = {name: tx for name, (tx, task) in self._joined.items() if task is branch}
            sources = {id(tx): tx for tx in own.values()}
            open_ = {key for key, tx in sources.items() if await is_uncommitted(tx)}
            self._uncommitted = [name for name, tx in own.items() if id(tx) in open_]
        is_alone = self._scheduler.has_one_call
        return self._journal.has_one_writer and (
            bool(self._uncommitted) or (is_alone and await Watch.holds_lock(self._attempt))
        )

    def _branch(self) -> asyncio.Task[Any] | None:
        """Each call of a thread has a task of its own."""
        return None if waiting_call() else asyncio.current_task()

    # Children

    async def run(self, name: str, call: Call[Any], policy: StepPolicy) -> Any:
        if policy.has_retries or policy.tx is not None:
            raise InvalidInput(
                f"of the options of ctx.using, run {name!r} takes only undo. Give its child the"
                " others, with task.using(...)"
            )
        self._refuse_in_steps("ctx.run")
        (call,) = calls_in([call])
        wanted = Record(name, StepKind.RUN, StepState.WAITING)
        wanted.fingerprint = fingerprint(call.kind, stored_arguments(call.args))
        wanted.undo = UNKNOWN if policy.undo else None
        (child,) = await self._round(wanted, [call])
        try:
            value = child.value
        except Exception as error:
            if child.state != State.COMPLETED:
                self._failures.append((error, name))
                raise
            raise self._scheduler.diverge(
                f"the result of the child of {name!r} no longer decodes: {error}"
            ) from error
        if policy.undo and (record := self._journal.records[name]).undo in (None, UNKNOWN):
            await self._note_undo(record, policy.undo, value)
        return value

    async def gather(self, name: str, calls: Iterable[Call[Any]]) -> list[Child[Any]]:
        self._refuse_in_steps("ctx.gather")
        return await self._round(Record(name, StepKind.GATHER, StepState.WAITING), calls)

    async def _round(self, wanted: Record, calls: Iterable[Call[Any]]) -> list[Child[Any]]:
        self._refuse_if_debounced(f"ctx.{wanted.kind}")
        name = wanted.name

        async def accept(record: Record) -> Record:
            if record.children:
                await self._rounds.catch_up(name, self._services)
            found = self._rounds[name]
            if record.failures is None and all(c.state == State.COMPLETED for c in found):
                return replace(record, failures=0)
            return record

        async def work(call: OpenCall) -> None:
            new_jobs = None if call.record.children is not None else await self._built(calls)
            await self._park(Parked(call, accept=accept, children=new_jobs))

        record = await self._call(wanted, work)
        found = self._rounds[name]
        self._check_children(record, found)
        return found

    def _check_children(self, record: Record, found: list[Child[Any]]) -> None:
        """Like a step's, a child's failure is final once the handler has gone on."""
        expected = 1 if record.kind == StepKind.RUN else record.children or 0
        failures = sum(child.state != State.COMPLETED for child in found)
        advice = f"To run them anew, retry this job with from_step={record.name!r}"
        if len(found) < expected:
            raise self._scheduler.diverge(
                f"{expected - len(found):,} of the {expected:,} children of {record.name!r} have"
                f" been deleted. {advice}"
            )
        if record.failures is None:
            if failures:
                self._journal.tentative[record.name] = replace(record, failures=failures)
        elif record.failures != failures:
            raise self._scheduler.diverge(
                f"the handler went on from {record.name!r} when {record.failures:,} of its children"
                f" had not completed, and a retry has made that {failures:,}. {advice}"
            )

    async def _built(self, calls: Iterable[Call[Any]]) -> tuple[NewJob, ...]:
        listed = await call_back(lambda: calls_in(calls))  # a lazy query may belong to a thread
        store = self._services.store
        above = await store.read(trees.ancestors(self._row)) if self._row.parent_id else []
        builder = self._services.registry.builder
        new_jobs = tuple(builder.build_all(listed, (*reversed(above), self._row)))
        if named := graphs.existing(new_jobs):
            await store.read(dependencies.check_gather(self._row.id, named))
        return new_jobs

    def _refuse_if_debounced(self, what: str) -> None:
        if self._row.unique_rule and rule_of(self._row).replace:
            raise InvalidInput(f"a debounced job cannot use {what}: a newer call would replace it")

    def _refuse_in_steps(self, what: str) -> None:
        if outer := enclosing_step(self._attempt):
            raise InvalidInput(
                f"{what} cannot be nested in a step: suspending the job would interrupt {outer!r}."
                " Call it from the handler, or from a plain function that the handler awaits"
            )

    # The end of the run

    def handler_ended(self, error: BaseException | None) -> None:
        """Its providers and middleware have yet to unwind."""
        if self._has_ended:
            return
        self._has_ended, self._has_returned = True, error is None
        self._scheduler.close(has_returned=error is None)
        if error is not None:
            self._attempt.futile_retry = self._why_a_retry_is_futile(error)
            self._journal.tentative.clear()

    def _why_a_retry_is_futile(self, escaped: BaseException) -> str | None:
        """It also notes which call's error this is."""
        causes = set(map(id, stored_errors.causes(escaped)))
        for name in (name for error, name in self._failures if id(error) in causes):
            self._attempt.failed_step = name
            if (record := self._journal.records.get(name)) and name not in self._journal.tentative:
                advice = f"To make that call anew, retry the job with from_step={name!r}"
                if record.state == StepState.CAUGHT:
                    advice += ". To give a step retries of its own, use ctx.using(max_attempts=...)"
                return f"Every retry would meet this failure of {name!r} again. {advice}"
        if self.is_hopeless and self.is_hopeless(cause_of(escaped)):
            return "Every retry would end in the same way"
        return None

    async def close(self, *, has_failed: bool) -> None:
        """All has unwound. A suspension stores what is left along with its outcome."""
        attempt, journal = self._attempt, self._journal
        self._failures.clear()  # their tracebacks refer back to this
        self._scheduler.close(has_returned=False)
        await self._scheduler.closed()
        await self.emitter.close(has_returned=self._has_returned)
        for name in self._marked_and_joined:  # a rollback has taken their effects too
            journal.unmark(name)
        if isinstance(attempt.decided, Suspended) and not has_failed:
            children.kept_rounds(self._services.store).keep(self._rounds)
            self._warn_if_slow(attempt.decided.slow_calls)
            if self._uncommitted and not attempt.must_roll_back:
                await self._refuse_if_rolled_back(self._uncommitted)
            goes_with_it = not (attempt.phase.stopped or journal.has_unmarked)
            if isinstance(attempt.decided, Suspended) and goes_with_it:
                return
        if attempt.completed_itself and not has_failed:
            return
        if self._has_returned and not (has_failed or attempt.decided or attempt.phase.interrupted):
            for record in list(journal.tentative.values()):
                if record.state == StepState.ABANDONED or record.kind == StepKind.TIMEOUT:
                    journal.note(record)
            self._scheduler.waits.abandon_all(but={})
            journal.leave_cut_short(has_returned=True)
            if attempt.continued and self._joined:
                await self._refuse_if_rolled_back(self._joined)
            if attempt.continued and not attempt.decided:
                await self._wait_if_history_is_needed()
            if attempt.continued and not attempt.decided:
                unstored = tuple(journal.unstored().records)
                attempt.continued = replace(attempt.continued, records=unstored)
                return
        with contextlib.suppress(ClaimLost, DatabaseUnavailable):
            await journal.flush()

    async def _wait_if_history_is_needed(self) -> None:
        """A replay makes the undo of a call that is left behind, so `Continue` waits for that."""
        if any(r.is_left_to_undo and r.undo == UNKNOWN for r in self._journal.records.values()):
            with contextlib.suppress(ClaimLost):
                await self._journal.flush()
            if await self._services.store.read(recalling_job(self._row.id)):
                self._attempt.decide(Suspended((), {}, Wait.UNDO))

    def last_write(self) -> StepWrite | None:
        """For a handler that completes its own job: what became of its signals and requests."""
        journal = self._journal
        records = [*journal.unstored().records, *journal.tentative.values()]
        due = [record for record in records if record.signal_id or record.is_reply]
        return StepWrite(self._row.id, self._row.token, due) if due else None

    def _warn_if_slow(self, calls: int | None) -> None:
        job = self._row
        if calls and not job.slow_calls:
            text = "job %d (%r) has stored %d calls, which make each replay slow. %s"
            logger.warning(text, job.id, job.kind, calls, generations.REMEDY)

    async def _refuse_if_rolled_back(self, steps: Iterable[str]) -> None:
        stored, _ = await self._journal.read()
        for name in steps:
            if name not in stored or stored[name].state != StepState.COMPLETED:
                self._attempt.decided = Discard(
                    f"the handler waited or continued inside the transaction of step {name!r}, and"
                    " unwinding it rolled that step back. End the transaction before the sleep, the"
                    " wait or the Continue"
                )
                return
