"""A random name for this queue, by which its idempotency keys differ from those of any other."""

import secrets

from queue_runtime.storage.operation import Operation, execute, query


def name() -> Operation[str | None]:
    return next((name for (name,) in (yield from query("SELECT name FROM {installation}"))), None)


def give_name() -> Operation[str]:
    """The first worker does this. A copy of the queue has the same."""
    yield from execute(
        "INSERT INTO {installation} (id, name) VALUES (1, :name) ON CONFLICT (id) DO NOTHING",
        name=secrets.token_hex(16),
    )
    return (yield from name()) or ""
