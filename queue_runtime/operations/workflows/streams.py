"""Storing what jobs emit, and reading it. Each statement serves many jobs or readers at once."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import astuple

from queue_runtime.driver import Batch, Columns
from queue_runtime.model.stream_parts import Part
from queue_runtime.model.streams import Head, Item, Page
from queue_runtime.operations.wait_reason import Repair
from queue_runtime.operations.workflows import steps
from queue_runtime.operations.workflows.steps import StepWrite
from queue_runtime.storage import rows
from queue_runtime.storage.effects import Effects, Topic
from queue_runtime.storage.operation import Operation, chunks, execute, query, together

_TEXTS = ("name", "stream", "step", "value", "label", "place", "latest")


def _columns(names: Sequence[str]) -> Columns:
    return tuple((name, str if name in _TEXTS else int) for name in names)


def _upsert(table: str, fields: Sequence[str], in_key: int) -> str:
    names, key = ", ".join(fields), ", ".join(fields[:in_key])
    return f"""
        INSERT INTO {table} ({names}) SELECT {names} FROM :new AS new WHERE true
        ON CONFLICT ({key}) DO UPDATE SET
            {", ".join(f"{name} = excluded.{name}" for name in fields[in_key:])}
    """


_FIELDS = (Item._fields, Head.__struct_fields__, Part.__struct_fields__)
_ITEM, _HEAD, _PART = map(_columns, _FIELDS)
_ITEM_NAMES, _HEAD_NAMES, _PART_NAMES = map(", ".join, _FIELDS)
_STORE_HEADS = _upsert("{streams}", Head.__struct_fields__, 2)
_STORE_PARTS = _upsert("{stream_parts}", Part.__struct_fields__, 3)


class StreamWrite(NamedTuple):
    """What the holder of one claim has emitted since its last write."""

    job: int
    token: int
    heads: Sequence[Head]
    items: Sequence[Item]
    parts: Sequence[Part]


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
    heads, items, parts, pruning = [], list[Item](), list[Part](), []
    for write in (write for write in writes if (write.job, write.token) in held):
        for head in write.heads:
            last, pruned = stored.get((write.job, head.name), (0, 0))
            if head.last >= last:
                heads.append(astuple(head))
                low = max(last, head.pruned)
                items += [i for i in write.items if i.number > low and i.stream == head.name]
                parts += [part for part in write.parts if part.stream == head.name]
            if head.pruned > pruned:
                pruning.append((write.job, head.name, pruned, head.pruned))
    if heads:
        yield from execute(_STORE_HEADS, new=Batch.of_rows(_HEAD, heads))
    if parts:
        yield from execute(_STORE_PARTS, new=Batch.of_rows(_PART, list(map(astuple, parts))))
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


def with_streams(ids: Sequence[int]) -> Operation[set[int]]:
    if not ids:
        return set()
    found = yield from query("SELECT job_id FROM {streams} WHERE job_id IN :ids", ids=list(ids))
    return {id for (id,) in found}


def parts_of(job_id: int) -> Operation[list[Part]]:
    """Those of this generation that have not been dropped, in the order of their first items."""
    sql = f"SELECT {_PART_NAMES} FROM {{stream_parts}} WHERE job_id = :id AND items > 0"
    found = yield from query(sql, id=job_id)
    return sorted((Part(*values) for values in found), key=lambda part: part.number)


def digests_in(parts: Sequence[Part]) -> Operation[list[int]]:
    return [digest for (digest,) in (yield from _in_parts("digest", parts))]


def values_in(parts: Sequence[Part]) -> Operation[list[tuple[str, str]]]:
    """Each with its part's label."""
    return [(label, value) for label, value in (yield from _in_parts("step, value", parts))]


def _in_parts(columns: str, parts: Sequence[Part]) -> Operation[Sequence[Sequence[Any]]]:
    """For parts of one stream."""
    return query(
        f"""
        SELECT {columns} FROM {{stream_items}}
        WHERE job_id = :id AND stream = :stream AND number >= :low
            AND coalesce(step, '') IN :labels AND drops_from IS NULL
        ORDER BY number
        """,
        id=parts[0].job_id,
        stream=parts[0].stream,
        low=min(part.number for part in parts),
        labels=[part.label for part in parts],
    )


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
    yield from execute("DELETE FROM {stream_parts} WHERE job_id IN :ids", ids=list(ids))


def forget(ids: Sequence[int]) -> Operation[None]:
    for table in ("{stream_items}", "{stream_parts}", "{streams}"):
        yield from execute(f"DELETE FROM {table} WHERE job_id IN :ids", ids=list(ids))


def sweep() -> Operation[list[Repair]]:
    """Remove the streams of jobs that were deleted by hand."""
    found = yield from query(
        "SELECT DISTINCT job_id FROM {streams} AS head"
        " WHERE NOT EXISTS (SELECT 1 FROM {jobs} WHERE id = head.job_id)"
    )
    return [Repair(partial(forget, ids)) for ids in chunks([id for (id,) in found])]
