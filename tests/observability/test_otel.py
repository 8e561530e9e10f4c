import asyncio
import importlib
import sys

import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import messaging_attributes as conventions
from opentelemetry.trace import NoOpTracerProvider, SpanKind, StatusCode

from queue_runtime import Call, Constant, Context, Snooze
from queue_runtime.otel import Tracing
from queue_runtime.testing import harness


class Traces:
    def __init__(self):
        self._exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.span = self.provider.get_tracer("shop").start_as_current_span

    def named(self, prefix=""):
        return [s for s in self._exporter.get_finished_spans() if s.name.startswith(prefix)]


@pytest.fixture
def traces():
    return Traces()


@pytest.fixture
async def t(db, traces):
    async with harness(db.runtime(middleware=[Tracing(traces.provider)]), db.url) as t:
        yield t


async def test_an_attempt_continues_the_trace_that_enqueued_it(t, traces):
    @t.runtime.task(queue="mail")
    def send():
        with traces.span("smtp"):
            return baggage.get_baggage("tenant")

    token = context.attach(baggage.set_baggage("tenant", "north"))
    with traces.span("request"):
        handle = await send.using(headers={"mine": "kept"}).enqueue()
    context.detach(token)
    with traces.span("worker start-up"):
        await t.drain()

    chain = [traces.named(name)[0] for name in ("request", "create mail", "process mail", "smtp")]
    assert [s.parent.span_id for s in chain[1:]] == [s.context.span_id for s in chain[:-1]]
    _, producer, consumer, _ = chain
    assert (producer.kind, consumer.kind) == (SpanKind.PRODUCER, SpanKind.CONSUMER)
    assert dict(consumer.attributes) == {
        "messaging.system": "queue_runtime",
        "messaging.system.name": "queue_runtime",
        "messaging.client.id": (await handle.job()).attempted_by[0],
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": "mail",
        "messaging.message.id": "1",
        "queue_runtime.job.kind": "send",
        "queue_runtime.job.attempt": 1,
    }
    job = await handle.job()
    assert (job.result, job.metadata, job.headers["mine"]) == ("north", {}, "kept")


async def test_names_follow_the_published_messaging_conventions(t, traces):
    @t.runtime.batch(size=2)
    async def index(items: list[int]): ...

    await t.runtime.enqueue_many(map(index.call, range(3)))
    await t.drain()
    known = {value for name, value in vars(conventions).items() if name.startswith("MESSAGING_")}
    assert len(traces.named()) == 5
    for span in traces.named():
        attributes = span.attributes
        assert {name for name in attributes if not name.startswith("queue_runtime.")} <= known
        conventions.MessagingOperationTypeValues(attributes[conventions.MESSAGING_OPERATION_TYPE])
        assert span.name == f"{attributes[conventions.MESSAGING_OPERATION_NAME]} default"


async def test_a_whole_tree_is_one_trace_and_suspending_is_no_error(t, traces):
    @t.runtime.task
    async def leaf(): ...

    @t.runtime.task(context=True)
    async def root(ctx: Context):
        await ctx.gather("more", [leaf.call()])

    await t.runtime.enqueue(root.call().with_children(leaf.call(), leaf.call()))
    await t.drain()
    assert (len(traces.named("create")), len(traces.named("process"))) == (4, 5)
    assert len({span.context.trace_id for span in traces.named()}) == 1
    assert {span.status.status_code for span in traces.named()} == {StatusCode.UNSET}


async def test_one_trace_spans_a_flows_waits(t, traces):
    @t.runtime.task(context=True)
    async def flow(ctx: Context) -> None:
        await ctx.sleep("rest", 86400)
        await ctx.wait("go")

    handle = await flow.enqueue()
    await t.drain()
    await t.advance(86400)
    await t.drain()
    with traces.span("the approver's request"):
        await handle.signal("go")
    await t.drain()
    spans = [*traces.named("create"), *traces.named("process")]
    assert len(spans) == 4 and len({span.context.trace_id for span in spans}) == 1
    assert all(span.status.is_ok for span in spans)


