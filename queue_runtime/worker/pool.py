"""The worker pool: its start, its loops, and what the application can ask of it."""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial

import anyio
from anyio.abc import TaskGroup

from queue_runtime import values
from queue_runtime.client.events import logger, report_discards
from queue_runtime.client.loops import Listener, Loop
from queue_runtime.client.registry import Registry
from queue_runtime.client.results import Results
from queue_runtime.client.session import Session
from queue_runtime.errors import DatabaseError, InvalidInput
from queue_runtime.event_loop import default_task_factory, start_task
from queue_runtime.model.process_pool import ProcessPool
from queue_runtime.model.row import Row
from queue_runtime.operations.jobs import end_hooks
from queue_runtime.operations.limits import control as limits
from queue_runtime.operations.maintenance import poll
from queue_runtime.operations.schedules import stored as schedules
from queue_runtime.operations.workers import registry as workers
from queue_runtime.storage.effects import SOON, Topic, queue_topic
from queue_runtime.storage.store import Store
from queue_runtime.storage.writer import Writer
from queue_runtime.sync.forms import block, sync_form, to_loop
from queue_runtime.sync.threads import on_event_loop
from queue_runtime.values import SECOND, Duration
from queue_runtime.worker.attempt.attempt import Attempt, Services
from queue_runtime.worker.attempt.executor import ErrorHooks, Executor
from queue_runtime.worker.attempt.log_capture import CAPTURE
from queue_runtime.worker.attempt.logs import JobLogs
from queue_runtime.worker.claimer import Claimer
from queue_runtime.worker.completer import Completer
from queue_runtime.worker.context import Context
from queue_runtime.worker.crash_isolation import CrashIsolation
from queue_runtime.worker.declarations import publish_tasks
from queue_runtime.worker.deploys import RemovedCalls
from queue_runtime.worker.idle_backoff import IdleBackoff
from queue_runtime.worker.leadership import Leadership
from queue_runtime.worker.lease import Lease
from queue_runtime.worker.maintenance import Maintenance
from queue_runtime.worker.notification_duty import NotificationDuty
from queue_runtime.worker.poller import Poller
from queue_runtime.worker.processes.executor import ProcessExecutor
from queue_runtime.worker.processes.pool import Processes
from queue_runtime.worker.reporter import Reporter
from queue_runtime.worker.settings import Settings, check_concurrency
from queue_runtime.worker.shared_resources import SharedResources
from queue_runtime.worker.shutdown import Shutdown
from queue_runtime.worker.slots import Slots
from queue_runtime.worker.stuck import Stuck

THROTTLE_HORIZON = 5 * SECOND
"""`until_idle` waits for throttled jobs that will start within this time."""
_MOST_VAIN_RETRIES = 5
_ANY_TIME = 2**62


@dataclass(frozen=True, slots=True)
class Health:
    """`faults` keep the worker from working now. `warnings` only slow it down."""

    ok: bool
    stopping: bool
    is_leader: bool
    running: dict[str, int]
    faults: list[str]
    warnings: list[str]


