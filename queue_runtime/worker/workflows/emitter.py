"""`ctx.emit`: numbering what one run of a handler emits, and dropping what it replaces."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from msgspec import Struct

from queue_runtime.arguments import payloads
from queue_runtime.errors import Contended, DatabaseUnavailable, InvalidInput
from queue_runtime.model import streams as rules
from queue_runtime.model.outcomes import Suspended
from queue_runtime.model.stream_parts import (
    Finished,
    Moment,
    Part,
    Past,
    Unfinished,
    digest,
    moment_of,
    outside_label,
    step_label,
)
from queue_runtime.model.streams import Head, Item
from queue_runtime.model.workflows.records import Record
from queue_runtime.operations.workflows import steps, streams
from queue_runtime.operations.workflows.streams import StreamWrite
from queue_runtime.sync.calls import waiting_call
from queue_runtime.values import check_name
from queue_runtime.worker.attempt.attempt import Attempt, StepTry, current_try
from queue_runtime.worker.workflows.code import digest_of
from queue_runtime.worker.workflows.outbox import Outbox
from queue_runtime.worker.workflows.transactions import Watch

MAX_UNSTORED = 200_000
"""With this many bytes of its items still to be stored, a handler waits."""
_YIELD_EVERY = 0.002
"""A handler that awaits nothing else lets the event loop run this often."""


class _Given(Struct, gc=False):
    """The last call that a task was given. The tasks that it starts begin from there."""

    places: object
    name: str
    task_id: int


class _Place(NamedTuple):
    stream: str
    call: str


_given: ContextVar[_Given | None] = ContextVar("queue_runtime_given", default=None)


class Places:
    """How far one run has come, and each of its tasks. It is kept in case the run ever emits."""

    now = Moment()
    """The latest call that the handler has been given."""

    def given(self, record: Record, task: object) -> None:
        """That task has learned how this call ended."""
        if not record.inside:
            if (moment := moment_of(record)) > self.now:
                self.now = moment
            _given.set(_Given(self, record.name, id(task)))

    def of_caller(self, attempt: Attempt) -> tuple[str, bool]:
        """The call that an emit follows, and whether other branches may emit from there too."""
        if waiting_call():  # each call of a thread has a task of its own
            return self.now.name, False
        task, given = asyncio.current_task(), _given.get()
        is_own = task in (attempt.handler_task, attempt.phase.task)
        if given is None or given.places is not self:
            return "", not is_own
        return given.name, not (is_own or given.task_id == id(task))


class Emitter:
    def __init__(self, attempt: Attempt, loop: asyncio.AbstractEventLoop, places: Places) -> None:
        self._attempt = attempt
        self._row = attempt.rows[0]
        self._loop = loop
        self._places = places
        self._heads: dict[str, Head] = {}
        self._has_emitted_to: set[str] = set()
        self._size = 0
        self._yield_at = 0.0
        self.outbox = Outbox(attempt)

        self._of_steps: dict[str, dict[str, Part]] = {}
        """By step and stream."""
        self._nested: dict[str, list[Part]] = {}
        """For each stored step that is inside another, its parts and those of its own steps."""

        self._end = Moment()
        """The last call that earlier runs were given."""
        self._is_other_code = False
        self._outside: dict[tuple[str, str], Part] = {}
        """By stream and label, the parts from outside steps."""
        self._growing: dict[_Place, Part] = {}
        self._finished: dict[_Place, Finished] = {}
        self._unfinished: dict[_Place, Unfinished] = {}

    # What earlier runs have left

    async def start_from(self, heads: Sequence[Head], records: Collection[Record]) -> None:
        """Take up the streams of earlier runs. No item's value is read."""
        past, read = Past(records), self._attempt.services.store.read
        void: list[Part] = []
        finished: dict[_Place, list[Part]] = defaultdict(list)
        unfinished: dict[_Place, list[Part]] = defaultdict(list)
        self._nested = defaultdict(list)
        for part in await read(streams.parts_of(self._row.id)):
            if past.is_void(part):
                void.append(part)
            elif part.latest is None:
                self._of_steps.setdefault(part.place, {})[part.stream] = part
                for name in past.nested_steps(part):
                    self._nested[name].append(part)
            else:
                self._outside[part.stream, part.label] = part
                kind = unfinished if past.is_unfinished(part) else finished
                kind[_Place(part.stream, part.place)].append(part)
        for place, parts in unfinished.items():
            self._unfinished[place] = Unfinished(parts, await read(streams.digests_in(parts)))
        self._finished = {place: Finished(parts) for place, parts in finished.items()}
        code = digest_of(self._attempt.definition)
        self._end, self._is_other_code = (
            past.end,
            any(r.code != code for r in records if r.sequence),
        )
        self._heads = {head.name: head for head in heads}
        self._size = sum(head.size for head in heads)
        for part in void:
            self._drop(part)

    def go_on(self) -> None:
        """This run has got past a failed one, so what it has not repeated of that is void."""
        for place in list(self._unfinished):
            self._finish(place)

    async def keep_in_order(self, inner: str) -> None:
        """A stored step's items move behind what the new try of the step around it has emitted."""
        nested = self._nested.pop(inner, ())
        for stream in sorted({part.stream for part in nested} & self._has_emitted_to):
            parts = {part.label: part for part in nested if part.stream == stream}
            values = await self._attempt.services.store.read(streams.values_in([*parts.values()]))
            for part in parts.values():
                self._drop(part)
            for label, text in values:
                self._emit_in(parts[label].place, self._heads[stream], text)

    async def _is_repeat(self, place: _Place, text: str, *, is_shared: bool) -> bool:
        is_behind = self._places.now < self._end
        if finished := self._finished.get(place):
            is_whole = finished.parts[0].number > self._heads[place.stream].pruned
            latest = None if is_behind else self._places.now.name
            may_be = True
            if is_whole and finished.is_in_doubt(latest, is_shared=is_shared):
                if finished.digests is None:
                    read = self._attempt.services.store.read
                    finished.digests = set(await read(streams.digests_in(finished.parts)))
                may_be = digest(text) in finished.digests
            if may_be and finished.take():
                return True
        if (unfinished := self._unfinished.get(place)) and unfinished.take(text):
            return True
        return is_behind and self._is_other_code  # a deploy may have removed the call before it

    def _finish(self, place: _Place) -> None:
        """Go on from what a failed run emitted here, or else replace it."""
        unfinished = self._unfinished.pop(place)
        if unfinished.is_repeated:
            self._growing[place] = unfinished.parts[-1]
            return
        for part in unfinished.parts:
            self._drop(part)
        for text in unfinished.repeated:
            self._emit_outside_steps(place, text)

    # Emitting

    def drop(self, step: str) -> None:
        """What a step's earlier tries have emitted."""
        for part in self._of_steps.get(step, {}).values():
            self._drop(part)

    async def emit(self, value: object, stream: str) -> None:
        limit, what = self._attempt.services.registry.max_payload, "the emitted value"
        text = payloads.check_size(payloads.encode(value, what), limit, what)
        if not (isinstance(stream, str) and stream in self._heads):
            stream = self._open(stream)
        if self.outbox.is_closed:
            raise steps.lost(self._row.id)
        head, size = self._heads[stream], len(text.encode()) + rules.ROW_BYTES
        this = current_try.get()
        if this is None or this.attempt is not self._attempt:
            this, (call, is_shared) = None, self._places.of_caller(self._attempt)
            place = _Place(stream, call)
            if await self._is_repeat(place, text, is_shared=is_shared):
                return
        if self._size + size > self._attempt.definition.max_stream_bytes:
            await self._check_room(size, this)
        if this is None:
            self._emit_outside_steps(place, text)
        elif not this.is_replaced:  # as it is for a task that an earlier try has left
            self._emit_in(this.step, head, text)
        if self.outbox.size > MAX_UNSTORED:
            await self._wait_for_database(this)
        elif self._loop.time() > self._yield_at:
            self._yield_at = self._loop.time() + _YIELD_EVERY
            await asyncio.sleep(0)

    def _open(self, stream: str) -> str:
        stream = check_name(stream, "a stream's name")
        if len(self._heads) >= rules.MAX_STREAMS:
            raise InvalidInput(
                f"job {self._row.id} has {rules.MAX_STREAMS:,} streams, which is the limit, so it"
                f" cannot begin {stream!r}. Put what tells them apart in the values instead"
            )
        self._heads[stream] = Head(self._row.id, stream)
        return stream

    def _emit_in(self, step: str, head: Head, text: str) -> None:
        parts = self._of_steps.setdefault(step, {})
        if not ((part := parts.get(head.name)) and part.items):
            label = step_label(step, self._row.generation or 0)
            part = Part(head.job_id, head.name, label, step, None, head.last + 1, items=1)
            parts[head.name] = part
            self.outbox.add_part(part)
        self._append(part, text)

    def _emit_outside_steps(self, place: _Place, text: str) -> None:
        if place in self._unfinished:
            self._finish(place)
        latest = max(self._places.now, self._end).name
        if not ((part := self._growing.get(place)) and part.latest == latest):
            number = self._heads[place.stream].last + 1
            first = self._outside.get((place.stream, ""))
            is_first = not (latest or self._row.generation or (first and first.items))
            label = "" if is_first else outside_label(number)
            part = Part(self._row.id, place.stream, label, place.call, latest, number)
            self._growing[place] = self._outside[place.stream, label] = part
        part.items, part.suspended = part.items + 1, 0
        self.outbox.add_part(part)
        self._append(part, text)

    def _drop(self, part: Part) -> None:
        if part.items:
            part.items = 0
            self.outbox.add_part(part)
            self._append(part, None)

    def _append(self, part: Part, text: str | None) -> None:
        """With no text, a reset."""
        head = self._heads[part.stream]
        number, label, size = head.last + 1, part.label or None, rules.ROW_BYTES
        if text is None:
            item = Item(head.job_id, head.name, number, label, None, size, None, part.number)
        else:
            size += len(text.encode())
            mark = None if part.latest is None else digest(text)
            item = Item(head.job_id, head.name, number, label, text, size, mark)
            self._has_emitted_to.add(head.name)
        self.outbox.add(head, item)
        head.last = number
        head.size += size
        self._size += size
        if keep := self._attempt.definition.keep_items:
            head.pruned = max(head.pruned, number - keep)

    # Waiting for the database

    async def _check_room(self, size: int, this: StepTry | None) -> None:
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

    async def _wait_for_database(self, this: StepTry | None) -> None:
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

    async def close(self, *, has_returned: bool) -> None:
        """A job's outcome follows its items, so that a reader who sees it end has them all."""
        suspends = isinstance(self._attempt.decided, Suspended)
        if has_returned or suspends:
            self.go_on()
        for part in self._outside.values() if suspends else ():
            if part.items and not part.suspended:
                part.suspended = 1
                self.outbox.add_part(part)
                self.outbox.add(self._heads[part.stream])
        try:
            await self._flush_patiently()
        except Exception as error:
            self._attempt.decide(error)
        finally:
            self.outbox.is_closed = True
