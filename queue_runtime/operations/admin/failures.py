"""Failed jobs, grouped by cause."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from queue_runtime.model import causes
from queue_runtime.model.payloads import read
from queue_runtime.operations.admin.filters import latest_message
from queue_runtime.storage.operation import Operation, dialect, query


@dataclass(frozen=True, slots=True)
class FailureGroup:
    """Jobs of one kind whose last errors have one cause. The filter `error` finds just these.

    `error` has `<*>` where their messages differ, and `example` is the latest one's first line.
    """

    kind: str
    error: str
    count: int
    latest_id: int
    example: str = ""


@dataclass(slots=True)
class _Members:
    count: int = 0
    latest: tuple[int, str] = (0, "")
    headlines: set[str] = field(default_factory=set)


class Grouping:
    def __init__(self) -> None:
        self._groups: dict[tuple[str, str], _Members] = {}

    def add(self, ids: Sequence[int]) -> Operation[None]:
        found = yield from query(
            f"""
            SELECT kind, error, {latest_message((yield from dialect()))}, count(*), max(id)
            FROM {{jobs}} WHERE id IN :ids AND error IS NOT NULL GROUP BY 1, 2, 3
            """,
            ids=list(ids),
        )
        for kind, headline, message, count, latest in found:
            cause = causes.cause_of(read(message, str, headline))
            members = self._groups.setdefault((kind, cause), _Members())
            members.count += count
            members.latest = max(members.latest, (latest, headline))
            members.headlines.add(headline)

    def largest_first(self) -> list[FailureGroup]:
        """A group goes by its first line if it has only one, and shares that with no other."""
        uses = Counter(
            (kind, line) for (kind, _), m in self._groups.items() for line in m.headlines
        )
        groups = []
        for (kind, cause), members in self._groups.items():
            id, line = members.latest
            is_its_own = len(members.headlines) == 1 and uses[kind, line] == 1
            error = line if is_its_own and not causes.is_cause(line) else causes.as_filter(cause)
            groups.append(FailureGroup(kind, error, members.count, id, line))
        return sorted(groups, key=lambda group: (-group.count, -group.latest_id))
