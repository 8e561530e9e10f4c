"""Asking a flow's handler for an undo that was never stored, since the flow lacked the result.

The undo job gives the flow a dry run as far as that call. A child's result is at hand by then. A
step that was cut short is run once more, as a retry would have run it. The job then becomes the
call that the undo gives.
"""

import asyncio
from typing import Any

from queue_runtime.errors import QueueError
from queue_runtime.model import undo
from queue_runtime.model.call import Call
from queue_runtime.model.control_flow import Discard
from queue_runtime.model.outcomes import NewJob, Recalled, Released
from queue_runtime.model.row import Row, policy_of
from queue_runtime.model.step_policy import StepPolicy
from queue_runtime.model.workflows.records import UNKNOWN, Record
from queue_runtime.operations.workflows import steps
from queue_runtime.storage import rows
from queue_runtime.storage.store import rolls_back
from queue_runtime.worker.attempt.attempt import Attempt
from queue_runtime.worker.workflows import children
from queue_runtime.worker.workflows.calls import Calls
from queue_runtime.worker.workflows.children import Child
from queue_runtime.worker.workflows.dry_run import DryRun, play
from queue_runtime.worker.workflows.replay import Work
from queue_runtime.worker.workflows.rounds import Round
from queue_runtime.worker.workflows.scheduler import PASSES
from queue_runtime.worker.workflows.step_function import Function
from queue_runtime.worker.workflows.steps import Step, undo_job


async def recall_undo(attempt: Attempt) -> None:
    """The attempt of an undo job that has yet to learn what it is to call."""
    job = attempt.rows[0]
    flows = await attempt.services.store.read(rows.fetch([job.undo_of or 0]))
    recall = _of_child if policy_of(job).after_failure else _of_step
    attempt.decide(Recalled(await recall(attempt, flows, policy_of(job).recalls or "")))


def _gone(what: str) -> Discard:
    return Discard(f"{what}: that job no longer has the call, so undo it by hand")


def _not_given(what: str, replay: DryRun, error: BaseException | None) -> QueueError:
    result = replay.result(error)
    cause = result.message if result.problem else "gives that call no undo"
    return QueueError(f"{what} by this code, under which that job {cause}")


class _Recall(DryRun):
    async def _call(self, wanted: Record, work: Work, round: Round | None = None) -> Record:
        """A race's loser must get to its call before the winner's stored result cancels it."""
        for _ in range(PASSES):
            await asyncio.sleep(0)
        return await super()._call(wanted, work, round)


# A child


class _ToChild(_Recall):
    name: str
    child: Child[Any]
    undo: NewJob | None = None

    async def run(self, name: str, call: Call[Any], policy: StepPolicy) -> Any:
        if name == self.name and policy.undo:
            self.undo = await undo_job(self._attempt, policy.undo, self.child.value)
            raise self._calls.end(Released())
        return await super().run(name, call, policy)


async def _of_child(attempt: Attempt, flows: list[Row], name: str) -> NewJob:
    job, services = attempt.rows[0], attempt.services
    (child,) = await children.dependencies(job.id, services)
    what = f"job {child.id} has completed for {name!r} of job {job.undo_of}, but cannot be undone"
    if not flows or child.job.parent_id != job.undo_of:
        raise _gone(what)
    replay = _ToChild.of(flows[0], attempt.definition, services)
    replay.name, replay.child = name, child
    error = await play(replay)
    if replay.undo is None:
        raise _not_given(what, replay, error)
    return replay.undo


# A step


class _Unstored(Step):
    """One try, which goes on whatever the handler does. Its writes through a runtime count."""

    undo: NewJob | None = None
    has_uncommitted_writes = False

    async def try_once(self, name: str) -> None:
        self.name, self._call = name, self._calls.enter(Record(name))
        dry = rolls_back.set(False)
        try:
            await self._try_to_its_end()
        finally:
            rolls_back.reset(dry)

    async def _protected_try(self) -> Exception | None:
        try:
            self.error = await self._try()
        except Exception as error:
            self.error = error
        return self.error

    async def _keep(self, result: Any) -> None:
        self.has_uncommitted_writes = bool(self._watch and await self._watch.written_in())
        if self._policy.undo:
            self.undo = await undo_job(self.attempt, self._policy.undo, result)


class _ToStep(_Recall):
    mark: Record
    tried: _Unstored | None = None

    async def step(self, name: str, function: Function, policy: StepPolicy) -> Any:
        is_wanted = name == self.mark.name and policy.undo is not None
        if policy.tx is not None or not (is_wanted or name == self.mark.inside):
            return await super().step(name, function, policy)
        step = _Unstored(Calls(self._attempt), self._schedule, function, policy)
        if is_wanted:
            self.tried = step
        await step.try_once(name)
        raise self._calls.end(Released())

    async def patched(self, name: str) -> bool:
        """The run that began the step had stored each answer that it was given."""
        await self.load()
        return name in self._journal.records and await super().patched(name)

    def _stop_if_through(self) -> None:
        """The step comes after the last stored call."""


async def _of_step(attempt: Attempt, flows: list[Row], name: str) -> NewJob:
    job, services = attempt.rows[0], attempt.services
    what = f"step {name!r} of job {job.undo_of} was cut short, but cannot be undone"
    mark = (await services.store.read(steps.load(job.undo_of or 0))).get(name)
    if not (flows and mark and mark.undo and mark.undone_by == job.id):
        raise _gone(what)
    if mark.undo != UNKNOWN:  # the application's transaction has committed it since
        return undo.decode(mark.undo)
    replay = _ToStep.of(flows[0], attempt.definition, services)
    replay.mark = mark
    error, step = await play(replay, patience=None), replay.tried
    if step and step.error:
        step.error.add_note(f"{what} unless it returns")
        raise step.error
    if not (step and step.undo):
        raise _not_given(what, replay, error)
    if step.has_uncommitted_writes:
        raise Discard(
            f"{what}: it writes in a transaction, which has been rolled back. Undo by hand any"
            " other effect that it has. If it has none, say so with ctx.using(tx=...)"
        )
    return step.undo
