"""The runtime as Celery's broker: a kombu transport that stores each message as a job."""

import asyncio
import contextlib
import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import cached_property, partial
from itertools import count, islice
from typing import Any, TypeVar

from amqp.protocol import queue_declare_ok_t
from celery import Celery, signals
from kombu.connection import Connection
from kombu.exceptions import OperationalError
from kombu.transport import virtual

from queue_runtime import (
    Call,
    ConfigurationError,
    DatabaseUnavailable,
    Handle,
    InvalidInput,
    Runtime,
    State,
    Unique,
)
from queue_runtime.celery.messages import Message

T = TypeVar("T")

logger = logging.getLogger("queue_runtime")

OLD_PROTOCOL = "task_protocol = 1 is not supported; remove that setting"
OUTAGE_PATIENCE = 60.0
"""A running task's sends and results wait this long for the database to come back."""
_OUTAGE_POLL = 0.5
_REMEMBERED_SENDS = 100
_ONE_DAY = 86400
_GROUP_COMMIT_INTERVAL = 0.05

given_tx: ContextVar[object] = ContextVar("queue_runtime_celery_tx", default=None)
_keys: ContextVar[Iterator[str] | None] = ContextVar("queue_runtime_celery_keys", default=None)
_Caught = list[tuple[Message, Callable[[Message], None]]]
"""Messages that were not stored, each with the function that would publish it."""
_caught: ContextVar[_Caught | None] = ContextVar("queue_runtime_celery_caught", default=None)


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def transaction(tx: object) -> contextlib.AbstractContextManager[None]:
    """Tasks that are sent in this block commit or vanish with `tx`, a blocking transaction."""
    return setting(given_tx, tx)


def at_most_once(key: str) -> contextlib.AbstractContextManager[None]:
    """If this block is run again with the same key, what it has already sent is not sent twice."""
    return setting(_keys, (f"{key}:{number}" for number in count()))


@contextlib.contextmanager
def catching_sends() -> Iterator[_Caught]:
    caught: _Caught = []
    with setting(_caught, caught):
        yield caught


def has_sending_code(app: Celery, name: str) -> bool:
    """Whether the application has code that runs at each send, such as a lock in a base class."""
    return bool(signals.before_task_publish.receivers) or _has_code_after_send(app, name)


def _has_code_after_send(app: Celery, name: str) -> bool:
    if signals.after_task_publish.receivers or signals.task_sent.receivers:
        return True
    # A subclass overrides these, and a monitoring library wraps them in place.
    task = app.tasks.get(name)
    methods = (app.send_task, task.apply_async) if task else (app.send_task,)
    modules = {getattr(method, "__globals__", {}).get("__name__") for method in methods}
    return not modules <= {"celery.app.base", "celery.app.task"}


class TaskRun:
    """One run of a task, with what it has sent that waits until it has ended.

    Celery sends a task's retry or replacement and then raises, which would roll that back with the
    task's `atomic()`.
    """

    def __init__(self, message: Message) -> None:
        self.message = message
        self.retry: Message | None = None
        self.replacement: list[Callable[[], object]] = []
        self.is_replacing = False
        self.takes_result = False
        """Whether its result can wait for the commit that completes its job."""
        self.chord_size: str | None = None
        """The entry that holds the size of the task's chord, as it was when the task started."""
        self.start_soft_limit: Callable[[], object] | None = None

    def is_retry(self, message: Message) -> bool:
        new, old = message.headers, self.message.headers
        is_same_task = (new["id"], new["task"]) == (old["id"], old["task"])
        return is_same_task and new["retries"] > old.get("retries", 0) and self.retry is None


current_run: ContextVar[TaskRun | None] = ContextVar("queue_runtime_celery_run", default=None)


def write(change: Callable[[], object]) -> None:
    """Now, unless it is part of a task's replacement."""
    if (run := current_run.get()) and run.is_replacing:
        run.replacement.append(change)
    else:
        patiently(change)


