"""Holds, during which nothing starts on one key of a limit, or on any.

A hold is only ever inserted, and the latest end counts. So placing one waits for no other
transaction. It wakes nothing either: a job that a held gate refuses sets the timer for its end.
"""

from collections.abc import Iterable, Mapping

from queue_runtime.driver import Batch
from queue_runtime.model.outcomes import Failed, Outcome, Snoozed
from queue_runtime.operations.waits import upgrade
from queue_runtime.storage.operation import BATCH_SIZE, Operation, query


def end_of(name: str) -> str:
    """SQL for the end of the hold on a gate or a limit. It is NULL if none is in force."""
    return f"""(
        SELECT max(held_until) FROM {{limit_holds}} AS hold
        WHERE hold.name = {name} AND held_until > {{now}}
    )"""


def place(durations: Mapping[str, int]) -> Operation[None]:
    """Each name is a gate's, or a limit's for all of its keys."""
    if durations:
        yield from upgrade.try_raise()  # version 1 would not heed it
        yield from query(
            """
            INSERT INTO {limit_holds} (name, held_until)
            SELECT held, {now} + duration FROM :holds AS holds
            """,
            holds=Batch.of_rows((("held", str), ("duration", int)), durations.items()),
        )


def asked_for(outcomes: Iterable[Outcome]) -> dict[str, int]:
    """The longest hold that these outcomes ask for at each gate."""
    asking = [one for one in outcomes if isinstance(one, Snoozed | Failed)]
    return dict(sorted((one.hold, one.delay) for one in asking if one.hold and one.delay))


def forget_ended() -> Operation[bool]:
    """Gives whether there may be more."""
    ended = yield from query(
        f"""
        DELETE FROM {{limit_holds}} WHERE id IN {{
            SELECT id FROM {{limit_holds}} WHERE held_until <= {{now}}
            LIMIT {BATCH_SIZE} {{skip_locked}}
        }} RETURNING 1
        """
    )
    return len(ended) == BATCH_SIZE
