"""Storing what jobs emit, and reading it. Each statement serves many jobs or readers at once."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import astuple

from queue_runtime.driver import Batch, Columns
from queue_runtime.model.streams import Head, Item, Page, StepStart
from queue_runtime.operations.wait_reason import Repair
from queue_runtime.operations.workflows import steps
from queue_runtime.operations.workflows.steps import StepWrite
from queue_runtime.storage import rows
from queue_runtime.storage.effects import Effects, Topic
from queue_runtime.storage.operation import Operation, chunks, execute, query, together


def _columns(names: Sequence[str]) -> Columns:
    return tuple((n, str if n in ("name", "stream", "step", "value") else int) for n in names)


_ITEM, _HEAD, _START = map(_columns, (Item._fields, Head.__struct_fields__, StepStart._fields))
_ITEM_NAMES, _HEAD_NAMES = ", ".join(Item._fields), ", ".join(Head.__struct_fields__)

_STORE_HEADS = f"""
    INSERT INTO {{streams}} ({_HEAD_NAMES}) SELECT {_HEAD_NAMES} FROM :heads AS heads WHERE true
    ON CONFLICT (job_id, name) DO UPDATE SET
        {", ".join(f"{name} = excluded.{name}" for name in Head.__struct_fields__[2:])}
"""


class StreamWrite(NamedTuple):
    """What the holder of one claim has emitted since its last write."""

    job: int
    token: int
    heads: Sequence[Head]
    items: Sequence[Item]
    starts: Sequence[StepStart]


def store(writes: Sequence[StreamWrite], *, wait: bool = False) -> Operation[list[bool]]:
    """Whether each was written. The rest are lost, or locked unless `wait`.

    What is stored already is passed over, so a write may be repeated, or overtaken by a later one.
    """
    held, found = yield from together(
        steps.store([StepWrite(write.job, write.token, ()) for write in writes], wait=wait),
        query(
            "SELECT job_id, name, last, pruned FROM {streams} WHERE job_id IN :ids",
            ids=[write.job for write in writes],
        ),
    )
    stored = {(job, name): (last, pruned) for job, name, last, pruned in found}
    heads, items, starts, pruning = [], list[Item](), list[StepStart](), []
    for write in (write for write in writes if (write.job, write.token) in held):
        starts += write.starts
        for head in write.heads:
            last, pruned = stored.get((write.job, head.name), (0, 0))
            if head.last >= last:
                heads.append(astuple(head))
                low = max(last, head.pruned)
                items += [i for i in write.items if i.number > low and i.stream == head.name]
            if head.pruned > pruned:
                pruning.append((write.job, head.name, pruned, head.pruned))
    if heads:
        yield from execute(_STORE_HEADS, heads=Batch.of_rows(_HEAD, heads))
    if starts:
        yield from execute(
            "INSERT INTO {stream_steps} (job_id, stream, step, number)"
            " SELECT job_id, stream, step, number FROM :starts AS starts WHERE true"
            " ON CONFLICT DO NOTHING",
            starts=Batch.of_rows(_START, starts),
        )
    if items:
        yield from _append(items)
    if pruning:
        yield from _prune(pruning)
    return [(write.job, write.token) in held for write in writes]


def _append(items: Sequence[Item]) -> Operation[None]:
    yield from execute(
        f"INSERT INTO {{stream_items}} ({_ITEM_NAMES}) SELECT {_ITEM_NAMES} FROM :items AS items",
        items=Batch.of_rows(_ITEM, items),
    )
    for reset in (item for item in items if item.drops_from is not None):
        yield from execute(
            """
            DELETE FROM {stream_items} WHERE job_id = :job AND stream = :stream
                AND number >= :low AND number < :high
                AND coalesce(step, '') = :step AND drops_from IS NULL
            """,
            job=reset.job_id,
            stream=reset.stream,
            low=reset.drops_from,
            high=reset.number,
            step=reset.step or "",
        )
    yield Effects(topics=[Topic.STREAM])


def _prune(ranges: Sequence[tuple[int, str, int, int]]) -> Operation[None]:
    for job, stream, low, high in ranges:
        yield from execute(
            "DELETE FROM {stream_items}"
            " WHERE job_id = :job AND stream = :stream AND number > :low AND number <= :high",
            job=job,
            stream=stream,
            low=low,
            high=high,
        )


def heads_of(ids: Sequence[int]) -> Operation[list[list[Head]]]:
    found = yield from query(
        f"SELECT {_HEAD_NAMES} FROM {{streams}} WHERE job_id IN :ids", ids=list(ids)
    )
    by_job: dict[int, list[Head]] = {id: [] for id in ids}
    for values in found:
        by_job[values[0]].append(Head(*values))
    return [by_job[id] for id in ids]


def unfinished(
    job_id: int, heads: Sequence[Head]
) -> Operation[tuple[list[StepStart], dict[str, list[int]]]]:
    """What a replay may emit anew: by steps that have no result, and outside steps.

    Of the latter it gives the digests, for these heads' last turns.
    """
    starts = yield from query(
        """
        SELECT job_id, stream, step, number FROM {stream_steps} AS began
        WHERE job_id = :id AND NOT EXISTS (
            SELECT 1 FROM {steps} WHERE job_id = :id AND name = began.step AND state = 'completed'
        )
        """,
        id=job_id,
    )
    digests = {}
    for head in heads:
        found = yield from query(
            "SELECT digest FROM {stream_items}"
            " WHERE job_id = :id AND stream = :name AND number >= :low AND digest IS NOT NULL",
            id=job_id,
            name=head.name,
            low=head.turn_from,
        )
        digests[head.name] = [digest for (digest,) in found]
    return [StepStart(*values) for values in starts], digests


def sizes(job_id: int) -> Operation[dict[str, int]]:
    found = yield from query(
        "SELECT stream, sum(size) FROM {stream_items} WHERE job_id = :id GROUP BY stream", id=job_id
    )
    return {name: int(size) for name, size in found}


Wanted = tuple[int, str, int | None]
"""A job, its stream, and the number to read after. None is wherever the stream begins."""


def pages(wanted: Sequence[Wanted], length: int) -> Operation[dict[Wanted, Page | None]]:
    """For those that have anything to learn: a page, or None if the job does not exist.

    It is one statement, so no item can be pruned, or stored by a job as it ends, unnoticed.
    """
    asked = [(n, job, name, after) for n, (job, name, after) in enumerate(wanted)]
    found = yield from query(
        """
        SELECT reader, id, finalized_at, last, pruned, number, step, value, drops_from
        FROM :asked AS asked
        LEFT JOIN {jobs} ON {id = job}
        LEFT JOIN {streams} AS head ON {head.job_id = job} AND head.name = wanted
        LEFT JOIN {stream_items} AS item ON item.job_id = head.job_id AND stream = head.name
            AND number > coalesce(seen, pruned) AND number <= coalesce(seen, pruned) + :length
        WHERE id IS NULL OR finalized_at IS NOT NULL OR coalesce(seen, -1) <> coalesce(last, 0)
        """,
        asked=Batch.of_rows((("reader", int), ("job", int), ("wanted", str), ("seen", int)), asked),
        length=length,
    )
    read: dict[Wanted, Page | None] = {}
    items: dict[int, list[Item]] = {}
    for reader, id, finalized_at, last, pruned, number, step, value, drops_from in found:
        job, name, after = key = wanted[reader]
        if reader not in items:
            last, pruned, items[reader] = last or 0, pruned or 0, []
            until = min((pruned if after is None else after) + length, last)
            page = Page(items[reader], until, last, pruned, finalized_at is not None)
            read[key] = None if id is None else page
        if number is not None:
            items[reader].append(Item(job, name, number, step, value, 0, None, drops_from))
    for some in items.values():
        some.sort()
    return read


def latest(job_id: int, count: int) -> Operation[dict[str, list[Item]]]:
    """The last items of each of a job's streams, without resets."""
    _, (heads,) = yield from together(rows.get(job_id), heads_of([job_id]))
    found = {}
    for name in sorted(head.name for head in heads):
        newest_first = yield from query(
            f"""
            SELECT {_ITEM_NAMES} FROM {{stream_items}}
            WHERE job_id = :id AND stream = :name AND drops_from IS NULL
            ORDER BY number DESC LIMIT :count
            """,
            id=job_id,
            name=name,
            count=count,
        )
        found[name] = [Item(*values) for values in newest_first][::-1]
    return found


def forget_history(ids: Collection[int]) -> Operation[None]:
    """For jobs that go on with no stored calls. Their items stay, and can no longer be reset."""
    yield from execute("DELETE FROM {stream_steps} WHERE job_id IN :ids", ids=list(ids))
    yield from execute(
        "UPDATE {streams} SET turn = NULL, turn_count = 0 WHERE job_id IN :ids", ids=list(ids)
    )


def forget(ids: Sequence[int]) -> Operation[None]:
    for table in ("{stream_items}", "{stream_steps}", "{streams}"):
        yield from execute(f"DELETE FROM {table} WHERE job_id IN :ids", ids=list(ids))


def sweep() -> Operation[list[Repair]]:
    """Remove the streams of jobs that were deleted by hand."""
    found = yield from query(
        "SELECT DISTINCT job_id FROM {streams} AS head"
        " WHERE NOT EXISTS (SELECT 1 FROM {jobs} WHERE id = head.job_id)"
    )
    return [Repair(partial(forget, ids)) for ids in chunks([id for (id,) in found])]
