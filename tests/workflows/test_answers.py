"""Finding the flows that wait for a signal, and answering one particular wait."""

import asyncio
import enum
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal

import msgspec
import pydantic
import pytest

from queue_runtime import Context, InvalidInput, JobStateError, SignalTimeout


@pytest.fixture
def expense(t):
    @t.runtime.task(context=True)
    async def expense(ctx: Context) -> list[str | None]:
        try:
            manager = await ctx.wait("manager", str, signal="approval", timeout=60)
        except SignalTimeout:
            manager = None
        return [manager, await ctx.wait("finance", str, signal="approval")]

    return expense


async def test_waiting_for_finds_those_that_still_lack_the_signal(t, expense):
    jobs = t.runtime.jobs
    waiting, cancelled, paused = await t.runtime.enqueue_many([expense.call()] * 3)
    await t.drain()
    await cancelled.cancel()
    await jobs.pause(paused.id)
    assert await jobs.ids(waiting_for="approval") == [waiting.id, paused.id]
    assert await jobs.count(waiting_for="manager") == 0
    assert await jobs.signal_many("approval", "yes", waiting_for="approval") == 2
    assert await jobs.signal_many("approval", "yes", waiting_for="approval") == 0
    await t.drain()
    ((wait,),) = (await jobs.waits(waiting_for="approval")).values()
    assert (wait.reason, wait.name, wait.wait) == ("signal", "approval", "finance")
    with pytest.raises(InvalidInput, match="sleeping"):
        await jobs.list(waits=["sleep"])


async def test_of_many_answers_at_once_one_is_sent(t, expense):
    job = await expense.enqueue()
    await t.drain()
    answers = (t.runtime.jobs.answer(job.id, "manager", str(n)) for n in range(8))
    results = await asyncio.gather(*answers, return_exceptions=True)
    assert sum(isinstance(result, JobStateError) for result in results) == 7
    await t.drain()
    assert await t.runtime.jobs.count(waiting_for="approval") == 1


async def test_an_answer_is_refused_early_and_late(t, expense):
    job = await expense.enqueue()
    await t.drain()
    with pytest.raises(JobStateError, match="is not waiting in 'finance'"):
        await t.runtime.jobs.answer(job.id, "finance", "yes")
    await t.advance(60)
    for _ in range(2):
        with pytest.raises(JobStateError, match="timed out in 'manager'"):
            await t.runtime.jobs.answer(job.id, "manager", "yes")
        await t.drain()


async def test_an_answer_whose_wait_loses_a_race_goes_to_no_other(t):
    @t.runtime.task(context=True)
    async def flow(ctx: Context) -> None:
        waits = [ctx.wait("manager", signal="approval"), ctx.wait("withdrawn")]
        _, (loser,) = await asyncio.wait(
            map(asyncio.ensure_future, waits), return_when="FIRST_COMPLETED"
        )
        loser.cancel()
        await ctx.wait("finance", signal="approval")

    job = await flow.enqueue()
    await t.drain()
    await job.signal("withdrawn")
    await t.advance(1)
    await t.runtime.jobs.answer(job.id, "manager", "yes")
    await t.drain()
    assert "in 'finance'" in str(await t.runtime.jobs.explain(job.id))


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Node:
    size: Annotated[int, msgspec.Meta(ge=1)]
    below: "list[Node]" = field(default_factory=list)


class Refund(pydantic.BaseModel, extra="forbid"):
    amount: Decimal
    reason: Literal["late", "broken"] | None = None


class Open(pydantic.BaseModel, extra="allow"):
    size: int = 0


CASES = [
    (Any, None, [1, None, {"a": []}], []),
    (None, "null", [None], [0, "x"]),
    (int, "a whole number", [7], ["7", 7.5, True, None]),
    (float | None, "a number or null", [7, 7.5, None], ["x", False]),
    (Colour, '"red"', ["red"], ["blue"]),
    (date, "text (date)", ["2030-01-31"], ["soon", 5]),
    (Decimal, "text (decimal)", ["1.10", 2], ["a lot"]),
    (tuple[int, str], "[a whole number, text]", [[1, "a"]], [[1], ["a", 1]]),
    (dict[str, int], "an object", [{"a": 1}], [{"a": "b"}, []]),
    (
        Node,
        '{"size": a whole number, "below"?: […, …]}',
        [{"size": 1, "below": [{"size": 2}]}],
        [{}, {"size": 0}, {"size": 1, "below": [{"size": "2"}]}],
    ),
    (  # a misspelt field would be dropped, and leave the default
        list[Node],
        '[{"size": a whole number, "below"?: […, …]}, …]',
        [[{"size": 1}]],
        [[{"size": 1, "belwo": []}], [{"size": 1, "below": [{"size": 2, "colour": "red"}]}]],
    ),
    (Open, '{"size"?: a whole number}', [{"size": 1, "more": 2}], [{"size": "x"}]),
    (
        Refund,
        '{"amount": a number or text, "reason"?: "late" or "broken" or null}',
        [{"amount": "1.10"}, {"amount": 1, "reason": "late"}],
        [{"amount": 1, "reason": "why not"}, {"amount": 1, "typo": 1}, "yes"],
    ),
]


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
@pytest.mark.parametrize(("type", "expects", "fitting", "misfits"), CASES)
async def test_an_answer_is_checked_as_the_wait_would(db, t, type, expects, fitting, misfits):
    @t.runtime.task(context=True)
    async def flow(ctx: Context) -> None:
        await ctx.wait("it", type)

    handles = await t.runtime.enqueue_many([flow.call()] * len(fitting))
    await t.drain()
    assert (await t.runtime.jobs.steps(1))[0].expects == expects
    async with db.runtime() as without_tasks:
        for value in misfits:
            with pytest.raises(InvalidInput, match="does not fit"):
                await without_tasks.jobs.answer(1, "it", value)
        for handle, value in zip(handles, fitting, strict=True):
            await without_tasks.jobs.answer(handle.id, "it", value)
    await t.drain()
    assert not await t.enqueued()
