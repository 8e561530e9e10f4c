"""Every reason to wait."""

from collections.abc import Sequence

from queue_runtime.model.row import DELAYED, State
from queue_runtime.operations.waits.children import Children, Orphans
from queue_runtime.operations.waits.debounce import Debounce
from queue_runtime.operations.waits.dependencies import Dependencies, Watchers
from queue_runtime.operations.waits.fair_share import FairShare
from queue_runtime.operations.waits.group import Group
from queue_runtime.operations.waits.limit import Limit
from queue_runtime.operations.waits.reason import WaitReason
from queue_runtime.operations.waits.signals import Signals, Sleep
from queue_runtime.operations.waits.upgrade import Upgrade
from queue_runtime.storage.effects import Change, Effects, Topic, ends, queue_topic

REASONS: tuple[WaitReason, ...] = (
    Upgrade(),
    Orphans(),
    Watchers(),
    Dependencies(),
    Children(),
    Signals(),
    Sleep(),
    Debounce(),
    Group(),
    FairShare(),
    Limit(),
)
"""In lock order: first those that lock jobs, then the gates of groups, turns and limits."""

BY_NAME = {reason.name: reason for reason in REASONS if reason.name}
SUBJECTS = [reason.subject for reason in REASONS if reason.subject]


def effects_of(changes: Sequence[Change]) -> Effects:
    """The wake-ups and announcements that follow from changes to jobs."""
    effects = Effects(topics={topic for change in changes if (topic := _topic(change))})
    for reason in REASONS:
        effects.add(reason.wakes(changes))
    return effects


def _topic(change: Change) -> str | None:
    before, after = change
    if after.state == State.AVAILABLE:
        return queue_topic(after.queue)
    if after.state in DELAYED or after.wait_until is not None:
        return Topic.DUE
    if after.state == State.RUNNING:
        return Topic.CONTROL if after.cancel_requested else None
    return Topic.FINISHED if before.state != State.RUNNING and ends(before, after) else None
