"""How one database's tables are described and filled, when a whole queue is copied."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from queue_runtime.driver.dialect import Columns, Query


class Bulk(ABC):
    """A `table`, or `:table`, is a name as `Dialect.table` gives it."""

    columns: ClassVar[str]
    """Gives each column of `:table`: its name, its type, its place in the primary key or 0, and
    whether the database numbers it and never uses a number again."""
    identity: ClassVar[str]
    """Gives a row that is the same for `:table` by any URL, and differs for any other table."""
    length: ClassVar[str]
    """The function that gives the size of a text."""

    @abstractmethod
    def insert(
        self, table: str, columns: Columns, values: Sequence[Sequence[Any]]
    ) -> Iterator[Query]:
        """Store rows exactly, with their ids. `values` has a sequence for each column."""

    @abstractmethod
    def clear(self, table: str) -> str:
        """A statement that deletes every row."""

    @abstractmethod
    def last_id(self, table: str, column: str) -> str:
        """A query for the highest number that the column has been given."""

    @abstractmethod
    def set_last_id(self, table: str, column: str) -> str:
        """A statement after which the column is given numbers above `:last`."""

    @abstractmethod
    def stamp(self, table: str) -> str:
        """A query whose answer changes when the table is written to, and may at other times."""

    def filled(self, table: str) -> list[str]:
        """Statements to run once a table has all of its rows."""
        return []
