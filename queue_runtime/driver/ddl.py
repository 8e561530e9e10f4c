"""How one database's schema is changed while it is in use."""

from collections.abc import Sequence
from typing import ClassVar


class Ddl:
    """The defaults suit a database whose writers take turns, and which only ever waits for one.

    `:table` is a table's name as `Dialect.table` gives it.
    """

    begin: ClassVar[str] = "BEGIN"
    indexes: ClassVar[str | None] = None
    """Gives the name of each index on `:table`, and whether it is complete. Without this, indexes
    are built in their migration's transaction."""
    users: ClassVar[str | None] = None
    """Gives an id and a description of each other transaction that has a lock on `:table`."""
    builders: ClassVar[str | None] = None
    """Describes each other session that is building or dropping an index on `:table`."""

    def lock(self, tables: Sequence[str]) -> list[str]:
        """Statements that lock tables to alter them, and fail rather than keep others waiting."""
        return []

    def build(self, name: str, definition: str) -> str:
        """A statement that builds an index outside any transaction."""
        return f"CREATE INDEX IF NOT EXISTS {name} {definition}"

    def drop(self, index: str) -> list[str]:
        """Statements that remove what an interrupted build has left of an index."""
        return []
