"""Chords, for the result backend.

A chord's parts are the members of one entry, so a part that runs twice is counted once. The part
that completes the count sends the body, and nothing polls.
"""

import base64
import logging
import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any

from celery import Celery, states
from celery.backends.base import KeyValueStoreBackend
from celery.canvas import maybe_signature
from celery.exceptions import ChordError
from celery.result import GroupResult, allow_join_result, result_from_tuple
from celery.utils.functional import _regen

from queue_runtime import Runtime
from queue_runtime.celery.broker import at_most_once, current_run, given_tx, patiently, write

logger = logging.getLogger("queue_runtime")

CHORD_KEEP = 30 * 86400
"""A chord is forgotten this long after a part of it last returned."""


class ChordBackend(KeyValueStoreBackend):
    def __init__(self, app: Celery, runtime: Runtime[Any]) -> None:
        super().__init__(app, url="queue-runtime://")
        self._entries = runtime.entries

    def _chord_keys(self, group_id: str) -> "_ChordKeys":
        return _ChordKeys(self.get_key_for_chord(group_id))

    def key_of_size(self, group_id: str) -> str:
        return self._chord_keys(group_id).size

    def _put_for_chord(self, key: str, value: str | bytes) -> None:
        put = self._entries.put_sync
        write(partial(put, key, text_of(value), keep=CHORD_KEEP, tx=given_tx.get()))

    def apply_chord(self, header_result_args: Sequence[Any], body: Any, **_: Any) -> None:
        group_id, results = header_result_args
        keys = self._chord_keys(group_id)
        write(partial(self._entries.delete_sync, keys.all, tx=given_tx.get()))
        if not isinstance(results, _regen) and any(isinstance(r, GroupResult) for r in results):
            # The body is given a nested list, whose shape the parts alone do not tell.
            header = self.app.GroupResult(group_id, results)
            self._put_for_chord(keys.shape, self.encode(header.as_tuple()))

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        """Celery calls this before it sends the last part. One chord may be applied many times."""
        self._put_for_chord(self._chord_keys(group_id).size, f"{chord_size} {uuid.uuid4().hex}")

    def add_to_chord(self, group_id: str, result: Any) -> None:
        add = partial(self._entries.add_sync, keep=CHORD_KEEP)
        patiently(partial(add, self._chord_keys(group_id).added, str(result.id), ""))

    def on_chord_part_return(self, request: Any, state: str, result: Any, **_: Any) -> None:
        if not (request.group and request.id):
            return
        keys = self._chord_keys(request.group)
        part = text_of(self.encode([request.group_index, state, self.encode_result(result, state)]))
        add = partial(self._entries.add_sync, keys.parts, str(request.id), part, keep=CHORD_KEEP)
        returned = patiently(add)
        run = current_run.get()
        is_running = run and run.message.id == str(request.id)
        if run and is_running and run.chord_size and returned < _size_of(run.chord_size)[0]:
            return
        found = patiently(partial(self._entries.get_sync, [keys.size, keys.added]))
        if keys.size in found:
            size, application = _size_of(found[keys.size])
            if returned == size + int(found.get(keys.added, 0)):
                self._end_chord(keys, maybe_signature(request.chord, app=self.app), application)

    def _end_chord(self, keys: "_ChordKeys", body: Any, application: str) -> None:
        """A chord that fails is kept, so that retrying its dead letters still runs its body."""
        try:
            results = self._chord_results(keys)
            with at_most_once(f"chord:{application}"):
                body.delay(results)
        except Exception as cause:
            logger.error("the body of a chord cannot run: %r", cause)
            if self.get(keys.failed) is None:
                error = cause if isinstance(cause, ChordError) else ChordError(repr(cause))
                self.chord_error_from_stack(body, error)
                self._put_for_chord(keys.failed, "")
        else:
            patiently(partial(self._entries.delete_sync, keys.all))

    def _chord_results(self, keys: "_ChordKeys") -> list[Any]:
        members = patiently(partial(self._entries.members_sync, keys.parts))
        parts = [(id, *self.decode(payload_of(part))) for id, part in members.items()]
        for id, _, state, result in parts:
            if state in states.PROPAGATE_STATES:
                cause = self.exception_to_python(result)
                raise ChordError(f"Dependency {id} raised {cause!r}") from cause
        if shape := self.get(keys.shape):
            header = result_from_tuple(self.decode(shape), self.app)
            with allow_join_result():
                return list(header.get(timeout=self.app.conf.result_chord_join_timeout))
        parts.sort(key=lambda part: float("inf") if part[1] is None else part[1])
        return [result for *_, result in parts]


class _ChordKeys:
    def __init__(self, chord: str) -> None:
        self.all = [f"{chord}.{name}" for name in ("parts", "size", "added", "shape", "failed")]
        self.parts, self.size, self.added, self.shape, self.failed = self.all


def _size_of(entry: str) -> tuple[int, str]:
    """How many parts a chord has, and which of its applications this is."""
    size, application = str(payload_of(entry)).split()
    return int(size), application


def text_of(payload: str | bytes) -> str:
    """An entry holds text, and some serializers give bytes."""
    if isinstance(payload, str):
        return f"text:{payload}"
    return f"base64:{base64.b64encode(payload).decode()}"


def payload_of(text: str) -> str | bytes:
    form, _, rest = text.partition(":")
    return rest if form == "text" else base64.b64decode(rest)
