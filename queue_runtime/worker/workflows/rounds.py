"""`ctx.gather` and `ctx.run`: starting a round of children, and reading it back in each replay."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from queue_runtime.model import graphs
from queue_runtime.model.call import Call, calls_in
from queue_runtime.model.outcomes import NewJob
from queue_runtime.model.row import Row, State
from queue_runtime.model.workflows.records import Record, StepKind
from queue_runtime.operations.workflows import dependencies, trees
from queue_runtime.storage.store import Store
from queue_runtime.sync.forms import call_back
from queue_runtime.worker.attempt.attempt import Services
from queue_runtime.worker.workflows.calls import Calls, OpenCall
from queue_runtime.worker.workflows.children import Child, children_of, fetch
from queue_runtime.worker.workflows.scheduler import Scheduler
from queue_runtime.worker.workflows.waits import Parked

MAX_CACHED_BYTES = 12 * 1024 * 1024
_BYTES_OF_A_ROW = 1000


@dataclass(eq=False, slots=True)
class Round:
    """One call that waits for children."""

    calls: Calls
    rounds: "Rounds"
    wanted: Iterable[Call[Any]]
    scheduler: Callable[[], Scheduler]

    async def wait(self, call: OpenCall) -> None:
        new_jobs = None if call.record.children is not None else await self.build()
        await self.scheduler().park(Parked(call, accept=self._accept, children=new_jobs))

    async def build(self) -> tuple[NewJob, ...]:
        listed = await call_back(lambda: calls_in(self.wanted))  # a query may belong to a thread
        parent, services = self.calls.attempt.rows[0], self.calls.attempt.services
        above = await services.store.read(trees.ancestors(parent)) if parent.parent_id else []
        new_jobs = tuple(services.registry.builder.build_all(listed, (*reversed(above), parent)))
        if named := graphs.existing(new_jobs):
            await services.store.read(dependencies.check_gather(parent.id, named))
        return new_jobs

    async def _accept(self, record: Record) -> Record:
        if record.children:
            await self.rounds.catch_up(record.name, self.calls.attempt.services)
        found = self.rounds[record.name]
        if record.failures is None and all(child.state == State.COMPLETED for child in found):
            return replace(record, failures=0)
        return record

    def children(self, record: Record) -> list[Child[Any]]:
        """Once it is over. Like a step's, a child's failure is final when the handler goes on."""
        found = self.rounds[record.name]
        expected = 1 if record.kind == StepKind.RUN else record.children or 0
        failures = sum(child.state != State.COMPLETED for child in found)
        advice = f"To run them anew, retry this job with from_step={record.name!r}"
        if len(found) < expected:
            raise self.calls.diverge(
                f"{expected - len(found):,} of the {expected:,} children of {record.name!r} have"
                f" been deleted. {advice}"
            )
        if record.failures is None:
            if failures:
                self.calls.journal.tentative[record.name] = replace(record, failures=failures)
        elif record.failures != failures:
            raise self.calls.diverge(
                f"the handler went on from {record.name!r} when {record.failures:,} of its children"
                f" had not completed, and a retry has made that {failures:,}. {advice}"
            )
        return found


class Rounds:
    """The children of all of one job's gathers and runs."""

    def __init__(self, parent: int) -> None:
        self.parent = parent
        self.size = 0
        self.unfinished: set[str] = set()
        self._children: dict[str, list[Child[Any]]] = {}
        self._tally = trees.Tally()
        self.has_caught_up = False
        """If so, the tally no longer describes the children."""

    def __len__(self) -> int:
        return len(self._children)

    def __getitem__(self, round: str) -> list[Child[Any]]:
        return list(self._children.get(round, ()))

    async def refreshed(self, services: Services) -> "Rounds":
        """Only new children are read, unless an operator has retried or deleted an earlier one."""
        is_valid, ids = await services.store.read(trees.gathered_since(self.parent, self._tally))
        if not is_valid:
            return await Rounds(self.parent).refreshed(services)
        found = await fetch(ids, services)
        for row, child in zip(found, children_of(found, services), strict=True):
            self._children.setdefault(row.round or "", []).append(child)
            self.size += _BYTES_OF_A_ROW + sum(map(len, filter(None, _payloads(row))))
            if not row.is_final:
                self.unfinished.add(row.round or "")
        self._tally = self._tally.including(found)
        return self

    async def catch_up(self, round: str, services: Services) -> None:
        """For a round that has finished during this run. Others that have are read with it."""
        if round in self._children and round not in self.unfinished:
            return
        self.has_caught_up = True
        finished = await services.store.read(trees.finished_rounds(self.parent))
        new = {r: ids for r, ids in finished.items() if r in self.unfinished or not self[r]}
        found = await fetch([id for ids in new.values() for id in ids], services)
        self._children |= {name: [] for name in (round, *new)}
        self.unfinished.difference_update((round, *new))
        for row, child in zip(found, children_of(found, services), strict=True):
            self._children[row.round or ""].append(child)


def _payloads(row: Row) -> tuple[str | None, ...]:
    return row.args, row.result, row.errors, row.metadata, row.headers


class RoundCache:
    """Without these, each replay of a job with many rounds would read all of its children again."""

    def __init__(self) -> None:
        self._by_parent: OrderedDict[int, Rounds] = OrderedDict()
        self._size = 0

    def take(self, parent: int) -> Rounds:
        if (rounds := self._by_parent.pop(parent, None)) is None:
            return Rounds(parent)
        self._size -= rounds.size
        return rounds

    def keep(self, rounds: Rounds) -> None:
        is_whole = not (rounds.unfinished or rounds.has_caught_up)
        if len(rounds) > 1 and is_whole and rounds.size <= MAX_CACHED_BYTES:
            self.take(rounds.parent)
            self._by_parent[rounds.parent] = rounds
            self._size += rounds.size
            while self._size > MAX_CACHED_BYTES:
                self.take(next(iter(self._by_parent)))


_caches: WeakKeyDictionary[Store, RoundCache] = WeakKeyDictionary()


def round_cache(store: Store) -> RoundCache:
    return _caches.setdefault(store, RoundCache())
