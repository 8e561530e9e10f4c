"""Steps and gathers: the parts of a handler that are remembered when it is run again."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from functools import cached_property, partial
from typing import Any, Generic

from typing_extensions import TypeVar

from queue_runtime.client.threads import ThreadResult
from queue_runtime.errors import ClaimLost, DatabaseUnavailable, InvalidInput
from queue_runtime.model import graphs
from queue_runtime.model.call import Call, calls_in
from queue_runtime.model.job import AttemptError, Job, job_of, value_of
from queue_runtime.model.outcomes import Suspended
from queue_runtime.model.payloads import Codec, check_size
from queue_runtime.model.row import Row, State
from queue_runtime.model.signature import is_async, step_codec
from queue_runtime.model.unique import rule_of
from queue_runtime.model.values import check_name, refuse
from queue_runtime.model.verdicts import Discard
from queue_runtime.operations.lifecycle import settle, steps
from queue_runtime.operations.waits import edges, trees
from queue_runtime.storage import rows
from queue_runtime.storage.operation import chunks
from queue_runtime.worker.execution.attempt import Attempt
from queue_runtime.worker.execution.endings import Suspension, contained

R = TypeVar("R", default=Any, covariant=True)
T = TypeVar("T")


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


class Replay:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._row = attempt.rows[0]
        self._engine = attempt.services.engine
        self._store = attempt.services.store
        self._names: set[str] = set()
        self._stored: dict[str, str | None] | None = {} if self._row.token == 1 else None
        self._child_ids: dict[str | None, list[int]] | None = None
        self._steps_under_way = 0
        self._gathering = False

    async def step(
        self, name: str, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any:
        if not callable(fn):
            raise refuse(f"step {name!r}", "given a function and its arguments apart", fn)
        codec = step_codec(fn)
        self._steps_under_way += 1
        try:
            with self._attempt.stepping():
                stored = await self._begin(name, is_gather=False)
                call = partial(fn, *args, **kwargs)
                text = stored.get(name) or await self._run(name, fn, call, codec)
        except SystemExit as error:  # a step may be a task of its own
            raise contained(error) from error
        finally:
            self._steps_under_way -= 1
        return codec.decode(text)  # the same value now as in a replay

    async def _run(self, name: str, fn: object, call: Callable[[], Any], codec: Codec) -> str:
        if is_async(fn):
            awaitable = call()
        else:
            result, error = await self._held(self._run_in_thread(name, call, codec))
            if error is not None:
                raise contained(error)
            if isinstance(result, str):
                return result
            awaitable = result
        return await self._held(self._keep(name, await awaitable, codec))

    def _held(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        return self._attempt.side_work.hold(asyncio.create_task(work))

    async def _run_in_thread(
        self, name: str, call: Callable[[], Any], codec: Codec
    ) -> ThreadResult:
        """Gives the stored text, or the awaitable that the function returned.

        A thread goes on when its handler is cancelled, so its result is stored even then.
        """
        result, error = await asyncio.shield(self._attempt.start_thread(call))
        if error is not None or inspect.isawaitable(result):
            return result, error
        return await self._keep(name, result, codec), None

    async def _keep(self, name: str, result: Any, codec: Codec) -> str:
        """The step's effect has happened, so this outlasts an outage and a cancelled handler."""
        try:
            text = check_size(codec.encode(result), self._engine.max_payload, codec.what)
        except Exception as error:  # each retry would repeat the effect, and fail in the same way
            discard = Discard(f"step {name!r} returned, but its result is unusable: {error}")
            self._attempt.decide(discard)
            raise discard from error
        while not self._attempt.phase.is_over:
            try:
                await self._store.write(partial(settle.store_step, self._row, name, text))
                break
            except DatabaseUnavailable:
                await asyncio.sleep(0.25)
            except ClaimLost as error:
                self._attempt.decide(error)
                raise
        return text

    async def gather(self, name: str, calls: Iterable[Call[Any]]) -> list[Child[Any]]:
        if rule_of(self._row).replace:
            raise InvalidInput("a debounced job cannot gather: a newer call would replace it")
        self._refuse_during_steps()
        if self._gathering:
            refusal = InvalidInput(
                "concurrent gathers are not supported; pass all of the calls to one ctx.gather"
            )
            self._attempt.decide(refusal)
            raise refusal
        self._gathering = True
        try:
            if name in await self._begin(name, is_gather=True):
                return await self.children(name)
            await asyncio.sleep(0)  # so that whatever was started beside this shows itself
            above = await self._store.read(trees.ancestors(self._row))
            ancestors = (*reversed(above), self._row)
            new_jobs = tuple(self._engine.builder.build_all(calls_in(calls), ancestors))
            if named := graphs.existing(new_jobs):
                await self._store.read(edges.check_gather(self._row.id, named))
        finally:
            self._gathering = False
        self._refuse_during_steps()
        self._attempt.decide(Suspended(name, new_jobs))
        raise Suspension

    def _refuse_during_steps(self) -> None:
        if self._steps_under_way:
            raise InvalidInput(
                "ctx.gather cannot be nested in a step or run beside one: suspending the job would"
                " interrupt the step. Await the step first"
            )

    async def children(self, round: str | None) -> list[Child[Any]]:
        if self._child_ids is None:
            self._child_ids = await self._store.read(trees.child_ids(self._row.id))
        found: list[Row] = []
        for ids in chunks(self._child_ids.get(round, [])):
            found += await self._store.read(rows.fetch(ids))
        return [Child(row, self._engine.result_codec(row.kind)) for row in found]

    async def dependencies(self) -> list[Child[Any]]:
        found = await self._store.read(edges.dependencies(self._row.id))
        return [Child(row, self._engine.result_codec(row.kind)) for row in found]

    async def _begin(self, name: str, *, is_gather: bool) -> dict[str, str | None]:
        """Claim the name for this run, and give what earlier runs stored."""
        if (
            verdict := self._attempt.verdict
        ) is not None:  # the handler caught it, and must not go on
            raise verdict if isinstance(verdict, BaseException) else Suspension
        if self._attempt.phase.is_over:  # the step would run, but could not be stored
            raise ClaimLost(f"the handler of job {self._row.id} has ended, so no step can begin")
        if check_name(name, "a step's name") in self._names:
            raise InvalidInput(
                f"the name {name!r} is repeated in this job; each step and gather needs its own"
            )
        self._names.add(name)
        if self._stored is None:
            self._stored = await self._store.read(steps.results(self._row.id))
        if name in self._stored and (self._stored[name] is None) != is_gather:
            was = "step" if is_gather else "gather"
            raise InvalidInput(f"the name {name!r} was a {was} in an earlier run of this job")
        return self._stored
