"""The dashboard as a Django view, behind staff sign-in.

Under WSGI and ASGI alike, the dashboard's own app runs on the loop that serves blocking calls.
"""

import asyncio
import contextlib
import io
from collections.abc import MutableMapping
from functools import lru_cache
from typing import Any

from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.http import HttpResponse
from django.urls import NoReverseMatch, reverse
from django.views.decorators.csrf import csrf_exempt

from queue_runtime.dashboard import create_app
from queue_runtime.django.project import runtime, sharing
from queue_runtime.sync import background

_VIEW, _CHANGE = "queue_runtime.view_queue", "queue_runtime.change_queue"


@csrf_exempt  # the dashboard itself refuses a change that comes from another site
@transaction.non_atomic_requests(using=runtime._connections.alias)
def dashboard(request: Any, page: str = "") -> Any:
    user = request.user
    if not (user.is_active and user.is_staff):
        return redirect_to_login(request.get_full_path(), _admin_login())
    may_change = user.has_perm(_CHANGE)
    if not (may_change or user.has_perm(_VIEW)):
        raise PermissionDenied(f"the dashboard needs the permission {_VIEW}")
    connections = runtime._connections
    hidden_from_us = connections.is_test_database and not connections.shared
    with sharing() if hidden_from_us else contextlib.nullcontext():
        return background.run(_answer(_scope(request, page), request.body, not may_change))


dashboard.login_required = False  # it chooses the sign-in page itself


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


@lru_cache(2)
def _app(loop: asyncio.AbstractEventLoop, read_only: bool) -> Any:
    """An app has locks, which belong to one loop."""
    return create_app(runtime, allow_anyone=True, read_only=read_only)


async def _answer(scope: dict[str, Any], body: bytes, read_only: bool) -> Any:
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

    await _app(asyncio.get_running_loop(), read_only)(scope, receive, send)
    response.content = content.getvalue()
    if "Location" in response:
        response.url = response["Location"]  # as on Django's own redirects
    return response
