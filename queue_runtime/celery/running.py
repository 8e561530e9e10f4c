"""Running a job as a Celery task.

Celery's tracer calls the task, stores its result and sends what follows it. This module does the
part of Celery's worker: revokes, expiry, time limits, and what becomes of the message afterwards.
"""

import contextlib
import copy
import logging
import os
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any, NoReturn

import msgspec
from billiard.einfo import ExceptionInfo
from celery import Task, signals, states
from celery.app import trace
from celery.exceptions import Reject, TaskRevokedError, WorkerLostError
from celery.utils.imports import symbol_by_name
from celery.worker.request import Request
from celery.worker.state import task_ready
from kombu.serialization import prepare_accept_content
from kombu.utils import json as kombu_json

import queue_runtime
from queue_runtime import Cancel, Context, Extension, Job, JobNotFound, Snooze, State
from queue_runtime.celery import control
from queue_runtime.celery.broker import (
    Broker,
    TaskRun,
    current_run,
    patiently,
    patiently_awaited,
)
from queue_runtime.celery.interrupts import interruptible
from queue_runtime.celery.messages import Message, was_sent_by_celery
from queue_runtime.celery.results import Results

received_logger = logging.getLogger("celery.worker.strategy")

REQUEUE_DELAY = 1.0
LONGEST_SNOOZE = 30.0
_AWAITED_KEEP = 30 * 86400
_SHOWN_RESULT = 16_000
_noting_success = threading.Lock()  # Celery's cache of successes is made for one thread

# What one run of a job leaves in its metadata for the next.
_HEADERS = "celery_retry_headers"
_REPORTED = "celery_reported"
_REPLACED = "celery_replaced"
_REVIVED = "celery_revived"


class Retry(queue_runtime.Retry):
    """The job's errors then show Celery's reason."""

    reason = ""

    def __str__(self) -> str:
        return self.reason


