"""An agent in a job, on scripted models."""

import asyncio
import json
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace
from uuid import uuid4

import pytest
from pydantic_ai import Agent, ModelRetry, UsageLimits, UserError
from pydantic_ai.capabilities import HandleDeferredToolCalls, ModelFallback
from pydantic_ai.exceptions import ModelAPIError, ModelHTTPError
from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, ToolReturnPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from queue_runtime import Constant, Context, Depends, InvalidInput, State
from queue_runtime.pydantic_ai import Approval, ApprovalRequest, Durability, resolve
from tests.streams.reading import LiveReader, shown, values_of
from tests.support.waiting import soon


class Shop:
    """A model that refunds each order in its prompt at once, and then says how that went."""

    def __init__(self, *capabilities, approval=False, **options):
        self.ran = Counter()
        self.mid_answer = self.in_tool = lambda *_: asyncio.sleep(0)
        self.agent = Agent(
            FunctionModel(stream_function=self._stream),
            name="support",
            capabilities=[Durability(**options), *capabilities],
        )

        @self.agent.tool_plain(requires_approval=approval)
        async def refund(order: str) -> str:
            self.ran[order] += 1
            await self.in_tool(order)
            return f"refunded {order}"

    async def _stream(self, messages, info):
        results = [part.content for part in messages[-1].parts if isinstance(part, ToolReturnPart)]
        self.ran["answer" if results else "plan"] += 1
        if not results:
            for n, order in enumerate(messages[-1].parts[-1].content.split()):
                yield {n: DeltaToolCall("refund", json.dumps({"order": order}), tool_call_id=order)}
            return
        yield "Done: "
        await self.mid_answer()
        yield ", ".join(results)

    def task(self, runtime, **run_options):
        @runtime.task(context=True, backoff=Constant(0))
        async def support(ctx: Context, prompt: str) -> str:
            return (await self.agent.run(prompt, **run_options)).output

        return support


async def test_a_retry_repeats_no_finished_call_and_parallel_tools_keep_their_results(t):
    shop, b_is_done = Shop(), asyncio.Event()

    async def in_tool(order):
        if order == "b":
            b_is_done.set()
        elif shop.ran["a"] == 1:
            await b_is_done.wait()
            while len(await t.runtime.jobs.steps(handle.id)) < 2:
                await asyncio.sleep(0)
            raise ConnectionError

    shop.in_tool = in_tool
    handle = await shop.task(t.runtime).enqueue("a b")
    await t.drain(raise_errors=False)
    assert await handle.result() == "Done: refunded a, refunded b"
    assert shop.ran == {"plan": 1, "a": 2, "b": 1, "answer": 1}
    assert [step.name for step in await t.runtime.jobs.steps(handle.id)] == [
        "support 1/model 1",
        "support 1/b/refund 1",
        "support 1/a/refund 1",
        "support 1/model 2",
    ]


async def test_text_is_streamed_as_it_comes_and_a_deploy_leaves_one_answer(runtime):
    shop = Shop()
    shop.mid_answer = asyncio.Event().wait
    reader = LiveReader(handle := await shop.task(runtime).enqueue("a"))
    async with runtime.worker(grace=0):
        await reader.sees("Done: ")
    shop.mid_answer = lambda: asyncio.sleep(0)
    async with runtime.worker():
        live = await reader.to_the_end()
    assert [item.value for item in live] == ["Done: ", None, "Done: ", "refunded a"]
    assert "".join(shown(live)) == "".join(await values_of(handle, str)) == await handle.result()
    assert shop.ran == {"plan": 1, "a": 1, "answer": 2}


