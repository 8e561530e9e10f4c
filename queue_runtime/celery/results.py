"""The runtime as Celery's result backend: states, results and groups, in its entries."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from datetime import datetime
from functools import cached_property, partial
from typing import Any
from urllib.parse import urlsplit

from celery import Celery, current_app, states
from celery.exceptions import TimeoutError
from kombu.exceptions import EncodeError

from queue_runtime import Extension, InvalidInput, JobCancelled, JobFailed, JobNotFound, Runtime
from queue_runtime.celery.broker import (
    Broker,
    current_run,
    given_tx,
    patiently,
    setting,
)
from queue_runtime.celery.chords import ChordBackend, payload_of, text_of

FIRST_POLL = 0.005
SLOWEST_POLL = 0.25
LONGEST_REST = 1.0
SLOWEST_LOOK_BEHIND = 3.0
SUSPICIOUS_WAIT = 0.4

_read_ahead: ContextVar[dict[str, str | bytes | None] | None] = ContextVar(
    "queue_runtime_celery_read_ahead", default=None
)


def install(broker: Broker) -> None:
    app, configured = broker.app, broker.app._get_backend

    def choose() -> Any:
        backend = configured() if keeps_its_backend(app) else Results(app, broker.runtime)
        for name in ("wait_for_pending", "iter_native"):
            setattr(backend, name, partial(_guarded_wait, broker, getattr(backend, name)))
        return backend

    app._get_backend = choose
    app._backend_cache = app._local.backend = None


def keeps_its_backend(app: Celery) -> bool:
    """Results that lived in the broker move here with the messages."""
    url = app.backend_cls or app.conf.result_backend
    if not isinstance(url, str):
        return url is not None
    backend, broker = urlsplit(url), urlsplit(str(app.conf.broker_write_url or ""))
    is_the_broker = backend.scheme and backend[:2] == broker[:2]
    return not is_the_broker and (backend.scheme or url) not in ("", "rpc", "disabled")


def _guarded_wait(
    broker: Broker, wait: Callable[..., Any], result: Any, *args: Any, **options: Any
) -> Any:
    """Refuses to wait for a task whose transaction is still open, since no worker can see it."""
    given, check_at = options.get("on_interval"), time.monotonic() + SUSPICIOUS_WAIT

    def on_interval() -> None:
        nonlocal check_at
        if given:
            given()
        if time.monotonic() > check_at:
            check_at = float("inf")
            _check_committed(broker, result)

    return wait(result, *args, **{**options, "on_interval": on_interval})


def _check_committed(broker: Broker, result: Any) -> None:
    sent = broker.recently_sent
    ids = (getattr(one, "id", "") for one in _behind(result))
    if handle := next((sent[id] for id in ids if id in sent), None):
        try:
            with contextlib.suppress(OSError, JobFailed, JobCancelled):
                handle.result_sync(timeout=0)  # which refuses inside Django's `atomic()`
        except JobNotFound:
            if given_tx.get() is not None:
                raise InvalidInput(
                    f"no worker can run job {handle.id} until this transaction ends;"
                    " wait for its result after the commit"
                ) from None


def _behind(result: Any) -> Iterator[Any]:
    """The result, its members and its parents."""
    while result is not None:
        yield result
        for member in getattr(result, "results", ()):
            yield from _behind(member)
        result = getattr(result, "parent", None)


def _backend_of_current_app() -> Any:
    return current_app.backend


class Results(ChordBackend):
    key_t = str
    supports_native_join = supports_autoexpire = supports_result_compression = True

    def __init__(self, app: Celery, runtime: Runtime[Any]) -> None:
        super().__init__(app, runtime)
        self.thread_safe = True
        url = app.backend_cls or app.conf.result_backend
        self._is_asked_for = str(url or "disabled").partition(":")[0] != "disabled"

    def __reduce__(self) -> Any:
        return _backend_of_current_app, ()

    def get(self, key: str) -> str | bytes | None:
        known = _read_ahead.get()
        return known[key] if known and key in known else self.mget([key])[0]

    def mget(self, keys: Sequence[str]) -> list[str | bytes | None]:
        found = patiently(partial(self._entries.get_sync, keys))
        return [payload_of(found[key]) if key in found else None for key in keys]

    def set(self, key: str, value: str | bytes, *, final: bool = False) -> None:
        put = partial(self._entries.put_sync, key, text_of(value), keep=self.expires or None)
        patiently(partial(put, final=final, tx=given_tx.get()))

    def delete(self, key: str) -> None:
        patiently(partial(self._entries.delete_sync, [key], tx=given_tx.get()))

    def mark_as_done(
        self, task_id: str, result: Any, request: Any = None, store_result: bool = True, **more: Any
    ) -> None:
        is_last_word = request and not (request.chord or request.is_eager or request.ignore_result)
        if is_last_word and store_result and not more:
            self.store_result(task_id, result, states.SUCCESS, request=request, is_returned=True)
        else:
            super().mark_as_done(task_id, result, request, store_result, **more)

    def _store_result(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: str | None = None,
        request: Any = None,
        **options: Any,
    ) -> Any:
        """With no result backend Celery stores nothing, so there a task may return anything."""
        try:
            self._put_result(task_id, result, state, traceback, request, **options)
        except (EncodeError, InvalidInput) as error:
            if self._is_asked_for:
                raise
            if state in states.READY_STATES:  # whoever does ask for it is told why there is none
                self._put_result(task_id, self.prepare_exception(error), states.FAILURE)
        return result

    def _put_result(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: str | None = None,
        request: Any = None,
        is_returned: bool = False,
        **_: Any,
    ) -> None:
        """As in Celery's own stores a success is never overwritten, but here that needs no read."""
        if is_returned and not self._is_extended:
            meta = self._meta_of_success(result, request)
        else:
            meta = self._get_result_meta(result, state, traceback, request)
        meta["task_id"] = str(task_id)
        key, payload, run = self.get_key_for_task(task_id), self.encode(meta), current_run.get()
        if run and run.takes_result and is_returned:
            Extension.put_with_success(key, text_of(payload), keep=self.expires or None)
        else:
            self.set(key, payload, final=state == states.SUCCESS)

    @cached_property
    def _is_extended(self) -> bool:
        return bool(self.app.conf.result_extended)

    def _meta_of_success(self, result: Any, request: Any) -> dict[str, Any]:
        """Celery's general form searches its settings each time, which costs more than storing."""
        meta = {
            "status": states.SUCCESS,
            "result": result,
            "traceback": None,
            "children": self.current_task_children(request),
            "date_done": datetime.now(self.app.timezone).isoformat(),
        }
        if request.group:
            meta["group_id"] = request.group
        if request.parent_id:
            meta["parent_id"] = request.parent_id
        return meta

    def wait_for_pending(
        self, result: Any, callback: Any = None, propagate: bool = True, **options: Any
    ) -> Any:
        if (check := options.get("on_interval")) and result.parent:
            options["on_interval"] = partial(self._reading_ahead, result.parent, check)
        for _, meta in self.get_many([result.id], **options):
            result._maybe_set_cache(meta)
            if meta["status"] in states.PROPAGATE_STATES and options.get("on_interval"):
                options["on_interval"]()  # it raises the error of the task that failed first
        return result.maybe_throw(propagate=propagate, callback=callback)

    def _reading_ahead(self, parent: Any, check: Callable[[], object]) -> None:
        """Celery looks for a failure before the awaited task, with a read for each part."""
        unready = {one.id for one in _behind(parent) if getattr(one, "_cache", ()) is None}
        keys = list(map(self.get_key_for_task, unready))
        with setting(_read_ahead, dict(zip(keys, self.mget(keys), strict=True))):
            check()

    def get_many(
        self,
        task_ids: Iterable[str],
        timeout: float | None = None,
        interval: float | None = None,
        on_message: Callable[[Any], object] | None = None,
        on_interval: Callable[[], object] | None = None,
        max_iterations: int | None = None,
        **_: Any,
    ) -> Iterator[tuple[str, Any]]:
        """Gives each task as it becomes ready. `on_message` also hears of the states before."""
        self._ensure_not_eager()
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        last_seen: dict[str, object] = dict.fromkeys(task_ids)
        pause, polls, look_behind_at = FIRST_POLL, 0, 0.0
        while True:
            ids, started = list(last_seen), time.monotonic()
            payloads = self.mget([self.get_key_for_task(id) for id in ids])
            took = time.monotonic() - started
            for id, payload in zip(ids, payloads, strict=True):
                if payload != last_seen[id]:
                    last_seen[id] = payload
                    if payload is None:
                        continue
                    meta = self.decode_result(payload)
                    if on_message:
                        on_message(meta)
                    if meta["status"] in states.READY_STATES:
                        del last_seen[id]
                        yield id, meta
            polls += 1
            if not last_seen or polls == max_iterations:
                return
            # This looks for a failure in each task before these, of which a chord has many.
            if on_interval and (started := time.monotonic()) >= min(look_behind_at, deadline):
                on_interval()
                now = time.monotonic()
                look_behind_at = now + min(20 * (now - started), SLOWEST_LOOK_BEHIND)
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("The operation timed out.")
            # For a large group, asking must not take most of the time.
            time.sleep(min(max(pause, min(4 * took, LONGEST_REST)), left))
            pause = min(pause * 1.5, interval or SLOWEST_POLL, SLOWEST_POLL)
