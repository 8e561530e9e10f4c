"""Where an attempt is in its life: running, stopping and why, or over."""

import asyncio
from enum import Enum, auto


class Stop(Enum):
    """Why a handler is told to stop."""

    TIMEOUT = "it timed out"
    CANCEL = "its job was cancelled"
    SHUTDOWN = "the worker is stopping"
    LOST = "the worker lost its claim"


class Stage(Enum):
    STARTING = auto()
    IN_TASK = auto()
    IN_THREAD = auto()
    FINISHING = auto()
    """The handler has returned, but a step or a thread that it started has not."""
    ENDED = auto()
    ABANDONED = auto()
    """The worker has left, and will report no outcome."""


class Phase:
    stage = Stage.STARTING
    stopped: Stop | None = None
    interrupted = False
    """Whether the handler has been told of the stop. A thread that never asks has not."""
    is_over = False

    def __init__(self, task: asyncio.Task[None]) -> None:
        self.task = task

    def enter(self, stage: Stage) -> None:
        if not self.is_over:
            self.stage = stage
            self.is_over = stage is _ENDED or stage is _ABANDONED

    def stop(self, reason: Stop) -> bool:
        """Only the first call counts, so that a cancelled handler's `finally` blocks can await."""
        if self.stopped or self.is_over:
            return False
        self.stopped = reason
        if self.stage is Stage.IN_TASK:
            self.task.cancel()
        self.interrupted = self.stage in (Stage.STARTING, Stage.IN_TASK)
        return True

    def should_stop(self) -> bool:
        """For the handler to ask. Once it has been told so, what it returns no longer counts."""
        self.interrupted |= self.stopped is not None
        return self.interrupted


_ENDED, _ABANDONED = Stage.ENDED, Stage.ABANDONED
