"""Enqueueing Django's tasks, and running them."""

import asyncio
import contextlib
import inspect
import json
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import Context as Variables
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from django.utils import timezone

from queue_runtime.api.task import Task
from queue_runtime.api.tasks import Tasks
from queue_runtime.client.events import Event, EventType, logger
from queue_runtime.django.project import runtime
from queue_runtime.django.tasks_framework import framework
from queue_runtime.django.tasks_framework.results import result_of, stored_in, with_value
from queue_runtime.errors import ConfigurationError, JobNotFound, QueueError
from queue_runtime.model.job import Job
from queue_runtime.model.options import check_known
from queue_runtime.model.row import State
from queue_runtime.sync.threads import on_event_loop, start_thread
from queue_runtime.values import check_queue
from queue_runtime.worker.attempt.attempt import within
from queue_runtime.worker.context import Context

base, signals = framework("base"), framework("signals")
_BaseTaskBackend: Any = framework("backends.base").BaseTaskBackend

_RETRYING = ("max_attempts", "backoff", "retry_on", "discard_on")
_OPTIONS = (*_RETRYING, "timeout", "expires", "keep", "limits")
_ENDINGS = {
    EventType.JOB_CANCELLED,
    EventType.JOB_COMPLETED,
    EventType.JOB_DISCARDED,
    EventType.JOB_FAILED,
    EventType.JOB_RELEASED,
    EventType.JOB_SNOOZED,
}
_RECEIVERS_TIME = 10.0
"""How long a worker that has stopped waits for the receivers of `task_finished`."""

_runs: dict[int, "_Run"] = {}
_last_heard: list[Event] = []
_tasks: dict[str, Task[..., Any]] = {}
"""The runtime's task for each kind. Django makes a backend for each thread, so they are here."""


class TaskBackend(_BaseTaskBackend):
    """`OPTIONS` are task options for all of its tasks. Unless they say so, no error is retried."""

    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        self.mistakes: list[str] = []
        self._options = {name.lower(): value for name, value in self.options.items()}
        try:
            check_known(self._options, _OPTIONS)
            Tasks().task(context=True, **self._options)(_run)
            runtime._more_queues.update(map(check_queue, self.queues))
        except QueueError as error:
            self.mistakes.append(f"TASKS[{alias!r}]: {error}")
            self._options = {}
        if self._options.keys().isdisjoint(_RETRYING):
            # A task that a crash interrupts still runs again.
            self._options["discard_on"] = BaseException
        self._any_task = self._register(f"django.tasks.{alias}", _run)

    def validate_task(self, task: Any) -> None:
        """Every process finds the same tasks as it starts, so those can have kinds of their own.

        A worker may never have imported the others, which it finds by their path.
        """
        super().validate_task(task)
        if not runtime._is_loaded:
            is_async = inspect.iscoroutinefunction(task.func)
            self._register(self._kind_of(task), _run_async if is_async else _run, task.queue_name)

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        if self.mistakes:
            raise ConfigurationError(self.mistakes[0])
        result = base.TaskResult(
            task=task,
            id="",
            status=base.TaskResultStatus.READY,
            enqueued_at=timezone.now(),
            started_at=None,
            last_attempted_at=None,
            finished_at=None,
            args=args,
            kwargs=kwargs,
            backend=self.alias,
            errors=[],
            worker_ids=[],
        )
        run_after = task.run_after
        if run_after and timezone.is_naive(run_after):
            run_after = timezone.make_aware(run_after)
        ours = _tasks.get(self._kind_of(task), self._any_task).using(
            queue=task.queue_name, priority=-int(task.priority), run_at=run_after
        )
        handle = ours.enqueue_sync(
            task=task.module_path,
            args=_as_json(result.args),
            kwargs=_as_json(result.kwargs),
            backend=self.alias,
            queue_name=task.queue_name,
            run_after=run_after and run_after.isoformat(),
        )
        result = replace(result, id=str(handle.id))
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        missing = framework("exceptions").TaskResultDoesNotExist(result_id)
        if not re.fullmatch("[1-9][0-9]{0,17}", str(result_id)):
            raise missing
        try:
            job = runtime.jobs.get_sync(int(result_id))
        except JobNotFound:
            raise missing from None
        if stored_in(job).get("backend") != self.alias:
            raise missing
        return result_of(job)

    def _kind_of(self, task: Any) -> str:
        suffix = "" if self.alias == "default" else f"@{self.alias}"
        return f"{task.module_path}{suffix}"

    def _register(self, kind: str, run: Callable[..., Any], queue: str = "") -> Task[..., Any]:
        if kind not in _tasks:
            queue = queue or min(self.queues, default="default")
            _tasks[kind] = runtime.task(context=True, name=kind, queue=queue, **self._options)(run)
        return _tasks[kind]


