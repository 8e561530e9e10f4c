"""Handlers with undos that a child process can import. They report through files."""

import time
from pathlib import Path

from queue_runtime import Call, Context


def charge(folder: str) -> int:
    Path(folder, "begun").touch()
    while not Path(folder, "go on").exists():
        time.sleep(0.01)
    return 7


def order(ctx: Context, folder: str) -> None:
    undo = lambda amount: Call("refund", {"amount": amount})  # noqa: E731
    ctx.using(undo=undo).step_sync("charge", charge, folder)
    while not ctx.cancelled:
        time.sleep(0.01)


def key(ctx: Context) -> str:
    return ctx.idempotency_key("charge")
