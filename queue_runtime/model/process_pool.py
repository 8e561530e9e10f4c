"""The options of a worker's child processes."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from queue_runtime.values import check_int, refuse

MAX_SIZE = 1024


@dataclass(frozen=True)
class ProcessPool:
    """The child processes in which a worker runs its `process=True` tasks.

    `size` defaults to one for each usable core. A process is replaced after `max_jobs`.
    `max_memory` is in resident bytes: a job that takes its process past it fails, and a process
    that has kept half of its spare memory is replaced between jobs.

    Each process calls `runtime` for a runtime that no module holds, and `deps` for its `ctx.deps`.
    Both must be functions that it can import.
    """

    size: int | None = None
    max_jobs: int | None = None
    max_memory: int | None = None
    _: KW_ONLY
    runtime: Callable[[], Any] | None = None
    deps: Callable[[], Any] | None = None

    def __post_init__(self) -> None:
        if self.size is not None:
            check_int(self.size, "a process pool's size", 1, MAX_SIZE)
        if self.max_jobs is not None:
            check_int(self.max_jobs, "max_jobs", 1)
        if type(self.max_memory) is float and self.max_memory.is_integer():  # such as 2e9
            object.__setattr__(self, "max_memory", int(self.max_memory))
        if self.max_memory is not None:
            check_int(self.max_memory, "max_memory, in bytes,", 2**20, 2**60)
        for name in ("runtime", "deps"):
            if not ((make := getattr(self, name)) is None or callable(make)):
                raise refuse(f"a process pool's {name}", "a function that makes it", make)
