"""Concurrency and rate limits: what tasks declare, and the arithmetic of each key."""

import math
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from msgspec import Struct

from queue_runtime.arguments import keys
from queue_runtime.arguments.payloads import read
from queue_runtime.errors import ConfigurationError
from queue_runtime.model.row import Row
from queue_runtime.model.scope import check_scope, headers_of
from queue_runtime.values import (
    SECOND,
    Duration,
    check_amount,
    check_int,
    check_key,
    check_name,
    micros,
    refuse,
)


class Allowance(Struct, frozen=True, omit_defaults=True):
    """What a limit allows per key: `amount` jobs at once or, with `per`, tokens in that time."""

    amount: float
    per: int | None = None
    burst: float = 0.0
    by: str | None = None
    """In a declaration, what some task's keys are made of. See `key_form`."""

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

    def at_rate(self, rate: object, per: object, burst: object) -> "Allowance":
        """An override. Its usual burst follows the rate, but grows no more than the pace does."""
        wanted = Allowance.of_rate(rate, per, burst)
        if burst is not None or not (wanted.amount and wanted.per and self.amount and self.per):
            return wanted
        more = wanted.amount / self.amount
        faster = more * self.per / wanted.per
        scaled = self.burst * min(more, max(faster, 1.0))
        return Allowance.of_rate(rate, per, max(scaled, min(self.burst, 1.0)))

    @property
    def is_nothing(self) -> bool:
        return not (self.amount or self.burst)

    @property
    def fills_quickly(self) -> bool:
        return self.per is not None and self.burst * self.per < self.amount * _QUICK_FILL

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

    `by` names the argument whose value is the key. Without it there is one key. With `scope`,
    such as `("tenant",)`, each tenant has keys of its own; with `()` all share them.
    """

    name: str
    limit: int
    _: KW_ONLY
    by: str | None = None
    scope: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        _check(self)


@dataclass(frozen=True)
class RateLimit:
    """A bucket per key that gains `rate` tokens each `per` and holds `burst` (default: `rate`).

    A job spends its `cost` each time that it starts, but pays with added tokens only once.
    `by` names the argument whose value is the key. `scope` is as for a `ConcurrencyLimit`.
    """

    name: str
    rate: float
    per: Duration = 1
    _: KW_ONLY
    burst: float | None = None
    by: str | None = None
    scope: tuple[str, ...] | None = None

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
    check_scope(limit.scope, "a limit's scope")
    allowance_of(limit)


def check_tenancy(limit: Limit, headers: Collection[str]) -> None:
    """`headers` are the middleware's scope.

    Only the application knows whether two tenants mean the same by a key: a host, or user 1.
    """
    if unknown := set(limit.scope or ()).difference(headers):
        raise ConfigurationError(
            f"limit {limit.name!r} has {min(unknown)!r} in its scope, but no middleware has"
        )
    if headers and limit.by and limit.scope is None and limit.by.split(".")[-1] not in headers:
        raise ConfigurationError(
            f"it is unclear whether tenants share the keys of limit {limit.name!r}. Give it"
            f" scope={tuple(headers)!r} if each tenant has its own {limit.by!r}, or else scope=()"
        )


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


def paid_gates(row: Row) -> list[str]:
    return read(row.paid, list[str], []) if row.paid else []


def limit_key(value: object) -> str:
    return keys.stored_key(value, "the key of a limit")


def key_form(limit: Limit) -> str:
    """What its keys are made of, such as "tenant/user" for keys like "acme/ada"."""
    return "/".join(filter(None, (*(limit.scope or ()), limit.by)))


def gate_for(limit: Limit, values: Mapping[str, Any], job: Row) -> str:
    """The gate that a job must pass. `values` are its arguments."""
    key = "" if limit.by is None else limit_key(keys.pick(values, limit.by))
    if limit.scope:
        headers = headers_of(job)
        tenant = [headers.get(h, "").replace("%", "%25").replace("/", "%2F") for h in limit.scope]
        key = limit_key("/".join([*tenant, key] if limit.by else tenant))
    return gate_name(limit.name, key)


AHEAD = 60_000
"""How many microseconds before its tokens come a job may be claimed, to wait for them in its slot.