def patiently(use: Callable[[], T]) -> T:
    """In a worker, a short outage must not break a chain or lose a result."""
    deadline = time.monotonic() + OUTAGE_PATIENCE
    while True:
        try:
            return use()
        except DatabaseUnavailable:
            if current_run.get() is None or time.monotonic() > deadline:
                raise
            time.sleep(_OUTAGE_POLL)


async def patiently_awaited(use: Callable[[], Awaitable[T]]) -> T:
    deadline = time.monotonic() + OUTAGE_PATIENCE
    while True:
        try:
            return await use()
        except DatabaseUnavailable:
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(_OUTAGE_POLL)


_Sends = list[tuple[str, list[Call[Any]]]]
"""Celery's id for each message, with its calls."""


class _GroupSends:
    """Celery sends a group's tasks one by one, and a commit for each would be most of the cost."""

    def __init__(self, store: Callable[[_Sends], None]) -> None:
        self._depth = self._blocks = 0
        self._store = store
        self._unstored: _Sends = []
        self._stored_at = -math.inf

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        """Only a block that is inside another, and has none inside it, may put off its send."""
        if not self._depth:
            self._stored_at = -math.inf
        self._depth += 1
        number = self._blocks = self._blocks + 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth or self._blocks > number:
                self._flush()

    def add(self, sends: _Sends, *, may_wait: bool) -> None:
        """A group's generator may be slow, and then each task is stored as it comes."""
        self._unstored += sends
        is_due = time.monotonic() - self._stored_at > _GROUP_COMMIT_INTERVAL
        if is_due or not (may_wait and self._depth > 1):
            self._flush()

    def _flush(self) -> None:
        sends, self._unstored = self._unstored, []
        if sends:
            self._store(sends)
            self._stored_at = time.monotonic()


