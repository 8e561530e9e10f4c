"""`ctx.emit`: numbering what one run of a handler emits, and storing it behind the handler."""

import asyncio
import contextlib
import copy
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

from queue_runtime.arguments import payloads
from queue_runtime.errors import Contended, DatabaseUnavailable, InvalidInput
from queue_runtime.event_loop import start_task
from queue_runtime.model import streams as rules
from queue_runtime.model.streams import Head, Item, Repeats, StepStart
from queue_runtime.model.workflows.records import Record, StepState
from queue_runtime.operations.workflows import steps, streams
from queue_runtime.operations.workflows.streams import StreamWrite
from queue_runtime.storage.store import rolls_back
from queue_runtime.storage.writer import BatchedOperation
from queue_runtime.values import check_name
from queue_runtime.worker.attempt.attempt import Attempt
from queue_runtime.worker.workflows.transactions import Watch

MAX_UNSTORED = 200_000
"""With this many bytes of its items still to be stored, a handler waits."""
_PAUSE = 0.005
"""Between a job's writes, or as long as the last one took, so that items gather under load."""
_OUTAGE_PAUSE = 0.25
_LONGEST_TURN = 0.002
"""A handler that awaits nothing else lets the event loop run this often."""

_WRITES = BatchedOperation(streams.store)


@dataclass(slots=True, eq=False)
class _Try:
    emitter: "Emitter"
    step: str
    has_transaction: bool


_try: ContextVar[_Try | None] = ContextVar("queue_runtime_try", default=None)


