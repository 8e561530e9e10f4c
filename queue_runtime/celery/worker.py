"""What a Celery application expects of its worker, besides running tasks.

That is the worker's signals, and an answer to each setting that was meant for it.
"""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from celery import Celery, signals
from celery.app.defaults import DEFAULTS
from celery.fixups.django import DjangoFixup, DjangoWorkerFixup
from celery.utils.nodenames import default_nodename
from kombu.common import Broadcast

from queue_runtime import ConfigurationError
from queue_runtime.celery.beat import has_own_scheduler
from queue_runtime.celery.broker import OLD_PROTOCOL
from queue_runtime.celery.results import keeps_its_backend

logger = logging.getLogger("queue_runtime")

_NO_EVENTS = "there are no events; use the dashboard or runtime.events()"
_DEAD_LETTER = "a task that fails is a dead letter"
_INSTEAD = {
    "worker_concurrency": "use --concurrency, and --pool-size for child processes",
    "worker_pool": "tasks run in threads, or in child processes with adopt(process=True)",
    "worker_max_tasks_per_child": "use adopt(process=True) and --pool-max-jobs",
    "worker_max_memory_per_child": "use adopt(process=True) and --pool-max-memory",
    "worker_autoscaler": "use worker.scale()",
    "worker_consumer": "there is no consumer",
    "worker_direct": "give each worker a queue of its own with --queue",
    "worker_prefetch_multiplier": "a worker claims jobs only for its free slots",
    "worker_soft_shutdown_timeout": "use --grace",
    "worker_state_db": "revokes are kept in the database",
    "worker_log_format": "use --log-format, or configure logging in `setup_logging`",
    "worker_task_log_format": "use --log-format, or configure logging in `setup_logging`",
    "worker_send_task_events": _NO_EVENTS,
    "task_send_sent_event": _NO_EVENTS,
    "task_acks_on_failure_or_timeout": _DEAD_LETTER,
    "task_acks_on_failure": _DEAD_LETTER,
    "task_acks_on_timeout": _DEAD_LETTER,
    "broker_transport_options": "there is no broker",
}
_HONOURED = ("worker_disable_rate_limits", "worker_deduplicate_successful_tasks")
_NEVER_SENT = (
    "heartbeat_sent",
    "task_rejected",
    "task_unknown",
    "worker_before_create_process",
    "beat_embedded_init",
    "eventlet_pool_started",
)


class Worker:
    """The sender of the worker's signals."""

    def __init__(self, app: Celery) -> None:
        self.app = app
        self.hostname = default_nodename(None)
        self._is_checked = False
        self.around_task: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext
        for fixup in app._fixups:
            if isinstance(fixup, DjangoFixup):
                fixup.worker_fixup = _DjangoCleanUp(app)
                self.around_task = fixup.worker_fixup.around_task

    @contextlib.contextmanager
    def process(self, *, is_child: bool) -> Iterator[None]:
        """Tasks run in the worker itself and in its children, and a child inherits nothing."""
        app, name = self.app, self.hostname
        if not (is_child or self._is_checked):
            self._check_settings()
        signals.celeryd_init.send(sender=name, instance=self, conf=app.conf, options={})
        signals.worker_init.send(sender=self)
        if not is_child:  # a child's log records go to the worker's handlers
            _announce_logging()
        signals.celeryd_after_setup.send(sender=name, instance=self, conf=app.conf)
        app.loader.init_worker_process()
        signals.worker_process_init.send(sender=name)
        try:
            yield
        finally:
            signals.worker_process_shutdown.send(sender=name, pid=os.getpid(), exitcode=0)
            if not is_child:
                signals.worker_shutdown.send(sender=self)
                app.loader.shutdown_worker()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        signals.worker_ready.send(sender=self)
        try:
            yield
        finally:
            stop = {"sig": "SIGTERM", "how": "Warm", "exitcode": 0}
            signals.worker_shutting_down.send(sender=self.hostname, **stop)

    def _check_settings(self) -> None:
        if self.app.conf.task_protocol != 2:
            raise ConfigurationError(OLD_PROTOCOL)
        for problem in self._not_honoured():
            logger.warning("Celery's %s", problem)
        self._is_checked = True

    def _not_honoured(self) -> Iterator[str]:
        app, conf = self.app, self.app.conf
        others = (name for name in DEFAULTS if name.startswith("worker_") and name not in _HONOURED)
        for name, instead in (
            dict.fromkeys(others, "it is for `celery worker`") | _INSTEAD
        ).items():
            if conf.get(name) not in (None, DEFAULTS.get(name)):
                yield f"setting {name} has no effect: {instead}"
        if conf.result_backend and not keeps_its_backend(app):
            yield "setting result_backend names the broker, so results are in the queue's database"
        for name, queue in app.amqp.queues.aliases.items():
            if isinstance(queue, Broadcast):
                yield f"broadcast queue {name!r} is not served, and sending to it is refused"
        if has_own_scheduler(app):
            yield "beat_schedule is left to its own scheduler, so keep `celery beat` running"
        elif conf.beat_cron_starting_deadline is not None:
            yield "setting beat_cron_starting_deadline has no effect: a missed tick fires once"
        if any(app.steps.values()):
            yield "bootsteps do not run; use the signals worker_ready and worker_shutdown"
        for name in _NEVER_SENT:
            if getattr(signals, name).receivers:
                yield f"signal {name} has a receiver, but is never sent"
        for task in app.tasks.values():
            if task.Strategy != "celery.worker.strategy:default":
                yield f"task {task.name} has a Strategy, which is not used"


def _announce_logging() -> None:
    """The worker has set up logging. The application may replace that, or add to it."""
    root = logging.getLogger()
    given = {"loglevel": root.level, "logfile": None, "format": None, "colorize": False}
    if not signals.setup_logging.send(sender=None, **given):
        if root.level > logging.DEBUG and not logging.getLogger("celery").level:
            # At INFO these show every task's result, which Celery's worker by default does not.
            for each in map(logging.getLogger, ("celery.app.trace", "celery.worker.strategy")):
                each.setLevel(each.level or max(root.level, logging.WARNING))
        signals.after_setup_logger.send(sender=None, logger=root, **given)
        tasks = logging.getLogger("celery.task")
        signals.after_setup_task_logger.send(sender=None, logger=tasks, **given)


class _DjangoCleanUp(DjangoWorkerFixup):
    """Celery's own closes every connection around each task, and the sockets that a fork leaves.

    Nothing forks here, and under a test's harness the connection is the test's own.
    """

    def install(self) -> Any:
        return self

    @contextlib.contextmanager
    def around_task(self) -> Iterator[None]:
        self._close_old_connections()
        try:
            yield
        finally:
            self._close_old_connections()
            self.close_cache()

    def _close_old_connections(self) -> None:
        for connection in self._db.connections.all(initialized_only=True):
            if not connection.in_atomic_block:
                connection.close_if_unusable_or_obsolete()
