"""A model that needs no network. It waits CHAT_PAUSE seconds before each word."""

import asyncio
import json
import os
import re
from collections.abc import AsyncIterator

from pydantic_ai.messages import ModelMessage, ToolReturnPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel

PAUSE = float(os.environ.get("CHAT_PAUSE", "0.1"))
CLOSING = (
    "I am only a script, so I say the same at every turn, and slowly enough that you can press"
    " Stop, reload the page or kill my worker before I have come to the end."
)


async def answer(
    messages: list[ModelMessage], info: AgentInfo
) -> AsyncIterator[str | DeltaToolCalls]:
    latest = messages[-1].parts[-1]
    said = str(getattr(latest, "content", ""))
    if isinstance(latest, ToolReturnPart):
        opening = said
    elif order := re.search(r"(?is)refund\D{0,50}(\d{1,9})", said):
        yield {0: DeltaToolCall("refund", json.dumps({"order": int(order[1])}))}
        return
    else:
        opening = f"You said: {said}"
    for word in re.findall(r"\S+\s*", f"{opening}\n{CLOSING}"):
        await asyncio.sleep(PAUSE)
        yield word


model = FunctionModel(stream_function=answer)
