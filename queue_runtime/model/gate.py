"""The arithmetic of one key of one limit."""

import math

from msgspec import Struct

from queue_runtime.model.limits import Allowance

_ROUNDING = 1e-9


class Terms(Struct, frozen=True):
    """A limit as the database knows it. `revision` grows with every change."""

    declared: Allowance
    override: Allowance | None
    revision: int

    @property
    def allowance(self) -> Allowance:
        return self.override or self.declared

    def can_ever_fit(self, cost: float | None) -> bool:
        """An override can be lifted, so only a cost that neither allowance fits is hopeless."""
        cost = 1.0 if cost is None else cost
        raised = self.override is not None and cost <= self.override.burst
        return raised or self.declared.can_ever_fit(cost)


class Gate(Struct):
    """Slots in use or tokens left, and the waitlists (a queue and a kind) that have jobs.

    A gate whose limit no worker has declared has no `terms`, and holds nothing back.
    """

    name: str
    used: int
    tokens: float | None
    refilled_at: int
    revision: int
    wake_at: int | None
    waitlists: set[tuple[str, str]]
    terms: Terms | None
    bucket: Allowance | None = None
    """The allowance, if this is a rate limit's gate."""
    slots: float = math.inf

    def __post_init__(self) -> None:
        if self.terms and (allowance := self.terms.allowance):
            if allowance.per:
                self.bucket = allowance
            else:
                self.slots = allowance.amount

    def refill(self, now: int) -> None:
        """Bring the tokens up to date. A new bucket is full; one from `add_tokens` may be over."""
        if not (self.terms and (bucket := self.bucket) and bucket.per):
            return
        if self.tokens is None:
            self.tokens = bucket.burst
        elif self.tokens < bucket.burst or self.revision != self.terms.revision:
            gained = max(now - self.refilled_at, 0) * bucket.amount / bucket.per
            self.tokens = min(bucket.burst, self.tokens + gained)
        self.refilled_at = max(now, self.refilled_at)
        self.revision = self.terms.revision

    @property
    def room(self) -> float:
        """Free slots, or tokens."""
        return (self.tokens or 0.0) + _ROUNDING if self.bucket else self.slots - self.used

    def price(self, cost: float | None) -> float:
        """How much room a job of this cost takes."""
        return cost if self.bucket and cost is not None else 1.0

    def take(self, cost: float | None) -> None:
        if self.bucket:
            self.tokens = max((self.tokens or 0.0) - self.price(cost), 0.0)
        else:
            self.used += 1

    def filled_at(self, tokens: float) -> int | None:
        """When the bucket will hold `tokens`, or None if time alone will not do it."""
        bucket = self.bucket
        if not (bucket and bucket.per and bucket.amount and tokens <= bucket.burst):
            return None
        missing = max(tokens - (self.tokens or 0.0), 0.0)
        return self.refilled_at + min(math.ceil(missing * bucket.per / bucket.amount), 2**55)

    def idle_at(self, now: int) -> int | None:
        """When this gate will be no different from a new one, so that its row can go."""
        if self.used or self.waitlists:
            return None
        bucket = self.bucket
        if bucket is None or self.tokens == bucket.burst:
            return now
        return self.filled_at(bucket.burst) if self.room < bucket.burst else None