A bucket that fills quickly would otherwise overflow while its next job is woken and claimed.
"""
_WAKE_AHEAD = 40_000
_QUICK_FILL = SECOND // 2
_ROUNDING = 1e-9
_NO_ROOM = -1.0
"""Too little even for a job that costs nothing."""


class Terms(Struct, frozen=True, gc=False):
    """A limit as the database knows it, with what has been said of one key if it is a gate's."""

    declared: Allowance
    override: Allowance | None
    revision: int
    key_override: Allowance | None = None
    held_until: int | None = None
    """The end of a hold, if one is in force."""

    @property
    def allowance(self) -> Allowance:
        """A key's own override comes first, unless the whole limit is halted."""
        if self.override and self.override.is_nothing:
            return self.override
        return self.key_override or self.override or self.declared

    @property
    def is_halted(self) -> bool:
        return bool(self.override or self.key_override) and self.allowance.is_nothing

    @property
    def grant(self) -> float:
        """The tokens that a prepaid key starts with. Nothing refills them once they are spent."""
        return 0.0 if self.declared.amount else self.declared.burst

    def can_ever_fit(self, cost: float | None) -> bool:
        """An override can be lifted, so only a cost that no allowance fits is hopeless."""
        cost = 1.0 if cost is None else cost
        raised = any(cost <= one.burst for one in (self.override, self.key_override) if one)
        return raised or self.declared.can_ever_fit(cost)


