"""Seeing what is sent to the database, to show that a cost is flat without timing it."""

from queue_runtime.driver import Pipeline
from queue_runtime.storage.store import BoundDriver


def record_transactions(monkeypatch):
    """A list that gains, for each operation that ends, its statements and their numbers of rows."""
    transactions = []

    def recording(render):
        def recorded(*args, **options):
            statements, operation, reply = [], render(*args, **options), None
            try:
                while True:
                    step = operation.send(reply)
                    reply = yield step
                    many = isinstance(step, Pipeline)
                    pairs = zip(step.queries, reply, strict=True) if many else [(step, reply)]
                    statements += [(" ".join(q.sql.split()), len(rows)) for q, rows in pairs]
            except StopIteration as done:
                transactions.append(statements)
                return done.value

        return recorded

    monkeypatch.setattr(BoundDriver, "queries", recording(BoundDriver.queries))
    monkeypatch.setattr(BoundDriver, "pipelines", recording(BoundDriver.pipelines))
    return transactions


def containing(transactions, *words):
    """The transactions that have a statement with all of these words."""
    return [t for t in transactions if any(all(w in sql for w in words) for sql, _ in t)]
