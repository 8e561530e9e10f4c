"""Which jobs count as the same, and for how long one keeps the others out."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum
from functools import cached_property, lru_cache
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from queue_runtime.arguments import keys
from queue_runtime.arguments.payloads import json_text, read
from queue_runtime.errors import InvalidInput
from queue_runtime.model import scope
from queue_runtime.model.row import DEAD, DEFAULT_KEEP, FINAL, Row, State
from queue_runtime.values import Duration, check_key, micros, refuse


class EnqueueOutcome(StrEnum):
    """What an enqueue did."""

    INSERTED = "inserted"
    DUPLICATE = "duplicate"
    REPLACED = "replaced"
    REVIVED = "revived"


class DuplicateReason(StrEnum):
    """Why the holder of a key kept a duplicate out."""

    UNFINISHED = "unfinished"
    PERIOD = "period"
    COOLDOWN = "cooldown"
    STATE = "state"


class Reach(Struct, frozen=True, omit_defaults=True):
    """What the task and the middleware add to a `Unique`."""

    aliases: tuple[str, ...] = ()
    """The other kinds whose jobs hold the same keys."""
    scope: tuple[str, ...] = ()
    """The headers that are part of the key."""
    may_differ: tuple[str, ...] | None = None
    """If some middleware has no `scope`: the only headers in which a duplicate may differ."""
    keep_given: bool = False
    """Whether the task chose its `keep`, which then ends a hold that has no period."""

    @property
    def looks_further(self) -> bool:
        """Whether the unique index cannot decide alone."""
        return bool(self.aliases or self.scope) or self.may_differ is not None


class Rule(Struct, frozen=True, omit_defaults=True):
    """The stored part of a `Unique`. A holder blocks by its own rule, not by the newcomer's."""

    states: tuple[str, ...] = (State.RETRYABLE,)
    period: int | None = None
    cooldown: int | None = None
    replace: bool = False
    max_delay: int | None = None
    by: tuple[str, ...] | None = None
    reach: Reach = Reach()
    is_unconfirmed: bool = False
    """Whether the job may have a duplicate that its enqueue could not see. Its worker looks."""


@dataclass(frozen=True)
class Unique:
    """At most one unfinished job per kind and key.

    The key comes from all arguments, from those named in `by`, or is the string `key`.
    `period` keeps a completed holder blocking until that long after its creation, and `cooldown`
    keeps a discarded or cancelled one blocking for that long after it ended. `states` lists which
    of `retryable` and the final states hold the key. With `replace`, an enqueue updates the
    waiting holder, and puts it off until at most `max_delay` after its creation.
    """

    _: KW_ONLY
    by: Sequence[str] | None = None
    key: str | None = None
    period: Duration | None = None
    cooldown: Duration | None = None
    states: Collection[State | str] | None = None
    replace: bool = False
    max_delay: Duration | None = None

    def __post_init__(self) -> None:
        if self.by is not None:
            names = [self.by] if isinstance(self.by, str) else self.by
            if not isinstance(names, Iterable):
                raise refuse("Unique's by", "a list of argument names", self.by)
            object.__setattr__(self, "by", tuple(check_key(name, "by") for name in names))
        if self.key is not None:
            check_key(self.key, "a unique key")
            if self.by is not None:
                raise InvalidInput("Unique takes by= or key=, not both")
        if self.max_delay is not None and not self.replace:
            raise InvalidInput("Unique(max_delay=) needs replace=True")
        if self.replace and State.RETRYABLE not in self._held_states():
            raise InvalidInput('Unique(replace=True) needs "retryable" among its states')
        _ = self._stored_rule

    def _held_states(self) -> tuple[str, ...]:
        if self.states is None:
            return (State.RETRYABLE,) if self.period is None else (State.RETRYABLE, State.COMPLETED)
        listed = isinstance(self.states, Collection) and not isinstance(self.states, str)
        if not listed or any(state not in list(State) for state in self.states):
            raise refuse("Unique's states", "a list of job states", self.states)
        return tuple(state for state in (State.RETRYABLE, *FINAL) if state in self.states)

    @cached_property
    def _stored_rule(self) -> str:
        durations = {
            name: micros(value, name)
            for name in ("period", "cooldown", "max_delay")
            if (value := getattr(self, name)) is not None
        }
        by = None if self.by is None else tuple(self.by)
        rule = replace(Rule(self._held_states(), replace=bool(self.replace), by=by), **durations)
        return json_text(rule)


def columns_for(unique: Unique, values: Mapping[str, Any]) -> dict[str, str]:
    """The columns that make a job with these arguments unique."""
    key = key_from(values, unique.by) if unique.key is None else f"key:{unique.key}"
    return {"unique_key": key, "held_key": key, "unique_rule": unique._stored_rule}


def key_from(values: Mapping[str, Any], by: Sequence[str] | None) -> str:
    chosen = values if by is None else {path: keys.pick(values, path) for path in by}
    return f"args:{keys.digest(keys.canonical(chosen))}"


