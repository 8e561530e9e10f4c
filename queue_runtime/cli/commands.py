"""What all commands share: `--url`, `--json`, async bodies, ports and one-line errors."""

import asyncio
import contextlib
import inspect
import os
import re
import socket
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any

import click

from queue_runtime import QueueError, Runtime
from queue_runtime.cli.apps import load_runtime
from queue_runtime.cli.terminal import clean
from queue_runtime.driver import redact

PORT = click.IntRange(0, 65535)


def host_app() -> str | None:
    """The application whose own command line this is, as with Django's `manage.py queue`."""
    app: str | None = click.get_current_context().obj
    return app


app_option = click.option(
    "--app",
    default=host_app,
    metavar="MODULE:RUNTIME",
    help="The application, so that its tasks' options and validation apply.",
)


def given_url() -> str | None:
    return click.get_current_context().meta.get("queue_runtime.url")


def wants_json() -> bool:
    return bool(click.get_current_context().meta.get("queue_runtime.json"))


def plain_runtime(*, migrate: bool = False) -> Runtime[Any]:
    """A runtime for a command that needs no tasks."""
    if (app := host_app()) and not given_url():
        return load_runtime(app)
    if not (given_url() or os.environ.get("QUEUE_RUNTIME_URL")):
        raise click.UsageError("no database: give --url, or set QUEUE_RUNTIME_URL")
    return Runtime(given_url(), migrate=migrate)


def opened(app: str | None = None) -> AbstractAsyncContextManager[Runtime[Any]]:
    """The runtime, open on a database that already has the schema."""
    runtime = load_runtime(app) if app else plain_runtime()
    return runtime.open(given_url(), migrate=False)


@contextlib.contextmanager
def binding(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise click.ClickException(f"cannot listen on {host} port {port}: {cause}") from None


def listen(host: str, port: int) -> socket.socket:
    with binding(host, port):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)


def _remember(context: click.Context, option: click.Parameter, value: object) -> None:
    """`meta` is shared by a command and its groups, so the option works at any level."""
    if value == "":  # an unset shell variable must not select some other database
        raise click.BadParameter("it is empty")
    if value:
        context.meta[f"queue_runtime.{option.name}"] = value


class Command(click.Command):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        shared: dict[str, Any] = {"expose_value": False, "callback": _remember}
        self.params += [
            click.Option(
                ["--url"], metavar="URL", help="The database [env: QUEUE_RUNTIME_URL].", **shared
            ),
            click.Option(["--json"], is_flag=True, help="Print JSON, for scripts.", **shared),
        ]

    def invoke(self, ctx: click.Context) -> Any:
        try:
            result = super().invoke(ctx)
            return asyncio.run(result) if inspect.iscoroutine(result) else result
        except QueueError as error:
            raise click.ClickException(_one_line(str(error))) from None
        except click.ClickException as error:
            error.message = _one_line(error.message)  # type: ignore[misc]
            raise


class Group(Command, click.Group):
    """With `invoke_without_command`, the group alone runs its `list`."""

    command_class = Command

    def invoke(self, ctx: click.Context) -> Any:
        result = super().invoke(ctx)
        if self.invoke_without_command and ctx.invoked_subcommand is None:
            listing = self.commands["list"]
            with listing.make_context("list", [], parent=ctx) as context:
                return listing.invoke(context)
        return result


_MAY_HOLD_A_PASSWORD = re.compile(r"(?is)\b\w+://\S+|password\s*=(?!\s*\*\*\*).*")


def _one_line(message: str) -> str:
    if message.startswith("Usage:"):  # click shows a bare group's help as an error
        return message
    return clean(_MAY_HOLD_A_PASSWORD.sub(lambda found: redact(found[0]), message))
