"""Enqueueing Django's tasks, and running them."""

import inspect
import json
import re
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from asgiref.sync import sync_to_async
from django.utils import timezone

from queue_runtime.api.task import Task
from queue_runtime.api.tasks import Tasks
from queue_runtime.django.project import runtime
from queue_runtime.django.tasks_framework import framework
from queue_runtime.django.tasks_framework.results import result_of, stored_in, with_value
from queue_runtime.errors import ConfigurationError, JobNotFound, QueueError
from queue_runtime.model.control_flow import Cancel, Discard, Retry, Snooze
from queue_runtime.model.job import Job
from queue_runtime.model.options import check_known
from queue_runtime.values import check_queue
from queue_runtime.worker.context import Context

base, signals = framework("base"), framework("signals")
_BaseTaskBackend: Any = framework("backends.base").BaseTaskBackend

_RETRYING = ("max_attempts", "backoff", "retry_on", "discard_on")
_OPTIONS = (*_RETRYING, "timeout", "expires", "keep", "limits")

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
            self._options["discard_on"] = (
                Exception  # a task that a crash interrupts still runs again
            )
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
    try:
        value = _as_json(run.task.call(*run.args, **run.result.kwargs))
    except Exception as error:
        run.fail(error)
        raise
    return run.succeed(value)


async def _run_async(ctx: Context[Any], /, **django_task: Any) -> Any:
    run = _Run(ctx.job)
    await sync_to_async(run.start)()
    try:
        value = _as_json(await run.task.acall(*run.args, **run.result.kwargs))
    except Exception as error:
        await sync_to_async(run.fail)(error)
        raise
    return await sync_to_async(run.succeed)(value)


class _Run:
    """The signals of one attempt. A receiver's error is logged, and never fails the job."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.result = result_of(job)
        self.task = self.result.task
        context = [base.TaskContext(task_result=self.result)] if self.task.takes_context else []
        self.args = [*context, *self.result.args]

    def start(self) -> None:
        self._send(signals.task_started, self.result)

    def succeed(self, value: Any) -> Any:
        self._send(signals.task_finished, with_value(self._finished("SUCCESSFUL"), value))
        return value

    def fail(self, error: Exception) -> None:
        """Call it inside `except`, where Django's receiver finds the traceback to log."""
        if not self._is_final(error):
            return
        path = f"{type(error).__module__}.{type(error).__qualname__}"
        text = "".join(traceback.format_exception(error))
        self.result.errors.append(base.TaskError(exception_class_path=path, traceback=text))
        self._send(signals.task_finished, self._finished("FAILED"))

    def _is_final(self, error: Exception) -> bool:
        if isinstance(error, Snooze | Discard | Cancel):
            return not isinstance(error, Snooze)
        rule = runtime._definitions[self._job.kind].errors
        may_retry = isinstance(error, Retry) or rule.retries(type(error))
        return not may_retry or self._job.attempt >= self._job.max_attempts

    def _finished(self, status: str) -> Any:
        return replace(
            self.result, status=base.TaskResultStatus(status), finished_at=timezone.now()
        )

    def _send(self, signal: Any, result: Any) -> None:
        signal.send_robust(type(self.task.get_backend()), task_result=result)
