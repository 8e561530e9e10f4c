"""`runtime.workers`."""

from collections.abc import Sequence

from queue_runtime.client.connections import Connections
from queue_runtime.client.twins import twin
from queue_runtime.operations.lifecycle import workers
from queue_runtime.operations.lifecycle.workers import WorkerInfo
from queue_runtime.operations.maintenance import leader, losses


class Workers:
    """The workers of every process on this database."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections

    async def list(self) -> Sequence[WorkerInfo]:
        """Those whose lease is current, oldest first."""
        return await self._connections.read(workers.live())

    list_sync = twin(list)

    async def lost(self) -> Sequence[WorkerInfo]:
        """Those whose lease ran out in the last day without their stopping, the latest first."""
        return await self._connections.read(losses.lost())

    lost_sync = twin(lost)

    async def leader(self) -> WorkerInfo | None:
        return next((worker for worker in await self.list() if worker.is_leader), None)

    leader_sync = twin(leader)

    async def request_resign(self, *, tx: object = None) -> bool:
        """Ask the leader to make way for another worker. Gives whether there was one to ask."""
        return await self._connections.write(leader.request_resign, tx)

    request_resign_sync = twin(request_resign)
