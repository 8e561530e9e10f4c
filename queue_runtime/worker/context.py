"""What a handler can ask of the runtime."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Mapping
from datetime import datetime
from functools import cached_property, partial
from typing import Any, Generic, ParamSpec, Unpack, overload

from typing_extensions import TypeVar

from queue_runtime.arguments import payloads
from queue_runtime.driver import Access
from queue_runtime.errors import InvalidInput
from queue_runtime.model import undo
from queue_runtime.model.call import Call
from queue_runtime.model.job import Job
from queue_runtime.model.outcomes import Notes, PendingOutcome
from queue_runtime.model.step_policy import PLAIN, StepOptions, StepPolicy
from queue_runtime.model.streams import DEFAULT_STREAM
from queue_runtime.operations.jobs import complete
from queue_runtime.operations.workflows import steps, streams
from queue_runtime.storage.effects import Topic
from queue_runtime.sync.threads import on_event_loop, run_now
from queue_runtime.values import Duration, check_amount, check_name
from queue_runtime.worker.attempt.attempt import Attempt, Services, current_try
from queue_runtime.worker.workflows import children, recall
from queue_runtime.worker.workflows.blocking import in_attempt, sync_form
from queue_runtime.worker.workflows.children import Child
from queue_runtime.worker.workflows.replay import Replay
from queue_runtime.worker.workflows.step_function import Function

Deps = TypeVar("Deps", default=Any, covariant=True)
P = ParamSpec("P")
T = TypeVar("T")


class _Awaitable:
    """For calls that work whether or not they are awaited."""

    def __init__(self, wait: Callable[[], Awaitable[object]] | None = None) -> None:
        self._wait = wait

    def __await__(self) -> Generator[Any, None, None]:
        if self._wait:
            yield from self._wait().__await__()


class Steps:
    """What `ctx.using` gives: `step` and `run`, with those options."""

    def __init__(self, context: "Steps", policy: StepPolicy) -> None:
        self._attempt: Attempt = context._attempt
        self._context = context
        self._policy = policy

    def _replay_for(self, method: str) -> Replay:
        return self._context._replay_for(method)

    def using(self, **options: Unpack[StepOptions]) -> "Steps":
        """For a step that has an `undo`, commits in `tx`, or has retries of its own."""
        return Steps(self, self._policy.using(options))

    @overload
    def step(
        self, name: str, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def step(
        self, name: str, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, T]: ...
    def step(
        self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Coroutine[Any, Any, Any]:
        """Await `fn` and store its result, which later attempts are given without calling it.

        A step that is interrupted before it is stored runs again. A plain `def` runs in a thread.
        """
        replay = self._replay_for("step")
        return replay.step(name, Function(name, fn, args, kwargs), self._policy)

    @overload
    def step_sync(
        self, name: str, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    def step_sync(
        self, name: str, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    def step_sync(self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`step` for a plain `def` handler. A plain `fn` runs on the handler's own thread."""
        return in_attempt(self._attempt, partial(self.step, name, fn, *args, **kwargs))

    def run(self, name: str, call: Call[T]) -> Coroutine[Any, Any, T]:
        """Run one child and give its value, or raise `JobFailed` or `JobCancelled`."""
        return self._replay_for("run").run(name, call, self._policy)

    run_sync = sync_form(run)


