"""A Celery message as a job: its arguments, its queue, its priority and its time.

The job's `args` and `kwargs` are the task's, so that people can read, search and correct them. Its
third argument, `celery`, is the envelope: the rest of the message. A body that is not plain JSON
stays in the envelope as Celery's serializer made it.
"""

import base64
import json
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import msgspec
from celery import Celery
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu.common import Broadcast
from kombu.message import Message as KombuMessage
from kombu.serialization import registry
from kombu.transport.virtual.exchange import TopicExchange
from kombu.utils import json as kombu_json

from queue_runtime import Call, InvalidInput, Job

JSON = "application/json"
REPORT_END = "celery.report_end"
"""The task that tells Celery of a job that has ended without its knowledge."""
_NO_CANVAS = {"callbacks": None, "errbacks": None, "chain": None, "chord": None}
_USUAL_FIELDS = {"content_type": JSON, "content_encoding": "utf-8", "exchange": "", "decoded": None}
_TYPE_MARK = b'"__type__"'
"""What kombu's JSON has for a UUID, a time and the like."""
_LOWEST_FIRST = ("redis", "rediss", "sentinel")
"""On these brokers priority 0 is the most urgent. On the others it is the least."""


def _usual_headers(kind: str) -> dict[str, Any]:
    """An envelope leaves these out, so that it shows what is special about its message."""
    return {
        "lang": "py",
        "task": kind,
        "shadow": None,
        "eta": None,
        "expires": None,
        "group": None,
        "group_index": None,
        "retries": 0,
        "timelimit": [None, None],
        "parent_id": None,
        "kwargsrepr": "{}",
        "replaced_task_nesting": 0,
        "stamped_headers": None,
        "stamps": {},
    }


def _unusual(given: Mapping[str, Any], usual: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if key not in usual or value != usual[key]}


@dataclass
class Message:
    """What Celery hands to a broker."""

    body: str | bytes
    headers: dict[str, Any]
    properties: dict[str, Any] = field(default_factory=dict)
    content_type: str = JSON
    content_encoding: str = "utf-8"
    exchange: str = ""
    routing_key: str = ""
    decoded: list[Any] | None = None
    """The body as plain JSON values, if that is all there is to it."""

    @classmethod
    def of_job(cls, job: Job, arguments: Mapping[str, Any] | None = None) -> "Message":
        """A job that Celery did not send has no id, and may have no envelope at all."""
        arguments = job.args if arguments is None else arguments
        stored, given = (
            arguments.get("celery"),
            [arguments.get("args", []), arguments.get("kwargs", {})],
        )
        body: str | bytes
        if isinstance(stored, str):
            envelope = kombu_json.loads(stored)
            body = base64.b64decode(envelope.pop("body"))
        elif stored:
            envelope = dict(stored)
            decoded = [*given, envelope.pop("canvas", None) or dict(_NO_CANVAS)]
            if _TYPE_MARK in (text := msgspec.json.encode(envelope)):
                envelope = kombu_json.loads(text)
            if _TYPE_MARK not in (body := msgspec.json.encode(decoded)):
                envelope["decoded"] = decoded
        else:
            envelope, body = {}, kombu_json.dumps([*given, _NO_CANVAS])
        envelope["headers"] = _usual_headers(job.kind) | envelope.get("headers", {})
        message = cls(body, **{"routing_key": job.queue, **envelope})
        if not message.headers.get("id"):
            made = uuid.uuid5(uuid.NAMESPACE_OID, f"{job.id} {job.created_at.timestamp()}")
            id = _tagged_id(job) or str(made)  # new arguments may have replaced the envelope
            message.headers.update(id=id, root_id=id)
            message.properties = {**message.properties, "correlation_id": id}
        return message

    @property
    def id(self) -> str:
        return str(self.headers["id"])

    @property
    def time_limits(self) -> tuple[float | None, float | None]:
        """The hard one, and the soft one."""
        hard, soft = self.headers.get("timelimit") or (None, None)
        return hard, soft

    def eta(self, app: Celery) -> datetime | None:
        eta = self.headers.get("eta")
        return maybe_make_aware(maybe_iso8601(eta), app.timezone) if eta else None

    def repeats(self, other: "Message") -> bool:
        """Whether a job that was made for the one could serve the other."""

        def essentials(message: Message) -> object:
            is_json = message.content_type == JSON and "compression" not in message.headers
            body = json.loads(message.body) if is_json else message.body
            priority = message.properties.get("priority") or 0
            return body, message.exchange, message.routing_key, priority, message.time_limits

        return essentials(self) == essentials(other)

    def for_kombu(self, accept: set[str], *, redelivered: bool) -> KombuMessage:
        """It refuses to decode a body whose type is not in `accept`."""
        route = {"exchange": self.exchange, "routing_key": self.routing_key}
        message = KombuMessage(
            self.body,
            content_type=self.content_type,
            content_encoding=self.content_encoding,
            headers=self.headers,
            properties=self.properties,
            delivery_info={**route, "redelivered": redelivered},
            accept=accept,
        )
        if JSON in accept and registry._decoders.get(JSON) is kombu_json.loads:
            message._decoded_cache = self.decoded
        return message

    def calls(self, app: Celery, **options: Any) -> list[Call[Any]]:
        """One for each queue that the message is routed to."""
        options["on_incomplete"] = REPORT_END
        options["priority"] = _priority(app, self.properties.get("priority"))
        if eta := self.eta(app):
            options["run_at"] = eta
        if hard_limit := self.time_limits[0]:
            options["timeout"] = hard_limit
        if self.headers["id"]:
            options["tags"] = [tag_of(self.id)]
        queues = queues_of(app, self.exchange, self.routing_key)
        return [self._call({**options, "queue": queue}) for queue in queues]

    def _call(self, options: Mapping[str, Any]) -> Call[Any]:
        kind, envelope = self.headers["task"], _unusual(vars(self), _USUAL_FIELDS)
        envelope["headers"] = _unusual(self.headers, _usual_headers(kind))
        body = envelope.pop("body")
        # An application gives its own `argsrepr` to keep the real arguments from people's eyes.
        # The body has those of the tasks that follow this one.
        is_secret = self.properties.get("argsrepr") or self.properties.get("kwargsrepr")
        is_secret = is_secret or ('argsrepr"' if isinstance(body, str) else b'argsrepr"') in body
        if self.content_type == JSON and "compression" not in self.headers and not is_secret:
            try:
                args, kwargs, canvas = msgspec.json.decode(body)
                readable = msgspec.json.decode(kombu_json.dumps(envelope))
                if canvas != _NO_CANVAS:
                    readable["canvas"] = canvas
                return Call(kind, {"args": args, "kwargs": kwargs, "celery": readable}, **options)
            except (msgspec.DecodeError, InvalidInput):
                pass  # Celery's JSON also has NaN, lone surrogates, and nesting of any depth
        raw = body.encode(self.content_encoding) if isinstance(body, str) else body
        envelope["body"] = base64.b64encode(raw).decode()
        return Call(kind, {"celery": kombu_json.dumps(envelope)}, **options)