class Gate(Struct):
    """Slots in use or tokens left, and the waitlists (a queue and a kind) that have jobs.

    A gate whose limit no worker has declared has no `terms`, and holds nothing back.
    """

    name: str
    used: int
    tokens: float | None
    earned: float | None
    """The part of `tokens` that came from the rate. Only this part is ever cut."""
    frozen: float | None
    """During a halt, the part of `tokens` that was there before it, and cannot be spent."""
    refilled_at: int
    wake_at: int | None
    waitlists: set[tuple[str, str]]
    terms: Terms | None
    bucket: Allowance | None = None
    """The allowance, if this is a rate limit's gate."""
    slots: float = math.inf
    held_until: int | None = None
    may_look_ahead: bool = False
    """False under a clock that tests set, since no worker can wait for that."""

    def __post_init__(self) -> None:
        if self.terms:
            allowance, self.held_until = self.terms.allowance, self.terms.held_until
            if allowance.per:
                self.bucket = allowance
            else:
                self.slots = allowance.amount

    @property
    def added(self) -> float:
        """The tokens that somebody has put in, and may have paid for."""
        added = (self.tokens or 0.0) - (self.earned or 0.0)
        return added if added > _ROUNDING else 0.0

    def refill(self, now: int) -> None:
        """Bring the tokens up to date with the time and the terms. A new bucket is full."""
        terms, bucket = self.terms, self.bucket
        if not (terms and bucket and bucket.per):
            return
        if self.tokens is None:
            added, earned = terms.grant, math.inf
        else:
            if self.earned is None:  # a stored bucket may have only its total
                self.earned = min(self.tokens, terms.declared.burst - terms.grant)
            added, earned = self.added, min(self.earned, self.tokens)
        gained = max(now - self.refilled_at, 0) * bucket.amount / bucket.per
        space = max(bucket.burst - added, 0.0)
        kept = space if self.tokens is None else min(earned, bucket.burst)
        self.earned = max(kept, min(earned + gained, space))
        self.tokens = added + self.earned
        self.refilled_at = max(now, self.refilled_at)
        if not terms.is_halted:
            self.frozen = None
        else:
            self.frozen = added if self.frozen is None else min(self.frozen, added)

    def add(self, tokens: float) -> None:
        """A negative amount takes back added tokens, and no others."""
        if self.tokens is not None:
            self.tokens += max(tokens, -self.added)
            self.frozen = self.frozen and min(self.frozen, self.added)

    def fill(self) -> None:
        """Top the bucket up to its burst."""
        if self.bucket and (missing := self.bucket.burst - (self.tokens or 0.0)) > 0:
            self.tokens = self.bucket.burst
            if self.terms and not self.terms.grant:
                self.earned = (self.earned or 0.0) + missing

    def start_anew(self, now: int) -> None:
        """Forget the added tokens too."""
        self.tokens = self.earned = self.frozen = None
        self.refill(now)

    @property
    def room(self) -> float:
        """Free slots, or tokens that may be spent."""
        if self.held_until:
            return _NO_ROOM
        return self._spendable + _ROUNDING if self.bucket else self.slots - self.used

    @property
    def _spendable(self) -> float:
        return (self.tokens or 0.0) - (self.frozen or 0.0)

    def price(self, cost: float | None) -> float:
        """How much room a job of this cost takes."""
        return cost if self.bucket and cost is not None else 1.0

    @property
    def is_shut(self) -> bool:
        """Whether it is on hold or halted, which stops even a job that has paid."""
        return bool(self.held_until or (self.terms and self.terms.is_halted))

    def take(self, cost: float | None) -> bool:
        """Earned tokens are spent first. Gives whether added ones were needed too."""
        added = self.added
        if self.bucket:
            price = self.price(cost)
            self.tokens = max((self.tokens or 0.0) - price, 0.0)
            self.earned = max((self.earned or 0.0) - price, 0.0)
        else:
            self.used += 1
        return self.added < added - _ROUNDING

    @property
    def _looks_ahead(self) -> bool:
        is_quick = self.bucket is not None and self.bucket.fills_quickly
        return self.may_look_ahead and is_quick and not self.held_until

    def start_for(self, price: float, now: int) -> int | None:
        """When a job that is admitted now may start, or None if it must be refused.

        Its tokens are taken as of that time, so `refilled_at` is then ahead of the clock.
        """
        if self.room >= price:
            is_ahead = self.may_look_ahead and now < self.refilled_at <= now + AHEAD
            return self.refilled_at if is_ahead else now
        at = self._filled_at(price) if self._looks_ahead else None
        return at if at is not None and at <= now + AHEAD else None

    def room_ahead(self, now: int) -> float:
        """The `room`, with the tokens that `start_for` may hand out before they have come."""
        if not (self._looks_ahead and self.bucket and self.bucket.per):
            return self.room
        return (
            self.room
            + max(now + AHEAD - self.refilled_at, 0) * self.bucket.amount / self.bucket.per
        )

    def wakes_at(self, price: float) -> int | None:
        """When to wake a job that does not fit, so that it is claimed in time."""
        at = self.opens_at(price)
        return at - _WAKE_AHEAD if at is not None and self._looks_ahead else at

    def opens_at(self, price: float) -> int | None:
        """When to look again for a job that does not fit, or None if time alone will not help."""
        return self.held_until or self._filled_at(price)

    def _filled_at(self, tokens: float) -> int | None:
        bucket = self.bucket
        if not (bucket and bucket.per and bucket.amount and tokens <= bucket.burst):
            return None
        missing = max(tokens - self._spendable, 0.0)
        return self.refilled_at + min(math.ceil(missing * bucket.per / bucket.amount), 2**55)

    def idle_at(self, now: int) -> int | None:
        """When this gate will be no different from a new one, so that its row can go."""
        if self.used or self.waitlists:
            return None
        terms, bucket = self.terms, self.bucket
        if not (terms and bucket):
            return None if self.added else now
        if self.added != terms.grant:
            return None
        return now if (self.tokens or 0.0) >= bucket.burst else self._filled_at(bucket.burst)