class Worker:
    """A live pool, from `async with runtime.worker() as worker`."""

    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        deps: object,
        installation: str,
        listener: Listener,
        results: Results,
        shared: Store,
        own: Store,
        vital: Store,
        processes: Processes,
        resources: SharedResources,
    ) -> None:
        """Handlers use `shared`, the pool's loops `own`, and the lease alone `vital`."""
        self._settings = settings
        self._overrides = registry.overrides
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._store = own
        self._listener = listener
        self._events = events = registry.events
        self._writer = writer = Writer(own, shared)
        self._reads = Writer(shared, shared)
        self._hooks = ErrorHooks(registry.on_error)
        self._logs = None if registry.job_logs is None else JobLogs(registry.job_logs, writer)
        self._stuck: Stuck = Stuck(settings.id, events, lambda: self._lease.loop.wake())
        self._reporter: Reporter = Reporter(settings.id, own, writer, lambda: self._slots.running)
        services = Services(
            registry=registry,
            store=shared,
            writer=writer,
            reads=self._reads,
            deps=deps,
            installation=installation,
            shard=settings.shard,
            make_context=Context,
            notes_changed=self._reporter.loop.wake,
            store_notes=self._reporter.store_notes,
            is_stopping=lambda: self._stopping.is_set(),
            on_stop=self._stuck.told_to_stop,
            on_end=self._attempt_ended,
            keep_log=self._logs.keep if self._logs else None,
        )
        self._removed_calls = RemovedCalls(settings, own, services)
        executor = Executor(self._hooks, ProcessExecutor(processes) if processes.is_used else None)
        self._completer: Completer = Completer(
            settings.id,
            own,
            writer,
            events,
            results,
            self._reporter,
            lambda: self._slots.offer_room(),
        )
        self._slots: Slots = Slots(
            settings, services, processes.idle, executor, self._completer, self._reporter
        )
        own.on_discards = self._discarded
        on_regained = partial(own.notifier.publish, [Topic.ANYTHING])
        self._lease: Lease = Lease(settings, vital, self._slots, self._stuck, on_regained)
        self._leadership = Leadership(settings, own, registry.events)
        self._claimers: dict[str, Claimer] = {}
        self._processes = processes
        self._isolation = CrashIsolation(settings, own, self._slots, self._claimers, resources)
        self._resources = resources
        self._duty = NotificationDuty(settings, own, self._claimers)
        self._poller = Poller(
            settings,
            own,
            self._slots,
            self._leadership,
            registry.events,
            self._isolation.loop.wake,
        )
        self._maintenance = Maintenance(
            settings, own, self._leadership, self._lease, registry.events
        )
        self._loops: list[Loop] = []
        self._subscriptions = ExitStack()
        self._group: TaskGroup | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._shutdown = Shutdown(
            settings, own, self._slots, self._hooks, self._reporter, self._lease, self._leadership
        )
        self._stopping: asyncio.Event = self._shutdown.requested

    @property
    def id(self) -> str:
        """The name of this worker in `attempted_by` and `runtime.workers.list()`."""
        return self._settings.id

    @property
    def is_leader(self) -> bool:
        return self._leadership.is_leader

    def health(self) -> Health:
        """A snapshot, from memory."""
        loops = [*self._loops, *self._processes.loops]
        faults = [f"{loop.name}: {loop.fault}" for loop in loops if loop.fault]
        faults += [f"writing: {w.fault}" for w in (self._writer, self._reads) if w.fault]
        stopping = self._stopping.is_set()
        if not (stopping or self._lease.is_valid):
            faults.append("the lease has lapsed")
        stuck = self._stuck
        faults += stuck.faults(self._settings.queues)
        warnings = [*stuck.warnings, *(self._maintenance.warnings if self.is_leader else ())]
        if fault := self._listener.loop.fault:
            warnings.append(f"{self._listener.loop.name}: {fault}")
        running = self._slots.busy
        stopped = self._supervisor is not None and self._supervisor.done()
        return Health(not (faults or stopped), stopping, self.is_leader, running, faults, warnings)

    def scale(self, queue: str, concurrency: int) -> None:
        """Set a queue's concurrency, add a queue, or drop one with 0. Running jobs go on."""
        if on_event_loop() is not self._loop:
            block(self._scale_from_thread(queue, concurrency))
            return
        queue, concurrency = values.check_queue(queue), check_concurrency(concurrency, 0)
        if self._stopping.is_set():
            raise InvalidInput("this worker is stopping, so it cannot be scaled")
        if concurrency:
            self._settings.queues[queue] = concurrency
            self._open_claimer(queue)
        else:
            self._settings.queues.pop(queue, None)
        self._lease.loop.wake()

    async def _scale_from_thread(self, queue: str, concurrency: int) -> None:
        await to_loop(self._loop)
        self.scale(queue, concurrency)

    async def wait(self, *, until_idle: bool = False) -> None:
        """Return when `stop` is called or, with `until_idle`, when nothing is due or running."""
        await to_loop(self._loop)
        if not until_idle:
            await self._stopping.wait()
            return
        slots, maintenance = self._slots, self._maintenance
        maintenance.work_alone()
        pause, attempts, retries = 0.002, slots.attempts_started, maintenance.retries
        while not self._stopping.is_set():
            await asyncio.sleep(pause)
            claims = slots.claims_started
            if not slots.is_idle or self._removed_calls.is_looking:
                pause = 0.005
                continue
            if attempts != slots.attempts_started:
                attempts, retries = slots.attempts_started, maintenance.retries
            with contextlib.suppress(DatabaseError):
                busy = await self._has_work(maintenance.retries - retries)
                if not busy and slots.is_idle and claims == slots.claims_started:
                    return
            pause = min(2 * pause, 0.1)

    wait_sync = sync_form(wait)

    async def _has_work(self, vain_retries: int) -> bool:
        """Under a set clock nothing is left to chance, so pruning counts as work too.

        A wake-up that is put off again and again waits for a lock that the test itself holds.
        """
        store, served = self._store, self._settings.served
        if not store.bound.clock:
            return await store.read(poll.has_work(served, THROTTLE_HORIZON, SOON))
        while await self._maintenance.prune_some():
            pass
        soon = _ANY_TIME if vain_retries < _MOST_VAIN_RETRIES else 0
        if busy := await store.read(poll.has_work(served, 0, soon)):
            self._maintenance.waking.wake()
        return busy

    async def stop(self, grace: Duration | None = None) -> None:
        """Stop claiming, give running jobs the grace, and release the others.

        A second call can shorten the grace. Cancelling this call ends the grace now.
        """
        await to_loop(self._loop)
        self._shutdown.request(
            self._settings.grace if grace is None else values.seconds(grace, "grace")
        )
        if self._supervisor:
            with anyio.CancelScope(shield=True):
                try:
                    await asyncio.wait([self._supervisor])
                except asyncio.CancelledError:
                    self._shutdown.request(0)
                    await asyncio.wait([self._supervisor])
                    raise

    stop_sync = sync_form(stop)

    async def _start(self, start_processes: Callable[[], Awaitable[None]]) -> None:
        """Whatever fails here reaches the caller. Later failures are retried."""
        settings = self._settings
        if not settings.definitions:
            logger.warning("this worker has no tasks; is the module that defines them imported?")
        for definition in settings.definitions.values():
            definition.signature.check()
            definition.signature.providers.check(self._overrides)
        await start_processes()
        self._listener.start()
        try:
            await self._sign_on()
        except BaseException:
            await self._shutdown.after_failed_start()
            raise
        started = asyncio.Event()
        self._supervisor = start_task(self._supervise(started), name="queue-runtime")
        await started.wait()
        logger.info("worker %s is serving %s", self.id, settings.queues)

    async def _sign_on(self) -> None:
        settings = self._settings
        await self._lease.renew(self._store)  # the lease's own connection gives up sooner
        if allowances := settings.allowances:
            await self._store.write(partial(limits.declare, allowances))
        if hooks := settings.hooks:
            await self._store.write(partial(end_hooks.declare, settings.id, hooks))
        await publish_tasks(self._store, settings.published)
        if settings.plans:
            await self._store.write(partial(schedules.put, settings.plans, declared=True))
        await self._maintenance.declarations.wake_diverged()
        for _ in range(10):  # so that waiting groups compete by priority from the first claim
            if await self._maintenance.wake_jobs() != 0:
                break
        await self._leadership.step()

    async def _supervise(self, started: asyncio.Event) -> None:
        """One task owns the task group, so that it is never open across the caller's code."""
        maintenance, slots, duty = self._maintenance, self._slots, self._duty
        with self._subscriptions, self._resources.joined(slots, self._claimers):
            async with anyio.create_task_group() as self._group:
                wake = maintenance.waking.wake
                self._subscribe(Topic.WAKE_UP, wake, partial(duty.on_duty, wake))
                self._subscribe(Topic.CONTROL, self._poller.loop.wake)
                self._subscribe(Topic.DUE, maintenance.scheduling.wake)
                timed = [self._leadership.loop, self._poller.loop, duty.counting]
                timed += maintenance.loops
                for part in (
                    self._lease,
                    self._isolation,
                    self._removed_calls,
                    self._completer,
                    self._reporter,
                ):
                    self._run(part.loop)
                for loop in (*timed, duty.calling):
                    self._run(loop)
                if self._resources.runtimes > 1:
                    self._back_off_when_idle(timed)
                for queue in self._settings.queues:
                    self._open_claimer(queue)
                started.set()
                await self._stopping.wait()
                await self._shutdown.run(maintenance.loops)
                self._group.cancel_scope.cancel()

    def _back_off_when_idle(self, timed: list[Loop]) -> None:
        backoff = IdleBackoff(
            self._settings,
            self._store,
            self._listener,
            self._slots,
            self._lease,
            timed,
            self._resources.runtimes,
        )
        self._subscribe(Topic.ANYTHING, backoff.notice)
        self._run(backoff.loop)

    def _subscribe(self, topic: str, *callbacks: Callable[[], None]) -> None:
        self._subscriptions.enter_context(self._store.notifier.subscribed(topic, *callbacks))

    def _run(self, loop: Loop) -> None:
        assert self._group
        self._loops.append(loop)
        # Not in the context of whoever called `scale`, which every later job would inherit.
        with default_task_factory():
            self._context.run(partial(self._group.start_soon, loop.run, name=loop.name))

    def _open_claimer(self, queue: str) -> None:
        if not self._settings.definitions:
            return
        if queue not in self._claimers:
            claimer = Claimer(
                queue,
                self._settings,
                self._store,
                self._writer,
                self._slots,
                self._processes.idle,
                self._resources,
                self._may_claim,
            )
            on_duty = partial(self._duty.heard_of_work, queue)
            self._subscribe(queue_topic(queue), claimer.poke, on_duty)
            self._subscribe(workers.peers_topic(queue), claimer.poke)
            self._claimers[queue] = claimer
            self._run(claimer.loop)
        self._claimers[queue].poke()

    def _attempt_ended(self, attempt: Attempt) -> None:
        self._stuck.ended(attempt)
        if self._logs:
            self._logs.ended(attempt)

    async def _discarded(self, jobs: list[Row]) -> None:
        """Those that this worker ran are reported with their outcome, which knows more."""
        own = self._slots.claims
        others = [job for job in jobs if (job.id, job.token) not in own]
        for job in others:
            self._reporter.count_failed(job)
        await report_discards(self._store, self._events, others, self.id)

    def _may_claim(self) -> bool:
        return self._lease.is_valid and not self._stopping.is_set()