class Context(Steps, Generic[Deps]):
    """The first argument of a task that has `context=True`."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._policy = PLAIN
        self._loop = asyncio.get_running_loop()
        self._started = self._loop.time()
        self._noting = threading.Lock()

    @property
    def job(self) -> Job:
        """The job as it was when this attempt started. In a batch handler, the first one."""
        return self._attempt.jobs[0]

    @property
    def jobs(self) -> list[Job]:
        """In a batch handler, the job of each item."""
        return list(self._attempt.jobs)

    @property
    def deps(self) -> Deps:
        """What was given to `runtime.worker(deps=)`."""
        deps: Deps = self._attempt.services.deps
        return deps

    @property
    def shard(self) -> str | None:
        """The name of this job's runtime, if its worker serves several."""
        return self._attempt.services.shard

    @property
    def cancelled(self) -> bool:
        """Whether the handler should stop. A plain `def` must check this itself."""
        return self._attempt.phase.should_stop()

    @property
    def is_replaying(self) -> bool:
        """Whether stored calls remain to be made. Progress and metadata are not set back."""
        return self._attempt.flow is not None and self._attempt.flow.is_replaying

    def idempotency_key(self, name: str) -> str:
        """A UUID, as text, that is the same for this name in every run of this job.

        It changes with `Continue`, with a restart, and with a retry from a step that was undone.
        """
        self._refuse_batches("idempotency_key")
        installation, name = self._attempt.services.installation, check_name(name, "a key's name")
        return undo.idempotency_key(installation, self._attempt.rows[0], name)

    def patched(self, name: str) -> Coroutine[Any, Any, bool]:
        """True, unless this job passed this point under older code. The answer is stored."""
        return self._replay_for("patched").patched(name)

    patched_sync = sync_form(patched)

    def progress(self, done: float, total: float | None = None) -> Awaitable[None]:
        """Report progress, from a thread too. It is stored soon; await it to store it now."""
        check_amount(done, "done")
        check_amount(0 if total is None else total, "total")
        return self._note(Notes(progress=payloads.encode((done, total), "progress")))

    progress_sync = sync_form(progress, may_stop=False)

    def update_metadata(
        self, changes: Mapping[str, Any] | None = None, /, **more: Any
    ) -> Awaitable[None]:
        """Merge keys into the job's metadata. It is stored like `progress`."""
        text = payloads.encode_metadata({**(changes or {}), **more})
        return self._note(Notes(metadata=text))

    update_metadata_sync = sync_form(update_metadata, may_stop=False)

    def _note(self, new: Notes) -> Awaitable[None]:
        attempt = self._attempt
        if self.is_replaying and (new := new.missing_from(attempt.rows[0])) == Notes():
            return _Awaitable()
        with self._noting:
            old, notes = attempt.notes, (attempt.notes or Notes()).updated(new)
            for row in attempt.rows if new.metadata else ():
                limit = attempt.services.registry.max_payload
                payloads.check_merged_size(row.metadata, notes.metadata, limit)
            attempt.notes = notes
        if old is None or old is attempt.stored_notes:
            if on_event_loop() is self._loop:
                attempt.services.notes_changed()
            else:
                self._loop.call_soon_threadsafe(attempt.services.notes_changed)
        step = current_try.get()
        if step and step.has_transaction and attempt.services.store.bound.has_one_writer:
            return _Awaitable()  # the step may have SQLite's write lock, and would wait for itself
        return _Awaitable(partial(attempt.services.store_notes, attempt))

    def emit(self, value: Any, stream: str = DEFAULT_STREAM) -> Awaitable[None]:
        """Append to one of the job's streams. It waits only if the database has fallen behind.

        A replay emits nothing twice, and a step that runs again replaces what it emitted.
        """
        if on_event_loop():
            return self._replay_for("emit").emit(value, stream)
        self.emit_sync(value, stream)
        return _Awaitable()

    emit_sync = sync_form(emit)

    def complete(self, result: Any = None, *, tx: object) -> Awaitable[None]:
        """Complete the job in the handler's own transaction, so that both commit or neither does.

        Await it; in a plain `def` handler, just call it. It raises `JobCancelled`,
        `JobFailed` or `ClaimLost` if the job may not complete: let that roll the transaction back.
        """
        if on_event_loop():
            self._refuse_batches("complete")
            return self._complete(result, tx, sync=False)
        self.complete_sync(result, tx=tx)
        return _Awaitable()

    def complete_sync(self, result: Any = None, *, tx: object) -> None:
        """`complete` with a sync transaction, which is used on the caller's thread."""
        self._refuse_batches("complete")
        if self._attempt.flow and not on_event_loop():
            in_attempt(self._attempt, self._replay.emitter.before_transaction, may_stop=False)
        run_now(self._complete(result, tx, sync=True))

    async def _complete(self, result: Any, tx: object, sync: bool) -> None:
        attempt = self._attempt
        if isinstance(attempt.flow, Replay) and attempt.flow.has_undo_to_store:
            raise InvalidInput(
                "ctx.complete would lose the undo of a call that the handler has left behind."
                " Return instead, or write in a step with ctx.using(tx=...)"
            )
        bound = attempt.services.store.bound
        outcome = attempt.succeeded(result)
        pending = PendingOutcome(attempt.rows[0], outcome, attempt.definition.keep, attempt.notes)
        adopted = await bound.adopt(tx, sync=sync)
        if adopted.autocommit:
            raise InvalidInput(
                "ctx.complete was given a tx= with no transaction open, so the handler's writes"
                " could not commit with the job's completion; begin one around both"
            )
        if attempt.flow:
            emitter = self._replay.emitter
            if emitted := emitter.unstored() if sync else await emitter.before_transaction():
                await bound.write_in(adopted, streams.store(emitted, wait=True), Access.TRANSACTION)
            if last := self._replay.last_write():
                await bound.write_in(adopted, steps.store([last], wait=True), Access.TRANSACTION)
        attempt.completed_itself = True
        operation = complete.complete_in_handler(pending, [Topic.FINISHED])
        await bound.write_in(adopted, operation, Access.TRANSACTION)

    def sleep(
        self, name: str, duration: Duration | None = None, *, until: datetime | None = None
    ) -> Coroutine[Any, Any, None]:
        """Suspend the job for a time. The deadline is stored, so a replay never restarts it."""
        return self._replay_for("sleep").sleep(name, duration, until)

    sleep_sync = sync_form(sleep)

    @overload
    def wait(
        self,
        name: str,
        type: type[T],
        *,
        signal: str | None = ...,
        timeout: Duration | None = ...,
        until: datetime | None = ...,
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def wait(
        self,
        name: str,
        type: Any = ...,
        *,
        signal: str | None = ...,
        timeout: Duration | None = ...,
        until: datetime | None = ...,
    ) -> Coroutine[Any, Any, Any]: ...
    def wait(
        self,
        name: str,
        type: Any = Any,
        *,
        signal: str | None = None,
        timeout: Duration | None = None,
        until: datetime | None = None,
    ) -> Coroutine[Any, Any, Any]:
        """The value of the next signal called `signal`, or else `name`. The job suspends for it.

        Raises `SignalTimeout`. A value that does not fit `type` is set aside.
        """
        return self._replay_for("wait").wait(name, type, signal, timeout, until)

    @overload
    def wait_sync(
        self,
        name: str,
        type: type[T],
        *,
        signal: str | None = ...,
        timeout: Duration | None = ...,
        until: datetime | None = ...,
    ) -> T: ...
    @overload
    def wait_sync(
        self,
        name: str,
        type: Any = ...,
        *,
        signal: str | None = ...,
        timeout: Duration | None = ...,
        until: datetime | None = ...,
    ) -> Any: ...
    def wait_sync(
        self,
        name: str,
        type: Any = Any,
        *,
        signal: str | None = None,
        timeout: Duration | None = None,
        until: datetime | None = None,
    ) -> Any:
        """`wait` for a plain `def` handler."""
        waiting = partial(self.wait, name, type, signal=signal, timeout=timeout, until=until)
        return in_attempt(self._attempt, waiting)

    def gather(self, name: str, calls: Iterable[Call[T]]) -> Coroutine[Any, Any, list[Child[T]]]:
        """Run the calls as children, and give them back once they are all final.

        Meanwhile the job holds no slot. Its handler is then run again from the top.
        """
        return self._replay_for("gather").gather(name, calls)

    gather_sync = sync_form(gather)

    def children(self) -> Coroutine[Any, Any, list[Child[Any]]]:
        """The children from `with_children`, in the order given."""
        return self._related("children", children.given)

    children_sync = sync_form(children, may_stop=False)

    def dependencies(self) -> Coroutine[Any, Any, list[Child[Any]]]:
        """The jobs from `after`, in the order given."""
        return self._related("dependencies", children.dependencies)

    dependencies_sync = sync_form(dependencies, may_stop=False)

    def _related(
        self, method: str, read: Callable[[int, Services], Coroutine[Any, Any, list[Child[Any]]]]
    ) -> Coroutine[Any, Any, list[Child[Any]]]:
        self._replay_for(method)
        return read(self._attempt.rows[0].id, self._attempt.services)

    @cached_property
    def _replay(self) -> Replay:
        dry = self._attempt.flow
        return dry if isinstance(dry, Replay) else Replay(self._attempt, self._started)

    async def _recall_undo(self) -> None:
        await recall.recall_undo(self._attempt)

    def _replay_for(self, method: str) -> Replay:
        self._refuse_batches(method)
        if on_event_loop() is not self._loop:
            raise InvalidInput(f"ctx.{method} must be awaited; a plain `def` has ctx.{method}_sync")
        return self._replay

    def _refuse_batches(self, method: str) -> None:
        if self._attempt.definition.batch_size:
            raise InvalidInput(f"ctx.{method} is about one job, so a batch handler cannot use it")
