"""Which jobs a call means."""

import re
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import partial
from itertools import starmap
from typing import Any, TypedDict

from queue_runtime import values
from queue_runtime.arguments import payloads
from queue_runtime.driver import Dialect
from queue_runtime.errors import InvalidInput
from queue_runtime.model import causes, fair_share, matching
from queue_runtime.model.explanation import Reason
from queue_runtime.model.options import check_known
from queue_runtime.model.row import FINAL, State
from queue_runtime.model.scope import TENANT_MARK
from queue_runtime.operations.admin.waits import MAY_LISTEN, REASONS
from queue_runtime.operations.maintenance.timers import IS_DELAYED
from queue_runtime.operations.workflows.signals import OPEN_WAITS
from queue_runtime.storage.operation import contains


class Filter(TypedDict, total=False):
    """Conditions that a job must all meet. An empty list matches nothing.

    None is no condition in a search, and is refused in a change.
    """

    ids: Iterable[int] | None
    states: Iterable[State | str] | None
    kinds: Iterable[str] | None
    queues: Iterable[str] | None
    priorities: Iterable[int] | None
    group: str | None
    fair_key: object
    parent_id: int | None
    undo_of: int | None
    tags_all: Iterable[str] | None
    tags_any: Iterable[str] | None
    metadata: Mapping[str, Any] | None
    args: Mapping[str, Any] | None
    search: str | Iterable[str] | None
    query: str | None
    error: str | None
    message: str | None
    has_failed: bool | None
    waits: Iterable[Reason | str] | None
    waiting_for: str | None
    created_after: datetime | None
    created_before: datetime | None
    run_after: datetime | None
    run_before: datetime | None
    attempted_after: datetime | None
    attempted_before: datetime | None
    finalized_after: datetime | None
    finalized_before: datetime | None


MAX_TERMS = 100
DUE = "coalesce(due_at, run_at)"
"""`Row.due`, in SQL."""

_LISTS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "kinds": ("kind", partial(values.check_name, what="kind")),
    "queues": ("queue", partial(values.check_name, what="queue")),
    "priorities": ("priority", partial(values.check_int, what="priority")),
}
_SINGLES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "fair_key": ("fair_key", fair_share.key_of),
    "parent_id": ("parent_id", values.check_id),
    "undo_of": ("undo_of", values.check_id),
    "error": ("error", lambda text: values.storable(values.text_of(text, "error"))),
}
# A partial index serves only a query that repeats its predicate.
INDEXED = {
    **dict.fromkeys(FINAL, "finalized_at IS NOT NULL"),
    State.AVAILABLE: "state = 'available'",
    State.PENDING: "state = 'pending'",
    State.RUNNING: "worker IS NOT NULL",
    State.SCHEDULED: IS_DELAYED,
    State.RETRYABLE: IS_DELAYED,
}
_NARROW = (INDEXED[State.RUNNING], INDEXED[State.PENDING], IS_DELAYED)
_INDEXED_TERMS = ("parent_id", "undo_of", "waiting_for", "waits")


def latest_message(dialect: Dialect) -> str:
    """SQL for the whole message of a job's latest error, as JSON. Its traceback is left behind."""
    return dialect.last_text("errors", "message")


