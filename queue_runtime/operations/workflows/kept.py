"""Signals that are kept for a flow that has no job yet.

They are rows of the signals table with no job, so they keep their order when one adopts them. An
enqueue does that. If it and the sender cannot see each other's open transactions, then whichever
comes later does it: the sender's wake-up, or the job's first run.
"""

from collections.abc import Collection, Sequence
from typing import Any

from queue_runtime.arguments.payloads import read
from queue_runtime.driver import Batch
from queue_runtime.errors import JobStateError
from queue_runtime.model.addresses import Address
from queue_runtime.model.workflows.views import KeptSignal
from queue_runtime.operations.workflows import signals
from queue_runtime.operations.workflows.signals import MAX_UNREAD, Message
from queue_runtime.storage.effects import Effects
from queue_runtime.storage.operation import Operation, delete_batch, execute, query
from queue_runtime.storage.rows import Key
from queue_runtime.values import moment

MAX_KEPT = 100_000
"""For all flows together."""

KEYS = (("of_kind", str), ("of_key", str))
"""The columns of a batch of kinds and unique keys."""

WAITING_AT = "flow_kind = of_kind AND flow_key = of_key AND taken_by IS NULL"
"""Finds by index the unread signals that belong to a key, and not only to a job."""

ADOPTED = """
    key = coalesce(key, kept_key), kept_key = NULL, kept_until = NULL, flow_label = NULL,
    flow_kind = CASE WHEN kept_until IS NULL THEN flow_kind END,
    flow_key = CASE WHEN kept_until IS NULL THEN flow_key END
"""
"""What changes, besides `job_id`, when a signal moves to a job."""


def for_one(sql: str) -> str:
    """The same with parameters, where it had a batch's columns `of_kind`, `of_key` and `once`."""
    return sql.replace("of_k", ":of_k").replace("= once", "= :once")


def keep(address: Address, message: Message, duration: int) -> Operation[None]:
    here = for_one(WAITING_AT)
    where = {"of_kind": address.kind, "of_key": address.key}
    yield from execute(f"DELETE FROM {{signals}} WHERE {here} AND kept_until <= {{now}}", **where)
    ((count, repeats, total),) = yield from query(
        f"""
        SELECT count(*), count(CASE WHEN kept_key = :once THEN 1 END), (
            SELECT count(*) FROM {{signals}} WHERE kept_until > {{now}}
        ) FROM {{signals}} WHERE {here}
        """,
        once=message.key,
        **where,
    )
    if repeats:
        return
    if count >= MAX_UNREAD or total >= MAX_KEPT:
        limit, whose = (MAX_UNREAD, "it") if count >= MAX_UNREAD else (MAX_KEPT, "all flows")
        raise JobStateError(
            f"{address} has no job, and {limit:,} signals are kept for {whose}, which is the limit."
            f" Send {message.name!r} again once it has started"
        )
    yield from execute(
        """
        INSERT INTO {signals} (
            job_id, name, value, sent_at, flow_kind, flow_key, flow_label, kept_key, kept_until
        ) VALUES (0, :name, :value, {now}, :of_kind, :of_key, :label, :once, {now} + :duration)
        ON CONFLICT (flow_kind, flow_key, kept_key) WHERE kept_key IS NOT NULL DO NOTHING
        """,
        name=message.name,
        value=message.value,
        once=message.key,
        label=address.label,
        duration=duration,
        **where,
    )
    yield Effects(signals.key_wake_up(address.kind, address.key, delay=0))


def adopt(keys: Collection[Key]) -> Operation[None]:
    """For keys whose jobs have just been inserted. It costs no round trip."""
    if keys:
        yield from execute(
            f"""
            UPDATE {{signals}} AS kept SET job_id = job, {ADOPTED} FROM (
                SELECT id AS job, of_kind, of_key FROM :keys AS wanted CROSS JOIN {{jobs}}
                WHERE kind = of_kind AND held_key = of_key
                    AND finalized_at IS NULL AND attempted_at IS NULL
            ) AS new WHERE {WAITING_AT} AND kept_until > {{now}} AND NOT EXISTS (
                SELECT 1 FROM {{signals}} WHERE job_id = job AND key = kept.kept_key
            )
            """,
            keys=Batch.of_rows(KEYS, keys),
        )


def lengthen(addresses: Collection[Address]) -> Operation[None]:
    """Bring what was kept under their shorter keys to their own, unless it is a repeat."""
    moves = {(a.kind, shorter, a.key) for a in addresses for shorter in a.shorter}
    if not moves:
        return
    found = yield from query(
        f"""
        SELECT id, longer FROM :moves AS moves CROSS JOIN {{signals}}
        WHERE {WAITING_AT} AND kept_until > {{now}}
        """,
        moves=Batch.of_rows((*KEYS, ("longer", str)), moves),
    )
    for id, longer in sorted(map(tuple, found)):
        yield from execute(
            """
            DELETE FROM {signals} AS kept WHERE id = :id AND EXISTS (
                SELECT 1 FROM {signals}
                WHERE flow_kind = kept.flow_kind AND flow_key = :key AND kept_key = kept.kept_key
            ) AND flow_key <> :key
            """,
            id=id,
            key=longer,
        )
        sql = "UPDATE {signals} SET flow_key = :key WHERE id = :id AND kept_until IS NOT NULL"
        yield from execute(sql, id=id, key=longer)


def any_for(addresses: Sequence[Address]) -> Operation[list[bool]]:
    keys = {(address.kind, key) for address in addresses for key in address.keys}
    found = yield from query(
        f"""
        SELECT of_kind, of_key FROM :keys AS wanted CROSS JOIN {{signals}}
        WHERE {WAITING_AT} AND kept_until > {{now}}
        """,
        keys=Batch.of_rows(KEYS, keys),
    )
    have = set(map(tuple, found))
    return [any((address.kind, key) in have for key in address.keys) for address in addresses]


def find(address: Address | None, limit: int) -> Operation[list[KeptSignal]]:
    """For one flow or for all. Those that expire first come first."""
    here = for_one(WAITING_AT) if address else "true"
    found = yield from query(
        f"""
        SELECT flow_kind, flow_label, name, value, kept_key, sent_at, kept_until FROM {{signals}}
        WHERE {here} AND kept_until > {{now}} ORDER BY kept_until, id LIMIT {limit:d}
        """,
        of_kind=address and address.kind,
        of_key=address and address.key,
    )
    return [
        KeptSignal(kind, label, name, read(value, Any, None), key, moment(sent_at), moment(until))
        for kind, label, name, value, key, sent_at, until in found
    ]


def forget_expired() -> Operation[bool]:
    """Gives whether there may be more."""
    return delete_batch("{signals}", "id", "kept_until <= {now}")
