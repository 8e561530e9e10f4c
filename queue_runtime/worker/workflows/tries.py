"""Running a step that has no stored result: in a transaction, and with retries of its own."""

import dataclasses
import time
from contextvars import ContextVar

from msgspec.structs import replace

from queue_runtime.client.events import logger
from queue_runtime.driver import AsyncTransaction
from queue_runtime.errors import InvalidInput
from queue_runtime.model.control_flow import Retry
from queue_runtime.model.policy import DEFAULT_BACKOFF
from queue_runtime.model.workflows import stored_errors
from queue_runtime.model.workflows.records import Record, StepState
from queue_runtime.model.workflows.retries import StepPolicy
from queue_runtime.sync.calls import waiting_call
from queue_runtime.sync.forms import in_caller
from queue_runtime.values import SECOND, micros, storable
from queue_runtime.worker.attempt.attempt import Attempt
from queue_runtime.worker.workflows.functions import Action
from queue_runtime.worker.workflows.journal import Journal
from queue_runtime.worker.workflows.turns import Turns
from queue_runtime.worker.workflows.waits import Parked

_inside: ContextVar["Tries | None"] = ContextVar("queue_runtime_step", default=None)


def enclosing_step(attempt: Attempt) -> str | None:
    """The name of the step whose function this code runs in."""
    tries = _inside.get()
    return tries.record.name if tries and tries.attempt is attempt and tries.is_running else None


class Tries:
    """Afterwards `record` says how the step ended, and `error` is a plain failure as raised."""

    def __init__(
        self, attempt: Attempt, journal: Journal, turns: Turns, record: Record, policy: StepPolicy
    ) -> None:
        self.attempt = attempt
        self.record = record
        self.error: Exception | None = None
        self.is_running = False
        self._journal = journal
        self._turns = turns
        self._policy = policy

    async def run(self, action: Action) -> None:
        if self.record.attempts:
            await self._turns.park(Parked(replace(self.record, state=StepState.WAITING)))
        tx = await self._adopted()
        while (error := await self._try(action, tx)) is not None:
            if not self._policy.covers(error):
                self.error = error
                return self._journal.note(self._ended(StepState.RAISED))
            if not self._policy.retries(error, self._attempts, self.attempt.rows[0].max_attempts):
                return self._journal.note(self._ended(StepState.FAILED))
            # A failed try may have written to its transaction, which suspending rolls back.
            waiting = replace(self._ended(StepState.WAITING), due_at=None)
            parked = Parked(waiting, self._delay(error), must_suspend=tx is not None)
            self.record = await self._turns.park(parked)
        return None

    @property
    def _attempts(self) -> int:
        return self.record.attempts or 0

    def _ended(self, state: StepState) -> Record:
        self.record = replace(self.record, state=state)
        return self.record

    async def _adopted(self) -> AsyncTransaction | None:
        if self._policy.tx is None:
            return None
        bound, is_blocking = self.attempt.services.store.bound, waiting_call() is not None
        tx = await in_caller(bound.adopt(self._policy.tx, sync=is_blocking))
        if tx.autocommit:
            raise InvalidInput(
                f"step {self.record.name!r} was given a tx= with no transaction open, so its writes"
                " could not commit with its record; begin one around the step"
            )
        return tx

    async def _try(self, action: Action, tx: AsyncTransaction | None) -> Exception | None:
        if tx is None:
            await self._journal.flush()  # this step's effect may rest on a failure being caught
        has_returned = False
        attempts, started = self._attempts + 1, time.monotonic()

        def tried(**changes: str) -> Record:
            took = round((time.monotonic() - started) * SECOND)
            self.record = replace(self.record, attempts=attempts, took=took, due_at=None, **changes)
            return self.record

        async def keep(text: str) -> None:
            nonlocal has_returned
            has_returned = True
            record = tried(state=StepState.COMPLETED, result=text)
            if tx is None:
                return await self._journal.store_step(record)
            is_provided = any(self._policy.tx is value for value in self.attempt.provided)
            return await self._journal.store_in(tx, record, is_provided)

        inside, self.is_running = _inside.set(self), True
        try:
            await action.run(self._policy, keep)
        except Exception as error:
            if has_returned or self.attempt.decided is not None:  # it is not the step that failed
                raise
            tried(error=stored_errors.encode(error))
            self._log(error)
            return error
        finally:
            self.is_running = False
            _inside.reset(inside)
        return None

    def _log(self, error: Exception) -> None:
        if self._policy.covers(error):
            row, message = self.attempt.rows[0], stored_errors.describe(self.record.error or "")
            text = "job %d (%r) failed in step %r on try %d: %r"
            logger.warning(
                text, row.id, row.kind, self.record.name, self._attempts, storable(message, 200)
            )

    def _delay(self, error: Exception) -> int:
        """A backoff is shown the job with the step's count of tries as its `attempt`."""
        if isinstance(error, Retry) and error.delay is not None:
            return micros(error.delay, "delay")
        job = dataclasses.replace(self.attempt.jobs[0], attempt=self._attempts)
        backoff = self._policy.backoff or self.attempt.definition.backoff
        try:
            return micros(backoff(job, error), "a backoff")
        except Exception:
            logger.exception(
                "the backoff of step %r failed, so the default is used", self.record.name
            )
            return micros(DEFAULT_BACKOFF(job, error), "a backoff")
