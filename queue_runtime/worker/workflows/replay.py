"""The named calls of one run of a handler. Each gives what it gave before, or does its work."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Collection, Iterable
from datetime import datetime
from functools import cached_property, partial
from typing import Any

from msgspec.structs import replace

from queue_runtime.arguments.payloads import Codec
from queue_runtime.client.events import logger
from queue_runtime.driver import Access
from queue_runtime.errors import InvalidInput, SignalTimeout, StepFailed
from queue_runtime.model import undo
from queue_runtime.model.addresses import Address
from queue_runtime.model.call import Call, calls_in
from queue_runtime.model.outcomes import Diverged, Suspended
from queue_runtime.model.row import State
from queue_runtime.model.step_policy import PLAIN, StepPolicy
from queue_runtime.model.unique import rule_of
from queue_runtime.model.workflows import stored_errors
from queue_runtime.model.workflows.history import History, fingerprint, stored_arguments
from queue_runtime.model.workflows.records import ROUNDS, UNKNOWN, Record, StepKind, StepState
from queue_runtime.model.workflows.signal_types import schema_text, signal_codec
from queue_runtime.operations.jobs import by_key
from queue_runtime.operations.workflows import kept, signals
from queue_runtime.operations.workflows.steps import StepWrite
from queue_runtime.storage.writer import BatchedOperation
from queue_runtime.sync.calls import waiting_call
from queue_runtime.values import Duration, check_name, micros, storable, timestamp
from queue_runtime.worker.attempt.attempt import Attempt, Stop
from queue_runtime.worker.attempt.handler import Suspension, contained
from queue_runtime.worker.workflows import ending
from queue_runtime.worker.workflows.borrowing import Lenders
from queue_runtime.worker.workflows.calls import Calls, OpenCall
from queue_runtime.worker.workflows.children import Child
from queue_runtime.worker.workflows.emitter import Emitter, Places
from queue_runtime.worker.workflows.frames import has_code_of_its_own
from queue_runtime.worker.workflows.requests import Request, is_request, value_type
from queue_runtime.worker.workflows.rounds import Round, Rounds, round_cache
from queue_runtime.worker.workflows.scheduler import Scheduler
from queue_runtime.worker.workflows.step_function import Function
from queue_runtime.worker.workflows.steps import Step, enclosing_step, undo_job
from queue_runtime.worker.workflows.waits import Parked

_KEPT_SIGNALS = BatchedOperation(kept.any_for, lambda _: Access.READ)

Work = Callable[[OpenCall], Awaitable[None]]
"""What a call does when history has no outcome for it. It leaves one in `call.record`."""


class Replay:
    """Every kind of call goes through `_call`. A new kind needs only its `Work`."""

    is_hopeless: Callable[[BaseException], bool] | None = None
    """Picks the errors that a library in this handler knows no retry can mend."""
    _scheduler: Scheduler | None = None
    _reopened: Collection[str] = ()
    _has_begun = False
    """Whether it has come to a call that history has no outcome for."""
    _has_returned = False
    _has_unwound = False

    def __init__(self, attempt: Attempt, started: float) -> None:
        self._attempt = attempt
        self._row = attempt.rows[0]
        self._services = attempt.services
        self._calls = Calls(attempt)
        self._journal = self._calls.journal
        self._places = Places()
        self._is_loaded = self._is_first_run = self._row.token == 1
        self._started = started
        attempt.flow = self

    @cached_property
    def _rounds(self) -> Rounds:
        return Rounds(self._row.id)

    @cached_property
    def _lenders(self) -> Lenders:
        return Lenders(self._calls)

    @cached_property
    def _loading(self) -> asyncio.Lock:
        return asyncio.Lock()

    @property
    def emitter(self) -> Emitter:
        if not self._journal.emitter:
            self._journal.emitter = Emitter(self._attempt, self._calls.loop, self._places)
            self._journal.emitter.outbox.is_closed = self._has_unwound
        return self._journal.emitter

    def _schedule(self) -> Scheduler:
        self._scheduler = self._scheduler or Scheduler(self._calls, self._started)
        return self._scheduler

    @property
    def is_replaying(self) -> bool:
        history = self._calls.history
        return history.next is not None or (history.has_open_calls and not self._has_begun)

    def running_steps(self) -> dict[str, tuple[float, float]]:
        now, tries = time.monotonic(), (call.latest_try for call in self._calls.open)
        running = (one for one in tries if one and one.is_running)
        return {one.step: (one.started - self._started, now - one.started) for one in running}

    @property
    def has_undo_to_store(self) -> bool:
        """Whether a call with an undo is under way, or was left behind since the last write."""
        unstored = [*self._journal.tentative.values(), *self._journal.unstored().records]
        return self._attempt.has_protected_steps or any(r.is_left_to_undo for r in unstored)

    async def load(self) -> None:
        """Before the handler starts, so that none of its own timeouts counts this."""
        if self._is_loaded:
            return
        async with self._loading:
            if self._is_loaded:
                return
            stored, heads = await self._journal.read()
            self._journal.start_from(stored)
            records = self._journal.records
            if heads:
                await self.emitter.start_from(heads, records.values())
            if rounds := [record for record in records.values() if record.kind in ROUNDS]:
                await self._load_children(rounds)
            over = [r for r in records.values() if not self._is_reopened(r)]
            self._calls.history = History(over, self._journal.code)
            self._is_loaded = True

    async def _load_children(self, rounds: list[Record]) -> None:
        if self._row.is_parent:
            at_hand = round_cache(self._services.store).take(self._row.id)
            self._rounds = await at_hand.refreshed(self._services)
        for record in rounds:
            if record.sequence is None:  # stored with no count
                record.children = len(self._rounds[record.name])
        self._reopened = set(self._rounds.unfinished)

    def _is_reopened(self, record: Record) -> bool:
        """A round is open again while a child that an operator has retried is unfinished."""
        return record.name in self._reopened and record.state == StepState.COMPLETED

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

    async def refuse_arguments(self, problem: str) -> Diverged | None:
        """A flow that has started is kept for code that can read its arguments."""
        await self.load()
        return Diverged(problem, self._journal.code) if self._journal.records else None

    async def _call(self, wanted: Record, work: Work, round: Round | None = None) -> Record:
        """Look the call up. Give its outcome in its place in history, or else do its work."""
        if not self._is_loaded:
            await self.load()
        calls = self._calls
        call = calls.enter(wanted)
        try:
            is_alone = call.is_own and len(calls.open) == 1
            if self._scheduler or not is_alone or call.is_in_a_block or call.timed_code:
                self._schedule().enter(call)
            if not self._is_first_run and await self._look_up(call):
                return call.record
            if self._scheduler:
                await self._scheduler.begin(call)
            else:
                calls.start(call)
            if not self._is_first_run:
                await self._pass_history(call, round)
            if call.choice:
                self._journal.note(call.choice)
            await work(call)
            if self._scheduler:
                await self._scheduler.finished(call)
            calls.give(call)
            self._places.given(call.record, call.task)
            return call.record
        except asyncio.CancelledError as cancelled:
            calls.give_up(call)
            if call.record.state == StepState.ABANDONED:  # a `TimeoutError` has this as its cause
                calls.failures.append((cancelled, wanted.name))
                self._places.given(call.record, call.task)
            raise
        finally:
            calls.open.remove(call)
            if self._scheduler:
                self._scheduler.leave(call)
            if call.record.position:
                calls.history.ended(wanted.name)

    async def _look_up(self, call: OpenCall) -> bool:
        """Gives whether an earlier run has left its outcome, which is then due."""
        calls, wanted = self._calls, call.record
        history, name = calls.history, wanted.name
        if stored := self._journal.records.get(name):
            if mismatch := history.mismatch_with(stored, wanted):
                raise calls.diverge(mismatch)
            call.is_new = stored.state == StepState.ABANDONED
            call.record = stored.as_made_by(wanted)
        history.made(name)
        if name in history:
            if self._scheduler or not history.gives_at_once(name):
                await self._schedule().replay(call)
            calls.replayed(call)
        record = call.record
        if record.position and record.is_result and not self._is_reopened(record):
            self._places.given(record, call.task)
            if record.inside and self._journal.emitter:
                await self.emitter.keep_in_order(name)
            return True
        if record.undone_by:
            raise calls.diverge(
                f"an earlier run left {name!r} behind and undid it, but this one waits for it."
                f" To make that call anew, retry the job with from_step={name!r}"
            )
        if history.next:
            self._schedule()
        return False

    async def _pass_history(self, call: OpenCall, round: Round | None) -> None:
        """The call is about to go where no earlier run has been."""
        self._has_begun, record, history = True, call.record, self._calls.history
        is_exempt = record.position or record.inside or self._attempt.is_being_cancelled
        if record.has_effect and not is_exempt:
            mismatch = history.mismatch_of_new(record, call.timed_code, is_own=call.is_own)
            if mismatch:
                if round:  # one that is refused has no record, and is refused again
                    await round.build()
                raise self._calls.diverge(mismatch)
        if self._journal.emitter:
            self.emitter.go_on()

    def _decoded(self, record: Record, codec: Codec) -> Any:
        try:
            return codec.decode(record.result or "")
        except Exception as error:  # a model's own validator may raise anything
            raise self._calls.diverge(
                f"the stored result of {record.name!r} no longer decodes: {error}"
            ) from error

    async def emit(self, value: object, stream: str) -> None:
        await self.load()
        await self.emitter.emit(value, stream)

    # Steps

    async def step(self, name: str, function: Function, policy: StepPolicy) -> Any:
        attempt = self._attempt
        if policy is not PLAIN and policy.has_retries:
            self._refuse_in_steps(f"step {name!r}, which has retries of its own,")
        if policy.undo:
            self._refuse_if_debounced("an undo")
        wanted = Record(name, StepKind.STEP, StepState.WAITING)
        wanted.inside = enclosing_step(attempt)
        wanted.fingerprint = function.fingerprint(attempt.provided)
        step = Step(self._calls, self._schedule, function, policy)
        task = asyncio.current_task(self._calls.loop)
        if task and task is not attempt.handler_task and not waiting_call():
            may_reach_a_connection = policy.tx is not None or not function.is_self_contained
            if may_reach_a_connection or has_code_of_its_own(task):
                step.loan = self._lenders.loan_to(task, name)
        # A step in a task of its own can outlive the handler, as when one beside it raises.
        ended = (
            attempt.side_work.add_step(task) if task and task is not attempt.phase.task else None
        )
        try:
            record = await self._call(wanted, step.run)
        except SystemExit as exit:  # a step may be a task of its own
            raise contained(exit) from exit
        except asyncio.CancelledError:
            if attempt.phase.stopped is Stop.TIMEOUT:
                attempt.failed_step = attempt.failed_step or name
            raise
        finally:
            step.let_go()
            if ended:
                attempt.side_work.end_step(ended)
            if step.joined is not None:
                self._journal.joined.add(name, step.joined, is_marked=step.is_marked)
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
        self._calls.failures.append((error, name))
        raise error

    async def _note_undo(self, record: Record, make: undo.Undo, value: object) -> None:
        job = await undo_job(self._attempt, make, value)
        latest = self._journal.records.get(record.name, record)
        self._journal.note(replace(latest, undo=undo.encode(job).decode()))

    def _lacks(self, name: str, detail: str) -> BaseException:
        """The handler has read a detail of a stored error that could not be stored."""
        if self._calls.is_closed:  # it is only being reported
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
        wanted, history = (
            Record(check_name(name, "a patch's name"), StepKind.PATCH),
            self._calls.history,
        )
        if not (record := self._journal.records.get(name)):
            self._calls.take_name(name)
            record = replace(wanted, result="false" if history.went_further else "true")
            self._journal.note(self._journal.stamped(record))
        elif record.kind != StepKind.PATCH:
            self._calls.take_name(name)
            raise self._calls.diverge(history.mismatch_with(record, wanted) or "")
        return record.result == "true"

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
            await self._schedule().park(Parked(call, delay))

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
            await self._schedule().park(Parked(call, delay, partial(self._if_signal_fits, codec)))

        record = await self._call(Record(name, StepKind.WAIT, StepState.WAITING), work)
        if self._calls.is_closed and record.signal_id:  # it came too late for the handler to see
            self._journal.note(self._journal.stamped(record.abandoned()))
        if record.state == StepState.TIMED_OUT:
            timed_out = SignalTimeout(f"wait {name!r} timed out before a signal {signal!r} came")
            self._calls.failures.append((timed_out, name))
            raise timed_out
        value = self._decoded(record, codec)
        return Request(value, record, self._attempt, self._reply) if is_request(type) else value

    async def _reply(self, reply: Record) -> None:
        async def work(call: OpenCall) -> None:
            holds_lock = await self._calls.holds_lock()
            record = self._calls.finish(call, replace(reply, inside=call.record.inside))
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

    # Children

    async def run(self, name: str, call: Call[Any], policy: StepPolicy) -> Any:
        if policy.has_retries or policy.tx is not None:
            raise InvalidInput(
                f"of the options of ctx.using, run {name!r} takes only undo. Give its child the"
                " others, with task.using(...)"
            )
        (call,) = calls_in([call])
        await self.load()
        wanted = Record(name, StepKind.RUN, StepState.WAITING)
        wanted.fingerprint = fingerprint(call.kind, stored_arguments(call.args))
        wanted.undo = UNKNOWN if policy.undo else None
        round = self._round("ctx.run", (call,))
        (child,) = round.children(await self._call(wanted, round.wait, round))
        try:
            value = child.value
        except Exception as error:
            if child.state != State.COMPLETED:
                self._calls.failures.append((error, name))
                raise
            raise self._calls.diverge(
                f"the result of the child of {name!r} no longer decodes: {error}"
            ) from error
        if policy.undo and (record := self._journal.records[name]).undo in (None, UNKNOWN):
            await self._note_undo(record, policy.undo, value)
        return value

    async def gather(self, name: str, calls: Iterable[Call[Any]]) -> list[Child[Any]]:
        await self.load()
        round = self._round("ctx.gather", calls)
        wanted = Record(name, StepKind.GATHER, StepState.WAITING)
        return round.children(await self._call(wanted, round.wait, round))

    def _round(self, what: str, calls: Iterable[Call[Any]]) -> Round:
        self._refuse_in_steps(what)
        self._refuse_if_debounced(what)
        return Round(self._calls, self._rounds, calls, self._schedule)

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
        if not self._calls.is_closed:
            self._calls.is_closed, self._has_returned = True, error is None
            if self._scheduler:
                self._scheduler.close(has_returned=error is None)
            if error is not None:
                self._calls.has_failed = True
                self._calls.tell_of_failure()
                ending.fail(self._calls, error, self.is_hopeless)

    async def close(self, *, has_failed: bool) -> None:
        """All has unwound."""
        await self._stop_calls()
        self._has_unwound = True
        if self._journal.emitter:
            await self.emitter.close(has_returned=self._has_returned)
        if isinstance(self._attempt.decided, Suspended) and not has_failed:
            round_cache(self._services.store).keep(self._rounds)
        await ending.store_the_rest(
            self._calls, has_returned=self._has_returned, has_failed=has_failed
        )

    async def _stop_calls(self) -> None:
        self._calls.failures.clear()  # their tracebacks refer back to this
        if self._scheduler:
            await self._scheduler.closed()

    def last_write(self) -> StepWrite | None:
        """For a handler that completes its own job: what became of its signals and requests."""
        journal = self._journal
        records = [*journal.unstored().records, *journal.tentative.values()]
        due = [record for record in records if record.signal_id or record.is_reply]
        return StepWrite(self._row.id, self._row.token, due) if due else None