class _Loader:
    """The tracer calls its loader just before the task, which can then catch its soft limit."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.on_process_cleanup = loader.on_process_cleanup

    def on_task_init(self, task_id: str, task: Task) -> None:
        self._loader.on_task_init(task_id, task)
        if (run := current_run.get()) and run.start_soft_limit:
            run.start_soft_limit()


class TaskRunner:
    """Runs the jobs of one task. `worker` is the sender of the worker's signals."""

    def __init__(self, task: Task, broker: Broker, worker: Any) -> None:
        self._task = task
        self._app = broker.app
        self._broker = broker
        self._runtime = broker.runtime
        self._worker = worker
        self._results = task.backend if isinstance(task.backend, Results) else None
        self._accept = prepare_accept_content(broker.app.conf.accept_content)
        self._request_class = symbol_by_name(task.Request)
        self._stores_first = self._request_class is not Request or any(
            trace.task_has_custom(task, hook) for hook in ("on_success", "after_return")
        )
        # A job that runs again is then skipped for its success, so its result cannot wait.
        self._stores_first |= bool(broker.app.conf.worker_deduplicate_successful_tasks)
        self._tracer: Callable[..., Any] | None = None
        task.on_replace = partial(_replace_later, task.on_replace)

    async def run(
        self,
        ctx: Context[Any],
        args: list[Any] | None = None,
        kwargs: dict[str, Any] | None = None,
        celery: Any = None,
    ) -> Any:
        job = ctx.job
        message = _current(job, {"args": args or [], "kwargs": kwargs or {}, "celery": celery})
        run, keys = TaskRun(message), control.revocation_keys(message)
        is_ignored = message.headers.get("ignore_result") or self._task.ignore_result
        awaited, group = [_awaited_key(message)] if is_ignored else [], message.headers.get("group")
        # Reading the size now spares every part of a chord but the last a read of its own.
        size = [self._results.key_of_size(group)] if group and self._results else []
        found = await patiently_awaited(partial(self._runtime.entries.get, keys + awaited + size))
        run.chord_size = found.pop(size[0], None) if size else None
        if awaited and found.pop(awaited[0], None) is not None:
            message.headers["ignore_result"] = False
        if (revived_at := _revived_at(ctx)) is not None:
            message.headers["expires"] = None
        is_revoked = any(control.applies_to(job, one, revived_at) for one in found.values())
        return await Extension.in_thread(partial(self._run, ctx, run, is_revoked))

    def _run(self, ctx: Context[Any], run: TaskRun, is_revoked: bool) -> Any:
        job, message = ctx.job, run.message
        self._app.set_current()
        if job.metadata.get(_REPLACED) == job.id:
            return self._result_of_replacement(ctx, message)
        # Code that hears of a success may tell someone who then reads the result.
        run.takes_result = not (
            self._stores_first or signals.task_success.receivers or signals.task_postrun.receivers
        )
        current_run.set(run)  # the thread has a context of its own for this call
        with self._worker.around_task():
            request = self._receive(ctx, message, is_revoked)
            request.on_accepted(os.getpid(), time.monotonic())
            soft_limit = message.time_limits[1] or self._task.soft_time_limit
            try:
                with interruptible(ctx, soft_limit) as run.start_soft_limit:
                    traced = self._trace(request)
            except Reject as reject:  # from a hook, such as `on_success`
                request.on_failure(ExceptionInfo(), return_ok=True)
                _end_rejected(ctx, reject)
            except BaseException:
                task_ready(request)
                raise
            _tell_request(request, traced)
            return self._finish(ctx, request, run, traced)

    def _request(self, job: Job, message: Message) -> Request:
        # A retry that is a job of its own starts with retries, but has had no run for them.
        first = Message.of_job(job).headers["retries"] if _HEADERS in job.metadata else None
        retries_here = 0 if first is None else message.headers["retries"] - first
        redelivered = len(job.attempted_by) > 1 + retries_here
        return self._request_class(
            message.for_kombu(self._accept, redelivered=redelivered),
            app=self._app,
            task=self._task,
            hostname=self._worker.hostname,
        )

    def _receive(self, ctx: Context[Any], message: Message, is_revoked: bool) -> Request:
        job = ctx.job
        request = self._request(job, message)
        if received_logger.isEnabledFor(logging.INFO):
            data = {"id": request.id, "name": request.name, "eta": request.eta}
            data |= {"args": request.argsrepr, "kwargs": request.kwargsrepr}
            received_logger.info(trace.LOG_RECEIVED, data, extra={"data": data})

        is_expired = bool(request.expires and request.expires < datetime.now(UTC))
        if is_expired or is_revoked:
            reason = "expired" if is_expired else "revoked"
            _announce_revoked(request, reason)
            ctx.update_metadata({_REPORTED: _run_of(job)})
            raise Cancel(reason)
        signals.task_received.send(sender=self._worker, request=request)
        return request

    def _trace(self, request: Request) -> Any:
        if self._tracer is None:  # as late as this, since monitoring libraries replace it
            task, app, hostname = self._task, self._app, self._worker.hostname
            self._tracer = trace.build_tracer(
                task.name, task, loader=_Loader(app.loader), hostname=hostname, app=app
            )
        _, _, canvas = request.message.payload
        details = {**request.request_dict, "is_eager": False, **(canvas or {})}
        return self._tracer(request.id, request.args, request.kwargs, details)

    def _finish(self, ctx: Context[Any], request: Request, run: TaskRun, traced: Any) -> Any:
        job, message = ctx.job, run.message
        state = traced.info.state if traced.info else states.SUCCESS
        error: Any = traced.info.retval if traced.info else None
        if state == states.RETRY and run.retry and run.retry.repeats(message):
            self._retry(ctx, run.retry, error)

        successors = run.replacement + ([self._broker.sender(run.retry)] if run.retry else [])
        is_native = not (was_sent_by_celery(job) or message.headers.get("celery_beat_task"))
        is_awaited = is_native and state in (states.RETRY, states.IGNORED)
        if successors and is_awaited:
            entries = self._runtime.entries
            patiently(partial(entries.put_sync, _awaited_key(message), "", keep=_AWAITED_KEEP))
        for send in successors:
            patiently(send)
        if successors and is_awaited:
            ctx.update_metadata({_REPLACED: job.id})
            raise Snooze(0)

        if state == states.SUCCESS:
            return traced.retval if is_native else _shown(traced, request)
        if state == states.REJECTED:
            _end_rejected(ctx, error)
        if state == states.FAILURE:
            ctx.update_metadata({_REPORTED: _run_of(job)})
            raise error
        return None

    def _retry(self, ctx: Context[Any], retry: Message, reason: Any) -> NoReturn:
        """The same job runs again. Celery counts its retries, so the job's attempts stay ahead."""
        job = ctx.job
        update = self._runtime.jobs.update_sync
        patiently(partial(update, job.id, max_attempts=job.max_attempts + 1))
        ctx.update_metadata({_HEADERS: [job.id, kombu_json.dumps(retry.headers)]})
        eta = retry.eta(self._app)
        control_flow = Retry(max((eta - datetime.now(UTC)).total_seconds(), 0) if eta else 0)
        control_flow.reason = str(reason)
        raise control_flow from reason.exc

    def _result_of_replacement(self, ctx: Context[Any], message: Message) -> Any:
        """A native job stands for the task's whole life, also when other jobs take its place."""
        job = ctx.job
        result = self._task.AsyncResult(message.id)
        if not result.ready():
            age = ((job.attempted_at or job.created_at) - job.created_at).total_seconds()
            raise Snooze(min(0.1 + age / 10, LONGEST_SNOOZE))
        ctx.update_metadata({_REPLACED: None, _REPORTED: _run_of(job)})
        return result.maybe_throw()

    def report_end(self, job: Job) -> None:
        """Tell Celery of a job that ended without the tracer's knowledge.

        Otherwise its result would be pending for ever, and its chord would never end.
        """
        if job.finalized_at and job.metadata.get(_REPORTED) == _run_of(job):
            return
        with contextlib.suppress(JobNotFound):
            if self._runtime.jobs.get_sync(job.id).finalized_at != job.finalized_at:
                return  # it has been retried since, and that run has the last word
            self._runtime.jobs.update_sync(job.id, metadata={_REPORTED: _run_of(job)})
        self._app.set_current()
        message, cause = _current(job), job.errors[-1].message if job.errors else ""
        if self._runtime.entries.get_sync([_awaited_key(message)]):
            message.headers["ignore_result"] = False
        try:
            request = self._request(job, message)
        except Exception as error:  # such as a body whose type is not accepted
            self._task.backend.mark_as_failure(message.id, error)
            return
        if job.state == State.CANCELLED:
            reason = "expired" if cause.startswith("expired") else "revoked"
            _announce_revoked(request, "terminated" if job.cancel_requested else reason)
        elif job.state != State.DISCARDED:
            _announce_revoked(request, "deleted")
        elif cause.startswith("TimeoutError"):
            request.on_timeout(False, message.time_limits[0] or self._task.time_limit)
        else:
            self._fail(request, WorkerLostError(cause))

    def _fail(self, request: Request, error: Exception) -> None:
        try:
            raise error
        except Exception:
            info = ExceptionInfo()
        self._task.backend.mark_as_failure(
            request.id, error, request=request._context, store_result=request.store_errors
        )
        signals.task_failure.send(
            sender=self._task,
            task_id=request.id,
            exception=error,
            args=request.args,
            kwargs=request.kwargs,
            traceback=info.traceback,
            einfo=info,
        )


