"""The dashboard as a Django view, behind staff sign-in.

Under WSGI and ASGI alike, the dashboard's own app runs on the loop that serves blocking calls.
"""

import asyncio
import contextlib
import io
import logging
from collections.abc import MutableMapping
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from django.conf import settings
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.db import InterfaceError, OperationalError, transaction
from django.http import HttpResponse
from django.urls import NoReverseMatch, reverse
from django.views.decorators.csrf import csrf_exempt

from queue_runtime.dashboard import create_app
from queue_runtime.django.project import runtime, sharing
from queue_runtime.errors import DatabaseUnavailable
from queue_runtime.sync import background

_VIEW, _CHANGE = "queue_runtime.view_queue", "queue_runtime.change_queue"

logger = logging.getLogger("queue_runtime")


class _Visitor(Enum):
    OPERATOR = auto()
    VIEWER = auto()
    UNKNOWN = auto()
    """The database that holds sessions and users is down."""


@csrf_exempt  # the dashboard itself refuses a change that comes from another site
def dashboard(request: Any, page: str = "") -> Any:
    user = request.user
    try:
        if not (user.is_active and user.is_staff):
            return redirect_to_login(request.get_full_path(), _admin_login())
        may_change = user.has_perm(_CHANGE)
        may_view = may_change or user.has_perm(_VIEW)
    except (InterfaceError, OperationalError) as error:
        logger.warning("the dashboard cannot tell who is signed in: %s", error)
        return background.run(_answer(_scope(request, page), b"", _Visitor.UNKNOWN))
    if not may_view:
        raise PermissionDenied(f"the dashboard needs the permission {_VIEW}")
    visitor = _Visitor.OPERATOR if may_change else _Visitor.VIEWER
    connections = runtime._connections
    hidden_from_us = connections.is_test_database and not connections.shared
    with sharing() if hidden_from_us else contextlib.nullcontext():
        return background.run(_answer(_scope(request, page), request.body, visitor))


dashboard.login_required = False  # it chooses the sign-in page itself
for _alias in settings.DATABASES:  # or an outage would end the request before it got here
    dashboard = transaction.non_atomic_requests(using=_alias)(dashboard)


def _admin_login() -> str | None:
    """None stands for `LOGIN_URL`."""
    with contextlib.suppress(NoReverseMatch):
        return str(reverse("admin:login"))
    return None


def _scope(request: Any, page: str) -> dict[str, Any]:
    headers = {name.lower(): value for name, value in request.headers.items()}
    headers["host"] = request.get_host()
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "method": request.method,
        "scheme": request.scheme,
        "path": request.path,
        "root_path": request.path.removesuffix(page).removesuffix("/"),
        "query_string": request.META.get("QUERY_STRING", "").encode("latin-1", "replace"),
        "headers": [(k.encode(), v.encode("latin-1", "replace")) for k, v in headers.items()],
    }


@lru_cache(len(_Visitor))
def _app(loop: asyncio.AbstractEventLoop, visitor: _Visitor) -> Any:
    """An app has locks, which belong to one loop."""
    if visitor is _Visitor.UNKNOWN:
        return create_app(runtime, authorize=_cannot_tell)
    return create_app(runtime, allow_anyone=True, read_only=visitor is _Visitor.VIEWER)


def _cannot_tell(request: object) -> bool:
    """The visitor may be a stranger, so the cause is only logged."""
    raise DatabaseUnavailable("the site's database does not answer, so nobody can be signed in")


async def _answer(scope: dict[str, Any], body: bytes, visitor: _Visitor) -> Any:
    response, content = HttpResponse(), io.BytesIO()

    async def receive() -> dict[str, Any]:
        return {"type": "http.request", "body": body}

    async def send(message: MutableMapping[str, Any]) -> None:
        content.write(message.get("body", b""))
        response.status_code = message.get("status", response.status_code)
        for name, value in message.get("headers", ()):
            if name == b"set-cookie":
                response.cookies.load(value.decode("latin-1"))
            else:
                response[name] = value

    await _app(asyncio.get_running_loop(), visitor)(scope, receive, send)
    response.content = content.getvalue()
    if "Location" in response:
        response.url = response["Location"]  # as on Django's own redirects
    return response
