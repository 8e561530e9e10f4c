"""Who may look, who may change things, and what a browser may do with the pages."""

import hmac
import inspect
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from queue_runtime import ConfigurationError
from queue_runtime.dashboard import requests, responses

Authorize: TypeAlias = Callable[[Request], bool | Response | Awaitable[bool | Response]]

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
        " connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


class Access:
    def __init__(
        self, authorize: Authorize | None, token: str | None, allow_anyone: bool, read_only: bool
    ) -> None:
        if token is not None and not (isinstance(token, str) and token.strip()):
            raise ConfigurationError("the dashboard's token must be a non-empty string")
        if authorize is not None and not callable(authorize):
            raise ConfigurationError("authorize must be a function that takes the request")
        guarded = authorize is not None or token is not None
        if not guarded and allow_anyone is not True:
            raise ConfigurationError(
                "the dashboard shows job data and changes jobs, so say who may use it:"
                " pass authorize=, token= or allow_anyone=True"
            )
        if guarded and allow_anyone:
            raise ConfigurationError("allow_anyone=True cannot be combined with authorize or token")
        self._authorize = authorize
        self._token = token
        self._allow_anyone = allow_anyone
        self._read_only = read_only
        self._session = token and hmac.new(token.encode(), b"session", "sha256").hexdigest()

    async def admit(self, request: Request) -> Response | None:
        """None lets the request in. Otherwise this gives the response to send, or raises."""
        token = request.query_params.get("token", "")
        if request.method == "GET" and any(_same(t, self._token) for t in (token, token.strip())):
            return self._sign_in(request)
        if self._needs_no_asking(request):
            return None
        if self._authorize is None:
            advice = (
                "That is not this dashboard's token. It may have been restarted with a new one."
                if token or "authorization" in request.headers
                else "This dashboard needs its token. Open it with ?token=... in the address,"
                " or send the header Authorization: Bearer ..."
            )
            raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})
        answer = await self._ask(request)
        if isinstance(answer, Response):
            if request.method == "POST" and "location" in answer.headers:
                answer.status_code = 303  # or the browser would post the form to the sign-in page
                responses.tell(request, answer, "You had to sign in, so nothing was changed.")
            return answer
        if not answer:
            raise HTTPException(403, "You are not allowed to do this.")
        return None

    async def may_change(self, request: Request) -> bool:
        """Whether to show buttons: `authorize` is asked about the same request as a POST."""
        if self._read_only or self._needs_no_asking(request):
            return not self._read_only
        try:
            answer = await self._ask(Request({**request.scope, "method": "POST"}, _no_body))
        except HTTPException:
            return False
        return bool(answer) and not isinstance(answer, Response)

    def _needs_no_asking(self, request: Request) -> bool:
        return (
            self._allow_anyone
            or self._has_bearer(request)
            or _same(request.cookies.get(_cookie(request)), self._session)
        )

    async def _ask(self, request: Request) -> bool | Response:
        assert self._authorize
        answer = await run_in_threadpool(self._authorize, request)
        return await answer if inspect.isawaitable(answer) else answer

    def check_change(self, request: Request) -> None:
        """A browser says where a request comes from, and a page cannot make it lie.

        A request that does not say must be one that no HTML form can send.
        """
        if self._read_only:
            raise HTTPException(403, "This dashboard is read-only.")
        if site := request.headers.get("sec-fetch-site"):
            trusted = site == "same-origin"
        elif origin := request.headers.get("origin"):
            trusted = origin.partition("://")[2] == request.headers.get("host")
        else:
            trusted = requests.is_json(request) or self._has_bearer(request)
        if not trusted:
            raise HTTPException(
                403,
                "A change must come from the dashboard's own pages,"
                " or from a script that sends Content-Type: application/json.",
            )

    def _has_bearer(self, request: Request) -> bool:
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and _same(credentials, self._token)

    def _sign_in(self, request: Request) -> Response:
        """The redirect takes the token out of the address bar."""
        response = RedirectResponse(responses.address_of(request), 303)
        responses.set_cookie(request, response, _cookie(request), self._session or "")
        return response


async def _no_body() -> Message:
    return {"type": "http.request"}


def _same(given: str | None, secret: str | None) -> bool:
    return bool(given and secret and hmac.compare_digest(given.encode(), secret.encode()))


def _cookie(request: Request) -> str:
    """Cookies ignore ports, so two dashboards on one host would sign each other out."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"queue_runtime_session{port if port.isascii() and port.isdigit() else ''}"


class SecurityHeaders:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                is_static = "etag" in headers
                headers["Cache-Control"] = "no-cache" if is_static else "no-store"
            await send(message)

        await self._app(scope, receive, send_with_headers)
