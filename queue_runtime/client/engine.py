"""What a runtime's workers and its client calls have in common."""

from collections.abc import Iterable, Mapping
from typing import Any

from queue_runtime.client.events import Events
from queue_runtime.model.definition import Definition
from queue_runtime.model.new_jobs import Drafter
from queue_runtime.model.payloads import Codec
from queue_runtime.model.values import refuse
from queue_runtime.worker.middleware import Middleware


class Engine:
    def __init__(
        self,
        definitions: Mapping[str, Definition],
        middleware: Iterable[Middleware],
        max_payload: int,
    ) -> None:
        """`definitions` is by kind, aliases included, and grows as tasks are registered."""
        self.definitions = definitions
        self.max_payload = max_payload
        self._middleware = list(middleware)
        for one in self._middleware:
            if not isinstance(one, Middleware):
                raise refuse("middleware", "instances of Middleware subclasses", one)
        self.drafter = Drafter(definitions, max_payload, self._hooks("on_enqueue"))
        self.arounds = self._hooks("around")
        self.on_errors = self._hooks("on_error")
        self.events = Events()

    def _hooks(self, name: str) -> list[Any]:
        """Only those that are overridden, so that the others cost nothing."""
        default = getattr(Middleware, name)
        return [getattr(m, name) for m in self._middleware if getattr(type(m), name) is not default]

    def result_codec(self, kind: str) -> Codec | None:
        definition = self.definitions.get(kind)
        return definition.signature.result if definition else None
