"""`runtime.workers`."""

from collections.abc import Sequence

from queue_runtime.client.connections import Connections
from queue_runtime.operations.workers import crashes, leader
from queue_runtime.operations.workers import registry as workers
from queue_runtime.operations.workers.registry import WorkerInfo
from queue_runtime.sync.forms import sync_form


class Workers:
    """The workers of every process on this database."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections

    async def list(self) -> Sequence[WorkerInfo]:
        """The live workers, oldest first."""
        return await self._connections.read(workers.live())

    list_sync = sync_form(list)

    async def lost(self) -> Sequence[WorkerInfo]:
        """The workers that died in the last day, latest first."""
        return await self._connections.read(crashes.lost_workers())

    lost_sync = sync_form(lost)

    async def leader(self) -> WorkerInfo | None:
        return next((worker for worker in await self.list() if worker.is_leader), None)

    leader_sync = sync_form(leader)

    async def request_resign(self, *, tx: object = None) -> bool:
        """Ask the leader to make way for another worker. Gives whether there was one to ask."""
        return await self._connections.write(leader.request_resign, tx)

    request_resign_sync = sync_form(request_resign)
