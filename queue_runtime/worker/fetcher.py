"""Claiming from one queue whenever it may have work and there are free slots."""

import time
from collections.abc import Callable, Mapping
from functools import partial

from queue_runtime.client.loops import Loop
from queue_runtime.driver import Access
from queue_runtime.model.definition import Definition
from queue_runtime.operations.lifecycle import claim
from queue_runtime.operations.lifecycle.claim import Bookmark, Claimed, Request
from queue_runtime.operations.waits import waitlists
from queue_runtime.storage.store import Store
from queue_runtime.worker.in_flight import InFlight
from queue_runtime.worker.settings import Settings

MAX_CLAIM = 250
"""More slots than this are filled by several claims, so that the host gets a turn between."""
DEEP_BACKLOG = 2000


class Position:
    """Where to look for the next jobs.

    The index entries of claimed jobs stay at the front of a Postgres queue until a vacuum, which
    an old transaction can put off for ever. So deep in a backlog a claim starts where the last
    one ended, and only about a tenth of the time is spent looking from the front.
    """

    def __init__(self) -> None:
        self._bookmark: Bookmark | None = None
        self._streak = 0
        self._front_due = 0.0

    def after(self) -> Bookmark | None:
        deep = self._streak >= DEEP_BACKLOG and time.monotonic() < self._front_due
        return self._bookmark if deep else None

    def moved(self, request: Request, claimed: Claimed, took: float) -> None:
        self._streak = self._streak + len(claimed.runs) if claimed.more else 0
        self._bookmark = claimed.bookmark
        if request.after is None:
            self._front_due = time.monotonic() + min(10 * took, 1.0)


class Fetcher:
    def __init__(
        self,
        queue: str,
        settings: Settings,
        store: Store,
        in_flight: InFlight,
        may_claim: Callable[[], bool],
    ) -> None:
        self.loop = Loop(f"claiming from queue {queue!r}", self._step)
        self._queue = queue
        self._settings = settings
        self._store = store
        self._in_flight = in_flight
        self._may_claim = may_claim
        self._position = Position()
        self._may_have_work = True
        tasks = settings.definitions.items()
        self._plain = {kind: task for kind, task in tasks if not task.needs_admission}
        self._special = [kind for kind, task in tasks if task.needs_admission]
        self._admitting = not self._plain
        self._limited = [kind for kind, task in tasks if task.limits]
        self._pass_over_due = 0.0
        in_flight.on_room[queue] = self._has_room

    def poke(self) -> None:
        self._may_have_work = True
        self.loop.wake()

    def _has_room(self) -> None:
        if self._may_have_work:
            self.loop.wake()

    async def _step(self) -> None:
        in_flight = self._in_flight
        slots = self._settings.queues.get(self._queue, 0) - in_flight.busy.get(self._queue, 0)
        if slots <= 0 or not self._may_have_work or in_flight.settler.is_behind:
            return
        if not self._may_claim():
            return
        self._may_have_work = False
        in_flight.claims_started = number = in_flight.claims_started + 1
        in_flight.claims_in_flight.add(number)
        try:
            claimed = await self._claim(min(slots, MAX_CLAIM))
        except Exception:
            self._may_have_work = True
            raise
        finally:
            in_flight.claims_in_flight.remove(number)
        if not self._may_claim():
            in_flight.give_back([row for run in claimed.runs for row in run])
        elif claimed.runs:
            in_flight.start(self._queue, claimed.runs)
        if claimed.more and len(claimed.runs) < slots:
            self.loop.wake()
        if self._limited and not claimed.more and self._store.backend.driver.dialect.locks_rows:
            await self._pass_over_locked_jobs()

    async def _pass_over_locked_jobs(self) -> None:
        """Each poll finds such a job available, and so leads here again."""
        if time.monotonic() >= self._pass_over_due:
            self._pass_over_due = time.monotonic() + self._settings.poll_interval / 2
            await self._store.write(partial(waitlists.pass_over, self._queue, self._limited))

    async def _claim(self, slots: int) -> Claimed:
        started = time.monotonic()
        definitions = self._settings.definitions
        request = self._request(self._plain, slots)
        claimed = None
        if not self._admitting:
            work = partial(claim.claim, request, self._special)
            claimed = await self._store.write(work, Access.ONE_WRITE)
        if claimed is None or (self._special and not claimed.runs):
            work = partial(claim.claim_and_admit, request._replace(definitions=definitions))
            claimed = await self._store.write(work)
            special = any(definitions[run[0].kind].needs_admission for run in claimed.runs)
            self._admitting = special or not self._plain
        self._position.moved(request, claimed, time.monotonic() - started)
        if request.after:  # the front of the queue has not been seen
            claimed = claimed._replace(more=True)
        self._may_have_work |= claimed.more
        return claimed

    def _request(self, definitions: Mapping[str, Definition], slots: int) -> Request:
        settings = self._settings
        after = self._position.after()
        return Request(settings.id, settings.lease_micros, self._queue, definitions, slots, after)
