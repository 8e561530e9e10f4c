"""Wake-ups that are stored for a worker to reconcile. Their table is called `nudges`."""

from msgspec.structs import astuple, replace

from queue_runtime.driver import Batch
from queue_runtime.operations.waits import upgrade
from queue_runtime.operations.waits.registry import SUBJECTS
from queue_runtime.storage.effects import Effects, WakeUp
from queue_runtime.storage.operation import BATCH_SIZE, Operation, query

IS_KNOWN = f"subject IN ({', '.join(map(repr, SUBJECTS))})"
"""A wake-up that newer code has left is kept for that code."""

FIRST_SUBJECTS = frozenset({"parent", "orphans", "group", "limit"})
"""The first release knows only these. It would spin on any other that is due."""

_COLUMNS = (
    ("subject", str),
    ("target", str),
    ("queue", str),
    ("kind", str),
    ("freed", int),
    ("tokens", float),
    ("reset", int),
    ("delay", int),
)


def leave(wake_ups: list[WakeUp]) -> Operation[None]:
    if any(wake_up.subject not in FIRST_SUBJECTS for wake_up in wake_ups):
        later = yield from upgrade.held_time(0)
        wake_ups = [
            w if w.subject in FIRST_SUBJECTS else replace(w, delay=w.delay + later)
            for w in wake_ups
        ]
    yield from query(
        """
        INSERT INTO {nudges} (due_at, subject, target, queue, kind, freed, tokens, reset)
        SELECT {now} + delay, subject, target, queue, kind, freed, tokens, reset FROM :left AS n
        """,
        left=Batch.of_rows(_COLUMNS, [astuple(wake_up) for wake_up in wake_ups]),
    )


def next_due() -> Operation[int | None]:
    """How long until a wake-up is due."""
    found = yield from query(
        f"SELECT due_at - {{now}} FROM {{nudges}} WHERE {IS_KNOWN} ORDER BY due_at LIMIT 1"
    )
    return next((wait for (wait,) in found), None)


def consume() -> Operation[int]:
    """Take some of the wake-ups that are due, for this transaction to reconcile."""
    found = yield from query(
        f"""
        DELETE FROM {{nudges}} WHERE id IN {{
            SELECT id FROM {{nudges}} WHERE due_at <= {{now}} AND {IS_KNOWN}
            ORDER BY due_at, id LIMIT {BATCH_SIZE} {{skip_locked}}
        }} RETURNING id, subject, target, queue, kind, freed, tokens, reset
        """
    )
    yield Effects(*(WakeUp(*values[1:]) for values in sorted(map(tuple, found))))
    return len(found)
