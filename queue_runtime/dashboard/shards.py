"""Several runtimes in one dashboard: a list of them, and each one's pages below it."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from queue_runtime import Finding, QueueError, Runtime, State
from queue_runtime.dashboard import requests, responses
from queue_runtime.dashboard.access import Access
from queue_runtime.dashboard.views import Cache

PATIENCE = 4
AT_ONCE = 8
MINUTES = 15


class Place(NamedTuple):
    """Which shard a page is of, and the address of the list. The list itself has no name."""

    name: str
    home: str


class ShardList:
    def __init__(
        self, runtimes: Mapping[str, Runtime[Any]], apps: Mapping[str, ASGIApp], access: Access
    ) -> None:
        self._runtimes = runtimes
        self._apps = apps
        self._access = access
        self._cache = Cache()

    def routes(self) -> Sequence[BaseRoute]:
        return [
            Route("/", self._list),
            Route("/api/shards", self._list),
            Mount("/shards/{shard}", self._pass_on),
        ]

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """One that cannot be opened now is left to connect for each call."""
        async with contextlib.AsyncExitStack() as stack:

            async def open(runtime: Runtime[Any]) -> None:
                with contextlib.suppress(QueueError, TimeoutError):
                    async with asyncio.timeout(PATIENCE):
                        await stack.enter_async_context(runtime)

            await asyncio.gather(*map(open, self._runtimes.values()))
            yield

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        name, request = scope.pop("path_params")["shard"], Request(scope)
        home = responses.link(request, "").rpartition("/shards/")[0] + "/"
        if name not in self._apps:
            raise HTTPException(404, "There is no shard of that name.")
        request.state.shard = Place(name, home)
        await self._apps[name](scope, receive, send)

    async def _list(self, request: Request) -> Response:
        request.state.shard = Place("", responses.link(request, "/"))
        if detour := await self._access.admit(request):
            return detour
        data = {"shards": await self._cache.get("shards", self._summaries)}
        if requests.wants_json(request):
            return responses.json(data)
        return responses.page(request, "shards", {**data, "now": datetime.now(UTC)})

    async def _summaries(self) -> list[dict[str, Any]]:
        """Those with problems come first."""
        slots = asyncio.Semaphore(AT_ONCE)

        async def named_summary(name: str) -> dict[str, Any]:
            async with slots:
                return {"name": name, **await _summary(self._runtimes[name])}

        found = await asyncio.gather(*map(named_summary, self._runtimes))
        return sorted(found, key=_trouble, reverse=True)


def _trouble(shard: dict[str, Any]) -> tuple[bool, bool, bool]:
    recent, findings = shard["recent"], shard["findings"]
    mostly_fails = recent is not None and recent["failed"] > recent["completed"]
    return any(finding.state == "problem" for finding in findings), mostly_fails, bool(findings)


async def _summary(runtime: Runtime[Any]) -> dict[str, Any]:
    try:
        async with asyncio.timeout(PATIENCE):
            by_queue = await runtime.jobs.counts(final=False)
            discarded = await runtime.jobs.count(states=[State.DISCARDED])
            activity = await runtime.database.activity(MINUTES)
            findings = await runtime.database.check()
    except (QueueError, TimeoutError) as error:
        cause = str(error) or "its database does not answer"
        return {"counts": None, "recent": None, "findings": [Finding("database", "problem", cause)]}
    counts: Counter[State] = Counter({State.DISCARDED: discarded})
    for of_queue in by_queue.values():
        counts.update(of_queue)
    recent = {
        "completed": sum(minute.completed for minute in activity),
        "failed": sum(minute.failed for minute in activity),
    }
    return {"counts": counts, "recent": recent, "findings": findings}
