"""A FastAPI service that runs its own worker, and enqueues in its SQLAlchemy session.

    pip install fastapi uvicorn "sqlalchemy[asyncio]"
    QUEUE_RUNTIME_URL=sqlite:///shop.db uvicorn examples.service:app

    curl localhost:8000/orders --json '{"id": 1, "email": "ada@example.com"}'
    curl localhost:8000/orders/1

Open localhost:8000/export in a browser to watch a job's progress bar.

With QUEUE_RUNTIME_URL=postgresql://user@host/db the same code runs on Postgres.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Path, Query
from fastapi.responses import HTMLResponse, StreamingResponse
from pydantic import BaseModel, Field
from sqlalchemy import make_url, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from queue_runtime import Context, JobNotFound, Runtime

URL = os.environ.get("QUEUE_RUNTIME_URL", "sqlite:///shop.db")

# The queue and the application share one database. That is what lets them share a commit.
runtime = Runtime(URL)
driver = "sqlite+aiosqlite" if URL.startswith("sqlite") else "postgresql+asyncpg"
engine = create_async_engine(make_url(URL).set(drivername=driver))
sessions = async_sessionmaker(engine)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    email: Mapped[str]
    receipt_job: Mapped[int]
    receipt_sent: Mapped[bool] = mapped_column(default=False)


async def send_mail(order_id: int) -> None:
    await asyncio.sleep(0.1)  # stands in for a mail server


@runtime.task(context=True, queue="mail", max_attempts=5)
async def send_receipt(ctx: Context, order_id: int) -> None:
    await send_mail(order_id)
    # The order is marked and the job completed in one commit, so neither happens alone.
    async with sessions.begin() as session:
        await session.execute(update(Order).where(Order.id == order_id).values(receipt_sent=True))
        await ctx.complete(tx=session)


@runtime.task(context=True)
async def export_orders(ctx: Context, pages: int) -> None:
    for page in range(pages):
        await asyncio.sleep(0.2)  # stands in for writing a page
        await ctx.progress(page + 1, pages)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    # uvicorn handles SIGTERM. Running jobs then get the grace, and the rest are released.
    async with runtime.worker(grace=1):
        yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)


async def new_session() -> AsyncIterator[AsyncSession]:
    async with sessions() as session:
        yield session


Session = Annotated[AsyncSession, Depends(new_session)]


class NewOrder(BaseModel):
    id: int = Field(gt=0, lt=2**31)
    email: str = Field(pattern=r"^[!-~]+@[!-~]+$")


class OrderStatus(BaseModel):
    receipt_sent: bool
    receipt_job: str


@app.post("/orders", status_code=201)
async def place_order(order: NewOrder, session: Session) -> NewOrder:
    job = await send_receipt.using(tx=session).enqueue(order.id)
    session.add(Order(id=order.id, email=order.email, receipt_job=job.id))
    try:
        await session.commit()
    except IntegrityError:
        # The job is rolled back with the order, so there is no second receipt.
        raise HTTPException(409, f"order {order.id} exists already") from None
    return order


@app.get("/orders/{id}")
async def order_status(id: Annotated[int, Path(gt=0, lt=2**31)], session: Session) -> OrderStatus:
    order = await session.get(Order, id)
    if order is None:
        raise HTTPException(404, f"there is no order {id}")
    try:
        explanation = str(await runtime.jobs.explain(order.receipt_job))
    except JobNotFound as pruned:
        explanation = str(pruned)
    return OrderStatus(receipt_sent=order.receipt_sent, receipt_job=explanation)


EXPORT_PAGE = """<!doctype html>
<title>Export</title>
<button>Export the orders</button> <progress value="0"></progress> <output></output>
<script>
  const [button, bar, output] = document.querySelectorAll("button, progress, output");
  button.onclick = async () => {
    const id = await (await fetch("/exports", { method: "POST" })).json();
    const events = new EventSource(`/exports/${id}`);
    events.onmessage = ({ data }) => {
      const job = JSON.parse(data);
      [bar.value, output.value] = [job.share, job.state];
      if (job.ended) events.close();
    };
  };
</script>
"""


@app.get("/export")
async def export_page() -> HTMLResponse:
    return HTMLResponse(EXPORT_PAGE)


@app.post("/exports")
async def start_export(pages: Annotated[int, Query(ge=1, le=100)] = 20) -> int:
    return (await export_orders.enqueue(pages)).id


@app.get("/exports/{id}")
async def follow_export(id: Annotated[int, Path(gt=0, lt=2**31)]) -> StreamingResponse:
    """Server-sent events. The job may be running in any process."""
    if not await runtime.jobs.count(ids=[id], kinds=[export_orders.name]):
        raise HTTPException(404, f"there is no export {id}")

    async def events() -> AsyncIterator[str]:
        async for job in export_orders.handle(id).watch():
            done, total = job.progress or (0, 1)
            update = {"state": job.state, "share": done / total, "ended": bool(job.finalized_at)}
            yield f"data: {json.dumps(update)}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")
