"""Concurrency and rate limits, as tasks declare them."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from msgspec import Struct

from queue_runtime.model import keys
from queue_runtime.model.values import (
    MAX_KEY_BYTES,
    SECOND,
    Duration,
    check_amount,
    check_int,
    check_key,
    check_name,
    micros,
    refuse,
    storable,
)


class Allowance(Struct, frozen=True, omit_defaults=True):
    """What a limit allows per key: `amount` jobs at once or, with `per`, tokens in that time."""

    amount: float
    per: int | None = None
    burst: float = 0.0

    @classmethod
    def of_slots(cls, limit: object) -> "Allowance":
        return cls(check_int(limit, "a concurrency limit", 0))

    @classmethod
    def of_rate(cls, rate: object, per: object, burst: object) -> "Allowance":
        amount = check_amount(rate, "a rate")
        usual_burst = max(amount, 1.0) if amount else 0.0
        return cls(
            amount,
            micros(per, "per", positive=True),
            usual_burst if burst is None else check_amount(burst, "burst"),
        )

    @property
    def is_nothing(self) -> bool:
        return not (self.amount or self.burst)

    def can_ever_fit(self, cost: float) -> bool:
        # With neither a rate nor a burst, the bucket holds whatever an operator puts in.
        return self.per is None or cost <= self.burst or self.is_nothing

    def __str__(self) -> str:
        if self.per is None:
            return f"{self.amount:g} at a time"
        return f"{self.amount:g} per {self.per / SECOND:g} s, burst {self.burst:g}"


@dataclass(frozen=True)
class ConcurrencyLimit:
    """At most `limit` jobs run at once per key, over all tasks, queues and workers.

    `by` names the argument whose value is the key. Without it there is one key.
    """

    name: str
    limit: int
    _: KW_ONLY
    by: str | None = None

    def __post_init__(self) -> None:
        _check(self)


@dataclass(frozen=True)
class RateLimit:
    """A bucket per key that gains `rate` tokens each `per` and holds `burst` (default: `rate`).

    A job spends its `cost` when it starts. `by` names the argument whose value is the key.
    """

    name: str
    rate: float
    per: Duration = 1
    _: KW_ONLY
    burst: float | None = None
    by: str | None = None

    def __post_init__(self) -> None:
        _check(self)
        if self.rate and self.burst == 0:
            raise refuse("burst", "above 0, or no job could ever start", self.burst)


Limit: TypeAlias = ConcurrencyLimit | RateLimit


def _check(limit: Limit) -> None:
    if "\n" in check_name(limit.name, "a limit's name"):
        raise refuse("a limit's name", "on one line", limit.name)
    if limit.by is not None:
        check_key(limit.by, "by")
    allowance_of(limit)


def allowance_of(limit: Limit) -> Allowance:
    if isinstance(limit, RateLimit):
        return Allowance.of_rate(limit.rate, limit.per, limit.burst)
    return Allowance.of_slots(limit.limit)


def gate_name(limit: str, key: str) -> str:
    return f"{limit}\n{key}"


def split_gate(gate: str) -> tuple[str, str]:
    """The limit's name and the key."""
    limit, _, key = gate.partition("\n")
    return limit, key


def limit_key(value: object) -> str:
    key = storable(keys.key_text(value))
    if len(key.encode()) > MAX_KEY_BYTES:
        raise refuse("the key of a limit", f"at most {MAX_KEY_BYTES:,} bytes long", key)
    return key


def gate_for(limit: Limit, values: Mapping[str, Any]) -> str:
    """The gate that a job with these arguments must pass."""
    key = "" if limit.by is None else limit_key(keys.pick(values, limit.by))
    return gate_name(limit.name, key)
