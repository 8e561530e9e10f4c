"""`runtime.queues`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypedDict, Unpack

from queue_runtime.arguments.payloads import encode_metadata
from queue_runtime.client.connections import Connections
from queue_runtime.model.options import check_known
from queue_runtime.operations.admin import queues
from queue_runtime.operations.admin.queues import Queue
from queue_runtime.sync.forms import sync_form
from queue_runtime.values import Duration, check_name, check_queue, micros


class QueueChanges(TypedDict, total=False):
    retention: Duration | None
    metadata: Mapping[str, Any]


class Queues:
    """Every name is a queue: none has to be created."""

    def __init__(self, connections: Connections, max_payload: int) -> None:
        self._connections = connections
        self._max_payload = max_payload

    async def list(self) -> Sequence[Queue]:
        """The queues that have a job, a setting or a live worker, by name."""
        return await self._connections.read(queues.describe_all())

    list_sync = sync_form(list)

    async def get(self, name: str) -> Queue:
        return (await self._connections.read(queues.describe([check_queue(name)])))[0]

    get_sync = sync_form(get)

    async def pause(self, name: str, *, tx: object = None) -> None:
        """Stop workers from claiming the queue's jobs. "*" is every queue that exists now."""
        await self._connections.write(partial(queues.pause, check_name(name, "queue"), True), tx)

    pause_sync = sync_form(pause)

    async def resume(self, name: str, *, tx: object = None) -> None:
        await self._connections.write(partial(queues.pause, check_name(name, "queue"), False), tx)

    resume_sync = sync_form(resume)

    async def update(
        self, name: str, *, tx: object = None, **changes: Unpack[QueueChanges]
    ) -> Queue:
        """`retention` is how long discarded jobs stay (None: for ever). `metadata` is merged."""
        check_known(changes, list(QueueChanges.__annotations__))
        columns: dict[str, Any] = {"metadata": encode_metadata(changes.get("metadata") or {})}
        if "retention" in changes:
            retention = changes["retention"]
            columns["retention"] = None if retention is None else micros(retention, "retention")
        work = partial(queues.update, check_queue(name), columns, self._max_payload)
        return await self._connections.write(work, tx)

    update_sync = sync_form(update)
