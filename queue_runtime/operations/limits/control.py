"""Limits as workers declare them, and as operators and handlers change or hold them.

During a hold nothing starts on one key of a limit, or on any. A hold is only ever inserted, and
the latest end counts, so placing one waits for no other transaction. It wakes nothing either: a
job that a held gate refuses sets the timer for its end.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import msgspec
from msgspec.structs import replace

from queue_runtime.arguments.payloads import json_text
from queue_runtime.driver import Batch
from queue_runtime.errors import InvalidInput, NotFound
from queue_runtime.model.limits import Allowance, Gate, Terms, gate_name, split_gate
from queue_runtime.model.outcomes import Failed, Outcome, Snoozed
from queue_runtime.operations import gates
from queue_runtime.storage.effects import SOON, Effects, Refill, WakeUp
from queue_runtime.storage.operation import Operation, delete_batch, execute, query
from queue_runtime.values import SECOND, moment


def end_of_hold(name: str) -> str:
    """SQL for the end of the hold on a gate or a limit. It is NULL if none is in force."""
    return f"""(
        SELECT max(held_until) FROM {{limit_holds}} AS hold
        WHERE hold.name = {name} AND held_until > {{now}}
    )"""


def place_holds(durations: Mapping[str, int]) -> Operation[None]:
    """Each name is a gate's, or a limit's for all of its keys."""
    if durations:
        yield from execute(
            """
            INSERT INTO {limit_holds} (name, held_until)
            SELECT held, {now} + duration FROM :holds AS holds
            """,
            holds=Batch.of_rows((("held", str), ("duration", int)), durations.items()),
        )


def holds_asked_for(outcomes: Iterable[Outcome]) -> dict[str, int]:
    """The longest hold that these outcomes ask for at each gate."""
    asking = [one for one in outcomes if isinstance(one, Snoozed | Failed)]
    return dict(sorted((one.hold, one.delay) for one in asking if one.hold and one.delay))


def forget_ended_holds() -> Operation[bool]:
    """Gives whether there may be more."""
    return delete_batch("{limit_holds}", "id", "held_until <= {now}")


@dataclass(frozen=True, slots=True)
class LimitInfo:
    """A limit as it applies now: `limit` at once, or `rate` tokens each `per` seconds.

    `declared` describes what the code asks for, which differs while it is `overridden`.
    `held_until` is the end of a hold on all of its keys. `by` says what a key is made of: an
    argument, after the headers of any `scope`, as in "tenant/user".
    """

    name: str
    type: Literal["concurrency", "rate"]
    limit: int | None
    rate: float | None
    per: float | None
    burst: float | None
    overridden: bool
    declared: str
    held_until: datetime | None = None
    by: str | None = None


@dataclass(frozen=True, slots=True)
class LimitKey:
    """One key of a limit; it is "" for a limit without `by`. Only rate limits have `tokens`.

    `added` is the part of them that came from `add_tokens`. `override` describes the key's own.
    """

    key: str
    in_use: int
    waiting: int
    tokens: float | None
    wake_at: datetime | None
    added: float = 0.0
    override: str | None = None
    held_until: datetime | None = None
    is_halted: bool = False


def _json(allowance: Allowance | None) -> str | None:
    return None if allowance is None else json_text(allowance)


def declare(allowances: Mapping[str, Allowance], *, overwrite: bool = True) -> Operation[None]:
    """Overrides survive this, unless the limit has changed its type."""
    stored = yield from all_terms()
    for name, allowance in sorted(allowances.items()):
        terms = stored.get(name)
        if terms is not None and (not overwrite or terms.declared == allowance):
            continue
        # An operator may be overriding it at this moment, so that column is never written back.
        same_type = terms is None or (terms.declared.per is None) == (allowance.per is None)
        update = (
            f"UPDATE SET declared = excluded.declared{'' if same_type else ', override = NULL'}"
        )
        yield from query(
            f"""
            INSERT INTO {{limits}} (name, declared, revision) VALUES (:name, :declared, 1)
            ON CONFLICT (name) DO {update if overwrite else "NOTHING"}
            """,
            name=name,
            declared=_json(allowance),
        )
        if not same_type:
            yield from query(
                f"DELETE FROM {{key_overrides}} WHERE {gates.of_limit('name')}",
                **gates.bounds(name),
            )
        if terms is not None:  # an unknown limit held nothing back
            yield from _changed(name)


def _changed(name: str) -> Operation[None]:
    """A gate that is made before this commits is missed now, so it is woken again soon."""
    yield Effects(WakeUp(gates.SUBJECT, name), WakeUp(gates.SUBJECT, name, delay=SOON))


def all_terms() -> Operation[dict[str, Terms]]:
    found = yield from query(
        f"""
        SELECT name, declared, override, revision, {end_of_hold("stored.name")}
        FROM {{limits}} AS stored ORDER BY name
        """
    )
    return {name: gates.terms_of(*rest) for name, *rest in found}


def _terms(name: str) -> Operation[Terms]:
    if terms := (yield from all_terms()).get(name):
        return terms
    raise NotFound(f"there is no limit named {name!r}; a worker stores its limits when it starts")


def describe(name: str, terms: Terms) -> LimitInfo:
    now, overridden = terms.allowance, bool(terms.override or terms.key_override)
    rest = overridden, str(terms.declared), moment(terms.held_until), terms.declared.by
    if now.per is None:
        return LimitInfo(name, "concurrency", int(now.amount), None, None, None, *rest)
    return LimitInfo(name, "rate", None, now.amount, now.per / SECOND, now.burst, *rest)


def override(
    name: str, key: str | None, choose: Callable[[Allowance], Allowance | None]
) -> Operation[LimitInfo]:
    """`choose` is given the declared allowance. Gives the limit as it then applies to the key."""
    terms = yield from _terms(name)
    allowance = choose(terms.declared)
    if key is not None:
        yield from _override_key(gate_name(name, key), allowance)
        return describe(name, replace(terms, key_override=allowance))
    yield from query(
        "UPDATE {limits} SET override = :override WHERE name = :name",
        name=name,
        override=_json(allowance),
    )
    yield from _changed(name)
    return describe(name, (yield from _terms(name)))


def _override_key(gate: str, allowance: Allowance | None) -> Operation[None]:
    if allowance is None:
        yield from query("DELETE FROM {key_overrides} WHERE name = :name", name=gate)
    else:
        yield from query(
            """
            INSERT INTO {key_overrides} (name, override) VALUES (:name, :override)
            ON CONFLICT (name) DO UPDATE SET override = excluded.override
            """,
            name=gate,
            override=_json(allowance),
        )
    yield Effects(WakeUp(gates.SUBJECT, gate))


def hold(name: str, key: str | None, duration: int) -> Operation[None]:
    yield from _terms(name)
    yield from place_holds({name if key is None else gate_name(name, key): duration})


def resume(name: str, key: str | None) -> Operation[None]:
    """End the holds on one key, or those on the whole limit and on each of its keys."""
    yield from _terms(name)
    target = name if key is None else gate_name(name, key)
    each_key = f"OR {gates.of_limit('name')}" if key is None else ""
    yield from query(
        f"DELETE FROM {{limit_holds}} WHERE name = :name {each_key}",
        name=target,
        **gates.bounds(name),
    )
    yield from _changed(target)


def add_tokens(name: str, key: str | None, tokens: float, all_keys: bool) -> Operation[None]:
    wanted = yield from _buckets(name, key, all_keys)
    yield Effects(*(WakeUp(gates.SUBJECT, gate, tokens=tokens) for gate in wanted))


def remove_tokens(name: str, key: str | None, tokens: float) -> Operation[None]:
    _, found = yield from _as_they_are((yield from _buckets(name, key, False)))
    (gate,) = found.values()
    if tokens > round(gate.added, 6):
        whose = f"limit {name!r}" if key is None else f"key {key!r} of limit {name!r}"
        raise InvalidInput(f"{whose} has only {gate.added:g} added tokens left, not {tokens:g}")
    yield Effects(WakeUp(gates.SUBJECT, gate.name, tokens=-tokens))


def reset(
    name: str, key: str | None, drop_added: bool, all_keys: bool
) -> Operation[dict[str, float]]:
    """Gives the change of each bucket that it changes."""
    changes_balances = drop_added or (yield from _terms(name)).grant
    wanted = yield from _buckets(name, key, all_keys or not changes_balances)
    now, found = yield from _as_they_are(wanted)
    changes = {}
    for gate in found.values():
        before = gate.tokens or 0.0
        gate.start_anew(now) if drop_added else gate.fill()
        if change := round((gate.tokens or 0.0) - before, 6):
            changes[split_gate(gate.name)[1]] = change
    refill = Refill.START_ANEW if drop_added else Refill.TOP_UP
    yield Effects(*(WakeUp(gates.SUBJECT, gate, refill=refill) for gate in wanted))
    return changes


def _as_they_are(names: list[str]) -> Operation[tuple[int, dict[str, Gate]]]:
    """The time and the gates, which are not locked: the application's transaction may not."""
    sql = f"SELECT {gates.COLUMNS} FROM {{gates}} WHERE name IN :names"
    stored = yield from query(sql, names=names)
    unseen = set(names).difference(values[0] for values in stored)
    return (yield from gates.with_terms([*stored, *map(gates.unmade, sorted(unseen))]))