class Where:
    """A checked filter. SQL decides all of it, unless it `needs_reading`: then `accepts` does."""

    def __init__(self, filter: Mapping[str, Any]) -> None:
        check_known(filter, list(Filter.__annotations__), "filter")
        given = {name: value for name, value in filter.items() if value is not None}
        self.params: dict[str, Any] = {}
        self.ids = None
        if "ids" in given:
            self.ids = sorted(set(map(values.check_id, _items("ids", given.pop("ids")))))
        typed = matching.query_of(given.pop("query", ""))
        if typed.ids:
            self.ids = sorted(
                set(typed.ids).intersection(typed.ids if self.ids is None else self.ids)
            )
        self._arguments = _arguments(given.pop("args", {})) + _few(typed.arguments, "query")
        self._words: list[matching.Text] = _few(typed.words, "query")
        self._message = given.pop("message", None)
        if not isinstance(self._message, str | None):
            raise values.refuse("the filter message", "text", self._message)
        self._texts = _texts(given.pop("search", ()))
        is_cause = causes.is_cause(values.text_of(given.get("error"), "error"))
        self._cause = given.pop("error") if is_cause else None
        self._terms = {name: term for name in given if (term := self._term(name, given[name]))}
        self._in_args = [self._patterns(wanted.clues) for wanted in self._arguments]
        self._anywhere = [self._patterns(wanted.clues) for wanted in self._texts]
        self._or_in_kind = [self._patterns(wanted.clues) for wanted in self._words]
        self._listed = "true" if self.ids is None else f"id IN {self._bind(self.ids)}"
        self.reads_args = bool(self._arguments or self._texts or self._words)
        self._reads_error = (self._cause, self._message) != (None, None)
        self.needs_reading = self.reads_args or self._reads_error
        self.is_everything = self.ids is None and not (self._terms or self.needs_reading)

    @property
    def sql(self) -> str:
        """The whole filter, for one statement."""
        assert not self.needs_reading, "only a scan can apply this filter"
        return " AND ".join([self._listed, *self._terms.values()])

    @property
    def is_narrow(self) -> bool:
        """Whether it keeps to an index that holds few jobs."""
        return not self._terms.keys().isdisjoint(_INDEXED_TERMS) or self._terms.get(
            "states", ""
        ).endswith(_NARROW)

    @property
    def indexed(self) -> str | None:
        """The part of the filter that one index answers, if there is one."""
        states = self._terms.get("states", "")
        for name in _INDEXED_TERMS:
            if name in self._terms:
                return self._terms[name]
        if " AND " in states:
            return f"{states} AND {self._terms.get('queues', 'true')}"
        return None

    def of_each_row(self, dialect: Dialect) -> str:
        """All but `ids`, in a form that tempts no planner away from the jobs' own order."""
        args, kind, message = map(dialect.ascii_lower, ("args", "kind", latest_message(dialect)))

        def anywhere(patterns: list[str]) -> str:
            in_error = f"error IS NOT NULL AND {_like(dialect, message, patterns)}"
            return f"{_like(dialect, args, patterns)} OR {in_error}"

        terms = list(self._terms.values())
        terms += [_like(dialect, args, patterns) for patterns in self._in_args]
        terms += [f"({anywhere(patterns)})" for patterns in self._anywhere]
        terms += [f"({_like(dialect, kind, p)} OR {anywhere(p)})" for p in self._or_in_kind]
        if self._reads_error:
            terms.append("error IS NOT NULL")
        return f"CASE WHEN {' AND '.join(terms) or 'true'} THEN 1 ELSE 0 END = 1"

    def accepts(
        self, kind: str, args: str | None, headline: str | None, message: str | None
    ) -> bool:
        """For a job that has passed `of_each_row`. `args` and `message` are JSON."""
        arguments = payloads.read(args, dict, {})
        error = payloads.read(message, str, headline or "")
        return (
            all(wanted.is_in(arguments) for wanted in self._arguments)
            and all(wanted.is_in(arguments) or wanted.is_in(error) for wanted in self._texts)
            and all(wanted.is_in([kind, error, arguments]) for wanted in self._words)
            and (self._message is None or self._message == causes.one_line(error))
            and (
                self._cause in (None, headline)
                or self._cause == causes.as_filter(causes.cause_of(error))
            )
        )

    def _term(self, name: str, value: Any) -> str:
        if name in _LISTS:
            column, check = _LISTS[name]
            return f"{column} IN {self._bind([check(item) for item in _items(name, value)])}"
        if name in _SINGLES:
            column, check = _SINGLES[name]
            return f"{column} = {self._bind(check(value))}"
        if name == "group":  # each tenant's group of that name
            group = values.check_key(value, "group")
            first, last = (self._bind(f"{group}{TENANT_MARK}{digit * 32}") for digit in "0f")
            return f"(group_key = {self._bind(group)} OR group_key BETWEEN {first} AND {last})"
        if name == "states":
            return _state_term(_items(name, value))
        if name == "waits":
            return self._waits_term(_items(name, value))
        if name == "waiting_for":
            signal = self._bind(values.check_name(value, "the filter waiting_for"))
            return f"id IN (SELECT job_id {OPEN_WAITS} AND signal = {signal}) AND {MAY_LISTEN}"
        if name == "has_failed":
            if not isinstance(value, bool):
                raise values.refuse("the filter has_failed", "True or False", value)
            return f"error IS {'NOT NULL' if value else 'NULL'}"
        if name == "metadata":
            lines = starmap(payloads.metadata_line, _members(name, value))
            return self._contains("metadata", lines, "AND")
        if name in ("tags_all", "tags_any"):
            tags = map(payloads.tag_line, _items(name, value))
            return self._contains("tags", tags, "AND" if name == "tags_all" else "OR") or "false"
        event, _, side = name.partition("_")
        bound = self._bind(values.timestamp(value, name))
        return (
            f"{DUE if event == 'run' else f'{event}_at'} {'>=' if side == 'after' else '<'} {bound}"
        )

    def _waits_term(self, given: list[Any]) -> str:
        known = [*REASONS.values(), Reason.JOB_PAUSED]
        check_known((values.text_of(reason, "a wait") for reason in given), known, "wait")
        stored = [str(wait) for wait, reason in REASONS.items() if reason in given]
        or_paused = " OR paused IS NOT NULL" * (Reason.JOB_PAUSED in given)
        return f"(waits IN {self._bind(stored)}{or_paused}) AND {INDEXED[State.PENDING]}"

    def _contains(self, column: str, lines: Iterable[str], joiner: str) -> str:
        terms = [contains(column, self._bind(line)) for line in _few(list(lines), column)]
        return f"({f' {joiner} '.join(terms)})" if terms else ""

    def _patterns(self, clues: list[str]) -> list[str]:
        return [self._bind("%" + re.sub("[%_!]", r"!\g<0>", clue) + "%") for clue in clues]

    def _bind(self, value: object) -> str:
        name = f"filter{len(self.params)}"
        self.params[name] = value
        return f":{name}"


