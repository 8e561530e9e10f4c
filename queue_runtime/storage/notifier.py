"""Passing announcements to those in this process who wait for them."""

import secrets
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import msgspec

from queue_runtime.model.payloads import read
from queue_runtime.storage.effects import Topic

_MAX_MESSAGE_BYTES = 7000


class Notifier:
    """Announcements are hints. Whoever subscribes also polls."""

    def __init__(self) -> None:
        self.id = secrets.token_hex(6)
        self._subscribers: dict[str, list[Callable[[], None]]] = {}

    @contextmanager
    def subscribed(self, topic: str, callback: Callable[[], None]) -> Iterator[None]:
        self._subscribers.setdefault(topic, []).append(callback)
        try:
            yield
        finally:
            self._subscribers[topic].remove(callback)

    def publish(self, topics: Collection[str]) -> None:
        for topic in self._subscribers if Topic.ANYTHING in topics else topics:
            for callback in self._subscribers.get(topic, ()):
                callback()

    def receive(self, message: str | None) -> None:
        """From the driver. Our own messages were already published when they committed."""
        sender, topics = read(message, tuple[str, list[str]], ("", [Topic.ANYTHING]))
        if sender != self.id:
            self.publish(topics)


def message_of(sender: str, topics: Collection[str]) -> str:
    message = msgspec.json.encode((sender, list(topics)))
    if len(message) > _MAX_MESSAGE_BYTES:
        return message_of(sender, [Topic.ANYTHING])
    return message.decode()
