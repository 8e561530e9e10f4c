"""A document is parsed, waits for approval over HTTP, cools off, and is charged for and published.

    pip install fastapi uvicorn "sqlalchemy[asyncio]"
    uvicorn examples.approval:app

    curl localhost:8000/documents --json '{"text": "Three short words"}'
    curl localhost:8000/documents/1/review --json '{"ok": true, "by": "ada"}'
    curl localhost:8000/documents/1

Stop the server at any point, even with `kill -9`, and start it again: the flow goes on. The press
refuses a text with the word "jam", so that one's charge is refunded. With
QUEUE_RUNTIME_URL=postgresql://user@host/db the same code runs on Postgres.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Annotated

from fastapi import FastAPI, Header, HTTPException, Path
from pydantic import BaseModel, Field
from sqlalchemy import make_url, select
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from queue_runtime import (
    Constant,
    Context,
    InvalidInput,
    JobNotFound,
    JobStateError,
    Runtime,
    SignalTimeout,
    StepFailed,
)

URL = os.environ.get("QUEUE_RUNTIME_URL", "sqlite:///documents.db")
REVIEW_TIME = timedelta(days=3)
COOLING_OFF = timedelta(seconds=10)
CENTS_A_WORD = 5

runtime = Runtime(URL)
driver = "sqlite+aiosqlite" if URL.startswith("sqlite") else "postgresql+asyncpg"
engine = create_async_engine(make_url(URL).set(drivername=driver))
sessions = async_sessionmaker(engine)


class Base(DeclarativeBase):
    pass


class Entry(Base):
    """A charge, or a refund."""

    __tablename__ = "ledger"

    id: Mapped[int] = mapped_column(primary_key=True)
    document: Mapped[int] = mapped_column(index=True)
    cents: Mapped[int]


class Decision(BaseModel):
    ok: bool
    by: str


@runtime.task
async def parse(text: str) -> int:
    return len(text.split())


async def book(session: AsyncSession, document: int, cents: int) -> None:
    session.add(Entry(document=document, cents=cents))


async def send_to_press(text: str, idempotency_key: str) -> str:
    await asyncio.sleep(0.1)  # stands in for another company's API
    if "jam" in text.split():
        raise ConnectionError("the press is jammed")
    return f"edition {idempotency_key}"


@runtime.task(context=True)
async def publish(ctx: Context, text: str) -> str:
    document = ctx.job.id
    words = await ctx.run("parse", parse.call(text))
    try:
        decision = await ctx.wait("review", Decision, timeout=REVIEW_TIME)
    except SignalTimeout:
        return "expired"
    if not decision.ok:
        return f"rejected by {decision.by}"
    await ctx.sleep("cool off", COOLING_OFF)

    # The entry and the step's record are one commit, so no crash can charge twice.
    async with sessions.begin() as session:
        price = words * CENTS_A_WORD
        await ctx.using(tx=session).step("charge", book, session, document, price)
    try:
        patiently = ctx.using(max_attempts=3, backoff=Constant(0.5), timeout=30)
        return await patiently.step("print", send_to_press, text, str(document))
    except StepFailed:
        async with sessions.begin() as session:
            await ctx.using(tx=session).step("refund", book, session, document, -price)
        return "refunded"


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    # After a crash, whatever was running is taken over when its short lease has run out.
    async with runtime.worker(lease=3, grace=1):
        yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)
Id = Annotated[int, Path(gt=0, lt=2**31)]


class Document(BaseModel):
    text: str = Field(min_length=1, max_length=100_000)


class Status(BaseModel):
    id: int
    now: str
    outcome: str | None
    ledger: list[int]


@app.post("/documents", status_code=201)
async def submit(document: Document) -> Status:
    return await status((await publish.enqueue(document.text)).id)


@app.post("/documents/{id}/review", status_code=202)
async def review(
    id: Id, decision: Decision, idempotency_key: Annotated[str | None, Header()] = None
) -> Status:
    await status(id)
    try:
        await runtime.jobs.signal(id, "review", decision, key=idempotency_key)
    except JobStateError as too_late:
        raise HTTPException(409, str(too_late)) from None
    except InvalidInput as refused:
        raise HTTPException(422, str(refused)) from None
    return await status(id)


@app.get("/documents/{id}")
async def status(id: Id) -> Status:
    try:
        job, explanation = await runtime.jobs.get(id), await runtime.jobs.explain(id)
    except JobNotFound:
        job = None
    if job is None or job.kind != publish.name:
        raise HTTPException(404, f"there is no document {id}")
    async with sessions() as session:
        cents = await session.scalars(select(Entry.cents).filter_by(document=id).order_by(Entry.id))
        return Status(id=id, now=str(explanation), outcome=job.result, ledger=list(cents))
