"""A job's children as its handler sees them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Generic

from typing_extensions import TypeVar

from queue_runtime.arguments.payloads import Codec
from queue_runtime.model import graphs
from queue_runtime.model.job import AttemptError, Job, job_of, value_of
from queue_runtime.model.row import Row, State
from queue_runtime.operations.workflows import trees
from queue_runtime.operations.workflows.dependencies import jobs_before
from queue_runtime.storage import rows
from queue_runtime.storage.operation import chunks
from queue_runtime.worker.attempt.attempt import Services

R = TypeVar("R", default=Any, covariant=True)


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
    """Those from `with_children`, with a stand-in for each that has been deleted."""
    ids = await services.store.read(trees.given_ids(parent))
    found = {row.id: row for row in await fetch(ids, services)}
    return children_of([found.get(id) or graphs.gone(id) for id in ids], services)


async def dependencies(dependant: int, services: Services) -> list[Child[Any]]:
    return children_of(await services.store.read(jobs_before(dependant)), services)


async def fetch(ids: Sequence[int], services: Services) -> list[Row]:
    found: list[Row] = []
    for some in chunks(ids):
        found += await services.store.read(rows.fetch(some))
    return found
