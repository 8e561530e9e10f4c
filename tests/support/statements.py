"""Seeing what is sent to the database, to show that a cost is flat without timing it."""

from queue_runtime.storage.store import BoundDriver


def record_transactions(monkeypatch):
    """A list that gains, for each operation that ends, its statements and their numbers of rows."""
    transactions, queries = [], BoundDriver.queries

    def recording(*args):
        statements, operation, reply = [], queries(*args), None
        try:
            while True:
                query = operation.send(reply)
                reply = yield query
                statements.append((" ".join(query.sql.split()), len(reply)))
        except StopIteration as done:
            transactions.append(statements)
            return done.value

    monkeypatch.setattr(BoundDriver, "queries", recording)
    return transactions


def containing(transactions, *words):
    """The transactions that have a statement with all of these words."""
    return [t for t in transactions if any(all(w in sql for w in words) for sql, _ in t)]
