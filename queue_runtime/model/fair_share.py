"""The arithmetic of fair share: the turns in which the jobs of different keys start.

A turn is a virtual time. It is stored in `run_at`, so the claim and the limits' waitlists follow it
with no order of their own. A key's turns are one round apart, divided by their weight. All turns
lie beyond any real time, so a backlog of them never stands before a job that has no key.
"""

from msgspec.structs import replace

from queue_runtime import values
from queue_runtime.arguments import keys
from queue_runtime.model.row import Row

ROUND = 100_000_000
FIRST_TURN, LAST_TURN = 2**58, 2**63 - 2
MIN_WEIGHT, MAX_WEIGHT = 0.001, 1_000_000


def key_of(value: object) -> str:
    return keys.stored_key(value, "a fair key")


def check_weight(value: object) -> float:
    match value:
        case int() | float() if value is not True and MIN_WEIGHT <= value <= MAX_WEIGHT:
            return float(value)
    raise values.refuse("weight", f"a number from {MIN_WEIGHT} to {MAX_WEIGHT:,}", value)


def keyed(row: Row, key: str, weight: float | None) -> Row:
    return replace(row, fair_key=key, weight=weight)


def rota_of(gate: str | None) -> str:
    """Jobs behind a limit move at its pace, so each limit has a rota, and "" is for the rest."""
    return gate.partition("\n")[0] if gate else ""


def next_turn(last: int | None, front: int, weight: float | None) -> int:
    """`last` is the turn of the key's last waiting job, and `front` the next to be served.

    Only waiting jobs count, so a key neither saves up turns nor pays for those that it has had.
    """
    step = round(ROUND / weight) if weight else ROUND
    # A newcomer goes just before the second job of the key that is at the front.
    return min(front + step - 1 if last is None else max(last, front) + step, LAST_TURN)


def needs_turn(row: Row, gate: str | None) -> bool:
    """Whether the job must be given a turn before it can wait at this gate, or for a worker."""
    return row.fair_key is not None and row.rota != rota_of(gate)


def without_turn(row: Row) -> Row:
    """The job with its due time back in `run_at`."""
    if row.turn is None:
        return row
    return replace(row, run_at=row.due, due_at=None, turn=None, rota=None)