def _as_json(value: Any) -> Any:
    """Django promises a task what JSON makes of a value, such as strings for a dict's keys."""
    return json.loads(json.dumps(base.normalize_json(value)))


def _run(ctx: Context[Any], /, **django_task: Any) -> Any:
    run = _Run(ctx.job)
    run.start()
    with run.noting_errors():
        run.value = _as_json(run.task.call(*run.args, **run.result.kwargs))
    return run.value


async def _run_async(ctx: Context[Any], /, **django_task: Any) -> Any:
    run = _Run(ctx.job)
    await sync_to_async(run.start)()
    with run.noting_errors():
        run.value = _as_json(await run.task.acall(*run.args, **run.result.kwargs))
    return run.value


class _Run:
    """One attempt, which is remembered until its outcome is stored."""

    value: Any = None
    error: BaseException | None = None

    def __init__(self, job: Job) -> None:
        self.result = result_of(job)
        self.task = self.result.task
        context = [base.TaskContext(task_result=self.result)] if self.task.takes_context else []
        self.args = [*context, *self.result.args]
        self.variables = copy_context()
        _runs[job.id] = self

    def start(self) -> None:
        _send(signals.task_started, self.result)

    @contextlib.contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self.error = error
            raise


@contextlib.asynccontextmanager
async def _sending_task_finished() -> AsyncIterator[None]:
    """Around a worker: send the signal once a task's final outcome is stored.

    A handler cannot know of a timeout, a cancel or a result that is too large.
    """
    sending: set[asyncio.Future[Any]] = set()
    loop = asyncio.get_running_loop()

    def hear(event: Event) -> None:
        job = event.job
        if event.type not in _ENDINGS or not job or on_event_loop() is not loop:
            return
        # Every worker of the process hears this event, and the first sends the signal.
        if not stored_in(job) or (_last_heard and _last_heard[0] is event):
            return
        _last_heard[:] = [event]
        run = _runs.pop(job.id, None)
        if job.finalized_at:
            send = partial(_finished, job, run)
            variables = run.variables if run else Variables()
            sent = variables.run(start_thread, send, "queue-runtime-signal")
            sending.add(sent)
            sent.add_done_callback(sending.discard)

    runtime._registry.events.listeners.append(hear)
    try:
        yield
    finally:
        runtime._registry.events.listeners.remove(hear)
        if sending:
            await asyncio.wait(sending, timeout=_RECEIVERS_TIME)


def _finished(job: Job, run: _Run | None) -> None:
    """Receivers run as the task did: with its context variables, inside the `in_thread` hooks."""
    _, *hooks = runtime._registry.in_thread  # the first lends the connections of a running job

    def send() -> None:
        result = result_of(job)
        if run and job.state is State.COMPLETED:
            result = with_value(result, run.value)
        if run and run.error:
            try:
                raise run.error
            except (Exception, SystemExit):  # Django's receiver logs the one that is being handled
                _send(signals.task_finished, result)
        else:
            _send(signals.task_finished, result)

    try:
        within([runtime._orm.outside_jobs, *(hooks if run else ())], send)
    except Exception:
        logger.exception("could not send task_finished for job %d", job.id)


def _send(signal: Any, result: Any) -> None:
    """A receiver's error is logged, and never fails the job."""
    signal.send_robust(type(result.task.get_backend()), task_result=result)


runtime._around_workers.append(_sending_task_finished)
