"""Asking a job, and waiting for its reply. However many askers wait, one loop looks."""

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Callable
from functools import partial

from queue_runtime.arguments.payloads import read
from queue_runtime.client.loops import FIRST_POLL, Listener, Poll
from queue_runtime.client.results import explain_within
from queue_runtime.errors import InvalidInput, JobStateError, NoReply, QueueError
from queue_runtime.model.job import job_of
from queue_runtime.model.row import Row
from queue_runtime.operations.workflows import requests
from queue_runtime.operations.workflows.requests import Status
from queue_runtime.operations.workflows.signals import Message
from queue_runtime.storage import rows
from queue_runtime.storage.effects import Topic
from queue_runtime.storage.operation import chunks
from queue_runtime.storage.store import Store

_GRACE = 1.0
"""How long giving up may take, if the database is slow."""


class Replies:
    def __init__(self, store: Store, listener: Listener) -> None:
        self._store = store
        self._listener = listener
        self._waiters: dict[str, asyncio.Future[Status]] = {}
        topics = [Topic.REPLY, Topic.FINISHED]
        self.loop = Poll("waiting for replies", self._step, self._waiters, store.notifier, topics)

    async def ask(
        self, send: Callable[[Message], Awaitable[Row]], message: Message, timeout: float | None
    ) -> str:
        """The reply as it is stored."""
        request, name = uuid.uuid4().hex, message.name
        job = await send(message._replace(request=request))
        waiter = self._waiters[request] = asyncio.get_running_loop().create_future()
        self.loop.hurry()
        try:
            await asyncio.wait([waiter], timeout=timeout)
        finally:
            if not waiter.done():
                await self._give_up(request)
            self._waiters.pop(request, None)
        if not waiter.done():
            why = await explain_within(self._store, job.id, _GRACE)
            raise NoReply(f"job {job.id} did not reply to {name!r} within {timeout:g} s. {why}")
        return await self._reply(waiter.result(), job.id, name)

    async def _give_up(self, request: str) -> None:
        """After a last look the asker stops listening, or it would hear its own withdrawal."""
        with contextlib.suppress(QueueError, TimeoutError):
            async with asyncio.timeout(_GRACE):
                await self._look([request])
                del self._waiters[request]
                await self._store.write(partial(requests.withdraw, request))

    async def _reply(self, status: Status, id: int, name: str) -> str:
        id = status.job or id
        if status.reply is not None and not status.is_refusal:
            return status.reply
        if status.reply is not None:
            raise InvalidInput(f"job {id} rejected {name!r}: {read(status.reply, str, '')}")
        if status.misfit is not None:
            raise InvalidInput(f"job {id} set {name!r} aside, because {status.misfit}")
        for job in await self._store.read(rows.fetch([id])):
            how = f"is {job.state}" if job.is_final else "has continued"
            raise JobStateError(f"job {id} {how}, and did not reply to {name!r}", job_of(job))
        raise JobStateError(f"job {id} is gone, and did not reply to {name!r}")

    async def _look(self, asked: list[str]) -> None:
        for some in chunks(asked):
            for request, status in (await self._store.read(requests.statuses(some))).items():
                if status.is_over and (waiter := self._waiters.get(request)) and not waiter.done():
                    waiter.set_result(status)

    async def _step(self) -> float | None:
        await self._look(list(self._waiters))
        if all(waiter.done() for waiter in self._waiters.values()):
            return None
        self._listener.start()
        await asyncio.sleep(FIRST_POLL / 4)  # a busy worker announces its jobs' ends all the time
        return self.loop.next_interval()
