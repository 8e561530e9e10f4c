"""`max_payload` holds for metadata after a merge, whoever makes it."""

import pytest

from queue_runtime import Call, Context, InvalidInput

PART = "x" * 400


@pytest.fixture
async def runtime(db):
    async with db.runtime(max_payload=1000) as runtime:
        yield runtime


async def test_an_update_of_a_job_is_refused(runtime):
    handle = await runtime.enqueue(Call("any", metadata={"a": PART}))
    await runtime.jobs.update(handle.id, metadata={"b": PART})
    with pytest.raises(InvalidInput, match=r"metadata.*1,?000"):
        await runtime.jobs.update(handle.id, metadata={"c": PART})

    assert (await runtime.jobs.update(handle.id, metadata={"b": "y" * 400})).metadata.keys() == {
        "a",
        "b",
    }


async def test_an_update_of_a_queue_is_refused(runtime):
    await runtime.queues.update("default", metadata={"a": PART, "b": PART})
    with pytest.raises(InvalidInput, match=r"metadata.*1,?000"):
        await runtime.queues.update("default", metadata={"c": PART})


async def test_a_handler_is_refused(runtime):
    @runtime.task(context=True, max_attempts=1)
    async def note(ctx: Context) -> None:
        await ctx.update_metadata(b=PART)
        await ctx.update_metadata(c=PART)

    handle = await note.using(metadata={"a": PART}).enqueue()
    await runtime.work(until_idle=True)

    job = await handle.job()
    assert job.metadata.keys() == {"a", "b"}
    assert job.errors[0].message.startswith("InvalidInput: metadata")
