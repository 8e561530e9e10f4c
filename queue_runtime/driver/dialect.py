"""Renders the portable SQL of the operations for one database.

Statements are plain SQL with these additions:

- `{jobs}` and the like are tables. `{now}` is the database's clock in microseconds.
  In a write, keep it out of `CASE` and `coalesce`, or Citus cannot send the statement to its node.
- `{in_sequence}` is a true condition, for an `INSERT ... SELECT` that joins a table. It makes the
  new rows' numbers come from the same counter as those of every other insert.
- `{for_update}` and `{skip_locked}` are lock clauses.
- `{pin}` keeps rows from being deleted, but not from being locked or changed. `{skip_pinned}`
  locks rows for deleting, and skips those that are pinned or locked.
- `:name` is a parameter: a number, a string, None or a `Batch`.
- `IN :name` takes a list.
- `IN {SELECT ...}` runs its subquery first, and then finds the rows by index.
- `{id = job}` joins a table to a batch, and finds each row by index.
- `JOIN {jobs ON parent_id = job}` looks the table's rows up for each row before it, by that
  condition alone, whatever the statistics say.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from enum import Enum
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, TypeAlias

from queue_runtime.errors import ConfigurationError

TABLE_PREFIX = "queue_runtime_"


class Placeholder(Enum):
    DOLLAR = "$1"
    QMARK = "?"
    FORMAT = "%s"


class Query(NamedTuple):
    sql: str
    args: Sequence[Any] = ()


class Statement(NamedTuple):
    """`announce` is sent to listeners on commit, if `sql` is empty or gives a row.

    With `only_locks`, it is only about row locks. Where a writer locks the whole database, such a
    statement is not run, and gives no rows.
    """

    sql: str
    params: Mapping[str, Any] = {}
    announce: Collection[str] = ()
    only_locks: bool = False


Columns: TypeAlias = tuple[tuple[str, type], ...]


class Batch:
    """Many rows as one parameter, which stands where a table would. It has at least one row.

    A column with the same value throughout is sent once, which is the case for most of them.
    """

    __slots__ = ("constants", "shape", "varying")

    def __init__(self, columns: Columns, values: Sequence[Sequence[Any]]) -> None:
        """`values` has a sequence for each column."""
        count = len(values[0])
        self.constants = [column[0] for column in values]
        self.varying: list[Sequence[Any]] = []
        if count == 1:
            self.shape = (columns, (False,) * len(values))
            return
        varies = [column.count(column[0]) < count for column in values]
        varies[0] = varies[0] or not any(varies)
        self.shape = (columns, tuple(varies))
        self.varying = [column for column, v in zip(values, varies, strict=True) if v]

    @classmethod
    def of_rows(cls, columns: Columns, rows: Collection[Sequence[Any]]) -> "Batch":
        return cls(columns, list(zip(*rows, strict=True)))


Getter: TypeAlias = Callable[[Any], Any]
Bind: TypeAlias = Callable[[Getter], str]
"""Adds an argument, computed from the parameter's value, and returns its placeholder."""

# Each of these begins with a literal, and then looks back: a leading `\b` is tried at every letter.
_PARAMETER = re.compile(r"(?:IN :(?<!\wIN :)|:(?<![:\w]:))([a-z_]\w*)")
_SUBQUERY = re.compile(r"IN (?<!\wIN )\{([^{}]*)\}")
_JOIN = re.compile(r"JOIN (?<!\wJOIN )\{(\w+) ON ([^{}]*)\}")
_LOCKS = {
    "{for_update}": "FOR NO KEY UPDATE",
    "{skip_locked}": "FOR NO KEY UPDATE SKIP LOCKED",
    "{pin}": "FOR KEY SHARE",
    "{skip_pinned}": "FOR UPDATE SKIP LOCKED",
}
_SLOT = re.compile(r"\0(\d+)\0")


def _shape(value: object) -> object:
    if type(value) is Batch:
        return value.shape
    if type(value) is list:
        return (type(value[0]) if value else None,)
    return type(value)