def _announce_revoked(request: Request, reason: str) -> None:
    """Celery fails the rest of a failed task's chain, but would leave a revoked one's pending."""
    if request._context.chain:
        chain_alone = copy.copy(request._context)
        chain_alone.chord = None
        request.task.backend.mark_as_failure(
            request.id,
            TaskRevokedError(reason),
            request=chain_alone,
            store_result=request.store_errors,
            call_errbacks=False,
            state=states.REVOKED,
        )
    request._announce_revoked(reason, reason == "terminated", None, reason == "expired")


def _tell_request(request: Request, traced: Any) -> None:
    """Celery's own class only adds a success to a cache, which is not worth queueing for."""
    if traced.info:
        request.on_success((True, traced.retval, traced.runtime))
    elif _noting_success.acquire(blocking=type(request) is not Request):
        try:
            request.on_success((False, traced.retstr, traced.runtime))
        finally:
            _noting_success.release()
    else:
        task_ready(request)


def _end_rejected(ctx: Context[Any], reject: Reject) -> NoReturn:
    if reject.requeue:
        raise Snooze(REQUEUE_DELAY)
    ctx.update_metadata({_REPORTED: _run_of(ctx.job)})
    raise reject


def has_time_limit(job: Job) -> bool:
    """Whether this call has one of its own. It is asked of every job, so it decodes little."""
    envelope = job.args.get("celery")
    if isinstance(envelope, str):
        envelope = kombu_json.loads(envelope)
    return bool(envelope and any(envelope.get("headers", {}).get("timelimit") or ()))


def _current(job: Job, arguments: dict[str, Any] | None = None) -> Message:
    """A clone has its original's metadata, so what is kept there names its job."""
    message = Message.of_job(job, arguments)
    owner, headers = job.metadata.get(_HEADERS, (None, None))
    if owner == job.id:
        message.headers = kombu_json.loads(headers)
    return message


def _revived_at(ctx: Context[Any]) -> datetime | None:
    """When someone last retried the job after it had ended."""
    job = ctx.job
    if job.metadata.get(_REPORTED) == [job.id, job.attempt - 1]:
        ctx.update_metadata({_REPORTED: None, _REVIVED: [job.id, job.run_at.isoformat()]})
        return job.run_at
    owner, at = job.metadata.get(_REVIVED, (None, None))
    return datetime.fromisoformat(at) if owner == job.id else None


def _run_of(job: Job) -> list[int]:
    return [job.id, job.attempt]


def _awaited_key(message: Message) -> str:
    """This entry says that a native job needs these results, even those that would be ignored."""
    return f"celery-awaited-{message.headers.get('root_id') or message.id}"


def _replace_later(on_replace: Callable[[Any], Any], signature: Any) -> Any:
    if (run := current_run.get()) is None:
        return on_replace(signature)
    before, run.is_replacing = run.is_replacing, True
    try:
        return on_replace(signature)
    finally:
        run.is_replacing = before


def _shown(traced: Any, request: Request) -> Any:
    """The job's own result is for people to read, so one that is large or not JSON is described."""
    if traced.retval is None or request.ignore_result:
        return None
    if type(traced.retval) in (bool, int):
        return traced.retval
    try:
        text = kombu_json.dumps(traced.retval)
        if len(text) <= _SHOWN_RESULT and text.count("[") + text.count("{") < 100:
            return msgspec.json.decode(text)
    except (TypeError, ValueError, RecursionError):
        pass
    return str(traced.retstr).encode(errors="backslashreplace").decode()
