"""A job's children as its handler sees them, and keeping those of earlier rounds at hand."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Generic
from weakref import WeakKeyDictionary

from typing_extensions import TypeVar

from queue_runtime.arguments.payloads import Codec
from queue_runtime.model.job import AttemptError, Job, job_of, value_of
from queue_runtime.model.row import Row, State
from queue_runtime.operations.workflows import trees
from queue_runtime.operations.workflows.dependencies import jobs_before
from queue_runtime.storage import rows
from queue_runtime.storage.operation import chunks
from queue_runtime.storage.store import Store
from queue_runtime.worker.attempt.attempt import Services

R = TypeVar("R", default=Any, covariant=True)

MAX_KEPT_BYTES = 12 * 1024 * 1024
_BYTES_OF_A_ROW = 1000


class Child(Generic[R]):
    """A child as its parent sees it, or a dependency as its dependant does."""

    def __init__(self, row: Row, codec: Codec | None) -> None:
        self._row = row
        self._codec = codec

    @property
    def id(self) -> int:
        return self._row.id

    @property
    def state(self) -> State:
        return State(self._row.state)

    @property
    def value(self) -> R:
        """The typed result. Raises `JobFailed` or `JobCancelled` if the child did not complete."""
        value: R = value_of(self._row, self._codec)
        return value

    @property
    def errors(self) -> list[AttemptError]:
        return self.job.errors

    @cached_property
    def job(self) -> Job:
        return job_of(self._row)

    def __repr__(self) -> str:
        return f"Child(id={self.id}, kind={self._row.kind!r}, state={self._row.state!r})"


def children_of(found: Sequence[Row], services: Services) -> list[Child[Any]]:
    return [Child(row, services.registry.result_codec(row.kind)) for row in found]


async def given(parent: int, services: Services) -> list[Child[Any]]:
    """Those from `with_children`."""
    ids = (await services.store.read(trees.child_ids(parent))).get(None, [])
    return children_of(await fetch(ids, services), services)


async def dependencies(dependant: int, services: Services) -> list[Child[Any]]:
    return children_of(await services.store.read(jobs_before(dependant)), services)


async def fetch(ids: Sequence[int], services: Services) -> list[Row]:
    found: list[Row] = []
    for some in chunks(ids):
        found += await services.store.read(rows.fetch(some))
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


class KeptRounds:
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
        if len(rounds) > 1 and is_whole and rounds.size <= MAX_KEPT_BYTES:
            self.take(rounds.parent)
            self._by_parent[rounds.parent] = rounds
            self._size += rounds.size
            while self._size > MAX_KEPT_BYTES:
                self.take(next(iter(self._by_parent)))


_kept: WeakKeyDictionary[Store, KeptRounds] = WeakKeyDictionary()


def kept_rounds(store: Store) -> KeptRounds:
    return _kept.setdefault(store, KeptRounds())
