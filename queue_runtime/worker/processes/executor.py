"""Running an attempt in a child process. Whatever becomes of the child, it gives an ending."""

import asyncio
import contextlib
from functools import partial

from queue_runtime.errors import DatabaseError, ProcessDied, QueueError
from queue_runtime.model.outcomes import Discarded, Failed
from queue_runtime.worker.attempt.attempt import Attempt, Stage, Stop
from queue_runtime.worker.attempt.results import Ending, Fates, Raised, Returned
from queue_runtime.worker.processes import messages
from queue_runtime.worker.processes.messages import Done, Noted, Run, Stored
from queue_runtime.worker.processes.pool import Processes
from queue_runtime.worker.processes.process import ChildProcess


class ProcessExecutor:
    """The child runs the whole attempt, middleware included, and sends back its outcomes."""

    def __init__(self, children: Processes) -> None:
        self.is_used = bool(children.idle.kinds) or children.is_on_demand
        self._children = children
        self._storing: set[asyncio.Task[None]] = set()

    def takes(self, attempt: Attempt) -> bool:
        if needs_process := attempt.definition.needs_process:
            attempt.waits_for_process = bool(needs_process(attempt.jobs[0]))
        return attempt.waits_for_process or attempt.claimed[0].kind in self._children.idle.kinds

    async def run(self, attempt: Attempt) -> Ending | Fates:
        if attempt.waits_for_process:  # its claim has set none aside
            self._children.idle.add(-1)
        try:
            child = await self._child_for(attempt)
        except QueueError as error:
            self._children.idle.add(1)
            return Raised(error)
        if child is None:
            self._children.idle.add(1)
            return Returned()
        if not (attempt.waits_for_process and (timeout := attempt.timeout)):
            return await self._run_in(child, attempt)
        timer = asyncio.get_running_loop().call_later(timeout, attempt.stop, Stop.TIMEOUT)
        try:
            return await self._run_in(child, attempt)
        finally:
            timer.cancel()

    async def _run_in(self, child: ChildProcess, attempt: Attempt) -> Ending | Fates:
        attempt.completed_itself = True  # it may have, by the time that the worker next looks
        run = Run(attempt.claimed, self._children.now())
        try:
            reply = await child.ask(run, partial(self._noted, attempt, child))
        except asyncio.CancelledError:
            # The attempt lasts as long as the child, which may hold its group's turn or a slot.
            child.kill(ask_where=attempt.phase.stopped is Stop.TIMEOUT)
            death = await attempt.side_work.hold(child.ended)
            killed = ProcessDied("the child process was killed")
            killed.__notes__ = getattr(death, "__notes__", [])
            return Raised(killed)
        if isinstance(reply, ProcessDied):
            return Raised(reply)
        self._children.give_back(child, reply.is_bloated)
        return _fates(attempt, reply)

    async def _child_for(self, attempt: Attempt) -> ChildProcess | None:
        if not attempt.phase.stopped:
            attempt.phase.enter(Stage.IN_TASK)
            with contextlib.suppress(asyncio.CancelledError):
                return await self._children.borrow()
        return None

    def _noted(self, attempt: Attempt, child: ChildProcess, noted: Noted) -> None:
        attempt.notes = noted.notes
        if noted.at_once:
            storing = asyncio.create_task(_store_notes(attempt, child))
            self._storing.add(storing)
            storing.add_done_callback(self._storing.discard)
        else:
            attempt.services.notes_changed()


async def _store_notes(attempt: Attempt, child: ChildProcess) -> None:
    try:
        await attempt.services.store_notes(attempt)
    except DatabaseError as error:
        child.tell(Stored(error))
    else:
        child.tell(Stored(None))


def _fates(attempt: Attempt, done: Done) -> Fates:
    errors = [
        (row, messages.unpack_error(done.errors[row.id], outcome.failure))
        for row, outcome in zip(attempt.claimed, done.outcomes, strict=True)
        if row.id in done.errors and isinstance(outcome, Failed | Discarded)
    ]
    return Fates(done.outcomes, errors)