@asynccontextmanager
async def running(
    settings: Settings,
    registry: Registry,
    deps: object,
    session: Session,
    resources: SharedResources,
    spec: Callable[[ProcessPool], object],
) -> AsyncIterator[Worker]:
    """`spec` gives what a child process needs to make the runtime."""
    shared = session.store
    async with AsyncExitStack() as stack:
        if registry.job_logs is not None:
            stack.enter_context(CAPTURE.at(registry.job_logs))
        own = await shared.another(size=4, timeout=max(settings.lease / 2, 5))
        stack.push_async_callback(own.aclose)
        vital = await shared.reserved(timeout=max(settings.renew_interval, 1))
        stack.push_async_callback(vital.aclose)
        processes = Processes(settings, shared.bound.clock)
        stack.push_async_callback(processes.aclose)
        name = await own.read(workers.installation()) or await own.write(workers.name_installation)
        worker = Worker(
            settings,
            registry,
            deps,
            name,
            session.listener,
            session.results,
            shared,
            own,
            vital,
            processes,
            resources,
        )
        stack.callback(worker._lease.close)
        stack.push_async_callback(worker._writer.close)
        stack.push_async_callback(worker._reads.close)
        stack.push_async_callback(worker.stop)
        await worker._start(partial(processes.start, spec, deps))
        yield worker
