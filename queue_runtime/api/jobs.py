"""`runtime.jobs`: finding jobs and changing them."""

import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, Literal, Unpack

from typing_extensions import TypeVar

from queue_runtime.api import matching
from queue_runtime.api.matching import JobPage
from queue_runtime.api.signals import ASK_TIMEOUT, ReplyType, Sender
from queue_runtime.arguments.payloads import codec_for_type, read
from queue_runtime.client.connections import Connections
from queue_runtime.client.events import EventType
from queue_runtime.client.registry import Registry
from queue_runtime.errors import InvalidInput
from queue_runtime.model.explanation import Explanation
from queue_runtime.model.job import Job, job_of, value_of
from queue_runtime.model.options import check_known, columns_of
from queue_runtime.model.row import FINAL, Row, State
from queue_runtime.model.streams import DEFAULT_STREAM, Position, StreamItem, item_of, number_in
from queue_runtime.model.workflows.views import KeptSignal, Signal, Step
from queue_runtime.operations.admin import control, explain, graph, obstacles, rewind, search, waits
from queue_runtime.operations.admin.control import Action, Correction
from queue_runtime.operations.admin.filters import Filter, Where
from queue_runtime.operations.admin.graph import JobGraph
from queue_runtime.operations.admin.search import FailureGroup
from queue_runtime.operations.admin.waits import Waiting
from queue_runtime.operations.jobs import logs
from queue_runtime.operations.jobs.logs import LogLine
from queue_runtime.operations.workflows import kept, signals, steps, streams, trees
from queue_runtime.storage import rows
from queue_runtime.storage.operation import BATCH_SIZE, chunks
from queue_runtime.sync.forms import sync_form
from queue_runtime.values import Duration, check_id, check_int, check_name, moment, refuse, seconds
from queue_runtime.worker import deploys
from queue_runtime.worker.deploys import ReplayReport

MAX_PAGE = 100_000

T = TypeVar("T", default=Any)


@dataclass(frozen=True, slots=True)
class JobTree:
    """A job and all that is below it, with children in the order given."""

    job: Job
    children: "list[JobTree]"


def _cancel(undo: object) -> Action:
    if not isinstance(undo, bool):
        raise refuse("undo", "True or False", undo)
    return partial(control.cancel, undo=undo)


