"""The gates table: one row to lock for each group, and for each key of a limit."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from queue_runtime.driver import Batch, Statement
from queue_runtime.model.gate import Gate, Terms
from queue_runtime.model.limits import Allowance, gate_name, split_gate
from queue_runtime.model.payloads import read
from queue_runtime.model.row import Row
from queue_runtime.storage.operation import Operation, query

SUBJECT = "limit"
"""What the wake-ups of limits are stored under."""

WAITLISTED = "gate IS NOT NULL AND (state = 'available' OR waits = 'limit')"
"""Jobs that wait at a limit, or were woken and are not yet claimed."""

COLUMNS = "name, used, tokens, refilled_at, revision, wake_at, lines"

_Waitlists = set[tuple[str, str]]
_allowance = msgspec.json.Decoder(Allowance).decode


def encode_slots(names: list[str] | None) -> str | None:
    """The gates at which a running job holds a slot. None means that it was never admitted."""
    return None if names is None else msgspec.json.encode(names).decode()


def slots_of(row: Row) -> list[str]:
    return read(row.slots, list[str], []) if row.slots else []


def of_limit(column: str) -> str:
    """SQL for the gates of one limit, whose parameters come from `bounds`."""
    return f"{column} >= :first AND {column} < :beyond"


def bounds(limit: str) -> dict[str, str]:
    return {"first": gate_name(limit, ""), "beyond": f"{limit}\v"}


def names_in(limit: str) -> Operation[list[str]]:
    """A gate that no worker has reconciled yet has no row, only a wake-up."""
    found = yield from query(
        f"""
        SELECT name FROM {{gates}} WHERE {of_limit("name")}
        UNION SELECT target FROM {{nudges}} WHERE {of_limit("target")}
        """,
        **bounds(limit),
    )
    return [gate for (gate,) in found]


def _in_lock_order(names: Collection[str]) -> Batch:
    return Batch((("wanted", str),), [sorted(names)])


def lock_groups(names: Collection[str]) -> Operation[None]:
    """A group's row holds nothing: the order is in its jobs."""
    yield Statement(
        """
        INSERT INTO {gates} (name, idle_at) SELECT wanted, 0 FROM :names AS names WHERE true
        ON CONFLICT (name) DO UPDATE SET idle_at = 0 WHERE false
        """,
        {"names": _in_lock_order(names)},
        only_locks=True,
    )


def lock(names: Collection[str]) -> Operation[tuple[int, dict[str, Gate]]]:
    """The time, and limits' gates with their buckets refilled. Missing ones are made."""
    if not names:
        return 0, {}
    found = yield from query(
        f"""
        INSERT INTO {{gates}} (name) SELECT wanted FROM :names AS names WHERE true
        ON CONFLICT (name) DO UPDATE SET idle_at = NULL RETURNING {COLUMNS}
        """,
        names=_in_lock_order(names),
    )
    return (yield from with_terms(found))


def free(slots: Mapping[str, int]) -> Operation[list[str]]:
    """Give slots back, and name the gates that were full. For the others nothing changes."""
    found = yield from query(
        """
        UPDATE {gates} SET used = CASE WHEN used > freed THEN used - freed ELSE 0 END,
            idle_at = CASE WHEN used <= freed AND lines IS NULL THEN {now} END
        FROM (
            SELECT wanted, freed FROM :slots AS slots CROSS JOIN {gates} WHERE name = wanted
            ORDER BY name {for_update}
        ) AS locked
        WHERE name = wanted RETURNING name, is_full
        """,
        slots=Batch.of_rows((("wanted", str), ("freed", int)), slots.items()),
    )
    return [name for name, is_full in found if is_full]


def with_terms(found: Sequence[Sequence[Any]]) -> Operation[tuple[int, dict[str, Gate]]]:
    limits = yield from query(
        """
        SELECT moment, name, declared, override, revision
        FROM (SELECT {now} AS moment) AS clock LEFT JOIN {limits} ON name IN :names
        """,
        names=list({split_gate(values[0])[0] for values in found}),
    )
    now = limits[0][0]
    terms = {name: terms_of(*rest) for _, name, *rest in limits if name is not None}
    gates = {}
    for name, used, tokens, refilled_at, revision, wake_at, lines in found:
        waiting = read(lines, _Waitlists, set())
        own_terms = terms.get(split_gate(name)[0])
        gates[name] = Gate(name, used, tokens, refilled_at, revision, wake_at, waiting, own_terms)
        gates[name].refill(now)
    return now, gates


def terms_of(declared: str, override: str | None, revision: int) -> Terms:
    return Terms(_allowance(declared), _allowance(override) if override else None, revision)


def store(gates: Iterable[Gate], now: int) -> Operation[None]:
    values = [
        (
            gate.name,
            gate.used,
            gate.tokens,
            gate.refilled_at,
            gate.revision,
            gate.wake_at,
            msgspec.json.encode(sorted(gate.waitlists)).decode() if gate.waitlists else None,
            1 if gate.room < 1 else None,
            gate.idle_at(now),
        )
        for gate in gates
    ]
    if values:
        yield from query(
            """
            UPDATE {gates} SET used = new_used, tokens = new_tokens, refilled_at = new_refilled_at,
                revision = new_revision, wake_at = new_wake_at, lines = new_lines,
                is_full = new_is_full, idle_at = new_idle_at
            FROM :gates AS changed WHERE name = new_name
            """,
            gates=Batch.of_rows(_STORED, values),
        )


_STORED = (
    ("new_name", str),
    ("new_used", int),
    ("new_tokens", float),
    ("new_refilled_at", int),
    ("new_revision", int),
    ("new_wake_at", int),
    ("new_lines", str),
    ("new_is_full", int),
    ("new_idle_at", int),
)
