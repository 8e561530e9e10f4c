"""OpenTelemetry spans for enqueueing and running jobs, by the messaging conventions."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from queue_runtime import Call, Cancel, Context, Job, Middleware, Snooze
from queue_runtime.errors import how_to_install

try:
    from opentelemetry import context, propagate, trace
except ModuleNotFoundError as error:
    raise ImportError(f"tracing needs a library: {how_to_install('otel')}") from error

__all__ = ["Tracing"]


class Tracing(Middleware):
    """A producer span for each enqueue, a consumer span for each attempt, and one for each step.

    An attempt continues the trace that enqueued its job. With `continue_traces=False` it starts
    a trace of its own, and only links to that one.
    """

    scope = ()

    def __init__(
        self, tracer_provider: trace.TracerProvider | None = None, *, continue_traces: bool = True
    ) -> None:
        self._tracer = trace.get_tracer("queue_runtime", tracer_provider=tracer_provider)
        self._continue_traces = continue_traces

    def on_enqueue(self, call: Call[Any]) -> Call[Any]:
        headers = call.headers
        # A child in a tree arrives with its parent's headers, which outrank the current span.
        parent = propagate.extract(headers, context.get_current())
        span = self._tracer.start_span(
            f"create {call.queue}",
            parent,
            trace.SpanKind.PRODUCER,
            _attributes("create", call.queue, call.kind),
        )
        propagate.inject(headers, trace.set_span_in_context(span, parent))
        span.end()
        return call.using(headers=headers) if headers else call

    async def around(self, ctx: Context[Any], call_next: Callable[..., Awaitable[Any]]) -> Any:
        jobs, job = ctx.jobs, ctx.job
        origins = [_stored_context(each.headers) for each in jobs]
        producers = [trace.get_current_span(origin).get_span_context() for origin in origins]
        attributes = _attributes("process", job.queue, job.kind)
        attributes["messaging.client.id"] = job.attempted_by[-1]
        if len(jobs) > 1:
            attributes["messaging.batch.message_count"] = len(jobs)
            parent = context.Context()
        else:
            attributes["messaging.message.id"] = str(job.id)
            attributes["queue_runtime.job.attempt"] = job.attempt
            parent = origins[0]
        if not self._continue_traces:
            parent = trace.set_span_in_context(trace.INVALID_SPAN, parent)
        links = [
            trace.Link(producer, {"messaging.message.id": str(each.id)})
            for each, producer in zip(jobs, producers, strict=True)
            if producer.is_valid
        ]
        span = self._tracer.start_span(
            f"process {job.queue}", parent, trace.SpanKind.CONSUMER, attributes, links
        )
        token = context.attach(trace.set_span_in_context(span, parent))
        try:
            return await call_next()
        except (Snooze, Cancel) as request:
            span.set_attribute("queue_runtime.job.verdict", type(request).__name__.lower())
            raise
        except (Exception, asyncio.CancelledError) as error:
            span.record_exception(error)
            span.set_attribute("error.type", type(error).__qualname__)
            span.set_status(trace.StatusCode.ERROR, str(error) or None)
            raise
        finally:
            context.detach(token)
            span.end()

    def in_step(self, job: Job, name: str) -> AbstractContextManager[Any]:
        attributes = {
            "messaging.message.id": str(job.id),
            "queue_runtime.job.kind": job.kind,
            "queue_runtime.step.name": name,
        }
        return self._tracer.start_as_current_span(f"step {name}", attributes=attributes)


def _stored_context(headers: Mapping[str, str]) -> context.Context:
    """On an empty context, since the worker may have been started inside some unrelated span."""
    return propagate.extract(headers, context.Context())


def _attributes(operation: str, queue: str, kind: str) -> dict[str, str | int]:
    return {
        "messaging.system.name": "queue_runtime",
        "messaging.system": "queue_runtime",  # the older name, which dashboards may still use
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": queue,
        "queue_runtime.job.kind": kind,
    }