@pytest.mark.parametrize("context", [True, False])
async def test_approvals_suspend_the_job_and_signals_answer_them(t, context):
    shop = Shop(approval=True)

    @t.runtime.task
    async def plain(prompt: str) -> str:
        return (await shop.agent.run(prompt)).output

    handle = await (shop.task(t.runtime) if context else plain).enqueue("a b")
    for answer in (Approval("b", False, "too old"), Approval("b", True), True):
        await soon(t.drain())
        assert (await handle.job()).state == State.PENDING
        assert [report.ok for report in await t.runtime.jobs.check_replay()] == [True]
        assert shop.ran == {"plan": 1}
        await handle.signal("approval", answer)
    await soon(t.drain())
    assert await handle.result() == "Done: refunded a, too old"
    assert await values_of(handle, ApprovalRequest, name="approvals") == [
        ApprovalRequest(order, "refund", {"order": order}) for order in "ab"
    ]
    assert (await handle.job()).errors == []


async def test_an_approval_that_nobody_gives_is_a_refusal(t):
    shop = Shop(approval=True, approval_timeout=60)
    handle = await shop.task(t.runtime).enqueue("a")
    await soon(t.drain())
    await t.advance(60)
    await soon(t.drain())
    assert await handle.result() == "Done: Nobody approved this call in time."


async def test_a_resume_token_is_handed_out_once_and_resolved_from_anywhere(t):
    tokens = []
    shop = Shop(HandleDeferredToolCalls(lambda _, __, token: tokens.append(token)), approval=True)
    handle = await shop.task(t.runtime).enqueue("a")
    await soon(t.drain())
    await resolve(t.runtime, *tokens, {"approvals": {"a": True}})
    await soon(t.drain())
    assert (await handle.result(), len(tokens)) == ("Done: refunded a", 1)
    with pytest.raises(InvalidInput, match="token must be"):
        await resolve(t.runtime, "1:approval", True)


async def test_a_wait_in_a_tool_of_the_handlers_own_cuts_no_other_tool_off(t):
    shop = Shop()
    may_end = asyncio.Event()

    @t.runtime.task(context=True)
    async def support(ctx: Context) -> str:
        shop.agent.toolsets[0].tools["refund"].durable = False

        async def in_tool(order):
            if order == "a":
                asyncio.get_running_loop().call_later(0.05, may_end.set)
                await ctx.wait("go")
            else:
                await may_end.wait()
                shop.ran["b ended"] += 1

        shop.in_tool = in_tool
        return (await shop.agent.run("a b")).output

    handle = await support.enqueue()
    await soon(t.drain())
    assert ((await handle.job()).state, shop.ran["b ended"]) == (State.PENDING, 1)


async def test_a_usage_limit_is_not_retried(t):
    shop = Shop()
    handle = await shop.task(t.runtime, usage_limits=UsageLimits(request_limit=1)).enqueue("a")
    await t.drain(raise_errors=False)
    job = await handle.job()
    assert (job.state, job.attempt) == (State.DISCARDED, 1)
    assert "UsageLimitExceeded" in job.errors[0].message


async def test_a_providers_retry_after_is_waited_out_with_no_slot_or_attempt(t):
    shop = Shop()

    async def mid_answer():
        if shop.ran["answer"] == 1:
            raise ModelHTTPError(429, "model", headers={"retry-after": "90"})

    shop.mid_answer = mid_answer
    handle = await shop.task(t.runtime).enqueue("a")
    for seconds in (89, 1):
        await soon(t.drain())
        assert ((await handle.job()).state, shop.ran["answer"]) == (State.PENDING, 1)
        await t.advance(seconds)
    await soon(t.drain())
    assert "".join(await values_of(handle)) == "Done: refunded a"


@pytest.mark.parametrize(("status", "tries"), [(503, 2), (400, 1)])
async def test_the_handler_can_catch_a_models_error_in_every_run(t, status, tries):
    shop = Shop(max_attempts=2)

    async def mid_answer():
        raise ModelHTTPError(status, "model")

    @t.runtime.task(context=True, backoff=Constant(0))
    async def support(ctx: Context) -> int:
        try:
            await shop.agent.run("a")
        except ModelHTTPError as error:
            await ctx.sleep("later", 1)
            return error.status_code

    shop.mid_answer = mid_answer
    handle = await support.enqueue()
    await soon(t.drain())
    await t.advance(1)
    await soon(t.drain())
    assert (await handle.result(timeout=0), shop.ran["answer"]) == (status, tries)