def tag_of(task_id: str) -> str:
    return f"celery:{task_id}"


def was_sent_by_celery(job: Job) -> bool:
    return _tagged_id(job) is not None


def _tagged_id(job: Job) -> str | None:
    prefix = tag_of("")
    return next((tag.removeprefix(prefix) for tag in job.tags if tag.startswith(prefix)), None)


def _priority(app: Celery, given: int | None) -> int:
    scheme = str(app.conf.broker_write_url or "").partition(":")[0].partition("+")[0]
    return int(given or 0) if scheme in _LOWEST_FIRST else -int(given or 0)


def queues_of(app: Celery, exchange: str, routing_key: str) -> list[str]:
    """The queues that an AMQP broker would deliver to, given the bindings in `task_queues`."""
    if not exchange:
        return [routing_key]
    found = []
    for queue in list(app.amqp.queues.values()):
        for binding in queue.bindings or [queue]:
            if binding.exchange is None or binding.exchange.name != exchange:
                continue
            if isinstance(queue, Broadcast):
                raise InvalidInput(
                    f"{exchange!r} is a broadcast queue, and a job runs on one worker only;"
                    " route the task to an ordinary queue"
                )
            if _matches(binding.exchange.type, binding.routing_key, routing_key):
                found.append(queue.name)
    if not found:
        raise InvalidInput(
            f"no queue in task_queues is bound to exchange {exchange!r} with routing key"
            f" {routing_key!r}, so the task would be lost"
        )
    return list(dict.fromkeys(found))


def _matches(exchange_type: str, bound_key: str, routing_key: str) -> bool:
    if exchange_type == "topic":
        topic = TopicExchange(None)
        return bool(topic._match(topic.key_to_pattern(bound_key), routing_key))
    return exchange_type == "fanout" or (exchange_type == "direct" and bound_key == routing_key)


def route_of(app: Celery, options: Mapping[str, Any]) -> tuple[str, str]:
    """The exchange and the routing key, from what Celery's router gives."""
    queue, exchange, key = options.get("queue"), options.get("exchange"), options.get("routing_key")
    if exchange and key:
        return getattr(exchange, "name", exchange), key
    queue = queue or app.amqp.default_queue
    if queue.exchange and queue.exchange.type != "direct":
        return queue.exchange.name, key or queue.routing_key
    return "", queue.name