class Jobs:
    """A call on one id gives the job as it then is, or raises `JobNotFound`."""

    def __init__(self, connections: Connections, registry: Registry) -> None:
        self._connections = connections
        self._registry = registry
        self._sender = Sender(connections, registry)

    async def get(self, id: int) -> Job:
        return job_of(await self._connections.read(rows.get(check_id(id))))

    get_sync = sync_form(get)

    async def watch(self, id: int) -> AsyncIterator[Job]:
        """The job now, and again as its state, progress or metadata changes, until it is final."""
        async with (
            self._connections.session() as session,
            contextlib.aclosing(session.watchers.follow(check_id(id))) as changes,
        ):
            async for row in changes:
                yield job_of(row)

    watch_sync = sync_form(watch)

    def stream(
        self, id: int, type: Any = Any, *, name: str = DEFAULT_STREAM, after: str | None = None
    ) -> AsyncIterator[StreamItem[Any]]:
        """Give the job's items from the cursor `after`, and then new ones until it is final."""
        return self._stream(check_id(id), type, name, after)

    stream_sync = sync_form(stream)

    async def streams(self, id: int, *, latest: int = 100) -> dict[str, Sequence[StreamItem[Any]]]:
        """By name, the `latest` items of each of the job's streams, as plain JSON values."""
        count = check_int(latest, "latest", 0, MAX_PAGE)
        found = await self._connections.read(streams.latest(check_id(id), count))
        plain = partial(read, annotation=Any, fallback=None)
        return {name: [item_of(item, plain) for item in items] for name, items in found.items()}

    streams_sync = sync_form(streams)

    async def list(
        self,
        *,
        sort: str = "id",
        after: str | None = None,
        limit: int = 100,
        within: Duration | None = None,
        **filter: Unpack[Filter],
    ) -> JobPage:
        """`sort` is `id`, `priority`, `wait`, `run_time` or one of the job's times; "-" reverses.

        With `within`, it gives what it has found in about that time, and a cursor to go on with.
        """
        where, order = Where(filter), search.Order(sort, after)
        limit = check_int(limit, "limit", 1, MAX_PAGE)
        budget = math.inf if within is None else seconds(within, "within")
        if within is not None and order.column != "id":
            raise InvalidInput("within= needs a list sorted by id, since no other can stop midway")
        async with self._connections.reader() as reader:
            return await matching.page(reader, where, order, limit, budget)

    list_sync = sync_form(list)

    async def ids(self, **filter: Unpack[Filter]) -> Sequence[int]:
        """The ids of all matches, oldest first.

        Give them to a bulk change, and it touches no job that came later. As in a bulk change, a
        condition that is None is refused.
        """
        for name in (name for name, value in filter.items() if value is None):
            raise InvalidInput(f"{name}=None matches every job; give it a value, or leave it out")
        where = Where(filter)
        async with self._connections.reader() as reader:
            return [id async for ids in matching.batches(reader, where) for id in ids]

    ids_sync = sync_form(ids)

    async def count(self, **filter: Unpack[Filter]) -> int:
        where = Where(filter)
        async with self._connections.reader() as reader:
            return await matching.count(reader, where)

    count_sync = sync_form(count)

    async def counts(self, *, final: bool = True) -> dict[str, dict[State, int]]:
        """Job counts by queue and state. `final=False` skips reading finished jobs."""
        return await self._connections.read(search.counts(final))

    counts_sync = sync_form(counts)

    async def waiting(self) -> dict[tuple[str, str], int]:
        """How many jobs are neither running nor final, by queue and kind."""
        return await self._connections.read(search.waiting_kinds())

    waiting_sync = sync_form(waiting)

    async def waits(self, **filter: Unpack[Filter]) -> dict[int, Sequence[Waiting]]:
        """By id, what each match waits for, other than its time and a worker."""
        where, found = Where(filter), dict[int, Sequence[Waiting]]()
        async with self._connections.reader() as reader:
            async for ids in matching.batches(reader, where):
                found.update(await reader.read(waits.of_jobs(ids)))
        return found

    waits_sync = sync_form(waits)

    async def count_waits(self) -> dict[Waiting, int]:
        """How many jobs wait for each signal, and for each other reason, most first."""
        return await self._connections.read(waits.counts())

    count_waits_sync = sync_form(count_waits)

    async def failures(
        self, *, limit: int = 100, messages: int = 5, **filter: Unpack[Filter]
    ) -> Sequence[FailureGroup]:
        """Jobs grouped by kind and cause, largest first. By default, the discarded ones.

        Each group has this many of its commonest `messages`. `waits=["diverged"]` groups the
        flows that have diverged.
        """
        most = check_int(messages, "messages", 0)
        usual = {} if filter.get("waits") else {"states": [State.DISCARDED]}
        where, limit = Where({**usual, **filter}), check_int(limit, "limit", 1)
        async with self._connections.reader() as reader:
            return (await matching.failures(reader, where, most))[:limit]

    failures_sync = sync_form(failures)

    async def explain(self, id: int) -> Explanation:
        """Why the job is not running, or how it ended."""
        return await self._connections.read(explain.explain(check_id(id)))

    explain_sync = sync_form(explain)

    async def steps(self, id: int) -> Sequence[Step]:
        """The job's steps, sleeps, waits, runs and gathers, in the order of their storing."""
        return await self._connections.read(steps.of_job(check_id(id)))

    steps_sync = sync_form(steps)

    async def running_steps(self, id: int) -> dict[str, datetime]:
        """The steps that the job is running, with their starts. Each shows within 3 seconds."""
        async with self._connections.reader() as reader:
            job = await reader.read(rows.get(check_id(id)))
            return {
                name: moment(at) for name, at in (await reader.read(steps.running(job))).items()
            }

    running_steps_sync = sync_form(running_steps)

    async def check_replay(
        self, *, deps: object = None, **filter: Unpack[Filter]
    ) -> Sequence[ReplayReport]:
        """Before a deploy: replay each unfinished flow under this code, and report on it.

        No step runs and nothing is written. `deps` is as for a worker.
        """
        where = Where({"states": [state for state in State if state not in FINAL], **filter})
        reports: list[ReplayReport] = []
        async with (
            self._connections.session() as session,
            deploys.without_a_worker(self._registry, session.store, deps) as services,
        ):
            async for ids in matching.batches(session.store, where):
                reports += await deploys.check(ids, services)
        return reports

    check_replay_sync = sync_form(check_replay)

    async def logs(self, id: int) -> Sequence[LogLine]:
        """The last 1,000 lines that its handler logged, if its worker has `Runtime(job_logs=)`."""
        return await self._connections.read(logs.of_job(check_id(id)))

    logs_sync = sync_form(logs)

    async def signals(
        self, id: int, *, latest: int | None = None, before: int | None = None
    ) -> Sequence[Signal]:
        """The signals that the job was sent, oldest first, whether or not it has read them.

        To page backwards, ask for the `latest` few `before` the id of a signal.
        """
        most = 2**63 - 1
        latest = most if latest is None else check_int(latest, "latest", 0, most)
        before = most if before is None else check_int(before, "before", 1, most)
        return await self._connections.read(signals.of_job(check_id(id), latest, before))

    signals_sync = sync_form(signals)

    async def signal(
        self, id: int, name: str, value: Any = None, *, key: str | None = None, tx: object = None
    ) -> Job:
        """Store a value for the job's `ctx.wait`. A repeated `key` for that job is ignored.

        Raises `JobStateError` if the job is final, or has too many unread signals.
        """
        id, message = check_id(id), self._sender.message(name, value, key)
        return job_of(await self._sender.to_job(id, message, tx))

    signal_sync = sync_form(signal)

    async def answer(self, id: int, wait: str, value: Any = None, *, tx: object = None) -> Job:
        """Send a signal that only the wait of this name can take.

        Raises `JobStateError` unless the job is in that wait and has no answer to it yet, and
        `InvalidInput` if the value cannot fit the wait's type.
        """
        text = self._sender.message(check_name(wait, "wait"), value).value
        work = partial(signals.answer, check_id(id), wait, text)
        return job_of(await self._connections.write(work, tx))

    answer_sync = sync_form(answer)

    async def ask(
        self,
        id: int,
        name: str,
        value: Any = None,
        type: ReplyType[T] = None,
        timeout: Duration | None = ASK_TIMEOUT,
    ) -> T:
        """Send a signal that the job reads as a `Request`, and give its reply as a `type`.

        Raises `InvalidInput` if it is rejected, `JobStateError` if the job ends or continues
        without replying, and `TimeoutError`. A request that is unread by then is withdrawn.
        """
        return await self._sender.ask(
            check_id(id), self._sender.message(name, value), type, timeout
        )

    ask_sync = sync_form(ask)

    async def kept_signals(self, *, limit: int = 100) -> Sequence[KeptSignal]:
        """The signals that are kept for flows with no job yet, soonest to expire first."""
        return await self._connections.read(kept.find(None, check_int(limit, "limit", 1, MAX_PAGE)))

    kept_signals_sync = sync_form(kept_signals)

    async def signal_many(
        self,
        name: str,
        value: Any = None,
        *,
        key: str | None = None,
        tx: object = None,
        **filter: Unpack[Filter],
    ) -> int:
        """Signal each matching job, and give how many. Skips those that would refuse it."""
        message = self._sender.message(name, value, key)
        return await matching.change(
            self._connections, filter, partial(signals.broadcast, message), tx
        )

    signal_many_sync = sync_form(signal_many)

    async def tree(self, id: int) -> JobTree:
        async with self._connections.reader() as reader:
            root = JobTree(await self.get(id), [])
            nodes = {root.job.id: root}
            below = await reader.read(trees.descendants([root.job.id]))
            for ids in chunks(sorted(child.id for child in below)):
                for row in await reader.read(rows.fetch(ids)):
                    if parent := nodes.get(row.parent_id or 0):
                        nodes[row.id] = JobTree(job_of(row), [])
                        parent.children.append(nodes[row.id])
        return root

    tree_sync = sync_form(tree)

    async def graph(self, id: int, *, limit: int = 1000) -> JobGraph:
        """The job, and the nearest `limit` jobs that dependencies join to it."""
        around = graph.around(check_id(id), check_int(limit, "limit", 1, MAX_PAGE))
        return await self._connections.read(around)

    graph_sync = sync_form(graph)

    async def cancel(self, id: int, *, undo: bool = True, tx: object = None) -> Job:
        """Cancel a job and its descendants. A running one is asked to stop; a final one is left.

        With `undo=False` their steps are not undone.
        """
        row, changed = await self._connections.write(
            partial(control.on_one, check_id(id), _cancel(undo)), tx
        )
        if changed and row.is_final and self._connections.joined(tx) is None:
            self._registry.events.emit(EventType.JOB_CANCELLED, row)
        return job_of(row)

    cancel_sync = sync_form(cancel)

    async def retry(
        self,
        id: int,
        args: Mapping[str, Any] | None = None,
        *,
        from_step: str | None = None,
        restart: bool = False,
        keep_steps: bool = False,
        if_completed: bool = True,
        tx: object = None,
    ) -> Job:
        """Run a final or delayed job now, with one more attempt if it has none left.

        `args` replaces its arguments, and its unique key follows them. Raises
        `UniqueConflict` if another job holds that key. With `if_completed=False`, a job that has
        completed raises `JobStateError` instead of running again.

        `from_step` forgets that step and those stored after it, and `restart` all of them.
        Either also works on a job that sleeps or waits. New `args` for a job that has stored steps
        need one of those, or else `keep_steps`. A step that has been undone must be forgotten.
        """
        correct, rewinds = self._correction(args), from_step is not None or restart
        if keep_steps and rewinds:
            raise InvalidInput("retry takes keep_steps, from_step or restart, and only one")
        action: Action = partial(control.retry, True, correct)
        if rewinds:
            action = partial(rewind.retry_from, rewind.first_step(from_step, restart), action)
        if correct:
            action = partial(rewind.retry_corrected, correct, keep_steps, rewinds, action)
        if not if_completed:
            action = partial(control.unless_completed, action)
        return await self._one(id, action, tx)

    retry_sync = sync_form(retry)

    async def clone(
        self, id: int, args: Mapping[str, Any] | None = None, *, tx: object = None
    ) -> Job:
        """A fresh job like this finished one, with no history and no parent.

        `args` and the unique key are as for `retry`.
        """
        work = partial(control.clone, check_id(id), self._correction(args))
        return job_of(await self._connections.write(work, tx))

    clone_sync = sync_form(clone)

    async def update(
        self,
        id: int,
        *,
        priority: int | None = None,
        run_at: datetime | None = None,
        max_attempts: int | None = None,
        tags: Iterable[str] | None = None,
        metadata: Mapping[str, Any] | None = None,
        tx: object = None,
    ) -> Job:
        """`tags` replaces the job's tags, and `metadata` is merged into its metadata."""
        given = {
            "priority": priority,
            "run_at": run_at,
            "max_attempts": max_attempts,
            "tags": tags,
            "metadata": metadata,
        }
        columns = columns_of({name: value for name, value in given.items() if value is not None})
        if "due_at" in columns:
            columns["run_at"] = columns.pop("due_at")
        self._registry.builder.check_sizes(Row(**columns))
        return await self._one(id, partial(control.update, columns, self._registry.max_payload), tx)

    update_sync = sync_form(update)

    async def delete(self, id: int, *, tx: object = None) -> Job:
        """Delete a job and its descendants, unless one is running or has steps to undo."""
        return await self._one(id, partial(control.delete, True), tx)

    delete_sync = sync_form(delete)

    async def pause(self, id: int, *, tx: object = None) -> Job:
        """Keep a job and its descendants from starting. An attempt that is running goes on."""
        return await self._one(id, partial(control.pause, True), tx)

    pause_sync = sync_form(pause)

    async def resume(self, id: int, *, tx: object = None) -> Job:
        return await self._one(id, partial(control.pause, False), tx)

    resume_sync = sync_form(resume)

    async def cancel_many(
        self, *, undo: bool = True, tx: object = None, **filter: Unpack[Filter]
    ) -> int:
        """Cancel the matching jobs. Like the other bulk calls, it gives how many changed."""
        return await matching.change(self._connections, filter, _cancel(undo), tx)

    cancel_many_sync = sync_form(cancel_many)

    async def retry_many(self, *, tx: object = None, **filter: Unpack[Filter]) -> int:
        """Takes only discarded and retryable jobs, unless `states` or `ids` is given.

        Skips jobs whose unique key is taken.
        """
        if filter and not filter.keys() & {"states", "ids"}:
            filter["states"] = [State.DISCARDED, State.RETRYABLE]
        return await matching.change(
            self._connections, filter, partial(control.retry, False, None), tx
        )

    retry_many_sync = sync_form(retry_many)

    async def delete_many(self, *, tx: object = None, **filter: Unpack[Filter]) -> int:
        """Skips the jobs that `delete` refuses, and finished children that a parent may read."""
        return await matching.change(self._connections, filter, control.delete_unneeded, tx)

    delete_many_sync = sync_form(delete_many)

    async def obstacles(
        self, change: Literal["retry", "cancel", "delete"], **filter: Unpack[Filter]
    ) -> dict[int, str]:
        """By id, why that bulk change would skip a matching job whose state allows it."""
        check_known([change], list(obstacles.BY_VERB), "change")
        where, found = Where(filter), dict[int, str]()
        async with self._connections.reader() as reader:
            async for ids in matching.batches(reader, where):
                found |= await reader.read(obstacles.of_jobs(change, ids))
        return found

    obstacles_sync = sync_form(obstacles)

    async def reap(
        self,
        kind: str,
        exists: Callable[[Sequence[Job]], Iterable[bool] | Awaitable[Iterable[bool]]],
        *,
        tx: object = None,
    ) -> int:
        """Delete the jobs of one kind whose subject is gone, and give how many.

        `exists` is given a batch of jobs, and answers True or False for each. Running jobs and
        jobs of other kinds are left alone, even the children of one that is deleted.
        """
        idle = [state for state in State if state != State.RUNNING]
        deleted, cursor, tx = 0, None, self._connections.joined(tx)
        async with self._connections.reader():
            while page := await self.list(
                kinds=[kind], states=idle, after=cursor, limit=BATCH_SIZE
            ):
                gone = await matching.gone(page, exists)
                deleted += await matching.change(self._connections, {"ids": gone}, control.reap, tx)
                if (cursor := page.cursor) is None:
                    break
        return deleted

    reap_sync = sync_form(reap)

    async def _stream(
        self, id: int, type: Any, name: str, after: str | None
    ) -> AsyncIterator[StreamItem[Any]]:
        position = Position(id, check_name(name, "a stream's name"), number_in(after, id))
        what = "the value does not fit the reader's type"
        codec = codec_for_type(type, what, of="a stream", other_arguments="name= and after=")
        async with (
            self._connections.session() as session,
            contextlib.aclosing(session.stream_readers.follow(position, codec)) as items,
        ):
            async for item in items:
                yield item

    async def _result(self, id: int, timeout: Duration | None, kind: str | None = None) -> Any:
        limit = None if timeout is None else seconds(timeout, "timeout")
        row = await self._connections.final_row(check_id(id), limit)
        if kind and (task := self._registry.definitions.get(row.kind)) and task.name != kind:
            raise InvalidInput(f"job {id} belongs to the task {task.name!r}, and not to {kind!r}")
        return value_of(row, self._registry.result_codec(row.kind))

    async def _one(self, id: int, action: Action, tx: object) -> Job:
        row, _ = await self._connections.write(partial(control.on_one, check_id(id), action), tx)
        return job_of(row)

    def _correction(self, args: Mapping[str, Any] | None) -> Correction | None:
        if args is None:
            return None
        correct = partial(self._registry.builder.with_arguments, args=args)
        return Correction(correct, self._registry.definitions)
