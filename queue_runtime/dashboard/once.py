"""A form that is sent twice acts once, even if two processes are sent it.

Its key is taken before the action, and the answer stored after it. So an action that is cut short
is not repeated, and whoever asks again is told that nobody knows how it ended.
"""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any

import msgspec
from starlette.requests import Request

from queue_runtime import DatabaseUnavailable, InvalidInput, QueueError, Runtime
from queue_runtime.dashboard import requests
from queue_runtime.dashboard.responses import Done

KEPT = timedelta(days=1)
PATIENCE = 10
"""The seconds for which a repeat waits for the first request's answer."""


def key_of(request: Request, given: object) -> str | None:
    """A page has a new `once` each time it is drawn, which all of its forms share."""
    token = requests.form_of(request).get("once") or request.headers.get("idempotency-key")
    if not token:
        return None
    asked = ascii((token, requests.path_of(request), given))
    return f"dashboard {hashlib.sha256(asked.encode()).hexdigest()}"


async def run(runtime: Runtime[Any], key: str, act: Callable[[], Awaitable[Done]]) -> Done:
    entries, answer = runtime.entries, f"{key} answer"
    sender, deadline = secrets.token_hex(8), time.monotonic() + PATIENCE
    while await entries.add(key, sender, "", keep=KEPT) > 1:
        if stored := (await entries.get([answer])).get(answer):
            done = msgspec.json.decode(stored, type=Done)
            return done._replace(message=f"{done.message} The form was sent twice, and acted once.")
        if time.monotonic() > deadline:
            raise DatabaseUnavailable(
                "this was sent before, and is still under way or was cut short"
            )
        await asyncio.sleep(0.1)
    try:
        done = await act()
    except QueueError as refusal:
        if not isinstance(refusal, DatabaseUnavailable):
            await entries.delete([key])
        raise
    try:
        await entries.put(answer, msgspec.json.encode(done).decode(), keep=KEPT)
    except InvalidInput:  # its data is larger than a payload may be
        await entries.put(answer, msgspec.json.encode(done._replace(data={})).decode(), keep=KEPT)
    return done
