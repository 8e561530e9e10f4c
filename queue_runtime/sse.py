"""A job's stream as server-sent events, for Starlette and FastAPI or for Django.

Every event's data is one line of JSON, so no value can be taken for markup or for another event.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from queue_runtime import ConfigurationError, InvalidInput, JobNotFound, StaleCursor, StreamItem
from queue_runtime.errors import how_to_install
from queue_runtime.model.job import Job
from queue_runtime.model.streams import DEFAULT_STREAM
from queue_runtime.sync.forms import iterate
from queue_runtime.values import Duration, check_name, seconds

if TYPE_CHECKING:
    from starlette.requests import HTTPConnection
    from starlette.responses import Response

__all__ = ["django_response", "starlette_response"]

_ENDED = "end"
"""The id of the last event. A browser that comes back with it is told to stop."""
_PING = b": ping\n\n"


class _Handle(Protocol):
    def stream(
        self, type: Any = ..., *, name: str = ..., after: str | None = ...
    ) -> AsyncIterator[StreamItem[Any]]: ...

    async def job(self) -> Job: ...


def starlette_response(
    request: "HTTPConnection",
    handle: _Handle,
    *,
    name: str = DEFAULT_STREAM,
    after: str | None = None,
    ping: Duration = 15,
) -> "Response":
    """The request's `Last-Event-ID` outranks `after`. A quiet connection is pinged this often."""
    try:
        from sse_starlette import EventSourceResponse
        from starlette.responses import Response
    except ImportError as error:
        raise ConfigurationError(f"server-sent events need: {how_to_install('sse')}") from error

    after = request.headers.get("Last-Event-ID") or after
    if after == _ENDED:
        return Response(status_code=204)
    events = _events(handle, check_name(name, "name"), after)
    return EventSourceResponse(events, ping=seconds(ping, "ping", positive=True), sep="\n")


def django_response(
    request: Any,
    handle: _Handle,
    *,
    name: str = DEFAULT_STREAM,
    after: str | None = None,
    ping: Duration = 15,
) -> Any:
    """The same for a Django view. Under WSGI, each reader holds one of the server's threads."""
    from django.core.handlers.asgi import ASGIRequest
    from django.http import HttpResponse, StreamingHttpResponse

    after = request.headers.get("Last-Event-ID") or after
    if after == _ENDED:
        return HttpResponse(status=204)
    events = _events(handle, check_name(name, "name"), after)
    pinged = _with_pings(events, seconds(ping, "ping", positive=True))
    is_async = isinstance(getattr(request, "_request", request), ASGIRequest)  # DRF wraps it
    return StreamingHttpResponse(
        pinged if is_async else iterate(pinged),
        content_type="text/event-stream",
        # With an encoding, Django's gzip middleware does not hold events back to compress them.
        headers={
            "Cache-Control": "no-store",
            "X-Accel-Buffering": "no",
            "Content-Encoding": "identity",
        },
    )


async def _events(handle: _Handle, name: str, after: str | None) -> AsyncGenerator[bytes]:
    yield _PING  # some servers send the headers only with the first of the body
    try:
        while True:
            try:
                items: Any = handle.stream(name=name, after=after)
                async with contextlib.aclosing(items):
                    async for item in items:
                        after = item.cursor
                        data = {"value": item.value, "step": item.step}
                        yield _event("reset" if item.reset else "message", item.cursor, data)
                break
            except (StaleCursor, InvalidInput) as error:
                if not after and isinstance(error, InvalidInput):
                    raise
                after = None
                yield _event("stale", "", {})
        state = (await handle.job()).state
    except JobNotFound:
        state = None
    yield _event("end", _ENDED, {"state": state})


def _event(name: str, id: str, data: object) -> bytes:
    return f"event: {name}\nid: {id}\ndata: ".encode() + msgspec.json.encode(data) + b"\n\n"


async def _with_pings(events: AsyncGenerator[bytes], interval: float) -> AsyncGenerator[bytes]:
    """A ping is also how a WSGI server finds that its client has gone."""
    taking: asyncio.Future[bytes | None] | None = None
    try:
        while True:
            taking = asyncio.ensure_future(anext(events, None))
            while not (await asyncio.wait([taking], timeout=interval))[0]:
                yield _PING
            if (event := taking.result()) is None:
                return
            yield event
    finally:
        if taking and taking.cancel():
            await asyncio.wait([taking])
        await events.aclose()
