"""A document pipeline in which no tenant, file or provider can hold up the rest.

    pip install sqlalchemy
    python examples/pipeline.py           # one tenant imports 100,000 documents
    python examples/pipeline.py 2000      # a shorter run

It uses pipeline.db in the current folder, or the database in DATABASE_URL, such as
postgresql+psycopg://user@host/db. docs/pipeline.md explains it.
"""

import asyncio
import ctypes
import logging
import os
import sys
import threading
import time

import sqlalchemy as sa

from queue_runtime import Constant, Context, Job, ProcessPool, RateLimit, Runtime, Snooze

SMALL_TENANTS = ("bakery", "clinic", "florist")
BAD_FILES = ("crash", "hang", "leak")

engine = sa.create_engine(os.environ.get("DATABASE_URL", "sqlite:///pipeline.db"))
documents = sa.Table(
    "documents",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("body", sa.Text, nullable=False),
    sa.Column("status", sa.Text, nullable=False, default="waiting"),
    sa.Column("detail", sa.Text),
    sa.Index("documents_by_status", "status", "tenant"),
)

runtime = Runtime(engine.url)
provider_limit = RateLimit("provider", 1000, per=1, burst=100)


def extract_text(body: str) -> str:
    """Stands in for a parser written in C, with the faults that those have."""
    if body == "crash":
        ctypes.string_at(0)
    if body == "hang":
        sum(range(10**15))  # it never lets another thread or a signal handler run
    pages = []
    while body == "leak":
        pages.append(b"x" * 2**20)
    return body.lower()


class TooManyRequests(Exception):
    def __init__(self, retry_after: float) -> None:
        self.retry_after = retry_after


class Provider:
    """Stands in for a service that allows less than it advertises: now and then it answers 429."""

    def __init__(self) -> None:
        self.answered = self.refused = 0
        self._closed_until = 0.0
        self._lock = threading.Lock()

    def label(self, text: str) -> str:
        with self._lock:
            if (wait := self._closed_until - time.monotonic()) > 0:
                self.refused += 1
                raise TooManyRequests(wait)
            self.answered += 1
            if self.answered % 5000 == 10:
                self._closed_until = time.monotonic() + 1
        return text.split()[0]


provider = Provider()


@runtime.task(
    process=True, context=True, fair_by="tenant", timeout=3, max_attempts=2, backoff=Constant(1)
)
def parse(ctx: Context, tenant: str, document: int) -> None:
    with engine.connect() as db:
        body = db.scalar(sa.select(documents.c.body).where(documents.c.id == document))
    text = extract_text(body)
    with engine.begin() as db:  # the next stage is enqueued if and only if this one completes
        classify.using(tx=db).enqueue_sync(tenant, document, text)
        ctx.complete(tx=db)


@runtime.task(queue="provider", fair_by="tenant", limits=[provider_limit])
def classify(tenant: str, document: int, text: str) -> None:
    try:
        label = provider.label(text)
    except TooManyRequests as refusal:
        raise Snooze(refusal.retry_after, hold=provider_limit) from None
    set_status(document, "done", label)


def mark_failed(job: Job) -> None:
    set_status(job.args["document"], "failed", job.errors[-1].message)


parse.on_discard(priority=-1)(mark_failed)
classify.on_discard(priority=-1)(mark_failed)


def set_status(document: int, status: str, detail: str) -> None:
    with engine.begin() as db:
        change = documents.update().where(documents.c.id == document)
        db.execute(change.values(status=status, detail=detail))


def upload(tenant: str, bodies: list[str]) -> None:
    """The documents and their jobs commit together."""
    with engine.begin() as db:
        rows = [{"tenant": tenant, "body": body} for body in bodies]
        ids = db.scalars(documents.insert().returning(documents.c.id), rows).all()
        runtime.enqueue_many_sync([parse.call(tenant, id) for id in ids], tx=db)


def count(status: str, *tenants: str) -> int:
    with engine.connect() as db:
        chosen = documents.c.status == status, documents.c.tenant.in_(tenants)
        return db.scalar(sa.select(sa.func.count()).where(*chosen))


async def finished(*tenants: str) -> None:
    while await asyncio.to_thread(count, "waiting", *tenants):
        await asyncio.sleep(0.25)


def report() -> None:
    print(f"{count('done', 'megacorp', *SMALL_TENANTS):,} documents are done.")
    print(f"The provider answered 429 {provider.refused} times.")
    with engine.connect() as db:
        failed = documents.select().where(documents.c.status == "failed").order_by("id")
        for document in db.execute(failed):
            print(f"Document {document.id} ({document.body}) failed: {document.detail}")


async def main(size: int) -> None:
    documents.create(engine, checkfirst=True)
    pool = ProcessPool(size=3, max_jobs=10_000, max_memory=300 * 2**20)
    async with runtime:
        await asyncio.to_thread(upload, "megacorp", [*BAD_FILES, *["Invoice 1"] * size])
        async with runtime.worker({"default": 10, "provider": 4}, process_pool=pool):
            started = time.monotonic()
            for tenant in SMALL_TENANTS:
                await asyncio.to_thread(upload, tenant, ["Receipt 1"] * 5)
            await finished(*SMALL_TENANTS)
            print(
                f"The small tenants finished in {time.monotonic() - started:.1f} s, while"
                f" {count('waiting', 'megacorp'):,} of megacorp's documents were waiting.",
                flush=True,
            )
            await finished("megacorp")
    report()


if __name__ == "__main__":  # each child process imports this file
    logging.getLogger("queue_runtime").setLevel(logging.CRITICAL)  # the report names what failed
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 100_000))
