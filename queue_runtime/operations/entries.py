"""Entries: text under a name, which the leader deletes when its time is up.

An entry may have members instead. Its own row then counts them, and is locked before they change.
"""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from queue_runtime import values
from queue_runtime.arguments import payloads
from queue_runtime.driver import Batch
from queue_runtime.storage.operation import BATCH_SIZE, Operation, chunks, execute, query

_NAMES_PER_READ = 5000


class Put(NamedTuple):
    name: str
    value: str
    keep: int | None
    is_final: int | None


class Add(NamedTuple):
    name: str
    member: str
    value: str
    keep: int | None


def check_name(name: str) -> str:
    return values.check_key(name, "an entry's name")


def checked(
    name: str, value: str, keep: values.Duration | None, max_payload: int
) -> tuple[str, str, int | None]:
    if not isinstance(value, str) or values.storable(value) != value:
        raise values.refuse("an entry's value", "text with no NUL or surrogate", type(value))
    payloads.check_size(value, max_payload, "an entry's value")
    return check_name(name), value, None if keep is None else values.micros(keep, "keep")


def get(asked: Sequence[Sequence[str]]) -> Operation[list[dict[str, str]]]:
    """For each list of names, the values of those that exist."""
    found: dict[str, str] = {}
    for some in chunks(list({name for names in asked for name in names}), _NAMES_PER_READ):
        rows = yield from query(
            "SELECT name, coalesce(value, CAST(members AS text)) FROM {entries} WHERE name IN :all",
            all=list(some),
        )
        found.update(map(tuple, rows))
    return [{name: found[name] for name in names if name in found} for names in asked]


def put(puts: Sequence[Put]) -> Operation[list[None]]:
    latest: dict[str, Put] = {}
    for one in puts:
        if not latest.setdefault(one.name, one).is_final:
            latest[one.name] = one
    columns = (("name", str), ("value", str), ("keep", int), ("is_final", int))
    yield from execute(
        """
        INSERT INTO {entries} AS entry (name, value, is_final, expires_at)
        SELECT name, value, is_final, {now} + keep FROM :puts AS puts WHERE true
        ON CONFLICT (name) DO UPDATE
        SET value = excluded.value, is_final = excluded.is_final, expires_at = excluded.expires_at
        WHERE entry.is_final IS NULL
        """,
        puts=Batch.of_rows(columns, sorted(latest.values())),  # so that no two commits deadlock
    )
    return [None] * len(puts)


def add(adds: Sequence[Add]) -> Operation[list[int]]:
    """Gives how many members its entry had after each, as if they were added one by one."""
    before: dict[str, int] = {}
    new: set[tuple[str, str]] = set()
    for name, same_entry in groupby(sorted(adds, key=attrgetter("name")), attrgetter("name")):
        before[name], members = yield from _add_to(name, list(same_entry))
        new.update((name, member) for member in members)
    counts = []
    for one in adds:
        before[one.name] += (one.name, one.member) in new
        new.discard((one.name, one.member))
        counts.append(before[one.name])
    return counts


def _add_to(name: str, adds: list[Add]) -> Operation[tuple[int, set[str]]]:
    """Gives the count before, and the members that are new."""
    latest = {one.member: one.value for one in adds}
    ((count,),) = yield from query(
        """
        INSERT INTO {entries} AS entry (name, members, expires_at)
        VALUES (:name, :added, {now} + :keep)
        ON CONFLICT (name) DO UPDATE
        SET members = entry.members + excluded.members, expires_at = excluded.expires_at
        RETURNING members
        """,
        name=name,
        added=len(latest),
        keep=adds[-1].keep,
    )
    insert = """
        INSERT INTO {entry_members} (name, member, value)
        SELECT :name, member, value FROM :given AS given WHERE true ON CONFLICT (name, member) DO
    """
    given = Batch.of_rows((("member", str), ("value", str)), latest.items())
    inserted = yield from query(f"{insert} NOTHING RETURNING member", name=name, given=given)
    if repeats := len(latest) - len(inserted):
        yield from query(f"{insert} UPDATE SET value = excluded.value", name=name, given=given)
        yield from query(
            "UPDATE {entries} SET members = members - :repeats WHERE name = :name",
            name=name,
            repeats=repeats,
        )
    return count - len(latest), {member for (member,) in inserted}


def members(name: str) -> Operation[dict[str, str]]:
    rows = yield from query(
        "SELECT member, value FROM {entry_members} WHERE name = :name", name=name
    )
    return dict(map(tuple, rows))


def delete(names: Sequence[str]) -> Operation[None]:
    for some in chunks(sorted(names)):
        yield from _delete(":names", names=list(some))


def forget_expired() -> Operation[bool]:
    """Gives whether there may be more."""
    expired = f"""{{
        SELECT name FROM {{entries}} WHERE expires_at <= {{now}} LIMIT {BATCH_SIZE} {{skip_pinned}}
    }}"""
    return (yield from _delete(expired)) == BATCH_SIZE


def _delete(which: str, **params: object) -> Operation[int]:
    gone = yield from query(
        f"DELETE FROM {{entries}} WHERE name IN {which} RETURNING name, members", **params
    )
    if with_members := [name for name, count in gone if count]:
        yield from query("DELETE FROM {entry_members} WHERE name IN :names", names=with_members)
    return len(gone)
