"""Limits as workers declare them and operators change them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import msgspec

from queue_runtime.errors import InvalidInput, NotFound
from queue_runtime.model.gate import Terms
from queue_runtime.model.limits import Allowance, gate_name, split_gate
from queue_runtime.model.values import SECOND, moment
from queue_runtime.operations.waits import gates
from queue_runtime.storage.effects import SOON, Effects, WakeUp
from queue_runtime.storage.operation import Operation, query


@dataclass(frozen=True, slots=True)
class LimitInfo:
    """A limit as it applies now: `limit` at once, or `rate` tokens each `per` seconds.

    `declared` describes what the code asks for, which differs while it is `overridden`.
    """

    name: str
    type: Literal["concurrency", "rate"]
    limit: int | None
    rate: float | None
    per: float | None
    burst: float | None
    overridden: bool
    declared: str


@dataclass(frozen=True, slots=True)
class LimitKey:
    """One key of a limit; it is "" for a limit without `by`. Only rate limits have `tokens`."""

    key: str
    in_use: int
    waiting: int
    tokens: float | None
    wake_at: datetime | None


def _json(allowance: Allowance | None) -> str | None:
    return None if allowance is None else msgspec.json.encode(allowance).decode()


def declare(allowances: Mapping[str, Allowance], *, overwrite: bool = True) -> Operation[None]:
    """An override survives this, unless the limit has changed its type."""
    stored = yield from all_terms()
    for name, allowance in sorted(allowances.items()):
        terms = stored.get(name)
        if terms is not None and (not overwrite or terms.declared == allowance):
            continue
        # An operator may be overriding it at this moment, so that column is never written back.
        same_type = terms is None or (terms.declared.per is None) == (allowance.per is None)
        update = f"""
            UPDATE SET declared = excluded.declared, revision = stored.revision + 1
            {"" if same_type else ", override = NULL"}
        """
        written = yield from query(
            f"""
            INSERT INTO {{limits}} AS stored (name, declared, revision) VALUES (:name, :declared, 1)
            ON CONFLICT (name) DO {update if overwrite else "NOTHING"} RETURNING revision
            """,
            name=name,
            declared=_json(allowance),
        )
        if any(revision > 1 for (revision,) in written):  # an unknown limit held nothing back
            yield from _changed(name)


def _changed(name: str) -> Operation[None]:
    """A gate that is made before this commits is missed now, so the limit is woken again soon."""
    yield Effects(WakeUp(gates.SUBJECT, name), WakeUp(gates.SUBJECT, name, delay=SOON))


def all_terms() -> Operation[dict[str, Terms]]:
    found = yield from query(
        "SELECT name, declared, override, revision FROM {limits} ORDER BY name"
    )
    return {name: gates.terms_of(*rest) for name, *rest in found}


def _terms(name: str) -> Operation[Terms]:
    if terms := (yield from all_terms()).get(name):
        return terms
    raise NotFound(f"there is no limit named {name!r}; a worker stores its limits when it starts")


def describe(name: str, terms: Terms) -> LimitInfo:
    now, overridden, declared = terms.allowance, terms.override is not None, str(terms.declared)
    if now.per is None:
        return LimitInfo(
            name, "concurrency", int(now.amount), None, None, None, overridden, declared
        )
    return LimitInfo(
        name, "rate", None, now.amount, now.per / SECOND, now.burst, overridden, declared
    )


def override(name: str, choose: Callable[[Allowance], Allowance | None]) -> Operation[LimitInfo]:
    """`choose` is given the declared allowance."""
    terms = yield from _terms(name)
    yield from query(
        "UPDATE {limits} SET override = :override, revision = revision + 1 WHERE name = :name",
        name=name,
        override=_json(choose(terms.declared)),
    )
    yield from _changed(name)
    return describe(name, (yield from _terms(name)))


def refill(name: str, key: str | None, tokens: float | None) -> Operation[None]:
    """Add tokens to one key or to all that are in use, or with None fill them to the burst."""
    if (yield from _terms(name)).declared.per is None:
        raise InvalidInput(f"{name!r} is a concurrency limit, which has no tokens")
    if key is None:
        wanted = (yield from gates.names_in(name)) or [gate_name(name, "")]
    else:
        wanted = [gate_name(name, key)]
    reset = int(tokens is None)
    yield Effects(*(WakeUp(gates.SUBJECT, g, tokens=tokens or 0.0, reset=reset) for g in wanted))


def keys(name: str, limit: int) -> Operation[list[LimitKey]]:
    """The keys with the most waiting jobs first."""
    yield from _terms(name)
    counted = yield from query(
        f"""
        SELECT gate, count(*) FROM {{jobs}}
        WHERE {gates.of_limit("gate")} AND {gates.WAITLISTED} GROUP BY gate
        """,
        **gates.bounds(name),
    )
    waiting: dict[str, int] = {gate: count for gate, count in counted}
    stored = yield from query(
        f"SELECT {gates.COLUMNS} FROM {{gates}} WHERE {gates.of_limit('name')}",
        **gates.bounds(name),
    )
    unseen = waiting.keys() - {values[0] for values in stored}
    _, found = yield from gates.with_terms(
        [*stored, *((g, 0, None, 0, 0, None, None) for g in unseen)]
    )
    described = [
        LimitKey(split_gate(g.name)[1], g.used, waiting.get(g.name, 0), g.tokens, moment(g.wake_at))
        for g in found.values()
    ]
    return sorted(described, key=lambda key: (-key.waiting, -key.in_use, key.key))[:limit]
