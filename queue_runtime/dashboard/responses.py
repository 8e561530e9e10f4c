"""Pages, JSON, redirects and errors."""

import re
import secrets
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlencode, urlsplit

import jinja2
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from queue_runtime import (
    DatabaseError,
    InvalidInput,
    JobNotFound,
    JobStateError,
    NotFound,
    QueueError,
    SchemaError,
    State,
    UniqueConflict,
)
from queue_runtime.dashboard import charts, formatting, graph, timeline
from queue_runtime.dashboard.requests import form_of, path_of, prefix_of, wants_json

_NOTICE = "queue_runtime_notice"
_STATUSES = {
    InvalidInput: 400,
    NotFound: 404,
    JobStateError: 409,
    UniqueConflict: 409,
    TimeoutError: 504,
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
_templates.globals.update(states=list(State), charts=charts)
_templates.globals.update(draw_graph=graph.draw, draw_timeline=timeline.draw)
_templates.globals.update(rewinds_of=timeline.rewinds)


class Done(NamedTuple):
    """A script gets `data`. A browser is told `message`, at `path` or where it came from."""

    message: str
    data: dict[str, Any]
    path: str | None = None


class Question(QueueError):
    """Nothing is changed until a person has pressed `button`."""

    def __init__(self, title: str, detail: str, button: str) -> None:
        super().__init__(title)
        self.view = {"title": title, "detail": detail, "button": button}


def link(request: Request, path: str, /, **query: Any) -> str:
    """It names no host, so it is right behind any proxy."""
    pairs = [
        (name, formatting.query_value(item))
        for name, value in query.items()
        for item in (value if isinstance(value, list) else [value])
        if item is not None
    ]
    return quote(prefix_of(request) + path) + (f"?{urlencode(pairs)}" if pairs else "")


def address_of(request: Request) -> str:
    """As it was asked for, but without a token."""
    query = request.url.query
    if "token" in request.query_params:
        query = urlencode([p for p in request.query_params.multi_items() if p[0] != "token"])
    return link(request, path_of(request)) + (query and f"?{query}")


def set_cookie(
    request: Request, response: Response, name: str, value: str, max_age: int | None = None
) -> None:
    secure = request.scope["scheme"] == "https"
    response.set_cookie(name, value, max_age, path=link(request, "/"), secure=secure, httponly=True)


def json(data: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(data), status, media_type="application/json")


def tell(request: Request, response: Response, notice: str) -> None:
    """The next page shows it."""
    set_cookie(request, response, _NOTICE, quote(formatting.clip(notice, 300)), max_age=300)


def _notice(request: Request) -> str:
    """A page that updates itself leaves it for the page that it was meant for."""
    return "" if "x-refresh" in request.headers else unquote(request.cookies.get(_NOTICE, ""))


def page(
    request: Request, name: str, data: dict[str, Any], refusal: Exception | None = None
) -> Response:
    notice, posted = _notice(request), request.method == "POST"
    here = address_of(request)
    html = _templates.get_template(f"{name}.html").render(
        data,
        page=name,
        link=partial(link, request),
        query=request.query_params,
        notice=notice,
        once=secrets.token_urlsafe(12),
        address=_page_of_form(request) if posted else here,
        back=_back(request),
        refusal=refusal and _described(refusal),
        refused_form=here if posted else None,
        typed=form_of(request),
        shard=getattr(request.state, "shard", None),
    )
    response = HTMLResponse(html, _status(refusal) if refusal else 200)
    if notice:
        set_cookie(request, response, _NOTICE, "", max_age=0)
    return response


def done(request: Request, result: Done) -> Response:
    if wants_json(request):
        return json(result.data)
    return _redirect(
        request, link(request, result.path) if result.path else _back(request), result.message
    )


def _redirect(request: Request, target: str, notice: str) -> Response:
    response = RedirectResponse(target, 303)
    tell(request, response, notice)
    return response


def _back(request: Request) -> str:
    """The page that the operator came from. It is never outside the dashboard."""
    home = link(request, "/")
    named = form_of(request).get("back") or request.query_params.get("back")
    try:
        came_from = urlsplit(named or request.headers.get("referer", ""))
    except ValueError:
        return home
    page = came_from.path.removeprefix(home)
    is_page = re.fullmatch(r"[a-z]*|jobs/\d+", page)
    return f"{home}{page}?{came_from.query}".rstrip("?") if is_page else home


def _page_of_form(request: Request) -> str:
    """An action's path is that of its page, and a verb."""
    page = path_of(request).rpartition("/")[0] or "/"
    return link(request, f"{page}/edit" if "args" in form_of(request) else page)


def _status(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    return next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 500)


def _described(error: Exception) -> dict[str, Any]:
    message = str(error.detail if isinstance(error, HTTPException) else error)
    return {"message": message, "field": getattr(error, "field", None), "status": _status(error)}


async def failure(request: Request, error: Exception) -> Response:
    status = _status(error)
    if wants_json(request):
        response = json({"error": _described(error)["message"]}, status)
    elif status == 405 and request.method == "GET":  # as when a sign-in page sends one back
        return _redirect(
            request, _page_of_form(request), _notice(request) or "Nothing was changed."
        )
    elif isinstance(error, JobNotFound) and f"ob {error.id} " in (notice := _notice(request)):
        gone = "It has ended since, and its task does not keep finished jobs."
        return _redirect(request, link(request, "/jobs"), f"{notice} {gone}")
    else:
        response = page(request, "error", {"title": HTTPStatus(status).phrase}, error)
    response.headers.update(getattr(error, "headers", None) or {})
    return response
