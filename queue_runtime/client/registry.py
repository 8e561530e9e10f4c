"""A runtime's tasks, middleware hooks and events, which its workers and its calls both use."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from queue_runtime.arguments.payloads import Codec
from queue_runtime.client.events import Events
from queue_runtime.model.definition import Definition
from queue_runtime.model.job import Job
from queue_runtime.model.new_jobs import JobBuilder
from queue_runtime.model.scope import Scope


@dataclass(repr=False, eq=False)
class Registry:
    """`definitions` is by kind, aliases included, and grows as tasks are registered."""

    definitions: Mapping[str, Definition]
    max_payload: int
    job_logs: int | None
    on_enqueue: list[Any]
    around: list[Any]
    in_thread: list[Callable[[], AbstractContextManager[Any]]]
    in_step: list[Callable[[Job, str], AbstractContextManager[Any]]]
    on_error: list[Any]
    scopes: list[tuple[str, ...] | None]

    def __post_init__(self) -> None:
        self.scope = Scope(self.scopes)
        self.builder = JobBuilder(self.definitions, self.max_payload, self.on_enqueue, self.scope)
        self.events = Events()
        self.open_transactions: Callable[[], list[object]] | None = None
        """A framework's connections that are in a transaction on the calling thread."""
        self.extensions: list[Any] = []
        self.overrides: dict[Callable[..., Any], Callable[..., Any]] = {}
        """What to call in place of a dependency."""

    def result_codec(self, kind: str) -> Codec | None:
        definition = self.definitions.get(kind)
        return definition.signature.result if definition else None