async def test_errors_and_timeouts_are_recorded_but_a_snooze_is_not_one(t, traces):
    @t.runtime.task(queue="a")
    async def fails():
        raise KeyError("sku")

    @t.runtime.task(queue="b")
    async def snoozes():
        raise Snooze(60)

    @t.runtime.task(queue="c", timeout=0.01)
    async def hangs():
        await asyncio.Future()

    await t.runtime.enqueue_many([fails.call(), snoozes.call(), hangs.call()])
    await t.drain(raise_errors=False)
    failed, snoozed, hung = (traces.named(f"process {queue}")[0] for queue in "abc")
    assert (failed.attributes["error.type"], failed.events[0].name) == ("KeyError", "exception")
    assert [span.status.is_ok for span in (failed, snoozed, hung)] == [False, True, False]


async def test_a_batch_links_to_each_of_its_jobs(t, traces):
    @t.runtime.batch(size=10)
    async def index(items: list[int]): ...

    await t.runtime.enqueue_many(map(index.call, range(3)))
    await t.drain()
    (consumer,) = traces.named("process")
    assert (consumer.parent, consumer.attributes["messaging.batch.message_count"]) == (None, 3)
    producers = {span.context.span_id for span in traces.named("create")}
    assert {link.context.span_id for link in consumer.links} == producers


async def test_attempts_can_be_linked_traces_of_their_own(db, traces):
    runtime = db.runtime(middleware=[Tracing(traces.provider, continue_traces=False)])

    @runtime.task
    async def work(): ...

    await work.enqueue()
    await runtime.work(until_idle=True)
    producer, consumer = traces.named()
    assert consumer.context.trace_id != producer.context.trace_id
    assert consumer.links[0].context.span_id == producer.context.span_id


async def test_a_job_with_no_usable_context_starts_a_trace(t, db, traces):
    @t.runtime.task
    async def work(): ...

    await db.runtime().enqueue(Call("work", headers={"traceparent": "nonsense"}))
    await t.advance(3600)
    with traces.span("worker start-up"):
        await t.drain()
    (consumer,) = traces.named("process")
    assert (consumer.parent, list(consumer.links)) == (None, [])


async def test_nothing_is_stored_while_tracing_is_off(db):
    runtime = db.runtime(middleware=[Tracing(NoOpTracerProvider())])
    assert (await (await runtime.enqueue(Call("work"))).job()).headers == {}


@pytest.mark.parametrize(
    ("extra", "library"), [("otel", "opentelemetry"), ("prometheus", "prometheus_client")]
)
def test_a_missing_extra_says_what_to_install(monkeypatch, extra, library):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"queue_runtime.{extra}", raising=False)
    with pytest.raises(ImportError, match=f'pip install "{library.replace("_", "-")}[^ ]*"$'):
        importlib.import_module(f"queue_runtime.{extra}")


@pytest.mark.parametrize("blocks", [False, True])
async def test_each_try_of_a_step_has_a_span_and_a_replay_has_none(t, traces, blocks):
    def charge() -> None:
        with traces.span("bank"):
            assert len(traces.named("bank")) == 1

    async def awaiting(ctx: Context) -> None:
        await ctx.using(backoff=Constant(0)).step("charge", charge)
        await ctx.sleep("rest", 1)

    def blocking(ctx: Context) -> None:
        ctx.using(backoff=Constant(0)).step_sync("charge", charge)
        ctx.sleep_sync("rest", 1)

    await t.runtime.task(blocking if blocks else awaiting, context=True).enqueue()
    for _ in range(2):
        await t.drain()
        await t.advance(1)
    steps, runs = traces.named("step charge"), traces.named("process")
    assert [span.status.status_code for span in steps] == [StatusCode.ERROR, StatusCode.UNSET]
    assert [bank.parent.span_id for bank in traces.named("bank")] == [
        s.context.span_id for s in steps
    ]
    assert steps[0].parent.span_id == runs[0].context.span_id and len(runs) > 1
