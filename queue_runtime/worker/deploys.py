"""What a deploy means for the flows in flight: checking them before it, and freeing them after."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass
from functools import partial

from queue_runtime.client.events import logger
from queue_runtime.client.loops import Loop
from queue_runtime.client.registry import Registry
from queue_runtime.model.row import Row, policy_of
from queue_runtime.model.workflows.history import fingerprint
from queue_runtime.operations.workers import declarations
from queue_runtime.operations.workers import registry as workers
from queue_runtime.operations.workflows import divergence, steps
from queue_runtime.storage import rows
from queue_runtime.storage.operation import chunks
from queue_runtime.storage.store import Store
from queue_runtime.storage.writer import Writer
from queue_runtime.worker.attempt.attempt import Services
from queue_runtime.worker.context import Context
from queue_runtime.worker.settings import Settings
from queue_runtime.worker.workflows import dry_run
from queue_runtime.worker.workflows.dry_run import DryRunResult, ReplayProblem

_AT_ONCE = 50
_WAIT_POLLS = 5
_MAX_REMEMBERED = 10_000
_AGENT_STEPS = {fingerprint(name, ()).split()[0] for name in ("_agent_call", "_agent_start")}
"""The functions of the steps that `queue_runtime.pydantic_ai` makes."""


@dataclass(frozen=True, slots=True)
class ReplayReport:
    """How one flow would fare under this code. Flows with the same trouble have one `message`."""

    id: int
    kind: str
    ok: bool
    message: str
    problem: ReplayProblem | None = None


@contextlib.asynccontextmanager
async def without_a_worker(
    registry: Registry, store: Store, deps: object
) -> AsyncIterator[Services]:
    """What dry runs need, in a process that runs no jobs."""
    name = await store.read(workers.installation())
    reads = Writer(store, store)
    try:
        yield Services(
            registry=registry,
            store=store,
            writer=reads,
            reads=reads,
            deps=deps,
            installation=name or "",
            make_context=Context,
            notes_changed=lambda: None,
            store_notes=dry_run.store_nothing,
            is_stopping=lambda: False,
        )
    finally:
        await reads.close()


async def check(ids: Sequence[int], services: Services) -> list[ReplayReport]:
    """A report for each of these jobs that is an unfinished flow."""
    reports: list[ReplayReport] = []
    for some in chunks(ids, _AT_ONCE):
        jobs, begun = await services.store.read(divergence.with_histories(some))
        found = await asyncio.gather(*(_report(job, job.id in begun, services) for job in jobs))
        reports += filter(None, found)
    return reports


async def _report(job: Row, has_begun: bool, services: Services) -> ReplayReport | None:
    if (result := await _dry_run(job, has_begun, services)) is None:
        return None
    if result.problem:  # a worker may have changed the job between the reading of its parts
        jobs, begun = await services.store.read(divergence.with_histories([job.id]))
        if not jobs or _life(jobs[0]) != _life(job):
            return await _report(jobs[0], bool(begun), services) if jobs else None
    return ReplayReport(job.id, job.kind, not result.problem, result.message, result.problem)


def _life(job: Row) -> tuple[object, ...]:
    return job.args, job.generation, job.restarts, job.is_final


async def _dry_run(job: Row, has_begun: bool, services: Services) -> DryRunResult | None:
    """A handler with no stored calls is not run, since all that it did would be new."""
    task = services.registry.definitions.get(job.kind)
    if job.is_final or policy_of(job).recalls:
        return None
    if task is None or task.batch_size or not (task.context or has_begun):
        lack = "has no such task" if task is None else "gives its task no context"
        return (
            DryRunResult(ReplayProblem.FAILS, f"would fail: this code {lack}")
            if has_begun
            else None
        )
    if not (task.context or await _runs_an_agent(job, services)):
        return DryRunResult(ReplayProblem.FAILS, "would fail: this code gives its task no context")
    if has_begun:
        return await dry_run.check(job, task, services)
    try:
        task.signature.call_arguments(job.args)
    except Exception as error:
        return DryRunResult(
            ReplayProblem.FAILS, f"would fail: its arguments do not decode: {error}"
        )
    return DryRunResult(None, "has no stored calls")


async def _runs_an_agent(job: Row, services: Services) -> bool:
    """Any other handler with no context makes no stored calls, so nothing would stop a dry run."""
    records = (await services.store.read(steps.load(job.id))).values()
    return any((record.fingerprint or "").partition(" ")[0] in _AGENT_STEPS for record in records)


class RemovedCalls:
    """Wakes the flows that wait in a call which this worker's code no longer makes.

    It is for the newest worker that has a task, once no live worker has other code for it: a flow
    must not be hurried past a call that only older code lacks. Of the flows that wait in the same
    call, one is given a dry run for all. A task that runs in a child process is woken instead.
    """

    def __init__(self, settings: Settings, store: Store, services: Services) -> None:
        self.loop = Loop("looking for removed calls", self._step)
        self._settings = settings
        self._store = store
        self._services = services
        self._left = settings.codes
        self.is_looking = bool(self._left)

    async def _step(self) -> float | None:
        try:
            return await self._look_where_won() if self._left else None
        finally:
            self.is_looking = False

    async def _look_where_won(self) -> float | None:
        ours, disputed = await self._store.read(
            declarations.flows_won(self._settings.id, self._left)
        )
        if ours:
            self.is_looking = True
            await self._look(ours)
        self._left = {kind: code for kind, code in self._left.items() if kind in disputed}
        return _WAIT_POLLS * self._settings.poll_interval if self._left else None

    async def _look(self, kinds: Collection[str]) -> None:
        codes = {kind: self._left[kind] for kind in kinds}
        are_gone: dict[tuple[str, ...], bool] = {}
        after: int | None = 0
        while after is not None:
            started = time.monotonic()
            found, after = await self._store.read(divergence.waiting_in_other_code(codes, after))
            if len(are_gone) > _MAX_REMEMBERED:
                are_gone.clear()
            for id, call in found:
                if call not in are_gone and (result := await self._misses_its_wait(id)) is not None:
                    are_gone[call] = result
            for ids in chunks(sorted({id for id, call in found if are_gone.get(call)})):
                await self._store.write(partial(divergence.replay_under_new_code, ids))
                logger.info("woke %d flows that wait in a call which may be gone", len(ids))
            if after is not None:
                await asyncio.sleep(min(time.monotonic() - started, 1))

    async def _misses_its_wait(self, id: int) -> bool | None:
        for job in await self._store.read(rows.fetch([id])):
            task = self._settings.definitions[job.kind]
            if task.in_process or task.needs_process:
                return True
            return (await dry_run.check(job, task, self._services)).misses_its_wait
        return None