def saying(text):
    """A model that cannot stream."""
    return FunctionModel(lambda *_: ModelResponse(parts=[TextPart(text)]))


async def test_a_fallback_answers_at_once_in_place_of_half_an_answer(t):
    other = saying("Sorry.")
    shop = Shop(ModelFallback(other), models={"other": other})

    async def mid_answer():
        raise ModelAPIError("model", "it went away")

    shop.mid_answer = mid_answer
    handle = await shop.task(t.runtime).enqueue("a")
    await soon(t.drain())
    assert await values_of(handle) == [await handle.result()] == ["Sorry."]


async def test_an_answer_that_a_validator_rejects_leaves_the_stream(t):
    answers = iter(["rude", "polite"])
    model = FunctionModel(lambda *_: ModelResponse(parts=[TextPart(next(answers))]))
    agent = Agent(model, name="writer", capabilities=[Durability()])

    @agent.output_validator
    async def is_polite(text: str) -> str:
        if text != "polite":
            raise ModelRetry("Be polite.")
        return text

    @t.runtime.task(context=True)
    async def write(ctx: Context) -> None:
        await agent.run("Write")
        await ctx.sleep("rest", 1)

    handle = await write.enqueue()
    await soon(t.drain())
    await t.advance(1)
    await soon(t.drain())
    assert await values_of(handle) == ["polite"]


@dataclass
class Deps:
    user: object
    client: object = None
    token: str = ""


@pytest.mark.parametrize(
    "inputs",
    [
        lambda who: {"user_prompt": ["Greet", who]},
        lambda who: {"user_prompt": "Greet", "deps": who},
        lambda who: {"user_prompt": "Greet", "deps": {"users": [Deps(who)]}},
        lambda who: {"user_prompt": "Greet", "deps": SimpleNamespace(user=who)},
        lambda who: {"user_prompt": "Greet", "deps": Deps(SimpleNamespace(id=who))},
        lambda who: {"message_history": [ModelRequest.user_text_prompt(who)]},
    ],
)
async def test_runs_that_a_replay_starts_in_another_order_never_swap_answers(t, inputs):
    agent, people = Agent(saying("hi"), name="host", capabilities=[Durability()]), ["Ann", "Bob"]

    @t.runtime.task(context=True)
    async def greet(ctx: Context) -> None:
        for who in people:
            await agent.run(**inputs(who))
        await ctx.sleep("rest", 1)

    handle = await greet.enqueue()
    await soon(t.drain())
    people.reverse()
    await t.advance(1)
    await soon(t.drain(raise_errors=False))
    assert (await t.runtime.jobs.explain(handle.id)).reason == "diverged"


async def test_clients_credentials_and_providers_values_in_deps_may_change(t):
    agent = Agent(saying("hi"), name="host", capabilities=[Durability()])

    def settings():
        return {"nonce": uuid4()}

    @t.runtime.task(context=True)
    async def greet(ctx: Context, provided: dict = Depends(settings)) -> str:
        client = SimpleNamespace(connection=uuid4())
        deps = Deps("Ann", [client, provided, ctx.job, ctx], token=str(uuid4()))
        answer = await agent.run("Greet", deps=deps)
        await ctx.sleep("rest", 1)
        return answer.output

    handle = await greet.enqueue()
    await soon(t.drain())
    await t.advance(1)
    await soon(t.drain())
    assert await handle.result(0) == "hi"


