"""Listening on a port, or saying why not."""

import contextlib
import socket
from collections.abc import Iterator

import click

PORT = click.IntRange(0, 65535)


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
