"""Holding itself, with jobs that are marked as new and use nothing else."""

from datetime import timedelta

from queue_runtime import Call, Reason
from queue_runtime.model.options import Options
from tests.support.waiting import soon


def marked(value=None, **options):
    """A call of `echo`, with the mark that every new feature puts on its jobs."""
    call = Call("echo", {"value": value}, **options)
    call._options = Options({**call._options.columns, "format": 2})
    return call


async def use(runtime):
    due = await runtime.database.now() + timedelta(days=1)
    plain = await runtime.enqueue(marked("plain"))
    delayed = await runtime.enqueue(marked(run_at=due))
    first = await runtime.enqueue(marked("first", group="held"))
    second = await runtime.enqueue(Call("echo", {"value": "second"}, group="held"))
    parent = await runtime.enqueue(marked("parent").with_children([marked("child")]))
    assert (await delayed.job()).run_at == due

    yield [plain, delayed, parent]

    for handle, value in {plain: "plain", second: "second", parent: "parent"}.items():
        assert await soon(handle.result()) == value
    assert (await first.job()).finalized_at <= (await second.job()).attempted_at
    (child,) = await runtime.jobs.list(parent_id=parent.id)
    assert child.finalized_at <= (await parent.job()).attempted_at
    assert (await delayed.job()).run_at == due
    assert (await runtime.jobs.explain(delayed.id)).reason == Reason.NOT_DUE
