"""The gates table: one row to lock for each group, and for each key of a limit."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import msgspec
from msgspec.structs import replace

from queue_runtime.arguments.payloads import json_text, read
from queue_runtime.driver import Batch, Rows, Statement
from queue_runtime.model.limits import Allowance, Gate, Terms, gate_name, split_gate
from queue_runtime.model.row import Row
from queue_runtime.storage.operation import Operation, Queued, execute, query, together, transaction

SUBJECT = "limit"
"""What the wake-ups of limits are stored under."""

WAITLISTED = "gate IS NOT NULL AND (state = 'available' OR waits = 'limit')"
"""Jobs that wait at a limit, or were woken and are not yet claimed."""

COLUMNS = "name, used, tokens, earned, frozen, refilled_at, wake_at, lines"
_STORED = (
    ("new_name", str),
    ("new_used", int),
    ("new_tokens", float),
    ("new_earned", float),
    ("new_frozen", float),
    ("new_refilled_at", int),
    ("new_wake_at", int),
    ("new_lines", str),
    ("new_revision", int),
    ("new_is_full", int),
    ("new_idle_at", int),
)
"""The `COLUMNS`, and then those that only SQL reads."""

_Waitlists = frozenset[tuple[str, str]]
_allowance = lru_cache(1024)(msgspec.json.Decoder(Allowance).decode)


def encode_slots(names: list[str] | None) -> str | None:
    """The gates at which a running job holds a slot. None means that it was never admitted."""
    return None if names is None else json_text(names)


def slots_of(row: Row) -> Sequence[str]:
    return _names(row.slots) if row.slots else ()


@lru_cache(1024)
def _names(text: str) -> tuple[str, ...]:
    names: tuple[str, ...] = read(text, tuple[str, ...], ())
    return names


@lru_cache(1024)
def _waitlists(text: str | None) -> _Waitlists:
    waitlists: _Waitlists = read(text, _Waitlists, frozenset())
    return waitlists


@lru_cache(1024)
def _waitlists_text(waitlists: _Waitlists) -> str:
    return json_text(sorted(waitlists))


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


def _lock_or_make(names: Collection[str], *, only_locks: bool) -> Queued:
    """It writes no new version of a row that exists."""
    sql = """
        INSERT INTO {gates} (name, idle_at) SELECT wanted, 0 FROM :names AS names WHERE true
        ON CONFLICT (name) DO UPDATE SET idle_at = 0 WHERE false
    """
    return Queued(Statement(sql, {"names": _in_lock_order(names)}, only_locks=only_locks))


def lock_groups(names: Collection[str]) -> Operation[None]:
    """A group's order is in its jobs. Its row has at most a mark of where they start."""
    yield _lock_or_make(names, only_locks=True)


def lock(
    names: Collection[str], *, wait: bool = True, now: int = 0
) -> Operation[tuple[int, dict[str, Gate]]]:
    """The time, and limits' gates with their buckets refilled. Missing ones are made.

    Without `wait`, those that another transaction has locked are left out. Whatever is done to a
    gate is stored before the commit. Gates that are already locked are brought up to `now`.
    """
    current = yield from transaction()
    read_now: dict[str, Gate] = {}
    if new := [name for name in names if name not in current.gates]:
        if wait:
            yield _lock_or_make(new, only_locks=False)
        else:
            yield from execute(
                """
                INSERT INTO {gates} (name, idle_at) SELECT wanted, 0 FROM :names AS names
                WHERE NOT EXISTS (SELECT 1 FROM {gates} WHERE name = wanted)
                ON CONFLICT (name) DO NOTHING
                """,
                names=_in_lock_order(new),
            )
        sql = f"""
            SELECT {COLUMNS}, revision, is_full, idle_at FROM {{gates}}
            WHERE name IN :names {{skip_locked}}
        """
        found, said = yield from together(query(sql, names=new), _said_of(new))
        now, read_now = _assembled(found, said)
        current.gates_as_read.update({values[0]: tuple(values) for values in found})
        for gate in read_now.values():
            gate.may_look_ahead = current.has_real_clock
    had = {name: current.gates[name] for name in names if name in current.gates}
    current.gates_read_at = now = max(now, current.gates_read_at)
    for gate in had.values():
        gate.refill(now)
    current.gates |= read_now
    return now, had | read_now


