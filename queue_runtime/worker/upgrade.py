"""A worker's part in an upgrade: releasing what was held, and noticing that it is too old."""

from queue_runtime.client.loops import Loop
from queue_runtime.errors import DatabaseError
from queue_runtime.operations import upgrade
from queue_runtime.storage.migrations import FORMAT
from queue_runtime.storage.store import Store

_GAP = 0.005
"""A pause between batches, in which other writers get their turn."""


class Upgrade:
    def __init__(self, store: Store) -> None:
        self.loop = Loop("following upgrades", self._step)
        self._store = store
        self._oldest_code = 0
        self._releasable = False

    @property
    def is_outdated(self) -> bool:
        """Whether the database has moved beyond this code, which must then claim nothing."""
        return self._oldest_code > FORMAT

    def saw(self, oldest_code: int, releasable: bool) -> None:
        """Take in what a poll has read."""
        upgrade.remember(self._store.bound.driver.dialect, oldest_code)
        self._oldest_code, self._releasable = oldest_code, releasable
        if releasable or self.is_outdated:
            self.loop.wake()

    async def _step(self) -> float | None:
        if self.is_outdated:
            raise DatabaseError(
                f"the database now needs code of schema version {self._oldest_code}, and this is"
                f" version {FORMAT}, so it claims no more jobs; upgrade queue-runtime"
            )
        if self._releasable and await self._store.write(upgrade.release):
            return _GAP
        return None
