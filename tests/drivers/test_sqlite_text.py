"""One row of text that is not UTF-8 must not fail the others that a statement gives."""

from queue_runtime import Runtime
from queue_runtime.storage.operation import query


async def test_each_row_is_given_once_and_damaged_text_is_replaced(tmp_path):
    sql = "SELECT column1, CAST(column2 AS text) FROM (VALUES (1, 'é'), (2, x'61ff'), (3, x'80'))"
    expected = [(1, "é"), (2, "a\ufffd"), (3, "\ufffd")]
    async with (
        Runtime(f"sqlite:///{tmp_path}/queue.db") as runtime,
        runtime._connections.session() as session,
    ):
        assert await session.store.read(query(sql)) == expected
        insert = f"INSERT INTO {{queues}} (name, metadata) {sql} RETURNING name + 0, metadata"
        assert sorted(await session.store.write(lambda: query(insert))) == expected