class Emitter:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._row = attempt.rows[0]
        self._loop = asyncio.get_running_loop()
        self._heads: dict[str, Head] = {}
        self._repeats: dict[str, Repeats] = {}
        self._starts: dict[str, dict[str, int]] = {}
        """By step and stream, the number of the first item."""
        self._tries: dict[str, _Try] = {}
        self._turn = 0
        self._size = 0
        self._yield_at = 0.0
        self.outbox = Outbox(attempt)

    async def start_from(self, heads: Sequence[Head], records: Collection[Record]) -> None:
        """Take up the streams of earlier runs. No item's value is read."""
        ends = max((record.turn or 0 for record in records), default=0)
        waits = any(record.state == StepState.WAITING for record in records)
        failed = [head for head in heads if head.turn == ends and head.turn_count and not waits]
        store = self._attempt.services.store
        starts, digests = await store.read(streams.unfinished(self._row.id, failed))
        for start in starts:
            self._starts.setdefault(start.step, {})[start.stream] = start.number
        for head in heads:
            self._heads[head.name] = head
            self._repeats[head.name] = Repeats(head, ends, digests.get(head.name))
            self._size += head.size
            if rules.leave_forgotten_turn(head, ends):
                self.outbox.add(head)

    def given(self, record: Record) -> None:
        """The handler has learned how this call ended."""
        if not record.inside:
            self._turn = max(self._turn, record.turn or 0)

    @contextlib.contextmanager
    def trying(self, step: str, *, has_transaction: bool) -> Iterator[None]:
        """Around one try of a step. What earlier tries emitted is dropped."""
        self.drop(step)
        self._tries[step] = this = _Try(self, step, has_transaction)
        token = _try.set(this)
        try:
            yield
        finally:
            _try.reset(token)

    def drop(self, step: str) -> None:
        for stream, number in self._starts.get(step, {}).items():
            self._append(self._heads[stream], self._label(step), None, drops_from=number)

    async def emit(self, value: object, stream: str) -> None:
        limit, what = self._attempt.services.registry.max_payload, "the emitted value"
        text = payloads.check_size(payloads.encode(value, what), limit, what)
        if not (isinstance(stream, str) and stream in self._heads):
            stream = self._open(stream)
        if self.outbox.is_closed:
            raise steps.lost(self._row.id)
        head, size = self._heads[stream], len(text.encode()) + rules.ROW_BYTES
        this = _try.get()
        if this is None or this.emitter is not self:
            this = None
            if self._repeats[stream].is_repeat(self._turn, text):
                return
        if self._size + size > self._attempt.definition.max_stream_bytes:
            await self._check_room(size, this)
        if this is None:
            self._emit_outside_steps(head, text)
        elif self._tries[this.step] is this:  # and not from a task that an earlier try has left
            self._emit_in(this.step, head, text)
        if self.outbox.size > MAX_UNSTORED:
            await self._wait_for_database(this)
        elif self._loop.time() > self._yield_at:
            self._yield_at = self._loop.time() + _LONGEST_TURN
            await asyncio.sleep(0)

    def _open(self, stream: str) -> str:
        stream = check_name(stream, "a stream's name")
        if len(self._heads) >= rules.MAX_STREAMS:
            raise InvalidInput(
                f"job {self._row.id} has {rules.MAX_STREAMS:,} streams, which is the limit, so it"
                f" cannot begin {stream!r}. Put what tells them apart in the values instead"
            )
        self._heads[stream] = head = Head(self._row.id, stream)
        self._repeats[stream] = Repeats(head, 0, None)
        return stream

    def _emit_in(self, step: str, head: Head, text: str) -> None:
        starts = self._starts.setdefault(step, {})
        if head.name not in starts:
            starts[head.name] = head.last + 1
            self.outbox.add_start(StepStart(head.job_id, head.name, step, head.last + 1))
        self._append(head, self._label(step), text)

    def _emit_outside_steps(self, head: Head, text: str) -> None:
        repeats = self._repeats[head.name]
        if (again := repeats.start_over()) is not None:
            self._append(head, None, None, drops_from=head.turn_from)
            for earlier in again:
                self._append(head, None, earlier)
        repeats.record(head.last + 1)
        self._append(head, None, text)

    def _label(self, step: str) -> str:
        return rules.step_label(step, self._row.generation or 0)

    def _append(
        self, head: Head, step: str | None, text: str | None, drops_from: int | None = None
    ) -> None:
        size = rules.ROW_BYTES + (len(text.encode()) if text else 0)
        digest = rules.digest(text) if text and not step else None
        number = head.last + 1
        item = Item(head.job_id, head.name, number, step, text, size, digest, drops_from)
        self.outbox.add(head, item)
        head.last = number
        head.size += size
        self._size += size
        if keep := self._attempt.definition.keep_items:
            head.pruned = max(head.pruned, number - keep)

    async def _check_room(self, size: int, this: _Try | None) -> None:
        """Sizes only grow as items are emitted, so what is really stored is counted first."""
        await self._wait_for_database(this)
        counted = {name: head.size for name, head in self._heads.items()}
        for item in self.outbox.unstored().items:
            counted[item.stream] -= item.size
        stored = await self._attempt.services.store.read(streams.sizes(self._row.id))
        for name, before in counted.items():
            head = self._heads[name]
            head.size = stored.get(name, 0) + max(head.size - before, 0)
        self._size = sum(head.size for head in self._heads.values())
        if self._size + size > (limit := self._attempt.definition.max_stream_bytes):
            raise InvalidInput(
                f"the streams of job {self._row.id} would pass their limit of {limit:,} bytes. Give"
                " its task keep_items= to keep only the latest, or a higher max_stream_bytes="
            )

    async def _wait_for_database(self, this: _Try | None) -> None:
        """On SQLite the handler may hold the write lock itself, and would then wait for ever."""
        if not self._attempt.services.store.bound.has_one_writer:
            return await self._flush_patiently()
        if self.outbox.error or (this and this.has_transaction):
            return await asyncio.sleep(0)
        if not await Watch.holds_lock(self._attempt):
            with contextlib.suppress(DatabaseUnavailable, Contended):
                await self.outbox.flush()
        return None

    async def before_transaction(self) -> list[StreamWrite]:
        """Gives what the application's transaction must store, since it has SQLite's write lock."""
        if not self._attempt.services.store.bound.has_one_writer:
            await self.outbox.flush()
        return self.unstored()

    def unstored(self) -> list[StreamWrite]:
        return [self.outbox.unstored()] if self.outbox.has_unstored else []

    async def _flush_patiently(self) -> None:
        while self.outbox.has_unstored:
            with contextlib.suppress(DatabaseUnavailable, Contended):
                return await self.outbox.flush()
        return None

    async def close(self) -> None:
        """A job's outcome follows its items, so that a reader who sees it end has them all."""
        try:
            await self._flush_patiently()
        except Exception as error:
            self._attempt.decide(error)
        finally:
            self.outbox.is_closed = True
            self._tries.clear()  # they refer back to this


