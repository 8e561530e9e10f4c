"""Which kinds of job a queue has available, at a cost that ignores all the other kinds."""

from collections.abc import Collection
from typing import Any, NamedTuple

from queue_runtime.driver import Batch
from queue_runtime.storage.operation import Operation, query

# From the back, since Postgres keeps the entries of claimed jobs at the front.
_LAST = "ORDER BY kind DESC, priority DESC, run_at DESC, id DESC LIMIT 1"
PRESENT = f"""RECURSIVE present (at_queue, at_kind) AS (
    SELECT served_queue, (
        SELECT kind FROM {{jobs}} WHERE state = 'available' AND queue = served_queue {_LAST}
    ) FROM :served AS served
    UNION ALL SELECT at_queue, (
        SELECT kind FROM {{jobs}}
        WHERE state = 'available' AND queue = at_queue AND kind < at_kind {_LAST}
    ) FROM present WHERE at_kind IS NOT NULL
)"""
"""A table that hops through the index from one kind to the next. It needs `Served.params`."""


class Served(NamedTuple):
    """A worker runs each of its kinds in each of its queues."""

    queues: Collection[str]
    kinds: Collection[str]

    @property
    def params(self) -> dict[str, Any]:
        queues = Batch((("served_queue", str),), [list(self.queues) or [""]])
        return {"served": queues, "kinds": list(self.kinds)}


def kinds(queue: str, among: Collection[str]) -> Operation[list[str]]:
    found = yield from query(
        f"WITH {PRESENT} SELECT at_kind FROM present", **Served([queue], ()).params
    )
    return [kind for (kind,) in found if kind in among]
