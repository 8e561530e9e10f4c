"""A job as Django's tasks framework sees it."""

import re
from dataclasses import replace
from datetime import datetime
from typing import Any

from django.conf import settings
from django.utils import timezone
from django.utils.module_loading import import_string

from queue_runtime.django.tasks_framework import framework
from queue_runtime.model.job import AttemptError, Job
from queue_runtime.model.row import State

base = framework("base")

_STATUSES = {
    State.RUNNING: "RUNNING",
    State.COMPLETED: "SUCCESSFUL",
    State.DISCARDED: "FAILED",
    State.CANCELLED: "FAILED",
}


def task_at(path: str) -> Any:
    """A job's arguments can be edited, so nothing but a task is taken."""
    task = import_string(path)
    if not isinstance(task, base.Task):
        raise ImportError(f"{path} is not a function with Django's @task")
    return task


def stored_in(job: Job) -> dict[str, Any]:
    """What the backend enqueued. For a job of any other task it is empty."""
    stored = job.args.get("django_task")
    return stored if isinstance(stored, dict) else {}


def result_of(job: Job) -> Any:
    stored = stored_in(job)
    run_after = stored.get("run_after")
    task = replace(
        task_at(stored["task"]),
        backend=stored["backend"],
        queue_name=stored["queue_name"],
        priority=max(base.TASK_MIN_PRIORITY, min(-job.priority, base.TASK_MAX_PRIORITY)),
        run_after=_local(run_after and datetime.fromisoformat(run_after)),
    )
    errors = [_error_of(error) for error in job.errors]
    if job.state is State.CANCELLED:
        errors.append(
            base.TaskError(exception_class_path="queue_runtime.JobCancelled", traceback="")
        )
    # Only the latest start is stored. The first attempt had begun by the time that it failed.
    first_start = min([job.attempted_at, *(e.at for e in job.errors)]) if job.attempted_at else None
    result = base.TaskResult(
        task=task,
        id=str(job.id),
        status=base.TaskResultStatus(_STATUSES.get(job.state, "READY")),
        enqueued_at=_local(job.created_at),
        started_at=_local(first_start),
        last_attempted_at=_local(job.attempted_at),
        finished_at=_local(job.finalized_at),
        args=stored["args"],
        kwargs=stored["kwargs"],
        backend=stored["backend"],
        errors=errors,
        worker_ids=[""] * (job.attempt - len(job.attempted_by)) + job.attempted_by,
    )
    return with_value(result, job.result)


def with_value(result: Any, value: Any) -> Any:
    object.__setattr__(result, "_return_value", value)
    return result


def _error_of(error: AttemptError) -> Any:
    """The message starts with the exception's name, and the traceback ends with its module too."""
    name = re.escape(error.message.partition(":")[0])
    path = "queue_runtime.JobFailed"  # nothing was raised, as when the worker died
    if found := re.findall(rf"(?m)^(?:  \| )?([\w.<>]+\.)?({name})(?::|$)", error.traceback or ""):
        path = f"{found[-1][0] or 'builtins.'}{found[-1][1]}"
    return base.TaskError(exception_class_path=path, traceback=error.traceback or error.message)


def _local(moment: datetime | None) -> datetime | None:
    return moment if moment is None or settings.USE_TZ else timezone.make_naive(moment)
