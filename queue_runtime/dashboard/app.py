"""The ASGI app. Each view is both a page and JSON, and each action both a form and a call."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from queue_runtime import (
    DatabaseUnavailable,
    InvalidInput,
    JobStateError,
    QueueError,
    Runtime,
    Shards,
    UniqueConflict,
)
from queue_runtime.dashboard import once, requests, responses, typed
from queue_runtime.dashboard.access import Access, Authorize, SecurityHeaders
from queue_runtime.dashboard.actions import Actions
from queue_runtime.dashboard.inputs import Bucket, KeySearch
from queue_runtime.dashboard.responses import Done
from queue_runtime.dashboard.shards import ShardList
from queue_runtime.dashboard.views import NO_JOBS, Cache, View, Views

SUSPICIOUS = 2.0
"""Seconds after which a slow page asks whether the database is there at all, and waits for that."""


def create_app(
    runtime: Runtime[Any] | Shards | Mapping[Any, Runtime[Any]],
    *,
    authorize: Authorize | None = None,
    token: str | None = None,
    allow_anyone: bool = False,
    read_only: bool = False,
) -> Starlette:
    """The dashboard, to serve alone or to mount under any prefix.

    A request gets in if `authorize(request)` is true or it has the `token`; with neither, say
    `allow_anyone=True`. The app's lifespan holds the runtime open. A mounted app has no
    lifespan, so its host's should do that. Given several runtimes, it lists them.
    """
    access = Access(authorize, token, allow_anyone, read_only)
    if isinstance(runtime, Runtime):
        routes, opened = _Dashboard(runtime, access).routes(), partial(_opened, runtime)
    else:
        runtimes = (runtime if isinstance(runtime, Shards) else Shards(runtime)).runtimes
        apps = {name: _app(_Dashboard(one, access).routes()) for name, one in runtimes.items()}
        listing = ShardList(runtimes, apps, access)
        routes, opened = listing.routes(), partial(listing.opened)
    return _app(routes, middleware=[Middleware(SecurityHeaders)], lifespan=lambda _: opened())


def _app(routes: Sequence[BaseRoute], **options: Any) -> Starlette:
    static = Mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    failures = dict.fromkeys((QueueError, HTTPException), responses.failure)
    return Starlette(routes=[*routes, static], exception_handlers=failures, **options)


@asynccontextmanager
async def _opened(runtime: Runtime[Any]) -> AsyncIterator[None]:
    async with runtime:
        yield


class _Dashboard:
    def __init__(self, runtime: Runtime[Any], access: Access) -> None:
        self._runtime = runtime
        self._access = access
        self._cache = Cache()
        self._views = Views(runtime, self._cache)
        self._actions = Actions(runtime)

    def routes(self) -> Sequence[BaseRoute]:
        routes = [
            Route("/", partial(self._show, self._views.overview)),
            Route("/api/overview", partial(self._show, self._views.overview)),
            Route("/api/flows/job", partial(self._show, self._views.flow)),
            Route("/jobs/{id:int}/edit", partial(self._show, self._views.edit)),
        ]
        for base in ("", "/api"):
            routes += [
                Route(base + path, partial(self._show, view))
                for path, view in self._views.by_path.items()
            ]
            routes += [
                Route(base + path, partial(self._change, action), methods=["POST"])
                for path, action in self._actions.by_path.items()
            ]
        return routes

    async def _show(self, view: Callable[..., Awaitable[View]], request: Request) -> Response:
        if detour := await self._access.admit(request):
            return detour
        try:
            given = await _given(view, request)
            data = await self._unless_silent(view(given=given, **request.path_params))
        except InvalidInput as mistake:
            if view != self._views.jobs or requests.wants_json(request):
                raise
            return await self._page(request, "jobs", NO_JOBS, mistake)
        if requests.wants_json(request):
            return responses.json(data)
        return await self._page(request, view.__name__, data)

    async def _change(self, action: Callable[..., Awaitable[Done]], request: Request) -> Response:
        if detour := await self._access.admit(request):
            return detour
        self._access.check_change(request)
        try:
            given = await _given(action, request)
            if isinstance(given, Bucket) and requests.wants_json(request):
                given.sure = True
            act = partial(action, given=given, **request.path_params)
            key = once.key_of(request, given)
            acting = once.run(self._runtime, key, act) if key else act()
            # A browser drops its first request when it sends the second.
            return responses.done(request, await asyncio.shield(acting))
        except responses.Question as question:
            return await self._page(request, "question", {**question.view})
        except (InvalidInput, JobStateError, UniqueConflict) as refusal:
            if requests.wants_json(request) or not (view := self._view_with_form(request)):
                raise
            shown: Any = _key_in(request) if view == self._views.limits else _shape_of(view)()
            data = await view(given=shown, **request.path_params)
            return await self._page(request, view.__name__, data, refusal)
        finally:
            self._cache.clear()

    def _view_with_form(self, request: Request) -> Callable[..., Awaitable[View]] | None:
        """A refusal is shown on the page that the form is on, with what was typed."""
        if "id" in request.path_params:
            return self._views.edit if "args" in requests.form_of(request) else self._views.job
        page = requests.path_of(request).rpartition("/")[0]
        return None if page == "/jobs" else self._views.by_path.get(page)

    async def _page(
        self, request: Request, name: str, data: View, refusal: QueueError | None = None
    ) -> Response:
        now = await self._unless_silent(self._runtime.database.now())
        writable = await self._access.may_change(request)
        return responses.page(request, name, {**data, "now": now, "writable": writable}, refusal)

    async def _unless_silent(self, reading: Awaitable[Any]) -> Any:
        """A slow query may take its time, but a database that has hung is reported in seconds."""
        task = asyncio.ensure_future(reading)
        try:
            while not (await asyncio.wait([task], timeout=SUSPICIOUS))[0]:
                if not await self._database_answers() and not task.done():
                    url = self._runtime.database.url
                    raise DatabaseUnavailable(f"the database at {url} does not answer")
            return task.result()
        finally:
            task.cancel()

    async def _database_answers(self) -> bool:
        """This has a connection of its own, so it does not wait behind the slow query."""
        try:
            async with asyncio.timeout(SUSPICIOUS):
                await self._runtime.database.status()
        except TimeoutError:
            return False
        return True


async def _given(function: Callable[..., Any], request: Request) -> Any:
    return await requests.read(request, _shape_of(function))


def _shape_of(function: Callable[..., Any]) -> Any:
    """The annotation of the function's `given` says which inputs it takes."""
    return inspect.signature(function).parameters["given"].annotation


def _key_in(request: Request) -> KeySearch:
    """The form for one key of a limit is on that key's own page."""
    name, key = request.query_params.get("name"), request.query_params.get("key")
    return KeySearch(name=typed.text(name), key=typed.text(key)) if name and key else KeySearch()
