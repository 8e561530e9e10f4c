"""Waking every key of a limit, a batch of keys to a transaction."""

from queue_runtime.operations.waits import gates
from queue_runtime.storage.effects import Effects, WakeUp
from queue_runtime.storage.operation import BATCH_SIZE, Operation, query


def next_batch(whole: WakeUp) -> Operation[list[WakeUp]]:
    """Wake-ups for the limit's next gates. Those beyond them are left to a later transaction.

    The gate to go on from is kept in `queue`. Older code ignores it there, and wakes every key.
    """
    bounds = gates.bounds(whole.target)
    found = yield from query(
        f"""
        SELECT name FROM {{gates}} WHERE {gates.of_limit("name")}
        ORDER BY name LIMIT {BATCH_SIZE + 1}
        """,
        first=whole.queue or bounds["first"],
        beyond=bounds["beyond"],
    )
    names = [name for (name,) in found]
    if len(names) > BATCH_SIZE:
        yield Effects(WakeUp(gates.SUBJECT, whole.target, queue=names.pop()))
    return [WakeUp(gates.SUBJECT, name) for name in names]