class Outbox:
    """What has yet to be stored. One write is under way at a time, in the worker's next commit."""

    def __init__(self, attempt: Attempt) -> None:
        self.size = 0
        self.error: Exception | None = None
        """Why the last write failed."""
        self.is_closed = False
        """Whether the run has ended, or has lost its claim."""
        self._attempt = attempt
        self._heads: dict[str, Head] = {}
        self._items: list[Item] = []
        self._starts: list[StepStart] = []
        self._added = self._stored = self._awaited = 0
        self._task: asyncio.Task[None] | None = None
        self._pause: asyncio.Future[None] | None = None
        self._waiters: list[asyncio.Future[None]] = []

    @property
    def has_unstored(self) -> bool:
        return self._stored < self._added and not (self.is_closed or self._attempt.phase.is_over)

    def add(self, head: Head, item: Item | None = None) -> None:
        if rolls_back.get():  # a dry run has no claim to write under
            return
        self._heads[head.name] = head
        if item:
            self._items.append(item)
            self.size += item.size
        self._added += 1
        self._task = self._task or start_task(self._run())

    def add_start(self, start: StepStart) -> None:
        self._starts.append(start)

    def unstored(self) -> StreamWrite:
        """Any thread may ask. Storing it elsewhere as well is harmless."""
        row = self._attempt.rows[0]
        heads = list(map(copy.copy, list(self._heads.values())))
        last = {head.name: head.last for head in heads}
        items = [item for item in self._items[:] if item.number <= last.get(item.stream, 0)]
        return StreamWrite(row.id, row.token, heads, items, self._starts[:])

    async def flush(self) -> None:
        """Wait until all that has been emitted so far is stored. Raises if a write fails."""
        self._awaited = wanted = self._added
        while self._stored < wanted and self._task:
            if not self.error:
                _end(self._pause)
            self._waiters.append(written := asyncio.get_running_loop().create_future())
            await written
            if self.error:
                raise self.error

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            while self.has_unstored:
                started = loop.time()
                await self._write()
                self._tell_waiters()
                if self.error or self._awaited <= self._stored:
                    pause = _OUTAGE_PAUSE if self.error else max(_PAUSE, loop.time() - started)
                    self._pause = loop.create_future()
                    timer = loop.call_later(min(pause, _OUTAGE_PAUSE), _end, self._pause)
                    await self._pause
                    timer.cancel()
        finally:
            self._task = None
            self._tell_waiters()

    async def _write(self) -> None:
        services, write, added = self._attempt.services, self.unstored(), self._added
        try:
            if not await services.writer.submit(_WRITES, write):  # its job may only be locked
                (is_held,) = await services.store.write(partial(streams.store, [write], wait=True))
                self.is_closed |= not is_held
        except Exception as error:
            self.error = error
            return
        self.error, self._stored = None, added
        self.size -= sum(item.size for item in write.items)
        del self._items[: len(write.items)], self._starts[: len(write.starts)]
        for head in write.heads:
            if self._heads[head.name] == head:
                del self._heads[head.name]

    def _tell_waiters(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            _end(waiter)


def _end(future: asyncio.Future[None] | None) -> None:
    if future and not future.done():
        future.set_result(None)
