"""Joining a Celery application to a runtime, and making each of its tasks one of the runtime's."""

import sys
import uuid
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, TypedDict, Unpack

from celery import Celery, Task, signals
from celery.app.trace import setup_worker_optimizations
from celery.utils.time import rate
from kombu.common import Broadcast

import queue_runtime
from queue_runtime import (
    ConcurrencyLimit,
    ConfigurationError,
    Extension,
    InvalidInput,
    Job,
    ProcessDied,
    RateLimit,
    Runtime,
)
from queue_runtime.celery import beat, results
from queue_runtime.celery.broker import Broker
from queue_runtime.celery.control import DatabaseControl, is_adopted
from queue_runtime.celery.messages import REPORT_END, queues_of, route_of
from queue_runtime.celery.running import TaskRunner, has_time_limit
from queue_runtime.celery.worker import Worker


class Options(TypedDict, total=False):
    """The task options that Celery's own settings leave open."""

    max_attempts: int
    timeout: float | timedelta | None
    keep: float | timedelta | None
    limits: Iterable[ConcurrencyLimit | RateLimit]
    process: bool


def adopt(app: Celery, runtime: Runtime[Any], **task_options: Unpack[Options]) -> None:
    """Make `runtime` the application's broker, result backend, worker and beat.

    This reads no setting and imports no task, so it can directly follow `Celery(...)`. A task
    overrides the options with its own `queue_runtime={...}`.
    """
    if not isinstance(app, Celery) or not isinstance(runtime, Runtime):
        raise InvalidInput("adopt takes a Celery application, and then a Runtime")
    if is_adopted(app):
        raise ConfigurationError(f"{app!r} has already been adopted")
    options = _checked(task_options, "adopt")
    broker = Broker(app, runtime, {k: v for k, v in options.items() if k == "max_attempts"})
    broker.install()
    results.install(broker)
    app.control = DatabaseControl(app, runtime)
    adoption = _Adoption(broker, options, sys._getframe(1).f_globals["__name__"])
    runtime.extend(adoption)
    own = uuid.uuid4()  # or Celery 5.6 takes every application's receiver for the first one's
    signals.beat_init.connect(adoption.on_beat_init, dispatch_uid=own)
    signals.celeryd_init.connect(adoption.on_celeryd_init, dispatch_uid=own)


def _checked(options: Mapping[str, Any], where: str) -> dict[str, Any]:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise InvalidInput(
            f"{where} does not take {min(unknown)!r}. Celery's own options decide names, queues and"
            f" retries; the others are: {', '.join(Options.__annotations__)}"
        )
    return {name: list(value) if name == "limits" else value for name, value in options.items()}


class _Adoption(Extension):
    def __init__(self, broker: Broker, options: Mapping[str, Any], module: str) -> None:
        self.module = module
        self._app = broker.app
        self._runtime = broker.runtime
        self._broker = broker
        self._options = options
        self._runners: dict[str, TaskRunner] = {}
        self._worker: Worker | None = None
        self._is_declared = False
        self._report: queue_runtime.Task[[Job], Any] | None = None

    def load(self) -> Iterable[str]:
        app = self._app
        self._worker = worker = self._worker or Worker(app)
        app.loader.init_worker()
        setup_worker_optimizations(app, worker.hostname)
        for task in list(app.tasks.values()):
            if task.name not in self._runners:
                self._register(task, TaskRunner(task, self._broker, worker))
        if not self._is_declared:
            beat.declare(app, self._runtime)
            self._is_declared = True
        return [name for name, queue in app.amqp.queues.items() if not isinstance(queue, Broadcast)]

    def _register(self, task: Task, runner: TaskRunner) -> None:
        own = _checked(getattr(task, "queue_runtime", {}), f"task {task.name}")
        options: dict[str, Any] = {"timeout": None, **self._options, **own}
        if task.time_limit:
            options["timeout"] = task.time_limit
        if "process" not in options:  # only a process can be stopped in the middle of any call
            options["process"] = bool(task.time_limit or task.soft_time_limit) or has_time_limit
        if (per_second := rate(task.rate_limit)) and not self._app.conf.worker_disable_rate_limits:
            limit = RateLimit(task.name, rate=1, per=1 / per_second)
            options["limits"] = [*options.get("limits", ()), limit]
        native = self._runtime.task(
            context=True,
            name=task.name,
            queue=self._usual_queue(task),
            retry_on=ProcessDied,
            **options,
        )(runner.run)
        if self._report:
            native.on_discard(self._report)
        else:
            self._report = native.on_discard(name=REPORT_END, keep=0)(self._report_end)
        native.on_cancel(self._report)
        self._runners[task.name] = runner

    def _usual_queue(self, task: Task) -> str:
        """A worker serves it by default. Each message still has a route of its own."""
        options = {k: v for k, v in task._get_exec_options().items() if v is not None}
        try:
            route = self._app.amqp.router.route(options, task.name, task_type=task)
            return queues_of(self._app, *route_of(self._app, route))[0]
        except Exception:  # a router may need the arguments of a call
            return str(self._app.conf.task_default_queue)

    def _report_end(self, job: Job) -> None:
        if (runner := self._runners.get(job.kind)) is None:  # such as a task that was removed
            stand_in = type("Unknown", (self._app.Task,), {"name": job.kind})()
            stand_in.bind(self._app)
            runner = TaskRunner(stand_in, self._broker, self._worker)
        runner.report_end(job)

    def around_process(self, *, is_child: bool) -> AbstractContextManager[object]:
        assert self._worker
        return self._worker.process(is_child=is_child)

    def around_worker(self) -> AbstractContextManager[object]:
        assert self._worker
        return self._worker.serving()

    def on_beat_init(self, sender: Any, **_: Any) -> None:
        if sender.app is self._app:
            beat.refuse_second_beat(self._app)

    def on_celeryd_init(self, instance: Any, **_: Any) -> None:
        if instance.app is self._app and not isinstance(instance, Worker):
            sys.exit(
                "This application has no broker for `celery worker` to read. Run `queue-runtime"
                " worker`, or in Django `manage.py queue worker`."
            )