def former_keys(values: Mapping[str, Any], defaults: Mapping[str, str]) -> tuple[str, ...]:
    """The keys of the same call before its task gained parameters that it leaves at their defaults.

    Those may be any one, or the last few. `defaults` are in canonical form.
    """
    unused = [name for name, text in defaults.items() if keys.canonical(values.get(name)) == text]
    gained = [(name,) for name in unused] + [tuple(unused[i:]) for i in range(len(unused) - 1)]
    return tuple(
        key_from({name: value for name, value in values.items() if name not in names}, None)
        for names in gained
    )


def reaching(row: Row, reach: Reach, *, is_predicted: bool = False) -> Row:
    """A new unique job, with its tenant in its key. A predicted key was made without the task."""
    rule, key = rule_of(row), row.unique_key
    is_unconfirmed = bool(reach.aliases) or (is_predicted and _is_from_arguments(row))
    if rule.period is not None or not set(FINAL) & set(rule.states):
        reach = replace(reach, keep_given=False)  # it would make no difference
    if reach == rule.reach == Reach() and not is_unconfirmed:
        return row
    if tenant := scope.tenant_of(row, reach.scope):
        key = f"in:{tenant}:{key}"
    row = replace(row, unique_key=key, held_key=key)
    return _ruled(row, replace(rule, reach=reach, is_unconfirmed=is_unconfirmed))


def _ruled(row: Row, rule: Rule) -> Row:
    return replace(row, unique_rule=json_text(rule))


def _is_from_arguments(row: Row) -> bool:
    return unscoped(row.unique_key or "").startswith("args:")


def is_from_all_arguments(row: Row) -> bool:
    return _is_from_arguments(row) and rule_of(row).by is None


def is_unconfirmed(row: Row) -> bool:
    return "is_unconfirmed" in (row.unique_rule or "") and rule_of(row).is_unconfirmed


def confirmed(row: Row) -> Row:
    return _ruled(row, replace(rule_of(row), is_unconfirmed=False)) if is_unconfirmed(row) else row


def key_with(job: Row, values: Mapping[str, Any]) -> str:
    """The key that these arguments give a unique job, for the same tenant."""
    key = job.unique_key or ""
    if not _is_from_arguments(job):
        return key
    return key.removesuffix(unscoped(key)) + key_from(values, rule_of(job).by)


def unscoped(key: str) -> str:
    return key.split(":", 2)[2] if key.startswith("in:") else key


def with_known_rule(
    job: Row, values: Callable[[str], Mapping[str, Any]], task: Rule | None, *, is_predicted: bool
) -> Row | None:
    """A unique job that is to get new arguments, or None if there is no telling how it is keyed.

    `values` decodes arguments. `task` is its task's own rule, if `values` knows its annotations.
    """
    if not _is_from_arguments(job):
        return job
    rule = rule_of(job)
    is_stated = rule.by is not None or rule.is_unconfirmed
    for by in [rule.by] if is_stated or task is None else [None, task.by]:
        with contextlib.suppress(InvalidInput):
            if key_from(values(job.args), by) == unscoped(job.unique_key or ""):
                break
    else:
        if task is None:
            return None
    return _ruled(job, replace(rule, by=by, is_unconfirmed=is_predicted or rule.is_unconfirmed))


def is_kept_for_its_key(row: Row) -> bool:
    """Whether pruning a final job would end a hold that was meant to have no end."""
    is_endless = row.held_key is not None and DuplicateReason.STATE in holds(row)
    return is_endless and row.keep == DEFAULT_KEEP and not rule_of(row).reach.keep_given


def rule_of(row: Row) -> Rule:
    return _decoded(row.unique_rule)


@lru_cache(1024)
def _decoded(text: str | None) -> Rule:
    rule: Rule = read(text, Rule, Rule())
    return rule


def successor_key(row: Row) -> str:
    """The key of a debounced job that waits for its running duplicate."""
    return f"next:{row.unique_key}"


def lacks_key(row: Row) -> bool:
    return row.unique_key is not None and row.held_key is None


def holds(row: Row) -> dict[DuplicateReason, int | None]:
    """Each ground on which a final job blocks its key, with its end (None: until it is pruned)."""
    rule = rule_of(row)
    grounds: dict[DuplicateReason, int | None] = {}
    if rule.cooldown is not None and row.state in DEAD:
        grounds[DuplicateReason.COOLDOWN] = (row.finalized_at or 0) + rule.cooldown
    if row.state in rule.states:
        if rule.period is None:
            grounds[DuplicateReason.STATE] = None
        else:
            grounds[DuplicateReason.PERIOD] = row.created_at + rule.period
    return grounds


def blocks(holder: Row, now: int, ignore: DuplicateReason | None = None) -> DuplicateReason | None:
    """Why `holder` keeps others out at this moment, if it does."""
    if not holder.is_final:
        return DuplicateReason.UNFINISHED
    current = (why for why, end in holds(holder).items() if end is None or end > now)
    return next((why for why in current if why is not ignore), None)
