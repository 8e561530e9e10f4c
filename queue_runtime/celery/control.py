"""Celery's remote control. Revoking and purging act on the database; the rest is refused."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any, NoReturn

from celery import Celery, states
from celery.app.control import Control
from celery.utils.functional import maybe_list
from celery.worker.state import REVOKE_EXPIRES

from queue_runtime import InvalidInput, Job, Runtime, State
from queue_runtime.celery.messages import Message, tag_of, was_sent_by_celery

REVOCATION_KEEP = timedelta(days=30)
"""A job that is due when it is revoked must start within this long to hear of it."""
_NOT_STARTED = (states.PENDING, states.RECEIVED, states.RETRY)
_DELAYED = [State.SCHEDULED, State.RETRYABLE]
_TAGS_PER_FILTER = 100


def _id_key(task_id: object) -> str:
    return f"celery-revoked-{task_id}"


def _stamp_keys(stamps: Mapping[str, Any]) -> Iterator[str]:
    for header, values in stamps.items():
        for value in maybe_list(values) or ():
            text = json.dumps([header, value], sort_keys=True, default=str)
            yield f"celery-revoked-stamp-{hashlib.sha256(text.encode()).hexdigest()}"


def revocation_keys(message: Message) -> list[str]:
    """The entries that revoke this message, if they exist."""
    return [_id_key(message.id), *_stamp_keys(message.headers.get("stamps") or {})]


def applies_to(job: Job, revocation: str, revived_at: datetime | None) -> bool:
    """As in Celery, a revoke also stops what is sent in the next few hours.

    Whoever retries a job that has ended overrules the revokes until then.
    """
    at = datetime.fromisoformat(revocation)
    is_overruled = revived_at is not None and at <= revived_at
    return not is_overruled and job.created_at < at + timedelta(seconds=REVOKE_EXPIRES)


def is_adopted(app: Celery) -> bool:
    return isinstance(vars(app).get("control"), DatabaseControl)


class DatabaseControl(Control):
    def __init__(self, app: Celery, runtime: Runtime[Any]) -> None:
        self.app = app
        self._runtime = runtime

    def revoke(
        self, task_id: Any, destination: Any = None, terminate: bool = False, **options: Any
    ) -> Any:
        ids = [str(id) for id in maybe_list(task_id) or ()]
        keys = set(map(_id_key, ids))
        running = self._revoke(keys, destination, terminate)
        for start in range(0, len(ids), _TAGS_PER_FILTER):
            tags = map(tag_of, ids[start : start + _TAGS_PER_FILTER])
            self._hurry(self._jobs(states=_DELAYED, tags_any=list(tags)))
        backend = self.app.backend
        for id in ids:
            if id not in running and backend.get_state(id) in _NOT_STARTED:
                backend.mark_as_revoked(id, "revoked")
        return _reply(f"tasks {set(ids)} flagged as revoked", options)

    def revoke_by_stamped_headers(
        self,
        headers: Mapping[str, Any] | list[str],
        destination: Any = None,
        terminate: bool = False,
        **options: Any,
    ) -> Any:
        if isinstance(headers, list):
            headers = dict(header.split("=", 1) for header in headers)
        keys = set(_stamp_keys(headers))
        self._revoke(keys, destination, terminate)
        self._hurry(self._revoked_by(keys, self._jobs(states=_DELAYED, search="stamps")))
        outcome = "revoked" if terminate else "flagged as revoked, but not terminated"
        return _reply(f"headers {headers} {outcome}", options)

    def _revoke(self, keys: set[str], destination: Any, terminate: bool) -> set[str]:
        """Gives the ids of the tasks that go on, because they had already started."""
        if destination:
            raise InvalidInput("a revoke holds for all workers, so leave out `destination`")
        now = self._runtime.database.now_sync().isoformat()
        for key in keys:
            self._runtime.entries.put_sync(key, now, keep=REVOCATION_KEEP)
        running = list(self._revoked_by(keys, self._jobs(states=[State.RUNNING])))
        if not terminate:
            return {Message.of_job(job).id for job in running}
        if running:
            self._runtime.jobs.cancel_many_sync(ids=[job.id for job in running])
        return set()

    def _revoked_by(self, keys: set[str], jobs: Iterable[Job]) -> Iterator[Job]:
        for job in jobs:
            is_celerys = was_sent_by_celery(job) or job.kind in self.app.tasks
            if is_celerys and not keys.isdisjoint(revocation_keys(Message.of_job(job))):
                yield job

    def _hurry(self, delayed: Iterable[Job]) -> None:
        """A worker then tells the task's chord and signals, without waiting for its `eta`."""
        if ids := [job.id for job in delayed]:
            self._runtime.jobs.retry_many_sync(ids=ids, states=_DELAYED)

    def _jobs(self, **filter: Any) -> Iterator[Job]:
        cursor = None
        while True:
            page = self._runtime.jobs.list_sync(after=cursor, limit=1000, **filter)
            yield from page
            if (cursor := page.cursor) is None:
                return

    def purge(self, connection: Any = None, *, queues: list[str] | None = None) -> int:
        """Deletes the application's waiting jobs in these queues, or in `task_queues`."""
        self.app.loader.import_default_modules()
        waiting = [State.AVAILABLE, State.PENDING, *_DELAYED]
        queues = queues or list(self.app.amqp.queues.consume_from)
        kinds = list(self.app.tasks)
        return self._runtime.jobs.delete_many_sync(kinds=kinds, queues=queues, states=waiting)

    discard_all = purge

    def broadcast(self, command: str, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidInput(
            f"Celery's remote control command {command!r} needs a broker; use runtime.workers,"
            " runtime.jobs, runtime.queues or runtime.limits, or the command line"
        )


def _reply(text: str, options: Mapping[str, Any]) -> Any:
    return [{"queue-runtime": {"ok": text}}] if options.get("reply") else None
