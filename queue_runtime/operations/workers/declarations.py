"""Who declares what. Of the live workers that declare a name, the one that started last wins.

Every worker can tell from the same rows whether it is that one, so two never undo each other.
"""

from collections.abc import Collection, Mapping

from queue_runtime.operations.workers import registry as workers
from queue_runtime.operations.workers.registry import IS_LIVE
from queue_runtime.storage.operation import Operation, query

_STARTED_LATER = "(started_at, id) > (SELECT started_at, id FROM {workers} WHERE id = :worker)"


def roster() -> Operation[dict[str, bool]]:
    """Whether each worker is live. One that has stopped stays listed for at least its lease."""
    found = yield from query(f"SELECT id, {IS_LIVE} FROM {{workers}}")
    return {id: bool(is_live) for id, is_live in found}


def live_schedules() -> Operation[set[str]]:
    """The names of the schedules that any live worker declares."""
    return (yield from _schedules(IS_LIVE))


def schedules_won(worker: str, names: Collection[str]) -> Operation[set[str]]:
    later = yield from _schedules(f"{IS_LIVE} AND {_STARTED_LATER}", worker=worker)
    return set(names) - later


def _schedules(where: str, **params: str) -> Operation[set[str]]:
    found = yield from query(f"SELECT DISTINCT schedules FROM {{workers}} WHERE {where}", **params)
    return {name for (names,) in found for name in names.split("\n") if name}


def limits_won(worker: str, names: Collection[str]) -> Operation[set[str]]:
    later = yield from _later_profiles(worker)
    return set(names).difference(*(profile.limits for profile in later))


def tasks_won(worker: str, kinds: Collection[str]) -> Operation[set[str]]:
    later = yield from _later_profiles(worker)
    return set(kinds).difference(*(profile.kinds for profile in later))


def _later(worker: str) -> Operation[list[str]]:
    found = yield from query(f"SELECT id FROM {{workers}} WHERE {_STARTED_LATER}", worker=worker)
    return [id for (id,) in found]


def _later_profiles(worker: str) -> Operation[list[workers.Profile]]:
    later = yield from _later(worker)
    profiles = (yield from workers.profiles()) if later else {}
    return [profiles[id] for id in later if id in profiles]


def flows_won(worker: str, codes: Mapping[str, str]) -> Operation[tuple[set[str], set[str]]]:
    """The kinds that no later worker has, in two sets.

    The first has those for which no live worker has other code, and the second the rest.
    """
    later = yield from _later(worker)
    profiles = yield from workers.profiles()
    won = set(codes).difference(*(profiles[id].codes for id in later if id in profiles))
    disputed = {
        kind
        for profile in profiles.values()
        for kind in won.intersection(profile.kinds)
        if profile.codes.get(kind) != codes[kind]
    }
    return won - disputed, disputed