def _base_type(cls: type) -> type:
    return next(base for base in (str, float, int) if issubclass(cls, base))


def schema_name(schema: str | None) -> str | None:
    """The same name, if it is safe in SQL."""
    if schema is not None and not re.fullmatch(r"[\w -]{1,63}", schema, re.ASCII):
        raise ConfigurationError(
            f"schema={schema!r} must be 1 to 63 letters, digits, spaces, '_' or '-'"
        )
    return schema


class Ddl:
    """How a schema is changed while it is in use.

    The defaults suit a database that has one writer at a time.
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


class Dialect(ABC):
    migrations: ClassVar[str]
    """The folder of this dialect's migrations: one of ours, or "package:folder"."""
    placeholder: ClassVar[Placeholder]
    locks_rows: ClassVar[bool]
    """False if a writer locks the whole database."""

    now: ClassVar[str]
    in_sequence: ClassVar[str] = "true"
    length: ClassVar[str] = "length"
    """The function that gives the size of a text, if possible without reading it."""
    table_exists: str
    """Gives a row if the table `:name` exists."""
    next_ids: ClassVar[str]
    """Takes `:count` ids from the jobs table's sequence, and gives each, or only the last."""
    last_id: ClassVar[str | None] = None
    """The id that `next_ids` last gave on this connection. It saves a pipeline a round trip."""
    announce: str
    """Sends `:message` to listeners on commit."""
    join_transaction: ClassVar[str | None] = None
    """Runs first in the application's transaction, if that needs to be made a writer."""
    impatient: ClassVar[str | None] = None
    """Makes this transaction raise `Contended` rather than wait for another's row."""
    brief_waits: ClassVar[str | None] = None
    """The same, after about as long as one of our own transactions can take."""

    sees_commits: ClassVar[str] = "true"
    """A condition: this transaction sees what others have committed since it began."""
    ddl: Ddl = Ddl()

    def __init__(self) -> None:
        self._compile = lru_cache(1024)(self._compile_uncached)

    @property
    def schema(self) -> str | None:
        """The schema that `table` puts before each name."""
        return None

    def table(self, name: str) -> str:
        return TABLE_PREFIX + name

    def before_migrating(self) -> list[str]:
        """Statements that keep other migrators out until this transaction ends."""
        return []

    def check_schema(self) -> Generator[Statement, Any, None]:
        """Statements that raise `ConfigurationError` if the tables are another schema's."""
        yield from ()

    def announcing(self, sql: str) -> str | None:
        """If there is one, a statement that is `sql`, and also `announce` if `sql` gives a row."""
        return None

    def first_rows(self, table: str, where: str, column: str, count: int, order: str) -> str:
        """Locks the first `:limit` unlocked rows, and selects their `id` and `size` of `args`.

        `column` must be one of `:value0` to `:value<count - 1>`. An index has `column`
        just before the columns of `order`.
        """
        values = ", ".join(f":value{i}" for i in range(count))
        return (
            f"SELECT id, {self.length}(args) AS size FROM {table}"
            f" WHERE {where} AND {column} IN ({values})"
            f" ORDER BY {order} LIMIT :limit {{skip_locked}}"
        )

    def ascii_lower(self, sql: str) -> str:
        """Text with the letters A to Z in lower case, whatever the database's locale."""
        return f"lower({sql})"

    def last_text(self, column: str, key: str) -> str:
        """In a JSON array of objects whose first member is the text `key`: the last one's, as JSON.

        It is NULL if the column holds anything else.
        """
        value = f"json_quote(json_extract({column}, '$[#-1].{key}'))"
        return f"CASE WHEN json_valid({column}) THEN {value} END"

    def typed(self, sql: str, cls: type) -> str:
        """A placeholder or NULL, marked as an int, a float or a str."""
        return sql

    @abstractmethod
    def in_list(self, cls: type, bind: Bind) -> str:
        """Renders `IN :name`."""

    def in_subquery(self, sql: str) -> str:
        return f"IN ({sql})"

    def lookup(self, key: str, value: str) -> str:
        """Renders `{key = value}`: a join that finds each row by its key, and never scans."""
        return f"{key} = {value}"

    def join_each(self, table: str, condition: str) -> str:
        """Renders `JOIN {table ON condition}`."""
        return f"JOIN {self.table(table)} ON {condition}"

    @abstractmethod
    def unpack(self, columns: Columns, bind: Bind) -> tuple[str, list[str]]:
        """A row source for a batch's `varying` columns, and an expression for each."""

    def render(
        self, sql: str, params: Mapping[str, Any], placeholder: Placeholder | None = None
    ) -> Query:
        """A parameter `now` stands in for the database's clock."""
        shapes = tuple(map(_shape, params.values()))
        placeholder = placeholder or self.placeholder
        text, getters = self._compile(
            sql, tuple(params), shapes, placeholder, self.now, self.schema
        )
        return Query(text, [get(params[name]) for name, get in getters])

    def _compile_uncached(
        self,
        sql: str,
        names: tuple[str, ...],
        shapes: tuple[Any, ...],
        placeholder: Placeholder,
        now: str,
        schema: str | None,  # only a key of the cache: it may be learned from a connection
    ) -> tuple[str, list[tuple[str, Getter]]]:
        shape_of = dict(zip(names, shapes, strict=True))
        getters: list[tuple[str, Getter]] = []
        rendered: dict[str, str] = {}

        def parameter(match: re.Match[str]) -> str:
            def bind(get: Getter) -> str:
                getters.append((match[1], get))
                return f"\0{len(getters)}\0"

            if match[0] not in rendered:
                rendered[match[0]] = self._parameter(shape_of[match[1]], bind)
            return rendered[match[0]]

        sql = sql.replace("{now}", ":now" if "now" in names else now)
        sql = sql.replace("{in_sequence}", self.in_sequence)
        for name, clause in _LOCKS.items():
            sql = sql.replace(name, clause if self.locks_rows else "")
        sql = re.sub(r"\{(\w+)\}", lambda match: self.table(match[1]), sql)
        sql = re.sub(r"\{([\w.]+) = (\w+)\}", lambda match: self.lookup(*match.groups()), sql)
        sql = _SUBQUERY.sub(lambda match: self.in_subquery(match[1]), sql)
        sql = _JOIN.sub(lambda match: self.join_each(*match.groups()), sql)
        sql = _PARAMETER.sub(parameter, sql)
        if placeholder is Placeholder.DOLLAR:
            return _SLOT.sub(r"$\1", sql), getters
        in_order = [getters[int(number) - 1] for number in _SLOT.findall(sql)]
        if placeholder is Placeholder.FORMAT:
            sql = sql.replace("%", "%%")
        return _SLOT.sub(placeholder.value, sql), in_order

    def _parameter(self, shape: Any, bind: Bind) -> str:
        match shape:
            case (None,):
                return "IN (NULL)"
            case (cls,):
                return self.in_list(_base_type(cls), bind)
            case (columns, varies):
                return self._batch(columns, varies, bind)
        if shape is type(None):
            return "NULL"
        cls = _base_type(shape)
        return self.typed(bind(cls), cls)

    def _batch(self, columns: Columns, varies: tuple[bool, ...], bind: Bind) -> str:
        varying = tuple(column for column, v in zip(columns, varies, strict=True) if v)
        source, expressions = self.unpack(varying, bind) if varying else ("", [])
        selected = []
        for index, (name, cls) in enumerate(columns):
            if varies[index]:
                value = expressions.pop(0)
            else:
                value = self.typed(bind(_constant(index, cls)), cls)
            selected.append(f"{value} AS {name}")
        return f"(SELECT {', '.join(selected)}{source and ' FROM '}{source})"


def _constant(index: int, cls: type) -> Getter:
    def get(batch: Batch) -> Any:
        value = batch.constants[index]
        return None if value is None else cls(value)

    return get
