"""The agent, and the one endless job that each conversation is."""

import asyncio
import itertools
import os

from pydantic_ai import Agent, AgentRunError
from pydantic_ai.messages import ModelMessagesTypeAdapter

from examples.chat import scripted
from queue_runtime import Context, Continue, Tasks, Unique
from queue_runtime.pydantic_ai import Durability

MEMORY = 10
"""How many turns the model is reminded of."""

tasks = Tasks()
agent = Agent(
    os.environ.get("CHAT_MODEL") or scripted.model,
    name="support",
    instructions="You help the customers of a tea shop, and can refund their orders.",
    # The page reads one stream, so that requests for approval have their place among the words.
    capabilities=[Durability(approval_stream="default", max_attempts=5)],
)


@agent.tool_plain(requires_approval=True)
async def refund(order: int) -> str:
    """Pay an order back."""
    return f"Order {order} has been refunded."


async def stop_pressed(ctx: Context, turn: int) -> None:
    """A press that came too late for its own turn must not stop a later one."""
    for n in itertools.count():
        if await ctx.wait(f"stop {n}", int, signal="stop") == turn:
            return


@tasks.task(context=True, unique=Unique(by=["chat"]), keep_items=10_000)
async def conversation(ctx: Context, chat: str, memory: tuple[str, ...] = ()) -> None:
    turn = ctx.job.generation
    text = await ctx.wait("message", str)
    await ctx.emit({"turn": turn, "said": text})

    history = [m for earlier in memory for m in ModelMessagesTypeAdapter.validate_json(earlier)]
    answer = asyncio.create_task(agent.run(text, message_history=history))
    stop = asyncio.create_task(stop_pressed(ctx, turn))
    try:
        await asyncio.wait([answer, stop], return_when=asyncio.FIRST_COMPLETED)
    finally:
        answer.cancel()
        stop.cancel()
        await asyncio.wait([answer, stop])

    try:
        if not answer.cancelled():
            memory = (*memory, answer.result().new_messages_json().decode())[-MEMORY:]
        await ctx.emit({"ended": "stopped" if answer.cancelled() else "answered"})
    except AgentRunError:  # one turn's failure does not end the conversation
        await ctx.emit({"ended": "failed"})
    raise Continue(conversation.call(chat, memory))
