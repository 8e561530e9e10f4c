"""Pages, JSON, redirects and errors."""

from functools import partial
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit

import jinja2
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from queue_runtime import (
    DatabaseError,
    InvalidInput,
    JobStateError,
    NotFound,
    SchemaError,
    State,
    UniqueConflict,
)
from queue_runtime.dashboard import charts, formatting
from queue_runtime.dashboard.actions import Done

_NOTICE = "queue_runtime_notice"
_STATUSES = {
    InvalidInput: 400,
    NotFound: 404,
    JobStateError: 409,
    UniqueConflict: 409,
    DatabaseError: 503,
    SchemaError: 503,
}

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("queue_runtime.dashboard"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(formatting.FILTERS)
_templates.globals.update(states=list(State), throughput=charts.throughput, waits=charts.waits)


def _prefix(request: Request) -> str:
    return str(request.scope.get("root_path", "")).rstrip("/")


def path_of(request: Request) -> str:
    """The request's path below the prefix that the dashboard is mounted at."""
    return str(request.scope["path"].removeprefix(_prefix(request)))


def wants_json(request: Request) -> bool:
    return path_of(request).startswith("/api/")


def link(request: Request, path: str, /, **query: Any) -> str:
    """It names no host, so it is right behind any proxy."""
    pairs = [
        (name, formatting.query_value(item))
        for name, value in query.items()
        for item in (value if isinstance(value, list) else [value])
        if item is not None
    ]
    return quote(_prefix(request) + path) + (f"?{urlencode(pairs)}" if pairs else "")


def set_cookie(
    request: Request, response: Response, name: str, value: str, max_age: int | None = None
) -> None:
    secure = request.scope["scheme"] == "https"
    response.set_cookie(name, value, max_age, path=link(request, "/"), secure=secure, httponly=True)


def json(data: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(data), status, media_type="application/json")


def page(request: Request, name: str, data: dict[str, Any], status: int = 200) -> Response:
    notice = unquote(request.cookies.get(_NOTICE, ""))
    html = _templates.get_template(f"{name}.html").render(
        data, page=name, link=partial(link, request), query=request.query_params, notice=notice
    )
    response = HTMLResponse(html, status)
    if notice:
        set_cookie(request, response, _NOTICE, "", max_age=0)
    return response


def done(request: Request, result: Done) -> Response:
    if wants_json(request):
        return json(result.data)
    response = RedirectResponse(link(request, result.path) if result.path else _back(request), 303)
    set_cookie(request, response, _NOTICE, quote(formatting.clip(result.message, 250)), max_age=30)
    return response


def _back(request: Request) -> str:
    """The page that the form was on. It is never outside the dashboard."""
    home = link(request, "/")
    try:
        came_from = urlsplit(request.headers.get("referer", ""))
    except ValueError:
        return home
    page = came_from.path.removeprefix(home)
    return f"{home}{page}?{came_from.query}".rstrip("?") if page.isalpha() or not page else home


async def failure(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, str(error.detail), error.headers
    else:
        status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 500)
        message, headers = str(error), None
    if wants_json(request):
        response = json({"error": message}, status)
    else:
        data = {
            "title": HTTPStatus(status).phrase,
            "message": message,
            "id": request.path_params.get("id"),
            "typed_args": getattr(request.state, "typed_args", None),
        }
        response = page(request, "error", data, status)
    response.headers.update(headers or {})
    return response
