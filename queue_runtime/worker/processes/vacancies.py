"""The count of idle child processes, which all of a worker's fetchers draw on."""

from collections.abc import Callable, Iterable


class Vacancies:
    """A claim takes some before it starts, and gives back those that it found no job for."""

    def __init__(self, kinds: Iterable[str] = ()) -> None:
        self.kinds = frozenset(kinds)
        """The kinds that need a process."""
        self._count = 0
        self._waiting: set[Callable[[], None]] = set()

    def take(self, most: int) -> int:
        taken = max(min(self._count, most), 0)
        self._count -= taken
        return taken

    def add(self, count: int) -> None:
        """It is negative for a process that died while idle."""
        self._count += count
        while self._count > 0 and self._waiting:
            self._waiting.pop()()

    def when_free(self, poke: Callable[[], None]) -> None:
        self._waiting.add(poke)
        self.add(0)
