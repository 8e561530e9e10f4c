"""`dashboard`."""

import asyncio
import contextlib
import secrets
import socket

import click

from queue_runtime import Runtime
from queue_runtime.cli.apps import load_app, require_extra
from queue_runtime.cli.commands import PORT, Command, app_option, given_url, listen, plain_runtime
from queue_runtime.cli.output import say


@click.command(cls=Command)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=PORT, default=8080, show_default=True, help="0 picks a free one.")
@click.option(
    "--token",
    envvar="QUEUE_RUNTIME_DASHBOARD_TOKEN",
    show_envvar=True,
    help="What signs people in. By default, a new one each time.",
)
@click.option("--read-only", is_flag=True, help="Refuse every change.")
@app_option
def dashboard(host: str, port: int, token: str | None, read_only: bool, app: str | None) -> None:
    """Serve the dashboard, and print its URL. That has the token only if it is a new one."""
    require_extra("dashboard", "jinja2", "starlette", "uvicorn")
    with listen(host, port) as listener, contextlib.suppress(KeyboardInterrupt):
        asyncio.run(_serve(listener, token, read_only, app))


async def _serve(
    listener: socket.socket, given: str | None, read_only: bool, app: str | None
) -> None:
    import uvicorn

    from queue_runtime.dashboard import create_app

    token = given or secrets.token_urlsafe(24)
    served = load_app(app, given_url()) if app else plain_runtime()
    async with contextlib.AsyncExitStack() as stack:
        if isinstance(served, Runtime):
            await stack.enter_async_context(served.open(given_url(), migrate=False))
        # No access log: the sign-in URL has the token in it.
        config = uvicorn.Config(
            create_app(served, token=token, read_only=read_only),
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=2,
        )
        host, port, *_ = listener.getsockname()
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        url = f"http://{address}/"
        if given:  # a service's output goes to its logs
            say({"url": url, "token": None}, f"Sign in to the dashboard at {url}?token=YOUR_TOKEN")
        else:
            url += f"?token={token}"
            say({"url": url, "token": token}, f"Sign in to the dashboard at {url}")
        await uvicorn.Server(config).serve([listener])