def _like(dialect: Dialect, text: str, patterns: list[str]) -> str:
    tests = (f"{text} LIKE {dialect.ascii_lower(pattern)} ESCAPE '!'" for pattern in patterns)
    return f"({' OR '.join(tests)})"


def _arguments(given: object) -> list[matching.Argument]:
    return list(starmap(matching.Argument, _few(_members("args", given), "args")))


def _texts(given: object) -> list[matching.Text]:
    """Empty text is in every job, so it is no condition."""
    one = isinstance(given, str | bytes) or not isinstance(given, Iterable)
    texts = [given] if one else _items("search", given)
    return [matching.Text(text) for text in _few(texts, "search") if text != ""]


def _few(terms: list[Any], what: str) -> list[Any]:
    if len(terms) > MAX_TERMS:
        raise InvalidInput(f"a filter may name at most {MAX_TERMS} {what} values")
    return terms


def _members(name: str, value: object) -> list[Any]:
    if not isinstance(value, Mapping):
        raise values.refuse(f"the filter {name}", "a mapping", value)
    return list(value.items())


def _items(name: str, value: object) -> list[Any]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise values.refuse(f"the filter {name}", "a list", value)
    return list(value)


def _state_term(given: list[Any]) -> str:
    check_known((values.text_of(state, "a state") for state in given), list(State), "state")
    states = sorted(set(map(State, given)))
    if not states:
        return "false"
    term = f"state IN ({', '.join(repr(state.value) for state in states)})"
    indexes = {INDEXED[state] for state in states}
    return f"{term} AND {indexes.pop()}" if len(indexes) == 1 else term