def _buckets(name: str, key: str | None, all_keys: bool) -> Operation[list[str]]:
    """The gate of one key, or those of all that are in use."""
    declared = (yield from _terms(name)).declared
    if declared.per is None:
        raise InvalidInput(f"{name!r} is a concurrency limit, which has no tokens")
    if key is not None:
        return [gate_name(name, key)]
    only = [gate_name(name, "")]
    in_use = (yield from gates.names_in(name)) or only
    if not all_keys and (declared.by or in_use != only):
        raise InvalidInput(
            f"limit {name!r} has a balance for each key, so say which key; to change every one"
            " that is in use, pass all_keys=True (on the command line, --all-keys)"
        )
    return in_use


def keys(name: str, limit: int, search: str) -> Operation[list[LimitKey]]:
    """The key that is `search` first, and then those with the most waiting jobs."""
    yield from _terms(name)
    of_limit, bounds = gates.of_limit("name"), gates.bounds(name)
    counted = yield from query(
        f"""
        SELECT gate, count(*) FROM {{jobs}}
        WHERE {gates.of_limit("gate")} AND {gates.WAITLISTED} GROUP BY gate
        UNION ALL SELECT name, 0 FROM {{key_overrides}} WHERE {of_limit}
        UNION ALL SELECT name, 0 FROM {{limit_holds}} WHERE {of_limit} AND held_until > {{now}}
        ORDER BY 2
        """,
        **bounds,
    )
    waiting: dict[str, int] = {gate: count for gate, count in counted}
    stored = yield from query(f"SELECT {gates.COLUMNS} FROM {{gates}} WHERE {of_limit}", **bounds)
    unseen = waiting.keys() - {values[0] for values in stored}
    _, found = yield from gates.with_terms([*stored, *map(gates.unmade, unseen)])
    described = [_describe_key(gate, waiting.get(gate.name, 0)) for gate in found.values()]
    matches = [key for key in described if search.casefold() in key.key.casefold()]
    return sorted(
        matches, key=lambda k: (bool(search) and k.key != search, -k.waiting, -k.in_use, k.key)
    )[:limit]


def halted_keys(name: str, most: int) -> Operation[list[str]]:
    """Up to `most` of the keys that an override of their own has halted."""
    found = yield from query(
        f"""
        SELECT name, override FROM {{key_overrides}} WHERE {gates.of_limit("name")}
        AND override LIKE '%"amount":0%' ORDER BY name LIMIT {most}
        """,
        **gates.bounds(name),
    )
    return [
        split_gate(gate)[1]
        for gate, text in found
        if msgspec.json.decode(text, type=Allowance).is_nothing
    ]


def _describe_key(gate: Gate, waiting: int) -> LimitKey:
    override = gate.terms and gate.terms.key_override
    return LimitKey(
        key=split_gate(gate.name)[1],
        in_use=gate.used,
        waiting=waiting,
        tokens=gate.tokens,
        wake_at=moment(gate.wake_at),
        added=gate.added,
        override=str(override) if override else None,
        held_until=moment(gate.held_until),
        is_halted=bool(gate.terms and gate.terms.is_halted),
    )
