"""Running a step that has no stored result: its function, its retries and its transaction."""

import asyncio
import contextlib
import contextvars
import dataclasses
import inspect
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import anyio
from msgspec.structs import replace

from queue_runtime.arguments.payloads import check_size
from queue_runtime.client.events import logger
from queue_runtime.errors import DatabaseUnavailable, InvalidInput
from queue_runtime.event_loop import start_task
from queue_runtime.model import undo
from queue_runtime.model.control_flow import Discard, Retry
from queue_runtime.model.job import Job
from queue_runtime.model.outcomes import NewJob
from queue_runtime.model.policy import DEFAULT_BACKOFF
from queue_runtime.model.step_policy import PLAIN, StepPolicy
from queue_runtime.model.workflows import stored_errors
from queue_runtime.model.workflows.records import Record, StepState
from queue_runtime.operations.workflows import trees
from queue_runtime.sync.calls import BlockingCall, unattended, waiting_call
from queue_runtime.sync.threads import ThreadResult
from queue_runtime.values import SECOND, micros, storable
from queue_runtime.worker.attempt.attempt import Attempt, StepTry, current_try
from queue_runtime.worker.attempt.handler import contained
from queue_runtime.worker.workflows.borrowing import Loan, TransactionEnded
from queue_runtime.worker.workflows.calls import Calls, OpenCall
from queue_runtime.worker.workflows.frames import open_blocks
from queue_runtime.worker.workflows.journal import IsLockedOut
from queue_runtime.worker.workflows.scheduler import Scheduler
from queue_runtime.worker.workflows.step_function import Function
from queue_runtime.worker.workflows.transactions import Transaction, Watch
from queue_runtime.worker.workflows.waits import Parked
from queue_runtime.worker.workflows.wrappers import connections_of, wrapped_connections
from queue_runtime.worker.workflows.write_lock import is_locked_out


def enclosing_step(attempt: Attempt) -> str | None:
    """The name of the step whose function this code runs in."""
    one = current_try.get()
    return one.step if one and one.attempt is attempt and one.is_running else None


