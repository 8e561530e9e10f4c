"""Running an attempt in a child process. Whatever becomes of that, each job gets a result."""

import asyncio
import contextlib
import time
from functools import partial

from queue_runtime.errors import DatabaseError, ProcessDied, QueueError
from queue_runtime.event_loop import start_task
from queue_runtime.model.outcomes import Discarded, Failed
from queue_runtime.worker.attempt.attempt import Attempt, Stage, StepsElsewhere, Stop
from queue_runtime.worker.processes import messages
from queue_runtime.worker.processes.messages import (
    Done,
    News,
    Noted,
    Protected,
    Run,
    Stepping,
    Stored,
)
from queue_runtime.worker.processes.pool import Processes
from queue_runtime.worker.processes.process import ChildProcess


class ProcessExecutor:
    """The process runs the whole attempt, middleware included, and sends back its outcomes."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._storing: set[asyncio.Task[None]] = set()

    def takes(self, attempt: Attempt) -> bool:
        if needs_process := attempt.definition.needs_process:
            attempt.waits_for_process = bool(needs_process(attempt.jobs[0]))
        return attempt.waits_for_process or attempt.claimed[0].kind in self._processes.idle.kinds

    def forgo(self, attempt: Attempt) -> None:
        if attempt.claimed[0].kind in self._processes.idle.kinds:
            self._processes.idle.add(1)

    async def run(self, attempt: Attempt) -> BaseException | None:
        attempt.steps_elsewhere = StepsElsewhere(time.monotonic())
        if attempt.waits_for_process:  # its claim has set none aside
            self._processes.idle.add(-1)
        try:
            process = await self._process_for(attempt)
        except QueueError as error:
            self._processes.idle.add(1)
            return error
        if process is None:
            self._processes.idle.add(1)
            return None
        if attempt.waits_for_process:
            attempt.start_timeout()
        return await self._run_in(process, attempt)

    async def _run_in(self, process: ChildProcess, attempt: Attempt) -> BaseException | None:
        attempt.completed_itself = True  # it may have, by the time that the worker next looks
        run = Run(attempt.claimed, self._processes.now())
        steps: list[asyncio.Future[None]] = []
        try:
            reply = await process.ask(run, partial(self._heard, attempt, process, steps))
        except asyncio.CancelledError:
            while (
                attempt.is_being_cancelled
                and attempt.has_protected_steps
                and not process.ended.done()
            ):
                ends = [*attempt.side_work.protected, process.ended]
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            # The attempt lasts as long as the process, since its group or a limit may rely on that.
            process.kill(ask_where=attempt.phase.stopped is Stop.TIMEOUT)
            death = await attempt.side_work.shield(process.ended)
            killed = ProcessDied("the child process was killed")
            killed.__notes__ = getattr(death, "__notes__", [])
            return killed
        finally:
            for step in steps:
                step.cancel()
        if isinstance(reply, ProcessDied):
            return reply
        self._processes.give_back(process, reply.is_spent)
        _take_results(attempt, reply)
        return None

    async def _process_for(self, attempt: Attempt) -> ChildProcess | None:
        if not attempt.phase.stopped:
            attempt.phase.enter(Stage.IN_TASK)
            with contextlib.suppress(asyncio.CancelledError):
                return await self._processes.borrow()
        return None

    def _heard(
        self,
        attempt: Attempt,
        process: ChildProcess,
        steps: list[asyncio.Future[None]],
        news: News,
    ) -> None:
        """`steps` has a future for each step under way that has an undo."""
        if isinstance(news, Noted):
            self._noted(attempt, process, news)
        elif isinstance(news, Stepping):
            attempt.note_step(news.name, begins=news.begins)
        elif not news.begins:
            steps.pop().cancel()
        elif not attempt.phase.stopped:
            steps.append(asyncio.get_running_loop().create_future())
            attempt.side_work.protect(steps[-1])
            process.tell(Protected())

    def _noted(self, attempt: Attempt, process: ChildProcess, noted: Noted) -> None:
        attempt.notes = noted.notes
        if noted.at_once:
            storing = start_task(_store_notes(attempt, process))
            self._storing.add(storing)
            storing.add_done_callback(self._storing.discard)
        else:
            attempt.services.notes_changed()


async def _store_notes(attempt: Attempt, process: ChildProcess) -> None:
    try:
        await attempt.services.store_notes(attempt)
    except DatabaseError as error:
        process.tell(Stored(error))
    else:
        process.tell(Stored(None))


def _take_results(attempt: Attempt, done: Done) -> None:
    jobs = list(zip(attempt.claimed, done.outcomes, strict=True))
    attempt.leave_out({row.id: outcome for row, outcome in jobs})
    attempt.errors = [
        (row, messages.unpack_error(done.errors[row.id], outcome.failure))
        for row, outcome in jobs
        if row.id in done.errors and isinstance(outcome, Failed | Discarded)
    ]