def unmade(name: str) -> tuple[Any, ...]:
    """The `COLUMNS` of a gate that has no row yet."""
    return name, 0, None, None, None, 0, None, None


def with_terms(found: Sequence[Sequence[Any]]) -> Operation[tuple[int, dict[str, Gate]]]:
    """The time, and the gates whose `COLUMNS` these are."""
    return _assembled(found, (yield from _said_of([values[0] for values in found])))


def _said_of(names: list[str]) -> Operation[Rows]:
    """This is a statement of its own, so it sees what the last holder of a gate's lock wrote."""
    limits = list({split_gate(name)[0] for name in names})
    return query(
        """
        SELECT 'now', '', NULL, NULL, {now}
        UNION ALL SELECT 'limit', name, declared, override, revision FROM {limits}
        WHERE name IN :limits
        UNION ALL SELECT 'key', name, NULL, override, 0 FROM {key_overrides} WHERE name IN :names
        UNION ALL SELECT 'hold', name, NULL, NULL, max(held_until) FROM {limit_holds}
        WHERE name IN :names AND held_until > {now} GROUP BY name
        """,
        limits=limits,
        names=names + limits,
    )


def _assembled(found: Rows, said: Rows) -> tuple[int, dict[str, Gate]]:
    now: int = next(number for tag, *_, number in said if tag == "now")
    terms = {name: terms_of(*rest) for tag, name, *rest in said if tag == "limit"}
    overrides = {name: _allowance(text) for tag, name, _, text, _ in said if tag == "key"}
    holds = {name: until for tag, name, *_, until in said if tag == "hold"}
    gates = {}
    for name, used, tokens, earned, frozen, refilled_at, wake_at, lines, *_ in found:
        limit = split_gate(name)[0]
        if (own := terms.get(limit)) and (overrides or holds):
            until = max(holds.get(name, 0), holds.get(limit, 0)) or None
            own = replace(own, key_override=overrides.get(name), held_until=until)
        waiting = set(_waitlists(lines))
        gate = Gate(name, used, tokens, earned, frozen, refilled_at, wake_at, waiting, own)
        gate.refill(now)
        gates[name] = gate
    return now, gates


def terms_of(
    declared: str, override: str | None, revision: int, held_until: int | None = None
) -> Terms:
    overriding = _allowance(override) if override else None
    return Terms(_allowance(declared), overriding, revision, held_until=held_until)


def store() -> Operation[None]:
    """Write the gates that the transaction has changed. Busy slots often end as they began."""
    current = yield from transaction()
    gates, current.gates = current.gates.values(), {}
    values = [
        (
            gate.name,
            gate.used,
            gate.tokens,
            gate.earned,
            gate.frozen,
            gate.refilled_at,
            gate.wake_at,
            _waitlists_text(frozenset(gate.waitlists)) if gate.waitlists else None,
            gate.terms.revision if gate.terms else 0,
            1 if gate.room < 1 else None,
            gate.idle_at(current.gates_read_at),
        )
        for gate in gates
    ]
    if changed := [new for new in values if new != current.gates_as_read.pop(new[0])]:
        yield from execute(
            """
            UPDATE {gates} SET used = new_used, tokens = new_tokens, earned = new_earned,
                frozen = new_frozen, refilled_at = new_refilled_at, revision = new_revision,
                wake_at = new_wake_at, lines = new_lines, is_full = new_is_full,
                idle_at = new_idle_at
            FROM :gates AS changed WHERE name = new_name
            """,
            gates=Batch.of_rows(_STORED, changed),
        )
