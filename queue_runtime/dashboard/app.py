"""The ASGI app. Each view is both a page and JSON, and each action both a form and a call."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from queue_runtime import QueueError, Runtime
from queue_runtime.dashboard import inputs, responses
from queue_runtime.dashboard.access import Access, Authorize, SecurityHeaders
from queue_runtime.dashboard.actions import Actions, Done
from queue_runtime.dashboard.cache import Cache
from queue_runtime.dashboard.views import View, Views


def create_app(
    runtime: Runtime[Any],
    *,
    authorize: Authorize | None = None,
    token: str | None = None,
    allow_anyone: bool = False,
    read_only: bool = False,
) -> Starlette:
    """The dashboard, to serve alone or to mount under any prefix.

    A request gets in if `authorize(request)` is true or it has the `token`; with neither, say
    `allow_anyone=True`. The app's lifespan holds the runtime open. A mounted app has no
    lifespan, so its host's should do that.
    """
    access = Access(authorize, token, allow_anyone, read_only)
    cache = Cache()
    views, actions = Views(runtime, cache), Actions(runtime)

    async def show(view: Callable[..., Awaitable[View]], request: Request) -> Response:
        if detour := await access.admit(request):
            return detour
        data = await _call(view, request)
        if responses.wants_json(request):
            return responses.json(data)
        now = await runtime.database.now()
        return responses.page(
            request, view.__name__, {**data, "now": now, "writable": not read_only}
        )

    async def change(action: Callable[..., Awaitable[Done]], request: Request) -> Response:
        if detour := await access.admit(request):
            return detour
        access.check_change(request)
        try:
            return responses.done(request, await _call(action, request))
        finally:
            cache.clear()

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with runtime:
            yield

    routes = [
        Route("/", partial(show, views.overview)),
        Route("/api/overview", partial(show, views.overview)),
        Route("/jobs/{id:int}/edit", partial(show, views.edit)),
    ]
    for base in ("", "/api"):
        routes += [Route(base + path, partial(show, view)) for path, view in views.by_path.items()]
        routes += [
            Route(base + path, partial(change, action), methods=["POST"])
            for path, action in actions.by_path.items()
        ]
    return Starlette(
        routes=[*routes, Mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))],
        middleware=[Middleware(SecurityHeaders)],
        exception_handlers=dict.fromkeys((QueueError, HTTPException), responses.failure),
        lifespan=lifespan,
    )


async def _call(function: Callable[..., Awaitable[Any]], request: Request) -> Any:
    """The annotation of the function's `given` says which inputs it takes."""
    shape = inspect.signature(function).parameters["given"].annotation
    return await function(given=await inputs.read(request, shape), **request.path_params)
