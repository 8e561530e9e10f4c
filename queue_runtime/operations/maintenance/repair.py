"""A slow sweep that mends what jobs wait for after outside damage, such as rows deleted by hand."""

from queue_runtime.operations.lifecycle import logs
from queue_runtime.operations.waits.reason import Repair
from queue_runtime.operations.waits.registry import REASONS
from queue_runtime.storage.operation import Operation


def find() -> Operation[list[Repair]]:
    repairs = yield from logs.sweep()
    for reason in REASONS:
        repairs += yield from reason.sweep()
    return repairs
