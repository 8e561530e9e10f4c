"""Steps and gathers: the parts of a handler that are remembered when it is run again."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import cached_property, lru_cache, partial
from typing import Any, Generic

from typing_extensions import TypeVar

from queue_runtime.errors import DatabaseUnavailable, InvalidInput
from queue_runtime.model.call import Call, calls_in
from queue_runtime.model.job import AttemptError, Job, job_of, value_of
from queue_runtime.model.outcomes import Suspended
from queue_runtime.model.payloads import Codec, check_size
from queue_runtime.model.row import Row, State
from queue_runtime.model.signature import annotations_of, is_async
from queue_runtime.model.unique import rule_of
from queue_runtime.model.values import check_name, refuse
from queue_runtime.operations import rows, settle, steps, trees
from queue_runtime.operations.operation import chunks
from queue_runtime.worker.attempt import Attempt

R = TypeVar("R", default=Any, covariant=True)

_in_step: ContextVar[bool] = ContextVar("queue_runtime_in_step", default=False)


class Child(Generic[R]):
    """A child job, as its parent sees it."""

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


class Suspension(BaseException):
    """Unwinds a handler that has gathered children. `except Exception` does not catch it."""


class Replay:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._row = attempt.rows[0]
        self._engine = attempt.surroundings.engine
        self._store = attempt.surroundings.store
        self._names: set[str] = set()
        self._stored: dict[str, str | None] | None = {} if self._row.token == 1 else None
        self._gathering = False

    async def step(
        self, name: str, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any:
        if not callable(fn):
            raise refuse(f"step {name!r}", "given a function and its arguments apart", fn)
        codec = _codec(annotations_of(fn, ["return"]).get("return", Any))
        if (text := (await self._begin(name)).get(name)) is None:
            call = partial(fn, *args, **kwargs)
            inside = _in_step.set(True)
            try:
                result = await (call() if is_async(fn) else self._attempt.in_thread(call))
            finally:
                _in_step.reset(inside)
            text = check_size(codec.encode(result), self._engine.max_payload, codec.what)
            await self._attempt.hold(asyncio.create_task(self._store_step(name, text)))
        return codec.decode(text)  # the same value now as in a replay

    async def _store_step(self, name: str, text: str) -> None:
        """The step's effect has happened, so this outlasts an outage and a cancelled handler."""
        while not self._attempt.abandoned:
            try:
                await self._store.write(partial(settle.store_step, self._row, name, text))
                return
            except DatabaseUnavailable:
                await asyncio.sleep(0.25)

    async def gather(self, name: str, calls: Iterable[Call[Any]]) -> list[Child[Any]]:
        if rule_of(self._row).replace:
            raise InvalidInput("a debounced job cannot gather: a newer call would replace it")
        if _in_step.get():
            raise InvalidInput("ctx.gather cannot be nested in a step, which a replay would skip")
        if self._gathering:
            self._attempt.verdict = InvalidInput(
                "concurrent gathers are not supported; pass all of the calls to one ctx.gather"
            )
            raise self._attempt.verdict
        self._gathering = True
        try:
            if name in await self._begin(name):
                return await self.children(name)
            above = await self._store.read(trees.ancestors(self._row))
            # The job's own key is no obstacle: it was decided before it had children.
            ancestors = (*above, self._row)
            drafts = tuple(self._engine.drafter.draft(call, ancestors) for call in calls_in(calls))
        finally:
            self._gathering = False
        self._attempt.verdict = self._attempt.verdict or Suspended(name, drafts)
        raise Suspension

    async def children(self, round: str | None) -> list[Child[Any]]:
        found: list[Row] = []
        for ids in chunks(await self._store.read(trees.child_ids(self._row.id, round))):
            found += sorted(await self._store.read(rows.fetch(ids)), key=lambda row: row.id)
        return [Child(row, self._engine.result_codec(row.kind)) for row in found]

    async def _begin(self, name: str) -> dict[str, str | None]:
        """Claim the name for this run, and give what earlier runs stored."""
        if self._attempt.verdict:  # the handler caught its suspension
            raise Suspension
        if check_name(name, "a step's name") in self._names:
            raise InvalidInput(
                f"the name {name!r} is repeated in this job; each step and gather needs its own"
            )
        self._names.add(name)
        if self._stored is None:
            self._stored = await self._store.read(steps.results(self._row.id))
        return self._stored


@lru_cache(256)
def _codec(annotation: Any) -> Codec:
    return Codec(annotation, "the result of a step")
