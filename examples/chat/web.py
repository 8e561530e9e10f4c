"""The web service. It has no login: whoever knows a conversation's id can take part in it."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated
from uuid import UUID

from fastapi import Body, FastAPI, Request, Response
from fastapi.responses import FileResponse

from examples.chat.flow import conversation, tasks
from queue_runtime import JobNotFound, JobStateError, Runtime
from queue_runtime.pydantic_ai import Approval
from queue_runtime.sse import starlette_response

runtime = Runtime(os.environ.get("QUEUE_RUNTIME_URL", "sqlite:///chat.db"))
runtime.include(tasks)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with runtime:
        yield


app = FastAPI(lifespan=lifespan)


@app.exception_handler(JobNotFound)
@app.exception_handler(JobStateError)
async def no_conversation(request: Request, error: Exception) -> Response:
    return Response(str(error), 409, media_type="text/plain")


@app.get("/")
async def page() -> Response:
    return FileResponse(Path(__file__).with_name("index.html"))


@app.put("/chats/{chat}", status_code=204)
async def begin(chat: UUID) -> None:
    """The job is unique, so doing this again changes nothing."""
    await conversation.enqueue(str(chat))


@app.get("/chats/{chat}/events")
async def events(request: Request, chat: UUID) -> Response:
    return starlette_response(request, conversation.by_key(chat=str(chat)))


@app.post("/chats/{chat}/message", status_code=202)
async def message(chat: UUID, text: Annotated[str, Body(min_length=1, max_length=10_000)]) -> None:
    flow = conversation.by_key(chat=str(chat))
    await flow.signal("message", text, start=conversation.call(str(chat)))


@app.post("/chats/{chat}/approval", status_code=202)
async def approval(chat: UUID, answer: Approval) -> None:
    await conversation.by_key(chat=str(chat)).signal("approval", answer)


@app.post("/chats/{chat}/stop", status_code=202)
async def stop(chat: UUID, turn: Annotated[int, Body()]) -> None:
    await conversation.by_key(chat=str(chat)).signal("stop", turn)