class Step:
    """Afterwards `call.record` says how it ended, and `error` is a plain failure as raised."""

    error: Exception | None = None
    joined: object = None
    """The connection or session whose transaction has its record."""
    loan: Loan | None = None
    """If it is called in a task of its own, its connections may be another branch's."""
    _tx: Transaction | None = None
    _watch: Watch | None = None
    _locks: contextlib.ExitStack | None = None
    _has_returned = False
    is_marked = False
    """Whether its latest try marked it as begun. See `Journal`."""
    _was_cut_short = False
    _may_have_effect = False
    _is_in_doubt = False
    """Whether an error would not be the function's own: it has timed out, or has returned."""

    def __init__(
        self,
        calls: Calls,
        scheduler: Callable[[], Scheduler],
        function: Function,
        policy: StepPolicy,
    ) -> None:
        self._calls, self.attempt, self._journal = calls, calls.attempt, calls.journal
        self._scheduler = scheduler
        self._function = function
        self._policy = policy

    def let_go(self) -> None:
        """The next step in its transaction may begin."""
        if self._locks:
            self._locks.close()

    async def run(self, call: OpenCall) -> None:
        self._call, self.name = call, call.record.name
        calls, policy = self._calls, self._policy
        if call.record.result is not None:  # it went on after an earlier run had given it up
            done = calls.finish(call, replace(call.record, state=StepState.COMPLETED))
            return await self._journal.store(done, self._is_locked_out)
        if call.record.due_at is not None:
            await self._back_off(Parked(call))
        try_once: Callable[[], Awaitable[Exception | None]]
        if policy.undo:
            try_once = self._try_to_its_end
        elif policy is PLAIN and self._reaches_nothing and not self._journal.has_unstored:
            try_once, self.loan = self._try_now, None
        else:
            try_once = self._try
        while (error := await try_once()) is not None:
            attempts, default = call.record.attempts or 0, self.attempt.rows[0].max_attempts
            if isinstance(error, TransactionEnded) or not policy.covers(error):
                self.error = error
                calls.finish(call, replace(call.record, state=StepState.CAUGHT))
                break
            self._log(error)
            if not policy.retries(error, attempts, default):
                calls.finish(call, replace(call.record, state=StepState.FAILED))
                break
            # What the try wrote must be rolled back before the next, which suspending does.
            has_written = bool(self._tx or (self._watch and await self._watch.has_writes()))
            self.attempt.must_roll_back |= has_written
            self.let_go()
            await self._back_off(Parked(call, self._delay(error), must_suspend=has_written))
        return None

    @property
    def _reaches_nothing(self) -> bool:
        """Whether there is certainly no connection to watch."""
        has_others = self.attempt.provided or self._call.is_in_thread or self._call.is_in_a_block
        return self._function.is_self_contained and not has_others

    @property
    def _is_locked_out(self) -> IsLockedOut | None:
        """None if SQLite's write lock can be on no connection that the step does not watch."""
        calls, journal = self._calls, self._journal
        is_alone = self._call.is_own and len(calls.open) == 1 and not calls.callers
        if not journal.has_one_writer or (is_alone and not journal.joined.last):
            return None
        return partial(is_locked_out, calls, [self._call])

    async def _back_off(self, parked: Parked) -> None:
        await self._scheduler().park(parked)
        await self._scheduler().begin(self._call)

    async def _try_to_its_end(self) -> Exception | None:
        """A step that has an undo goes on when its call is cancelled, so that it can be undone."""
        side_work = self.attempt.side_work
        if self._call.is_in_thread:  # such a call has a task of its own already
            side_work.protect(self._call.task)
            error = await self._protected_try()
        else:
            side_work.protect(task := start_task(self._protected_try()))
            try:
                error = await side_work.shield(task)
            except asyncio.CancelledError:
                with anyio.CancelScope(shield=True):  # the handler must not close what it is using
                    while (self._policy.tx or self._watch) and not task.done():
                        with contextlib.suppress(asyncio.CancelledError):
                            await asyncio.wait([task])
                raise
        return error

    async def _protected_try(self) -> Exception | None:
        await self.attempt.protect_step()
        call, journal = self._call, self._journal
        self._was_cut_short = journal.cut_short.pop(self.name, None) is not None
        self.is_marked = self._may_have_effect = False
        call.record = replace(call.record, undo=None) if call.record.undo else call.record
        try:
            return await self._try(is_protected=True)
        except SystemExit as exit:
            raise contained(exit) from exit
        finally:
            if self._has_returned:
                pass
            elif self._was_cut_short or (self.is_marked and self._may_have_effect):
                journal.cut_short[self.name] = call.record
            elif self.is_marked:
                journal.unmark(self.name)
            self.attempt.protected_step_ended()

    async def _mark(self) -> None:
        """A step whose effect commits with its record cannot be cut short between the two."""
        if self._was_cut_short or self._policy.tx is not None:
            return
        may_hold_lock = self._watch or self.attempt.provided or self._call.is_in_thread
        if not (may_hold_lock and await Watch.holds_lock(self.attempt, self._watch)):
            self.is_marked = True
            await self._journal.mark(self._call.record, self._is_locked_out)

    @property
    def _is_unwanted(self) -> bool:
        return self._call.is_given_up or self._call.is_being_cancelled

    async def _try(self, *, is_protected: bool = False) -> Exception | None:
        await self._prepare()
        if not (self._watch or self._has_given_tx):
            self.loan = None
            return await self._try_now(is_protected)
        sources = self._watch.sources if self._watch else [self._policy.tx]
        if self.loan:
            await self.loan.begin(sources)
        self._locks, error = contextlib.ExitStack(), None
        try:
            if not self._call.record.inside:
                await self._wait_for_others_in(sources, self._locks)
            if self._has_given_tx and not (self.loan and await self.loan.has_ended()):
                await self._adopt_given_tx()
            return (error := await self._try_now(is_protected))
        finally:
            if error is None:  # or else the others wait until the handler has seen it
                self.let_go()

    async def _wait_for_others_in(self, sources: list[Any], held: contextlib.ExitStack) -> None:
        """If another branch has failed meanwhile, the handler may be about to roll back."""
        await self._journal.locks.take(sources, held)
        if self.loan and (self._journal.tentative or self.loan.is_left_behind):
            if self._calls.has_failed:
                raise asyncio.CancelledError
            if not self._calls.is_closed:
                await self._scheduler().begin(self._call)

    @property
    def _has_given_tx(self) -> bool:
        return self._policy.tx is not None and not _is_atomic_block(self._policy.tx)

    async def _adopt_given_tx(self) -> None:
        self._tx = await Transaction.of(self.attempt, self._policy.tx)
        if self._tx.adopted.autocommit:
            raise InvalidInput(
                f"step {self.name!r} was given a tx= with no transaction open, so its writes"
                " could not commit with its record; begin one around the step"
            )

    async def _try_now(self, is_protected: bool = False) -> Exception | None:
        if is_protected and not self._is_unwanted:
            await self._mark()
        if is_protected and self._is_unwanted:
            raise asyncio.CancelledError  # it has yet to have any effect
        attempt, call, name = self.attempt, self._call, self.name
        if call.latest_try:
            call.latest_try.is_replaced = True
        self.started, self._may_have_effect, self._is_in_doubt = time.monotonic(), True, False
        has_transaction = bool(self._policy.tx or self._watch)
        this = call.latest_try = StepTry(attempt, name, self.started, has_transaction)
        outer = current_try.set(this)
        attempt.note_step(name, begins=True)
        has_begun = False
        try:
            if self.loan:
                await self.loan.check()
            has_begun = True
            if self._journal.emitter:
                self._journal.emitter.drop(name)
            hooks = attempt.services.registry.in_step
            await (self._call_within(hooks) if hooks else self._call_function())
        except Exception as error:
            is_cut_short = attempt.phase.interrupted and not attempt.is_being_cancelled
            is_in_doubt = self._is_in_doubt or (has_begun and isinstance(error, TransactionEnded))
            self._may_have_effect = is_cut_short or is_in_doubt
            if self._has_returned or attempt.decided is not None or is_cut_short:
                raise  # it is not the step that failed
            self._call.record = self._tried(StepState.WAITING, None, stored_errors.encode(error))
            return error
        finally:
            this.is_running = False
            attempt.note_step(name, begins=False)
            current_try.reset(outer)
        return None

    async def _prepare(self) -> None:
        """Store all that the step's effect may rest on, unless that must go with its record."""
        attempt, journal, tx = self.attempt, self._journal, self._policy.tx
        if journal.has_unstored and not journal.has_one_writer:
            await journal.flush()
        if tx is None:
            self._watch = (
                None if self._reaches_nothing else await Watch.on(attempt, await self._near())
            )
        elif _is_atomic_block(tx) and self._function.is_async:
            raise InvalidInput(f"step {self.name!r} has tx=atomic(), so it must be a plain `def`")
        is_due = journal.has_one_writer and journal.has_unstored and not self._has_given_tx
        if is_due and not await Watch.holds_lock(attempt, self._watch):
            await journal.flush(self._is_locked_out)

    async def _near(self) -> list[object]:
        """What may be a connection that the step writes on."""
        attempt, call, function = self.attempt, self._call, self._function
        provided, values = attempt.provided, function.values
        is_alone = len(self._calls.open) == 1  # or else another step may be using them
        near = [*values, *(provided if is_alone else filter(function.refers_to, provided))]
        near += wrapped_connections(attempt, function.call.func, values)
        if is_alone and call.is_own and call.is_in_a_block:
            near += connections_of(await open_blocks(call.task))
        return near

    def _tried(self, state: str, result: str | None, error: str | None) -> Record:
        record, took = self._call.record, round((time.monotonic() - self.started) * SECOND)
        attempts = (record.attempts or 0) + 1
        return replace(
            record,
            state=state,
            result=result,
            error=error,
            attempts=attempts,
            took=took,
            due_at=None,
        )

    # Calling the function

    async def _call_within(self, hooks: Sequence[Callable[[Job, str], Any]]) -> None:
        """A hook is told of the step's error, but cannot suppress it."""
        with contextlib.ExitStack() as stack:
            for hook in hooks:
                manager = hook(self.attempt.jobs[0], self.name)
                manager.__enter__()
                stack.push(partial(_leave, manager))
            await self._call_function()

    async def _call_function(self) -> None:
        """With a `tx`, a plain `def` is called here: a connection may belong to this thread."""
        function, timeout = self._function, self._policy.timeout
        is_atomic = self._policy.tx is not None and self._tx is None
        caller = None if function.is_async or is_atomic else waiting_call()
        call, watch = self._in_time, self._watch
        if watch and caller and watch.is_blocking:
            call = partial(watch.around, call)
        elif watch:
            await watch.begin()
        if caller:  # on the thread that waits in `step_sync`
            result = await caller.in_caller(partial(contextvars.copy_context().run, call))
        elif function.is_async or self._tx:
            result = function.call()
        else:
            in_thread = start_task(self._in_thread(is_atomic))
            result, error = await self.attempt.side_work.shield(in_thread)
            if error is not None:
                raise contained(error)
            if result is None:
                return
        if inspect.isawaitable(result):
            work = self._timed(result, timeout) if timeout else result
            work = self.loan.guard(work) if self.loan else work
            result = await (unattended(work) if self._call.is_in_thread else work)
        await self._keep(result)

    async def _timed(self, work: Awaitable[Any], timeout: float) -> Any:
        try:
            async with asyncio.timeout(timeout) as limit:
                return await work
        except TimeoutError as error:
            if limit.expired():
                raise self._timed_out() from error
            raise

    def _in_time(self) -> Any:
        """A plain `def` cannot be interrupted. If it returns late, it has still done its work."""
        timeout = self._policy.timeout
        try:
            return self._function.call()
        except Exception as error:
            if timeout and time.monotonic() - self.started > timeout:
                raise self._timed_out() from error
            raise

    async def _in_thread(self, is_atomic: bool) -> ThreadResult:
        """Gives the awaitable that the function returned, or None if its result is kept.

        A thread goes on when its handler is cancelled, so its result is kept even then.
        """
        work = partial(self._in_atomic_block, asyncio.get_running_loop())
        thread = self.attempt.start_thread(work if is_atomic else self._in_time)
        result, error = await asyncio.shield(thread)
        if error is None and inspect.isawaitable(result):
            return result, None
        if error is None and not is_atomic:
            await self._keep(result)
        return None, error

    def _in_atomic_block(self, loop: asyncio.AbstractEventLoop) -> None:
        async def keep(result: Any, connection: object) -> None:
            self._tx = await Transaction.of(self.attempt, connection)
            await self._keep(result)

        block: Any = self._policy.tx
        with block:
            connection = sys.modules["django.db"].transaction.get_connection(block.using)
            BlockingCall(loop, keep(self._in_time(), connection)).result()

    def _timed_out(self) -> TimeoutError:
        self._is_in_doubt = True
        return TimeoutError(f"step {self.name!r} timed out after {self._policy.timeout:g} s")

    # Storing its result

    async def _keep(self, result: Any) -> None:
        call, journal, codec = self._call, self._journal, self._function.codec
        self._is_in_doubt = True
        try:
            limit = self.attempt.services.registry.max_payload
            text = check_size(codec.encode(result), limit, codec.what)
        except Exception as error:
            self._discard("its result is unusable", error)
        stored_undo = await self._undo_for(result) if self._policy.undo else None
        tx = await self._transaction() if self._tx or self._watch else None
        self._has_returned = True
        record = self._tried(StepState.COMPLETED, text, call.record.error)
        record.undo = stored_undo
        if not call.is_given_up:
            if tx:
                call.is_repeatable, call.rests_on = True, None
            record = self._calls.finish(call, record)
        elif self.name in journal.tentative:
            journal.tentative[self.name] = record.abandoned()
        elif (final := journal.records.get(self.name)) and final.sequence == record.sequence:
            record = record.abandoned()
        if not tx:
            return await journal.store(record, self._is_locked_out)
        call.is_joined, self.joined = True, tx.source
        return await journal.store_in(tx, record)

    async def _undo_for(self, result: Any) -> str:
        assert self._policy.undo
        try:
            return undo.encode(await undo_job(self.attempt, self._policy.undo, result)).decode()
        except DatabaseUnavailable:
            raise
        except Exception as error:
            self._discard("it cannot be undone, since its undo is unusable", error)

    async def _transaction(self) -> Transaction | None:
        """A connection that was taken back is sent nothing, and may go while it is being asked."""
        if self.loan:
            await self.loan.check()
        tx = await self._transaction_to_join(self._watch) if self._watch else self._tx
        if self.loan:
            await self.loan.check()
        return tx

    async def _transaction_to_join(self, watch: Watch) -> Transaction | None:
        if not (written := await watch.written_in()):
            return await watch.lock_holder()
        try:
            if len(written) > 1:
                raise InvalidInput("they are in several transactions. Commit all but one")
            return await Transaction.of(self.attempt, written[0])
        except InvalidInput as error:
            what = "left writes uncommitted that its record cannot commit with. Commit them inside"
            self._discard(f"{what} the step", error)

    def _discard(self, problem: str, cause: Exception) -> NoReturn:
        """Each retry would repeat the step's effect, and fail in the same way."""
        discard = Discard(f"step {self.name!r} returned, but {problem}: {cause}")
        self.attempt.decide(discard)
        self._is_in_doubt = False
        raise discard from cause

    # Its own retries

    def _log(self, error: Exception) -> None:
        row, record = self.attempt.rows[0], self._call.record
        message = storable(stored_errors.describe(record.error or ""), 200)
        text = "job %d (%r) failed in step %r on try %d: %r"
        logger.warning(text, row.id, row.kind, self.name, record.attempts, message)

    def _delay(self, error: Exception) -> int:
        """A backoff is shown the job with the step's count of tries as its `attempt`."""
        if isinstance(error, Retry) and error.delay is not None:
            return micros(error.delay, "delay")
        job = dataclasses.replace(self.attempt.jobs[0], attempt=self._call.record.attempts or 0)
        backoff = self._policy.backoff or self.attempt.definition.backoff
        try:
            return micros(backoff(job, error), "a backoff")
        except Exception:
            logger.exception("the backoff of step %r failed, so the default is used", self.name)
            return micros(DEFAULT_BACKOFF(job, error), "a backoff")


def _leave(manager: Any, *exc_info: object) -> None:
    manager.__exit__(*exc_info)


async def undo_job(attempt: Attempt, make: undo.Undo, result: object) -> NewJob:
    flow, services = attempt.rows[0], attempt.services
    call = undo.call_for(make, result)
    may_share_a_group = flow.parent_id and call._options.row.group_key
    above = await services.store.read(trees.ancestors(flow)) if may_share_a_group else []
    return undo.job_for(call, (*above, flow), services.registry.builder)


def _is_atomic_block(tx: object) -> bool:
    """Django's `atomic()`, not yet entered, as an async handler can give it."""
    return type(tx).__module__ == "django.db.transaction"