class Broker:
    """`options` are given to every job."""

    def __init__(self, app: Celery, runtime: Runtime[Any], options: Mapping[str, Any]) -> None:
        self.app = app
        self.runtime = runtime
        self._options = options
        self._thread = threading.local()
        self._has_named_events = False
        # kombu pools connections by their transport's class, so each application has its own.
        self._transport = type("Transport", (_Transport,), {"broker": self})

    def install(self) -> None:
        app = self.app
        app.connection_for_read = partial(self._connect, app.connection_for_read)
        app.connection_for_write = partial(self._connect, app.connection_for_write)
        app.producer_or_acquire = app.default_producer = self._producer_or_shared
        app._pool = None
        if "amqp" in vars(app):
            app.amqp._producer_pool = None

    def _connect(
        self, elsewhere: Callable[..., Any], url: str | None = None, **options: Any
    ) -> Any:
        """An application may still talk to some other broker, by its URL."""
        conf = self.app.conf
        if url and url not in (conf.broker_url, conf.broker_read_url, conf.broker_write_url):
            return elsewhere(url, **options)
        return Connection(transport=self._transport)

    @contextlib.contextmanager
    def _producer_or_shared(self, producer: Any = None) -> Iterator[Any]:
        """With Celery's pool of ten, a thread that has SQLite's lock could wait for the others.

        Celery enters this for each send, and around all the sends of a group.
        """
        with self._group_sends.block():
            yield producer or self._producer

    @property
    def _group_sends(self) -> _GroupSends:
        if not hasattr(self._thread, "group_sends"):
            self._thread.group_sends = _GroupSends(self._store)
        sends: _GroupSends = self._thread.group_sends
        return sends

    @cached_property
    def _producer(self) -> Any:
        return self.app.amqp.Producer(self.app.connection_for_write(), auto_declare=False)

    @property
    def recently_sent(self) -> dict[str, Handle[Any]]:
        """By this thread, under Celery's ids."""
        sent: dict[str, Handle[Any]] = vars(self._thread).setdefault("sent", {})
        return sent

    def publish(self, message: Message) -> None:
        if "task" not in message.headers:
            self._refuse(message)
        elif "tx" in message.properties:
            raise InvalidInput("send the task inside `with queue_runtime.celery.transaction(tx):`")
        elif (caught := _caught.get()) is not None:
            caught.append((message, self.publish))
        elif (run := current_run.get()) and run.is_retry(message):
            message.calls(self.app)  # a route that leads nowhere is refused to the sender
            run.retry = message
        else:
            # Code that hears of a send may look for its job, or tell someone who does.
            group, name = message.headers.get("group"), message.headers["task"]
            may_wait = bool(group) and not _has_code_after_send(self.app, name)
            self._group_sends.add(self._sends(message), may_wait=may_wait)

    def sender(self, message: Message) -> Callable[[], None]:
        """Checks the message, and gives a function that enqueues it."""
        return partial(self._enqueue, self._sends(message))

    def _sends(self, message: Message) -> _Sends:
        calls = message.calls(self.app, **self._options)
        if keys := _keys.get():
            once = partial(Unique, period=_ONE_DAY, states=list(State))
            calls = [call.using(unique=once(key=next(keys))) for call in calls]
        return [(message.id, calls)]

    def _store(self, sends: _Sends) -> None:
        try:
            write(partial(self._enqueue, sends))
        except DatabaseUnavailable as error:
            raise OperationalError(str(error)) from error

    def _enqueue(self, sends: _Sends) -> None:
        ids = [id for id, calls in sends for _ in calls]
        calls = [call for _, calls in sends for call in calls]
        sent = self.recently_sent
        sent.update(zip(ids, self.runtime.enqueue_many_sync(calls, given_tx.get()), strict=True))
        for id in list(islice(sent, max(len(sent) - _REMEMBERED_SENDS, 0))):
            del sent[id]

    def _refuse(self, message: Message) -> None:
        conf = self.app.conf
        if message.exchange == conf.event_exchange:
            # Raising would fail a task, or a send that has already been stored.
            if not self._has_named_events:
                self._has_named_events = True
                logger.warning("Celery's events are dropped; use the dashboard or runtime.events()")
        elif conf.task_protocol == 1:
            raise ConfigurationError(OLD_PROTOCOL)
        else:
            raise InvalidInput(
                f"the message for {message.exchange or message.routing_key!r} is not a Celery task,"
                " and there is no broker to carry it"
            )


class _Channel(virtual.Channel):
    """It keeps no state, so all threads share one."""

    def basic_publish(
        self, message: dict[str, Any], exchange: str, routing_key: str, **_: Any
    ) -> None:
        properties = dict(message["properties"])
        properties.pop("delivery_info", None)
        self.connection.broker.publish(
            Message(
                message["body"],
                message["headers"],
                properties,
                message["content-type"],
                message["content-encoding"],
                exchange,
                routing_key,
            )
        )

    def queue_declare(self, queue: Any = None, passive: bool = False, **_: Any) -> Any:
        """A passive declaration is how monitors ask for a queue's length."""
        jobs = self.connection.broker.runtime.jobs
        length = jobs.count_sync(queues=[queue], states=[State.AVAILABLE]) if passive else 0
        return queue_declare_ok_t(queue, length, 0)

    def queue_purge(self, queue: str, **_: Any) -> int:
        return int(self.connection.broker.app.control.purge(queues=[queue]))

    def exchange_declare(self, *args: Any, **kwargs: Any) -> None:
        """Routes are read from the application's settings."""

    queue_bind = exchange_declare

    def basic_consume(self, *args: Any, **kwargs: Any) -> None:
        raise ConfigurationError(
            "this application has no broker to consume from; run `queue-runtime worker`"
        )

    basic_get = queue_delete = basic_consume


class _Transport(virtual.Transport):
    Channel = _Channel
    driver_type = driver_name = "queue-runtime"
    broker: Broker
