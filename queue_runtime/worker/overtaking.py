"""The leader's watch for turns of fair share that other jobs keep overtaking."""

from functools import partial

from queue_runtime.operations.maintenance import overtaken
from queue_runtime.storage.store import Store

_POLLS = 2
_POLLS_WHILE_OVERTAKEN = 0.1


class Overtaking:
    def __init__(self, store: Store, poll_interval: float) -> None:
        self._store = store
        self._poll_interval = poll_interval
        self._after = dict.fromkeys((overtaken.FOR_WORKERS, overtaken.AT_LIMITS), overtaken.START)

    async def step(self) -> float:
        polls: float = _POLLS
        for waiting, after in self._after.items():
            found, self._after[waiting] = await self._store.read(overtaken.find(waiting, after))
            for ids in found:
                await self._store.write(partial(overtaken.bring_forward, ids))
                polls = _POLLS_WHILE_OVERTAKEN
        return polls * self._poll_interval
