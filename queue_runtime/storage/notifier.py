"""Passing announcements to those in this process who wait for them."""

import secrets
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeAlias

import msgspec

from queue_runtime.arguments.payloads import read
from queue_runtime.storage.effects import Topic

_MAX_MESSAGE_BYTES = 7000

_Callback: TypeAlias = Callable[[], None]


class Notifier:
    """Announcements are hints. Whoever subscribes also polls."""

    def __init__(self) -> None:
        self.id = secrets.token_hex(6)
        self._subscribers: dict[str, list[tuple[_Callback, _Callback]]] = {}

    @contextmanager
    def subscribed(
        self, topic: str, callback: _Callback, from_afar: _Callback | None = None
    ) -> Iterator[None]:
        """If given, `from_afar` is called instead when another process has named the topic.

        A subscriber to `Topic.ANYTHING` hears every announcement.
        """
        self._subscribers.setdefault(topic, []).append(both := (callback, from_afar or callback))
        try:
            yield
        finally:
            self._subscribers[topic].remove(both)

    def publish(self, topics: Collection[str], *, from_afar: bool = False) -> None:
        if Topic.ANYTHING in topics:
            topics, from_afar = self._subscribers, False
        elif topics:
            topics = [*topics, Topic.ANYTHING]
        for topic in topics:
            for both in self._subscribers.get(topic, ()):
                both[from_afar]()

    def is_heard(self, topics: Collection[str]) -> bool:
        """From any thread: whether `publish` might call anyone."""
        return Topic.ANYTHING in topics or any(
            map(self._subscribers.get, [*topics, Topic.ANYTHING])
        )

    def receive(self, message: str | None) -> None:
        """From the driver. Our own messages were already published when they committed."""
        sender, topics = read(message, tuple[str, list[str]], ("", [Topic.ANYTHING]))
        if sender != self.id:
            self.publish(topics, from_afar=True)


def message_of(sender: str, topics: Collection[str]) -> str:
    message = msgspec.json.encode((sender, list(topics)))
    if len(message) > _MAX_MESSAGE_BYTES:
        return message_of(sender, [Topic.ANYTHING])
    return message.decode()