async def test_other_code_is_given_a_diverged_agent_whose_task_has_no_context(db, t):
    shop, prompt = Shop(approval=True), "a"

    @t.runtime.task
    async def plain() -> str:
        return (await shop.agent.run(prompt)).output

    handle = await plain.enqueue()
    await soon(t.drain())
    await handle.signal("approval", True)
    prompt = "b"
    await soon(t.drain(raise_errors=False))
    assert (await t.runtime.jobs.explain(handle.id)).reason == "diverged"
    prompt = "a"
    db.sql("UPDATE queue_runtime_jobs SET diverged_in = 'older'")
    await soon(t.drain())
    assert await handle.result(timeout=0) == "Done: refunded a"


async def test_a_delegate_is_durable_and_keeps_out_of_the_stream(t):
    shop = Shop()
    expert = Agent(saying("yes"), name="expert", capabilities=[Durability()])

    async def in_tool(order):
        assert (await expert.run("may I?")).output == "yes"
        if shop.ran["a"] == 1:
            raise ConnectionError

    shop.in_tool = in_tool
    handle = await shop.task(t.runtime).enqueue("a")
    await t.drain(raise_errors=False)
    assert "".join(await values_of(handle)) == "Done: refunded a"
    steps = await t.runtime.jobs.steps(handle.id)
    assert [s.name for s in steps if "expert" in s.name] == [
        "support 1/a/refund 1/expert 1/model 1"
    ]


async def test_a_deploy_may_remove_a_step_before_the_agent(db, t):
    shop, is_old = Shop(approval=True), True

    @t.runtime.task(context=True)
    async def support(ctx: Context) -> str:
        if is_old:
            await ctx.step("old", asyncio.sleep, 0)
        return (await shop.agent.run("a")).output

    handle = await support.enqueue()
    await soon(t.drain())
    is_old = False
    db.sql("UPDATE queue_runtime_steps SET code = 'older'")
    await handle.signal("approval", True)
    await soon(t.drain())
    assert await handle.result(timeout=0) == "Done: refunded a"


async def test_outside_a_handler_it_simply_runs_and_on_a_thread_it_is_refused(t):
    agent = Agent(saying("hi"), name="plain", capabilities=[Durability()])
    assert (await agent.run("hello")).output == "hi"

    @t.runtime.task(max_attempts=1)
    def blocking() -> None:
        asyncio.run(agent.run("hello"))

    await blocking.enqueue()
    with pytest.raises(UserError, match="`async def` handler"):
        await t.drain()


@pytest.mark.parametrize("orders", ["ab", "ba"])
async def test_agents_that_run_side_by_side_each_get_their_own_approval(t, orders):
    shop = Shop(approval=True)

    @t.runtime.task(context=True)
    async def both(ctx: Context) -> list[str]:
        return [run.output for run in await asyncio.gather(*map(shop.agent.run, "ab"))]

    handle = await both.enqueue()
    for order in orders:
        await soon(t.drain())
        await handle.signal("approval", Approval(order, order == "a", "no"))
    await soon(t.drain())
    assert await handle.result(timeout=0) == ["Done: refunded a", "Done: no"]
    assert shop.ran == {"plan": 2, "a": 1, "answer": 2}


@pytest.mark.parametrize("way", ["timeout", "run_stream", "run_stream_events", "iter"])
async def test_every_way_of_running_an_agent_suspends_for_an_approval(t, way):
    agent = (shop := Shop(approval=True)).agent

    @t.runtime.task(context=True)
    async def support(ctx: Context) -> None:
        if way == "timeout":
            await agent.run("a", timeout=86400)
            return
        async with getattr(agent, way)("a") as run:
            async for _ in run.stream_text() if way == "run_stream" else run:
                pass

    handle = await support.enqueue()
    await asyncio.wait_for(t.drain(), 8)
    await handle.signal("approval", True)
    await asyncio.wait_for(t.drain(), 8)
    assert (await handle.job()).state == State.COMPLETED
    assert "".join(await values_of(handle)) == "Done: refunded a"
    assert shop.ran == {"plan": 1, "a": 1, "answer": 1}
